"""What operations return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferry_ep.plans import Plan

Tensor = Any
"""A torch or Paddle tensor, or a NumPy array. Outputs are of the same kind as the inputs."""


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
    dropped: Tensor | None = None
    """Only where some experts have no place, and not with ``plan=``: bool ``[tokens, topk]``, true
    for each of this rank's slots that went nowhere for that reason, and so is missing from its sum.
    """
    host_counts: list[int] | None = None
    """``counts``, if the host waited for them: with neither ``capacity`` nor ``plan``."""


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
    identity: int = 0
    """Random, and the same on every rank."""
    refused: int = 0
    """Connections and messages that were not from this group."""
    stuck: bool = False
    """Whether an error has stuck, so that a recovery is due."""
    position: int = 0
    """Equal on ranks that an error stopped in one operation, or that have finished as many."""


@dataclass(frozen=True, slots=True)
class LinkBytes:
    """Bytes that this rank has moved, by rank. Its own entry is always 0.

    Within its node these are rows, counted on the device. For a rank of another node, all that was
    sent to it counts as written.
    """

    written: tuple[int, ...]
    read: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Path:
    """How this rank reaches another."""

    transport: str
    """``"self"``, ``"shared memory"``, or as UCX reports it, such as ``"rc_mlx5/mlx5_0:1"``."""
    via: int
    """The other rank itself, or this rank's relay on its node."""
    rdma: bool


@dataclass(frozen=True, slots=True)
class Network:
    """A rank's link between nodes, with its totals so far."""

    library: str
    fallback: str
    """Why it has no RDMA. Empty if it has, or if TCP was asked for."""
    memory: str
    """What the link reads and writes: ``"host"``, ``"pinned"`` or ``"gpu"``."""
    memory_bytes: int
    connections: int
    bytes_sent: int
    """Of every kind: rows, routes, headers and signals."""
    messages_sent: int
    chunks_sent: int
    chunks_received: int
    messages_refused: int
    """As not from this group."""
    proxy_seconds: float
    """That have passed while the link's thread was at work."""
