"""DeepEP's ``HybridEPBuffer``: the expert layout, for a routing with a column for each expert."""

from __future__ import annotations

import operator
import os
from dataclasses import replace
from typing import Any

import numpy as np

from ferry_ep._native import MAX_TOPK
from ferry_ep.compat.adapter import Adapter, opaque
from ferry_ep.compat.config import Declared
from ferry_ep.compat.hybrid_handle import (
    Configurer,
    Handle,
    HybridEpConfigInstance,
    Routed,
    TokenDataType,
    new_handle,
    routed_of,
)
from ferry_ep.compat.refusals import NotOfferedError, require, without
from ferry_ep.errors import UsageError
from ferry_ep.groups import Group, as_group
from ferry_ep.options import CombineOptions, DenseRouting, DispatchOptions, Rows
from ferry_ep.results import Tensor

__all__ = ["HybridEPBuffer", "HybridEpConfigInstance", "indices_to_map"]

Permuted = tuple[Tensor, Tensor | None, Tensor | None, Tensor, Handle]
"""The rows by expert, each row's probability, the scales, the padded counts and the handle."""

_BAD_MAX_ROUTES = MAX_TOPK + 1


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """Give a torch top-k as a bool map and float32 probabilities, both ``[tokens, experts]``."""
    import torch

    require(len(topk_idx) == num_of_tokens, f"topk_idx must have {num_of_tokens} rows")
    # The first column takes the unused slots, whose id is -1.
    columns, shape = topk_idx.long() + 1, (num_of_tokens, num_of_experts + 1)
    routing_map = columns.new_zeros(shape, dtype=torch.bool).scatter_(1, columns, True)
    routing_map = routing_map[:, 1:].contiguous()
    routing_map.ferry_max_routes = topk_idx.shape[1]
    if topk_weights is None:
        return routing_map, None
    probs = columns.new_zeros(shape, dtype=torch.float32)
    return routing_map, probs.scatter_add_(1, columns, topk_weights.float())[:, 1:].contiguous()


def _agree_on_max_routes(members: Group, given: Any) -> int | None:
    """Collective: the largest bound that any rank gives, since all need the same slots."""
    value = (os.environ.get("FERRY_MAX_ROUTES") or None) if given is None else given
    valid = str(value).isdecimal() and 1 <= int(str(value)) <= MAX_TOPK
    own = int(str(value)) if valid else 0 if value is None else _BAD_MAX_ROUTES
    bounds = [
        int.from_bytes(theirs, "little") for theirs in members.all_gather(own.to_bytes(2, "little"))
    ]
    if _BAD_MAX_ROUTES in bounds:
        rank = members.rank if own == _BAD_MAX_ROUTES else bounds.index(_BAD_MAX_ROUTES)
        shown = repr(value) if rank == members.rank else "invalid"
        raise UsageError(
            f"max_routes or FERRY_MAX_ROUTES is {shown} on rank {rank}, but must be from 1 to "
            f"{MAX_TOPK}"
        )
    return max(bounds) or None


def _integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{name} is {value!r}, but must be an integer") from None


def _columns(tensor: Any, name: str) -> int:
    require(len(getattr(tensor, "shape", ())) == 2, f"{name} must be a tensor of two dimensions")
    return int(tensor.shape[1])


def _data_type(use_fp8: object) -> TokenDataType:
    return TokenDataType.UINT8 if use_fp8 else TokenDataType.UINT16


@without("dispatch", "combine")
class HybridEPBuffer(Adapter):
    """Construction is collective. The sizes only describe the buffer, and limit no call.

    The last three keywords are Ferry's own. ``max_routes`` is the most experts that a token of a
    ``routing_map`` may have, and ``options`` are keywords for ``ferry_ep.Communicator``.
    """

    explicitly_destroy = True

    def __init__(
        self,
        group: Any,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        *,
        max_routes: int | None = None,
        device: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        members = as_group(group)
        is_fake = getattr(members, "fake", False)
        self.max_routes = None if is_fake else _agree_on_max_routes(members, max_routes)
        super().__init__(group, device, Declared(), {"heap_bytes": 0}, options)
        if self._ep.route != "native":
            raise NotOfferedError("HybridEPBuffer on a fake group or the portable route")
        self.group, self.rank, self.group_size = group, self._rank, self._size
        self.use_fp8 = use_fp8
        self.num_sms_dispatch_api = num_sms_dispatch_api
        self.num_sms_combine_api = num_sms_combine_api
        self.num_sms_preprocessing_api = num_sms_preprocessing_api
        self.config = HybridEpConfigInstance(
            hidden_dim, max_num_of_tokens_per_rank, num_local_experts, _data_type(use_fp8)
        )
        self.configurer = Configurer(self.config)
        self._int64 = self._framework.dtype("int64")
        self._each_rank = self._framework.copy_of(np.arange(self._size)[:, None], None)
        self._host = type(self._framework)(-1)

    def destroy(self) -> None:
        self._close()

    def update_template_config(
        self,
        hidden_dim: int | None = None,
        num_of_tokens_per_rank: int | None = None,
        num_local_experts: int | None = None,
        pad_multiple: int | None = None,
        use_fp8: bool | None = None,
    ) -> HybridEpConfigInstance:
        """Give a config for a handle: the buffer's, with these changes."""
        own = self.config
        return replace(
            own,
            hidden_dim=hidden_dim or own.hidden_dim,
            max_num_of_tokens_per_rank=max(
                num_of_tokens_per_rank or 0, own.max_num_of_tokens_per_rank
            ),
            num_of_experts_per_rank=num_local_experts or own.num_of_experts_per_rank,
            token_data_type=_data_type(self.use_fp8 if use_fp8 is None else use_fp8),
        )

    @opaque
    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: Any = None,
        pad_multiple: int | None = None,
        handle: Handle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
    ) -> Permuted:
        """A ``handle`` comes before a ``routing_map``, and that before ``topk_idx``."""
        engine = self._ep.engine
        waits = handle is None and num_permuted_tokens is None
        try:
            require(scaling_factor is not None or not use_fp8, "use_fp8 needs a scaling_factor")
            _columns(hidden, "hidden")
            alignment = 1 if pad_multiple is None else _integer(pad_multiple, "pad_multiple") or 1
            if handle is None:
                require(not (waits and non_blocking), "non_blocking needs num_permuted_tokens")
                capacity = None if waits else _integer(num_permuted_tokens, "num_permuted_tokens")
                experts = self._num_experts(num_of_experts_per_rank, num_of_experts)
                width = self._known_width(routing_map, topk_idx, experts, waits)
            elif probs is None and topk_weights is not None:
                probs = self._as_probs(topk_idx, topk_weights, routed_of(handle).num_experts)
        except Exception as error:
            engine.refuse("dispatch", str(error), waits)

        x = hidden if scaling_factor is None else (hidden, scaling_factor)
        if handle is not None:
            return self._repeat(x, probs, handle, num_permuted_tokens, pad_multiple)
        if routing_map is not None:
            routing = DenseRouting(routing_map, None, probs)
        else:
            routing = DenseRouting(None, topk_idx, probs, topk_weights if probs is None else None)
        width = width or self._agree_on_width(routing_map)
        ids, weights = self._listed(routing, experts, (hidden.shape[0], width), waits)
        return self._route(x, ids, weights, experts, alignment, capacity)

    def _num_experts(self, per_rank: int | None, total: int | None) -> int:
        each = self.config.num_of_experts_per_rank if per_rank is None else per_rank
        if total is not None and total != each * self._size:
            raise UsageError(f"num_of_experts is {total}, but {self._size} ranks have {each} each")
        return _integer(each, "num_of_experts_per_rank") * self._size

    def _as_probs(self, topk_idx: Tensor | None, topk_weights: Tensor, experts: int) -> Tensor:
        """Give the weights as ``[tokens, experts]``. A handle's slots may be in another order."""
        engine, empty = self._ep.engine, self._framework.empty
        require(topk_idx is not None, "topk_weights needs topk_idx")
        topk = _columns(topk_weights, "topk_weights")
        tokens = topk_weights.shape[0]
        ids, weights = empty((tokens, topk), self._int32), empty((tokens, topk), self._float32)
        probs = empty((tokens, experts), self._float32)
        engine.list_routes(DenseRouting(None, topk_idx, None, topk_weights), experts, ids, weights)
        engine.spread_routes(ids, weights, probs)
        return probs

    def _known_width(
        self, routing_map: Tensor | None, topk_idx: Tensor | None, experts: int, waits: bool
    ) -> int | None:
        """The slots of a token, which must be equal on all ranks. None if they are to be agreed.

        Every slot costs time and memory, used or not. A call that may not wait for the peers and
        knows no bound has to allow for all the routes that a token could have.
        """
        if routing_map is None:
            require(topk_idx is not None, "without a handle, there must be routing_map or topk_idx")
            return _columns(topk_idx, "topk_idx")
        _columns(routing_map, "routing_map")
        bound = getattr(routing_map, "ferry_max_routes", self.max_routes)
        return None if bound is None and waits else min(bound or experts, experts, MAX_TOPK)

    def _agree_on_width(self, routing_map: Tensor) -> int:
        """Collective: the most routes that a token of any rank has."""
        engine, framework = self._ep.engine, self._framework
        try:
            most = framework.zeros((self._size, 1), self._int64)
            if routing_map.shape[0] > 0:
                most[:] = routing_map.sum(1).max()
        except Exception as error:
            engine.refuse("dispatch", f"routing_map must be bool, on the device: {error}", True)
        everyone: Tensor = engine.dispatch(
            most, self._each_rank, None, DispatchOptions(heap=False)
        ).x
        return int(min(max(1, *(routes for (routes,) in everyone.tolist())), MAX_TOPK))

    def _listed(
        self, routing: DenseRouting, experts: int, shape: tuple[int, int], waits: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The routing as ids and weights of this shape."""
        engine, empty = self._ep.engine, self._framework.empty
        try:
            weighted = routing.probs is not None or routing.topk_weights is not None
            ids = empty(shape, self._int32)
            weights = empty(shape, self._float32) if weighted else None
            engine.list_routes(routing, experts, ids, weights)
        except Exception as error:
            engine.refuse("dispatch", str(error).removeprefix("list_routes: "), waits)
        return ids, weights

    def _options(self, **options: Any) -> DispatchOptions:
        heap, num_sms = self._heap_is_asked_for, self.num_sms_dispatch_api
        return DispatchOptions(heap=heap, num_sms=num_sms, **options)

    def _route(
        self,
        x: Rows,
        ids: Tensor,
        weights: Tensor | None,
        experts: int,
        alignment: int,
        capacity: int | None,
    ) -> Permuted:
        ep, empty = self._ep, self._framework.empty
        overflow = self._framework.zeros((1,), self._int32)
        options = self._options(
            alignment=alignment,
            capacity=capacity,
            num_experts=experts,
            overflow=None if capacity is None else overflow,
        )
        got = ep.engine.dispatch(x, ids, weights, options)
        plan, local = got.plan, got.plan.local_experts
        counts, arrivals = empty((local,), self._int64), empty((1,), self._int32)
        local_map = empty((plan.arrivals, local), self._bool)
        ep.engine.map_arrivals(plan, got.counts, counts, arrivals, local_map)
        if got.host_counts is not None:  # On the host, where the caller can read them at once.
            padded = -(-np.array(got.host_counts, np.int64) // alignment) * alignment
            counts = self._host.copy_of(padded, None)

        rows, scales = got.x if isinstance(got.x, tuple) else (got.x, None)
        config = self.update_template_config(
            rows.shape[1], plan.tokens, local, use_fp8=scales is not None
        )
        routed = Routed(plan, ids, experts, alignment, got.counts, counts, overflow)
        handle = new_handle(routed, arrivals, local_map, config, ep.frameworks.paddle_group)
        return rows, got.weights, scales, counts, handle

    def _repeat(
        self, x: Rows, probs: Tensor | None, handle: Handle, rows: Any, pad_multiple: int | None
    ) -> Permuted:
        engine = self._ep.engine
        try:
            routed = routed_of(handle)
            if pad_multiple and pad_multiple != routed.alignment:
                raise UsageError(
                    f"pad_multiple is {pad_multiple}, but its dispatch had {routed.alignment}"
                )
            # A tensor is the sum of the counts, which to read would make the host wait.
            known = isinstance(rows, (int, np.integer))
            plan = routed.plan_for(int(rows), "num_permuted_tokens") if known else routed.plan
        except Exception as error:
            engine.refuse("dispatch", str(error), False)
        by_row = None if probs is None else self._probs_by_row(probs, routed, plan)
        # The rows follow the plan, so the engine raises if the ranks' handles differ.
        got = engine.dispatch(x, None, None, self._options(plan=plan))
        data, scales = got.x if isinstance(got.x, tuple) else (got.x, None)
        return data, by_row, scales, routed.padded_counts, handle

    def _probs_by_row(self, probs: Tensor, routed: Routed, plan: Any) -> Tensor | None:
        """Collective. A plan keeps its weights, so new ones are routed again, in the same order."""
        routing = DenseRouting(None, routed.ids, probs)
        ids, weights = self._listed(routing, routed.num_experts, (plan.tokens, plan.topk), False)
        options = self._options(
            alignment=routed.alignment,
            capacity=plan.rows,
            num_experts=routed.num_experts,
            overflow=routed.overflow,
        )
        placeholder = self._framework.zeros((plan.tokens, 1), self._float32)
        return self._ep.engine.dispatch(placeholder, ids, weights, options).weights

    @opaque
    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: Handle | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Give each token's unweighted sum, and the rows' ``probs`` as ``[tokens, experts]``."""
        engine, empty = self._ep.engine, self._framework.empty
        by_row = by_slot = dense = None
        try:
            routed = routed_of(handle)
            _columns(hidden, "hidden")
            plan = routed.plan_for(hidden.shape[0], "hidden")
            if probs is not None:
                self._require_vector(probs, "probs", "float32", plan.rows)
                by_row = empty((plan.rows, plan.topk), self._float32)
                by_slot = empty((plan.tokens, plan.topk), self._float32)
                dense = empty((plan.tokens, routed.num_experts), self._float32)
                engine.keep_own_slots(plan, probs, None, by_row)
        except Exception as error:
            engine.refuse("combine", str(error), False)
        options = CombineOptions(
            weighted=False,
            heap=self._heap_is_asked_for,
            num_sms=self.num_sms_combine_api,
            extra=by_row,
            extra_out=by_slot,
        )
        sums = engine.combine(hidden, plan, options)
        if dense is not None:
            engine.spread_routes(routed.ids, by_slot, dense)
        return sums, dense
