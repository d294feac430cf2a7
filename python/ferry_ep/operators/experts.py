"""A rank's gated MLPs composed of grouped GEMMs, and what ``Communicator.experts`` checks first.

``torch.compile`` traces this module.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from ferry_ep._native import MAX_ROWS
from ferry_ep.activations import Activation, ClampedSwiglu
from ferry_ep.engines.checks import SUMMABLE, integer, require_matrix
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import has_values
from ferry_ep.operators import registry
from ferry_ep.operators.calls import require_operand
from ferry_ep.operators.grouped import grouped_linear

_OF_GATE: dict[str, Callable[[Tensor], Tensor]] = {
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
_BLOCK = 64
"""The fused kernels need widths that are multiples of this."""


class GatedMlps(NamedTuple):
    """``Communicator.experts`` describes the fields."""

    gate_up: Tensor
    down: Tensor
    activation: Activation
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def run(self, rows: Any, counts: Tensor, factors: Tensor | None = None) -> Tensor:
        """Run them on a dispatch's rows. ``factors`` scale those ahead of the second GEMM."""
        both = grouped_linear(rows, self.gate_up, counts, bias=self.gate_up_bias)
        inner = self._join(*both.chunk(2, dim=1))
        if factors is not None:
            inner = inner * factors.unsqueeze(1)
        return grouped_linear(inner.to(rows.dtype), self.down, counts, bias=self.down_bias)

    def _join(self, gate: Tensor, up: Tensor) -> Tensor:
        how = self.activation
        if isinstance(how, ClampedSwiglu):
            gate = gate.clamp(max=how.limit)
            return gate * torch.sigmoid(how.alpha * gate) * (up.clamp(-how.limit, how.limit) + 1)
        inner: Tensor = (_OF_GATE[how] if isinstance(how, str) else how)(gate) * up
        return inner


def by_name(activation: Any) -> Any:
    """The name of a function or module that the fused kernels have. Any other is given back."""
    if activation is silu or activation is gelu:
        return "swiglu" if activation is silu else "geglu"
    kind = type(activation)
    if kind is nn.GELU:
        return "geglu_tanh" if activation.approximate == "tanh" else "geglu"
    if not isinstance(activation, nn.Module):
        return activation
    return _MODULES.get(f"{kind.__module__}.{kind.__name__}", activation)


def why_composed(x: Any, dtype: torch.dtype, hidden: int, inner: int, activation: Any) -> str:
    """Say what keeps a layer from the fused kernels, on a device that has them."""
    if not isinstance(activation, str | ClampedSwiglu):
        return "the fused kernels lack the experts' activation or form"
    if dtype != torch.bfloat16:
        return "the fused kernels need bfloat16"
    if hidden % _BLOCK != 0 or inner % _BLOCK != 0 or hidden == 0 or inner == 0:
        return f"the fused kernels need hidden and intermediate to be multiples of {_BLOCK}"
    return "" if torch.compiler.is_compiling() or has_values(x) else "the tensors have no values"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note_layer(ep: str, reason: str) -> bool:
    """Record the choice for ``Info.layer``. A compiler calls this as it traces."""
    registry.last_layers[registry.engine_of(ep)] = f"composed: {reason}" if reason else "fused"
    return not reason


def why_unusable(
    ep: str,
    held: int,
    x: Any,
    topk_idx: Any,
    topk_weights: Any,
    mlps: GatedMlps,
    bias: Any,
    capacity: Any,
) -> str | None:
    """Find what an operator would not take, and what would fail later, or on this rank alone."""
    try:
        _check_tokens(ep, x, topk_idx, topk_weights)
        if capacity is not None:
            integer(capacity, "capacity", 0, MAX_ROWS)
        _check_activation(mlps.activation)
        require_operand(ep, mlps.down, "down", x)
        hidden = x.shape[1]
        inner = mlps.down.shape[-1] if mlps.down.ndim > 0 else 0
        _check_like_x(ep, x, "down", mlps.down, [held, hidden, inner])
        _check_like_x(ep, x, "gate_up", mlps.gate_up, [held, 2 * inner, hidden])
        for name, value, shape in (
            ("gate_up_bias", mlps.gate_up_bias, [held, 2 * inner]),
            ("down_bias", mlps.down_bias, [held, hidden]),
            ("bias", bias, list(x.shape)),
        ):
            if value is not None:
                _check_like_x(ep, x, name, value, shape)
    except UsageError as error:
        return str(error)
    return None


def _check_tokens(ep: str, x: Any, topk_idx: Any, topk_weights: Any) -> None:
    require_operand(ep, x, "x", x)
    if x.ndim != 2 or x.dtype not in SUMMABLE:
        raise UsageError(
            f"x is {x.dtype} {list(x.shape)}, but must be a matrix of bfloat16, float16 or float32"
        )
    for name, value in (("topk_idx", topk_idx), ("topk_weights", topk_weights)):
        require_operand(ep, value, name, x)
        require_matrix(value, name)
    if not topk_weights.is_floating_point():
        raise UsageError(f"topk_weights is {topk_weights.dtype}, but must be of a floating type")


def _check_activation(how: Any) -> None:
    if isinstance(how, ClampedSwiglu):
        if not (all(isinstance(each, int | float) for each in how) and how.limit > 0):
            raise UsageError(f"activation is {how}, but needs two numbers, and a positive limit")
    elif not (how in _OF_GATE if isinstance(how, str) else callable(how)):
        raise UsageError(
            f"activation is {how!r}, but must be {', '.join(_OF_GATE)}, a ClampedSwiglu or a "
            "function"
        )


def _check_like_x(ep: str, x: Tensor, name: str, value: Any, shape: list[int]) -> None:
    require_operand(ep, value, name, x)
    if list(value.shape) != shape or value.dtype != x.dtype:
        raise UsageError(
            f"{name} is {value.dtype} {list(value.shape)}, but must be {x.dtype} {shape}"
        )
    if value.device != x.device:
        raise UsageError(f"{name} is on {value.device}, but x is on {x.device}")
