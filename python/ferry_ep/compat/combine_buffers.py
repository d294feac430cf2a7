"""The heap memory behind ``get_next_low_latency_combine_buffer``.

A graph pins whatever it uses of the heap. So a buffer that a combine has finished with is used
again, and all the layers of all graphs share as many as are in flight at once.
"""

from __future__ import annotations

from typing import Any

from ferry_ep.communicator import Communicator
from ferry_ep.frameworks.streams import Event, GpuFramework, Stream
from ferry_ep.results import Tensor

Shape = tuple[int, int, int]


class CombineBuffer:
    """Room for the experts' output."""

    def __init__(self, ep: Communicator, shape: Shape, rows: Tensor) -> None:
        self.ep, self.shape, self.rows = ep, shape, rows
        self.in_heap = ep.in_heap(rows)
        self.in_graph = False
        """A replay may come while an eager combine is in flight, so they never share a buffer."""
        self.stream: Stream | None = None
        """Where it was used last. Outside graphs, ``event`` marks the end of that use."""
        self.event: Event | None = None


class CombineBuffers:
    """The buffers that no combine is using."""

    def __init__(self, framework: GpuFramework) -> None:
        self._framework = framework
        self._idle: list[CombineBuffer] = []

    def take(self, ep: Communicator, shape: Shape) -> CombineBuffer:
        """A buffer that the current stream may write. It is ordinary memory if the heap is full."""
        framework = self._framework
        stream = framework.current_stream()
        capturing = stream is not None and framework.capturing()
        fitting = [each for each in self._idle if each.ep is ep and each.shape == shape]
        usable = [each for each in fitting if not each.in_graph]
        if capturing:
            usable = [each for each in fitting if self._graph_may_reuse(each, stream)] or usable
        if usable:
            found = usable[-1]
            self._idle.remove(found)
            if stream is not None and not capturing and found.stream is not stream:
                stream.wait_event(found.event)
        else:
            # Make room: those of other shapes go back to the heap, unless a graph holds them.
            self._idle = [each for each in self._idle if each.in_graph and each.ep is ep]
            rows = framework.empty_in_heap(ep.engine, shape, framework.dtype("bfloat16"))
            found = CombineBuffer(ep, shape, rows)
        found.in_graph = capturing
        return found

    def _graph_may_reuse(self, buffer: CombineBuffer, stream: Stream) -> bool:
        """Not after another branch of this capture, since waiting for that would end an overlap."""
        if not buffer.in_graph or buffer.stream == stream:
            return buffer.in_graph
        with self._framework.using(buffer.stream):
            return not self._framework.capturing()

    def give_back(self, buffer: CombineBuffer) -> None:
        """The buffer is free after the work that is now on the current stream."""
        if not buffer.in_heap:
            return
        stream: Any = self._framework.current_stream()
        if stream is not None:
            buffer.stream = stream
            buffer.in_graph = buffer.in_graph or self._framework.capturing()
            if not buffer.in_graph:
                buffer.event = stream.record_event(buffer.event)
        self._idle.append(buffer)

    def drop_spare(self) -> None:
        """Those that no graph holds go back to the heap."""
        self._idle = [each for each in self._idle if each.in_graph]

    def clear(self) -> None:
        self._idle.clear()
