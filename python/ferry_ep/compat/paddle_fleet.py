"""``paddlefleet_ops.deep_ep``: PaddleFleet's fork of DeepEP's V1.

Its calls have DeepEP's signatures, unlike those of Paddle's own variant, but its streams are
Paddle's.
"""

from __future__ import annotations

from typing import Any

from ferry_ep.compat import buffer
from ferry_ep.compat.config import Config
from ferry_ep.compat.events import EventOverlap as AnyEventOverlap
from ferry_ep.compat.normal import Combined, Handle, Received
from ferry_ep.compat.paddle_streams import (
    EventHandle,
    EventOverlap,
    OnGroupStream,
    get_event_from_calc_stream,
    get_event_from_comm_stream,
    get_event_from_custom_stream,
)
from ferry_ep.frameworks.for_paddle import paddle
from ferry_ep.frameworks.streams import Stream
from ferry_ep.options import Rows
from ferry_ep.results import Tensor

__all__ = [
    "Buffer",
    "Config",
    "EventHandle",
    "EventOverlap",
    "get_event_from_calc_stream",
    "get_event_from_comm_stream",
    "get_event_from_custom_stream",
    "topk_idx_t",
]

topk_idx_t = paddle.int64


class Buffer(OnGroupStream, buffer.Buffer):
    """Runs on its group's communication stream. Construction is collective.

    ``device``, ``options`` and ``stream``, in place of the group's, are Ferry's own.
    ``skip_x_record_stream`` would only let the memory of ``x`` be reused sooner, and is ignored.
    """

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        device: Any = None,
        options: dict[str, Any] | None = None,
        stream: Stream | None = None,
    ) -> None:
        if group is None:
            raise ValueError("group must be given, since the buffer runs on its stream")
        super().__init__(
            group,
            num_nvl_bytes,
            num_rdma_bytes,
            low_latency_mode,
            explicitly_destroy=explicitly_destroy,
            enable_shrink=enable_shrink,
            device=device,
            options=options,
        )
        self._take_stream(group, stream)

    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: AnyEventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        skip_x_record_stream: bool = False,
    ) -> Received:
        counts = num_tokens_per_rank, num_tokens_per_rdma_rank
        routing = is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        tuning = expert_alignment, num_worst_tokens, config
        streams = previous_event, async_finish, allocate_on_comm_stream
        args = x, handle, *counts, *routing, *tuning, *streams
        return super().dispatch(*args)

    internode_dispatch = dispatch

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: AnyEventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        skip_x_record_stream: bool = False,
    ) -> Combined:
        streams = previous_event, async_finish, allocate_on_comm_stream
        return super().combine(x, handle, topk_weights, bias, config, *streams)
