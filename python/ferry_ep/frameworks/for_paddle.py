"""Paddle's tensors and streams. This is imported only once the user has imported Paddle."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ferry_ep._native import Block
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.base import OUTPUT_TYPES, Description, dtype_code, span
from ferry_ep.frameworks.streams import GpuFramework, Stream
from ferry_ep.results import Tensor

paddle: Any = importlib.import_module("paddle")


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return 0 in shape or (
        strides == tuple(sorted(strides, reverse=True)) and span(shape, strides) == np.prod(shape)
    )


class Paddle(GpuFramework):
    """Allocates on Paddle's current device, which must be the communicator's."""

    tensor_type = paddle.Tensor

    def __init__(self, device_index: int) -> None:
        super().__init__(device_index)
        self._place = paddle.CPUPlace() if device_index < 0 else paddle.CUDAPlace(device_index)
        self.dtypes = {self._code(dtype): dtype for dtype in map(self.dtype, OUTPUT_TYPES)}

    def _code(self, dtype: Any) -> int:
        return dtype_code(str(dtype).removeprefix("paddle."), self.itemsize(dtype))

    def dtype(self, name: str) -> Any:
        return getattr(paddle, name)

    def itemsize(self, dtype: Any) -> int:
        return int(paddle.base.core.size_of_dtype(dtype))

    def describe(self, tensor: Tensor) -> Description:
        place = tensor.place
        index = (
            place.gpu_device_id() if place.is_gpu_place() else -1 if place.is_cpu_place() else -2
        )
        strides = tuple(step * tensor.element_size() for step in tensor.strides)
        return Description(
            tensor.data_ptr(), self._code(tensor.dtype), tuple(tensor.shape), strides, index, True
        )

    def is_wrapper(self, kind: type) -> bool:
        return True  # Sparse and distributed tensors are of the same type as dense ones.

    def plain(self, tensor: Tensor, name: str, written: bool = False) -> Tensor:
        if tensor.is_dist() or not tensor.is_dense():
            raise UsageError(f"{name} is a sparse or distributed tensor, but must be a dense one")
        return tensor

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def version(self, tensor: Tensor) -> object:
        return tensor.inplace_version

    def mark_written(self, tensor: Tensor) -> None:
        tensor._bump_inplace_version()

    def may_train(self) -> bool:
        return True  # Within a PyLayer, gradients are off just as they are in inference.

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor.detach().contiguous()  # Paddle's contiguous() works in place.

    def _here(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.place._equals(self._place) else tensor._copy_to(self._place, True)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return self._here(paddle.empty(shape, dtype))

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return self._here(paddle.zeros(shape, dtype))

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
        if _is_dense(shape, strides):
            return self.empty(shape, dtype)
        return self.empty((span(shape, strides),), dtype).as_strided(shape, strides)

    def wrap(
        self, block: Block, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
    ) -> Tensor:
        size = span(shape, strides) * self.itemsize(dtype)
        if size == 0:
            return self.empty(shape, dtype)
        memory = paddle.utils.dlpack.from_dlpack(self.to_dlpack(block, size))
        return memory.view(dtype).as_strided(shape, strides)

    def copy_of(self, array: NDArray[np.generic], into: Tensor | None) -> Tensor:
        copy = paddle.to_tensor(array, place=self._place)
        return copy if into is None else paddle.assign(copy, into)

    def records_gradients(self) -> bool:
        return bool(paddle.is_grad_enabled())

    def record_gradients(self, on: bool) -> None:
        paddle.set_grad_enabled(on)

    def stream_reader(self) -> Callable[[], int]:
        return lambda: int(paddle.device.current_stream(self._place).stream_base.cuda_stream)

    def share_with_current_stream(self, tensor: Tensor) -> None:
        if self.device_index >= 0 and 0 not in tensor.shape:
            tensor._record_stream()

    def current_stream(self) -> Stream | None:
        return None if self.device_index < 0 else paddle.device.current_stream(self._place)

    def capturing(self) -> bool:
        return bool(paddle.base.core.is_cuda_graph_capturing())

    def new_stream(self) -> Stream:
        return paddle.device.Stream(self._place, priority=1)

    def using(self, stream: Stream) -> AbstractContextManager[Any]:
        return cast(AbstractContextManager[Any], paddle.device.stream_guard(stream))

    def stream_of(self, group: Any) -> Stream | None:
        """A process group's own stream, which exists once it has run a collective."""
        if self.device_index < 0:
            return None
        if group.process_group is None:  # A group of one has none.
            return self.side_stream
        return paddle.device.Stream(stream_base=group.process_group.get_stream(self._place))
