"""torch tensors and streams. This is imported only once the user has imported torch."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ferry_ep._native import Block, Communicator
from ferry_ep.frameworks.base import OUTPUT_TYPES, Description, Framework, dtype_code, span
from ferry_ep.pending import Pending
from ferry_ep.results import Dispatched, Tensor

T = TypeVar("T")


def _code(dtype: torch.dtype) -> int:
    return dtype_code(str(dtype).removeprefix("torch."), dtype.itemsize)


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Dispatched):
        yield from _tensors_in(
            (value.x, value.counts, value.weights, value.topk_idx, value.dropped)
        )
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)


class _RecordStreamHook:
    """Makes ``Tensor.record_stream`` work on heap tensors and their views.

    torch ignores it for memory that its allocator does not own, which would let a heap reuse a
    block too early. The hook only observes the call, and then passes it on.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._heaps: tuple[weakref.ref[Communicator], ...] = ()
        self._library: Any = None

    def watch(self, native: Communicator) -> None:
        with self._lock:
            self._heaps = (*(heap for heap in self._heaps if heap()), weakref.ref(native))
            if self._library is None:
                self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
                self._library.impl(
                    "record_stream", self._observe, "BackendSelect", with_keyset=True
                )

    def _observe(self, keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
        if keys.has(torch.DispatchKey.CUDA) and not keys.has(torch.DispatchKey.Python):
            address = tensor.data_ptr()
            for heap in self._heaps:
                native = heap()
                if native is not None and native.in_heap(address):
                    handle = torch.cuda.Stream(  # type: ignore[no-untyped-call]
                        stream_id=stream.stream_id,
                        device_index=stream.device_index,
                        device_type=stream.device_type,
                    ).cuda_stream
                    native.record_stream(address, handle)
        below = keys.remove(torch.DispatchKey.BackendSelect)
        torch.ops.aten.record_stream.default.redispatch(below, tensor, stream)


_hook = _RecordStreamHook()


class Torch(Framework):
    def __init__(self, device_index: int) -> None:
        self._index = device_index
        self._device = (
            torch.device("cpu") if device_index < 0 else torch.device("cuda", device_index)
        )
        self._side_stream: torch.cuda.Stream | None = None
        types = [getattr(torch, name) for name in OUTPUT_TYPES]
        self.dtypes = {_code(dtype): dtype for dtype in types}

    def watch_streams(self, native: Communicator) -> None:
        _hook.watch(native)

    def stream_reader(self) -> Callable[[], int]:
        """A function that gives the current stream's handle."""
        torch.cuda.init()  # type: ignore[no-untyped-call]
        quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        if quick is not None:
            return functools.partial(quick, self._index)
        return lambda: int(torch.cuda.current_stream(self._device).cuda_stream)

    def records_gradients(self) -> bool:
        return torch.is_grad_enabled()

    def describe(self, tensor: Tensor) -> Description:
        device = tensor.device
        index = {"cpu": -1, "cuda": device.index}.get(device.type, -2)
        strides = tuple(step * tensor.element_size() for step in tensor.stride())
        return Description(
            tensor.data_ptr(), _code(tensor.dtype), tuple(tensor.shape), strides, index, True
        )

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def wrap(
        self, block: Block, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
    ) -> Tensor:
        size = span(shape, strides) * dtype.itemsize
        if size == 0:
            return self.empty_strided(shape, strides, dtype)
        memory = torch.from_dlpack(block.to_dlpack(size, self._index))  # type: ignore[attr-defined]
        return self.empty((0,), dtype).set_(memory.untyped_storage(), 0, shape, strides)

    def copy_of(self, array: NDArray[np.bool_], into: Tensor | None) -> Tensor:
        """``array`` on the device. It is written ``into`` an earlier one, which graphs may read."""
        host = torch.from_numpy(array)
        return host.to(self._device, copy=True) if into is None else into.copy_(host)

    def share_with_current_stream(self, tensor: Tensor) -> None:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(self._device))

    def aside(self, call: Callable[[], T], inputs: object, after: Any) -> Pending[T]:
        """Run ``call`` on the communication stream."""
        if self._side_stream is None:
            self._side_stream = torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
        side = self._side_stream
        if after is None:
            side.wait_stream(torch.cuda.current_stream(self._device))
        else:
            side.wait_event(after)
        # Outputs are allocated there too, so that nothing on the caller's stream, such as the fill
        # of deterministic mode, can race with the operation.
        with torch.cuda.stream(side):
            for tensor in _tensors_in(inputs):
                self.share_with_current_stream(tensor)
            result = call()
            done = side.record_event()

        def finish(_: bool) -> T:
            torch.cuda.current_stream(self._device).wait_event(done)
            for tensor in _tensors_in(result):
                self.share_with_current_stream(tensor)
            return result

        return Pending(finish)
