"""What the two engines that are written in torch have in common."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ferry_ep import reference
from ferry_ep.engines.checks import TensorChecker, choice, integer, require
from ferry_ep.engines.geometry import Geometry
from ferry_ep.engines.host_plan import HostPlan, require_known
from ferry_ep.engines.interface import Guard
from ferry_ep.engines.outputs import Outputs
from ferry_ep.engines.signals import CheckedSignals
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.compiler import outside_graph
from ferry_ep.groups import Group
from ferry_ep.options import CombineOptions, DispatchOptions
from ferry_ep.reference import Array, Indices
from ferry_ep.results import Dispatched


def dispatched(outputs: Outputs, plan: HostPlan, options: DispatchOptions) -> Dispatched:
    return Dispatched(
        x=outputs.x if outputs.scales is None else (outputs.x, outputs.scales),
        counts=outputs.counts,
        weights=outputs.weights,
        topk_idx=outputs.topk_idx,
        plan=plan,
        host_counts=plan.counts.tolist() if options.host_waits else None,
    )


@dataclass(eq=False)
class _DeferredCombine:
    """The ticket of a combine. It lets go of the inputs once they have been read."""

    arguments: tuple[Any, Any, CombineOptions] | None
    guard: Guard | None


class TorchEngine(ABC):
    """An ``Engine`` that plans on the host and has no heap, no window and no stream of its own."""

    device_index = -1
    identity = 0
    nodes: tuple[int, ...]
    transport: str
    checker: TensorChecker

    def __init__(self, route: str, members: Group, settings: dict[str, Any]) -> None:
        num_experts = integer(settings["num_experts"], "num_experts", 1)
        exact = choice(settings["reduction"], "reduction", ("fast", "exact")) == "exact"
        self.geometry = Geometry(route, members.rank, members.size, num_experts, exact)
        self.table: Indices | None = None
        self.load = np.zeros(num_experts, np.int64)
        self.written = np.zeros(members.size, np.int64)
        self._timeout = settings["timeout"] or 600.0
        self._closed = False
        self._owner = os.getpid()

    @abstractmethod
    def dispatch(
        self, x: Any, topk_idx: Any, topk_weights: Any, options: DispatchOptions
    ) -> Dispatched: ...

    @abstractmethod
    def combine(self, x: Any, plan: Any, options: CombineOptions) -> Tensor: ...

    @abstractmethod
    def refuse(self, operation: str, reason: str, host_waits: bool, /) -> NoReturn: ...

    def abandon(self, operation: str, reason: str, /) -> NoReturn:
        self.refuse(operation, reason, False)

    # The halves overlap nothing. A dispatch runs whole in its send half, after which its inputs may
    # change. A combine runs whole in its receive half, before which its bias need not be ready.

    def dispatch_send(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        options: DispatchOptions,
        copy: bool,
        guard: Guard | None,
    ) -> Dispatched:
        """The ticket is the result itself."""
        return outside_graph(lambda: self.dispatch(x, topk_idx, topk_weights, options))

    def dispatch_receive(self, ticket: Dispatched, /) -> Dispatched:
        return ticket

    dispatch_reserve = dispatch_receive

    def combine_send(
        self, x: Any, plan: Any, options: CombineOptions, guard: Guard | None
    ) -> _DeferredCombine:
        try:
            self.await_signals(x, plan, options)
        except UsageError as error:
            return self.refuse_combine_send(str(error))
        options = options._replace(signals=None)
        if options.snapshot and isinstance(x, Tensor):
            x = x.clone()
        return _DeferredCombine((x, plan, options), guard)

    def await_signals(self, x: Any, plan: Any, options: CombineOptions) -> None:
        """This must come before anything reads or copies ``x``."""
        if options.signals is not None:
            signals = CheckedSignals(self.checker, options.signals, x, self.own_plan(plan))
            if self.checker.device is not None:  # A fake group reads no row.
                signals.wait(self._timeout)

    def refuse_combine_send(self, reason: str, /) -> _DeferredCombine:
        return _DeferredCombine((None, None, CombineOptions()), lambda: reason)

    def combine_receive(self, ticket: _DeferredCombine, keep_input: bool, /) -> Tensor:
        arguments, guard = ticket.arguments, ticket.guard
        ticket.arguments = ticket.guard = None
        if arguments is None:
            raise UsageError("wait: this operation has failed")

        def run() -> Tensor:
            if guard is not None and (reason := guard()) is not None:
                self.abandon("combine", reason)
            with torch.no_grad():
                return self.combine(*arguments)

        return outside_graph(run)

    def combine_release(self, ticket: _DeferredCombine, /) -> None:  # noqa: B027
        """No peer reads this rank's input where it lies, so there is nothing to wait for."""

    def require_open(self, operation: str) -> None:
        require(not self._closed, f"{operation}: the communicator is closed")
        require(
            os.getpid() == self._owner,
            f"{operation}: this process is a fork of the one that made the communicator",
        )

    def own_plan(self, plan: object) -> HostPlan:
        """Raises unless this rank can use the plan."""
        if not isinstance(plan, HostPlan):
            raise UsageError(
                f"plan is a {type(plan).__name__}, but must come from a dispatch on this route"
            )
        rank, ranks = self.geometry.rank, self.geometry.ranks
        require(
            (plan.rank, plan.ranks) == (rank, ranks),
            f"the plan was made by rank {plan.rank} of {plan.ranks}, but this is rank {rank} of "
            f"{ranks}",
        )
        return plan

    def physical_experts(self, ids: Array, weights: Array | None, num_experts: int) -> Indices:
        """For each slot, ``rank * experts per rank + local index`` of the replica that it takes."""
        require_known(ids, num_experts)
        return reference.places(ids, self.table, weights, self.geometry.rank)

    def count_load(self, rows: Indices) -> None:
        """``rows`` has a count for each physical expert of the group."""
        experts = np.arange(len(rows)) if self.table is None else self.table.ravel()
        known = (experts >= 0) & (experts < len(self.load))
        np.add.at(self.load, experts[known], rows[known])

    def set_placement(self, table: list[int] | None, width: int, partial: bool) -> None:
        self.require_open("set_placement")
        if table is not None:
            require(width >= 1, "set_placement: the table has no places")
            missing = np.setdiff1d(np.arange(self.geometry.num_experts), table)
            if len(missing) and not partial:
                raise UsageError(f"set_placement: the table has no place for expert {missing[0]}")
        self.table = None if table is None else np.reshape(table, (-1, width))
        self.geometry = self.geometry._replace(table_width=width)

    def expert_load(self, reset: bool, /) -> list[int]:
        load: list[int] = self.load.tolist()
        if reset:
            self.load[:] = 0
        return load

    def link_bytes(self) -> tuple[list[int], list[int]]:
        return self.written.tolist(), [0] * len(self.written)

    def info(self) -> dict[str, Any]:
        self.require_open("info")
        unused = (
            "num_sms",
            "small_batch_sms",
            "window_bytes",
            "heap_bytes",
            "heap_used",
            "host_bytes",
        )
        return dict.fromkeys(unused, 0) | {
            "local_experts": self.geometry.local_experts(),
            "copy_engine": "torch",
            "identity": self.identity,
        }

    def sleep(self, held: list[Any], /) -> None:
        self.require_open("sleep")

    def wake(self) -> None:
        self.require_open("wake")

    def node_of(self, rank: int, /) -> int:
        return self.nodes[rank]

    def path(self, rank: int, /) -> dict[str, Any]:
        transport = "self" if rank == self.geometry.rank else self.transport
        return {"transport": transport, "via": rank, "rdma": False}

    def network(self) -> None:
        return None

    def lost(self) -> list[int]:
        return [0] * self.geometry.ranks

    def mask(self, rank: int, /) -> None:
        """Only a fake group has masks here, and it has no rank to lose."""
        self.require_open("mask")

    def unmask(self, ranks: list[int], /) -> None:
        self.require_open("unmask")

    def masked_ranks(self, out: Any) -> None:
        out.zero_()

    def allocate(self, size: int, exposed: bool, /) -> None:
        return None

    def in_heap(self, address: int, /) -> bool:
        return False

    def join_plan(self, head: bytes, sent: Any, received: Any, /) -> HostPlan | None:
        return HostPlan.join(head)

    def copy_rows(self, plan: Any, x: Any, out: Any) -> None:
        """Copies the unused rows too."""
        rows = self.checker.any_shape(x, "x")
        self.checker.any_shape(out, "out", written=True)
        require(
            (out.shape, out.dtype) == (rows.shape, rows.dtype),
            "copy_rows: out must have the shape and the dtype of x",
        )
        out.copy_(rows)

    def zero_unused_rows(  # noqa: B027
        self, plan: HostPlan, counts: Tensor, x: Tensor, swizzled: bool = False
    ) -> None:
        """A dispatch on these engines has left them zero."""

    def close(self) -> None:
        self._closed = True

    close_if_idle = close
