"""Operations that have begun and not yet ended."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ferry_ep.errors import Error

T = TypeVar("T")


class Pending(Generic[T]):
    """An operation that has begun. Its inputs must stay unchanged until ``wait`` has returned."""

    __slots__ = ("_error", "_finish", "_release", "_result")

    def __init__(self, finish: Callable[[bool], T], release: Callable[[], None] | None = None):
        self._finish: Callable[[bool], T] | None = finish
        self._release = release
        self._error: Error | None = None
        self._result: T

    def wait(self, *, keep_input: bool = False) -> T:
        """Finish the operation on the current stream, and return its result.

        Peers read a combine's input where it lies if that is in the heap, so the operation ends by
        waiting until they have. ``keep_input=True`` puts that off until ``release``: until then the
        input must stay unchanged, and the operation counts as in flight.
        """
        if self._error is not None:
            raise self._error
        if self._finish is not None:
            try:
                self._result = self._finish(keep_input)
            except Error as error:
                self._error = error
                raise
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


class InFlight:
    """A communicator's operations between their halves, so that none is lost with its handle."""

    def __init__(self) -> None:
        self._pending: dict[int, Pending[Any]] = {}

    def add(
        self, ticket: int, receive: Callable[[int, bool], T], release: Callable[[int], None]
    ) -> Pending[T]:
        def finish(keep_input: bool) -> T:
            try:
                return receive(ticket, keep_input)
            except BaseException:
                self._pending.pop(ticket, None)
                raise

        def end() -> None:
            del self._pending[ticket]
            release(ticket)

        pending = self._pending[ticket] = Pending(finish, end)
        return pending

    def finish_all(self) -> None:
        """Oldest first. Each keeps its result, or its error, for its own ``wait``."""
        for ticket in sorted(self._pending):
            with contextlib.suppress(Error):
                self._pending[ticket].wait()
