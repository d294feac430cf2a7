"""FP8 operands with a scale for each block, as the composed layer's GEMMs take them: in bf16.

These are operators of their own so that a compiler changes none of their roundings.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ferry_ep.formats import WIRE_FORMATS

EDGE = WIRE_FORMATS["fp8"].group
"""Of a matrix's square blocks. A row's are as long."""
_TOPS = (448.0, 256.0, 240.0)
"""What the largest value of a block of the inner activation may become."""


def _scale_into(out: Tensor, data: Tensor, scales: Tensor, height: int) -> None:
    """bf16 holds every FP8 value, so only the fp32 product is rounded."""
    blocks = out.copy_(data).view(len(scales), height, scales.shape[1], EDGE)
    blocks.mul_(scales.float()[:, None, :, None])


@torch.library.custom_op(
    "ferry::scaled_rows", mutates_args=(), schema="(Tensor data, Tensor scales) -> Tensor"
)
def scaled_rows(data: Tensor, scales: Tensor) -> Tensor:
    out = _in_bf16(data)
    _scale_into(out, data, scales, 1)
    return out


@torch.library.custom_op(
    "ferry::scaled_matrices", mutates_args=(), schema="(Tensor data, Tensor scales) -> Tensor"
)
def scaled_matrices(data: Tensor, scales: Tensor) -> Tensor:
    """One expert at a time, since on the CPU torch holds the whole product in fp32."""
    out = _in_bf16(data)
    for matrix, own_data, own_scales in zip(out, data, scales, strict=True):
        _scale_into(matrix, own_data, own_scales, EDGE)
    return out


@torch.library.custom_op("ferry::through_fp8", mutates_args=(), schema="(Tensor rows) -> Tensor")
def through_fp8(rows: Tensor) -> Tensor:
    """What is left of an inner activation once it is quantised, as ``docs/formats.md`` says."""
    blocks = torch.unflatten(rows, 1, (-1, EDGE))
    sizes = blocks.abs().nan_to_num_(nan=0, posinf=torch.inf)
    peaks = torch.unflatten(sizes, 2, (-1, 8)).amax(3).float()
    largest = peaks.amax(2, keepdim=True).clamp_(min=1e-4)
    inverse = largest.reciprocal()

    def squares(top: float) -> Tensor:
        scaled = peaks * inverse * top
        errors = (scaled.to(torch.float8_e4m3fn).float() - scaled) / top
        return errors.square().sum(2, keepdim=True)

    # No tensor of the tops, since a graph could not capture its copy to the device.
    top, least = torch.full_like(largest, _TOPS[0]), squares(_TOPS[0])
    for other in _TOPS[1:]:
        error = squares(other)
        top, least = top.masked_fill(error < least, other), least.minimum(error)
    data = (blocks * (top * inverse)).to(torch.float8_e4m3fn)
    left: Tensor = scaled_rows(data.flatten(1), (largest * top.reciprocal()).squeeze(2))
    return left


def _in_bf16(data: Tensor, *_: Tensor) -> Tensor:
    return data.new_empty(data.shape, dtype=torch.bfloat16)


for _operator in (scaled_rows, scaled_matrices, through_fp8):
    _operator.register_fake(_in_bf16)
