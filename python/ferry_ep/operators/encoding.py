"""An operator takes no Python object, so a call's constants reach it as a string.

Each operator has a named tuple of constants here. What a compiler may treat as symbolic, such as a
capacity, is not among them, and is an argument of the operator instead.
"""

from __future__ import annotations

import ast
import functools
from typing import Any, NamedTuple, TypeVar

from ferry_ep.options import Layout, Quantize, ScaleLayout
from ferry_ep.rules import Order

T = TypeVar("T", bound=tuple[Any, ...])


class DispatchConstants(NamedTuple):
    """Fields without a note are those of ``DispatchOptions`` and ``Rules``."""

    layout: Layout
    alignment: int | None
    quantize: Quantize | None
    scale_layout: ScaleLayout
    num_experts: int | None
    heap: bool
    num_sms: int | None
    all_weights: bool
    order: Order
    block: int | None
    max_tokens: int | None
    zero_unused: bool
    """Whether to zero the rows that a capacity leaves spare."""
    traced: bool
    """Whether a compiler is asking for the shapes, which must then hold for any routing."""


class RedispatchConstants(NamedTuple):
    """For a dispatch with a plan. The last four fields describe that plan."""

    quantize: Quantize | None
    scale_layout: ScaleLayout
    heap: bool
    num_sms: int | None
    zero_unused: bool
    layout: str
    has_capacity: bool
    has_weights: bool
    wide_ids: bool


class CombineConstants(NamedTuple):
    """The last two fields describe the plan."""

    weighted: bool
    heap: bool
    num_sms: int | None
    weights_require_grad: bool
    layout: str


def encode(constants: tuple[Any, ...]) -> str:
    """``torch.compile`` traces this, and keeps the string in its graph."""
    return f"{tuple(constants)}"


def decode(kind: type[T], text: str) -> T:
    return _decode(kind, text)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _decode(kind: Any, text: str) -> Any:
    return kind(*ast.literal_eval(text))
