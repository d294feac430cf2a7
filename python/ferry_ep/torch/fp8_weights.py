"""A checkpoint's FP8 weights, each together with its scales."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ferry_ep.errors import UsageError
from ferry_ep.operators.block_scaled import EDGE

FP8_METHODS = ("fp8", "compressed-tensors")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def with_scales(
    checkpoint: str, tensors: dict[str, Any], quantization: dict[str, Any]
) -> dict[str, Any]:
    """Replace each FP8 weight and its scales with a ``Scaled``."""
    groups = quantization.get("config_groups", {}).values()
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
    block = quantization.get("weight_block_size") or next(filter(None, blocks), [EDGE, EDGE])
    for key in list(tensors):
        stem = key.removesuffix(".weight")
        names = (f"{key}_scale_inv", f"{key}_scale", f"{stem}.scale", f"{stem}.qscale_weight")
        scales = next((name for name in names if name in tensors), None)
        weight = tensors.get(key)
        if weight is None or weight.ndim < 2:
            continue
        if weight.dtype in _FP8 and scales:
            tensors[key] = Scaled.checked(key, weight, tensors.pop(scales), block)
        elif weight.dtype in _FP8 or key.endswith("_packed") or (scales and weight.itemsize == 1):
            raise UsageError(
                f"from_pretrained: {key} of {checkpoint} is {weight.dtype}, but not an FP8 weight "
                "with its scales beside it; use a bf16 copy of the model"
            )
    unused = ("activation_scale", "input_scale")
    return {key: value for key, value in tensors.items() if not key.endswith(unused)}


@dataclass(frozen=True)
class Scaled:
    """An FP8 weight, which is converted only as transformers reads it."""

    weight: Tensor
    scales: Tensor
    block: tuple[int, ...]

    @staticmethod
    def checked(key: str, weight: Tensor, scales: Tensor, declared: list[int]) -> Scaled:
        """The scales may be for the whole matrix, for each row, or for blocks."""
        if scales.ndim < weight.ndim:
            scales = scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
        block = []
        for size, count, edge in zip(weight.shape[-2:], scales.shape[-2:], declared, strict=True):
            if -(-size // edge) != count and size % count:
                raise UsageError(
                    f"from_pretrained: {key} is {list(weight.shape)}, which its scales of "
                    f"{list(scales.shape)} do not cover in blocks of {declared}"
                )
            block.append(edge if -(-size // edge) == count else size // count)
        return Scaled(weight, scales, tuple(block))

    def __getitem__(self, _: object) -> Tensor:
        return self.weight.float().mul_(self._scale_for_every(1))

    def block_scales(self, key: str) -> Tensor:
        """The scales as ``Communicator.experts`` takes them."""
        if self.weight.dtype != torch.float8_e4m3fn or any(edge % EDGE for edge in self.block):
            raise UsageError(
                f"from_pretrained: {key} is {self.weight.dtype} in blocks of {list(self.block)}, "
                f"but keep_fp8 needs float8_e4m3fn in blocks of {EDGE} x {EDGE}"
            )
        return self._scale_for_every(EDGE)

    def _scale_for_every(self, step: int) -> Tensor:
        """A float32 scale for each ``step`` rows and columns."""
        scales = self.scales.float()
        if self.scales.dtype == torch.uint8:  # The scales are biased exponents, as in MXFP8.
            scales = (scales - 127).exp2()
        for dim, edge in zip((-2, -1), self.block, strict=True):
            scales = scales.repeat_interleave(edge // step, dim)
            scales = scales.narrow(dim, 0, self.weight.size(dim) // step)
        return scales
