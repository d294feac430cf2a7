"""The engine for torch's fake process group. It gives shapes and counts, but no rows' values.

Each peer is taken to send this rank what this rank sends it. So as much arrives as leaves, even if
a router that was fed nonsense sends every token to one rank.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ferry_ep.engines.base import TorchEngine, dispatched
from ferry_ep.engines.checks import CheckedCombine, CheckedDispatch, TensorChecker
from ferry_ep.engines.geometry import Geometry
from ferry_ep.engines.host_plan import HostPlan, host_copy, rows_needed, sent_rows
from ferry_ep.engines.outputs import Extent, allocate
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import has_values, is_capturing, writing_to
from ferry_ep.groups import Group
from ferry_ep.options import CombineOptions, DispatchOptions, PlanTables, RoutingTables
from ferry_ep.reference import Array, Indices
from ferry_ep.results import Dispatched

_USUAL_TOPK = 8


def _mirror(physical: Indices, geometry: Geometry, experts: int | None) -> tuple[Indices, Indices]:
    """From the physical experts of this rank's slots, the arrivals' sources and local experts."""
    width, local = geometry.experts_per_rank(experts), geometry.local_experts(experts)
    source, token = sent_rows(physical // width, geometry.ranks)
    ids = physical[token] - source[:, None] * width
    ids[(ids < 0) | (ids >= local)] = -1
    kept = (ids >= 0).any(axis=1)
    return source[kept], ids[kept]


def _count(ids: Indices, local_experts: int) -> Indices:
    return np.bincount(ids[ids >= 0], minlength=local_experts)


@functools.lru_cache(maxsize=16)
def _uniform(
    geometry: Geometry, experts: int | None, tokens: int, topk: int
) -> tuple[Indices, Indices]:
    """``_mirror`` of a random routing, for one that has no values or must not be waited for."""
    physical = geometry.table_width * geometry.ranks or experts or geometry.num_experts
    return _mirror(
        np.random.default_rng(0).integers(0, physical, (tokens, topk)), geometry, experts
    )


def expected_load(
    geometry: Geometry, experts: int | None, tokens: int, topk: int
) -> tuple[Indices, int]:
    """The counts and the number of arrivals, under uniform routing."""
    ids = _uniform(geometry, experts, tokens, topk or _USUAL_TOPK)[1]
    return _count(ids, geometry.local_experts(experts)), len(ids)


def _readable(tensor: Tensor) -> bool:
    return has_values(tensor) and not is_capturing(tensor.device)


@contextmanager
def _errors_of(operation: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{operation}: {error}") from None


class FakeEngine(TorchEngine):
    transport = "fake"
    checker = TensorChecker(None)

    def __init__(self, members: Group, settings: dict[str, Any]) -> None:
        with _errors_of("create"):
            super().__init__("alone", members, settings)
        local = os.environ.get("LOCAL_WORLD_SIZE", "")
        each = int(local) if local.isdecimal() and int(local) > 1 else 8
        self.nodes = tuple(rank // each for rank in range(members.size))
        self._last: dict[str, tuple[Array, Tensor]] = {}
        self._captured: dict[int, Tensor] = {}

    def _write(self, name: str, out: Tensor | None, values: Array, fill: int = 0) -> None:
        """Copy ``values`` into ``out``.

        A CUDA graph cannot capture a copy from the host. It takes the device's copy from the last
        eager call with this ``name`` if the values are the same, and otherwise writes ``fill``.
        """
        if out is None or not has_values(out):
            return
        earlier, there = self._last.get(name, (None, out))
        same = (
            earlier is not None and there.device == out.device and np.array_equal(earlier, values)
        )
        if is_capturing(out.device):
            if not same:
                out.fill_(fill)
                return
            self._captured[id(there)] = there  # Every replay reads it.
        elif not same:
            there = torch.from_numpy(values.copy()).to(out.device)
            self._last[name] = values, there
        out.copy_(there)

    def _arrivals(self, call: CheckedDispatch) -> tuple[Indices, Indices, Indices]:
        """Gives the arrivals' sources, their local experts, and each local expert's count."""
        geometry, experts, tokens = self.geometry, call.num_experts, len(call.x)
        width, local = geometry.experts_per_rank(experts), geometry.local_experts(experts)
        if call.capacity is not None or not has_values(call.x):
            topk = _USUAL_TOPK if call.ids is None else call.ids.shape[1]
            source, ids = _uniform(geometry, experts, tokens, topk)
            while call.capacity is not None and (
                rows_needed(call.layout, call.alignment, _count(ids, local), len(ids))
                > call.capacity
            ):
                kept = np.arange(len(ids)) % 8 != 0  # Drop an eighth, until the rest fits.
                source, ids = source[kept], ids[kept]
            return source, ids if call.ids is not None else ids[:, :0], _count(ids, local)
        if call.ids is None:
            source = np.nonzero(host_copy(call.rules.to_ranks).T)[0]
            slots = np.zeros(width * geometry.ranks, np.int64)
            if call.rules.counts is not None:
                slots[:experts] = host_copy(call.rules.counts)
            return (
                source,
                np.zeros((len(source), 0), np.int64),
                slots.reshape(-1, width).sum(0)[:local],
            )
        routing = host_copy(call.ids)
        if call.rules.to_ranks is not None:
            routing[(routing < 0) | (routing >= experts)] = -1
        source, ids = _mirror(self.physical_experts(routing, None, experts), geometry, experts)
        return source, ids, _count(ids, local)

    def _plan(self, call: CheckedDispatch) -> HostPlan:
        source, ids, counts = self._arrivals(call)
        geometry, shape = self.geometry, (len(call.x), ids.shape[1])
        width = geometry.experts_per_rank(call.num_experts)
        self.count_load(np.tile(np.pad(counts, (0, width - len(counts))), geometry.ranks))
        no_weights = np.zeros(0, np.float32)
        return HostPlan(
            dispatch_id=0,
            rank=geometry.rank,
            ranks=geometry.ranks,
            layout=call.layout,
            alignment=call.alignment,
            capacity=call.capacity,
            has_weights=call.weights is not None,
            wide_ids=call.ids is not None and call.ids.dtype == torch.int64,
            to_rank=np.full(shape, -1),
            weights=no_weights,
            arrived=np.bincount(source, minlength=geometry.ranks),
            local_ids=ids,
            local_weights=no_weights,
            counts=counts,
        )

    def dispatch(
        self, x: Any, topk_idx: Any, topk_weights: Any, options: DispatchOptions
    ) -> Dispatched:
        self.require_open("dispatch")
        with _errors_of("dispatch"):
            call = CheckedDispatch(self.checker, self.geometry, x, topk_idx, topk_weights, options)
            plan = self._plan(call) if call.plan is None else self.own_plan(call.plan)
        outputs = allocate(call.x, call.scales, Extent.of(plan), call.quantize, call.scale_layout)
        for tensor in (outputs.x, outputs.scales, outputs.weights):
            # A stray NaN could end the caller's step. Not every device can fill an FP8 tensor.
            if tensor is not None:
                (tensor.view(torch.int8) if tensor.element_size() == 1 else tensor).zero_()
        self._write("counts", outputs.counts, plan.counts)
        if outputs.topk_idx is not None:
            self._write("topk_idx", outputs.topk_idx, plan.by_row(plan.local_ids, -1), -1)
        return dispatched(outputs, plan, options)

    def combine(self, x: Any, plan: Any, options: CombineOptions) -> Tensor:
        self.require_open("combine")
        with _errors_of("combine"):
            self.await_signals(x, plan, options)
            call = CheckedCombine(self.checker, self.geometry, x, plan, options)
            self.own_plan(plan)
        self._clear(options.extra_out)
        if call.out is None:
            return call.x.new_empty((plan.tokens, call.x.shape[1])).zero_()
        with writing_to(call.out):
            return call.out.zero_()

    def refuse(self, operation: str, reason: str, host_waits: bool, /) -> NoReturn:
        raise UsageError(f"{operation}: {reason}")

    def check(self, held: list[Any], /) -> None:
        self.require_open("check")

    def recover(self, at: int, /) -> int:
        self.require_open("recover")
        return at

    def count_routing(self, topk_idx: Tensor, outputs: RoutingTables, block: int) -> None:
        if not _readable(topk_idx):
            return self._clear(*outputs)
        ids, experts, ranks = host_copy(topk_idx), len(outputs.per_expert), self.geometry.ranks
        ids[(ids < 0) | (ids >= experts)] = -1
        rank, token = sent_rows(ids // -(-experts // ranks), ranks)
        mask = np.zeros((len(ids), ranks), np.bool_)
        mask[token, rank] = True
        self._write("per_expert", outputs.per_expert, _count(ids, experts))
        self._write("per_rank", outputs.per_rank, mask.sum(0))
        self._write("to_ranks", outputs.to_ranks, mask)
        by_block = np.logical_or.reduceat(mask, np.arange(0, ranks, block), axis=1)
        return self._write("per_block", outputs.per_block, by_block.sum(0))

    def describe_plan(
        self,
        plan: HostPlan | None,
        counts: Tensor,
        outputs: PlanTables,
        tokens_per_rank: int,
        alignment: int,
    ) -> None:
        """The tables that callers take sizes from are true to the plan, and the others are zero."""
        if plan is None:  # Its tensors have no values.
            return
        self._clear(
            outputs.tokens, outputs.sources, outputs.slot_rows, outputs.row_tokens, outputs.runs
        )
        source_ends = outputs.source_ends
        if source_ends is not None:
            each = np.bincount(
                np.arange(plan.ranks) % len(source_ends), plan.arrived, len(source_ends)
            )
            self._write("source_ends", source_ends, each.astype(np.int64).cumsum())
        aligned = -(-plan.counts // alignment) * alignment
        ends = aligned.cumsum() - (0 if plan.layout == "rank" else aligned - plan.counts)
        self._write("expert_ends", outputs.expert_ends, ends)
        if outputs.totals is not None:
            outputs.totals.add_(counts)

    @staticmethod
    def _clear(*tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None:
                tensor.zero_()

    def keep_own_slots(
        self, plan: HostPlan | None, values: Tensor, topk_idx: Tensor | None, out: Tensor
    ) -> None:
        self._clear(out)

    def _lacks(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError("a fake group takes no dense routing")

    list_routes = spread_routes = map_arrivals = _lacks

    def gather_slots(self, plan: HostPlan, *tensors: Any) -> None:
        """There are no values to copy."""

    def to_int8(self, x: Tensor, counts: Tensor, scales: Tensor, out: Tensor) -> None:
        self._clear(out)

    def weigh_rows(
        self,
        plan: HostPlan,
        counts: Tensor,
        x: Tensor,
        weights: Tensor,
        others: Tensor | None,
        dots: Tensor | None,
    ) -> None:
        self._clear(dots)
