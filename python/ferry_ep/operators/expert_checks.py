"""What ``Communicator.experts`` checks first. ``torch.compile`` traces this module."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ferry_ep._native import MAX_ROWS
from ferry_ep.activations import ClampedSwiglu
from ferry_ep.engines.checks import SUMMABLE, integer, require_matrix
from ferry_ep.errors import UsageError
from ferry_ep.operators.block_scaled import EDGE
from ferry_ep.operators.calls import require_operand
from ferry_ep.operators.experts import OF_GATE, GatedMlps

_FP8 = torch.float8_e4m3fn
_FLOAT32 = torch.finfo(torch.float32)


def why_unusable(
    ep: str,
    held: int,
    x: Any,
    topk_idx: Any,
    topk_weights: Any,
    mlps: GatedMlps,
    bias: Any,
    capacity: Any,
) -> str | None:
    """Find what an operator would not take, and what would fail later, or on this rank alone."""
    try:
        _check_tokens(ep, x, topk_idx, topk_weights)
        if capacity is not None:
            integer(capacity, "capacity", 0, MAX_ROWS)
        check_activation(mlps.activation)
        hidden, inner = _check_matrices(ep, held, x, mlps)
        for name, value, shape in (
            ("gate_up_bias", mlps.gate_up_bias, [held, 2 * inner]),
            ("down_bias", mlps.down_bias, [held, hidden]),
            ("bias", bias, list(x.shape)),
        ):
            if value is not None:
                _check_tensor(ep, x, name, value, shape, x.dtype)
        if mlps.scales is not None:
            _check_inference(x, topk_weights, bias, *mlps[:-1], *mlps.scales)
    except UsageError as error:
        return str(error)
    return None


def _check_tokens(ep: str, x: Any, topk_idx: Any, topk_weights: Any) -> None:
    require_operand(ep, x, "x", x)
    if x.ndim != 2 or x.dtype not in SUMMABLE:
        raise UsageError(
            f"x is {x.dtype} {list(x.shape)}, but must be a matrix of bfloat16, float16 or float32"
        )
    for name, value in (("topk_idx", topk_idx), ("topk_weights", topk_weights)):
        require_operand(ep, value, name, x)
        require_matrix(value, name)
    if not topk_weights.is_floating_point():
        raise UsageError(f"topk_weights is {topk_weights.dtype}, but must be of a floating type")


def _check_matrices(ep: str, held: int, x: Tensor, mlps: GatedMlps) -> tuple[int, int]:
    """Gives ``hidden`` and ``intermediate``."""
    for name, value in (("down", mlps.down), ("gate_up", mlps.gate_up)):
        if not isinstance(value, tuple | list):
            require_operand(ep, value, name, x)
        if isinstance(value, tuple | list) or (value.dtype == _FP8 and mlps.scales is None):
            raise UsageError(f"{name} is for FP8, so gate_up and down must each be (data, scales)")
    hidden, inner = x.shape[1], mlps.down.shape[-1] if mlps.down.ndim > 0 else 0
    dtype = x.dtype if mlps.scales is None else _FP8
    _check_tensor(ep, x, "down", mlps.down, [held, hidden, inner], dtype)
    _check_tensor(ep, x, "gate_up", mlps.gate_up, [held, 2 * inner, hidden], dtype)
    if mlps.scales is None:
        return hidden, inner
    if x.dtype != torch.bfloat16:
        raise UsageError(f"x is {x.dtype}, but FP8 experts need bfloat16")
    # Otherwise a block would hold the end of the gate and the start of up, as in no checkpoint.
    if hidden % EDGE != 0 or inner % EDGE != 0:
        raise UsageError(
            f"down is {list(mlps.down.shape)}, but FP8 experts need hidden and intermediate to be "
            f"multiples of {EDGE}"
        )
    for name, data, scales in (
        ("gate_up", mlps.gate_up, mlps.scales[0]),
        ("down", mlps.down, mlps.scales[1]),
    ):
        blocks = [held, data.shape[1] // EDGE, data.shape[2] // EDGE]
        _check_tensor(ep, x, f"the scale of {name}", scales, blocks, torch.float32, torch.bfloat16)
    return hidden, inner


def _check_inference(*arguments: Any) -> None:
    if torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in arguments
    ):
        raise UsageError(
            "an argument requires a gradient, but FP8 experts have no backward pass. Call them "
            "under torch.no_grad(), or train on bfloat16 weights"
        )


def check_activation(how: Any) -> None:
    if isinstance(how, ClampedSwiglu):
        numbers = all(isinstance(each, Real) for each in how)
        if not (numbers and abs(how.alpha) <= _FLOAT32.max and how.limit >= _FLOAT32.tiny):
            raise UsageError(
                f"activation is {how}, but needs two numbers: in float32, a finite alpha and a "
                "positive limit"
            )
    elif isinstance(how, type):
        raise UsageError(f"activation is the class {how.__name__}, but must be an instance of it")
    elif not (how in OF_GATE if isinstance(how, str) else callable(how)):
        raise UsageError(
            f"activation is {how!r}, but must be {', '.join(OF_GATE)}, a ClampedSwiglu or a "
            "function"
        )


def _check_tensor(
    ep: str, x: Tensor, name: str, value: Any, shape: list[int], *dtypes: torch.dtype
) -> None:
    require_operand(ep, value, name, x)
    if list(value.shape) != shape or value.dtype not in dtypes:
        kinds = " or ".join(f"{dtype}" for dtype in dtypes)
        raise UsageError(
            f"{name} is {value.dtype} {list(value.shape)}, but must be {kinds} {shape}"
        )
    if value.device != x.device:
        raise UsageError(f"{name} is on {value.device}, but x is on {x.device}")
