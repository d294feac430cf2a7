"""The fused layer as torch operators, with their backward pass. ``library.py`` has the conventions.

``torch.compile`` traces ``run``.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ferry_ep import operators
from ferry_ep._native import MAX_ROWS
from ferry_ep._native import Communicator as NativeEngine
from ferry_ep.activations import ClampedSwiglu
from ferry_ep.engines.checks import integer
from ferry_ep.operators import autograd
from ferry_ep.operators import library as ops
from ferry_ep.operators.encoding import decode, encode
from ferry_ep.operators.experts import GatedMlps, limit_in
from ferry_ep.operators.registry import engine_of, geometry_of
from ferry_ep.options import LayerGradients, LayerOptions, Mlps


class _Constants(NamedTuple):
    activation: str
    alpha: float
    limit: str
    """As text, since infinity has no literal."""
    max_tokens: int
    wanted: tuple[bool, ...]
    """Which of ``LayerGradients`` the backward pass gives."""

    def mlps(self, *tensors: Tensor | None) -> Mlps:
        return Mlps._make((*map(_packed, tensors), self.activation, self.alpha, float(self.limit)))


_MLPS = "Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias"
# It gives the sums and, if a gradient is wanted, the rows, their gates and ups, and the plan.
_forward = ops.define(
    "experts",
    f"(Tensor x, Tensor topk_weights, {_MLPS}, Tensor? gate_up_scales, Tensor? down_scales, "
    "Tensor? bias, Tensor topk_idx, SymInt? capacity, str ep, str how) -> Tensor[]",
)
_backward = ops.define(
    "experts_backward",
    f"(Tensor gradient, {_MLPS}, Tensor? rows, Tensor gate_and_up, {ops.PLAN}, SymInt topk, "
    "str ep, str how) -> Tensor[]",
)
if ops.COMPILABLE:
    ops.keep_in_order(_forward, _backward)


def run(
    ep: str,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    mlps: GatedMlps,
    bias: Tensor | None,
    capacity: int | None,
    max_tokens: int,
) -> Tensor:
    """The arguments have been checked, and the activation is a name or a ``ClampedSwiglu``."""
    inputs = (x, topk_weights, mlps.gate_up, mlps.down, mlps.gate_up_bias, mlps.down_bias)
    records = torch.is_grad_enabled()
    wanted = tuple(records and each is not None and each.requires_grad for each in inputs)
    # A compiler may take any of these numbers to be symbolic, but the text needs their values.
    how, max_tokens = mlps.activation, operator.index(max_tokens)
    if isinstance(how, ClampedSwiglu):
        alpha, limit = guard_scalar(float(how.alpha)), guard_scalar(limit_in(how, torch.float32))
        constants = _Constants("clamped_swiglu", alpha, f"{limit}", max_tokens, wanted)
    else:
        constants = _Constants(f"{how}", 0.0, "0", max_tokens, wanted)
    scales = [each.float() for each in mlps.scales] if mlps.scales else [None, None]
    call = _forward if operators.needed(None, *inputs, *scales, bias) else _run_forward
    rows = None if capacity is None else integer(capacity, "capacity", 0, MAX_ROWS)
    y: Tensor = call(*inputs, *scales, bias, topk_idx, rows, ep, encode(constants))[0]
    return y


def _native(ep: str) -> NativeEngine:
    engine = engine_of(ep)
    assert isinstance(engine, NativeEngine)
    return engine


def _packed(tensor: Tensor | None) -> Tensor | None:
    """The GEMMs need contiguous, aligned operands, which a view of a flat buffer may not be."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _run_forward(x: Tensor, topk_weights: Tensor, *rest: Any) -> list[Tensor]:
    *tensors, bias, topk_idx, capacity, ep, how = rest
    constants = decode(_Constants, how)
    y = x.new_empty(x.shape)
    options = LayerOptions(bias, y, capacity, constants.max_tokens, any(constants.wanted))
    kept = _native(ep).experts(x, topk_idx, topk_weights, constants.mlps(*tensors), options)
    if kept is None:
        return [y]
    plan, rows, gate_and_up = kept
    return [y, rows, gate_and_up, *ops.tables_of(plan, x)]


ops.kernel("experts")(_run_forward)


@ops.fake_kernel("experts")
def _(x: Tensor, topk_weights: Tensor, gate_up: Tensor, *rest: Any) -> list[Tensor]:
    *_, topk_idx, capacity, ep, how = rest
    y = x.new_empty(x.shape)
    if not any(decode(_Constants, how).wanted):
        return [y]
    geometry, unknown = geometry_of(ep), torch.library.get_ctx().new_dynamic_size
    rows: Any = unknown() if capacity is None else capacity
    width, (tokens, topk) = geometry.experts_per_rank(), topk_idx.shape
    head, sent = ops.table_bytes(geometry.ranks, width, "expert", topk, tokens, rows)
    sizes = (unknown(), unknown()) if capacity is None else (sent, 0)
    return [
        y,
        x.new_empty(rows, x.shape[1]),
        x.new_empty(rows, gate_up.shape[1]),
        x.new_empty(head, dtype=torch.uint8, device="cpu"),
        *(x.new_empty(size, dtype=torch.uint8) for size in sizes),
    ]


def _gradients(
    gradient: Tensor, mlps: Sequence[Tensor | None], topk: int, how: str
) -> list[Tensor | None]:
    """Allocates those of ``LayerGradients`` that are wanted."""
    shapes: list[Any] = [gradient.shape, (gradient.shape[0], topk)]
    shapes += [None if each is None else each.shape for each in mlps]
    dtypes = (None, torch.float32, None, None, None, None)
    return [
        gradient.new_empty(shape, dtype=dtype) if wanted else None
        for shape, dtype, wanted in zip(shapes, dtypes, decode(_Constants, how).wanted, strict=True)
    ]


@ops.kernel("experts_backward")
def _(gradient: Tensor, *rest: Any) -> list[Tensor]:
    *mlps, rows, gate_and_up, head, sent, received, topk, ep, how = rest
    engine, gradients = _native(ep), _gradients(gradient, mlps, topk, how)
    engine.experts_backward(
        gradient,
        operators.join_plan(engine, head, sent, received),
        _packed(rows),
        _packed(gate_and_up),
        decode(_Constants, how).mlps(*mlps, None, None),
        LayerGradients(*gradients),
    )
    return [each for each in gradients if each is not None]


@ops.fake_kernel("experts_backward")
def _(gradient: Tensor, *rest: Any) -> list[Tensor]:
    *_, topk, _, how = rest
    return [each for each in _gradients(gradient, rest[:4], topk, how) if each is not None]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weights, *mlps = inputs[: len(LayerGradients._fields)]
    ep, ctx.how = inputs[-2:]
    ctx.shape, ctx.topk = x.shape, weights.shape[1]
    wanted = LayerGradients(*decode(_Constants, ctx.how).wanted)
    if not any(wanted):
        return
    _, rows, gate_and_up, *tables = output
    # gate_and_up stays differentiable, which makes the gradients depend on every input. Otherwise
    # autograd would take a second derivative to be zero, and never reach the node that refuses it.
    ctx.mark_non_differentiable(rows)
    autograd.save(ctx, ep, *mlps, rows if wanted.gate_up else None, gate_and_up, *tables)


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> autograd.Gradients:
    gradient, wanted = gradients[0], decode(_Constants, ctx.how).wanted
    found = iter(())
    if any(wanted):
        saved = ctx.saved_tensors
        # A rank that got no gradient must still send its peers one.
        gradient = saved[0].new_zeros(ctx.shape) if gradient is None else gradient
        found = iter(_backward(gradient, *saved, ctx.topk, ctx.ep, ctx.how))
    of_bias = gradient if ctx.needs_input_grad[len(wanted) + 2] else None
    return *(next(found) if each else None for each in wanted), None, None, of_bias, *[None] * 4


autograd.register_collective("experts", _differentiate, _setup)
torch.library.register_autograd("ferry::experts_backward", autograd.no_second_derivative)

if not ops.COMPILABLE:
    run = torch.compiler.disable(run, reason=ops.UNORDERED)  # type: ignore[no-untyped-call]
