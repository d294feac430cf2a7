"""DeepEP's V1 ``Buffer``."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from ferry_ep.communicator import Communicator
from ferry_ep.compat import config
from ferry_ep.compat.adapter import opaque
from ferry_ep.compat.combine_buffers import CombineBuffers
from ferry_ep.compat.events import EventHandle, EventOverlap
from ferry_ep.compat.fp4 import AlreadyFp4, QuantizeToNvfp4
from ferry_ep.compat.gemm_signals import GemmSignals
from ferry_ep.compat.hooks import Hook
from ferry_ep.compat.low_latency import CombineArgs, DispatchArgs, LowLatency
from ferry_ep.compat.low_latency_handle import state_of
from ferry_ep.compat.normal import Combined, Handle, Normal, Received
from ferry_ep.compat.refusals import NotOfferedError, require
from ferry_ep.options import Quantize, Rows
from ferry_ep.results import Tensor


class Common(Normal, LowLatency):
    """What DeepEP's ``Buffer`` shares with Paddle's."""

    def __init__(
        self,
        group: Any,
        sizes: tuple[int, int],
        low_latency_mode: bool,
        device: Any,
        options: dict[str, Any] | None,
        masks: bool = False,
    ) -> None:
        settings: dict[str, Any] = {"reduction": "exact" if low_latency_mode else "fast"}
        settings["masks"] = masks
        if low_latency_mode:
            settings["heap_bytes"] = None  # The default has room for the experts' output too.
        declared = config.declared_in_v1(*sizes) if low_latency_mode else config.Declared()
        super().__init__(group, device, declared, settings, options)
        self._combine_buffers = CombineBuffers(self._framework)
        self.group = group
        self.rank, self.group_size = self._rank, self._size
        self.num_nvl_bytes, self.num_rdma_bytes = sizes
        self.low_latency_mode = low_latency_mode
        self._raw: dict[bool, Tensor] = {}

    get_low_latency_rdma_size_hint = staticmethod(config.get_low_latency_rdma_size_hint)

    def internode_dispatch(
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
        *later: Any,
        **options: Any,
    ) -> Received:
        """``dispatch`` without ``num_worst_tokens`` among its positions."""
        layout = (
            num_tokens_per_rank,
            num_tokens_per_rdma_rank,
            is_token_in_rank,
            num_tokens_per_expert,
        )
        later = (0, *later) if later else ()
        return Normal.dispatch(
            self, x, handle, *layout, topk_idx, topk_weights, expert_alignment, *later, **options
        )

    def internode_combine(self, *args: Any, **options: Any) -> Combined:
        return self.combine(*args, **options)

    def get_local_buffer_tensor(
        self,
        dtype: Any,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """A view of scratch memory of the buffer's stated size. Ferry itself never touches it.

        vLLM asks for all of it only in order to zero it, which takes no memory.
        """
        framework, rdma = self._framework, bool(use_rdma_buffer)
        total = self.num_rdma_bytes if rdma else self.num_nvl_bytes
        itemsize = framework.itemsize(dtype)
        shape = [max(total - offset, 0) // itemsize] if size is None else list(size)
        end = offset + math.prod(shape) * itemsize
        require(
            0 <= offset <= end <= total and offset % itemsize == 0,
            f"bytes {offset} to {end} are not whole elements within the buffer's {total}",
        )
        raw = self._raw

        def real() -> Tensor:
            if rdma not in raw:
                raw[rdma] = framework.zeros((total,), framework.dtype("uint8"))
            return raw[rdma][offset:end].view(dtype).reshape(shape)

        if rdma in raw or size is not None or self._ep.frameworks.paddle_group:
            return real()
        from ferry_ep.compat.unwritten import unwritten

        return unwritten(framework.empty((0,), dtype), shape, lambda: rdma in raw, real)

    def sleep(self) -> None:
        self._combine_buffers.drop_spare()
        super().sleep()


class Buffer(Common):
    """Normal and low-latency dispatch and combine. Construction is collective.

    ``device`` and ``options``, which are keywords for ``ferry_ep.Communicator``, are Ferry's own.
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
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        device: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        if group is None and comm is None:
            raise ValueError("either group or comm must be given")
        sizes = num_nvl_bytes, num_rdma_bytes
        members = comm if group is None else group
        super().__init__(members, sizes, low_latency_mode, device, options, enable_shrink)
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink

    def destroy(self) -> None:
        self._close()
        self._raw.clear()
        self._next_combine_buffer = None
        self._combine_buffers.clear()

    is_sm90_compiled = staticmethod(config.is_sm90_compiled)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @opaque
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        use_mxfp8: bool = False,
        use_mxfp4: bool = False,
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        """Send a row for each slot, into ``[local experts, ranks * max tokens, hidden]``.

        ``use_nvfp4`` and ``use_mxfp8`` win over ``use_fp8``. NVFP4's expert axis comes last.
        """
        if use_mxfp4:
            raise NotOfferedError("use_mxfp4")
        quantize: Quantize | None = None
        mistake = None
        if use_nvfp4 or use_mxfp8:
            quantize = "nvfp4" if use_nvfp4 else "mxfp8"
            mistake = "use_nvfp4 excludes use_mxfp8" if use_nvfp4 and use_mxfp8 else None
        elif use_fp8:
            quantize = "fp8_ue8m0" if use_ue8m0 else "fp8_pow2" if round_scale else "fp8"
            mistake = "use_ue8m0 needs round_scale" if use_ue8m0 and not round_scale else None
        args = DispatchArgs(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            quantize,
            async_finish,
            return_recv_hook,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            mistake,
            fp4=QuantizeToNvfp4(x_global_scale) if use_nvfp4 else None,
        )
        return self._dispatch(args)

    @opaque
    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        x_scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        per_token_scale: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = False,
    ) -> tuple[tuple[Tensor, ...], Tensor, Handle, EventOverlap, Hook | None]:
        """``low_latency_dispatch`` for NVFP4 rows that the caller has quantised.

        The rows arrive as ``(data, scales)``, followed by each row's ``per_token_scale`` if given.
        """
        args = DispatchArgs(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            None,
            async_finish,
            return_recv_hook,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            fp4=AlreadyFp4(x_scales, per_token_scale, swizzle_scales),
        )
        return self._dispatch(args)

    @opaque
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Add up each token's weighted rows in the order of its slots.

        With ``overlap``, a GEMM is still writing ``x``, and the keywords after it describe its
        signals. ``packed_recv_count`` is not read, since the handle knows which rows are in use.
        """
        signals = None
        if overlap:
            signals = GemmSignals(
                comp_signal, block_m, threshold, num_sms, src_signals, src_signal_expect_value
            )
        args = CombineArgs(
            x,
            topk_idx,
            topk_weights,
            state_of(handle),
            zero_copy,
            async_finish,
            return_recv_hook,
            out,
            combine_wait_recv_cost_stats,
            "use_logfmt excludes zero_copy" if use_logfmt and zero_copy else None,
            signals,
        )
        return self._combine(args)

    @property
    def _with_masks(self) -> Communicator:
        require(self.enable_shrink, "the buffer was not made with enable_shrink")
        return self._ep

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        ep, rank = self._with_masks, operator.index(rank_to_mask)
        if not mask:
            ep.unmask(rank)
        elif rank != self._rank:
            ep.mask(rank)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        ep = self._with_masks
        self._require_vector(mask_status, "mask_status", "int32", self._size)
        ep.masked_ranks(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        self._with_masks.unmask(*range(self._size))
