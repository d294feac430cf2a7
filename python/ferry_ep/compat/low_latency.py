"""The low-latency mode of DeepEP's V1: Ferry's masked layout, with exact sums."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ferry_ep.communicator import Communicator
from ferry_ep.compat.adapter import Adapter, opaque
from ferry_ep.compat.combine_buffers import CombineBuffer, CombineBuffers
from ferry_ep.compat.events import EventOverlap
from ferry_ep.compat.fp4 import Fp4
from ferry_ep.compat.gemm_signals import GemmSignals
from ferry_ep.compat.handle_tables import LazyHandle
from ferry_ep.compat.hooks import CombineHook, DispatchHook, Hook
from ferry_ep.compat.low_latency_handle import (
    Handle,
    HandleState,
    LowLatencyTables,
    state_of,
)
from ferry_ep.compat.refusals import require
from ferry_ep.errors import UsageError
from ferry_ep.options import CombineOptions, DispatchOptions, Quantize, Rows
from ferry_ep.results import Tensor
from ferry_ep.rules import Rules

T = TypeVar("T")
Steps = tuple[Callable[[], object], ...]

_NO_MODE = "the buffer was not made with low_latency_mode"


class DispatchArgs(NamedTuple):
    """The arguments that DeepEP's and Paddle's ``low_latency_dispatch`` have between them."""

    x: Tensor
    topk_idx: Tensor
    max_tokens: int
    num_experts: int
    quantize: Quantize | None
    async_finish: bool
    return_recv_hook: bool
    totals: Tensor | None = None
    waited: Tensor | None = None
    mistake: str | None = None
    """What is wrong with the caller's other arguments."""
    int8_scales: Tensor | None = None
    fp4: Fp4 | None = None


class CombineArgs(NamedTuple):
    """The arguments that DeepEP's and Paddle's ``low_latency_combine`` have between them."""

    x: Tensor
    topk_idx: Tensor
    topk_weights: Tensor
    state: HandleState | None
    zero_copy: bool
    async_finish: bool
    return_recv_hook: bool
    out: Tensor | None
    waited: Tensor | None = None
    mistake: str | None = None
    signals: GemmSignals | None = None


Args = TypeVar("Args", DispatchArgs, CombineArgs)


@functools.lru_cache(maxsize=64, typed=True)
def _dispatch_options(
    ranks: int, max_tokens: int, num_experts: int, quantize: Quantize | None
) -> DispatchOptions:
    return DispatchOptions(
        layout="masked",
        capacity=ranks * max_tokens,
        quantize=quantize,
        scale_layout="column",
        num_experts=num_experts,
        rules=Rules(max_tokens=max_tokens),
    )


class LowLatency(Adapter):
    low_latency_mode: bool
    _combine_buffers: CombineBuffers
    _next_combine_buffer: CombineBuffer | None = None
    _buffer_takers: tuple[object, ...] = ()
    """The handles that have asked for a buffer in a row. ``_next_combine_buffer`` is the last's."""
    _handle_has_hidden = True

    def _check_flags(self, args: DispatchArgs | CombineArgs) -> None:
        if not self.low_latency_mode:
            raise UsageError(_NO_MODE)
        if args.async_finish and args.return_recv_hook:
            raise UsageError("return_recv_hook excludes async_finish")
        if args.mistake is not None:
            raise UsageError(args.mistake)

    def _run(
        self, begin: Callable[[Communicator, Args], tuple[T, Hook | None]], args: Args
    ) -> tuple[T, EventOverlap, Hook | None]:
        """``begin(ep, args)`` gives the results, and the hook of a call in halves."""
        if self._stream is None:
            self._framework.follow(args)
        if args.async_finish:
            (results, hook), event = self._in_order(begin, (self._ep, args), None, True)
        else:
            (results, hook), event = begin(self._ep, args), self._overlap()
        return results, event, hook

    def _dispatch(
        self, args: DispatchArgs
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        self._next_combine_buffer = None
        (rows, counts, handle), event, hook = self._run(self._begin_dispatch, args)
        return rows, counts, handle, event, hook

    def _check_dispatch(self, args: DispatchArgs) -> None:
        self._check_flags(args)
        if (tokens := args.x.shape[0]) > args.max_tokens:
            raise UsageError(
                f"there are {tokens} tokens, but num_max_dispatch_tokens_per_rank is "
                f"{args.max_tokens}"
            )
        if args.totals is not None:
            experts = len(self._own_experts(args.num_experts))
            self._require_vector(
                args.totals, "cumulative_local_expert_recv_stats", "int32", experts
            )
        if args.int8_scales is not None:
            self._require_vector(args.int8_scales, "expertwise_scale", "float32", args.num_experts)

    def _begin_dispatch(
        self, ep: Communicator, args: DispatchArgs
    ) -> tuple[tuple[Rows, Tensor, Handle], Hook | None]:
        engine, source, in_halves = ep.engine, self._table_source, args.return_recv_hook
        x, topk_idx, max_tokens, num_experts, quantize = args[:5]
        try:
            self._check_dispatch(args)
            options = _dispatch_options(self._size, max_tokens, num_experts, quantize)
            weights, hidden = None, x.shape[-1]
            if args.fp4 is not None:
                x, weights, options, hidden = args.fp4.sending(x, topk_idx, options)
        except Exception as error:
            engine.refuse("dispatch", str(error), False)
        then: Steps = ()
        if args.waited is not None:
            options = options._replace(waited=args.waited)
        if in_halves:
            ticket = engine.dispatch_send(x, topk_idx, weights, options, True, None)
            got = engine.dispatch_reserve(ticket)
        else:
            got = engine.dispatch(x, topk_idx, weights, options)

        rows: Any = got.x
        counts, experts = got.counts, got.plan.local_experts
        capacity = self._size * max_tokens
        if args.int8_scales is not None:
            rows, convert = self._as_int8(ep, args, rows, counts)
            then += (convert,)
        if ep.placement is not None:
            # The table gives a rank that has fewer experts than the others empty entries.
            experts = len(self._own_experts(num_experts))
            is_pair = isinstance(rows, tuple)
            rows = tuple(part[:experts] for part in rows) if is_pair else rows[:experts]
            counts = counts[:experts]
        if args.fp4 is not None:
            rows = args.fp4.received(rows, got.weights)
        state = HandleState(got.plan, (experts, capacity, hidden))
        tables = LowLatencyTables(source, got, not in_halves)
        tables.state, tables.totals = state, args.totals
        state.declared = max_tokens, num_experts
        sizes = (
            (max_tokens, hidden, num_experts)
            if self._handle_has_hidden
            else (max_tokens, num_experts)
        )
        handle: Handle
        if source.fills_at_once or args.totals is not None:
            handle = (*(tables.tensors() if in_halves else tables.fill(engine)), *sizes)
        else:
            handle = LazyHandle((tables, tables, *sizes))
            source.defer(tables)

        if not in_halves:
            for step in then:
                step()
            return (rows, counts, handle), None
        hook = DispatchHook(ep, ticket)
        hook.tables, hook.then = tables, then
        return (rows, counts, handle), hook

    def _as_int8(
        self, ep: Communicator, args: DispatchArgs, rows: Tensor, counts: Tensor
    ) -> tuple[Tensor, Callable[[], None]]:
        """Gives Paddle's int8 rows, and the step that fills them."""
        own, scales = self._own_experts(args.num_experts), args.int8_scales
        out = self._framework.empty(tuple(rows.shape), self._framework.dtype("int8"))
        assert scales is not None
        own_scales = scales[own.start : own.stop]
        return out, functools.partial(ep.engine.to_int8, rows, counts, own_scales, out)

    @opaque
    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """Memory that peers can read, for the next call if that is a combine with ``zero_copy``."""
        if (state := state_of(handle)) is None:
            raise UsageError("handle must come from low_latency_dispatch")
        if state.mistake is not None:
            raise UsageError(state.mistake)
        # A caller may ask again for each part that it writes, since DeepEP gives the same memory.
        takers = () if self._next_combine_buffer is None else self._buffer_takers
        if self._next_combine_buffer is None or takers[-1] != state.identity():
            self._next_combine_buffer = self._combine_buffers.take(self._ep, state.shape)
            self._buffer_takers = (*takers, state.identity())
        return self._next_combine_buffer.rows.detach()

    def _combine(self, args: CombineArgs) -> tuple[Tensor, EventOverlap, Hook | None]:
        if not args.zero_copy:
            self._next_combine_buffer = None  # It stays the caller's, who may still be using it.
        try:
            return self._run(self._begin_combine, args)
        finally:
            self._next_combine_buffer = None

    def _check_combine(self, args: CombineArgs) -> HandleState:
        self._check_flags(args)
        state = args.state
        if state is None:
            raise UsageError("handle must come from low_latency_dispatch")
        if state.mistake is not None:
            raise UsageError(state.mistake)
        if tuple(args.x.shape)[:-1] != state.shape[:-1]:
            raise UsageError(f"x is {list(args.x.shape)}, but must be {list(state.shape)}")
        if args.zero_copy and self._next_combine_buffer is None:
            raise UsageError("zero_copy needs get_next_low_latency_combine_buffer just before it")
        if args.zero_copy and state.identity() in self._buffer_takers[:-1]:
            raise UsageError(
                "zero_copy reads only the last buffer from get_next_low_latency_combine_buffer, "
                "but another handle has taken one since this one did. Combine before the next asks"
            )
        return state

    def _begin_combine(self, ep: Communicator, args: CombineArgs) -> tuple[Tensor, Hook | None]:
        engine, buffer, out = ep.engine, self._next_combine_buffer, args.out
        in_halves = args.return_recv_hook
        try:
            state = self._check_combine(args)
            x, plan = args.x if buffer is None else buffer.rows, state.plan
            signals = None if args.signals is None else args.signals.native(engine.device_index)
            if out is None and in_halves:
                out = self._framework.empty((plan.tokens, x.shape[-1]), x.dtype)
        except Exception as error:
            engine.refuse("combine", str(error), False)
        # DeepEP has read the caller's x when the call returns.
        snapshot = in_halves and buffer is None
        then: Steps = ()
        if buffer is not None:
            if args.async_finish:
                self._framework.share_with_current_stream(buffer.rows)
            then += (functools.partial(self._combine_buffers.give_back, buffer),)
        options = CombineOptions(
            out=out,
            topk_idx=args.topk_idx,
            topk_weights=args.topk_weights,
            waited=args.waited,
            heap=False,
            signals=signals,
            snapshot=snapshot,
        )
        if not in_halves:
            out = engine.combine(x, plan, options)
            for step in then:
                step()
            return out, None
        hook = CombineHook(ep, engine.combine_send(x, plan, options, None))
        hook.then = then
        return out, hook

    @opaque
    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Ferry has nothing to clean, so this is only a barrier on the current stream."""
        require(self.low_latency_mode, _NO_MODE)
        self._next_combine_buffer = None
        self._barrier(self._ep)
