"""What operations return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferry_ep._native import require_fields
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
    """bool ``[tokens, topk]``: true for each slot of this rank's tokens whose expert no rank holds,
    and which is therefore missing from the sum. None if every expert is held, and with ``plan=``.
    """
    host_counts: list[int] | None = None
    """``counts``, if the host waited for them: with neither ``capacity`` nor ``plan``."""


require_fields("Dispatched", Dispatched.__match_args__)


@dataclass(frozen=True, slots=True)
class SlowCalls:
    """How many of this rank's calls have fallen off a fast path, graph replays included.

    The device counts them, so the latest calls show once it has finished them.
    """

    window: int = 0
    """Small batches that went in rounds, because the window could not hold them."""
    schedule: int = 0
    """Small batches that the low-latency schedule had to leave to the general one."""
    heap: int = 0
    """Large dispatches that were staged, because the heap had no room for them."""


@dataclass(frozen=True, slots=True)
class Info:
    """What a communicator chose and allocated."""

    local_experts: int
    num_sms: int
    """SMs, or CPU threads, that a large batch takes in the expert layout."""
    small_batch_sms: int
    copy_engine: str
    window_bytes: int
    heap_bytes: int
    heap_used: int
    host_bytes: int
    identity: int = 0
    """A random number that identifies the communicator, and is the same on every rank."""
    refused: int = 0
    """How many connections and messages were refused because they were not from this group."""
    stuck: bool = False
    """Whether an error has stuck, so that a recovery is due."""
    position: int = 0
    """Two ranks have the same position if an error stopped them in the same operation, or if they
    have finished the same number of operations.
    """
    rank_layout_sms: int = 0
    """Like ``num_sms``, in the rank layout."""
    link_gb_per_s: int = 0
    """What the GPU's link to its peers carries each way. It is 0 on the CPU."""
    slow_calls: SlowCalls = SlowCalls()
    heap_committed: int = 0
    """The part of ``heap_bytes`` that has memory, which is less if the heap is lazy or asleep."""
    asleep: bool = False
    timeout: float = 0.0
    """Seconds that a call waits for a peer. It is 0 where the process group moves the rows."""
    gemm_engine: str = ""
    """The fused layer's kernels here: ``"wgmma"`` on Hopper, the C API's ``"portable"`` loops on
    the CPU, or none."""
    layer: str = ""
    """How the last layer ran or was compiled: ``"fused"``, or ``"composed: "`` and the reason."""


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
    """Why the link does not use RDMA. It is empty if the link does, or if TCP was asked for."""
    memory: str
    """What the link reads and writes: ``"host"``, ``"pinned"`` or ``"gpu"``."""
    memory_bytes: int
    connections: int
    bytes_sent: int
    """This counts everything: rows, routes, headers and signals."""
    messages_sent: int
    chunks_sent: int
    chunks_received: int
    messages_refused: int
    """Messages that were refused because they were not from this group."""
    proxy_seconds: float
    """The wall-clock time for which the proxy thread has been busy."""
    messages_put: int = 0
    """Those of ``messages_sent`` that went straight into a neighbour's memory, by RDMA."""
    slower: str = ""
    """Why the link has other ports than its GPU's own, or no GPUDirect, with the remedy."""
