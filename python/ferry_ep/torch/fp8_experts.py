"""transformers' experts with their weights left in FP8, for inference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ferry_ep.errors import UsageError
from ferry_ep.operators.block_scaled import EDGE
from ferry_ep.torch.conversions import Conversions
from ferry_ep.torch.experts import FP8_IS_FOR_INFERENCE
from ferry_ep.torch.transformers_experts import DeclaredExperts, activation_of

_MATRICES = ("gate_up_proj", "down_proj")
_SCALES = "_scale_inv"
"""Follows a matrix's name in that of its scales, as in transformers' own FP8 modules."""


class Fp8Experts(DeclaredExperts):
    """Mixed into a converted module to which ``load_scales`` has given its scales."""

    gate_up_proj_scale_inv: Tensor
    down_proj_scale_inv: Tensor

    def _dtype(self) -> torch.dtype:
        return torch.bfloat16

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        own = (self.gate_up_proj_bias, self.down_proj_bias) if self.has_bias else ()
        gate_up_bias, down_bias = [each.to(x.dtype) for each in own] or (None, None)
        y: Tensor = self.ep.experts(
            x,
            ids,
            weights,
            (self.gate_up_proj, self.gate_up_proj_scale_inv),
            (self.down_proj, self.down_proj_scale_inv),
            activation=self._activation(),
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            bias=bias,
            capacity=self.capacity,
        )
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Fp8Experts:
        """Follow the model to another device, but not to another dtype."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            like = fn(tensor.new_empty(0))
            return fn(tensor) if like.dtype == tensor.dtype else tensor.to(like.device)

        super()._apply(keeping_dtype, recurse)
        return self

    def reset_parameters(self, *, std: float | None = None) -> None:
        raise UsageError(f"reset_parameters: {FP8_IS_FOR_INFERENCE}")


def why_not_in_fp8(module: Any) -> str | None:
    """Say why these experts, which can be sharded, cannot run in FP8."""
    if activation_of(module) is None:
        return "has a gate, a norm or a layout of its own"
    if any(size % EDGE for size in module.down_proj.shape[1:]):
        return f"has matrices of {list(module.down_proj.shape[1:])}, not of multiples of {EDGE}"
    return None


def make_room_for_fp8(module: nn.Module) -> None:
    """transformers loads a tensor in the dtype of its parameter."""
    for name in _MATRICES:
        matrices = torch.empty_like(module.get_parameter(name), dtype=torch.float8_e4m3fn)
        module.register_parameter(name, nn.Parameter(matrices, requires_grad=False))


def load_scales(model: Any, layers: dict[str, Any], stored: dict[str, Tensor]) -> None:
    """Give ``layers`` their scales, which ``stored`` has by the matrices' names on disk."""
    wanted: dict[str, Tensor] = {}
    for path, layer in layers.items():
        for name in _MATRICES:
            held, rows, columns = layer.get_parameter(name).shape
            scales = torch.empty(held, rows // EDGE, columns // EDGE, dtype=torch.float32)
            layer.register_parameter(name + _SCALES, nn.Parameter(scales, requires_grad=False))
            wanted |= {f"{path}.{name}{_SCALES}": scales} if held else {}
    joined = Conversions(model).apply_to_scales(stored, _SCALES)
    for name, scales in wanted.items():
        if name not in joined or joined[name].shape != scales.shape:
            raise UsageError(
                "from_pretrained: the checkpoint does not have all of "
                f"{name.removesuffix(_SCALES)} in FP8, so leave out keep_fp8"
            )
        scales.copy_(joined[name])
