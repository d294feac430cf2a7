"""The normal mode of DeepEP's V1: Ferry's rank layout, routed by a mask."""

from __future__ import annotations

from typing import Any

from ferry_ep import tables
from ferry_ep.compat.adapter import Adapter, round_up
from ferry_ep.compat.config import Config
from ferry_ep.compat.events import EventHandle, EventOverlap, handle_of
from ferry_ep.compat.refusals import checking, require
from ferry_ep.errors import UsageError
from ferry_ep.options import Rows
from ferry_ep.plans import Plan
from ferry_ep.results import Dispatched, Tensor
from ferry_ep.rules import Rules

BLOCK = 8
"""DeepEP takes each run of this many ranks to be a node, and rounds their partial sum."""

Handle = tuple[Any, ...]
Received = tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]
Combined = tuple[Tensor, Tensor | None, EventOverlap]


def _plan_of(handle: Handle) -> Plan:
    if isinstance(handle, tuple | list) and len(handle) > 1 and isinstance(handle[1], Plan):
        return handle[1]
    raise UsageError("handle must come from dispatch")


def _start_event(
    previous_event: EventOverlap | None, async_finish: bool, allocate_on_comm_stream: bool
) -> EventHandle | None:
    after = handle_of(previous_event)
    require(
        not allocate_on_comm_stream or (after is not None and async_finish),
        "allocate_on_comm_stream needs both previous_event and async_finish",
    )
    return after


class Normal(Adapter):
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Count tokens by rank and by 8 ranks, and slots by expert, and mark each token's ranks."""
        ep, ranks = self._ep, self._size
        after = _start_event(previous_event, async_finish, allocate_on_comm_stream)
        require(num_experts > 0, f"num_experts is {num_experts}, but must be positive")
        require(getattr(topk_idx, "ndim", 0) == 2, "topk_idx must be [tokens, topk]")

        topk_idx = self._framework.plain(topk_idx, "topk_idx")

        def count() -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
            per_rank, per_expert = self._new(ranks), self._new(num_experts)
            per_block = self._new(-(-ranks // BLOCK)) if ranks > BLOCK else None
            to_ranks = self._new(topk_idx.shape[0], ranks, dtype="bool")
            tables.count_routing(
                ep,
                topk_idx,
                per_expert=per_expert,
                per_rank=per_rank,
                to_ranks=to_ranks,
                per_block=per_block,
                block=BLOCK,
            )
            return per_rank, per_block, per_expert, to_ranks

        layout, event = self._on_comm_stream(count, topk_idx, after, async_finish)
        return (*layout, event)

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
        ep = self._ep
        with checking(ep, "dispatch", host_waits=handle is None and not num_worst_tokens):
            after = _start_event(previous_event, async_finish, allocate_on_comm_stream)
            require(
                (topk_idx is None) == (topk_weights is None),
                "topk_idx and topk_weights come together or not at all",
            )
            if handle is not None:
                plan = _plan_of(handle)
                require(topk_idx is None, "a dispatch with a handle takes no topk_idx")
            elif (
                num_tokens_per_rank is None
                or is_token_in_rank is None
                or num_tokens_per_expert is None
            ):
                raise UsageError(
                    "without a handle, a dispatch needs num_tokens_per_rank, is_token_in_rank and "
                    "num_tokens_per_expert"
                )
            else:
                experts = num_tokens_per_expert.shape[0]
                require(expert_alignment >= 1, f"expert_alignment is {expert_alignment}")
                require(
                    not num_worst_tokens or topk_idx is not None, "num_worst_tokens needs topk_idx"
                )

        heap = self._may_use_heap(x)
        if handle is not None:
            rows, event = self._on_comm_stream(
                lambda: ep.dispatch(x, plan=plan, heap=heap, zero_spare=False).x,
                x,
                after,
                async_finish,
            )
            return rows, None, None, None, None, event

        def send() -> tuple[Dispatched, Handle]:
            got = ep.dispatch(
                x,
                topk_idx,
                topk_weights,
                layout="rank",
                capacity=num_worst_tokens or None,
                num_experts=experts,
                rules=Rules(is_token_in_rank, num_tokens_per_expert, block=BLOCK),
                heap=heap,
                zero_spare=False,
            )
            return got, self._handle_for(got, is_token_in_rank)

        inputs = (x, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert)
        (got, made), event = self._on_comm_stream(send, inputs, after, async_finish)
        counts = [round_up(count, expert_alignment) for count in got.host_counts or ()]
        return got.x, got.topk_idx, got.weights, counts, made, event

    def _handle_for(self, got: Dispatched, to_ranks: Tensor) -> Handle:
        """Shaped like DeepEP's internode or intranode handle, with the plan in second place."""
        ep, plan, ranks = self._ep, got.plan, self._size
        if ranks > BLOCK:
            ends = self._new(ranks)
            tables.describe_plan(ep, plan, got.counts, source_ends=ends)
            return to_ranks, plan, None, None, None, None, ends, None, None, None
        ends, tokens = self._new(ranks, ranks), self._new(plan.rows)
        tables.describe_plan(ep, plan, got.counts, tokens=tokens, source_ends=ends[:, self._rank])
        return ends, plan, None, tokens, to_ranks, None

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
        ep = self._ep
        with checking(ep, "combine"):
            after = _start_event(previous_event, async_finish, allocate_on_comm_stream)
            plan = _plan_of(handle)
            require(
                topk_weights is None or topk_weights.dtype == self._framework.dtype("float32"),
                "topk_weights must be float32",
            )

        def add() -> tuple[Tensor, Tensor | None]:
            total = ep.combine(x, plan, bias=bias, heap=self._may_use_heap(x))
            return total, None if topk_weights is None else ep.combine(topk_weights, plan)

        sums, event = self._on_comm_stream(add, (x, topk_weights, bias), after, async_finish)
        return (*sums, event)
