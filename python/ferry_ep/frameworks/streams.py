"""A framework that can run on a GPU, and so has streams."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from ferry_ep._native import Block
from ferry_ep.frameworks.base import Framework
from ferry_ep.frameworks.deferred_free import BlockOwner, DeferredFree
from ferry_ep.pending import Pending
from ferry_ep.results import Dispatched, Tensor

T = TypeVar("T")

Stream = Any
"""torch's or Paddle's. Both have ``wait_stream``, ``wait_event`` and ``record_event``."""
Event = Any

_PLAIN = frozenset((bool, int, str))


class GpuFramework(Framework):
    tensor_type: ClassVar[type]

    def __init__(self, device_index: int) -> None:
        self.device_index = device_index
        self.deferred_free = DeferredFree(self.capturing)

    def to_dlpack(self, block: Block, size: int) -> Any:
        owner = block if self.device_index < 0 else BlockOwner(block, self.deferred_free)
        return block.to_dlpack(size, self.device_index, owner)

    @abstractmethod
    def dtype(self, name: str) -> Any: ...

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Tensor: ...

    @abstractmethod
    def copy_of(self, array: NDArray[np.generic], into: Tensor | None) -> Tensor:
        """Copy ``array`` to the device, ``into`` an earlier copy if any, which graphs may read."""

    @abstractmethod
    def records_gradients(self) -> bool: ...

    @abstractmethod
    def record_gradients(self, on: bool) -> None: ...

    def wait_for_producers(self, tensors: list[Tensor]) -> bool:
        """Make the current stream wait for any tensors that a collective is still producing.

        Such a tensor makes only the first stream that uses it wait, which therefore must not be the
        communication stream. Gives whether there was one.
        """
        return False

    @abstractmethod
    def stream_reader(self) -> Callable[[], int]:
        """A function that gives the current stream's handle."""

    @abstractmethod
    def current_stream(self) -> Stream | None:
        """Gives ``None`` on the CPU."""

    @abstractmethod
    def capturing(self) -> bool:
        """Whether a CUDA graph is capturing the current stream."""

    @abstractmethod
    def new_stream(self) -> Stream:
        """Make a stream of high priority."""

    @abstractmethod
    def using(self, stream: Stream) -> AbstractContextManager[Any]: ...

    def follow(self, inputs: object) -> None:
        """Under a fake group, make the next tensors on the device of the first of these."""

    def follow_event(self, event: Event | None) -> None:
        """Make the current stream wait for the event."""
        if event is not None and (current := self.current_stream()) is not None:
            current.wait_event(event)

    @cached_property
    def side_stream(self) -> Stream:
        return self.new_stream()

    def _tensors_in(self, value: object) -> list[Tensor]:
        found: list[Tensor] = []
        self._collect((value,), found)
        return found

    def _collect(self, values: Iterable[object], found: list[Tensor]) -> None:
        for value in values:
            if value is None or type(value) in _PLAIN:
                continue
            if isinstance(value, tuple):
                # Only what it stores: DeepEP's handle would fill its tables if it were iterated.
                self._collect(tuple.__iter__(value), found)
            elif isinstance(value, self.tensor_type):
                found.append(value)
            elif isinstance(value, list):
                self._collect(value, found)
            elif isinstance(value, Dispatched):
                parts = (value.x, value.counts, value.weights, value.topk_idx, value.dropped)
                self._collect(parts, found)

    def share_all(self, value: object) -> None:
        """``share_with_current_stream`` for every tensor within ``value``."""
        for tensor in self._tensors_in(value):
            self.share_with_current_stream(tensor)

    def run_on(
        self,
        side: Stream,
        call: Callable[..., T],
        args: tuple[Any, ...],
        inputs: object,
        after: Event | None,
    ) -> tuple[T, Event]:
        """Run ``call(*args)`` on ``side``, after that event or else the current stream's work."""
        tensors = self._tensors_in(inputs)
        if self.wait_for_producers(tensors) or after is None:
            side.wait_stream(self.current_stream())
        if after is not None:
            side.wait_event(after)
        # Outputs are allocated there too, so that nothing on the caller's stream, such as the fill
        # of deterministic mode, can race with the operation.
        with self.using(side):
            try:
                result = call(*args)
            finally:
                for tensor in tensors:
                    self.share_with_current_stream(tensor)
            return result, side.record_event()

    def run_async(
        self,
        call: Callable[[], T],
        inputs: object,
        after: Event | None,
        after_wait: Callable[[], None],
    ) -> Pending[T]:
        """Run ``call`` on the communication stream. ``wait`` calls ``after_wait`` last."""
        result, done = self.run_on(self.side_stream, call, (), inputs, after)

        def finish(_: bool) -> T:
            self.follow_event(done)
            self.share_all(result)
            after_wait()
            return result

        return Pending(finish)
