"""A communicator's whole calls: dispatch and combine, and the heap that serves them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import numpy as np

from ferry_ep import _native, edits, operators, spare
from ferry_ep.errors import UsageError
from ferry_ep.frameworks import Frameworks
from ferry_ep.operators import own
from ferry_ep.plans import Plan
from ferry_ep.results import Dispatched, Tensor
from ferry_ep.rules import Rules

Layout = Literal["expert", "rank", "masked"]
Quantize = Literal["fp8", "fp8_pow2", "fp8_ue8m0"]
ScaleLayout = Literal["row", "column"]
Operation = Literal["dispatch", "combine"]
Rows = Tensor | tuple[Tensor, Tensor]


class Operations:
    """A part of ``Communicator``, which sets these attributes."""

    route: str
    _native: _native.Communicator
    _frameworks: Frameworks
    _name: str
    _drops: bool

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
        zero_spare: bool | None = None,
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
            quantize: Converts bf16 to FP8 E4M3 on the way, with a scale for each 128 channels:
                float32, a float32 power of two, or that power's exponent packed four to an int32.
            scale_layout: The memory order of the scales that arrive.
            plan: Repeats an earlier dispatch's routing, weights and layout with new rows.
            num_experts: Overrides the communicator's for this call.
            rules: Routing by a mask, and another order for combine's sum.
            waited: int64 ``[ranks]``: is increased by the nanoseconds spent waiting for each.
            heap: Whether the rows may arrive in the heap, or must be in an ordinary tensor.
            zero_spare: Whether to zero the rows that a capacity leaves spare. By default that is
                done wherever gradients may be computed, since they would reach the experts'.
        """
        options = (layout, alignment, capacity, quantize, scale_layout, plan, num_experts)
        inputs = (x, topk_idx, topk_weights)
        return self._dispatch(inputs, (*options, rules, waited, heap), zero_spare)

    def _dispatch(
        self,
        inputs: tuple[Any, Any, Any],
        options: tuple[Any, ...],
        zero_spare: bool | None,
        eager: bool = False,
    ) -> Dispatched:
        x, topk_idx, weights = inputs
        capacity, plan = options[2], options[5]
        if self.route == "alone" and not operators.compiling():
            self._frameworks.streamed.follow(x)
        if not operators.needed(plan, x, weights):
            if plan is not None:
                options = (*options[:5], own(self._native, plan), *options[6:])
            got = self._native.dispatch(*inputs, options)
            return self._arrived(got, self._dropped(topk_idx), plan, zero_spare)
        from ferry_ep.operators import calls

        result = calls.dispatch(self._name, *inputs, options, zero_spare)
        if not isinstance(result, str):
            result.dropped = self._dropped(topk_idx)
            if plan is not None and not operators.compiling():
                plan.issued = result.plan.detach().issued
            return result
        if eager:
            self.refuse("dispatch", result, host_waits=capacity is None and plan is None)
        return operators.outside_graph(lambda: self._dispatch(inputs, options, zero_spare, True))

    def _arrived(
        self, got: tuple[Any, ...], dropped: Tensor | None, earlier: Plan | None, zero: bool | None
    ) -> Dispatched:
        """From what a route's dispatch gives."""
        x, counts, weights, ids, plan, host_counts = got
        if weights is not None or plan.capacity is not None:
            framework = self._frameworks.of(counts)
            if plan.capacity is not None:
                zeroed = spare.choose(zero, earlier, framework.may_train)
                if zeroed:
                    spare.zero(self._native, framework, plan, counts, x, weights)
                if earlier is not plan:
                    plan.zeroed = zeroed
            if weights is not None and plan.layout != "rank":
                edits.issue_weights(framework, plan, weights)
                if earlier is not None and earlier is not plan:  # It was made for an operator.
                    earlier.issued = (*edits.still_watched(earlier), *plan.issued)
        return Dispatched(x, counts, weights, ids, plan, dropped, host_counts)

    def _dropped(self, topk_idx: Tensor | None) -> Tensor | None:
        flagged = self._drops and topk_idx is not None
        return self._frameworks.missing_among(topk_idx) if flagged else None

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
        """
        return self._combine(x, plan, (weighted, bias, out, topk_idx, topk_weights, waited, heap))

    def _combine(
        self, x: Tensor, plan: Any, options: tuple[Any, ...], eager: bool = False
    ) -> Tensor:
        if not operators.compiling():
            self._require_weights_unedited(plan, options)
        if not operators.needed(plan, x, *options[1:5]):
            return self._native.combine(x, own(self._native, plan), options)
        from ferry_ep.operators import calls

        total = calls.combine(self._name, x, plan, options)
        if not isinstance(total, str):
            return total
        if eager:
            self.refuse("combine", total)
        return operators.outside_graph(lambda: self._combine(x, plan, options, True))

    def _require_weights_unedited(self, plan: Any, options: tuple[Any, ...]) -> None:
        applied = options[0] is not False and options[4] is None
        if applied and edits.weights_were_edited(self._frameworks, plan):
            self.refuse("combine", edits.EDITED_WEIGHTS)

    def refuse(self, operation: Operation, reason: str, *, host_waits: bool = False) -> NoReturn:
        """Take this rank's turn in an operation whose input is bad, so that every rank raises.

        ``host_waits`` says that it would have been a dispatch with neither capacity nor plan.
        """
        self._native.refuse(operation, reason, host_waits)

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Tensor:
        """Allocate a tensor in the heap, or an ordinary one if the heap is full.

        A torch or Paddle dtype gives a tensor of that framework, and a NumPy dtype an array.
        """
        dims = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in dims):
            raise UsageError(f"empty: shape is {shape!r}, but must hold integers of 0 or more")
        return self._frameworks.empty(self._native, tuple(map(int, dims)), dtype)

    def in_heap(self, tensor: Tensor) -> bool:
        """Whether peers can address ``tensor`` where it lies."""
        framework = self._frameworks.find(tensor)
        return framework is not None and self._native.in_heap(framework.address(tensor))
