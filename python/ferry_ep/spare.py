"""The rows that a capacity leaves spare.

Combine never reads them, and their gradient is zero. But an expert's weight gradient multiplies
that zero by whatever they hold, and zero times NaN is NaN.
"""

from __future__ import annotations

from collections.abc import Callable

from ferry_ep.engines.interface import Engine
from ferry_ep.frameworks.base import Framework, dtype_code
from ferry_ep.plans import Plan
from ferry_ep.results import Dispatched


def choose(asked: bool | None, earlier: Plan | None, may_train: Callable[[], bool]) -> bool | None:
    """Whether a dispatch zeroes its spare rows, as a value for ``Plan.zeroed``.

    ``asked`` is the caller's ``zero_spare``. A dispatch that repeats an ``earlier`` plan follows
    that plan's choice, because it may be its backward pass, in which gradients are off.
    """
    if asked is not None:
        return True if asked else None
    before = False if earlier is None else earlier.zeroed
    return True if before or may_train() else before


def zero(engine: Engine, framework: Framework, got: Dispatched) -> None:
    """Clear the spare rows of a dispatch's data, scales and weights."""
    plan, counts, weights = got.plan, got.counts, got.weights
    if plan.rows == 0:
        return
    data, scales = got.x if isinstance(got.x, tuple) else (got.x, None)
    engine.zero_unused_rows(plan, counts, data)
    if weights is not None:
        as_rows = weights if plan.layout == "rank" else weights[..., None]
        engine.zero_unused_rows(plan, counts, as_rows)
    if scales is not None:
        # The kernel needs contiguous rows, which column-major scales lack. So it clears a mask.
        used = framework.empty((*data.shape[:-1], 1), framework.dtypes[dtype_code("uint8", 1)])
        used[...] = 1
        engine.zero_unused_rows(plan, counts, used)
        framework.zero_where(scales, used)
