"""Finds the adapter for a tensor. No framework is imported unless the user has imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ferry_ep._native import Communicator
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.base import Framework
from ferry_ep.frameworks.for_numpy import NumPy
from ferry_ep.pending import Pending
from ferry_ep.results import Tensor

if TYPE_CHECKING:
    from ferry_ep.frameworks.for_torch import Torch

T = TypeVar("T")


def name_device(device: Any) -> str:
    """``"cuda"`` means torch's current device, which torch may not have told the driver yet."""
    torch = sys.modules.get("torch")
    if str(device) == "cuda" and torch is not None and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return str(device)


class Frameworks:
    """The adapters of one communicator."""

    def __init__(self) -> None:
        self._device_index = -1
        self._numpy = NumPy()
        self._missing = np.zeros(0, np.bool_)
        self._missing_for_torch: Tensor | None = None

    @cached_property
    def _torch(self) -> Torch:
        from ferry_ep.frameworks.for_torch import Torch

        return Torch(self._device_index)

    def bind(self, device_index: int) -> Callable[[], int] | None:
        """Learn the device, and return a function that gives its current stream, if it has any."""
        self._device_index = device_index
        if device_index < 0:
            return None
        try:
            return self._torch.stream_reader()
        except (ImportError, AssertionError) as error:
            raise UsageError(f"create: CUDA tensors need torch with CUDA: {error}") from error

    def watch_streams(self, native: Communicator) -> None:
        if self._device_index >= 0:
            self._torch.watch_streams(native)

    def find(self, tensor: object) -> Framework | None:
        if isinstance(tensor, np.ndarray):
            return self._numpy
        torch = sys.modules.get("torch")
        return self._torch if torch is not None and isinstance(tensor, torch.Tensor) else None

    def empty(self, native: Communicator, shape: tuple[int, ...], dtype: Any) -> Tensor:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(dtype, torch.dtype):
            return self._torch.empty_in_heap(native, shape, dtype)
        try:
            plain = np.dtype(dtype)
        except TypeError:
            plain = np.dtype(object)
        if plain.hasobject or self._device_index >= 0:
            kinds = "torch" if self._device_index >= 0 else "torch or NumPy"
            raise UsageError(f"empty: dtype is {dtype!r}, but must be a numeric {kinds} dtype")
        return self._numpy.empty_in_heap(native, shape, plain)

    def set_missing(self, experts: NDArray[np.bool_]) -> None:
        """Learn which experts have no place."""
        self._missing = np.append(experts, False)  # For -1, and for an id that dispatch refuses.
        # A capture could not make the copy.
        if self._missing_for_torch is not None or (self._device_index >= 0 and experts.any()):
            self._missing_for_torch = self._torch.copy_of(self._missing, self._missing_for_torch)

    def missing_among(self, topk_idx: Tensor) -> Tensor:
        """For each slot, whether its expert has no place."""
        ids = topk_idx.clip(-1, len(self._missing) - 1)
        if isinstance(ids, np.ndarray):
            return self._missing[ids]
        if self._missing_for_torch is None:
            self._missing_for_torch = self._torch.copy_of(self._missing, None)
        return self._missing_for_torch[ids]

    def aside(self, call: Callable[[], T], inputs: object, after: Any) -> Pending[T]:
        """Run ``call`` on the communication stream. The CPU has none, and just runs it."""
        if self._device_index >= 0:
            return self._torch.aside(call, inputs, after)
        result = call()
        return Pending(lambda _: result)
