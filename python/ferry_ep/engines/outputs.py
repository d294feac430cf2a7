"""The shapes, strides and dtypes of a dispatch's outputs, as the native module makes them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ferry_ep.formats import SWIZZLE_ROWS, WIRE_FORMATS
from ferry_ep.frameworks.for_torch import DTYPES, counting_edits
from ferry_ep.plans import Plan


class Extent(NamedTuple):
    """The fields of a ``Plan`` that give its outputs' shapes. The sizes may be symbolic."""

    layout: str
    rows: int
    capacity: int | None
    local_experts: int
    topk: int
    has_weights: bool
    wide_ids: bool

    @staticmethod
    def of(plan: Plan) -> Extent:
        sizes = plan.rows, plan.capacity, plan.local_experts, plan.topk
        return Extent(plan.layout, *sizes, plan.has_weights, plan.wide_ids)

    @property
    def leading(self) -> tuple[int, ...]:
        """The dimensions that number the rows."""
        if self.layout == "masked" and self.capacity is not None:
            return self.local_experts, self.capacity
        return (self.rows,)


class Outputs(NamedTuple):
    x: Tensor
    scales: Tensor | None
    counts: Tensor
    weights: Tensor | None
    topk_idx: Tensor | None


def _by_column(like: Tensor, leading: tuple[int, ...], columns: int, dtype: torch.dtype) -> Tensor:
    step = (leading[-1] + 3) // 4 * 4  # As in the native engine, a column is padded to 4 rows.
    strides = (columns * step, 1, step)[2 - len(leading) :]
    return like.new_empty_strided((*leading, columns), strides, dtype=dtype)


def allocate(
    x: Tensor, scales: Tensor | None, extent: Extent, quantize: str | None, scale_layout: str
) -> Outputs:
    """Allocate the outputs on the device of ``x``, without filling them."""
    leading, by_rank = extent.leading, extent.layout == "rank"
    hidden, row_dtype = x.shape[1], x.dtype
    scale_format = None
    if quantize is not None:
        wire = WIRE_FORMATS[quantize]
        columns, code = wire.scales(hidden, scale_layout)
        scale_format = columns, DTYPES[code]
        hidden, row_dtype = hidden // wire.packing, DTYPES[wire.element_dtype]
    elif scales is not None:
        scale_format = scales.shape[1], scales.dtype
    rows = x.new_empty((*leading, hidden), dtype=row_dtype)
    row_scales = None
    if scale_format is not None:
        columns, dtype = scale_format
        if scale_layout == "column":
            row_scales = _by_column(x, leading, columns, dtype)
        elif scale_layout == "swizzled":
            padded = (leading[-1] + SWIZZLE_ROWS - 1) // SWIZZLE_ROWS * SWIZZLE_ROWS
            row_scales = x.new_empty((*leading[:-1], padded, columns), dtype=dtype)
        else:
            row_scales = x.new_empty((*leading, columns), dtype=dtype)
    by_slot = (*leading, extent.topk) if by_rank else leading
    index = torch.int64 if extent.wide_ids else torch.int32
    weights = None
    if extent.has_weights:
        with counting_edits():
            weights = x.new_empty(by_slot, dtype=torch.float32)
    return Outputs(
        rows,
        row_scales,
        x.new_empty((extent.local_experts,), dtype=torch.int32),
        weights,
        x.new_empty(by_slot, dtype=index) if by_rank and extent.topk != 0 else None,
    )
