"""Paddle's variant of DeepEP's V1. ``install`` makes Paddle's own names resolve to this module."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from ferry_ep.compat import events
from ferry_ep.compat.adapter import opaque
from ferry_ep.compat.buffer import Common
from ferry_ep.compat.config import Config
from ferry_ep.compat.hooks import Hook
from ferry_ep.compat.low_latency import CombineArgs, DispatchArgs
from ferry_ep.compat.low_latency_handle import state_of
from ferry_ep.compat.normal import Combined, Handle
from ferry_ep.compat.paddle_streams import (
    EventOverlap,
    OnGroupStream,
    get_event_from_calc_stream,
    get_event_from_comm_stream,
    get_event_from_custom_stream,
)
from ferry_ep.compat.refusals import NotOfferedError, without
from ferry_ep.frameworks.streams import Stream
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

_FLEET = "paddlefleet_ops"
_FLEET_MODULES = {"deep_ep": "paddle_fleet", "deep_ep_v2": "paddle_fleet_v2", "hybrid_ep": "hybrid"}
"""The modules of this package that stand in for those of ``_FLEET``."""


def install() -> None:
    """Stand in for Paddle's ``deep_ep``, and for the forks of DeepEP in ``paddlefleet_ops``.

    Call it before importing the code that uses them.
    """
    _stand_in("paddle.distributed.communication", "deep_ep", sys.modules[__name__])
    vars(sys.modules["paddle"].base.core)["Config"] = Config  # FastDeploy takes it from there.
    if _FLEET not in sys.modules and importlib.util.find_spec(_FLEET) is None:
        spec = importlib.machinery.ModuleSpec(_FLEET, None, is_package=True)
        sys.modules[_FLEET] = importlib.util.module_from_spec(spec)
    fleet = vars(importlib.import_module(_FLEET))
    for name, own in _FLEET_MODULES.items():
        _stand_in(_FLEET, name, importlib.import_module(f"{__package__}.{own}"))
        fleet[f"is_{name}_available"] = lambda: True
    # PaddleFleet imports this beside the others. Only the real package can say yes.
    fleet.setdefault("is_sonic_moe_available", lambda: False)


def _stand_in(parent: str, name: str, module: ModuleType) -> None:
    sys.modules[f"{parent}.{name}"] = vars(importlib.import_module(parent))[name] = module


@without(
    *("low_latency_dispatch_two_stage", "low_latency_combine_two_stage"),
    *("get_low_latency_rdma_size_hint_two_stage", "get_low_latency_nvl_size_hint_two_stage"),
    "clean_low_latency_two_stage_buffer",
)
class Buffer(OnGroupStream, Common):
    """Runs on its group's communication stream. Construction is collective.

    ``device``, ``options`` and ``stream``, in place of the group's, are Ferry's own.
    """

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
        super().__init__(group, (num_nvl_bytes, num_rdma_bytes), low_latency_mode, device, options)
        self._take_stream(group, stream)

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
