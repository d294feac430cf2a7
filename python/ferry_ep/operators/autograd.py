"""The operators' backward passes.

Each is collective, so what it runs must not depend on which gradients reached it on this rank.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ferry_ep.engines.outputs import Outputs
from ferry_ep.errors import PeerError, UsageError
from ferry_ep.operators import library as ops
from ferry_ep.operators.encoding import (
    CombineConstants,
    DispatchConstants,
    RedispatchConstants,
    decode,
    encode,
)
from ferry_ep.operators.registry import engine_of

Gradients = tuple[Tensor | None, ...]

_MUST_AGREE = (
    "This is a backward pass, which every rank must run. All must agree on whether x, topk_weights "
    "and the experts require a gradient, even a rank that has no tokens"
)


def save(ctx: Any, ep: str, *tensors: Tensor | None) -> None:
    ctx.ep = ep
    ctx.engine = engine_of(ep)  # The autograd graph keeps the engine alive for its backward pass.
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _or_zeros(
    gradient: Tensor | None, tables: list[Tensor], shape: Any, dtype: torch.dtype
) -> Tensor:
    """A rank that got no gradient must still send its peers one."""
    _, on_device, _ = tables
    return on_device.new_zeros(shape, dtype=dtype) if gradient is None else gradient


def _sum_by_token(ctx: Any, rows: Tensor, tables: list[Tensor]) -> Tensor:
    """An unweighted combine, which is the backward pass of a dispatch."""
    how = encode(
        CombineConstants(
            weighted=False,
            heap=ctx.heap,
            num_sms=ctx.num_sms,
            weights_require_grad=False,
            layout=ctx.layout,
        )
    )
    anchor = rows.new_empty(0, dtype=torch.float32)
    total: Tensor = ops.combine(
        rows, None, None, anchor, None, None, None, *tables, ctx.tokens, ctx.ep, how
    )
    return total


def _setup_rows(
    ctx: Any, x: Tensor, got: Outputs, constants: DispatchConstants | RedispatchConstants
) -> None:
    ctx.tokens, ctx.layout = x.shape[0], constants.layout
    ctx.heap, ctx.num_sms = constants.heap, constants.num_sms
    ctx.shape, ctx.dtype = got.x.shape, x.dtype
    constant_rows = () if ctx.needs_input_grad[0] else (got.x,)
    ctx.mark_non_differentiable(*constant_rows, got.scales, got.topk_idx)


def _rows_gradient(ctx: Any, gradient: Tensor | None, tables: list[Tensor]) -> Tensor | None:
    if not ctx.needs_input_grad[0]:
        return None
    return _sum_by_token(ctx, _or_zeros(gradient, tables, ctx.shape, ctx.dtype), tables)


def _setup_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, _, weights, *_, ep, how = inputs
    constants = decode(DispatchConstants, how)
    got, tables, _ = ops.split_outputs(output)
    assert got.weights is not None
    assert got.topk_idx is not None
    _setup_rows(ctx, x, got, constants)
    by_rank = ctx.layout == "rank"
    ctx.weights_require_grad = weights is not None and weights.requires_grad
    ctx.all_weights = by_rank and constants.all_weights
    ctx.weights_shape, ctx.topk = got.weights.shape, 0 if weights is None else weights.shape[1]
    # The caller may edit the ids that it was given, as DeepEP's callers do, so these are a copy.
    needs_ids = by_rank and ctx.weights_require_grad and not ctx.all_weights
    save(ctx, ep, got.topk_idx.clone() if needs_ids else None, *tables)


def _dispatch_backward(ctx: Any, gradients: list[Tensor | None]) -> Gradients:
    ids, *tables = ctx.saved_tensors
    of_rows, _, _, of_row_weights, *_ = gradients
    of_x, of_weights = _rows_gradient(ctx, of_rows, tables), None
    if ctx.weights_require_grad:
        values = _or_zeros(of_row_weights, tables, ctx.weights_shape, torch.float32)
        if not ctx.all_weights:
            # Each slot then has one term that is not zero, so any order of the sum is exact.
            rows = math.prod(ctx.shape[:-1])
            values = ops.keep_own_slots(values, ids, *tables, rows, ctx.topk, ctx.ep)
        of_weights = _sum_by_token(ctx, values, tables)
    return of_x, None, None, of_weights, *[None] * 5


def _setup_redispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, _, *tables, _, ep, how = inputs
    constants = decode(RedispatchConstants, how)
    _setup_rows(ctx, x, Outputs(*output), constants)
    save(ctx, ep, *tables)


def _redispatch_backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
    """The anchor stands for the first dispatch's weights, so it gets the gradient of these."""
    of_rows, _, _, of_row_weights, _ = gradients
    of_anchor = of_row_weights if ctx.needs_input_grad[2] else None
    return _rows_gradient(ctx, of_rows, list(ctx.saved_tensors)), None, of_anchor, *[None] * 6


def _setup_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, second, anchor, _, _, _, *tables, _, ep, how = inputs
    constants = decode(CombineConstants, how)
    ctx.heap, ctx.num_sms = constants.heap, constants.num_sms
    ctx.weighted = constants.weighted and constants.layout != "rank"
    ctx.wanted = [each is not None and each.requires_grad for each in (x, bias, second, anchor)]
    ctx.shape, ctx.dtype = x.shape, x.dtype
    ctx.anchor_shape, ctx.sum_shape = anchor.shape, output.shape
    # The rows are large, and only the gradient of their weights needs them.
    needs_rows = ctx.weighted and constants.weights_require_grad and anchor.requires_grad
    save(ctx, ep, *((x, anchor) if needs_rows else (None, None)), *tables)


def _combine_backward(ctx: Any, gradient: Tensor | None) -> Gradients:
    x, weights, *tables = ctx.saved_tensors
    rows, bias, second, anchor = ctx.wanted
    gradient = _or_zeros(gradient, tables, ctx.sum_shape, ctx.dtype)
    of_x = of_anchor = None
    # Even if this rank's rows need no gradient, its peers' rows may need that of its sums.
    if rows or anchor:
        sent = gradient
        if weights is not None and torch.is_grad_enabled():
            sent = _DependsOnWeights.apply(gradient, weights)  # type: ignore[no-untyped-call]
        of_x, dots = ops.combine_backward(
            sent, x, *tables, ctx.shape[:-1], ctx.ep, ctx.weighted, ctx.heap, ctx.num_sms
        )
        of_anchor = None if x is None else dots.view(ctx.anchor_shape)
    return (
        of_x if rows else None,
        gradient if bias else None,
        gradient if second else None,
        of_anchor,
        *[None] * 9,
    )


def no_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise UsageError(
        "backward: combine, experts and the weights of a dispatch have no second derivative"
    )


class _DependsOnWeights(torch.autograd.Function):
    """Tells autograd that combine's backward pass uses the weights, which it reads from the plan.

    Otherwise a second derivative with respect to them would be taken for zero, and not refused.
    """

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, weights: Tensor) -> Tensor:
        return gradient.view_as(gradient)

    backward = staticmethod(no_second_derivative)


def register_collective(
    name: str, backward: Callable[..., Gradients], setup: Callable[..., None]
) -> None:
    """Register a backward pass, with the likely cause added to an error of ranks that disagree.

    The engine sees only that they made different operations, and only its text says so.
    """

    def explained(ctx: Any, *gradients: Any) -> Gradients:
        try:
            return backward(ctx, *gradients)
        except (UsageError, PeerError) as error:
            if any(words in str(error) for words in ("same on every rank", "out of step")):
                error.args = (f"{error}\n{_MUST_AGREE}",)
            raise

    torch.library.register_autograd(f"ferry::{name}", explained, setup_context=setup)


def register() -> None:
    for name in ("combine_backward", "keep_own_slots"):
        torch.library.register_autograd(f"ferry::{name}", no_second_derivative)
    for name, backward, setup in (
        ("dispatch", _dispatch_backward, _setup_dispatch),
        ("redispatch", _redispatch_backward, _setup_redispatch),
        ("combine", _combine_backward, _setup_combine),
    ):
        register_collective(name, backward, setup)
