"""An operation that has begun and not yet ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from ferry_ep.errors import UsageError

T = TypeVar("T")


class Pending(Generic[T]):
    """An operation that has begun."""

    __slots__ = ("__weakref__", "_finish", "_release", "_reserve", "_result", "ticket")

    def __init__(
        self,
        finish: Callable[[bool], T],
        release: Callable[[], None] | None = None,
        reserve: Callable[[], T] | None = None,
        ticket: object = None,
    ):
        self.ticket = ticket
        """The engine's name for the operation."""
        self._finish: Callable[[bool], T] | None = finish
        self._release = release
        self._reserve = reserve
        self._result: T

    def reserve(self) -> T:
        """Give now the outputs that ``wait`` will fill. For a dispatch with a capacity or plan."""
        if self._finish is None:
            return self._result
        if self._reserve is None:
            raise UsageError("reserve: only dispatch_send has this. For a combine, pass out=")
        return self._reserve()

    def wait(self, *, keep_input: bool = False) -> T:
        """Finish the operation on the current stream, and return its result.

        Peers read a combine's input where it lies if that is in the heap, so the operation ends by
        waiting until they have. ``keep_input=True`` puts that off until ``release``: until then the
        input is still in use, and the operation counts as in flight.
        """
        if self._finish is not None:
            self._result = self._finish(keep_input)
            self._finish = None
        if not keep_input and self._release is not None:
            self.release()
        return self._result

    def release(self) -> None:
        """End an operation that ``wait(keep_input=True)`` left in flight."""
        if self._finish is not None:
            self.wait()
        elif self._release is not None:
            release, self._release = self._release, None
            release()
