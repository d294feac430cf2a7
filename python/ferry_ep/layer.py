"""A communicator's whole layer: dispatch, the experts and combine in one call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ferry_ep.activations import Activation
from ferry_ep.frameworks.compiler import outside_graph
from ferry_ep.operations import Operations
from ferry_ep.results import Tensor

if TYPE_CHECKING:
    from ferry_ep.operators.experts import GatedMlps

NO_KERNELS = "the fused kernels need Hopper, the native route, and a build with CUDA 12.4 or later"
_DROPS = (
    "the placement leaves experts out, and experts() cannot flag the slots that are lost. Call "
    "dispatch, which does, and combine"
)


class Layer(Operations):
    """A base class of ``Communicator``."""

    _held: int
    """``local_experts``, in a form that the compiler can read."""
    _why_composed: str
    """What keeps every layer here from the fused kernels, if anything does."""

    def experts(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        gate_up: Tensor | tuple[Tensor, Tensor],
        down: Tensor | tuple[Tensor, Tensor],
        *,
        activation: Activation = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        bias: Tensor | None = None,
        capacity: int | None = None,
    ) -> Tensor:
        """Give each token's weighted sum over its experts, ``[tokens, hidden]``.

        Every rank must call it, with torch tensors. It records the gradient of each floating one.
        ``info.layer`` then says whether it ran the fused kernels.

        Args:
            x: ``[tokens, hidden]`` in bf16, fp16 or fp32. The experts and biases have its dtype.
            topk_idx: ``[tokens, topk]``, where -1 is an unused slot.
            topk_weights: ``[tokens, topk]``, of any floating dtype.
            gate_up: ``[local_experts, 2 * intermediate, hidden]``, with the gate first. For
                inference it may be ``(data, scales)``: FP8, with a scale for each 128 x 128 block.
            down: ``[local_experts, hidden, intermediate]``, in the same form.
            activation: ``"swiglu"``, ``"geglu"``, ``"geglu_tanh"``, a ``ClampedSwiglu``, or a
                function of the gate.
            gate_up_bias: ``[local_experts, 2 * intermediate]``.
            down_bias: ``[local_experts, hidden]``.
            bias: ``[tokens, hidden]``, such as a shared expert's output. It joins the fp32 sum.
            capacity: As for ``dispatch``.
        """
        from ferry_ep.operators.experts import as_mlps

        mlps = as_mlps(gate_up, down, activation, gate_up_bias, down_bias)
        self._check_layer(x, topk_idx, topk_weights, mlps, bias, capacity)
        _, hidden, inner = mlps.down.shape
        if self.fuses(x, mlps.down.dtype, hidden, inner, mlps.activation):
            return self._fused(x, topk_idx, topk_weights, mlps, bias, capacity, 0)
        return self.composed_experts(x, topk_idx, topk_weights, mlps, bias, capacity)

    def composed_experts(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        mlps: GatedMlps,
        bias: Tensor | None = None,
        capacity: int | None = None,
    ) -> Tensor:
        """``experts`` as a dispatch, torch's GEMMs and a combine. It does not check ``mlps``."""
        fp8 = mlps.scales is not None
        got = self.dispatch(
            x, topk_idx, topk_weights.float(), capacity=capacity, quantize="fp8" if fp8 else None
        )
        if fp8:
            rows = mlps.run_in_fp8(got.x, got.counts)
        else:
            rows = mlps.run(got.x, got.counts, spare=capacity is not None)
        return self.combine(rows, got.plan, bias=bias)

    def fuses(self, x: Tensor, dtype: Any, hidden: int, inner: int, activation: Any) -> bool:
        """Choose between the fused and the composed layer, and record that in ``info``.

        The two make the same operations, so ranks need not agree.
        """
        from ferry_ep.operators.experts import note_layer, why_composed

        reason = self._why_composed or why_composed(x, dtype, hidden, inner, activation)
        fused: bool = note_layer(self._name, reason)
        return fused

    def fused_experts(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        mlps: GatedMlps,
        bias: Tensor | None = None,
        capacity: int | None = None,
        max_tokens: int = 0,
    ) -> Tensor:
        """``experts``, for a caller to whom ``fuses`` has said yes."""
        self._check_layer(x, topk_idx, topk_weights, mlps, bias, capacity)
        return self._fused(x, topk_idx, topk_weights, mlps, bias, capacity, max_tokens)

    def _fused(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, *rest: Any) -> Tensor:
        from ferry_ep.operators import fused

        return fused.run(self._name, x, topk_idx, topk_weights.float(), *rest)

    def _check_layer(
        self, x: Any, ids: Any, weights: Any, mlps: GatedMlps, bias: Any, capacity: Any
    ) -> None:
        from ferry_ep.operators.expert_checks import why_unusable

        reason = why_unusable(self._name, self._held, x, ids, weights, mlps, bias, capacity)
        if reason := (_DROPS if self._drops else reason):
            outside_graph(lambda: self.refuse("dispatch", reason, host_waits=capacity is None))
