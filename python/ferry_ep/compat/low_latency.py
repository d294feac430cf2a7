"""The low-latency mode of DeepEP's V1: Ferry's masked layout, with exact sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from ferry_ep import tables
from ferry_ep.communicator import Communicator
from ferry_ep.compat.adapter import Adapter, uncompiled
from ferry_ep.compat.events import EventOverlap
from ferry_ep.compat.rank_mask import Roster
from ferry_ep.compat.refusals import checking, require
from ferry_ep.errors import Error, PeerError, UsageError
from ferry_ep.operations import Quantize, Rows
from ferry_ep.pending import Pending
from ferry_ep.plans import Plan
from ferry_ep.results import Dispatched, Tensor
from ferry_ep.rules import Rules

T = TypeVar("T")
Hook = Callable[[], None]
Finish = Callable[[], object]
Handle = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Timing:
    """When an operation's receive half runs, and on which stream."""

    async_finish: bool
    return_recv_hook: bool


@dataclass(frozen=True, slots=True)
class Sending:
    x: Tensor
    topk_idx: Tensor
    max_tokens: int
    num_experts: int
    quantize: Quantize | None
    int8_scales: Tensor | None = None
    totals: Tensor | None = None
    waited: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Returning:
    x: Tensor
    topk_idx: Tensor
    topk_weights: Tensor
    handle: Handle
    zero_copy: bool
    out: Tensor | None
    waited: Tensor | None = None


@dataclass(frozen=True, slots=True)
class _Route:
    """A handle has no spare position, and callers take it apart. So this is on its first tensor."""

    plan: Plan
    members: tuple[int, ...]
    shape: tuple[int, int, int]
    num_experts: int
    topk_idx: Tensor | None
    """With masks, for planning afresh."""


def _route_of(handle: Handle) -> _Route:
    route = (
        getattr(handle[0], "_ferry_route", None)
        if isinstance(handle, tuple | list) and handle
        else None
    )
    if not isinstance(route, _Route):
        raise UsageError("handle must come from low_latency_dispatch")
    return route


class LowLatency(Adapter):
    low_latency_mode: bool
    _roster: Roster | None = None
    _next_rows: Tensor | None = None

    def _require_mode(self, timing: Timing) -> None:
        require(self.low_latency_mode, "the buffer was not made with low_latency_mode")
        require(
            not (timing.async_finish and timing.return_recv_hook),
            "return_recv_hook excludes async_finish",
        )

    def _among_members(self, num_experts: int | None, call: Callable[[Communicator], T]) -> T:
        ep = self._ep
        return call(ep) if self._roster is None else self._roster.run(num_experts, call)

    @uncompiled
    def _run(
        self,
        timing: Timing,
        num_experts: int | None,
        begin: Callable[[Communicator, bool], tuple[T, Finish]],
        inputs: object,
    ) -> tuple[T, EventOverlap, Hook | None]:
        """``begin(ep, in_halves)`` gives the results, and a function that finishes them."""
        self._framework.follow(inputs)
        stream = self._framework.current_stream()
        # On the CPU a lost rank is masked within the call, which then starts again.
        in_halves = timing.return_recv_hook and (self._roster is None or stream is not None)

        def start(ep: Communicator) -> tuple[T, list[Finish]]:
            results, finish = begin(ep, in_halves)
            if in_halves:
                return results, [finish]
            finish()
            return results, []

        def call() -> tuple[T, list[Finish]]:
            return self._among_members(num_experts, start)

        if timing.async_finish:
            (results, left), event = self._aside(call, inputs, None, True)
        else:
            (results, left), event = self._here(call), self._overlap()

        @uncompiled
        def hook() -> None:
            if left and stream is None:
                self._here(left.pop())
            elif left:
                with self._framework.using(stream):
                    self._here(left.pop())

        return results, event, hook if timing.return_recv_hook else None

    def _received(self, ep: Communicator, pending: Pending[Any]) -> bool:
        """With masks, an operation that has lost a rank is void, and the next call regroups."""
        try:
            pending.wait()
        except Error as error:
            if self._roster is None or (self._roster.uses(ep) and not isinstance(error, PeerError)):
                raise
            return False
        return True

    def _spare_rows(
        self, ep: Communicator, shape: Sequence[int], dtype: Any, *, exposed: bool
    ) -> Tensor:
        """In the heap, where peers read them, unless a graph would pin them there."""
        if self._framework.capturing():
            return self._framework.empty(tuple(shape), dtype)
        return self._framework.empty_in_heap(ep._native, tuple(shape), dtype, exposed)

    def _by_member(self, ep: Communicator, table: Tensor | None) -> tuple[Tensor | None, Finish]:
        """Stands in for ``table``, whose last axis is by rank, while some ranks are masked."""
        if table is None or ep.world_size == self._size:
            return table, lambda: None
        part = self._framework.zeros((*table.shape[:-1], ep.world_size), table.dtype)

        def add() -> None:
            for member, rank in enumerate(ep.origins):
                table[..., rank] += part[..., member]

        return part, add

    def _dispatch(
        self, args: Sending, timing: Timing, check: Callable[[], None]
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        def begin(ep: Communicator, in_halves: bool) -> tuple[tuple[Rows, Tensor, Handle], Finish]:
            with checking(ep, "dispatch"):
                self._require_mode(timing)
                check()
                self._check_sending(args)
            waited, add_waits = self._by_member(ep, args.waited)
            options: dict[str, Any] = {
                "layout": "masked",
                "capacity": self._size * args.max_tokens,
                "quantize": args.quantize,
                "scale_layout": "column",
                "num_experts": args.num_experts,
                "rules": Rules(max_tokens=args.max_tokens),
                "waited": waited,
                "zero_spare": False,
            }
            pending = ep.dispatch_send(args.x, args.topk_idx, **options) if in_halves else None
            got = pending.reserve() if pending else ep.dispatch(args.x, args.topk_idx, **options)
            results, describe = self._results(ep, args, got)

            def finish() -> None:
                if pending is None or self._received(ep, pending):
                    describe()
                    add_waits()
                else:
                    got.counts.zero_()
                    results[2][1].zero_()

            return results, finish

        inputs = (args.x, args.topk_idx, args.int8_scales, args.totals, args.waited)
        results, event, hook = self._run(timing, args.num_experts, begin, inputs)
        self._next_rows = None
        return (*results, event, hook)

    def _check_sending(self, args: Sending) -> None:
        tokens = args.x.shape[0]
        require(
            tokens <= args.max_tokens,
            f"there are {tokens} tokens, but num_max_dispatch_tokens_per_rank is {args.max_tokens}",
        )
        experts = len(self._own_experts(args.num_experts))
        self._require_vector(args.totals, "cumulative_local_expert_recv_stats", "int32", experts)
        self._require_vector(args.int8_scales, "expertwise_scale", "float32", args.num_experts)

    def _results(
        self, ep: Communicator, args: Sending, got: Dispatched
    ) -> tuple[tuple[Rows, Tensor, Handle], Finish]:
        own = self._own_experts(args.num_experts)
        rows: Tensor = got.x
        counts = got.counts
        places, capacity, hidden = shape = tuple((rows[0] if args.quantize else rows).shape)
        tokens = self._new(places, capacity)
        if ep.world_size == self._size:
            runs = self._new(places, self._size, dtype="int64")
        else:
            runs = self._framework.zeros((places, self._size), self._framework.dtype("int64"))
        member_runs, add_runs = self._by_member(ep, runs)
        if args.int8_scales is not None:
            rows = self._new(*shape, dtype="int8")
        # A placement table gives a rank that has fewer experts than the others empty places.
        padded = places != len(own)

        def describe() -> None:
            totals = None if padded else args.totals
            tables.describe_plan(
                ep, got.plan, got.counts, row_tokens=tokens, runs=member_runs, totals=totals
            )
            add_runs()
            if padded and args.totals is not None:
                args.totals.add_(counts)
            if args.int8_scales is not None:
                tables.to_int8(ep, got.x, counts, args.int8_scales[own.start : own.stop], out=rows)

        first, second = tokens, runs
        if padded:
            rows = tuple(part[: len(own)] for part in rows) if args.quantize else rows[: len(own)]
            counts, first, second = counts[: len(own)], tokens[: len(own)], runs[: len(own)]
        kept = None if self._roster is None else args.topk_idx.clone()
        first._ferry_route = _Route(
            got.plan, ep.origins, (len(own), capacity, hidden), args.num_experts, kept
        )
        return (rows, counts, (first, second, args.max_tokens, hidden, args.num_experts)), describe

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """Memory that peers can read, for the next call if that is a combine with ``zero_copy``."""
        self._next_rows = self._spare_rows(
            self._ep, _route_of(handle).shape, self._framework.dtype("bfloat16"), exposed=True
        )
        return self._next_rows

    def _combine(
        self, args: Returning, timing: Timing, check: Callable[[], None]
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        lent, self._next_rows = self._next_rows, None
        num_experts = None
        with suppress(UsageError):  # It is raised below, on every rank.
            num_experts = _route_of(args.handle).num_experts

        def begin(ep: Communicator, in_halves: bool) -> tuple[Tensor, Finish]:
            with checking(ep, "combine"):
                self._require_mode(timing)
                check()
                route = _route_of(args.handle)
                require(
                    tuple(args.x.shape[:-1]) == route.shape[:-1],
                    f"x is {list(args.x.shape)}, but must be {list(route.shape)}",
                )
                require(
                    lent is not None or not args.zero_copy,
                    "zero_copy needs get_next_low_latency_combine_buffer just before it",
                )
                require(set(ep.origins) <= set(route.members), "a rank has been unmasked since")
                x: Tensor = lent if args.zero_copy else args.x
                plan, out = route.plan, args.out
                padded = ep.world_size < self._size and route.num_experts % self._size != 0
                stale = ep.origins != route.members or padded
                # DeepEP has read x when the call returns. Ferry reads it in the receive half too.
                if in_halves and not (args.zero_copy or stale):
                    x = self._spare_rows(ep, x.shape, x.dtype, exposed=False)
                    tables.copy_rows(ep, plan, args.x, out=x)
            if stale:
                x, plan = self._without_masked(ep, route, x, args.handle[1])
            if out is None:
                out = self._framework.empty((plan.tokens, x.shape[-1]), x.dtype)
            waited, add_waits = self._by_member(ep, args.waited)
            options: dict[str, Any] = {
                "topk_idx": args.topk_idx,
                "topk_weights": args.topk_weights,
                "waited": waited,
            }
            if not in_halves:
                return ep.combine(x, plan, out=out, **options), add_waits
            pending = ep.combine_send(x, plan, out=out, guard=False, **options)
            return out, lambda: add_waits() if self._received(ep, pending) else out.fill_(math.nan)

        inputs = (args.x, lent, args.topk_idx, args.topk_weights, args.out, args.waited)
        return self._run(timing, num_experts, begin, inputs)

    def _without_masked(
        self, ep: Communicator, route: _Route, x: Tensor, runs: Tensor
    ) -> tuple[Tensor, Plan]:
        """Plan again among the ranks that are left, and close the gaps of the others' rows."""
        nothing = self._new(route.plan.tokens, 0)
        got = ep.dispatch(
            nothing,
            route.topk_idx,
            layout="masked",
            capacity=route.shape[1],
            num_experts=route.num_experts,
            zero_spare=False,
        )
        kept = self._framework.empty((got.counts.shape[0], *x.shape[1:]), x.dtype)
        kept.fill_(math.nan)  # A void dispatch has left no rows to copy.
        for local, by_rank in enumerate(runs.tolist()):
            end = 0
            for rank in ep.origins:
                first, count = divmod(by_rank[rank], 1 << 32)
                kept[local, end : end + count] = x[local, first : first + count]
                end += count
        return kept, got.plan

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Ferry has nothing to clean, so this is only a barrier on the current stream."""
        self._require_mode(Timing(False, False))
        self._next_rows = None
        self._among_members(num_experts, self._meet)
