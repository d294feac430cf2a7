"""The normal mode of DeepEP's V1: Ferry's rank layout, routed by a mask."""

from __future__ import annotations

import operator
from typing import Any

from ferry_ep.compat.adapter import Adapter, opaque
from ferry_ep.compat.config import BLOCK, DEFAULT_SMS, Config, num_sms_of, round_up
from ferry_ep.compat.events import EventHandle, EventOverlap, handle_of
from ferry_ep.compat.handle_edits import SharedTensor, refuse_edit
from ferry_ep.compat.handle_tables import HandleTables, LazyHandle, stored
from ferry_ep.engines.interface import Engine
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.streams import GpuFramework
from ferry_ep.options import CombineOptions, DispatchOptions, PlanTables, RoutingTables, Rows
from ferry_ep.plans import Plan
from ferry_ep.results import Dispatched, Tensor
from ferry_ep.rules import Rules

Handle = tuple[Any, ...]
Received = tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]
Combined = tuple[Tensor, Tensor | None, EventOverlap]


class _IntranodeTables(HandleTables):
    """The running count of rows by source, in this rank's column, and each row's token."""

    def _allocate(self, framework: GpuFramework) -> tuple[Tensor, ...]:
        ranks, int32 = self._source.ranks, framework.dtype("int32")
        return framework.empty((ranks, ranks), int32), framework.empty((self._plan.rows,), int32)

    def _describe(self, engine: Engine, *tensors: Tensor) -> None:
        ends, tokens = tensors
        outputs = PlanTables(tokens=tokens, source_ends=ends[:, self._source.rank])
        engine.describe_plan(self._plan, self._counts, outputs, 0, 1)


class _InternodeTables(HandleTables):
    """The running count of rows by source."""

    def _allocate(self, framework: GpuFramework) -> tuple[Tensor, ...]:
        return (framework.empty((self._source.ranks,), framework.dtype("int32")),)

    def _describe(self, engine: Engine, *tensors: Tensor) -> None:
        engine.describe_plan(self._plan, self._counts, PlanTables(source_ends=tensors[0]), 0, 1)


class _Routing:
    """A handle's second item: the plan, and what its other items were."""

    __slots__ = ("mask", "plan", "tables")

    def __init__(self, plan: Plan, tables: HandleTables, mask: SharedTensor) -> None:
        self.plan, self.tables, self.mask = plan, tables, mask

    def handle(self) -> LazyHandle:
        """It is shaped like DeepEP's. What only DeepEP's kernels would read is None."""
        tables, mask = self.tables, self.mask.tensor
        if type(tables) is _InternodeTables:
            return LazyHandle((mask, self, *[None] * 4, tables, *[None] * 3))
        return LazyHandle((tables, self, None, tables, mask, None))

    def require_unedited(self, handle: Handle | list[Any], sends: bool) -> None:
        tables = self.tables
        # On one node, only DeepEP's dispatch reads the mask.
        reads_mask = sends or type(tables) is _InternodeTables
        if type(handle) is LazyHandle and not tables.handed_out:
            if reads_mask:
                self.mask.require_unedited("the handle's is_token_in_rank", self.mask.tensor)
            return
        given = stored(handle, slice(None)) if isinstance(handle, tuple) else handle
        made, table = stored(self.handle(), slice(None)), 0
        if len(given) != len(made):
            raise UsageError(f"the handle has {len(given)} items, but was made with {len(made)}")
        for place, (item, own) in enumerate(zip(given, made, strict=True)):
            if own is tables:
                tables.require_unedited(table, f"handle[{place}]", item)
                table += 1
            elif own is None and item is not None:
                refuse_edit(f"handle[{place}]", "has been given a value")
            elif own is self.mask.tensor and reads_mask:
                self.mask.require_unedited("the handle's is_token_in_rank", item)


def _plan_of(handle: Any, sends: bool) -> Plan:
    if type(handle) is LazyHandle:
        routing = stored(handle, 1)
    else:
        routing = handle[1] if isinstance(handle, (tuple, list)) and len(handle) > 1 else None
    if type(routing) is not _Routing:
        raise UsageError("handle must come from dispatch")
    routing.require_unedited(handle, sends)
    return routing.plan


def _start_event(
    previous_event: EventOverlap | None, async_finish: bool, allocate_on_comm_stream: bool
) -> EventHandle | None:
    after = None if previous_event is None else handle_of(previous_event)
    if allocate_on_comm_stream and (after is None or not async_finish):
        raise UsageError("allocate_on_comm_stream needs both previous_event and async_finish")
    return after


class Normal(Adapter):
    num_sms = DEFAULT_SMS

    @classmethod
    def set_num_sms(cls, new_num_sms: int) -> None:
        """Applies to every later normal-mode call that is given no ``config``."""
        if new_num_sms % 2 != 0:
            raise AssertionError(f"the number of SMs is {new_num_sms}, but must be even")
        cls.num_sms = int(new_num_sms)

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    @classmethod
    def get_combine_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    @opaque
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Count tokens by rank and by 8 ranks, and slots by expert, and mark each token's ranks."""
        engine = self._ep.engine
        after = _start_event(previous_event, async_finish, allocate_on_comm_stream)
        if not num_experts > 0:
            raise UsageError(f"num_experts is {num_experts}, but must be positive")
        if getattr(topk_idx, "ndim", 0) != 2:
            raise UsageError("topk_idx must be [tokens, topk]")
        try:
            args = engine, topk_idx, topk_idx.shape[0], operator.index(num_experts)
        except RuntimeError as error:  # A nested tensor has no shape.
            raise UsageError("topk_idx must be a dense tensor") from error
        tables, event = self._in_order(self._count, args, after, async_finish)
        return tables.per_rank, tables.per_block, tables.per_expert, tables.to_ranks, event

    def _count(
        self, engine: Engine, topk_idx: Tensor, tokens: int, num_experts: int
    ) -> RoutingTables:
        empty, int32, ranks = self._framework.allocator(), self._int32, self._size
        tables = RoutingTables(
            empty((num_experts,), (1,), int32),
            empty((ranks,), (1,), int32),
            empty((tokens, ranks), (ranks, 1), self._bool),
            empty((-(-ranks // BLOCK),), (1,), int32) if ranks > BLOCK else None,
        )
        engine.count_routing(topk_idx, tables, BLOCK)
        return tables

    @opaque
    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Received:
        """Send each token to the ranks that ``is_token_in_rank`` marks, or as ``handle`` did."""
        engine = self._ep.engine
        try:
            after = _start_event(previous_event, async_finish, allocate_on_comm_stream)
            num_sms = num_sms_of(self.get_dispatch_config(self._size) if config is None else config)
            heap = self._may_use_heap(x)
            if (topk_idx is None) != (topk_weights is None):
                raise UsageError("topk_idx and topk_weights come together or not at all")
            if handle is not None:
                options = DispatchOptions(plan=_plan_of(handle, True), heap=heap, num_sms=num_sms)
                if topk_idx is not None:
                    raise UsageError("a dispatch with a handle takes no topk_idx")
            elif (
                num_tokens_per_rank is None
                or is_token_in_rank is None
                or num_tokens_per_expert is None
            ):
                raise UsageError(
                    "without a handle, a dispatch needs num_tokens_per_rank, is_token_in_rank and "
                    "num_tokens_per_expert"
                )
            elif not expert_alignment >= 1:
                raise UsageError(f"expert_alignment is {expert_alignment}")
            elif num_worst_tokens and topk_idx is None:
                raise UsageError("num_worst_tokens needs topk_idx")
            else:
                options = DispatchOptions(
                    layout="rank",
                    capacity=num_worst_tokens or None,
                    num_experts=num_tokens_per_expert.shape[0],
                    rules=Rules(is_token_in_rank, num_tokens_per_expert, block=BLOCK),
                    heap=heap,
                    num_sms=num_sms,
                )
        except Exception as error:
            engine.refuse("dispatch", str(error), handle is None and not num_worst_tokens)

        if handle is not None:
            again = x, None, None, options
            got, event = self._in_order(engine.dispatch, again, after, async_finish)
            return got.x, None, None, None, None, event
        args = engine, x, topk_idx, topk_weights, options, is_token_in_rank
        (got, made), event = self._in_order(self._dispatch_anew, args, after, async_finish)
        counts = got.host_counts or []
        if expert_alignment != 1:
            counts = [round_up(count, expert_alignment) for count in counts]
        return got.x, got.topk_idx, got.weights, counts, made, event

    def _dispatch_anew(
        self,
        engine: Engine,
        x: Rows,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        options: DispatchOptions,
        to_ranks: Tensor,
    ) -> tuple[Dispatched, Handle]:
        got, source = engine.dispatch(x, topk_idx, topk_weights, options), self._table_source
        tables = (_InternodeTables if self._size > BLOCK else _IntranodeTables)(source, got)
        mask = SharedTensor(self._framework, to_ranks, tables.in_graph)
        handle = _Routing(got.plan, tables, mask).handle()
        if not source.fills_at_once:
            source.defer(tables)
            return got, handle
        tables.fill(engine)
        return got, tuple(handle)

    @opaque
    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Combined:
        """Add up each token's rows, and apart from them its ``topk_weights``."""
        engine = self._ep.engine
        try:
            after = _start_event(previous_event, async_finish, allocate_on_comm_stream)
            num_sms = num_sms_of(self.get_combine_config(self._size) if config is None else config)
            plan = _plan_of(handle, False)
            if topk_weights is not None:
                if topk_weights.dtype != self._float32:
                    raise UsageError("topk_weights must be float32")
                if topk_weights.ndim != 2 or topk_weights.shape[0] != plan.rows:
                    raise UsageError(
                        f"topk_weights is {list(topk_weights.shape)}, but must be a matrix of "
                        f"{plan.rows} rows"
                    )
        except Exception as error:
            engine.refuse("combine", str(error), False)
        args = engine, x, plan, topk_weights, bias, num_sms
        (total, weights), event = self._in_order(self._add_up, args, after, async_finish)
        return total, weights, event

    def _add_up(
        self,
        engine: Engine,
        x: Tensor,
        plan: Plan,
        topk_weights: Tensor | None,
        bias: Tensor | tuple[Tensor, Tensor] | None,
        num_sms: int | None,
    ) -> tuple[Tensor, Tensor | None]:
        weights = None
        if topk_weights is not None:
            try:
                shape = plan.tokens, topk_weights.shape[1]
                weights = self._framework.allocator()(shape, (shape[1], 1), self._float32)
            except Exception as error:
                engine.refuse("combine", str(error), False)
        options = CombineOptions(
            bias=bias,
            heap=self._heap_is_asked_for,
            num_sms=num_sms,
            extra=topk_weights,
            extra_out=weights,
        )
        return engine.combine(x, plan, options), weights
