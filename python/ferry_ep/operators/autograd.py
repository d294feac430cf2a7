"""The operators' backward passes.

Each is collective, so what it runs must not depend on which gradients reached it on this rank.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from ferry_ep.errors import UsageError
from ferry_ep.operators import library as ops

Gradients = tuple[Tensor | None, ...]


def _keep(ctx: Any, ep: str, *tensors: Tensor | None) -> None:
    ctx.ep = ep
    ctx.engine = ops.engine(ep)  # A graph keeps its communicator open.
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _or_zeros(gradient: Tensor | None, like: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    return like.new_zeros(shape, dtype=dtype) if gradient is None else gradient


def _to_owners(ctx: Any, rows: Tensor, tables: list[Tensor]) -> Tensor:
    how = f"{(False, ctx.heap, False, ctx.layout)}"
    anchor = rows.new_empty(0, dtype=torch.float32)
    total: Tensor = ops.combine(
        rows, None, None, anchor, None, None, None, *tables, ctx.tokens, ctx.ep, how
    )
    return total


def _note_rows(ctx: Any, x: Tensor, output: tuple[Tensor, ...], heap: bool, layout: str) -> None:
    ctx.tokens, ctx.heap, ctx.layout = x.shape[0], heap, layout
    ctx.shape, ctx.dtype = output[0].shape, x.dtype
    constant = [output[1], output[4]] if ctx.needs_input_grad[0] else [*output[:2], output[4]]
    ctx.mark_non_differentiable(*constant)


def _rows_gradient(ctx: Any, gradient: Tensor | None, tables: list[Tensor]) -> Tensor | None:
    if not ctx.needs_input_grad[0]:
        return None
    return _to_owners(ctx, _or_zeros(gradient, tables[1], ctx.shape, ctx.dtype), tables)


def _note_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, _, weights, *_, ep, how = inputs
    carrying, routing = ops.dispatch_options(how)
    _note_rows(ctx, x, output, carrying.heap, routing.layout or "expert")
    by_rank = ctx.layout == "rank"
    ctx.learns = weights is not None and weights.requires_grad
    ctx.all_weights = by_rank and routing.all_weights
    ctx.weights_shape, ctx.topk = output[3].shape, 0 if weights is None else weights.shape[1]
    # The caller may change the ids that it was given, as DeepEP's callers do.
    ids = output[4].clone() if by_rank and ctx.learns and not ctx.all_weights else None
    _keep(ctx, ep, ids, *output[5:8])


def _dispatch_backward(ctx: Any, gradients: list[Tensor | None]) -> Gradients:
    ids, *tables = ctx.saved_tensors
    of_x, of_weights = _rows_gradient(ctx, gradients[0], tables), None
    if ctx.learns:
        values = _or_zeros(gradients[3], tables[1], ctx.weights_shape, torch.float32)
        if not ctx.all_weights:
            # Each slot then has one term that is not zero, so any order of the sum is exact.
            rows = math.prod(ctx.shape[:-1])
            values = ops.keep_own_slots(values, ids, *tables, rows, ctx.topk, ctx.ep)
        of_weights = _to_owners(ctx, values, tables)
    return of_x, None, None, of_weights, *[None] * 5


def _note_redispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, _, *tables, sizes, ep, how = inputs
    carrying, extent = ops.redispatch_options(sizes, how)
    _note_rows(ctx, x, output, carrying.heap, extent.layout)
    _keep(ctx, ep, *tables)


def _redispatch_backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
    of_anchor = gradients[3] if ctx.needs_input_grad[2] else None
    return _rows_gradient(ctx, gradients[0], list(ctx.saved_tensors)), None, of_anchor, *[None] * 6


def _note_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, second, anchor, _, _, _, *tables, _, ep, how = inputs
    weighted, ctx.heap, learns, ctx.layout = ops.parse(how)
    ctx.weighted = weighted and ctx.layout != "rank"
    ctx.wanted = [each is not None and each.requires_grad for each in (x, bias, second, anchor)]
    ctx.shape, ctx.anchor_shape, ctx.sum_shape, ctx.dtype = (
        x.shape,
        anchor.shape,
        output.shape,
        x.dtype,
    )
    _keep(ctx, ep, x if ctx.weighted and learns and anchor.requires_grad else None, *tables)


def _combine_backward(ctx: Any, gradient: Tensor | None) -> Gradients:
    x, *tables = ctx.saved_tensors
    rows, bias, second, anchor = ctx.wanted
    gradient = _or_zeros(gradient, tables[1], ctx.sum_shape, ctx.dtype)
    of_x = of_anchor = None
    if rows or anchor:  # With only the anchor, the peers' rows may still need this rank's gradient.
        of_x, dots = ops.combine_backward(
            gradient, x, *tables, ctx.shape[:-1], ctx.ep, ctx.weighted, ctx.heap
        )
        of_anchor = None if x is None else dots.view(ctx.anchor_shape)
    return (
        of_x if rows else None,
        gradient if bias else None,
        gradient if second else None,
        of_anchor,
        *[None] * 9,
    )


def _no_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise UsageError("backward: combine and the weights of a dispatch have no second derivative")


def register() -> None:
    for name in ("combine_backward", "keep_own_slots"):
        torch.library.register_autograd(f"ferry::{name}", _no_second_derivative)
    for name, backward, note in (
        ("dispatch", _dispatch_backward, _note_dispatch),
        ("redispatch", _redispatch_backward, _note_redispatch),
        ("combine", _combine_backward, _note_combine),
    ):
        torch.library.register_autograd(f"ferry::{name}", backward, setup_context=note)
