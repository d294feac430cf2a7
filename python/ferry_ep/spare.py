"""The rows that a capacity leaves spare.

Combine never reads them, and their gradient is zero. But an expert's weight gradient multiplies
that zero by whatever they hold, and zero times NaN is NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferry_ep.frameworks.base import Framework, dtype_code
from ferry_ep.plans import Plan
from ferry_ep.results import Tensor


def choose(asked: bool | None, earlier: Plan | None, may_train: Callable[[], bool]) -> bool | None:
    """A dispatch's ``Plan.zeroed``. One that repeats a plan may be that plan's backward pass."""
    if asked is not None:
        return True if asked else None
    before = False if earlier is None else earlier.zeroed
    return True if before or may_train() else before


def zero(
    route: Any, framework: Framework, plan: Plan, counts: Tensor, x: Any, weights: Tensor | None
) -> None:
    """Clear them in the outputs of a dispatch."""
    if plan.rows == 0:
        return
    data, scales = x if isinstance(x, tuple) else (x, None)
    route.zero_unused_rows(plan, (counts, data))
    if weights is not None:
        route.zero_unused_rows(
            plan, (counts, weights if plan.layout == "rank" else weights[..., None])
        )
    if scales is not None:  # They may lie by column, so a mask stands in for their rows.
        used = framework.empty((*data.shape[:-1], 1), framework.dtypes[dtype_code("uint8", 1)])
        used[...] = 1
        route.zero_unused_rows(plan, (counts, used))
        framework.zero_where(scales, used)
