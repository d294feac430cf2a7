"""The events and streams that Paddle's ``deep_ep`` shares with PaddleFleet's forks of DeepEP."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ferry_ep.compat import events
from ferry_ep.compat.adapter import Adapter, opaque
from ferry_ep.frameworks import paddle_gpu
from ferry_ep.frameworks.streams import GpuFramework, Stream

_buffers: weakref.WeakValueDictionary[int, OnGroupStream] = weakref.WeakValueDictionary()
"""By their groups' ids, which is all that the functions for events are given."""


def _paddle() -> Any:
    """The adapter for Paddle's current device."""
    from ferry_ep.frameworks.for_paddle import Paddle

    return Paddle(-1 if (index := paddle_gpu()) is None else index)


def _framework_of(group_id: int | None) -> GpuFramework:
    buffer = _buffers.get(group_id) if group_id is not None else next(iter(_buffers.values()), None)
    framework: GpuFramework = _paddle() if buffer is None else buffer._framework
    return framework


def _streams(group_id: int) -> tuple[GpuFramework, Stream | None]:
    """A group's framework, and its communication stream."""
    if (buffer := _buffers.get(group_id)) is not None:
        return buffer._framework, buffer.get_comm_stream()
    framework = _paddle()
    return framework, framework.stream_of(sys.modules["paddle.distributed"].get_group(group_id))


class EventHandle(events.EventHandle):
    """An event, recorded on Paddle's current stream."""

    def __init__(self) -> None:
        self._current_stream = _framework_of(None).current_stream
        stream = self._current_stream()
        self.event = None if stream is None else stream.record_event()


class EventOverlap(events.EventOverlap):
    def calc_stream_wait(self, group_idx: int) -> None:
        if self.event is not None:
            self.event.stream_wait(_framework_of(group_idx).current_stream())

    def comm_stream_wait(self, group_idx: int) -> None:
        if self.event is not None:
            self.event.stream_wait(_streams(group_idx)[1])


def _event_on(framework: GpuFramework, stream: Stream | None) -> EventOverlap:
    event = None if stream is None else stream.record_event()
    return EventOverlap(EventHandle.around(event, framework.current_stream))


def get_event_from_calc_stream(group_id: int) -> EventOverlap:
    framework = _framework_of(group_id)
    return _event_on(framework, framework.current_stream())


def get_event_from_comm_stream(group_id: int) -> EventOverlap:
    return _event_on(*_streams(group_id))


def get_event_from_custom_stream(stream: Stream | None) -> EventOverlap:
    """``stream`` may also be a Paddle stream's ``stream_base``."""
    if stream is not None and hasattr(stream, "place"):
        stream = sys.modules["paddle"].device.Stream(stream_base=stream)
    return _event_on(_framework_of(None), stream)


class OnGroupStream(Adapter):
    """A V1 buffer that runs on its group's stream, which callers wait for, not its events."""

    _overlap = EventOverlap
    _stream_is_public = True

    def _take_stream(self, group: Any, stream: Stream | None) -> None:
        """Ends the constructor. ``stream`` is the caller's choice in place of the group's."""
        if stream is not None:
            self._stream = stream
        elif self._stream is not None and self._ep.frameworks.paddle_group:
            self._stream = _paddle().stream_of(group)
        _buffers[group.id] = self

    @staticmethod
    def capture() -> events.EventOverlap:
        return EventOverlap(EventHandle())

    @opaque
    def barrier_all(self) -> None:
        self._in_order(self._barrier, (self._ep,))
