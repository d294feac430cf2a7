"""``paddlefleet_ops.deep_ep_v2``: PaddleFleet's fork of DeepEP 2.5, which has a stream of its own.

Its parameters stand in other positions than those of ``ElasticBuffer``.
"""

from __future__ import annotations

from typing import Any

from ferry_ep.compat import elastic, events
from ferry_ep.compat.config import DEFAULT_CPU_TIMEOUT, DEFAULT_GPU_TIMEOUT
from ferry_ep.compat.ep_handle import EPHandle
from ferry_ep.compat.paddle_streams import EventHandle, EventOverlap
from ferry_ep.compat.refusals import NotOfferedError
from ferry_ep.frameworks.for_paddle import paddle
from ferry_ep.options import Rows
from ferry_ep.results import Tensor

__all__ = ["EPBuffer", "EPHandle", "EventHandle", "EventOverlap", "topk_idx_t"]

topk_idx_t = paddle.int64


class EPBuffer(elastic.EPBuffer):
    """Construction is collective. ``device`` and ``options`` are Ferry's own."""

    _overlap = EventOverlap

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: Any = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = DEFAULT_CPU_TIMEOUT,
        num_gpu_timeout_secs: float = DEFAULT_GPU_TIMEOUT,
        explicitly_destroy: bool = False,
        *,
        device: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        if lb_allocation_plan_or_num_bytes != 0:
            raise NotOfferedError("memory for redundant experts")
        super().__init__(
            group,
            num_bytes,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            hidden=hidden,
            num_topk=num_topk,
            deterministic=deterministic,
            allow_hybrid_mode=allow_hybrid_mode,
            allow_multiple_reduction=allow_multiple_reduction,
            prefer_overlap_with_compute=prefer_overlap_with_compute,
            num_allocated_qps=num_allocated_qps,
            num_cpu_timeout_secs=num_cpu_timeout_secs,
            num_gpu_timeout_secs=num_gpu_timeout_secs,
            explicitly_destroy=explicitly_destroy,
            device=device,
            options=options,
        )

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def dispatch(  # type: ignore[override]
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        num_prologue_sms: int = 0,
        previous_event: events.EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        routing = topk_idx, topk_weights, cumulative_local_expert_recv_stats
        sizes = num_experts, num_max_tokens_per_rank, expert_alignment, num_sms, num_qps
        streams = previous_event, None, async_with_compute_stream, allocate_on_comm_stream
        caching = handle, do_handle_copy, do_cpu_sync
        layout = do_expand, do_zero_padding, use_tma_aligned_col_major_sf
        args = x, *routing, *sizes, *streams, *caching, *layout
        return super().dispatch(*args, defer_epilogue=defer_epilogue)

    def combine(  # type: ignore[override]
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: events.EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        streams = previous_event, None, async_with_compute_stream, allocate_on_comm_stream
        return super().combine(
            x, handle, topk_weights, bias, num_sms, num_qps, *streams, defer_epilogue=defer_epilogue
        )
