"""Paddle's variant of DeepEP's V1. ``install`` makes Paddle's own names resolve to this module."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
import weakref
from typing import Any

from ferry_ep.compat import events
from ferry_ep.compat.adapter import opaque
from ferry_ep.compat.buffer import Common
from ferry_ep.compat.config import Config
from ferry_ep.compat.events import EventHandle
from ferry_ep.compat.hooks import Hook
from ferry_ep.compat.low_latency import CombineArgs, DispatchArgs
from ferry_ep.compat.low_latency_handle import state_of
from ferry_ep.compat.normal import Combined, Handle
from ferry_ep.compat.refusals import NotOfferedError, without
from ferry_ep.frameworks import paddle_gpu
from ferry_ep.frameworks.streams import GpuFramework, Stream
from ferry_ep.groups import is_paddle_group
from ferry_ep.options import Rows
from ferry_ep.results import Tensor

__all__ = [
    "Buffer",
    "Config",
    "EventOverlap",
    "get_event_from_calc_stream",
    "get_event_from_comm_stream",
    "get_event_from_custom_stream",
    "install",
]

_buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
"""By their groups' ids, which is all that the functions for events are given."""


def install() -> None:
    """Stand in for ``paddle.distributed.communication.deep_ep`` and ``paddlefleet_ops.deep_ep``.

    Call it before importing the code that uses them.
    """
    this = sys.modules[__name__]
    fleet = "paddlefleet_ops"
    if fleet not in sys.modules and importlib.util.find_spec(fleet) is None:
        spec = importlib.machinery.ModuleSpec(fleet, None, is_package=True)
        sys.modules[fleet] = importlib.util.module_from_spec(spec)
    for parent in ("paddle.distributed.communication", fleet):
        package = importlib.import_module(parent)
        sys.modules[f"{parent}.deep_ep"] = vars(package)["deep_ep"] = this
    vars(sys.modules[fleet])["is_deep_ep_available"] = lambda: True


def _paddle() -> Any:
    """The adapter for Paddle's current device."""
    from ferry_ep.frameworks.for_paddle import Paddle

    return Paddle(-1 if (index := paddle_gpu()) is None else index)


def _streams(group_id: int) -> tuple[GpuFramework, Stream | None]:
    """A group's framework, and its communication stream."""
    if (buffer := _buffers.get(group_id)) is not None:
        return buffer._framework, buffer.get_comm_stream()
    framework = _paddle()
    return framework, framework.stream_of(sys.modules["paddle.distributed"].get_group(group_id))


class EventOverlap(events.EventOverlap):
    def calc_stream_wait(self, group_idx: int) -> None:
        if self.event is not None:
            self.event.stream_wait(_framework_of(group_idx).current_stream())

    def comm_stream_wait(self, group_idx: int) -> None:
        if self.event is not None:
            self.event.stream_wait(_streams(group_idx)[1])


def _framework_of(group_id: int | None) -> GpuFramework:
    buffer = _buffers.get(group_id) if group_id is not None else next(iter(_buffers.values()), None)
    framework: GpuFramework = _paddle() if buffer is None else buffer._framework
    return framework


def _event_on(framework: GpuFramework, stream: Stream | None) -> EventOverlap:
    event = None if stream is None else stream.record_event()
    return EventOverlap(EventHandle.around(event, framework.current_stream))


def get_event_from_calc_stream(group_id: int) -> EventOverlap:
    framework = _framework_of(group_id)
    return _event_on(framework, framework.current_stream())


def get_event_from_comm_stream(group_id: int) -> EventOverlap:
    return _event_on(*_streams(group_id))


def get_event_from_custom_stream(stream: Stream | None) -> EventOverlap:
    """``stream`` may also be a Paddle stream's ``stream_base``."""
    if stream is not None and hasattr(stream, "place"):
        stream = sys.modules["paddle"].device.Stream(stream_base=stream)
    return _event_on(_framework_of(None), stream)


@without(
    *("low_latency_dispatch_two_stage", "low_latency_combine_two_stage"),
    *("get_low_latency_rdma_size_hint_two_stage", "get_low_latency_nvl_size_hint_two_stage"),
    "clean_low_latency_two_stage_buffer",
)
class Buffer(Common):
    """Runs on its group's communication stream. Construction is collective.

    ``device``, ``options`` and ``stream``, in place of the group's, are Ferry's own.
    """

    _overlap = EventOverlap
    _stream_is_public = True
    _handle_has_hidden = False

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 12,
        *,
        device: Any = None,
        options: dict[str, Any] | None = None,
        stream: Stream | None = None,
    ) -> None:
        # Its callers manage their tensors' memory through Paddle, which does not own the heap's.
        on_gpu = is_paddle_group(group) and _paddle().device_index >= 0
        defaults = {"heap_bytes": 0} if on_gpu else {}
        sizes = num_nvl_bytes, num_rdma_bytes
        super().__init__(group, sizes, low_latency_mode, device, options, **defaults)
        if stream is not None:
            self._stream = stream
        elif on_gpu and self._stream is not None:
            self._stream = _paddle().stream_of(group)
        _buffers[group.id] = self

    @staticmethod
    def capture() -> EventOverlap:
        framework = _framework_of(None)
        return _event_on(framework, framework.current_stream())

    @opaque
    def barrier_all(self) -> None:
        self._in_order(self._barrier, (self._ep,))

    dispatch = Common.internode_dispatch

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        *later: Any,
        **options: Any,
    ) -> Combined:
        """DeepEP's, without ``bias`` among its positions."""
        later = (None, *later) if later else ()
        return super().combine(x, handle, topk_weights, *later, **options)

    @opaque
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        expertwise_scale: Tensor | None,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        use_fp8: bool = True,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        num_per_channel: int = 128,
    ) -> tuple[Rows, Tensor, Handle, events.EventOverlap, Hook | None]:
        """With ``expertwise_scale``, the rows arrive as one int8 tensor."""
        fp8 = use_fp8 and expertwise_scale is None
        if fp8 and num_per_channel != 128:
            raise NotOfferedError(f"num_per_channel={num_per_channel}: scales are for 128 channels")
        args = DispatchArgs(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            "fp8" if fp8 else None,
            async_finish,
            return_recv_hook,
            int8_scales=expertwise_scale,
        )
        return self._dispatch(args)

    @opaque
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Tensor, events.EventOverlap, Hook | None]:
        flags = zero_copy, async_finish, return_recv_hook
        return self._combine(CombineArgs(x, topk_idx, topk_weights, state_of(handle), *flags, out))


class M2NBuffer:
    def __init__(self, *_: object, **__: object) -> None:
        raise NotOfferedError("M2NBuffer")
