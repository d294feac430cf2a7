"""The expert-parallel part of DeepEP's V2: ``ElasticBuffer``, and ``EPBuffer`` of version 2.5."""

from __future__ import annotations

from typing import Any

from ferry_ep.communicator import Communicator
from ferry_ep.compat.adapter import Adapter, opaque
from ferry_ep.compat.config import (
    DEFAULT_CPU_TIMEOUT,
    DEFAULT_GPU_TIMEOUT,
    Declared,
    chosen_timeout,
    declared_in_v2,
    decode_size_hint,
    round_up,
)
from ferry_ep.compat.ep_handle import ElasticTables, EPHandle
from ferry_ep.compat.events import EventHandle, handle_of
from ferry_ep.compat.refusals import require, without
from ferry_ep.engines.interface import Engine
from ferry_ep.errors import UsageError
from ferry_ep.groups import as_group
from ferry_ep.options import CombineOptions, DispatchOptions, PlanTables, Rows, ScaleLayout
from ferry_ep.results import Dispatched, Tensor
from ferry_ep.rules import Rules

_DEFER_NEEDS_ASYNC = "defer_epilogue needs async_with_compute_stream"


def _domains(ep: Communicator) -> tuple[int, int]:
    """The number of nodes, and of ranks in each. DeepEP can describe only equal runs of ranks."""
    nodes = max(ep.nodes) + 1
    each = ep.world_size // nodes
    regular = ep.nodes == tuple(rank // each for rank in range(ep.world_size))
    return (nodes, each) if regular else (1, ep.world_size)


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """Collective."""
    with Communicator(group, 1, "cpu", heap_bytes=0, window_bytes=1 << 20, num_sms=1) as ep:
        return _domains(ep)


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """Collective."""
    nodes, each = get_physical_domain_size(group)
    return (nodes, each) if allow_hybrid_mode else (1, nodes * each)


def _start_event(
    previous_event: EventHandle | None, allocate_on_comm_stream: bool
) -> EventHandle | None:
    after = handle_of(previous_event)
    if after is not None and not allocate_on_comm_stream:
        raise UsageError("previous_event needs allocate_on_comm_stream")
    return after


def _checked(handle: object, combines: bool) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise UsageError("handle must come from dispatch")
    handle.require_unedited(combines)
    return handle


@without(
    *("engram_write", "engram_fetch", "get_engram_storage_size_hint"),
    *("pp_set_config", "pp_send", "pp_recv", "get_pp_buffer_size_hint"),
    *("agrs_set_config", "agrs_new_session", "agrs_get_inplace_tensor", "all_gather"),
    *("create_agrs_session", "destroy_agrs_session"),
    *("get_agrs_buffer_size_hint", "get_agrs_num_max_session_bytes"),
    *("lb_prefetch_weights", "lb_reduce_grads"),
)
class ElasticBuffer(Adapter):
    """Construction is collective.

    ``device`` and ``options``, which are keywords for ``ferry_ep.Communicator``, are Ferry's own.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = DEFAULT_CPU_TIMEOUT,
        num_gpu_timeout_secs: float = DEFAULT_GPU_TIMEOUT,
        explicitly_destroy: bool = False,
        *,
        device: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        settings = {
            "reduction": "fast" if allow_multiple_reduction else "exact",
            "timeout": DEFAULT_CPU_TIMEOUT,
        }
        options = chosen_timeout(num_cpu_timeout_secs, num_gpu_timeout_secs) | (options or {})
        shaped = num_bytes is None or (num_max_tokens_per_rank and hidden)
        try:
            hint = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        except (UsageError, TypeError):
            # Raising here would leave the peers waiting. A call with such a shape raises on all.
            hint = self.get_buffer_size_hint(group, 0, 0)
        self.num_bytes = hint if num_bytes is None else num_bytes
        declared = declared_in_v2(hint) if shaped else Declared(self.num_bytes)
        super().__init__(group, device, declared, settings, options)
        self.group = group
        self.rank_idx, self.num_ranks = self._rank, self._size
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_allocated_qps = num_allocated_qps or 1
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy
        self.num_rdma_ranks, self.num_nvlink_ranks = physical = _domains(self._ep)
        logical = physical if allow_hybrid_mode else (1, self._size)
        self.num_scaleout_ranks, self.num_scaleup_ranks = logical
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(self._rank, self.num_scaleup_ranks)
        by_node = allow_multiple_reduction and self.num_scaleout_ranks > 1
        self._block = None if by_node else self._size
        self._default_sms = max(4, round_up(self._ep.info.num_sms, 2))

    def destroy(self) -> None:
        self._close()

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        return decode_size_hint(as_group(group).size, num_max_tokens_per_rank, hidden, num_topk)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """The SMs that a large batch takes by default, as an even number of at least 4."""
        return self._default_sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 1

    @opaque
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        ep = self._ep
        if use_comm_stream:
            self._in_order(self._barrier, (ep,))
        else:
            self._barrier(ep)
        if with_cpu_sync and (stream := self._framework.current_stream()) is not None:
            stream.synchronize()

    @opaque
    def dispatch(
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
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        *,
        defer_epilogue: bool = False,
    ) -> Any:
        """Give ``(recv_x, recv_topk_idx, recv_topk_weights, handle, event)``, or just the event."""
        engine, totals, expand = (
            self._ep.engine,
            cumulative_local_expert_recv_stats,
            bool(do_expand),
        )
        cached = handle is not None
        waits = not cached and (do_cpu_sync is None or bool(do_cpu_sync))
        try:
            after = _start_event(previous_event, allocate_on_comm_stream)
            pause = handle_of(previous_event_before_epilogue)
            require(async_with_compute_stream or not defer_epilogue, _DEFER_NEEDS_ASYNC)
            require(expand or not do_zero_padding, "do_zero_padding needs do_expand")
            if cached:
                routing = _checked(handle, combines=False)
                require(topk_idx is None, "a dispatch with a handle takes no topk_idx")
                require(not do_cpu_sync, "a dispatch with a handle takes no do_cpu_sync")
                routing.require_same(num_experts, expert_alignment, num_max_tokens_per_rank)
            elif topk_idx is None or num_experts is None:
                raise UsageError("without a handle, a dispatch needs topk_idx and num_experts")
            else:
                routing = EPHandle(
                    topk_idx,
                    expand,
                    num_experts,
                    1 if expert_alignment is None else expert_alignment,
                    self.num_max_tokens_per_rank
                    if num_max_tokens_per_rank is None
                    else num_max_tokens_per_rank,
                    num_sms or self._default_sms,
                )
                routing.chosen_sms = num_sms or None
                routing.set_worst_case_sizes(self._size)
            if totals is not None:
                experts = len(self._own_experts(routing.num_experts))
                self._require_vector(totals, "cumulative_local_expert_recv_stats", "int32", experts)
            sms = num_sms or routing.chosen_sms
        except Exception as error:
            engine.refuse("dispatch", str(error), waits)

        scale_layout: ScaleLayout = "column" if use_tma_aligned_col_major_sf else "row"
        heap = self._may_use_heap(x)
        if cached and expand == routing.do_expand and topk_weights is None:
            ids = None
            options = DispatchOptions(
                scale_layout=scale_layout, plan=routing.plan, heap=heap, num_sms=sms
            )
        else:  # This serves a handle too, since routing again gives the same rows.
            ids = routing.topk_idx
            rows = routing.num_expanded_tokens if expand else routing.num_recv_tokens
            rules = Rules(
                all_weights=True,
                order="last_slot",
                block=self._block,
                max_tokens=routing.num_max_tokens_per_rank,
            )
            options = DispatchOptions(
                layout="expert" if expand else "rank",
                alignment=routing.expert_alignment,
                capacity=None if waits else rows,
                scale_layout=scale_layout,
                num_experts=routing.num_experts,
                rules=rules,
                heap=heap,
                num_sms=sms,
            )
        new = None if cached else routing
        args = engine, x, ids, topk_weights, options, pause, totals, new, do_handle_copy
        (got, _), event = self._in_order(
            self._send, args, after, async_with_compute_stream, allocate_on_comm_stream
        )
        results = got.x, got.topk_idx, None if topk_weights is None else got.weights, routing
        return event.deferring(lambda: results) if defer_epilogue else (*results, event)

    def _send(
        self,
        engine: Engine,
        x: Rows,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        options: DispatchOptions,
        pause: EventHandle | None,
        totals: Tensor | None,
        new_handle: EPHandle | None,
        copy: bool,
    ) -> tuple[Dispatched, tuple[Tensor, ...]]:
        """Gives the result, and the other tensors that it has made for the caller."""
        if pause is None:
            got = engine.dispatch(x, topk_idx, topk_weights, options)
        else:
            ticket = engine.dispatch_send(x, topk_idx, topk_weights, options, False, None)
            pause.current_stream_wait()
            got = engine.dispatch_receive(ticket)
        if new_handle is None:
            if totals is not None:
                engine.describe_plan(got.plan, got.counts, PlanTables(totals=totals), 0, 1)
            return got, ()
        new_handle.fill_from(got, copy=copy)
        tables = ElasticTables(self._table_source, got, new_handle, self.num_scaleup_ranks, totals)
        new_handle.seal(self._framework, tables)
        if totals is None and not self._table_source.fills_at_once:
            self._table_source.defer(tables)
            return got, (new_handle.topk_idx,)
        filled = tables.fill(engine)
        new_handle.set_tables(filled)
        return got, (new_handle.topk_idx, *filled)

    @opaque
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        defer_epilogue: bool = False,
    ) -> Any:
        """Give ``(combined_x, combined_topk_weights, event)``, or just the event."""
        ep = self._ep
        try:
            after = _start_event(previous_event, allocate_on_comm_stream)
            pause = handle_of(previous_event_before_epilogue)
            require(async_with_compute_stream or not defer_epilogue, _DEFER_NEEDS_ASYNC)
            plan, metadata = _checked(handle, combines=True).plan, handle.edited_rows()
            if topk_weights is not None:
                require(
                    self.allow_multiple_reduction or not handle.do_expand,
                    "with do_expand, topk_weights needs allow_multiple_reduction",
                )
                rows = plan.rows if metadata is None else x.shape[0]
                shape = [rows] if handle.do_expand else [rows, plan.topk]
                if list(topk_weights.shape) != shape or topk_weights.dtype != self._float32:
                    raise UsageError(f"topk_weights must be float32 {shape}")
            sms = num_sms or handle.chosen_sms
        except Exception as error:
            ep.refuse("combine", str(error))
        # A bias comes first in the sum, so one that is still to be computed holds all of it up.
        later = defer_epilogue and bias is not None
        args = ep, x, handle, metadata, topk_weights, handle.local_ids, bias, sms, pause, later
        (total, weights), event = self._in_order(
            self._add_up, args, after, async_with_compute_stream, allocate_on_comm_stream
        )
        if not defer_epilogue:
            return total, weights, event
        return event.deferring(lambda: (total.wait() if later else total, weights))

    def _add_up(
        self,
        ep: Communicator,
        x: Tensor,
        handle: EPHandle,
        metadata: Tensor | None,
        topk_weights: Tensor | None,
        local_ids: Tensor | None,
        bias: Tensor | tuple[Tensor, Tensor] | None,
        num_sms: int | None,
        pause: EventHandle | None,
        later: bool,
    ) -> tuple[Any, Tensor | None]:
        """Gives the sums, or with ``later`` their ``Pending``, and the weights."""
        engine, empty, plan = ep.engine, self._framework.empty, handle.plan
        own = weights = None
        try:
            if metadata is not None:
                x = self._as_dispatched(engine, handle, metadata, x)
                if topk_weights is not None:
                    column = topk_weights[:, None]
                    topk_weights = self._as_dispatched(engine, handle, metadata, column)[:, 0]
            if topk_weights is not None:
                own = empty((plan.rows, plan.topk), self._float32)
                weights = empty((plan.tokens, plan.topk), self._float32)
                engine.keep_own_slots(plan, topk_weights, local_ids, own)
        except Exception as error:
            ep.refuse("combine", str(error))
        options = CombineOptions(
            weighted=False,
            bias=bias,
            heap=self._heap_is_asked_for,
            num_sms=num_sms,
            extra=own,
            extra_out=weights,
        )
        if pause is None and not later:
            return engine.combine(x, plan, options), weights
        begun = ep.begin_combine(x, plan, options, guard=later)
        if pause is not None:
            pause.current_stream_wait()
        return begun if later else begun.wait(), weights

    def _as_dispatched(
        self, engine: Engine, handle: EPHandle, metadata: Tensor, x: Tensor
    ) -> Tensor:
        """Copy the rows that ``metadata`` lists to where the handle's plan expects them."""
        framework = self._framework
        require(getattr(x, "ndim", 0) == 2, "x must be a tensor of two dimensions")
        row_bytes = x.shape[1] * framework.itemsize(x.dtype)
        fillers = framework.zeros((2, row_bytes), framework.dtype("uint8"))
        fillers[1] = 0xFF  # NaN in every float type.
        out = framework.empty((handle.plan.rows, x.shape[1]), x.dtype)
        most = max(handle.num_max_tokens_per_rank, 1)
        engine.gather_slots(handle.plan, x, metadata[:, 0], metadata[:, 2:], fillers, out, most)
        return out


class EPBuffer(ElasticBuffer):
    """``ElasticBuffer`` has this name from DeepEP 2.5 on."""
