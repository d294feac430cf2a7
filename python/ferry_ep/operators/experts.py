"""A rank's gated MLPs composed of grouped GEMMs, and which of them the fused kernels cover.

``torch.compile`` traces this module.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, relu, silu

from ferry_ep._native import GEMM_BLOCK
from ferry_ep.activations import Activation, ClampedSwiglu
from ferry_ep.frameworks.for_torch import has_values
from ferry_ep.operators import registry
from ferry_ep.operators.block_scaled import scaled_matrices, scaled_rows, through_fp8
from ferry_ep.operators.grouped import grouped_linear

OF_GATE: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": silu,
    "geglu": gelu,
    "geglu_tanh": lambda gate: gelu(gate, approximate="tanh"),
}
_MODULES = {
    "torch.nn.modules.activation.SiLU": "swiglu",
    "transformers.activations.SiLUActivation": "swiglu",
    "transformers.activations.GELUActivation": "geglu",
    "transformers.activations.GELUTanh": "geglu_tanh",
    "transformers.activations.NewGELUActivation": "geglu_tanh",
}
_WITHOUT_PARAMETERS = (relu, torch.relu, torch.sigmoid, torch.tanh)


class GatedMlps(NamedTuple):
    """``Communicator.experts`` describes the fields."""

    gate_up: Tensor
    down: Tensor
    activation: Activation
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    scales: tuple[Tensor, Tensor] | None = None
    """Those of ``gate_up`` and ``down``, if they are in FP8."""

    def run(
        self, rows: Any, counts: Tensor, factors: Tensor | None = None, *, spare: bool
    ) -> Tensor:
        """Run them on a dispatch's rows. ``factors`` scale those ahead of the second GEMM.

        ``spare`` says that the dispatch had a capacity.
        """
        both = grouped_linear(rows, self.gate_up, counts, bias=self.gate_up_bias)
        masked = spare and may_be_trained(self.activation)
        inner = on_used_rows(self._join, both, counts) if masked else self._join(both)
        if factors is not None:
            inner = inner * factors.unsqueeze(1)
        return grouped_linear(inner.to(rows.dtype), self.down, counts, bias=self.down_bias)

    def run_in_fp8(self, rows: Any, counts: Tensor) -> Tensor:
        """The same, for the ``(data, scales)`` of a dispatch that has quantised."""
        assert self.scales is not None

        def linear(rows: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
            return grouped_linear(rows, scaled_matrices(data, scales), counts, bias=bias)

        both = linear(scaled_rows(*rows), self.gate_up, self.scales[0], self.gate_up_bias)
        inner = through_fp8(self._join(both.float()).bfloat16())
        return linear(inner, self.down, self.scales[1], self.down_bias)

    def _join(self, both: Tensor) -> Tensor:
        how, (gate, up) = self.activation, both.chunk(2, dim=1)
        if isinstance(how, ClampedSwiglu):
            limit = limit_in(how, gate.dtype)
            gate = gate.clamp(max=limit)
            return gate * torch.sigmoid(float(how.alpha) * gate) * (up.clamp(-limit, limit) + 1)
        if getattr(how, "inplace", False):  # Autograd refuses an edit to one of chunk's views.
            gate = gate.clone()
        inner: Tensor = (OF_GATE[how] if isinstance(how, str) else how)(gate) * up
        return inner


def on_used_rows(function: Callable[[Tensor], Tensor], rows: Tensor, counts: Tensor) -> Tensor:
    """Spare rows and their gradients hold anything, which a parameter's gradient would sum."""
    used = (torch.arange(rows.shape[0], device=rows.device) < counts.sum()).unsqueeze(1)
    return function(rows.where(used, 0)).where(used, 0)


def may_be_trained(activation: Activation) -> bool:
    """A module shows its parameters, but an unknown function may close over some."""
    if isinstance(activation, str | ClampedSwiglu) or not torch.is_grad_enabled():
        return False
    if isinstance(activation, nn.Module):
        return any(each.requires_grad for each in activation.parameters())
    return not any(activation is each for each in _WITHOUT_PARAMETERS)


def limit_in(how: ClampedSwiglu, dtype: torch.dtype) -> float:
    """A limit beyond the dtype's range clamps nothing, but torch would refuse to convert it."""
    return float(how.limit) if how.limit <= torch.finfo(dtype).max else math.inf


def as_mlps(gate_up: Any, down: Any, activation: Any, *biases: Any) -> GatedMlps:
    """From the arguments of ``Communicator.experts``, which are yet to be checked."""
    if all(isinstance(each, tuple | list) and len(each) == 2 for each in (gate_up, down)):
        scales = gate_up[1], down[1]
        return GatedMlps(gate_up[0], down[0], by_name(activation), biases[0], biases[1], scales)
    return GatedMlps(gate_up, down, by_name(activation), *biases)


def by_name(activation: Any) -> Any:
    """The name of a function or module that the fused kernels have. Any other is given back."""
    if activation is silu or activation is gelu:
        return "swiglu" if activation is silu else "geglu"
    if not isinstance(activation, nn.Module) or _is_hooked(activation):
        return activation
    kind = type(activation)
    if kind is nn.GELU:
        return "geglu_tanh" if activation.approximate == "tanh" else "geglu"
    return _MODULES.get(f"{kind.__module__}.{kind.__name__}", activation)


def _is_hooked(module: nn.Module) -> bool:
    """Whether a call of the module runs more than its class's ``forward``."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
    )


def why_composed(x: Any, dtype: torch.dtype, hidden: int, inner: int, activation: Any) -> str:
    """Say what keeps a layer from the fused kernels, on a device that has them."""
    if not isinstance(activation, str | ClampedSwiglu):
        return "the fused kernels lack the experts' activation or form, or the activation has hooks"
    if dtype not in (torch.bfloat16, torch.float8_e4m3fn):
        return "the fused kernels need bfloat16 or FP8"
    if hidden % GEMM_BLOCK != 0 or inner % GEMM_BLOCK != 0 or hidden == 0 or inner == 0:
        return f"the fused kernels need hidden and intermediate to be multiples of {GEMM_BLOCK}"
    return "" if torch.compiler.is_compiling() or has_values(x) else "the tensors have no values"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note_layer(ep: str, reason: str) -> bool:
    """Record the choice for ``Info.layer``. A compiler calls this as it traces."""
    registry.last_layers[registry.engine_of(ep)] = f"composed: {reason}" if reason else "fused"
    return not reason
