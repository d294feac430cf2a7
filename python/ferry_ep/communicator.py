"""The ``Communicator``: its construction, placement, counters, recovery and end.

Its operations are in its base classes, in ``operations.py``, ``overlap.py`` and ``layer.py``.
"""

from __future__ import annotations

import atexit
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal
from weakref import WeakSet

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ferry_ep import engines, recovery
from ferry_ep._native import MAX_IN_FLIGHT
from ferry_ep.engines.geometry import Geometry
from ferry_ep.errors import Error, UsageError
from ferry_ep.frameworks import Frameworks, name_device
from ferry_ep.groups import Store, as_group
from ferry_ep.layer import NO_KERNELS, Layer
from ferry_ep.operators import registry
from ferry_ep.overlap import Overlap
from ferry_ep.placement import checked_table, default_table
from ferry_ep.recovery import Membership, Survivors
from ferry_ep.results import Info, LinkBytes, Network, Path, Tensor

Reduction = Literal["fast", "exact"]

_open: WeakSet[Communicator] = WeakSet()


@atexit.register
def _close_all() -> None:
    """A rank that left without closing would count as dead, and its last sends might be lost."""
    for communicator in list(_open):
        with suppress(Error):
            communicator.engine.close_if_idle()


def _step(operation: str, at: Any) -> int:
    if not (isinstance(at, int | np.integer) and 0 <= at < 2**63):
        raise UsageError(f"{operation}: at is {at!r}, but must be an integer of 0 or more")
    return int(at)


class Communicator(Overlap, Layer):
    """Carries tokens to the ranks that hold their experts, and the results back.

    Construction is collective, and every rank then makes the same calls in the same order.

    Args:
        group: A torch process group of any backend, a ``DeviceMesh`` (of several dimensions, the
            one named ``"ep"``), a torch ``Store`` (with ``rank`` and ``world_size``), an mpi4py
            communicator, a Paddle group, a member of ``thread_group``, or any ``Group``. ``None``
            is torch's default group if it has one, else one rank alone.
        num_experts: Experts in the whole group.
        device: ``"cuda"``, ``"cuda:N"``, ``"cpu"`` or a ``torch.device``.
        reduction: ``"fast"`` returns one row from each rank. ``"exact"`` returns every slot's
            row, and gives the same bits at every group size.
        num_sms: The SMs, or CPU threads, of a call that names none of its own.
        heap_bytes: Memory that peers can address. By default 1 GiB on CUDA, and on the CPU 4 GiB
            that are committed as they are touched. With 0, everything goes through the window.
        lazy_heap: Makes ``heap_bytes`` only a limit: the heap takes memory as tensors need it.
        staging_bytes: The most memory for large batches. By default it follows the window.
        window_bytes: Staging memory, in ``max_in_flight + 1`` equal shares. The default holds
            ``small_batch`` tokens of 7168 bf16 elements.
        max_in_flight: An operation must be finished before the one this many later begins.
            Default 3.
        small_batch: The most tokens that take the small-batch schedule. Default 128, or on one
            node of GPUs as many as it is the faster for.
        timeout: Seconds to wait for a peer. Default 600.
        masks: The group goes on without a rank that dies or is late: see ``mask``.
        node_id: In place of ``FERRY_NODE_ID``: ranks that give different ones are on different
            nodes, even on one machine.
        route: ``"portable"`` moves rows with the process group's own all-to-all. ``"auto"`` follows
            ``FERRY_ROUTE``, and otherwise does so for a device that has no native back end. With a
            fake process group, the communicator runs alone whatever this says.

    Where ``num_sms``, ``heap_bytes``, ``window_bytes``, ``max_in_flight``, ``small_batch`` or
    ``timeout`` is left out, its variable (``FERRY_NUM_SMS`` and so on) comes before the default.

    The attributes ``engine``, ``frameworks``, ``store``, ``settings``, ``timeout`` and
    ``placement``, and the methods ``begin_combine``, ``hold``, ``fuses``, ``fused_experts`` and
    ``composed_experts``, are what Ferry's own adapters and models build on. They may change between
    releases.
    """

    def __init__(
        self,
        group: Any,
        num_experts: int,
        device: Any = "cuda",
        *,
        reduction: Reduction = "fast",
        num_sms: int | None = None,
        heap_bytes: int | None = None,
        lazy_heap: bool = False,
        staging_bytes: int | None = None,
        window_bytes: int | None = None,
        max_in_flight: int | None = None,
        small_batch: int | None = None,
        timeout: float | None = None,
        masks: bool = False,
        node_id: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        route: engines.Route = "auto",
    ) -> None:
        members = as_group(group, rank, world_size)
        paddle_group: bool = getattr(members, "of_paddle", False)
        settings: dict[str, Any] = {
            "num_experts": num_experts,
            "device": name_device(device, paddle_group),
            "reduction": reduction,
            "num_sms": num_sms,
            "heap_bytes": heap_bytes,
            "lazy_heap": lazy_heap,
            "staging_bytes": staging_bytes,
            "window_bytes": window_bytes,
            "max_in_flight": max_in_flight,
            "small_batch": small_batch,
            "timeout": timeout,
            "masks": masks,
            "node_id": node_id,
        }
        self.route, refusal = engines.choose(members, settings["device"], route)
        """``"native"``, ``"portable"``, or ``"alone"`` for a fake group."""
        native = self.route == "native"
        if masks and self.route == "portable":
            refusal = refusal or "the portable route cannot mask a rank"
        self.frameworks = Frameworks(
            paddle_group,
            torch_device=None if native else settings["device"],
            follows_inputs=self.route == "alone",
        )
        """The adapters for the caller's tensors and streams."""
        self._holders = deque(maxlen=MAX_IN_FLIGHT)
        self.engine = engines.start(self.route, refusal, members, settings, self.frameworks)
        """What moves the rows."""
        _open.add(self)
        self.store: Store | None = getattr(members, "store", None)
        """The key-value store behind the group, if it has one."""
        self.placement: NDArray[np.int64] | None = None
        """The table that ``set_placement`` was last given."""
        self._drops = False
        self.origins = tuple(range(members.size))
        """Each rank's number in the group that this one was shrunk from, if any."""
        self.resume_at: int | None = None
        """The lowest ``at`` that any rank gave to the ``shrink`` that made this communicator."""
        self.rank = int(members.rank)
        self.world_size = int(members.size)
        self.nodes = tuple(self.engine.node_of(peer) for peer in range(members.size))
        """Each rank's node. Nodes are numbered in the order of their lowest ranks."""
        self.num_experts = num_experts
        self.reduction = reduction
        index = self.engine.device_index
        self.device: str = (
            settings["device"] if not native else "cpu" if index < 0 else f"cuda:{index}"
        )
        self.settings: dict[str, Any] = settings | {"device": self.device, "route": "native"}
        """The keywords that make a native communicator like this one."""
        self.timeout = self.info.timeout or timeout or 600.0
        self._why_composed = "" if self.info.gemm_engine == "wgmma" else NO_KERNELS
        self._number = registry.register(self.engine)
        self._set_geometry(0)

    def _set_geometry(self, table_width: int) -> None:
        geometry = Geometry(
            route=self.route,
            rank=self.rank,
            ranks=self.world_size,
            num_experts=int(self.num_experts),
            exact=self.reduction == "exact",
            table_width=table_width,
        )
        self._name = registry.name_of(self._number, geometry)
        self._held = geometry.local_experts()

    def check(self) -> None:
        """Wait for every operation so far, raise the error that has stuck, if any, and recover.

        Every rank must call it. It finishes any operation whose ``Pending`` was dropped. If the
        error stopped the ranks in different operations, it stays stuck until ``recover``.
        """
        self.engine.check(self._held_tickets())

    def recover(self, *, at: int) -> int:
        """Make the communicator usable again, and give the step that all ranks must resume from.

        Every rank must call it, wherever an error stopped it. It ends whatever is under way.

        Args:
            at: This rank's first step that is not known to have succeeded, in any numbering that
                the ranks share. The result is the lowest of these.
        """
        return self.engine.recover(_step("recover", at))

    def sleep(self) -> None:
        """Free the window, the heap and the link's buffers on the device, but keep their addresses.

        Every rank that is not lost must call it, with no operation in flight. It waits for the
        whole device. Heap tensors stay valid, in host memory. Until ``wake``, operations raise, and
        a replayed graph gives zero counts and NaN. A second call does nothing.
        """
        self.engine.sleep(self._held_tickets())

    def wake(self) -> None:
        """Take the memory again. Plans, graphs, the placement and the load are as they were.

        Every rank that is not lost must call it. If any finds no memory, all raise and stay asleep.
        """
        self.engine.wake()

    def lost_ranks(self) -> tuple[int, ...]:
        """The ranks that this one knows to have died, closed or gone out of reach."""
        return tuple(rank for rank, lost in enumerate(self.engine.lost()) if lost)

    def mask(self, rank: int) -> None:
        """Make every rank's later operations pass over this one. Needs ``masks=True``.

        They do so by themselves for a rank that dies or is late. A masked rank sends no tokens, and
        its experts add nothing to any sum. This waits for the operations so far.
        """
        self.engine.mask(*self._maskable("mask", [rank]))

    def unmask(self, *ranks: int) -> None:
        """Take back those of these ranks that are masked and alive.

        Every rank calls it between the same two operations, the returning ones included.
        """
        self.engine.unmask(self._maskable("unmask", ranks))

    def masked_ranks(self, out: Tensor | None = None) -> Tensor:
        """int32 ``[ranks]`` with 1 for each masked rank, filled on the current stream.

        The host does not wait, and a graph can capture it. If this rank is left out, or an error
        has stuck, every entry is 1.
        """
        self._maskable("masked_ranks", [])
        if out is None:
            framework = self.frameworks.stream_owner
            out = framework.empty((self.world_size,), framework.dtype("int32"))
        self.engine.masked_ranks(out)
        return out

    def _maskable(self, operation: str, ranks: Sequence[Any]) -> list[int]:
        if not self.settings["masks"]:
            raise UsageError(f"{operation}: the communicator was not made with masks=True")
        for rank in ranks:
            if not (isinstance(rank, int | np.integer) and 0 <= rank < self.world_size):
                raise UsageError(
                    f"{operation}: rank is {rank!r}, but the group has {self.world_size} ranks"
                )
        return [int(rank) for rank in ranks]

    def shrink(
        self, store: Store | None = None, *, at: int | None = None, timeout: float | None = None
    ) -> Communicator:
        """Agree with the other survivors on who is left, and give a communicator of just those.

        Every survivor must call it. Each keeps its experts, and the ranks keep their order:
        ``origins`` has their first numbers. Slots for experts that no survivor holds go nowhere,
        and are flagged in ``Dispatched.dropped``. This communicator is then closed.

        Args:
            store: Where they agree. By default, the store behind the group.
            at: As for ``recover``. The new communicator's ``resume_at`` is the lowest. Without it,
                this raises unless all the survivors stopped in the same operation.
            timeout: Seconds after which a rank that has not come, and is not known to be dead, is
                left out too. By default twice the communicator's, or across nodes three times
                and 2 s.
        """
        if self.route != "native":
            raise UsageError(f"shrink: the {self.route} route cannot go on without a rank")
        store = self.store if store is None else store
        if store is None:
            raise UsageError("shrink: this kind of group has no store; pass a torch Store")
        if timeout is not None and not timeout > 0:
            raise UsageError(f"shrink: timeout is {timeout!r}, but must be a positive number")
        info = self.info
        name = f"ferry/shrink/{info.identity:x}"
        # A rank that hears of the error in check() waits there for one more timeout.
        by_default = recovery.time_to_notice(self.timeout, self.nodes) + self.timeout
        survivors, step = recovery.agree_on_survivors(
            Membership(store, name, self.rank, self.world_size, self.lost_ranks),
            recovery.StopPoint(info.position, None if at is None else _step("shrink", at)),
            timeout or by_default,
        )
        smaller = survivors.form(lambda: self._for_survivors(survivors))
        smaller.resume_at = step
        self.close()
        survivors.wait_for_closes(smaller)
        return smaller

    def _for_survivors(self, survivors: Survivors) -> Communicator:
        """Collectively make a communicator like this, in which the survivors keep their experts."""
        survivors.of_paddle = self.frameworks.paddle_group
        table = (
            default_table(self.world_size, self.num_experts)
            if self.placement is None
            else self.placement
        )
        smaller = Communicator(survivors, **self.settings)
        smaller.origins = tuple(self.origins[rank] for rank in survivors.ranks)
        smaller.set_placement(table[survivors.ranks], partial=True)
        return smaller

    def set_placement(self, table: ArrayLike | None, *, partial: bool = False) -> None:
        """Say which experts each rank holds, from the next dispatch on.

        ``table`` is ``[ranks, experts per rank]`` of expert ids, with -1 for an empty entry. An
        expert may have several replicas. ``None`` restores the default. Every rank sets the same
        table. Captured graphs follow it as long as its width stays the same.

        With ``partial``, the table may leave an expert out: see ``Dispatched.dropped``.
        """
        if table is not None:
            table = checked_table(table, self.world_size, self.num_experts)
        experts = np.arange(self.num_experts)
        missing = ~np.isin(experts, experts if table is None else table)
        drops = bool(missing.any())
        entries, width = (None, 0) if table is None else (table.ravel().tolist(), table.shape[1])
        self.engine.set_placement(entries, width, partial and drops)
        self.placement, self._drops = table, drops
        self._set_geometry(width)
        self.frameworks.set_missing(missing)

    def expert_load(self, *, reset: bool = False) -> NDArray[np.int64]:
        """Rows that the whole group has routed to each expert. Every rank gets the same counts."""
        return np.array(self.engine.expert_load(reset), dtype=np.int64)

    def link_bytes(self) -> LinkBytes:
        """Bytes that this rank has moved to and from each other rank."""
        written, read = self.engine.link_bytes()
        return LinkBytes(tuple(written), tuple(read))

    def paths(self) -> tuple[Path, ...]:
        """How this rank reaches each rank."""
        return tuple(Path(**self.engine.path(peer)) for peer in range(self.world_size))

    def network(self) -> Network | None:
        """This rank's link between nodes, with its totals so far. ``None`` on one node."""
        fields = self.engine.network()
        return None if fields is None else Network(**fields)

    @property
    def local_experts(self) -> int:
        """How many experts this rank holds: the length of ``Dispatched.counts``."""
        return self.info.local_experts

    @property
    def info(self) -> Info:
        """What this communicator chose and allocated."""
        return Info(**self.engine.info(), layer=registry.last_layers.get(self.engine, ""))

    def close(self) -> None:
        """Finish this rank's operations and leave the group. Tensors and plans stay valid."""
        self.engine.close()
        self.frameworks.release(self.engine)

    def __del__(self) -> None:
        if "engine" in self.__dict__:
            self.frameworks.release(self.engine)

    def __deepcopy__(self, _: object) -> Communicator:
        """A model's copy shares its communicator, as any layers may."""
        return self

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"Communicator(rank={self.rank}, world_size={self.world_size}, "
            f"num_experts={self.num_experts}, device={self.device!r}, reduction={self.reduction!r})"
        )
