"""What operations return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ferry_ep._native import Plan

Tensor = Any
"""A torch tensor or a NumPy array. Outputs are of the same kind as the inputs."""

T = TypeVar("T")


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


class Pending(Generic[T]):
    """An operation that has begun. Its inputs must stay unchanged until ``wait`` has returned."""

    __slots__ = ("_finish", "_release", "_result")

    def __init__(self, finish: Callable[[bool], T], release: Callable[[], None] | None = None):
        self._finish: Callable[[bool], T] | None = finish
        self._release = release
        self._result: T

    def wait(self, *, keep_input: bool = False) -> T:
        """Finish the operation on the current stream, and return its result.

        Peers read a combine's input where it lies if that is in the heap, so the operation ends by
        waiting until they have. ``keep_input=True`` puts that off until ``release``: until then the
        input must stay unchanged, and the operation counts as in flight.
        """
        if self._finish is not None:
            self._result = self._finish(keep_input)
            self._finish = None
        if not keep_input:
            self.release()
        return self._result

    def release(self) -> None:
        """End an operation that ``wait(keep_input=True)`` left in flight."""
        if self._finish is not None:
            self.wait()
        elif self._release is not None:
            release, self._release = self._release, None
            release()
