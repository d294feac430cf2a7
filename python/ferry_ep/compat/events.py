"""DeepEP's events. On the CPU, where every call has finished when it returns, they hold nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ferry_ep.compat.refusals import require
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.streams import Event, Stream

Self = TypeVar("Self", bound="EventOverlap")


def _torch_stream() -> Stream | None:
    torch = sys.modules.get("torch")
    return torch.cuda.current_stream() if torch and torch.cuda.is_initialized() else None


class EventHandle:
    """An event, recorded on the current stream."""

    def __init__(self) -> None:
        self._current_stream: Callable[[], Stream | None] = _torch_stream
        stream = _torch_stream()
        self.event: Event | None = None if stream is None else stream.record_event()

    @classmethod
    def around(
        cls, event: Event | None, current_stream: Callable[[], Stream | None]
    ) -> EventHandle:
        """For an event that has been recorded already, in any framework."""
        handle = cls.__new__(cls)
        handle.event, handle._current_stream = event, current_stream
        return handle

    def stream_wait(self, stream: Stream | None) -> None:
        if self.event is not None and stream is not None:
            stream.wait_event(self.event)

    def current_stream_wait(self) -> None:
        self.stream_wait(self._current_stream())


class EventOverlap:
    """Waits for an operation that runs beside the current stream. ``with`` waits at its end."""

    _after_wait: Callable[[], Any] | None = None
    _epilogue: Callable[[], Any] | None = None
    _release_at_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Make the current stream wait. Gives a deferred epilogue's results, the first time."""
        if self.event is None:
            raise AssertionError("there is no event to wait for: the call was not asynchronous")
        self.event.current_stream_wait()
        hook, self._after_wait = self._after_wait, None
        epilogue, self._epilogue = self._epilogue, None
        results = None if epilogue is None else epilogue()
        if hook is not None:
            hook()
        if release_handle:
            self.event = None
        return results

    def wait(self) -> Any:
        return self.current_stream_wait()

    def deferring(self: Self, epilogue: Callable[[], Any]) -> Self:
        self._epilogue = epilogue
        return self

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        require(self._after_wait is None, "this event has a hook already")
        self._after_wait = hook_after_wait

    def __call__(self: Self, release_handle: bool = False) -> Self:
        self._release_at_exit = release_handle
        return self

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        release, self._release_at_exit = self._release_at_exit, False
        if self.event is not None:
            self.current_stream_wait(release)


def handle_of(event: EventOverlap | EventHandle | None) -> EventHandle | None:
    handle = event.event if isinstance(event, EventOverlap) else event
    if not (handle is None or isinstance(handle, EventHandle)):
        raise UsageError(
            f"the event is a {type(handle).__name__}, but must come from capture() or an operation"
        )
    return handle
