"""How much memory a configuration takes. Nothing here needs a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferry_ep._native import memory_needed as native_memory_needed
from ferry_ep._native import window_needed as native_window_needed


@dataclass(frozen=True, slots=True)
class Memory:
    """The bytes that a communicator allocates on each rank, all at construction."""

    window_bytes: int
    """The window with its mailboxes."""
    heap_bytes: int
    host_bytes: int
    link_bytes: int = 0
    """What a group that spans nodes takes in addition. On a GPU, ``Network.memory`` says where
    most of it lies.
    """

    @property
    def device_bytes(self) -> int:
        return self.window_bytes + self.heap_bytes


def memory_needed(
    world_size: int,
    device: Any = "cuda",
    *,
    heap_bytes: int | None = None,
    window_bytes: int | None = None,
    max_in_flight: int | None = None,
    small_batch: int | None = None,
    nodes: int = 1,
    reduction: str = "fast",
    staging_bytes: int | None = None,
    lazy_heap: bool = False,
) -> Memory:
    """Say exactly what ``Communicator`` allocates with these arguments, on even ``nodes``."""
    settings = {
        "device": str(device),
        "heap_bytes": heap_bytes,
        "window_bytes": window_bytes,
        "max_in_flight": max_in_flight,
        "small_batch": small_batch,
        "reduction": reduction,
        "staging_bytes": staging_bytes,
        "lazy_heap": lazy_heap,
    }
    return Memory(**native_memory_needed(world_size, settings, nodes))


def window_needed(
    world_size: int, tokens: int, row_bytes: int, topk: int, *, max_in_flight: int | None = None
) -> int:
    """A ``window_bytes`` in which a batch is small both ways, whatever the reduction.

    ``row_bytes`` is the wider of dispatch's rows, scales included, and combine's. A smaller window
    still works, in rounds. For more than 128 tokens, also raise ``small_batch`` or declare the
    batch in ``Rules.max_tokens``.
    """
    return native_window_needed(
        world_size, {"max_in_flight": max_in_flight}, tokens, row_bytes, topk
    )
