"""NumPy arrays, with ml_dtypes for bf16 and FP8."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ferry_ep._native import Block
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.base import OUTPUT_TYPES, Description, Framework, dtype_code, span
from ferry_ep.results import Tensor


class _Memory:
    """Exposes a heap block to NumPy as an array of bytes, and keeps the block alive."""

    def __init__(self, block: Block, size: int) -> None:
        self.block = block
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (block.address, False),
        }


def _strided(memory: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
    return np.ndarray(shape, dtype, memory, strides=[step * dtype.itemsize for step in strides])


class NumPy(Framework):
    def __init__(self) -> None:
        types = [np.dtype(getattr(ml_dtypes, name, name)) for name in OUTPUT_TYPES]
        self.dtypes = {dtype_code(dtype.name, dtype.itemsize): dtype for dtype in types}
        self._codes = {dtype: code for code, dtype in self.dtypes.items()}

    def describe(self, tensor: Tensor) -> Description:
        dtype = tensor.dtype
        code = self._codes.get(dtype)
        if code is None:
            if dtype.hasobject or not 0 < dtype.itemsize <= 256:
                raise TypeError(f"an array of dtype {dtype} cannot be sent as bytes")
            code = dtype_code(dtype.name if dtype.isnative else "", dtype.itemsize)
        address, read_only = tensor.__array_interface__["data"]
        return Description(address, code, tensor.shape, tensor.strides, -1, not read_only)

    def plain(self, tensor: Tensor, name: str, written: bool = False) -> Tensor:
        if type(tensor) is not np.ndarray and np.ma.is_masked(tensor):
            raise UsageError(f"{name} is a masked array, whose mask would be lost. Use filled()")
        return tensor

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.copy()

    def version(self, tensor: Tensor) -> object:
        return tensor.tobytes()

    def mark_written(self, tensor: Tensor) -> None:
        """NumPy counts no edits."""

    def may_train(self) -> bool:
        return False

    def contiguous(self, tensor: Tensor) -> Tensor:
        return np.ascontiguousarray(tensor)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return np.empty(shape, dtype)

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
        memory = np.empty(span(shape, strides) * dtype.itemsize, np.uint8)
        return _strided(memory, shape, strides, dtype)

    def wrap(
        self, block: Block, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
    ) -> Tensor:
        memory = np.asarray(_Memory(block, span(shape, strides) * dtype.itemsize))
        return _strided(memory, shape, strides, dtype)

    def share_with_current_stream(self, tensor: Tensor) -> None:
        """The CPU has no streams."""
