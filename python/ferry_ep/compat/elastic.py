"""The expert-parallel part of DeepEP's V2: ``ElasticBuffer``, and ``EPBuffer`` of version 2.5."""

from __future__ import annotations

from typing import Any

from ferry_ep import tables
from ferry_ep.communicator import Communicator
from ferry_ep.compat.adapter import Adapter, round_up
from ferry_ep.compat.config import size_hint
from ferry_ep.compat.ep_handle import EPHandle
from ferry_ep.compat.events import EventHandle, handle_of
from ferry_ep.compat.refusals import checking, require, without
from ferry_ep.errors import UsageError
from ferry_ep.groups import as_group
from ferry_ep.options import Rows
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
    require(
        after is None or allocate_on_comm_stream, "previous_event needs allocate_on_comm_stream"
    )
    return after


def _checked(handle: object) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise UsageError("handle must come from dispatch")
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
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        device: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        settings = {
            "reduction": "fast" if allow_multiple_reduction else "exact",
            "timeout": max(num_cpu_timeout_secs, num_gpu_timeout_secs),
        }
        super().__init__(group, device, settings, options)
        self.group = group
        self.rank_idx, self.num_ranks = self._rank, self._size
        self.num_bytes = size_hint(self._size) if num_bytes is None else num_bytes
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
        self._rules = Rules(
            all_weights=True, order="last_slot", block=None if by_node else self._size
        )
        self._sms = self._ep.info.num_sms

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
        return size_hint(as_group(group).size)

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
        """The SMs that a large batch takes, as an even number of at least 4."""
        return max(4, round_up(self._sms, 2))

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 1

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        ep = self._ep
        if use_comm_stream:
            self._on_comm_stream(lambda: self._barrier(ep), (), None, False)
        else:
            self._barrier(ep)
        if with_cpu_sync and (stream := self._framework.current_stream()) is not None:
            stream.synchronize()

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
        ep, totals, expand = self._ep, cumulative_local_expert_recv_stats, bool(do_expand)
        cached = handle is not None
        waits = not cached and (do_cpu_sync is None or bool(do_cpu_sync))
        with checking(ep, "dispatch", host_waits=waits):
            after = _start_event(previous_event, allocate_on_comm_stream)
            pause = handle_of(previous_event_before_epilogue)
            require(async_with_compute_stream or not defer_epilogue, _DEFER_NEEDS_ASYNC)
            require(expand or not do_zero_padding, "do_zero_padding needs do_expand")
            if cached:
                routing = _checked(handle)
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
                    num_sms or self.get_theoretical_num_sms(num_experts, topk_idx.shape[1]),
                )
                routing.set_worst_case_sizes(self._size)
            experts = len(self._own_experts(routing.num_experts))
            self._require_vector(totals, "cumulative_local_expert_recv_stats", "int32", experts)

        options: dict[str, Any] = {
            "scale_layout": "column" if use_tma_aligned_col_major_sf else "row",
            "heap": self._may_use_heap(x),
            "zero_spare": False,
        }
        if cached and expand == routing.do_expand and topk_weights is None:
            options["plan"] = routing.plan
        else:  # This serves a handle too, since routing again gives the same rows.
            rows = routing.num_expanded_tokens if expand else routing.num_recv_tokens
            options |= {
                "topk_idx": routing.topk_idx,
                "topk_weights": topk_weights,
                "layout": "expert" if expand else "rank",
                "alignment": routing.expert_alignment,
                "capacity": None if waits else rows,
                "num_experts": routing.num_experts,
                "rules": self._rules._replace(max_tokens=routing.num_max_tokens_per_rank),
            }

        def send() -> tuple[Dispatched, tuple[Tensor, ...]]:
            if pause is None:
                got = ep.dispatch(x, **options)
            else:
                begun = ep.dispatch_send(x, guard=False, **options)
                pause.current_stream_wait()
                got = begun.wait()
            if not cached:
                return got, self._describe(routing, got, totals, copy=do_handle_copy)
            if totals is not None:
                tables.describe_plan(ep, got.plan, got.counts, totals=totals)
            return got, ()

        inputs = (x, routing.topk_idx, topk_weights, totals)
        (got, _), event = self._on_comm_stream(send, inputs, after, async_with_compute_stream)
        results = got.x, got.topk_idx, None if topk_weights is None else got.weights, routing
        return event.deferring(lambda: results) if defer_epilogue else (*results, event)

    def _describe(
        self, handle: EPHandle, got: Dispatched, totals: Tensor | None, *, copy: bool
    ) -> tuple[Tensor, ...]:
        """Fill in a new handle. Gives its tensors."""
        handle.fill_from(got, copy=copy)
        metadata = self._new(handle.num_recv_tokens, got.plan.topk + 2)
        source_ends, expert_ends = self._new(self.num_scaleup_ranks), self._new(len(got.counts))
        tables.describe_plan(
            self._ep,
            got.plan,
            got.counts,
            tokens=metadata[:, 0],
            tokens_per_rank=handle.num_max_tokens_per_rank,
            sources=metadata[:, 1],
            slot_rows=metadata[:, 2:] if handle.do_expand else None,
            source_ends=source_ends,
            expert_ends=expert_ends,
            alignment=handle.expert_alignment,
            totals=totals,
        )
        handle.recv_src_metadata = metadata
        handle.psum_num_recv_tokens_per_scaleup_rank = source_ends
        handle.psum_num_recv_tokens_per_expert = expert_ends
        handle.dst_buffer_slot_idx = self._new(0)
        return metadata, source_ends, expert_ends, handle.topk_idx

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
        with checking(ep, "combine"):
            after = _start_event(previous_event, allocate_on_comm_stream)
            pause = handle_of(previous_event_before_epilogue)
            require(async_with_compute_stream or not defer_epilogue, _DEFER_NEEDS_ASYNC)
            plan = _checked(handle).plan
            if topk_weights is not None:
                require(
                    self.allow_multiple_reduction or not handle.do_expand,
                    "with do_expand, topk_weights needs allow_multiple_reduction",
                )
                shape = [plan.rows] if handle.do_expand else [plan.rows, plan.topk]
                require(
                    list(topk_weights.shape) == shape
                    and topk_weights.dtype == self._framework.dtype("float32"),
                    f"topk_weights must be float32 {shape}",
                )
        # A bias comes first in the sum, so one that is still to be computed holds all of it up.
        later = defer_epilogue and bias is not None

        def add() -> tuple[Any, Tensor | None]:
            weights = None
            if topk_weights is not None:
                own = self._new(plan.rows, plan.topk, dtype="float32")
                with checking(ep, "combine"):
                    tables.keep_own_slots(ep, plan, topk_weights, handle.local_ids, out=own)
                weights = ep.combine(own, plan, weighted=False)
            options: dict[str, Any] = {
                "weighted": False,
                "bias": bias,
                "heap": self._may_use_heap(x),
            }
            if pause is None and not later:
                return ep.combine(x, plan, **options), weights
            begun = ep.combine_send(x, plan, guard=later, **options)
            if pause is not None:
                pause.current_stream_wait()
            return begun if later else begun.wait(), weights

        inputs = (x, topk_weights, bias, handle.local_ids)
        (total, weights), event = self._on_comm_stream(
            add, inputs, after, async_with_compute_stream
        )
        if not defer_epilogue:
            return total, weights, event
        return event.deferring(lambda: (total.wait() if later else total, weights))


class EPBuffer(ElasticBuffer):
    """``ElasticBuffer`` has this name from DeepEP 2.5 on."""
