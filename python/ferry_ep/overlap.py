"""A communicator's calls that return before their operation has ended.

The halves split an operation into a send and a receive on the caller's stream. The ``_async`` calls
run a whole operation on the communicator's own stream.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar
from weakref import ref

from ferry_ep import operators
from ferry_ep.edits import EDITED_WEIGHTS, InputGuard
from ferry_ep.engines.interface import Ticket
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.compiler import compiling, outside_graph
from ferry_ep.operations import Operations
from ferry_ep.operators import engine_plan
from ferry_ep.options import (
    CombineOptions,
    DispatchOptions,
    Layout,
    Operation,
    Quantize,
    Rows,
    ScaleLayout,
)
from ferry_ep.pending import Pending
from ferry_ep.plans import Plan, TensorPlan
from ferry_ep.results import Dispatched, Tensor
from ferry_ep.rules import Rules
from ferry_ep.signals import Signals

T = TypeVar("T")

# No operator is a half, so where `operators.needed` holds, a send half has three cases. A call that
# needs a gradient is refused. Compiled code breaks its graph at the engine's half. That leaves meta
# and fake tensors, for which the whole operation runs at once.
_NO_GRADIENT = "{0}_send records no gradient. Use {0}_async, or torch.no_grad()"


def _by_name(names: Sequence[str], args: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise TypeError(f"{len(args)} arguments were given by position, but only {names} may be")
    return dict(**dict(zip(names, args, strict=False)), **options)


class Holder(Protocol):
    """Whatever will run the receive half of an operation."""

    ticket: Ticket


class Overlap(Operations):
    """A base class of ``Communicator``."""

    _holders: deque[ref[Holder]]
    """Those of the latest operations in halves. Any earlier operation has ended."""

    def hold(self, holder: Holder) -> None:
        """Keep ``check`` from finishing an operation for as long as its holder lives."""
        self._holders.append(ref(holder))

    def _held_tickets(self) -> list[Ticket]:
        holders = [each() for each in self._holders]
        return [each.ticket for each in holders if each is not None and each.ticket is not None]

    def dispatch_send(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        layout: Layout | None = None,
        alignment: int | None = None,
        capacity: int | None = None,
        quantize: Quantize | None = None,
        scale_layout: ScaleLayout = "row",
        plan: Plan | None = None,
        num_experts: int | None = None,
        rules: Rules | None = None,
        waited: Tensor | None = None,
        heap: bool = True,
        num_sms: int | None = None,
        zero_spare: bool | None = None,
        overflow: Tensor | None = None,
        global_scale: Tensor | None = None,
        guard: bool = True,
    ) -> Pending[Dispatched]:
        """Run the send half of ``dispatch``. ``wait`` runs the receive half.

        The inputs may change as soon as this returns: where the receive half reads ``x``, this
        copies it. ``guard=False`` spares that copy, for an ``x`` that stays as it is.
        """
        options = DispatchOptions(
            layout,
            alignment,
            capacity,
            quantize,
            scale_layout,
            plan,
            num_experts,
            rules,
            waited,
            heap,
            num_sms,
            overflow,
            global_scale,
        )
        if operators.needed(plan, x, topk_weights):
            if operators.records(plan, x, topk_weights):
                reason = _NO_GRADIENT.format("dispatch")
                self.refuse("dispatch", reason, host_waits=options.host_waits)
            if not compiling():
                whole = self._dispatch(x, topk_idx, topk_weights, options, zero_spare)
                return Pending(lambda _: whole, reserve=lambda: whole)
        self.frameworks.follow(x)
        engine, watch = self.engine, None
        if waited is not None or overflow is not None:
            watch = InputGuard(self.frameworks)
            for name, value in (("waited", waited), ("overflow", overflow)):
                pin = functools.partial(watch.pin, name, value)
                self._or_refuse("dispatch", pin, options.host_waits)
        if type(plan) is TensorPlan:
            options = options._replace(plan=engine_plan(engine, plan))
        ticket = engine.dispatch_send(x, topk_idx, topk_weights, options, bool(guard), watch)
        dropped = self._dropped(topk_idx) if self._drops else None

        def reserve() -> Dispatched:
            got = engine.dispatch_reserve(ticket)
            got.dropped = dropped
            return got

        def finish(_: bool) -> Dispatched:
            got = engine.dispatch_receive(ticket)
            self._finish_dispatch(got, plan, zero_spare, options.scale_layout)
            got.dropped = dropped
            return got

        pending = Pending(finish, None, reserve, ticket)
        self.hold(pending)
        return pending

    def combine_send(
        self,
        x: Tensor,
        plan: Plan,
        *,
        weighted: bool = True,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        out: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        waited: Tensor | None = None,
        heap: bool = True,
        num_sms: int | None = None,
        signals: Signals | None = None,
        guard: bool = True,
    ) -> Pending[Tensor]:
        """Run the send half of ``combine``. ``wait`` runs the receive half and reads ``bias``.

        The receive half reads the other inputs too. So ``wait`` raises if one has been edited in
        place, and an input whose edits cannot be detected is copied. ``guard=False`` does neither.
        Nor is either done for an ``x`` that has ``signals``, since its producer is editing it.
        """
        options = CombineOptions(
            weighted, bias, out, topk_idx, topk_weights, waited, heap, num_sms, signals
        )
        if operators.needed(plan, x, bias, out, topk_weights):
            if operators.records(plan, x, bias, out, topk_weights):
                self.refuse("combine", _NO_GRADIENT.format("combine"))
            if not compiling():
                whole = self._combine(x, plan, options)
                return Pending(lambda _: whole)
        return self.begin_combine(x, plan, options, guard)

    def begin_combine(
        self, x: Tensor, plan: Plan, options: CombineOptions, guard: bool
    ) -> Pending[Tensor]:
        """``combine_send``, for a call that needs no operator."""
        watch = InputGuard(self.frameworks) if guard else None
        if watch is not None:
            try:
                x, options = outside_graph(self._guarded, watch, x, plan, options)
            except Exception as error:
                return self._pending(self.engine.refuse_combine_send(str(error)))
        if self._uses_edited_weights(plan, options):
            return self._pending(self.engine.refuse_combine_send(EDITED_WEIGHTS))
        own_plan = engine_plan(self.engine, plan)
        return self._pending(self.engine.combine_send(x, own_plan, options, watch))

    def _guarded(
        self, watch: InputGuard, x: Tensor, plan: Plan, options: CombineOptions
    ) -> tuple[Tensor, CombineOptions]:
        """What to give a combine in halves in place of the caller's arguments."""
        bias, out, waited = options.bias, options.out, options.waited
        if bias is not None or out is not None or waited is not None:
            for name, value in (("bias", bias), ("out", out), ("waited", waited)):
                watch.pin(name, value)
        if options.signals is None:
            x = watch.keep("x", x, lambda plain: self._copy_rows(plan, plain))
        else:
            watch.pin("x", x)
        if options.topk_idx is None and options.topk_weights is None:
            return x, options
        return x, options._replace(
            topk_idx=watch.keep("topk_idx", options.topk_idx),
            topk_weights=watch.keep("topk_weights", options.topk_weights),
        )

    def _pending(self, ticket: Ticket) -> Pending[Tensor]:
        """The rest of a combine whose send half gave this ticket."""
        pending = Pending(
            lambda keep_input: self.engine.combine_receive(ticket, keep_input),
            lambda: self.engine.combine_release(ticket),
            ticket=ticket,
        )
        self.hold(pending)
        return pending

    def _copy_rows(self, plan: Any, x: Tensor) -> Tensor:
        """Copy the rows of ``x`` that a combine reads. The copy is in the heap if ``x`` is."""
        framework, shape = self.frameworks.of(x), tuple(x.shape)
        if self.in_heap(x):
            copy = framework.empty_in_heap(self.engine, shape, x.dtype, exposed=False)
        else:
            self.frameworks.follow(x)
            copy = framework.empty(shape, x.dtype)
        try:
            self.engine.copy_rows(engine_plan(self.engine, plan), x, copy)
        except UsageError:
            return x  # The combine will say what is wrong with it, on every rank.
        return copy

    def _or_refuse(
        self, operation: Operation, prepare: Callable[[], T], host_waits: bool = False
    ) -> T:
        """Call ``prepare``. If it raises, the operation fails on every rank, so that none waits."""
        try:
            return outside_graph(prepare)
        except Exception as error:
            self.refuse(operation, str(error), host_waits=host_waits)

    def dispatch_async(
        self, *args: Any, after: Any = None, guard: bool = True, **options: Any
    ) -> Pending[Dispatched]:
        """Run ``dispatch`` on the communication stream. ``wait`` makes the current stream wait.

        It starts after the work now on the current stream, or after the CUDA event ``after``. Its
        inputs are guarded as in ``combine_send``; if one is copied, it starts after both.
        """
        options = _by_name(("x", "topk_idx", "topk_weights"), args, options)
        return self._run_async("dispatch", self.dispatch, options, after, guard)

    def combine_async(
        self, *args: Any, after: Any = None, guard: bool = True, **options: Any
    ) -> Pending[Tensor]:
        """Run ``combine`` on the communication stream, as ``dispatch_async`` does."""
        options = _by_name(("x", "plan"), args, options)
        return self._run_async("combine", self.combine, options, after, guard)

    def _run_async(
        self,
        operation: Operation,
        call: Callable[..., T],
        options: dict[str, Any],
        after: Any,
        guard: bool,
    ) -> Pending[T]:
        if self.engine.device_index < 0:  # Only the native engine on a GPU has such a stream.
            self.frameworks.wait_for(after)
            result = call(**options)
            return Pending(lambda _: result)
        framework, watch = self.frameworks.stream_owner, InputGuard(self.frameworks)

        def kept(name: str, value: Any) -> Any:
            if name in ("waited", "overflow") or value is options.get("out"):
                return value
            if name in ("x", "signals") and options.get("signals") is not None:
                return value  # Their producer is still writing them.
            return watch.keep(name, value, before_copy=before_copy)

        def before_copy(tensor: Tensor) -> None:
            framework.follow_event(after)
            framework.share_with_current_stream(tensor)  # Another stream may have allocated it.

        def require_unedited() -> None:
            if (reason := watch()) is not None:
                self.engine.abandon(operation, reason)

        if guard:
            planned = options.get("capacity") is not None or options.get("plan") is not None
            options = self._or_refuse(
                operation, lambda: {name: kept(name, v) for name, v in options.items()}, not planned
            )
        start = None if watch.copied else after
        return framework.run_async(
            lambda: call(**options), tuple(options.values()), start, require_unedited
        )
