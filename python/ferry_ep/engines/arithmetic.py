"""The portable engine's sums, products and quantisation, with the native kernels' bits.

Each of torch's operations is a kernel of its own, so no product is fused with a sum.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ferry_ep.formats import WIRE_FORMATS
from ferry_ep.reference import DOT_LANES, Array, Indices

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def on_device_of(like: Tensor, array: Array) -> Tensor:
    return torch.from_numpy(np.array(array, order="C")).to(like.device)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to ``dtype``. Every NaN becomes Ferry's own, which has every bit set but the sign."""
    result, bits = values.to(dtype, copy=True), _SAME_SIZE[dtype.itemsize]
    result.view(bits).masked_fill_(values.isnan(), torch.iinfo(bits).max)
    return result


def table_of(keys: Indices, groups: int) -> Indices:
    """``[groups, n]``: the positions at which each key stands, in order, and then -1."""
    order = np.argsort(keys, kind="stable")
    sizes = np.bincount(keys, minlength=groups)
    table = np.full((groups, sizes.max(initial=0)), -1)
    table[keys[order], np.arange(len(keys)) - np.repeat(sizes.cumsum() - sizes, sizes)] = order
    return table


def add_up(
    rows: Tensor, table: Indices, weights: Array | None = None, biases: list[Tensor] | None = None
) -> Tensor:
    """For each line of ``table``, the rounded sum of the rows that it names, from left to right."""
    total = rows.new_zeros((len(table), rows.shape[1]), dtype=torch.float32)
    for bias in biases or ():
        total += bias.float()
    for column in range(table.shape[1]):
        lines = np.flatnonzero(table[:, column] >= 0)
        terms = rows.index_select(0, on_device_of(rows, table[lines, column])).float()
        if weights is not None:
            terms *= on_device_of(rows, weights[lines, column, None])
        # index_add_ would be shorter, but a GPU's atomic addition drops subnormals.
        where = on_device_of(rows, lines)
        total.index_copy_(0, where, terms.add_(total.index_select(0, where)))
    return rounded(total, rows.dtype)


def scale(rows: Tensor, weights: Tensor) -> Tensor:
    products = rows.float() * weights[:, None]
    return rounded(products.masked_fill_(products == 0, 0), rows.dtype)  # A sum starts from +0.


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The dot product of each pair of rows, added in the order of ``reference.dot``."""
    lanes = first.new_zeros((len(first), DOT_LANES), dtype=torch.float32)
    for at in range(0, first.shape[1], DOT_LANES):
        products = first[:, at : at + DOT_LANES].float() * second[:, at : at + DOT_LANES].float()
        lanes[:, : products.shape[1]] += products
    while lanes.shape[1] > 1:
        lanes = torch.add(*lanes.chunk(2, dim=1))
    return rounded(lanes[:, 0], torch.float32)


def _pad(values: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, -values.shape[1] % multiple))


def _in_groups(x: Tensor, group: int) -> Tensor:
    values = _pad(x.float(), group)
    return values.reshape(len(x), values.shape[1] // group, group)


def _nvfp4(x: Tensor, copies: Tensor) -> tuple[Tensor, Tensor]:
    values = _in_groups(x, WIRE_FORMATS["nvfp4"].group)
    global_scale = copies.flatten()[0]
    usable = (copies == global_scale).all() & (global_scale > 0) & global_scale.isfinite()
    largest = values.abs().amax(2)
    wanted = (largest * float(np.float32(1) / np.float32(6)) * global_scale).clamp(max=448)
    scales = rounded(wanted.where(largest.isfinite() & usable, torch.nan), torch.float8_e4m3fn)
    divisor = scales.float()[:, :, None]
    size = values.abs() * global_scale / divisor
    codes = values.signbit().to(torch.uint8) * 8
    for code, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes += size >= midpoint if code % 2 else size > midpoint  # A tie goes to the even code.
    codes = (codes * (divisor > 0)).flatten(1)[:, : x.shape[1]]
    return codes[:, 0::2] + codes[:, 1::2] * 16, _pad(scales.view(torch.uint8), 4)


def quantize(x: Tensor, mode: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Gives tensors with the bytes of the quantised rows, and with those of their scales."""
    if global_scale is not None:
        return _nvfp4(x, global_scale)
    hidden, wire = x.shape[1], WIRE_FORMATS[mode]
    values = _in_groups(x, wire.group)
    largest = values.abs().masked_fill_(values.isnan(), 0).amax(2).clamp_(min=1e-4)
    scales = largest * float(np.float32(1) / np.float32(448))
    # torch computes a number divided by a tensor as a product with the reciprocal, which rounds
    # differently.
    multiplier = torch.full_like(largest, 448) / largest
    if mode != "fp8":
        exponents = (scales.view(torch.int32) + 0x7FFFFF) >> 23
        scales = (exponents << 23).view(torch.float32)
        multiplier = torch.ones_like(scales) / scales
        if wire.groups_per_scale > 1:
            scales = _pad(exponents.to(torch.uint8), wire.groups_per_scale)
    scaled = (values * multiplier[:, :, None]).flatten(1)[:, :hidden].clamp(-448, 448)
    return rounded(scaled, torch.float8_e4m3fn), scales


def swizzle(scales: Tensor, out: Tensor) -> None:
    """Copies the bytes of row-major ``scales`` to ``out``, whose rows are padded to whole tiles."""
    padded = torch.zeros_like(as_bytes(out)).view(*out.shape[:-1], out.shape[-1] * out.itemsize)
    if padded.numel() == 0:
        return
    padded[..., : scales.shape[-2], :] = scales
    tiles = padded.view(-1, 4, 32, padded.shape[-1] // 4, 4).transpose(1, 3)
    as_bytes(out).view(tiles.shape).copy_(tiles)


def as_bytes(tensor: Tensor) -> Tensor:
    """``[rows, bytes]`` of int8, which every collective takes. A view if it is contiguous."""
    rows, size = tensor.shape[:-1].numel(), tensor.shape[-1] * tensor.element_size()
    if tensor.numel() == 0:
        return tensor.new_empty((rows, size), dtype=torch.int8)
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.int8).view(rows, size)
