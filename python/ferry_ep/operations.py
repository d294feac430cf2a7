"""A communicator's dispatch and combine, and the heap that serves them.

Each call packs its options into a named tuple. If autograd, a compiler or a tensor without values
is involved, it goes through a torch operator. Otherwise it goes straight to the engine.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ferry_ep import edits, operators, spare
from ferry_ep.engines.interface import Engine
from ferry_ep.errors import UsageError
from ferry_ep.frameworks import Frameworks
from ferry_ep.frameworks.compiler import compiling, outside_graph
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
from ferry_ep.plans import Plan, TensorPlan
from ferry_ep.results import Dispatched, Tensor
from ferry_ep.rules import Rules
from ferry_ep.signals import Signals


class Operations:
    """A base class of ``Communicator``, which sets these attributes."""

    engine: Engine
    frameworks: Frameworks
    _name: str
    """The name by which the operators find the engine."""
    _drops: bool
    """Whether the placement leaves an expert out, so that its slots are dropped."""

    def dispatch(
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
    ) -> Dispatched:
        """Send each token to the ranks that hold its experts.

        For torch tensors it records the gradients of ``x`` and ``topk_weights``.

        Args:
            x: ``[tokens, hidden]`` of any dtype, or a ``(data, scales)`` pair.
            topk_idx: ``[tokens, topk]``, int32 or int64. -1 is an unused slot.
            topk_weights: ``[tokens, topk]``, float32.
            layout: ``"expert"`` (the default) gives a row for each used slot, ordered by local
                expert, source rank, token and slot. ``"masked"`` gives the same rows as
                ``[local experts, capacity, hidden]``. ``"rank"`` gives a row for each token that
                has an expert here, ordered by source rank and token.
            alignment: Starts each expert at a multiple of this, with zeroed gaps.
            capacity: Fixes the output's rows (for each expert, when masked), so that the host
                never waits and a CUDA graph can capture the call. More rows are an error.
            quantize: Converts bf16 on the way. The ``"fp8"`` formats are E4M3 with a scale for each
                128 elements: float32, a float32 power of two, or that power's exponent packed four
                to an int32. ``"mxfp8"`` has such an exponent for each 32, and ``"nvfp4"`` is E2M1
                with an E4M3 scale for each 16.
            global_scale: For ``"nvfp4"``: a float32 tensor on the device, with the positive number
                by which this rank's rows are multiplied first, or a vector of copies of it.
            scale_layout: The memory order of the scales that arrive: ``"row"``, ``"column"``, or
                ``"swizzled"``, in the tiles of 128 rows that block-scaled GEMMs read.
            plan: Repeats an earlier dispatch's routing, weights and layout with new rows.
            num_experts: Overrides the communicator's for this call.
            rules: Routing by a mask, and another order for combine's sum.
            waited: int64 ``[ranks]``: is increased by the nanoseconds spent waiting for each.
            heap: Whether the rows may arrive in the heap, or must be in an ordinary tensor.
            num_sms: The SMs, or CPU threads, that this call and its backward pass take in place of
                the communicator's, up to this rank's share of its device.
            zero_spare: Whether to zero the rows that a capacity leaves spare. By default that is
                done wherever gradients may be computed, since they would reach the experts'.
            overflow: int32 ``[1]``, with ``capacity``, on all ranks or none. Rows that do not fit
                are then no error: this is set to 1 on every rank, and otherwise left as it is. The
                counts are zero after an overflow, and the plan's sums are NaN.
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
        return self._dispatch(x, topk_idx, topk_weights, options, zero_spare)

    def _dispatch(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        options: DispatchOptions,
        zero_spare: bool | None,
        retried: bool = False,
    ) -> Dispatched:
        self.frameworks.follow(x)
        plan = options.plan
        if operators.needed(plan, x, topk_weights):
            got = self._dispatch_by_operator(
                x, topk_idx, topk_weights, options, zero_spare, retried
            )
        else:
            if type(plan) is TensorPlan:
                options = options._replace(plan=engine_plan(self.engine, plan))
            got = self.engine.dispatch(x, topk_idx, topk_weights, options)
            self._finish_dispatch(got, plan, zero_spare, options.scale_layout)
        if self._drops:
            got.dropped = self._dropped(topk_idx)
        return got

    def _dispatch_by_operator(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        options: DispatchOptions,
        zero_spare: bool | None,
        retried: bool,
    ) -> Dispatched:
        """A call that no operator takes is tried once more as eager code, before it is refused."""
        from ferry_ep.operators import calls

        got = calls.dispatch(self._name, x, topk_idx, topk_weights, options, zero_spare)
        if not isinstance(got, str):
            if options.plan is not None and not compiling():
                options.plan.returned_weights = got.plan.detach().returned_weights
            return got
        if retried:
            self.refuse("dispatch", got, host_waits=options.host_waits)
        return outside_graph(
            lambda: self._dispatch(x, topk_idx, topk_weights, options, zero_spare, True)
        )

    def _finish_dispatch(
        self, got: Dispatched, given: Plan | None, zero_spare: bool | None, scale_layout: str
    ) -> None:
        """Zero the spare rows of an engine's result, and start to watch its weights for edits.

        ``given`` is the plan that the caller passed, if any.
        """
        plan, weights = got.plan, got.weights
        has_spare_rows = plan.capacity is not None
        if weights is None and not has_spare_rows:
            return
        framework = self.frameworks.of(got.counts)
        if has_spare_rows:
            zeroed = spare.choose(zero_spare, given, framework.may_train)
            if zeroed:
                spare.zero(self.engine, got, scale_layout)
            if given is not plan:
                plan.zeroed = zeroed
        if weights is not None and plan.layout != "rank":
            edits.note_returned_weights(framework, plan, weights)
            if given is not None and given is not plan:  # The caller's is a TensorPlan.
                given.returned_weights = (*edits.still_watched(given), *plan.returned_weights)

    def _dropped(self, topk_idx: Tensor | None) -> Tensor | None:
        return None if topk_idx is None else self.frameworks.missing_among(topk_idx)

    def combine(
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
    ) -> Tensor:
        """Return each row to its token and add them up, giving ``[tokens, hidden]``.

        For torch tensors it records the gradients of ``x``, the biases and the dispatch's weights.

        Args:
            x: bf16, fp16 or fp32, with the rows of the dispatch that made ``plan``. It is quickest
                in memory from ``empty``.
            plan: From ``dispatch``.
            weighted: Whether to apply the weights. The rank layout never does.
            bias: One or two ``[tokens, hidden]`` tensors, which come first in the sum.
            out: Where to write the result.
            topk_idx: ``[tokens, topk]``: the dispatch's ids in the order to add them in, with -1
                for those to leave out. Under ``"exact"``.
            topk_weights: ``[tokens, topk]``, in place of the dispatch's. Under ``"exact"``.
            waited: As for ``dispatch``.
            heap: Whether a large sum on the CPU may be put in the heap.
            num_sms: As for ``dispatch``.
            signals: For an ``x`` that another stream or thread is still writing: the counters that
                say which blocks of rows are ready. Such a call records no gradient.
        """
        options = CombineOptions(
            weighted, bias, out, topk_idx, topk_weights, waited, heap, num_sms, signals
        )
        return self._combine(x, plan, options)

    def _combine(
        self, x: Tensor, plan: Any, options: CombineOptions, retried: bool = False
    ) -> Tensor:
        if operators.needed(
            plan, x, options.bias, options.out, options.topk_idx, options.topk_weights
        ):
            return self._combine_by_operator(x, plan, options, retried)
        if self._uses_edited_weights(plan, options):
            self.refuse("combine", edits.EDITED_WEIGHTS)
        return self.engine.combine(x, engine_plan(self.engine, plan), options)

    def _combine_by_operator(
        self, x: Tensor, plan: Any, options: CombineOptions, retried: bool
    ) -> Tensor:
        from ferry_ep.operators import calls

        # In compiled code the operator looks for edits itself.
        if not compiling() and self._uses_edited_weights(plan, options):
            self.refuse("combine", edits.EDITED_WEIGHTS)
        total = calls.combine(self._name, x, plan, options)
        if not isinstance(total, str):
            return total
        if retried:
            self.refuse("combine", total)
        return outside_graph(lambda: self._combine(x, plan, options, True))

    def _uses_edited_weights(self, plan: Any, options: CombineOptions) -> bool:
        if options.weighted is False or options.topk_weights is not None:
            return False
        return edits.weights_were_edited(self.frameworks, plan) and bool(options.weighted)

    def refuse(self, operation: Operation, reason: str, *, host_waits: bool = False) -> NoReturn:
        """Take this rank's turn in an operation whose input is bad, so that every rank raises.

        ``host_waits`` says that it would have been a dispatch with neither capacity nor plan.
        """
        self.engine.refuse(operation, reason, host_waits)

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Tensor:
        """Allocate a tensor in the heap, or an ordinary one if the heap is full.

        A torch or Paddle dtype gives a tensor of that framework, and a NumPy dtype an array.
        """
        dims = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in dims):
            raise UsageError(f"empty: shape is {shape!r}, but must hold integers of 0 or more")
        return self.frameworks.empty(self.engine, tuple(map(int, dims)), dtype)

    def in_heap(self, tensor: Tensor) -> bool:
        """Whether peers can address ``tensor`` where it lies."""
        framework = self.frameworks.find(tensor)
        return framework is not None and self.engine.in_heap(framework.address(tensor))
