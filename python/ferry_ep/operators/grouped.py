"""A linear layer for each expert, over rows that are grouped by expert.

These are operators of their own because torch's grouped GEMM traces in bf16 only, refuses empty
operands, and is missing on most devices. The choice of kernel is made at run time, out of the
compiler's sight, so one graph serves every dtype and any number of rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ferry_ep.errors import UsageError

_GROUPED_MM = getattr(torch.nn.functional, "grouped_mm", None)
# The compute capabilities on which torch's grouped GEMM is one kernel. On others it is a loop over
# the groups, like the fallback here but with stricter alignment.
_GENERATIONS = (9, 10)
_MOST_GROUPS = 1023
_ALIGNMENT = 16


def grouped_linear(
    rows: Tensor,
    weight: Tensor,
    counts: Tensor,
    *,
    bias: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """Multiply each expert's rows by its matrix, giving ``[rows, out]``. Differentiable.

    Args:
        rows: ``[rows, in]``, in the expert layout with no ``alignment``. Spare rows at the end
            reach no gradient of ``weight``, and their own results hold anything.
        weight: ``[experts, out, in]``, of the same dtype.
        counts: ``[experts]``: how many rows each has, as in ``Dispatched.counts``.
        bias: ``[experts, out]``, of the same dtype.
        transposed: Says that ``weight`` is ``[experts, in, out]``.
    """
    if rows.ndim != 2 or weight.ndim != 3 or rows.shape[1] != weight.shape[1 if transposed else 2]:
        raise UsageError(
            f"grouped_linear: rows is {list(rows.shape)} and weight is {list(weight.shape)}, but "
            f"they must be [rows, in] and [experts, {'in, out' if transposed else 'out, in'}]"
        )
    if counts.shape != weight.shape[:1]:
        raise UsageError(
            f"grouped_linear: counts is {list(counts.shape)}, but must have an entry for each of "
            f"the {weight.shape[0]} experts in weight"
        )
    if rows.dtype != weight.dtype:
        raise UsageError(f"grouped_linear: rows is {rows.dtype}, but weight is {weight.dtype}")
    ends = counts.cumsum(0, dtype=torch.int32)
    result: Tensor = _product(rows, weight, ends, not transposed)
    if bias is None:
        return result
    if bias.shape != (len(weight), result.shape[1]) or bias.dtype != rows.dtype:
        raise UsageError(
            f"grouped_linear: bias is {bias.dtype} {list(bias.shape)}, but must be {rows.dtype} "
            f"[{len(weight)}, {result.shape[1]}]"
        )
    # The bias is added as a GEMM with ones, so that its gradient is summed in a fixed order and
    # leaves out spare rows.
    width = _ALIGNMENT // bias.element_size()
    column = torch.nn.functional.pad(bias.unsqueeze(2), (0, width - 1))
    biases: Tensor = _product(rows.new_ones(rows.shape[0], width), column, ends, True)
    return result + biases


def _has_kernel(a: Tensor, b: Tensor, groups: int) -> bool:
    """Whether torch can run every group in one kernel, without reading the counts on the host."""
    return (
        _GROUPED_MM is not None
        and a.is_cuda
        and torch.version.hip is None
        and a.dtype == torch.bfloat16
        and 0 < groups <= _MOST_GROUPS
        and torch.cuda.get_device_capability(a.device)[0] in _GENERATIONS
        and all(
            tensor.numel() > 0
            and tensor.data_ptr() % _ALIGNMENT == 0
            and all(size * tensor.itemsize % _ALIGNMENT == 0 for size in tensor.shape[1:])
            for tensor in (a, b)
        )
    )


def _spans(ends: Tensor, rows: int) -> Iterator[slice]:
    start = 0
    for end in ends.tolist():
        if not start <= end <= rows:
            raise UsageError(
                f"grouped_linear: counts puts an expert at rows {start} to {end}, but there are "
                f"{rows} rows"
            )
        yield slice(start, end)
        start = end


# torch 2.4 cannot infer a schema from postponed annotations.
@torch.library.custom_op(
    "ferry::grouped_product",
    mutates_args=(),
    schema="(Tensor rows, Tensor weight, Tensor ends, bool transpose) -> Tensor",
)
def _product(rows: Tensor, weight: Tensor, ends: Tensor, transpose: bool) -> Tensor:
    """``rows @ weight[e]``, or ``rows @ weight[e].T``, for the rows of each expert ``e``."""
    rows, weight = rows.contiguous(), weight.contiguous()
    matrices = weight.mT if transpose else weight
    if _has_kernel(rows, weight, len(ends)):
        return torch.nn.functional.grouped_mm(rows, matrices, offs=ends)
    result = rows.new_empty(len(rows), matrices.shape[2])
    used = 0
    for matrix, span in zip(matrices, _spans(ends, len(rows)), strict=True):
        if span.stop > used:
            torch.mm(rows[span], matrix, out=result[span])
        used = span.stop
    result[used:] = 0
    return result


@torch.library.custom_op(
    "ferry::grouped_outer",
    mutates_args=(),
    schema="(Tensor left, Tensor right, Tensor ends) -> Tensor",
)
def _outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """``left.T @ right`` over the rows of each expert, which is zero for one that has none."""
    left, right = left.contiguous(), right.contiguous()
    if _has_kernel(left, right, len(ends)):
        result = torch.nn.functional.grouped_mm(left.mT, right, offs=ends)
        if torch.cuda.get_device_capability(left.device)[0] != 9:
            # Only Hopper's kernel clears an empty group: see pytorch/pytorch#172439.
            result.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0).view(-1, 1, 1), 0)
        return result
    result = left.new_empty(len(ends), left.shape[1], right.shape[1])
    for matrix, span in zip(result, _spans(ends, len(left)), strict=True):
        torch.mm(left[span].mT, right[span], out=matrix)
    return result


@_product.register_fake
def _(rows: Tensor, weight: Tensor, ends: Tensor, transpose: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[1 if transpose else 2])


@_outer.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    rows, weight, ends, ctx.transpose = inputs
    # Frozen experts, as under LoRA, need not keep their rows.
    ctx.save_for_backward(rows if weight.requires_grad else None, weight, ends)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
    rows, weight, ends = ctx.saved_tensors
    of_rows = of_weight = None
    if ctx.needs_input_grad[0]:
        of_rows = _product(gradient, weight, ends, not ctx.transpose)
    if ctx.needs_input_grad[1]:
        of_weight = _outer(gradient, rows, ends) if ctx.transpose else _outer(rows, gradient, ends)
    return of_rows, of_weight, None, None


def _save_outer(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _outer_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    left, right, ends = ctx.saved_tensors
    of_left = _product(right, gradient, ends, True) if ctx.needs_input_grad[0] else None
    of_right = _product(left, gradient, ends, False) if ctx.needs_input_grad[1] else None
    return of_left, of_right, None


_product.register_autograd(_backward, setup_context=_save)
_outer.register_autograd(_outer_backward, setup_context=_save_outer)
