"""A communicator's whole layer: dispatch, the experts and combine in one call."""

from __future__ import annotations

from ferry_ep.activations import Activation
from ferry_ep.frameworks.compiler import outside_graph
from ferry_ep.operations import Operations
from ferry_ep.results import Tensor


class Layer(Operations):
    """A base class of ``Communicator``."""

    _held: int
    """``local_experts``, in a form that the compiler can read."""

    def experts(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        *,
        activation: Activation = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        bias: Tensor | None = None,
        capacity: int | None = None,
    ) -> Tensor:
        """Give each token's weighted sum over its experts, ``[tokens, hidden]``.

        Every rank must call it, with torch tensors. It records the gradient of each floating one.

        Args:
            x: ``[tokens, hidden]`` in bf16, fp16 or fp32. The experts and biases have its dtype.
            topk_idx: ``[tokens, topk]``, where -1 is an unused slot.
            topk_weights: ``[tokens, topk]``, of any floating dtype.
            gate_up: ``[local_experts, 2 * intermediate, hidden]``, with the gate first.
            down: ``[local_experts, hidden, intermediate]``.
            activation: ``"swiglu"``, ``"geglu"``, ``"geglu_tanh"``, a ``ClampedSwiglu``, or a
                function of the gate.
            gate_up_bias: ``[local_experts, 2 * intermediate]``.
            down_bias: ``[local_experts, hidden]``.
            bias: ``[tokens, hidden]``, such as a shared expert's output. It joins the fp32 sum.
            capacity: As for ``dispatch``.
        """
        from ferry_ep.operators.experts import GatedMlps, why_unusable

        mlps = GatedMlps(gate_up, down, activation, gate_up_bias, down_bias)
        if reason := why_unusable(self._name, self._held, x, topk_weights, mlps, bias):
            outside_graph(lambda: self.refuse("dispatch", reason, host_waits=capacity is None))
        got = self.dispatch(x, topk_idx, topk_weights.float(), capacity=capacity)
        return self.combine(mlps.run(got.x, got.counts), got.plan, bias=bias)
