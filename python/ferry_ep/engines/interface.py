"""The interface between a ``Communicator`` and the engine that moves its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from ferry_ep.frameworks.base import Heap
from ferry_ep.options import (
    CombineOptions,
    DenseRouting,
    DispatchOptions,
    PlanTables,
    RoutingTables,
    Rows,
)
from ferry_ep.results import Dispatched, Tensor

EnginePlan = Any
"""The engine's own kind of ``Plan``. ``operators.engine_plan`` gives it for any plan."""
Ticket = Any
"""Stands for an operation between its halves. It is hashable, and only its engine can read it."""
Guard = Callable[[], str | None]
"""Is called before a receive half. If an input has been edited, it gives the error's text."""


class Engine(Heap, Protocol):
    """``_native.Communicator``, ``PortableEngine`` and ``FakeEngine`` have these members.

    An engine checks its arguments itself, and one rank's bad argument raises on every rank. It
    knows nothing of autograd or of the compiler.
    """

    @property
    def device_index(self) -> int:
        """The GPU on whose streams the engine runs its kernels, or -1 if it has no such GPU."""

    # The collective operations.

    def dispatch(
        self, x: Rows, topk_idx: Tensor, topk_weights: Tensor, options: DispatchOptions
    ) -> Dispatched:
        """The result's ``dropped`` is None, and its unused rows may hold anything."""

    def dispatch_send(
        self,
        x: Rows,
        topk_idx: Tensor,
        topk_weights: Tensor,
        options: DispatchOptions,
        copy: bool,
        guard: Guard | None,
    ) -> Ticket:
        """With ``copy``, ``x`` is copied if the receive half would read it."""

    def dispatch_reserve(self, ticket: Ticket, /) -> Dispatched:
        """Allocate the outputs that the receive half will fill."""

    def dispatch_receive(self, ticket: Ticket, /) -> Dispatched: ...

    def combine(self, x: Tensor, plan: EnginePlan, options: CombineOptions) -> Tensor: ...

    def combine_send(
        self, x: Tensor, plan: EnginePlan, options: CombineOptions, guard: Guard | None
    ) -> Ticket: ...

    def combine_receive(self, ticket: Ticket, keep_input: bool, /) -> Tensor:
        """With ``keep_input``, peers may go on reading ``x`` until ``combine_release``."""

    def combine_release(self, ticket: Ticket, /) -> None: ...

    def refuse(self, operation: str, reason: str, host_waits: bool, /) -> NoReturn:
        """Fail an operation on every rank, in place of beginning it."""

    def refuse_combine_send(self, reason: str, /) -> Ticket:
        """As ``refuse``, but in the half of a combine in which the peers exchange their headers."""

    def abandon(self, operation: str, reason: str, /) -> NoReturn:
        """Fail on every rank, because of an operation that has begun already."""

    # The local kernels, which involve no other rank. ``tables.py`` documents those that it offers.

    def count_routing(self, topk_idx: Tensor, outputs: RoutingTables, block: int) -> None: ...

    def describe_plan(
        self,
        plan: EnginePlan,
        counts: Tensor,
        outputs: PlanTables,
        tokens_per_rank: int,
        alignment: int,
    ) -> None: ...

    def keep_own_slots(
        self, plan: EnginePlan, values: Tensor, topk_idx: Tensor | None, out: Tensor
    ) -> None: ...

    def list_routes(
        self, routing: DenseRouting, num_experts: int, ids: Tensor, weights: Tensor | None
    ) -> None: ...

    def spread_routes(self, topk_idx: Tensor, values: Tensor, out: Tensor) -> None: ...

    def map_arrivals(
        self,
        plan: EnginePlan,
        counts: Tensor,
        padded_counts: Tensor,
        arrivals: Tensor,
        local_map: Tensor,
    ) -> None: ...

    def gather_slots(
        self,
        plan: EnginePlan,
        x: Tensor,
        tokens: Tensor,
        slot_rows: Tensor,
        fillers: Tensor,
        out: Tensor,
        tokens_per_rank: int,
    ) -> None: ...

    def copy_rows(self, plan: EnginePlan, x: Tensor, out: Tensor) -> None: ...

    def to_int8(self, x: Tensor, counts: Tensor, scales: Tensor, out: Tensor) -> None: ...

    def weigh_rows(
        self,
        plan: EnginePlan,
        counts: Tensor,
        x: Tensor,
        weights: Tensor,
        others: Tensor | None,
        dots: Tensor | None,
    ) -> None:
        """Scale each used row of ``x`` by its weight, for combine's backward pass.

        If ``dots`` is given, it first gets each row's dot product with that row of ``others``.
        """

    def zero_unused_rows(
        self, plan: EnginePlan, counts: Tensor, x: Tensor, swizzled: bool = False
    ) -> None:
        """Clear the rows of a dispatch's output that its capacity left spare."""

    # Plans, placement and counters.

    def join_plan(self, head: bytes, sent: Tensor, received: Tensor, /) -> EnginePlan | None:
        """The inverse of a plan's ``parts``, or None if they are another kind of engine's."""

    def in_heap(self, address: int, /) -> bool: ...

    def set_placement(self, table: list[int] | None, width: int, partial: bool) -> None:
        """``table`` is flat, with ``width`` entries for each rank."""

    def expert_load(self, reset: bool, /) -> list[int]: ...

    def link_bytes(self) -> tuple[list[int], list[int]]:
        """The bytes written to each rank, and those read from each."""

    def info(self) -> dict[str, Any]:
        """The fields of an ``Info``."""

    def node_of(self, rank: int, /) -> int: ...

    def path(self, rank: int, /) -> dict[str, Any]:
        """The fields of a ``Path``."""

    def network(self) -> dict[str, Any] | None:
        """The fields of a ``Network``, if there is one."""

    # Errors, and the end.

    def lost(self) -> list[int]:
        """For each rank, 1 if it is known to be gone, and otherwise 0."""

    def mask(self, rank: int, /) -> None: ...

    def unmask(self, ranks: list[int], /) -> None: ...

    def masked_ranks(self, out: Tensor) -> None: ...

    def check(self, held: list[Ticket], /) -> None:
        """``held`` has the operations that the caller may still wait for."""

    def recover(self, at: int, /) -> int: ...

    def sleep(self, held: list[Ticket], /) -> None:
        """``held`` is as for ``check``. An engine with no memory of its own does nothing."""

    def wake(self) -> None: ...

    def close(self) -> None: ...

    def close_if_idle(self) -> None:
        """Close unless a thread is inside a call. At exit, that thread may never come out."""
