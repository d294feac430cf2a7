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


def quantize(x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Gives the FP8 rows and their scales, for one of the three FP8 formats."""
    tokens, hidden = x.shape
    wire = WIRE_FORMATS[mode]
    groups = -(-hidden // wire.group)
    values = torch.nn.functional.pad(x.float(), (0, groups * wire.group - hidden))
    values = values.reshape(tokens, groups, wire.group)
    largest = values.abs().masked_fill_(values.isnan(), 0).amax(2).clamp_(min=1e-4)
    scales = largest * float(np.float32(1) / np.float32(448))
    # torch computes a number divided by a tensor as a product with the reciprocal, which rounds
    # differently.
    multiplier = torch.full_like(largest, 448) / largest
    if mode != "fp8":
        exponents = (scales.view(torch.int32) + 0x7FFFFF) >> 23
        scales = (exponents << 23).view(torch.float32)
        multiplier = torch.ones_like(scales) / scales
        if mode == "fp8_ue8m0":
            packed = torch.nn.functional.pad(
                exponents.to(torch.uint8), (0, -groups % wire.groups_per_scale)
            )
            scales = x.new_empty((tokens, wire.scales(hidden)), dtype=torch.int32)
            as_bytes(scales).copy_(as_bytes(packed))
    scaled = (values * multiplier[:, :, None]).flatten(1)[:, :hidden].clamp(-448, 448)
    return rounded(scaled, torch.float8_e4m3fn), scales


def as_bytes(tensor: Tensor) -> Tensor:
    """``[rows, bytes]`` of int8, which every collective takes. A view if it is contiguous."""
    rows, size = tensor.shape[:-1].numel(), tensor.shape[-1] * tensor.element_size()
    if tensor.numel() == 0:
        return tensor.new_empty((rows, size), dtype=torch.int8)
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.int8).view(rows, size)
