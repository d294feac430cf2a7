"""The route of a fake process group: shapes and load, with no peer and no values.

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

from ferry_ep.engines import Geometry
from ferry_ep.engines.base import Arrived, Hosted, arrived
from ferry_ep.engines.checks import Checker, Sending, Summing
from ferry_ep.engines.host_plan import HostPlan, crossings, host_copy, rows_needed
from ferry_ep.engines.outputs import Extent, allocate
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import has_values, is_capturing
from ferry_ep.groups import Group
from ferry_ep.reference import Array, Indices

_USUAL_TOPK = 8


def _echo(places: Indices, geometry: Geometry, experts: int | None) -> tuple[Indices, Indices]:
    """The arrivals' sources, and their local experts."""
    width, local = geometry.places(experts)
    source, token = crossings(places // width, geometry.ranks)
    ids = places[token] - source[:, None] * width
    ids[(ids < 0) | (ids >= local)] = -1
    kept = (ids >= 0).any(axis=1)
    return source[kept], ids[kept]


def _count(ids: Indices, local_experts: int) -> Indices:
    return np.bincount(ids[ids >= 0], minlength=local_experts)


@functools.lru_cache(maxsize=16)
def _uniform(
    geometry: Geometry, experts: int | None, tokens: int, topk: int
) -> tuple[Indices, Indices]:
    """``_echo`` for routing that cannot be read, or may not be waited for."""
    places = geometry.table_width * geometry.ranks or experts or geometry.num_experts
    return _echo(np.random.default_rng(0).integers(0, places, (tokens, topk)), geometry, experts)


def expected(
    geometry: Geometry, experts: int | None, tokens: int, topk: int
) -> tuple[Indices, int]:
    """The counts and the number of arrivals, under uniform routing."""
    ids = _uniform(geometry, experts, tokens, topk or _USUAL_TOPK)[1]
    return _count(ids, geometry.places(experts)[1]), len(ids)


def _readable(tensor: Tensor) -> bool:
    return has_values(tensor) and not is_capturing(tensor.device)


@contextmanager
def _within(operation: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{operation}: {error}") from None


class Alone(Hosted):
    transport = "fake"

    def __init__(self, members: Group, settings: dict[str, Any]) -> None:
        with _within("create"):
            super().__init__("alone", members, settings)
        local = os.environ.get("LOCAL_WORLD_SIZE", "")
        each = int(local) if local.isdecimal() and int(local) > 1 else 8
        self.nodes = tuple(rank // each for rank in range(members.size))
        self._check = Checker(None)
        self._last: dict[str, tuple[Array, Tensor]] = {}
        self._captured: dict[int, Tensor] = {}

    def _write(self, name: str, out: Tensor | None, values: Array, fill: int = 0) -> None:
        """A graph cannot capture a copy from the host, so it reuses that of its warm-up."""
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
            self._captured[id(there)] = there
        elif not same:
            there = torch.from_numpy(values.copy()).to(out.device)
            self._last[name] = values, there
        out.copy_(there)

    def _arrivals(self, call: Sending) -> tuple[Indices, Indices, Indices]:
        """Their sources, their local experts, and the counts."""
        geometry, experts, tokens = self.geometry, call.num_experts, len(call.x)
        width, local = geometry.places(experts)
        if call.capacity is not None:
            topk = _USUAL_TOPK if call.ids is None else call.ids.shape[1]
            source, ids = _uniform(geometry, experts, tokens, topk)
            while (
                rows_needed(call.layout, call.alignment, _count(ids, local), len(ids))
                > call.capacity
            ):
                kept = np.arange(len(ids)) % 8 != 0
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
        source, ids = _echo(self.places_of(routing, None, experts), geometry, experts)
        return source, ids, _count(ids, local)

    def _plan(self, call: Sending) -> HostPlan:
        source, ids, counts = self._arrivals(call)
        geometry, shape = self.geometry, (len(call.x), ids.shape[1])
        width = geometry.places(call.num_experts)[0]
        self.count_load(np.tile(np.pad(counts, (0, width - len(counts))), geometry.ranks))
        no_weights = np.zeros(0, np.float32)
        return HostPlan(
            stamp=0,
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
        self, x: Any, topk_idx: Any, topk_weights: Any, options: tuple[Any, ...]
    ) -> Arrived:
        self.require_open("dispatch")
        with _within("dispatch"):
            call = Sending(self._check, self.geometry, (x, topk_idx, topk_weights), options)
            plan = call.plan or self._plan(call)
        outputs = allocate(call.x, call.scales, Extent.of(plan), call.quantize, call.scale_layout)
        for tensor in (outputs.x, outputs.scales, outputs.weights):
            if tensor is not None:  # A NaN could end the step. Not every device can fill FP8.
                (tensor.view(torch.int8) if tensor.element_size() == 1 else tensor).zero_()
        self._write("counts", outputs.counts, plan.counts)
        if outputs.topk_idx is not None:
            self._write("topk_idx", outputs.topk_idx, plan.by_row(plan.local_ids, -1), -1)
        return arrived(outputs, plan, call.plan is not None)

    def combine(self, x: Any, plan: Any, options: tuple[Any, ...]) -> Tensor:
        self.require_open("combine")
        with _within("combine"):
            call = Summing(self._check, self.geometry, (x, plan), options, self.exact)
        out = call.out
        return (call.x.new_empty((plan.tokens, call.x.shape[1])) if out is None else out).zero_()

    def refuse(self, operation: str, reason: str, host_waits: bool) -> NoReturn:
        raise UsageError(f"{operation}: {reason}")

    def check(self, held: list[int]) -> None:
        self.require_open("check")

    def recover(self, at: int) -> int:
        self.require_open("recover")
        return at

    def count_routing(self, tensors: tuple[Any, ...], block: int) -> None:
        topk_idx, per_expert, per_rank, to_ranks, per_block = tensors
        if not _readable(topk_idx):
            return self._clear(*tensors[1:])
        ids, experts, ranks = host_copy(topk_idx), len(per_expert), self.geometry.ranks
        ids[(ids < 0) | (ids >= experts)] = -1
        rank, token = crossings(ids // -(-experts // ranks), ranks)
        mask = np.zeros((len(ids), ranks), np.bool_)
        mask[token, rank] = True
        self._write("per_expert", per_expert, _count(ids, experts))
        self._write("per_rank", per_rank, mask.sum(0))
        self._write("to_ranks", to_ranks, mask)
        by_block = np.logical_or.reduceat(mask, np.arange(0, ranks, block), axis=1)
        return self._write("per_block", per_block, by_block.sum(0))

    def describe_plan(
        self, plan: HostPlan | None, tensors: tuple[Any, ...], tokens_per_rank: int, alignment: int
    ) -> None:
        """The tables that callers take sizes from are true to the plan, and the others are zero."""
        counts, *rest, source_ends, expert_ends, totals = tensors
        if plan is None:
            return
        self._clear(*rest)
        if source_ends is not None:
            each = np.bincount(
                np.arange(plan.ranks) % len(source_ends), plan.arrived, len(source_ends)
            )
            self._write("source_ends", source_ends, each.astype(np.int64).cumsum())
        aligned = -(-plan.counts // alignment) * alignment
        ends = aligned.cumsum() - (0 if plan.layout == "rank" else aligned - plan.counts)
        self._write("expert_ends", expert_ends, ends)
        if totals is not None:
            totals.add_(counts)

    @staticmethod
    def _clear(*tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None:
                tensor.zero_()

    def keep_own_slots(self, plan: HostPlan, tensors: tuple[Any, ...]) -> None:
        self._clear(tensors[-1])

    copy_rows = weigh_rows = keep_own_slots

    def to_int8(self, tensors: tuple[Any, ...]) -> None:
        self._clear(tensors[-1])
