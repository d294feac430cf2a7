"""The shapes, strides and dtypes of a dispatch's outputs, as the native module makes them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ferry_ep.frameworks.for_torch import counting_edits
from ferry_ep.plans import Plan
from ferry_ep.reference import GROUP


class Extent(NamedTuple):
    """What a plan settles. The sizes may be symbolic."""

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
    step = (leading[-1] + 3) // 4 * 4
    strides = (columns * step, 1, step)[2 - len(leading) :]
    return like.new_empty_strided((*leading, columns), strides, dtype=dtype)


def allocate(
    x: Tensor, scales: Tensor | None, extent: Extent, quantize: str | None, scale_layout: str
) -> Outputs:
    """On the device of ``x``, and with no values yet."""
    leading, by_rank = extent.leading, extent.layout == "rank"
    rows = x.new_empty((*leading, x.shape[1]), dtype=torch.float8_e4m3fn if quantize else x.dtype)
    arrived = None
    if quantize or scales is not None:
        if scales is not None:
            columns, dtype = scales.shape[1], scales.dtype
        elif quantize == "fp8_ue8m0":
            columns, dtype = (x.shape[1] + 4 * GROUP - 1) // (4 * GROUP), torch.int32
        else:
            columns, dtype = (x.shape[1] + GROUP - 1) // GROUP, torch.float32
        if scale_layout == "column":
            arrived = _by_column(x, leading, columns, dtype)
        else:
            arrived = x.new_empty((*leading, columns), dtype=dtype)
    by_slot = (*leading, extent.topk) if by_rank else leading
    index = torch.int64 if extent.wide_ids else torch.int32
    weights = None
    if extent.has_weights:
        with counting_edits():
            weights = x.new_empty(by_slot, dtype=torch.float32)
    return Outputs(
        rows,
        arrived,
        x.new_empty((extent.local_experts,), dtype=torch.int32),
        weights,
        x.new_empty(by_slot, dtype=index) if by_rank and extent.topk != 0 else None,
    )
