"""The rows that a capacity leaves spare.

Combine never reads them, and their gradient is zero. But an expert's weight gradient multiplies
that zero by whatever they hold, and zero times NaN is NaN.
"""

from __future__ import annotations

from collections.abc import Callable

from ferry_ep.engines.interface import Engine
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


def zero(engine: Engine, got: Dispatched, scale_layout: str) -> None:
    """Clear the spare rows of a dispatch's data, scales and weights.

    This launches none of a framework's kernels. The first launch of one loads it, which waits for
    the running dispatch, and blocks the ranks that are other threads of this process.
    """
    plan, counts, weights = got.plan, got.counts, got.weights
    if plan.rows == 0:
        return
    data, scales = got.x if isinstance(got.x, tuple) else (got.x, None)
    engine.zero_unused_rows(plan, counts, data)
    if weights is not None:
        as_rows = weights if plan.layout == "rank" else weights[..., None]
        engine.zero_unused_rows(plan, counts, as_rows)
    if scales is not None:
        engine.zero_unused_rows(plan, counts, scales, scale_layout == "swizzled")
