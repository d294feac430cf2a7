"""From a communicator's arguments to the operators', and back. ``torch.compile`` traces this.

A call that no operator can take gives the reason, in place of its result.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from ferry_ep import edits, spare
from ferry_ep.engines import fake
from ferry_ep.engines.outputs import Extent
from ferry_ep.frameworks.for_torch import has_values, may_train
from ferry_ep.operators import autograd, objections
from ferry_ep.operators import library as ops
from ferry_ep.plans import Recorded
from ferry_ep.results import Dispatched
from ferry_ep.rules import Rules

autograd.register()


class _Traced(Dispatched):
    """In compiled code each count is a symbol of its own, so none is read unless asked for."""

    __slots__ = ()
    plan: Recorded

    def __init__(self, *fields: Any) -> None:
        self.x, self.counts, self.weights, self.topk_idx, self.plan, self.dropped, _ = fields

    @property
    def host_counts(self) -> list[int]:  # type: ignore[override]
        counts: list[int] = self.plan.tally[:-1].tolist()
        return counts


def _constant(number: Any) -> int | None:
    return None if number is None else operator.index(number)


def _recorded(plan: Any, like: Tensor) -> Recorded:
    """Any plan as tensors."""
    if isinstance(plan, Recorded):
        return plan
    nothing = like.new_empty(0, dtype=torch.float32)
    tables = ops.tables_of(plan, like) if has_values(like) else (nothing, nothing, nothing)
    return Recorded(
        tables,
        nothing,
        False,
        plan.tokens,
        [plan.arrivals],
        *Extent.of(plan),
        plan.issued,
        plan.zeroed,
    )


def _tally(ep: str, tally: Tensor, tokens: int, topk: int, experts: int | None) -> Any:
    if torch.compiler.is_compiling():
        return tally
    if has_values(tally):
        return tally.tolist()
    if (geometry := ops.geometry_of(ep)).route != "alone":
        return None
    counts, arrivals = fake.expected(geometry, experts, int(tokens), int(topk))
    return [*counts.tolist(), arrivals]


def dispatch(
    ep: str, rows: Any, ids: Any, weights: Any, options: tuple[Any, ...], zero_spare: bool | None
) -> Dispatched | str:
    layout, alignment, capacity, quantize, scale_layout, earlier, experts, rules, _, heap = options
    waits = capacity is None and earlier is None
    if (objection := objections.to_dispatch(ep, rows, ids, weights, options)) is not None:
        return objection
    x, scales = rows if isinstance(rows, tuple | list) else (rows, None)
    zeroed = spare.choose(zero_spare, earlier, may_train)
    carrying = (quantize, scale_layout, bool(heap), bool(zeroed))
    issued: tuple[tuple[Tensor, object], ...] = ()
    if earlier is not None:
        earlier = _recorded(earlier, x)
        tables, learns, tally, extent = (
            earlier.tables,
            earlier.learns,
            earlier.tally,
            Extent.of(earlier),
        )
        issued = edits.still_watched(earlier)
        got = ops.again(x, scales, earlier.anchor, tables, extent, ep, carrying)
    else:
        rules, experts = Rules() if rules is None else rules, _constant(experts)
        order = (
            bool(rules.all_weights),
            rules.order,
            _constant(rules.block),
            _constant(rules.max_tokens),
        )
        routing = (layout, _constant(alignment), experts, *order, torch.compiler.is_compiling())
        tensors = (x, scales, ids, weights, rules.to_ranks, rules.counts)
        got = ops.dispatch(*tensors, capacity, ep, f"{(carrying, routing)}")
        tables, learns = (got[5], got[6], got[7]), objections.records(weights)
        topk, wide = (0, False) if ids is None else (ids.shape[1], ids.dtype == torch.int64)
        total = got[0].shape[0] * got[0].shape[1] if layout == "masked" else got[0].shape[0]
        extent = Extent(
            layout or "expert", total, capacity, got[2].shape[0], topk, weights is not None, wide
        )
        tally = _tally(ep, got[8], x.shape[0], topk, experts) if waits else None

    # A caller may change the weights that it is given, if it applies them itself. That must not
    # reach the gradient of a later dispatch with this plan.
    # And a compiler counts an edit to an input of a graph that shares memory with another.
    anchor = got[3].clone() if learns or torch.compiler.is_compiling() else got[3]
    arrived = got[3] if learns else got[3].detach()
    if extent.has_weights and extent.layout != "rank":
        issued = (*issued, (arrived, 0))
    kind = _Traced if waits and isinstance(tally, Tensor) else Dispatched
    return kind(
        got[0] if scales is None and quantize is None else (got[0], got[1]),
        got[2],
        arrived if extent.has_weights else None,
        got[4] if extent.layout == "rank" and extent.topk != 0 else None,
        Recorded(
            tables,
            anchor,
            learns,
            x.shape[0],
            tally,
            *extent,
            issued,
            zeroed,
            torch.compiler.is_compiling(),
        ),
        None,
        tally[:-1] if waits and isinstance(tally, list) else None,
    )


def combine(ep: str, x: Any, plan: Any, options: tuple[Any, ...]) -> Tensor | str:
    if (objection := objections.to_combine(ep, x, plan, options)) is not None:
        return objection
    weighted, bias, out, ids, weights, _, heap = options
    biases = (*bias, None, None)[:2] if isinstance(bias, tuple | list) else (bias, None)
    plan = _recorded(plan, x)
    how = f"{(bool(weighted), bool(heap), plan.learns, plan.layout)}"
    # Eager code has been checked already.
    applied = weighted and weights is None and torch.compiler.is_compiling()
    issued = plan.issued[-1][0].detach() if applied and plan.issued else None
    total: Tensor = ops.combine(
        x, *biases, plan.anchor, issued, ids, weights, *plan.tables, plan.tokens, ep, how
    )
    return total if out is None else out.copy_(total)
