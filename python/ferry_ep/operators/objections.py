"""Why a call cannot go through an operator, which would refuse it on this rank alone.

Whatever these let pass, the route checks for all ranks. ``torch.compile`` traces them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ferry_ep.engines.checks import MOST_ROWS, SUMMABLE, Checker, Sending, Summing
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import has_values, is_collectives_result, plain
from ferry_ep.operators.library import geometry_of
from ferry_ep.plans import Plan, Recorded
from ferry_ep.rules import Rules


def records(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in tensors
    )


def _is_real(x: Any) -> bool:
    return not torch.compiler.is_compiling() and isinstance(x, Tensor) and has_values(x)


def _to_kind(tensor: Tensor, name: str) -> str | None:
    """A subclass would be handed the operator, and might fail alone or run it twice."""
    if is_collectives_result(tensor):
        return None
    if torch.compiler.is_compiling():
        wraps = type(tensor) is not Tensor and is_traceable_wrapper_subclass(tensor)
        return f"{name} is a tensor subclass, but must be an ordinary tensor" if wraps else None
    try:
        plain(tensor, name)
    except Exception as error:
        return str(error)
    return None


def _to_tensors(
    ep: str, tensors: dict[str, Any], real: bool, dimensions: tuple[int, ...] = (2,)
) -> str | None:
    """``real`` says that x has values, and so a route will read these."""
    for name, value in tensors.items():
        if value is None and name != "x":
            continue
        if not isinstance(value, Tensor):
            return f"{name} is a {type(value).__name__}, but must be a torch tensor"
        if (objection := _to_kind(value, name)) is not None:
            return objection
        if value.dim() not in dimensions:
            return f"{name} has {value.dim()} dimensions, but must have {dimensions[0]}"
        eager = not torch.compiler.is_compiling()
        if eager and value.is_meta and geometry_of(ep).route != "alone":
            return f"{name} is on the meta device, which only a fake process group takes"
        if eager and not has_values(value) and real:
            return f"{name} is a fake tensor, but x is not"
    return None


def _to_constants(numbers: dict[str, Any], words: dict[str, Any]) -> str | None:
    for name, value in numbers.items():
        if not (value is None or isinstance(value, (int, torch.SymInt, np.integer))):
            return f"{name} is {value!r}, but must be an integer"
        if value is not None and not 0 <= value <= MOST_ROWS:
            return f"{name} is {value}, but must be from 0 to {MOST_ROWS}"
    for name, value in words.items():
        if not (value is None or type(value) is str):
            return f"{name} is {value!r}, but must be a string"
    return None


def _to_plan(plan: Any) -> str | None:
    if isinstance(plan, Recorded) or (not torch.compiler.is_compiling() and isinstance(plan, Plan)):
        return None
    return f"plan is a {type(plan).__name__}, but must come from dispatch"


def _to_gradient(x: Tensor, scales: Tensor | None, quantize: str | None) -> str | None:
    if records(x, scales) and (scales is not None or quantize is not None):
        return (
            "x requires a gradient, but quantised rows cannot carry one. Detach it, and return its "
            "gradient with combine(weighted=False) in an autograd function of your own"
        )
    if records(x) and x.dtype not in SUMMABLE:
        return (
            f"x requires a gradient, so it must be bfloat16, float16 or float32, but is {x.dtype}"
        )
    return None


def _to_values(x: Tensor, waited: Any, request: Any) -> str | None:
    """No route will see tensors that have no values, so ``request`` checks those here."""
    if torch.compiler.is_compiling() or has_values(x):
        return None if waited is None else "waited is not filled in with gradients; use FERRY_TRACE"
    try:
        request()
    except UsageError as error:
        return str(error)
    return None


def to_dispatch(ep: str, rows: Any, ids: Any, weights: Any, options: tuple[Any, ...]) -> str | None:
    layout, alignment, capacity, quantize, scale_layout, plan, experts, rules, waited, _ = options
    x, scales = rows if isinstance(rows, tuple | list) and len(rows) == 2 else (rows, None)
    if rules is not None and not isinstance(rules, Rules):
        return "rules must be a ferry_ep.Rules"
    routing = (ids, weights, layout, alignment, capacity, experts, rules)
    if plan is not None and any(each is not None for each in routing):
        return "a plan fixes the routing, the layout and the rules; pass none of them with it"
    rules = Rules() if rules is None else rules
    tensors = {"x": x, "scales": scales, "topk_idx": ids, "topk_weights": weights}
    numbers = {"alignment": alignment, "capacity": capacity, "num_experts": experts}
    real = _is_real(x)
    words = {"layout": layout, "quantize": quantize, "scale_layout": scale_layout}
    return (
        _to_tensors(ep, {**tensors, "to_ranks": rules.to_ranks}, real)
        or _to_tensors(ep, {"counts": rules.counts}, real, (1,))
        or _to_constants(
            {**numbers, "block": rules.block, "max_tokens": rules.max_tokens},
            {**words, "order": rules.order},
        )
        or (None if plan is None else _to_plan(plan))
        or _to_gradient(x, scales, quantize)
        or _to_values(
            x,
            waited,
            lambda: Sending(Checker(None), geometry_of(ep), (rows, ids, weights), options),
        )
    )


def to_combine(ep: str, x: Any, plan: Any, options: tuple[Any, ...]) -> str | None:
    _, bias, out, ids, weights, waited, _ = options
    biases = tuple(bias) if isinstance(bias, tuple | list) else (bias,)
    if len(biases) > 2:
        return f"there are {len(biases)} biases, but the limit is 2"
    first, second = (*biases, None, None)[:2]
    amendments = {"out": out, "topk_idx": ids, "topk_weights": weights}
    anchor = plan.anchor if isinstance(plan, Recorded) else None
    if records(x, first, second, out, weights, anchor) and any(
        each is not None for each in amendments.values()
    ):
        return "out, topk_idx and topk_weights cannot be given where gradients are recorded"
    objection = (
        _to_tensors(ep, {"x": x}, False, (2, 3))
        or _to_tensors(ep, {"bias": first, "the second bias": second, **amendments}, _is_real(x))
        or _to_plan(plan)
        or _to_values(
            x, waited, lambda: Summing(Checker(None), geometry_of(ep), (x, plan), options, True)
        )
    )
    if objection is None and records(x) and plan.capacity is not None and plan.zeroed is False:
        return (
            "x requires a gradient, but its dispatch ran under no_grad, so the spare rows hold "
            "anything and would reach the experts' gradients. Pass zero_spare=True to that "
            "dispatch, or False if the experts read only the rows that counts gives"
        )
    if objection is None and out is not None:
        fits = out.dtype == x.dtype and out.shape[0] == plan.tokens and out.shape[1] == x.shape[-1]
        return None if fits else "out must have the shape and the dtype of the sums"
    return objection
