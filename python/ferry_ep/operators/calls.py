"""Turns a communicator's arguments into an operator's, and its outputs into the call's result.

``torch.compile`` traces this module. An operator that is given a wrong type fails on this rank
alone, so such calls are caught first, and their reason is returned for the communicator to raise on
every rank. Whatever passes here, the engine checks when the operator runs.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ferry_ep import edits, spare
from ferry_ep.engines import checks, fake
from ferry_ep.engines.checks import CheckedCombine, CheckedDispatch, TensorChecker, require
from ferry_ep.engines.outputs import Extent, Outputs
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import (
    has_values,
    is_collectives_result,
    may_train,
    plain,
    writing_to,
)
from ferry_ep.operators import autograd
from ferry_ep.operators import library as ops
from ferry_ep.operators.encoding import (
    CombineConstants,
    DispatchConstants,
    RedispatchConstants,
    encode,
)
from ferry_ep.operators.registry import geometry_of
from ferry_ep.options import CombineOptions, DispatchOptions
from ferry_ep.plans import TensorPlan
from ferry_ep.results import Dispatched
from ferry_ep.rules import Rules

autograd.register()

_NO_WAITED = "waited is not filled in with gradients; use FERRY_TRACE"
_NO_OVERFLOW = (
    "overflow is not set with gradients. Dispatch in an autograd function of your own, whose "
    "backward pass is combine(weighted=False)"
)


def _records(*values: Any) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def require_operand(ep: str, value: Any, name: str, x: Tensor) -> None:
    """``value`` is to be passed to an operator whose first input is ``x``."""
    checks.require_tensor(value, name)
    # A subclass would be handed the operator, and might fail on this rank alone or run it twice.
    if is_compiling():
        wraps = type(value) is not Tensor and is_traceable_wrapper_subclass(value)
        if wraps and not is_collectives_result(value):
            raise UsageError(f"{name} is a tensor subclass, but must be an ordinary tensor")
        return
    if not is_collectives_result(value):
        plain(value, name)
    if not has_values(value):
        if value.is_meta and not geometry_of(ep).is_fake:
            raise UsageError(f"{name} is on the meta device, which only a fake process group takes")
        if has_values(x):
            raise UsageError(f"{name} is a fake tensor, but x is not")


def _require_matrices(ep: str, x: Tensor, *operands: tuple[str, Any]) -> None:
    for name, value in operands:
        if value is not None:
            require_operand(ep, value, name, x)
            checks.require_matrix(value, name)


def _require_plan(plan: Any) -> None:
    if not isinstance(plan, TensorPlan):
        require(not is_compiling(), "compiled code takes only a plan that is made of tensors")
        checks.require_plan(plan)


def _reaches_engine(x: Tensor) -> bool:
    """An operator whose tensors have no values runs only its fake kernel, which checks nothing."""
    return is_compiling() or has_values(x)


def _check_dispatch(
    ep: str, rows: Any, ids: Any, weights: Any, given: DispatchOptions
) -> tuple[DispatchOptions, Rules]:
    options, rules = checks.read_dispatch_options(ids, weights, given)
    x, scales = checks.split_pair(rows)
    checks.require_tensor(x, "x")
    routing = ("topk_idx", ids), ("topk_weights", weights), ("to_ranks", rules.to_ranks)
    _require_matrices(ep, x, ("x", x), ("scales", scales), *routing)
    if rules.counts is not None:
        require_operand(ep, rules.counts, "counts", x)
    if options.global_scale is not None:
        require_operand(ep, options.global_scale, "global_scale", x)
    if options.plan is not None:
        _require_plan(options.plan)
    if _records(x, scales):
        require(
            scales is None and options.quantize is None,
            "x requires a gradient, but quantised rows cannot carry one. Detach it, and return its "
            "gradient with combine(weighted=False) in an autograd function of your own",
        )
        if x.dtype not in checks.SUMMABLE:
            raise UsageError(
                "x requires a gradient, so it must be bfloat16, float16 or float32, but is "
                f"{x.dtype}"
            )
    if options.quantize is not None and scales is not None:  # They would pass for a global scale.
        checks.require_quantizable(x, scales, options.quantize)
    if _reaches_engine(x):
        require(options.waited is None, _NO_WAITED)
        require(options.overflow is None, _NO_OVERFLOW)
    else:
        CheckedDispatch(TensorChecker(None), geometry_of(ep), rows, ids, weights, options)
    return options, rules


def _check_combine(ep: str, x: Any, plan: Any, options: CombineOptions) -> None:
    require(
        options.signals is None,
        "signals cannot be given where gradients are recorded, or for tensors without values",
    )
    first, second = checks.split_biases(options.bias)
    out, ids, weights = options.out, options.topk_idx, options.topk_weights
    if out is not None or ids is not None or weights is not None:
        anchor = plan.anchor if isinstance(plan, TensorPlan) else None
        require(
            not _records(x, first, second, out, weights, anchor),
            "out, topk_idx and topk_weights cannot be given where gradients are recorded",
        )
    require_operand(ep, x, "x", x)
    if x.dim() != 3:
        checks.require_matrix(x, "x")
    routing = ("topk_idx", ids), ("topk_weights", weights)
    _require_matrices(ep, x, ("bias", first), ("bias", second), ("out", out), *routing)
    _require_plan(plan)
    if _reaches_engine(x):
        require(options.waited is None, _NO_WAITED)
    else:
        CheckedCombine(TensorChecker(None), geometry_of(ep), x, plan, options)
    if plan.capacity is not None and plan.zeroed is False and _records(x):
        raise UsageError(
            "x requires a gradient, but its dispatch ran under no_grad, so the spare rows hold "
            "anything and would reach the experts' gradients. Pass zero_spare=True to that "
            "dispatch, or False if the experts read only the rows that counts gives"
        )
    if out is not None:  # The engine never sees it, and copy_ would convert and broadcast.
        fits = out.dtype == x.dtype and out.shape[0] == plan.tokens and out.shape[1] == x.shape[-1]
        require(fits, "out must have the shape and the dtype of the sums")


class _TracedDispatched(Dispatched):
    """In compiled code each count is a symbol of its own, so none is read unless asked for."""

    __slots__ = ()
    plan: TensorPlan

    def __init__(self, *fields: Any) -> None:
        self.x, self.counts, self.weights, self.topk_idx, self.plan, self.dropped, _ = fields

    @property
    def host_counts(self) -> list[int]:  # type: ignore[override]
        counts: list[int] = self.plan.host_totals[:-1].tolist()
        return counts


def _constant(number: int | None) -> int | None:
    """Makes a compiler fix the value of an integer that it had taken to be symbolic."""
    return None if number is None else operator.index(number)


def _as_tensors(plan: Any, like: Tensor) -> TensorPlan:
    if isinstance(plan, TensorPlan):
        return plan
    nothing = like.new_empty(0, dtype=torch.float32)
    tables = ops.tables_of(plan, like) if has_values(like) else (nothing, nothing, nothing)
    return TensorPlan(
        tables,
        nothing,
        False,
        plan.tokens,
        [plan.arrivals],
        *Extent.of(plan),
        plan.returned_weights,
        plan.zeroed,
    )


def _host_totals(ep: str, totals: Tensor, tokens: int, topk: int, experts: int | None) -> Any:
    """``TensorPlan.host_totals``, from the operator's last output."""
    if is_compiling():
        return totals
    if has_values(totals):
        return totals.tolist()
    if not (geometry := geometry_of(ep)).is_fake:
        return None
    counts, arrivals = fake.expected_load(geometry, experts, int(tokens), int(topk))
    return [*counts.tolist(), arrivals]


def _dispatch_anew(
    ep: str,
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
    options: DispatchOptions,
    rules: Rules,
    zeroed: bool | None,
) -> tuple[Outputs, TensorPlan]:
    constants = DispatchConstants(
        layout=options.layout or "expert",
        alignment=_constant(options.alignment),
        quantize=options.quantize,
        scale_layout=options.scale_layout,
        num_experts=_constant(options.num_experts),
        heap=options.heap,
        num_sms=_constant(options.num_sms),
        all_weights=rules.all_weights,
        order=rules.order,
        block=_constant(rules.block),
        max_tokens=_constant(rules.max_tokens),
        zero_unused=bool(zeroed),
        traced=is_compiling(),
    )
    tensors = (x, scales, ids, weights, rules.to_ranks, rules.counts)
    got, tables, totals = ops.split_outputs(
        ops.dispatch(*tensors, options.capacity, ep, encode(constants))
    )
    tokens, topk = x.shape[0], 0 if ids is None else ids.shape[1]
    shape, waited = got.x.shape, options.capacity is None
    return got, TensorPlan(
        tables=tables,
        anchor=got.weights,
        weights_require_grad=_records(weights),
        tokens=tokens,
        host_totals=_host_totals(ep, totals, tokens, topk, constants.num_experts)
        if waited
        else None,
        layout=constants.layout,
        rows=shape[0] * shape[1] if constants.layout == "masked" else shape[0],
        capacity=options.capacity,
        local_experts=got.counts.shape[0],
        topk=topk,
        has_weights=weights is not None,
        wide_ids=ids is not None and ids.dtype == torch.int64,
        zeroed=zeroed,
        compiled=constants.traced,
    )


def _dispatch_again(
    ep: str, x: Tensor, scales: Tensor | None, options: DispatchOptions, zeroed: bool | None
) -> tuple[Outputs, TensorPlan]:
    earlier = _as_tensors(options.plan, x)
    constants = RedispatchConstants(
        quantize=options.quantize,
        scale_layout=options.scale_layout,
        heap=options.heap,
        num_sms=_constant(options.num_sms),
        zero_unused=bool(zeroed),
        layout=earlier.layout,
        has_capacity=earlier.capacity is not None,
        has_weights=earlier.has_weights,
        wide_ids=earlier.wide_ids,
    )
    extent = Extent.of(earlier)
    sizes = ops.sizes_of(extent)
    got = Outputs(
        *ops.redispatch(x, scales, earlier.anchor, *earlier.tables, sizes, ep, encode(constants))
    )
    return got, TensorPlan(
        earlier.tables,
        got.weights,
        earlier.weights_require_grad,
        x.shape[0],
        earlier.host_totals,
        *extent,
        edits.still_watched(earlier),
        zeroed,
        is_compiling(),
    )


def dispatch(
    ep: str, rows: Any, ids: Any, weights: Any, given: DispatchOptions, zero_spare: bool | None
) -> Dispatched | str:
    """Gives the result, or the reason why no operator can take the call."""
    try:
        options, rules = _check_dispatch(ep, rows, ids, weights, given)
    except Exception as error:
        return str(error)
    x, scales = checks.split_pair(rows)
    if options.global_scale is not None:
        scales = options.global_scale.detach()
    zeroed = spare.choose(zero_spare, options.plan, may_train)
    if options.plan is None:
        got, plan = _dispatch_anew(ep, x, scales, ids, weights, options, rules, zeroed)
    else:
        got, plan = _dispatch_again(ep, x, scales, options, zeroed)

    # The plan keeps a copy of the weights in two cases. A caller that applies the weights itself
    # may edit them, which must not reach the gradient of a later dispatch with this plan. And a
    # compiler counts an edit to a graph's input against every input that shares its memory.
    row_weights = plan.anchor if plan.weights_require_grad else plan.anchor.detach()
    if plan.weights_require_grad or plan.compiled:
        plan.anchor = plan.anchor.clone()
    if plan.has_weights and plan.layout != "rank":
        plan.returned_weights = (*plan.returned_weights, (row_weights, 0))
    totals = plan.host_totals if options.plan is None else None
    return (_TracedDispatched if isinstance(totals, Tensor) else Dispatched)(
        got.x if scales is None and options.quantize is None else (got.x, got.scales),
        got.counts,
        row_weights if plan.has_weights else None,
        got.topk_idx if plan.layout == "rank" and plan.topk != 0 else None,
        plan,
        None,
        totals[:-1] if isinstance(totals, list) else None,
    )


def combine(ep: str, x: Any, given: Any, options: CombineOptions) -> Tensor | str:
    """Gives the sums, or the reason why no operator can take the call. ``given`` is the plan."""
    try:
        _check_combine(ep, x, given, options)
        weighted, heap = bool(options.weighted), bool(options.heap)
        num_sms = _constant(checks.read_num_sms(options.num_sms))
    except Exception as error:
        return str(error)
    plan = _as_tensors(given, x)
    constants = CombineConstants(weighted, heap, num_sms, plan.weights_require_grad, plan.layout)
    # In eager code the communicator has looked for edits to the weights already.
    returned_weights = None
    if is_compiling() and weighted and options.topk_weights is None and plan.returned_weights:
        latest, _ = plan.returned_weights[-1]
        returned_weights = latest.detach()
    total: Tensor = ops.combine(
        x,
        *checks.split_biases(options.bias),
        plan.anchor,
        returned_weights,
        options.topk_idx,
        options.topk_weights,
        *plan.tables,
        plan.tokens,
        ep,
        encode(constants),
    )
    if options.out is None:
        return total
    out: Tensor = options.out
    with writing_to(out):
        return out.copy_(total)


if not ops.COMPILABLE:
    dispatch = torch.compiler.disable(dispatch, reason=ops.UNORDERED)  # type: ignore[no-untyped-call]
    combine = torch.compiler.disable(combine, reason=ops.UNORDERED)  # type: ignore[no-untyped-call]
