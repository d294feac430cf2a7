"""The handle of DeepEP's V2."""

from __future__ import annotations

import operator

from ferry_ep.compat.config import round_up
from ferry_ep.compat.handle_edits import SharedTensor, refuse_edit
from ferry_ep.compat.handle_tables import HandleTables, TableSource
from ferry_ep.engines.interface import Engine
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.compiler import outside_graph
from ferry_ep.frameworks.streams import GpuFramework
from ferry_ep.options import PlanTables
from ferry_ep.plans import Plan
from ferry_ep.results import Dispatched, Tensor

_TABLES = (
    "recv_src_metadata",
    "psum_num_recv_tokens_per_scaleup_rank",
    "psum_num_recv_tokens_per_expert",
    "dst_buffer_slot_idx",
    "num_unaligned_recv_tokens_per_expert",
)
_METADATA = _TABLES[0]
_SCALARS = (
    *("do_expand", "num_experts", "num_max_tokens_per_rank"),
    *("token_metadata_at_forward", "channel_linked_list"),
    *("expert_alignment", "num_recv_tokens", "num_expanded_tokens"),
)
_scalars_of = operator.attrgetter(*_SCALARS)
_NOT_READ_BY_COMBINE = frozenset((*_TABLES[2:], *_SCALARS[5:]))
"""Callers may use these as their own once they need no further dispatch."""


class ElasticTables(HandleTables):
    """The attributes of a handle that ``_TABLES`` names."""

    metadata_was_read = False
    """Its reader may have edited it with a kernel, which leaves no trace on the host."""

    def __init__(
        self,
        source: TableSource,
        got: Dispatched,
        handle: EPHandle,
        scaleup_ranks: int,
        totals: Tensor | None,
    ) -> None:
        """The same launch increases ``totals``, so with those it must run just once."""
        super().__init__(source, got)
        self._arrivals, self._max_tokens = handle.num_recv_tokens, handle.num_max_tokens_per_rank
        self._alignment, self._scaleup_ranks = handle.expert_alignment, scaleup_ranks
        self._totals = totals

    def _allocate(self, framework: GpuFramework) -> tuple[Tensor, ...]:
        plan, int32 = self._plan, framework.dtype("int32")
        shapes = (
            (self._arrivals, plan.topk + 2),
            (self._scaleup_ranks,),
            (plan.local_experts,),
            (0,),
        )
        return *(framework.empty(shape, int32) for shape in shapes), self._counts

    def _describe(self, engine: Engine, *tensors: Tensor) -> None:
        metadata, source_ends, expert_ends, _, counts = tensors
        outputs = PlanTables(
            tokens=metadata[:, 0],
            sources=metadata[:, 1],
            slot_rows=None if self._plan.layout == "rank" else metadata[:, 2:],
            source_ends=source_ends,
            expert_ends=expert_ends,
            totals=self._totals,
        )
        engine.describe_plan(self._plan, counts, outputs, self._max_tokens, self._alignment)


class EPHandle:
    """A dispatch's routing, for a combine or for another dispatch, on any buffer of the group."""

    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    num_unaligned_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    recv_src_metadata: Tensor
    dst_buffer_slot_idx: Tensor
    token_metadata_at_forward = None
    channel_linked_list = None

    plan: Plan
    """This and those below are Ferry's additions to DeepEP's handle."""
    local_ids: Tensor | None
    """A copy of ``recv_topk_idx``, which its caller may change."""
    chosen_sms: int | None
    """For later calls that have no ``num_sms``: the dispatch's, or one that was assigned since."""
    tables: ElasticTables

    def __init__(
        self,
        topk_idx: Tensor,
        do_expand: bool,
        num_experts: int,
        expert_alignment: int,
        num_max_tokens_per_rank: int,
        num_sms: int,
    ) -> None:
        if (tokens := topk_idx.shape[0]) > num_max_tokens_per_rank:
            raise UsageError(
                f"there are {tokens} tokens, but num_max_tokens_per_rank is "
                f"{num_max_tokens_per_rank}"
            )
        if not expert_alignment >= 1:
            raise UsageError(f"expert_alignment is {expert_alignment}")
        self.topk_idx = topk_idx
        self.do_expand = do_expand
        self.num_experts = num_experts
        self.expert_alignment = expert_alignment
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self._num_sms = num_sms

    @property
    def num_sms(self) -> int:
        return self._num_sms

    @num_sms.setter
    def num_sms(self, value: int) -> None:
        self._num_sms, self.chosen_sms = value, value or None

    def __getattr__(self, name: str) -> Tensor:
        if name not in _TABLES:
            raise AttributeError(f"'EPHandle' object has no attribute {name!r}")
        return outside_graph(self._read, name)

    def _read(self, name: str) -> Tensor:
        if name == _METADATA:
            self.tables.metadata_was_read = True
        return self.tables.read()[_TABLES.index(name)]

    def set_tables(self, tensors: tuple[Tensor, ...]) -> None:
        """Spares later reads the detour, except those of the metadata, which must be noticed."""
        vars(self).update(zip(_TABLES[1:], tensors[1:], strict=True))

    def seal(self, framework: GpuFramework, tables: ElasticTables) -> None:
        """Ends the dispatch. Whatever differs from here on is the caller's edit."""
        self.tables, self._scalars = tables, _scalars_of(self)
        self._ids = SharedTensor(framework, self.topk_idx, tables.in_graph)

    def require_unedited(self, combines: bool) -> None:
        """Raise for an edit that would change this call in DeepEP, and that Ferry cannot follow."""
        unread = _NOT_READ_BY_COMBINE if combines else ()
        if (scalars := _scalars_of(self)) != self._scalars:
            for name, value, own in zip(_SCALARS, scalars, self._scalars, strict=True):
                if name not in unread and value != own:
                    refuse_edit(f"handle.{name}", f"has been changed from {own} to {value}")
        self._ids.require_unedited("handle.topk_idx", self.topk_idx)
        tables, own = self.tables, vars(self)
        if not tables.handed_out and own.keys().isdisjoint(_TABLES):
            return
        for index, name in enumerate(_TABLES):
            is_metadata = name == _METADATA
            if not (name in unread or (is_metadata and combines and self.do_expand)):
                tables.require_unedited(index, f"handle.{name}", own.get(name, tables), is_metadata)

    def edited_rows(self) -> Tensor | None:
        """The metadata, if it may say that a combine's rows lie elsewhere than they arrived."""
        if not (self.do_expand and (self.tables.metadata_was_read or _METADATA in vars(self))):
            return None
        metadata, columns = self.recv_src_metadata, self.plan.topk + 2
        if getattr(metadata, "ndim", 0) != 2 or metadata.shape[1] != columns:
            raise UsageError(f"handle.{_METADATA} must be int32 [tokens, {columns}]")
        return metadata

    def set_worst_case_sizes(self, ranks: int) -> None:
        """Set the sizes that hold whatever may arrive."""
        experts, alignment = -(-self.num_experts // ranks), self.expert_alignment
        self.num_recv_tokens = ranks * self.num_max_tokens_per_rank
        rows = self.num_recv_tokens * min(self.topk_idx.shape[1], experts)
        self.num_expanded_tokens = round_up(rows + (alignment - 1) * experts, alignment)
        self.num_recv_tokens_per_expert_list = []

    def fill_from(self, got: Dispatched, *, copy: bool) -> None:
        self.plan = got.plan
        self.local_ids = None if got.topk_idx is None else got.topk_idx.clone()
        if copy:
            self.topk_idx = self.topk_idx.clone()
        if got.host_counts is not None:
            counts = [round_up(count, self.expert_alignment) for count in got.host_counts]
            self.num_recv_tokens_per_expert_list = counts
            self.num_recv_tokens, self.num_expanded_tokens = got.plan.arrivals, sum(counts)

    def require_same(self, experts: int | None, alignment: int | None, tokens: int | None) -> None:
        given = {
            "num_experts": experts,
            "expert_alignment": alignment,
            "num_max_tokens_per_rank": tokens,
        }
        for name, value in given.items():
            own = getattr(self, name)
            if value is not None and value != own:
                raise UsageError(f"{name} is {value}, but the handle's is {own}")
