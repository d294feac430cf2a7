"""What all of DeepEP's buffers have in common: a communicator, and a stream to run it on."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from ferry_ep.communicator import Communicator
from ferry_ep.compat.events import EventHandle, EventOverlap
from ferry_ep.compat.refusals import require
from ferry_ep.errors import UsageError
from ferry_ep.frameworks import paddle_gpu
from ferry_ep.frameworks.compiler import outside_graph
from ferry_ep.frameworks.streams import Stream
from ferry_ep.groups import as_group, is_paddle_group
from ferry_ep.results import Tensor

P = ParamSpec("P")
T = TypeVar("T")

_HEAP_BYTES = 512 << 20


def default_device(group: object) -> str:
    if chosen := os.environ.get("FERRY_DEVICE"):
        return chosen
    if is_paddle_group(group):
        return "cpu" if paddle_gpu() is None else "cuda"
    import torch

    # Where there is a GPU but this build cannot use it, "cuda" gives the error that says so.
    return "cuda" if torch.cuda.is_available() else "cpu"


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def uncompiled(method: Callable[P, T]) -> Callable[P, T]:
    """Breaks a compiled graph, as DeepEP's native calls do: a compiler cannot trace streams."""

    @functools.wraps(method)
    def call(*args: P.args, **options: P.kwargs) -> T:
        return outside_graph(functools.partial(method, *args, **options))

    return call


class Adapter:
    explicitly_destroy: bool
    _overlap: type[EventOverlap] = EventOverlap

    def __init__(
        self, group: Any, device: Any, settings: dict[str, Any], options: dict[str, Any] | None
    ) -> None:
        members = as_group(group)
        device = default_device(group) if device is None else device
        self._heap_is_asked_for = "heap_bytes" in (options or {})
        settings = {"heap_bytes": _HEAP_BYTES} | settings | (options or {})
        # The number of experts here is a placeholder, because each call gives its own.
        ep = Communicator(members, members.size, device, **settings)
        self.runtime: Communicator | None = ep
        self._rank, self._size = ep.rank, ep.world_size
        self._framework = ep.frameworks.stream_owner
        self._stream = None if self._framework.device_index < 0 else self._framework.side_stream

    @property
    def _ep(self) -> Communicator:
        if self.runtime is None:
            raise UsageError("the buffer has been destroyed")
        return self.runtime

    def get_comm_stream(self) -> Stream | None:
        """Gives ``None`` on the CPU."""
        return self._stream

    def _close(self) -> None:
        require(self.explicitly_destroy, "destroy: the buffer was not made with explicitly_destroy")
        ep, self.runtime = self.runtime, None
        if ep is not None:
            ep.close()

    def _new(self, *shape: int, dtype: str = "int32") -> Tensor:
        return self._framework.empty(shape, self._framework.dtype(dtype))

    def _may_use_heap(self, x: object) -> bool:
        """Whether a call's output may lie in the heap.

        Trainers free rows by resizing their storage, which a heap tensor does not allow. They do so
        to the tensors that autograd sees, and a quantised pair is not among those.
        """
        return self._heap_is_asked_for or isinstance(x, tuple | list)

    def _own_experts(self, num_experts: int) -> range:
        each = -(-num_experts // self._size)
        return range(num_experts)[self._rank * each :][:each]

    def _require_vector(self, tensor: Tensor | None, name: str, dtype: str, length: int) -> None:
        framework = self._framework
        if tensor is not None and not (
            list(tensor.shape) == [length]
            and tensor.dtype == framework.dtype(dtype)
            and framework.describe(tensor).device_index == framework.device_index
        ):
            raise UsageError(f"{name} must be {dtype} [{length}], on the buffer's device")

    @uncompiled
    def _on_current_stream(self, call: Callable[[], T]) -> T:
        """DeepEP takes tensors that require a gradient, and records none."""
        with self._framework.without_gradients():
            return call()

    @uncompiled
    def _on_comm_stream(
        self, call: Callable[[], T], inputs: object, after: EventHandle | None, asynchronous: bool
    ) -> tuple[T, Any]:
        """Run ``call`` on the communication stream. Gives its result, and the event to return."""
        framework = self._framework
        framework.follow(inputs)
        if self._stream is None:
            result, done = self._on_current_stream(call), None
        elif framework.capturing():
            # Stay on this stream. A graph reuses no memory that a second stream has used, so the
            # memory of all layers would add up.
            if after is not None:
                after.current_stream_wait()
            result = self._on_current_stream(call)
            done = cast(Stream, framework.current_stream()).record_event()
        else:
            # After a synchronous call, whatever reuses an input's memory has waited for the call.
            # So only an asynchronous one needs its inputs recorded on the communication stream.
            result, done = framework.run_on(
                self._stream,
                lambda: self._on_current_stream(call),
                inputs if asynchronous else (),
                after and after.event,
            )
            framework.share_all(result)
        event = EventHandle.around(done, framework.current_stream)
        if asynchronous:
            return result, self._overlap(event)
        event.current_stream_wait()
        return result, self._overlap()

    def _barrier(self, ep: Communicator) -> None:
        """A barrier on the current stream: a dispatch waits for every rank's header."""
        ep.dispatch(self._new(0, 1), self._new(0, 1), capacity=0, zero_spare=False)
