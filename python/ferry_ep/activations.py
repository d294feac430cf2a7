"""The ways in which an expert joins its gate and its up projection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from ferry_ep.results import Tensor


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation: ``gate * sigmoid(alpha * gate) * (up + 1)``.

    The gate is first limited from above, and ``up`` from both sides.
    """

    alpha: float = 1.702
    limit: float = 7.0


Activation = Literal["swiglu", "geglu", "geglu_tanh"] | ClampedSwiglu | Callable[[Tensor], Tensor]
"""A function is applied to the gate, and its result multiplies ``up``."""
