"""The handle of DeepEP's V2."""

from __future__ import annotations

from ferry_ep.compat.config import round_up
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


class ElasticTables(HandleTables):
    """The attributes of a handle that ``_TABLES`` names."""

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
    """The dispatch's ``num_sms``, if it had one, for later calls that have none."""
    tables: ElasticTables
    """The tables, unless they have been set as attributes."""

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
        self.num_sms = num_sms

    def __getattr__(self, name: str) -> Tensor:
        if name not in _TABLES:
            raise AttributeError(f"'EPHandle' object has no attribute {name!r}")
        return outside_graph(self.tables.read)[_TABLES.index(name)]

    def set_tables(self, tensors: tuple[Tensor, ...]) -> None:
        vars(self).update(zip(_TABLES, tensors, strict=True))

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
