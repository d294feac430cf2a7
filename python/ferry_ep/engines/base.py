"""What the routes in torch have in common. They stand in for the native communicator."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from ferry_ep import reference
from ferry_ep.engines import Geometry
from ferry_ep.engines.checks import choice, integer, require
from ferry_ep.engines.host_plan import HostPlan, require_known
from ferry_ep.engines.outputs import Outputs
from ferry_ep.errors import UsageError
from ferry_ep.groups import Group
from ferry_ep.reference import Array, Indices

Arrived = tuple[Any, Any, Any, Any, HostPlan, list[int] | None]


def arrived(outputs: Outputs, plan: HostPlan, replay: bool) -> Arrived:
    x = outputs.x if outputs.scales is None else (outputs.x, outputs.scales)
    counts = None if replay or plan.capacity is not None else plan.counts.tolist()
    return x, outputs.counts, outputs.weights, outputs.topk_idx, plan, counts


class Hosted:
    device_index = -1
    nodes: tuple[int, ...]
    transport: str
    identity = 0

    def __init__(self, route: str, members: Group, settings: dict[str, Any]) -> None:
        num_experts = integer(settings["num_experts"], "num_experts", 1)
        self.geometry = Geometry(route, members.rank, members.size, num_experts)
        self.exact = choice(settings["reduction"], "reduction", ("fast", "exact")) == "exact"
        self.table: Indices | None = None
        self.load = np.zeros(num_experts, np.int64)
        self.written = np.zeros(members.size, np.int64)
        self._closed = False
        self._owner = os.getpid()

    def require_open(self, operation: str) -> None:
        require(not self._closed, f"{operation}: the communicator is closed")
        require(
            os.getpid() == self._owner,
            f"{operation}: this process is a fork of the one that made the communicator",
        )

    def places_of(self, ids: Array, weights: Array | None, num_experts: int) -> Indices:
        require_known(ids, num_experts)
        return reference.places(ids, self.table, weights, self.geometry.rank)

    def count_load(self, by_place: Indices) -> None:
        experts = np.arange(len(by_place)) if self.table is None else self.table.ravel()
        known = (experts >= 0) & (experts < len(self.load))
        np.add.at(self.load, experts[known], by_place[known])

    def set_placement(self, table: list[int] | None, width: int, partial: bool) -> None:
        self.require_open("set_placement")
        if table is not None:
            require(width >= 1, "set_placement: the table has no places")
            missing = np.setdiff1d(np.arange(self.geometry.num_experts), table)
            if len(missing) and not partial:
                raise UsageError(f"set_placement: the table has no place for expert {missing[0]}")
        self.table = None if table is None else np.reshape(table, (-1, width))
        self.geometry = self.geometry._replace(table_width=width)

    def expert_load(self, reset: bool) -> list[int]:
        load: list[int] = self.load.tolist()
        if reset:
            self.load[:] = 0
        return load

    def link_bytes(self) -> tuple[list[int], list[int]]:
        return self.written.tolist(), [0] * len(self.written)

    def info(self) -> dict[str, Any]:
        self.require_open("info")
        nothing = (
            "num_sms",
            "small_batch_sms",
            "window_bytes",
            "heap_bytes",
            "heap_used",
            "host_bytes",
        )
        return dict.fromkeys(nothing, 0) | {
            "local_experts": self.geometry.places(None)[1],
            "copy_engine": "torch",
            "identity": self.identity,
        }

    def path(self, rank: int) -> tuple[int, str, int, bool]:
        return (
            self.nodes[rank],
            "self" if rank == self.geometry.rank else self.transport,
            rank,
            False,
        )

    def network(self) -> None:
        return None

    def lost(self) -> list[int]:
        return [0] * self.geometry.ranks

    def allocate(self, size: int, exposed: bool) -> None:
        return None

    def in_heap(self, address: int) -> bool:
        return False

    def join_plan(self, head: bytes, sent: Any, received: Any) -> HostPlan | None:
        return HostPlan.join(head)

    def zero_unused_rows(self, plan: HostPlan, tensors: tuple[Any, ...]) -> None:
        """A dispatch on these routes leaves them zero."""

    def close(self) -> None:
        self._closed = True

    close_if_idle = close
