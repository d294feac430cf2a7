"""A communicator's calls that return before they have ended: the halves, and its own stream."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ferry_ep import edits, operators
from ferry_ep.errors import UsageError
from ferry_ep.operations import Layout, Operation, Operations, Quantize, Rows, ScaleLayout
from ferry_ep.operators import own
from ferry_ep.pending import Pending
from ferry_ep.plans import Plan
from ferry_ep.results import Dispatched, Tensor
from ferry_ep.rules import Rules

T = TypeVar("T")


def _by_name(names: Sequence[str], args: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise TypeError(f"{len(args)} arguments were given by position, but only {names} may be")
    return dict(**dict(zip(names, args, strict=False)), **options)


class Overlap(Operations):
    """A part of ``Communicator``."""

    _held: WeakValueDictionary[int, Pending[Any]]
    """By ticket: the operations that somebody may still wait for."""

    def _require_no_gradient(
        self,
        operation: Operation,
        plan: Any,
        *inputs: Any,
        host_waits: bool = False,
    ) -> None:
        if operators.records(plan, *inputs):
            reason = (
                f"{operation}_send records no gradient. Use {operation}_async, or torch.no_grad()"
            )
            self.refuse(operation, reason, host_waits=host_waits)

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
        zero_spare: bool | None = None,
        guard: bool = True,
    ) -> Pending[Dispatched]:
        """Run the send half of ``dispatch``. ``wait`` runs the receive half.

        The inputs may change as soon as this returns: where the receive half reads ``x``, this
        copies it. ``guard=False`` spares that copy, for an ``x`` that stays as it is.
        """
        native, waits = self._native, capacity is None and plan is None
        self._require_no_gradient("dispatch", plan, x, topk_weights, host_waits=waits)
        first = (layout, alignment, capacity, quantize, scale_layout)
        last = (num_experts, rules, waited, heap)
        if self.route != "native":  # These have no halves.
            whole = self._dispatch((x, topk_idx, topk_weights), (*first, plan, *last), zero_spare)
            return Pending(lambda _: whole, reserve=lambda: whole)
        watch = None
        if waited is not None:
            watch = edits.Guard(self._frameworks)
            self._or_refuse("dispatch", functools.partial(watch.pin, "waited", waited), waits)
        options = (*first, own(native, plan), *last)
        ticket = native.dispatch_send(x, topk_idx, topk_weights, options, bool(guard), watch)
        dropped = self._dropped(topk_idx)

        def reserve() -> Dispatched:
            got = native.dispatch_reserve(ticket)
            return Dispatched(*got[:5], dropped, got[5])

        def finish(_: bool) -> Dispatched:
            return self._arrived(native.dispatch_receive(ticket), dropped, plan, zero_spare)

        pending = self._held[ticket] = Pending(finish, reserve=reserve)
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
        guard: bool = True,
    ) -> Pending[Tensor]:
        """Run the send half of ``combine``. ``wait`` runs the receive half and reads ``bias``.

        That reads the other inputs too. So ``wait`` raises if torch has counted an edit to one, and
        where it counts none for just that tensor, this copies it. ``guard=False`` does neither.
        """
        native = self._native
        self._require_no_gradient("combine", plan, x, bias, out, topk_weights)
        watch = edits.Guard(self._frameworks) if guard else None
        if watch is not None:

            def kept() -> tuple[Tensor, Tensor, Tensor]:
                for name, value in (("bias", bias), ("out", out), ("waited", waited)):
                    if value is not None:
                        watch.pin(name, value)
                rows = watch.keep("x", x, lambda plain: self._copy_rows(plan, plain))
                return (
                    rows,
                    watch.keep("topk_idx", topk_idx),
                    watch.keep("topk_weights", topk_weights),
                )

            x, topk_idx, topk_weights = self._or_refuse("combine", kept)
        options = (weighted, bias, out, topk_idx, topk_weights, waited, heap)
        if self.route != "native":
            quietly = self._frameworks.streamed.without_gradients

            def finish(_: bool) -> Tensor:
                if watch is not None and (reason := watch()) is not None:
                    self.refuse("combine", reason)
                with quietly():
                    return self._combine(x, plan, options)

            return Pending(finish)
        self._require_weights_unedited(plan, options)
        ticket = native.combine_send(x, own(native, plan), options, watch)
        pending = Pending(
            lambda keep_input: self._native.combine_receive(ticket, keep_input),
            lambda: self._native.combine_release(ticket),
        )
        self._held[ticket] = pending
        return pending

    def _copy_rows(self, plan: Any, x: Tensor) -> Tensor:
        """Of a combine's input: just the rows that it reads, into the heap if they lie there."""
        framework, shape = self._frameworks.of(x), tuple(x.shape)
        if self.route != "native":
            return framework.clone(x)
        if self.in_heap(x):
            copy = framework.empty_in_heap(self._native, shape, x.dtype, exposed=False)
        else:
            copy = framework.empty(shape, x.dtype)
        try:
            self._native.copy_rows(own(self._native, plan), (x, copy))
        except UsageError:
            return x  # The combine says what is wrong with it.
        return copy

    def _or_refuse(self, operation: Operation, prepare: Callable[[], T], waits: bool = False) -> T:
        """Whatever goes wrong before an operation, the peers must not be left waiting."""
        try:
            return operators.outside_graph(prepare)
        except Exception as error:
            self.refuse(operation, str(error), host_waits=waits)

    def dispatch_async(
        self, *args: Any, after: Any = None, guard: bool = True, **options: Any
    ) -> Pending[Dispatched]:
        """Run ``dispatch`` on the communication stream. ``wait`` makes the current stream wait.

        It starts after the work now on the current stream, or after the CUDA event ``after``. Its
        inputs are guarded as in ``combine_send``; if one is copied, it starts after both.
        """
        options = _by_name(("x", "topk_idx", "topk_weights"), args, options)
        return self._aside("dispatch", self.dispatch, options, after, guard)

    def combine_async(
        self, *args: Any, after: Any = None, guard: bool = True, **options: Any
    ) -> Pending[Tensor]:
        """Run ``combine`` on the communication stream, as ``dispatch_async`` does."""
        options = _by_name(("x", "plan"), args, options)
        return self._aside("combine", self.combine, options, after, guard)

    def _aside(
        self,
        operation: Operation,
        call: Callable[..., T],
        options: dict[str, Any],
        after: Any,
        guard: bool,
    ) -> Pending[T]:
        if self._native.device_index < 0:  # The CPU and the routes in torch have no such stream.
            if after is not None and self.route != "native":
                after.wait()
            result = call(**options)
            return Pending(lambda _: result)
        streamed, watch = self._frameworks.streamed, edits.Guard(self._frameworks)

        def kept(name: str, value: Any) -> Any:
            if name == "waited" or value is options.get("out"):
                return value
            return watch.keep(name, value, before_copy=before_copy)

        def before_copy(tensor: Tensor) -> None:
            streamed.follow_event(after)
            streamed.share_with_current_stream(tensor)  # It may have been made on another.

        def vet() -> None:
            if (reason := watch()) is not None:
                self._native.abandon(operation, reason)

        if guard:
            planned = options.get("capacity") is not None or options.get("plan") is not None
            options = self._or_refuse(
                operation, lambda: {name: kept(name, v) for name, v in options.items()}, not planned
            )
        start = None if watch.copied else after
        return streamed.aside(lambda: call(**options), tuple(options.values()), start, vet)
