"""Finds the adapter for a tensor. No framework is imported unless the user has imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ferry_ep.errors import UsageError
from ferry_ep.frameworks.base import Framework, Heap
from ferry_ep.frameworks.compiler import compiling
from ferry_ep.frameworks.streams import GpuFramework
from ferry_ep.results import Tensor

if TYPE_CHECKING:
    from ferry_ep.frameworks.for_torch import Torch


def paddle_gpu() -> int | None:
    """Paddle's current device, if that is a GPU."""
    kind, _, index = sys.modules["paddle"].get_device().partition(":")
    return int(index) if kind == "gpu" else None


def name_device(device: Any, paddle_group: bool = False) -> str:
    """Resolves ``"cuda"`` to the framework's current device, which the driver may not know yet."""
    if paddle_group and str(device) == "cuda":
        return "cuda" if (index := paddle_gpu()) is None else f"cuda:{index}"
    torch = sys.modules.get("torch")
    if str(device) == "cuda" and torch is not None and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return str(device)


class Frameworks:
    """The adapters of one communicator. It follows Paddle's streams if its group is Paddle's."""

    def __init__(self, paddle_group: bool, torch_device: str | None, follows_inputs: bool) -> None:
        self.paddle_group = paddle_group
        self._torch_device = torch_device
        """The device of an engine that is written in torch. The native engine calls ``bind``."""
        self._follows_inputs = follows_inputs
        self._device_index = -1
        self._by_type: dict[type, Framework] = {}
        self._missing = np.zeros(0, np.bool_)
        self._missing_for: dict[GpuFramework, Tensor] = {}

    @cached_property
    def _numpy(self) -> Framework:
        from ferry_ep.frameworks.for_numpy import NumPy  # ml_dtypes can take a second to load.

        return NumPy()

    @cached_property
    def _torch(self) -> Torch:
        from ferry_ep.frameworks.for_torch import AnyDevice, Torch

        return AnyDevice(self._torch_device) if self._torch_device else Torch(self._device_index)

    @cached_property
    def _paddle(self) -> GpuFramework:
        from ferry_ep.frameworks.for_paddle import Paddle

        return Paddle(self._device_index)

    @cached_property
    def stream_owner(self) -> GpuFramework:
        """The framework whose streams the communicator follows."""
        return self._paddle if self.paddle_group else self._torch

    def bind(self, device_index: int) -> Callable[[], int] | None:
        """Learn the device, and return a function that gives its current stream, if it has any."""
        self._device_index = device_index
        if device_index < 0:
            return None
        try:
            return self.stream_owner.stream_reader()
        except (ImportError, AssertionError) as error:
            raise UsageError(f"create: CUDA tensors need torch with CUDA: {error}") from error

    def follow(self, x: object) -> None:
        """Under a fake group, make the next tensors on the device of this input."""
        if self._follows_inputs and not compiling():
            self._torch.follow(x)

    def wait_for(self, event: Any) -> None:
        """For an engine with no stream of its own: make torch's current stream wait for the event.

        The native engine on the CPU runs on no stream, and ignores the event.
        """
        if event is not None and self._torch_device is not None:
            event.wait()

    def release(self, engine: object) -> None:
        """Is called when the communicator has been closed, or is about to be collected."""
        if self._device_index >= 0:
            self.stream_owner.deferred_free.close(engine)

    def find(self, tensor: object) -> Framework | None:
        found = self._by_type.get(type(tensor))
        if found is None and (found := self._search(tensor)) is not None:
            self._by_type[type(tensor)] = found
        return found

    def _search(self, tensor: object) -> Framework | None:
        if isinstance(tensor, np.ndarray):
            return self._numpy
        torch = sys.modules.get("torch")
        paddle = sys.modules.get("paddle")
        found: GpuFramework
        if torch is not None and isinstance(tensor, torch.Tensor):
            found = self._torch
        elif paddle is not None and isinstance(tensor, paddle.Tensor):
            found = self._paddle
        else:
            return None
        if self._device_index >= 0 and found is not self.stream_owner:
            raise TypeError(
                "on CUDA, Paddle tensors need a Paddle group, and only they can use one"
            )
        return found

    def of(self, tensor: Tensor) -> Framework:
        """``find``, for what is known to be a tensor."""
        framework = self._by_type.get(type(tensor)) or self.find(tensor)
        assert framework is not None
        return framework

    def empty(self, heap: Heap, shape: tuple[int, ...], dtype: Any) -> Tensor:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(dtype, torch.dtype):
            return self._torch.empty_in_heap(heap, shape, dtype)
        paddle = sys.modules.get("paddle")
        if paddle is not None and isinstance(dtype, paddle.dtype):
            return self._paddle.empty_in_heap(heap, shape, dtype)
        arrays = self._numpy  # Only then does NumPy know a name such as "bfloat16".
        try:
            plain = np.dtype(dtype)
        except TypeError:
            plain = np.dtype(object)
        if plain.hasobject or self._device_index >= 0:
            kinds = "torch" if self._device_index >= 0 else "torch or NumPy"
            raise UsageError(f"empty: dtype is {dtype!r}, but must be a numeric {kinds} dtype")
        return arrays.empty_in_heap(heap, shape, plain)

    def set_missing(self, experts: NDArray[np.bool_]) -> None:
        """``experts`` is true for each expert that no rank holds."""
        self._missing = np.append(experts, False)  # -1 and bad ids index this last entry.
        if self._device_index >= 0 and experts.any():
            # Copy the table to the GPU now, because a graph capture could not.
            self._missing_for.setdefault(self.stream_owner, None)
        for framework, earlier in self._missing_for.items():
            self._missing_for[framework] = framework.copy_of(self._missing, earlier)

    def missing_among(self, topk_idx: Tensor) -> Tensor:
        """For each slot, whether its expert is one that no rank holds."""
        ids = topk_idx.clip(-1, len(self._missing) - 1)
        framework = self.find(ids)
        if not isinstance(framework, GpuFramework):
            return self._missing[ids]
        if framework not in self._missing_for:
            self._missing_for[framework] = framework.copy_of(self._missing, None)
        return self._missing_for[framework][ids]
