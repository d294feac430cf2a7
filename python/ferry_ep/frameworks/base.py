"""The interface of an adapter: what Ferry needs from a tensor framework."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ferry_ep._native import Block
from ferry_ep.results import Tensor

# DLPack's type codes, by how a type's name begins. Later entries win.
_TYPE_CODES = {
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat": 4,
    "complex": 5,
    "bool": 6,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
    "float4_e2m1fn": 17,
}
_OPAQUE = 3

OUTPUT_TYPES = ("uint8", "int32", "int64", "float16", "bfloat16", "float32", "float8_e4m3fn")
"""The types that Ferry may choose for an output itself."""


def dtype_code(name: str, size: int) -> int:
    """``FERRY_DTYPE`` for the type of this name and size in bytes."""
    codes = [code for prefix, code in _TYPE_CODES.items() if name.startswith(prefix)]
    return (codes[-1] if codes else _OPAQUE) << 16 | size * 8


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


class Heap(Protocol):
    """The part of an engine that allocates memory which peers can address."""

    def allocate(self, size: int, exposed: bool, /) -> Block | None:
        """Gives None if there is no room. See ``Framework.empty_in_heap`` for ``exposed``."""


class Description(NamedTuple):
    """A tensor as the native module sees it."""

    address: int
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    device_index: int
    """The CUDA device, or -1 for the CPU, or -2 for any other kind of device."""
    writable: bool


class Framework(ABC):
    """Makes and describes one framework's tensors on one device. Strides are in elements."""

    dtypes: dict[int, Any]
    """``OUTPUT_TYPES`` by their codes."""
    forward_ad: Any = None
    """torch's module of that name, which tells the native module when to look for tangents."""

    @abstractmethod
    def describe(self, tensor: Tensor) -> Description: ...

    def address(self, tensor: Tensor) -> int:
        """Gives 0 for a tensor that has no memory of its own."""
        return self.describe(tensor).address

    def is_wrapper(self, kind: type) -> bool:
        """Whether tensors of this type may have other values than their memory holds."""
        return False

    @abstractmethod
    def plain(self, tensor: Tensor, name: str, written: bool = False) -> Tensor:
        """A tensor whose memory holds these values: the same one, if it is to be ``written``.

        Raises a ``UsageError`` if there is none.
        """

    @abstractmethod
    def clone(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def version(self, tensor: Tensor) -> object:
        """Something that changes when a tensor from ``empty_versioned`` is edited in place."""

    def empty_versioned(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
    ) -> Tensor:
        return self.empty_strided(shape, strides, dtype)

    def edit_state(self, tensor: Tensor) -> object | None:
        """A value that changes exactly when this tensor is edited, or None if there is none."""
        return None

    @abstractmethod
    def mark_written(self, tensor: Tensor) -> None:
        """Count an edit in place, as the framework's own operators do."""

    @abstractmethod
    def may_train(self) -> bool:
        """Whether a gradient may be computed from the tensors that are made now."""

    @abstractmethod
    def contiguous(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor: ...

    @abstractmethod
    def empty_strided(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
    ) -> Tensor: ...

    def allocator(self) -> Callable[[tuple[int, ...], tuple[int, ...], Any], Tensor]:
        """``empty_strided``, or a quicker form that holds until the caller's code runs again."""
        return self.empty_strided

    @abstractmethod
    def wrap(
        self, block: Block, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
    ) -> Tensor:
        """A tensor on ``block``, which keeps it alive."""

    @abstractmethod
    def share_with_current_stream(self, tensor: Tensor) -> None:
        """Keep the tensor's memory from being reused before the current stream is done with it."""

    def itemsize(self, dtype: Any) -> int:
        return int(dtype.itemsize)

    def empty_in_heap(
        self, heap: Heap, shape: tuple[int, ...], dtype: Any, exposed: bool = True
    ) -> Tensor:
        """Allocate in the heap, or as ``empty`` does if there is no room.

        A tensor that is not ``exposed`` to the caller's code is used on Ferry's streams only, so a
        GPU can reuse its memory sooner.
        """
        size = math.prod(shape) * self.itemsize(dtype)
        block = heap.allocate(size, exposed) if size < 2**63 else None
        if block is None:
            return self.empty(shape, dtype)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return self.wrap(block, shape, strides, dtype)
