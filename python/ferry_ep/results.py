"""What operations return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferry_ep._native import Plan

Tensor = Any
"""A torch tensor or a NumPy array. Outputs are of the same kind as the inputs."""


@dataclass(slots=True, eq=False)
class Dispatched:
    """The rows that arrived on this rank."""

    x: Tensor | tuple[Tensor, Tensor]
    """The rows, or ``(data, scales)`` if a pair was sent or the dispatch quantised."""
    counts: Tensor
    """int32, on the device: the true number of rows of each expert that this rank holds."""
    weights: Tensor | None
    """Each row's weight. In the rank layout ``[rows, topk]``, with 0 for other ranks' slots."""
    topk_idx: Tensor | None
    """In the rank layout, local expert ids ``[rows, topk]``, with -1 for other ranks' slots."""
    plan: Plan
    """Where every row went. Pass it to ``combine``, or to another ``dispatch``."""


@dataclass(frozen=True, slots=True)
class Info:
    """What a communicator chose and allocated."""

    local_experts: int
    num_sms: int
    """SMs, or CPU threads, that a large batch takes."""
    small_batch_sms: int
    copy_engine: str
    window_bytes: int
    heap_bytes: int
    heap_used: int
    host_bytes: int


@dataclass(frozen=True, slots=True)
class LinkBytes:
    """Bytes of rows that this rank has moved, by peer. Its own entry is always 0."""

    written: tuple[int, ...]
    read: tuple[int, ...]
