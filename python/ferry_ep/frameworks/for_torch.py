"""torch tensors and streams. This is imported only once the user has imported torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

from ferry_ep._native import Block
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.base import OUTPUT_TYPES, Description, dtype_code, span
from ferry_ep.frameworks.streams import GpuFramework, Stream
from ferry_ep.results import Tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _code(dtype: torch.dtype) -> int:
    return dtype_code(dtype_name(dtype), dtype.itemsize)


DTYPES = {_code(getattr(torch, name)): getattr(torch, name) for name in OUTPUT_TYPES}
"""torch's dtype for each ``FERRY_DTYPE`` code that Ferry may choose itself."""


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is capturing the current stream."""
    started = device.type == "cuda" and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return started and torch.cuda.is_current_stream_capturing()


def _is_wrapper(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_collectives_result(tensor: torch.Tensor) -> bool:
    """An ``AsyncCollectiveTensor`` waits for its collective when it is first used."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def has_tangent(tensor: torch.Tensor) -> bool:
    active = forward_ad._current_level >= 0 and tensor.layout == torch.strided
    active = active and not (tensor.is_nested or _is_wrapper(type(tensor)))
    return active and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _why_unreadable(tensor: torch.Tensor) -> str | None:
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "belongs to a transform of torch.func, which cannot include a collective"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "is a sparse, nested or mkldnn tensor, but must be a dense one"
    if tensor.is_quantized:
        return "is a quantized tensor. Pass its int_repr(), or dequantize it"
    if has_values(tensor) and any(getattr(tensor, "names", ())):
        return "has named dimensions. Use rename(None)"
    if has_tangent(tensor):
        return "has a tangent, but Ferry has no forward-mode derivatives"
    return None


def plain(tensor: torch.Tensor, name: str, written: bool = False) -> torch.Tensor:
    """See ``Framework.plain``. A fake or meta tensor is left as it is."""
    if (reason := _why_unreadable(tensor)) is not None:
        raise UsageError(f"{name} {reason}")
    kind = type(tensor)
    # A device from outside torch may be written in Python, with a subclass for its tensors.
    foreign = tensor.device.type not in ("cpu", "cuda") and not hasattr(kind, "__tensor_flatten__")
    if foreign or not has_values(tensor):
        return tensor
    if not (_is_wrapper(kind) or tensor._is_zerotensor() or tensor.is_neg() or tensor.is_conj()):
        if tensor.numel() > 0 and tensor.untyped_storage().data_ptr() == 0:
            raise UsageError(f"{name} has no memory: its storage has been freed")
        return tensor
    if written:
        raise UsageError(
            f"{name} is a conjugated or negated view, or has no memory of its own to write to"
        )
    if is_collectives_result(tensor) and not tensor.requires_grad:
        return plain(tensor.trigger_wait(), name)  # type: ignore[attr-defined]
    # If a subclass's clone is an ordinary tensor, that clone has its values.
    with suppress(Exception):
        if not _is_wrapper(type(copy := tensor.clone())):
            return copy
    raise UsageError(
        f"{name} is a {kind.__name__}, whose values Ferry cannot read. Pass an ordinary tensor, "
        "such as to_local() gives of a DTensor"
    )


def counting_edits() -> AbstractContextManager[Any]:
    """Tensors that are made within this have a version, even in inference mode."""
    return torch._C._InferenceMode(False)  # The public wrapper takes longer than an allocation.


def writing_to(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Within this, torch lets even an inference tensor be written, as the native engine does."""
    frozen = not torch.compiler.is_compiling() and tensor.is_inference()
    return torch.inference_mode() if frozen else nullcontext()


def may_train() -> bool:
    """Whether gradients are on, or this is the forward pass of an autograd function.

    Such a pass turns off both reverse-mode and forward-mode gradients, and ``no_grad`` only the
    former.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


# What Inductor's code allocates with. It takes the current device, and skips the argument parser
# and the dispatcher, which take most of an allocation's time.
_empty_on_current_gpu = getattr(
    getattr(torch._C._dynamo, "guards", None), "_empty_strided_cuda", None
)


class _OnStream:
    """``torch.cuda.stream`` for a stream of the current device, in a fraction of its time."""

    __slots__ = ("_inner", "_outer")

    def __init__(self, inner: Stream, outer: Stream) -> None:
        self._inner, self._outer = inner, outer

    def __enter__(self) -> None:
        torch.cuda.set_stream(self._inner)

    def __exit__(self, *_: object) -> None:
        torch.cuda.set_stream(self._outer)


class Torch(GpuFramework):
    tensor_type = torch.Tensor
    dtypes = DTYPES
    forward_ad = forward_ad

    def __init__(self, device_index: int) -> None:
        super().__init__(device_index)
        self._device = (
            torch.device("cpu") if device_index < 0 else torch.device("cuda", device_index)
        )
        self._streams: dict[int, Stream] = {}

    def stream_reader(self) -> Callable[[], int]:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        if quick is not None:
            return functools.partial(quick, self.device_index)
        return lambda: int(torch.cuda.current_stream(self._device).cuda_stream)

    records_gradients = staticmethod(torch.is_grad_enabled)
    record_gradients = staticmethod(torch._C._set_grad_enabled)  # type: ignore[assignment]

    def describe(self, tensor: Tensor) -> Description:
        device = tensor.device
        index = {"cpu": -1, "cuda": device.index}.get(device.type, -2)
        strides = tuple(step * tensor.element_size() for step in tensor.stride())
        return Description(
            tensor.data_ptr(), _code(tensor.dtype), tuple(tensor.shape), strides, index, True
        )

    def address(self, tensor: Tensor) -> int:
        backed = not _is_wrapper(type(tensor)) and torch._C._has_storage(tensor)
        return int(tensor.data_ptr()) if backed else 0

    def is_wrapper(self, kind: type) -> bool:
        return _is_wrapper(kind)

    def plain(self, tensor: Tensor, name: str, written: bool = False) -> Tensor:
        return plain(tensor, name, written)

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def version(self, tensor: Tensor) -> object:
        return 0 if tensor.is_inference() else tensor._version

    def empty_versioned(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
    ) -> Tensor:
        if not torch.is_inference_mode_enabled():
            return self.allocator()(shape, strides, dtype)
        with counting_edits():
            return self.allocator()(shape, strides, dtype)

    def edit_state(self, tensor: Tensor) -> object | None:
        if _is_wrapper(type(tensor)) or tensor.is_inference():
            return None
        # Views share one counter, which would also count edits to the rest of their storage.
        whole = torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() == tensor.nbytes
        return (tensor._version, tensor.data_ptr()) if whole else None

    def mark_written(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)

    may_train = staticmethod(may_train)

    def wait_for_producers(self, tensors: list[Tensor]) -> bool:
        waiting = [each for each in tensors if is_collectives_result(each)]
        for each in waiting:
            each.trigger_wait()
        return bool(waiting)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def allocator(self) -> Callable[[tuple[int, ...], tuple[int, ...], Any], Tensor]:
        if (
            self.device_index >= 0
            and _empty_on_current_gpu is not None
            and torch._C._cuda_getDevice() == self.device_index
            and not torch._C._get_deterministic_algorithms()  # That mode fills new memory.
        ):
            return _empty_on_current_gpu  # type: ignore[no-any-return]
        return self.empty_strided

    def wrap(
        self, block: Block, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any
    ) -> Tensor:
        size = span(shape, strides) * dtype.itemsize
        if size == 0:
            return self.empty_strided(shape, strides, dtype)
        memory = torch.from_dlpack(self.to_dlpack(block, size))  # type: ignore[attr-defined]
        with counting_edits():
            return self.empty((0,), dtype).set_(memory.untyped_storage(), 0, shape, strides)

    def copy_of(self, array: NDArray[np.generic], into: Tensor | None) -> Tensor:
        host = torch.from_numpy(array)
        if into is None:
            return host.to(self._device, copy=True)
        with torch.inference_mode():  # A tensor that was made in this mode can change only in it.
            into.copy_(host)
        return into

    def share_with_current_stream(self, tensor: Tensor) -> None:
        if is_collectives_result(tensor):
            tensor = tensor.elem
        if not tensor.is_cuda or tensor.is_nested or self.address(tensor) == 0:
            return
        if tensor._is_zerotensor():
            return
        if tensor.is_neg() or tensor.is_conj():
            # For such a view torch would record a copy, and then use a result that it has freed.
            tensor = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        tensor.record_stream(self.current_stream() or torch.cuda.current_stream(self._device))

    def dtype(self, name: str) -> torch.dtype:
        return cast(torch.dtype, getattr(torch, name))

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def current_stream(self) -> Stream | None:
        """One stream always gives the same object, which takes torch microseconds to make."""
        if self.device_index < 0:
            return None
        handle = self._read_stream()
        stream = self._streams.get(handle)
        if stream is None:
            stream = self._streams[handle] = torch.cuda.current_stream(self._device)
        return stream

    @functools.cached_property
    def _read_stream(self) -> Callable[[], int]:
        return self.stream_reader()

    def capturing(self) -> bool:
        if self._streams:  # Then CUDA has started, which takes longer to ask than this does.
            return torch._C._cuda_isCurrentStreamCapturing()
        return is_capturing(self._device)

    def new_stream(self) -> Stream:
        stream = torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
        return self._streams.setdefault(stream.cuda_stream, stream)

    def using(self, stream: Stream) -> AbstractContextManager[Any]:
        if torch._C._cuda_getDevice() != self.device_index:
            return torch.cuda.stream(stream)
        return _OnStream(stream, self.current_stream())


class AnyDevice(Torch):
    """The adapter of the portable and fake engines, which have no heap or stream of their own."""

    def __init__(self, device: str) -> None:
        super().__init__(-1)
        self._device = torch.device(device)
        self._like: Tensor | None = None

    def follow(self, inputs: object) -> None:
        if tensors := self._tensors_in(inputs):
            self._like, self._device = tensors[0].new_empty(0), tensors[0].device

    def describe(self, tensor: Tensor) -> Description:
        return Description(0, _code(tensor.dtype), tuple(tensor.shape), (), -1, True)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        # A fake tensor's new_empty gives a fake tensor even where its mode is not active.
        like = self._like
        return super().empty(shape, dtype) if like is None else like.new_empty(shape, dtype=dtype)

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
        if self._like is None:
            return super().empty_strided(shape, strides, dtype)
        return self._like.new_empty_strided(shape, strides, dtype=dtype)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return self.empty(shape, dtype).zero_()
