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
from ferry_ep.compat.rank_mask import RankMask
from ferry_ep.compat.refusals import checking, require
from ferry_ep.errors import Error, PeerError, UsageError
from ferry_ep.options import Quantize, Rows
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
class DispatchArgs:
    """The arguments that DeepEP's and Paddle's ``low_latency_dispatch`` have between them."""

    x: Tensor
    topk_idx: Tensor
    max_tokens: int
    num_experts: int
    quantize: Quantize | None
    int8_scales: Tensor | None = None
    totals: Tensor | None = None
    waited: Tensor | None = None


@dataclass(frozen=True, slots=True)
class CombineArgs:
    """The arguments that DeepEP's and Paddle's ``low_latency_combine`` have between them."""

    x: Tensor
    topk_idx: Tensor
    topk_weights: Tensor
    handle: Handle
    zero_copy: bool
    out: Tensor | None
    waited: Tensor | None = None


@dataclass(frozen=True, slots=True)
class _HandleState:
    """What a combine needs to know of its dispatch.

    DeepEP's handle is a tuple that callers unpack, so this is an attribute of its first tensor.
    """

    plan: Plan
    ranks: tuple[int, ...]
    """The ranks that were not masked at the time."""
    shape: tuple[int, int, int]
    num_experts: int
    topk_idx: Tensor | None
    """Kept only under ``enable_shrink``, to plan again if a rank is masked before the combine."""


def _state_of(handle: Handle) -> _HandleState:
    state = (
        getattr(handle[0], "_ferry_state", None)
        if isinstance(handle, tuple | list) and handle
        else None
    )
    if not isinstance(state, _HandleState):
        raise UsageError("handle must come from low_latency_dispatch")
    return state


class LowLatency(Adapter):
    low_latency_mode: bool
    _mask: RankMask | None = None
    _zero_copy_rows: Tensor | None = None

    def _require_mode(self, timing: Timing) -> None:
        require(self.low_latency_mode, "the buffer was not made with low_latency_mode")
        require(
            not (timing.async_finish and timing.return_recv_hook),
            "return_recv_hook excludes async_finish",
        )

    def _among_unmasked(self, num_experts: int | None, call: Callable[[Communicator], T]) -> T:
        ep = self._ep
        return call(ep) if self._mask is None else self._mask.run(num_experts, call)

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
        in_halves = timing.return_recv_hook and (self._mask is None or stream is not None)

        def start(ep: Communicator) -> tuple[T, list[Finish]]:
            results, finish = begin(ep, in_halves)
            if in_halves:
                return results, [finish]
            finish()
            return results, []

        def call() -> tuple[T, list[Finish]]:
            return self._among_unmasked(num_experts, start)

        if timing.async_finish:
            (results, unfinished), event = self._on_comm_stream(call, inputs, None, True)
        else:
            (results, unfinished), event = self._on_current_stream(call), self._overlap()

        @uncompiled
        def hook() -> None:
            if unfinished and stream is None:
                self._on_current_stream(unfinished.pop())
            elif unfinished:
                with self._framework.using(stream):
                    self._on_current_stream(unfinished.pop())

        return results, event, hook if timing.return_recv_hook else None

    def _received(self, ep: Communicator, pending: Pending[Any]) -> bool:
        """Run a receive half. Gives False if it failed in a way that masking a rank will mend.

        The operation is then void, and the next call forms a new group.
        """
        try:
            pending.wait()
        except Error as error:
            if self._mask is None or (self._mask.uses(ep) and not isinstance(error, PeerError)):
                raise
            return False
        return True

    def _staging_rows(
        self, ep: Communicator, shape: Sequence[int], dtype: Any, *, exposed: bool
    ) -> Tensor:
        """Allocate a combine's input in the heap, unless a graph would hold it there for good."""
        if self._framework.capturing():
            return self._framework.empty(tuple(shape), dtype)
        return self._framework.empty_in_heap(ep.engine, tuple(shape), dtype, exposed)

    def _by_unmasked_rank(
        self, ep: Communicator, table: Tensor | None
    ) -> tuple[Tensor | None, Finish]:
        """Gives a stand-in for ``table``, and a function that adds the stand-in to it.

        The table's last axis has every rank, and the stand-in's only those that are not masked.
        """
        if table is None or ep.world_size == self._size:
            return table, lambda: None
        part = self._framework.zeros((*table.shape[:-1], ep.world_size), table.dtype)

        def add() -> None:
            for index, rank in enumerate(ep.origins):
                table[..., rank] += part[..., index]

        return part, add

    def _dispatch(
        self, args: DispatchArgs, timing: Timing, check: Callable[[], None]
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        def begin(ep: Communicator, in_halves: bool) -> tuple[tuple[Rows, Tensor, Handle], Finish]:
            with checking(ep, "dispatch"):
                self._require_mode(timing)
                check()
                self._check_dispatch(args)
            waited, add_waits = self._by_unmasked_rank(ep, args.waited)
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
                    _, _, (_, runs, *_) = results
                    runs.zero_()

            return results, finish

        inputs = (args.x, args.topk_idx, args.int8_scales, args.totals, args.waited)
        results, event, hook = self._run(timing, args.num_experts, begin, inputs)
        self._zero_copy_rows = None
        return (*results, event, hook)

    def _check_dispatch(self, args: DispatchArgs) -> None:
        tokens = args.x.shape[0]
        require(
            tokens <= args.max_tokens,
            f"there are {tokens} tokens, but num_max_dispatch_tokens_per_rank is {args.max_tokens}",
        )
        experts = len(self._own_experts(args.num_experts))
        self._require_vector(args.totals, "cumulative_local_expert_recv_stats", "int32", experts)
        self._require_vector(args.int8_scales, "expertwise_scale", "float32", args.num_experts)

    def _results(
        self, ep: Communicator, args: DispatchArgs, got: Dispatched
    ) -> tuple[tuple[Rows, Tensor, Handle], Finish]:
        """Gives DeepEP's results, and a function that fills in the handle after the receive."""
        own = self._own_experts(args.num_experts)
        rows: Tensor = got.x
        counts = got.counts
        experts, capacity, hidden = shape = tuple((rows[0] if args.quantize else rows).shape)
        tokens = self._new(experts, capacity)
        if ep.world_size == self._size:
            runs = self._new(experts, self._size, dtype="int64")
        else:
            runs = self._framework.zeros((experts, self._size), self._framework.dtype("int64"))
        unmasked_runs, add_runs = self._by_unmasked_rank(ep, runs)
        if args.int8_scales is not None:
            rows = self._new(*shape, dtype="int8")
        # A placement table gives a rank that has fewer experts than the others empty entries.
        padded = experts != len(own)

        def describe() -> None:
            totals = None if padded else args.totals
            tables.describe_plan(
                ep, got.plan, got.counts, row_tokens=tokens, runs=unmasked_runs, totals=totals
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
        kept = None if self._mask is None else args.topk_idx.clone()
        first._ferry_state = _HandleState(
            got.plan, ep.origins, (len(own), capacity, hidden), args.num_experts, kept
        )
        return (rows, counts, (first, second, args.max_tokens, hidden, args.num_experts)), describe

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """Memory that peers can read, for the next call if that is a combine with ``zero_copy``."""
        self._zero_copy_rows = self._staging_rows(
            self._ep, _state_of(handle).shape, self._framework.dtype("bfloat16"), exposed=True
        )
        return self._zero_copy_rows

    def _combine(
        self, args: CombineArgs, timing: Timing, check: Callable[[], None]
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        zero_copy_rows, self._zero_copy_rows = self._zero_copy_rows, None
        num_experts = None
        with suppress(UsageError):  # ``begin`` raises this error on every rank.
            num_experts = _state_of(args.handle).num_experts

        def begin(ep: Communicator, in_halves: bool) -> tuple[Tensor, Finish]:
            with checking(ep, "combine"):
                self._require_mode(timing)
                check()
                state = _state_of(args.handle)
                require(
                    tuple(args.x.shape[:-1]) == state.shape[:-1],
                    f"x is {list(args.x.shape)}, but must be {list(state.shape)}",
                )
                require(
                    zero_copy_rows is not None or not args.zero_copy,
                    "zero_copy needs get_next_low_latency_combine_buffer just before it",
                )
                require(set(ep.origins) <= set(state.ranks), "a rank has been unmasked since")
                x: Tensor = zero_copy_rows if args.zero_copy else args.x
                plan, out = state.plan, args.out
                padded = ep.world_size < self._size and state.num_experts % self._size != 0
                stale = ep.origins != state.ranks or padded
                # DeepEP has read x when the call returns. Ferry reads it in the receive half too.
                if in_halves and not (args.zero_copy or stale):
                    x = self._staging_rows(ep, x.shape, x.dtype, exposed=False)
                    tables.copy_rows(ep, plan, args.x, out=x)
            if stale:
                x, plan = self._without_masked(ep, state, x, args.handle[1])
            if out is None:
                out = self._framework.empty((plan.tokens, x.shape[-1]), x.dtype)
            waited, add_waits = self._by_unmasked_rank(ep, args.waited)
            options: dict[str, Any] = {
                "topk_idx": args.topk_idx,
                "topk_weights": args.topk_weights,
                "waited": waited,
            }
            if not in_halves:
                return ep.combine(x, plan, out=out, **options), add_waits
            pending = ep.combine_send(x, plan, out=out, guard=False, **options)
            return out, lambda: add_waits() if self._received(ep, pending) else out.fill_(math.nan)

        inputs = (args.x, zero_copy_rows, args.topk_idx, args.topk_weights, args.out, args.waited)
        return self._run(timing, num_experts, begin, inputs)

    def _without_masked(
        self, ep: Communicator, state: _HandleState, x: Tensor, runs: Tensor
    ) -> tuple[Tensor, Plan]:
        """Plan again among the ranks that are left, and close the gaps of the others' rows."""
        nothing = self._new(state.plan.tokens, 0)
        got = ep.dispatch(
            nothing,
            state.topk_idx,
            layout="masked",
            capacity=state.shape[1],
            num_experts=state.num_experts,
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
        self._zero_copy_rows = None
        self._among_unmasked(num_experts, self._barrier)
