"""Adapts each framework's process group. To start, Ferry needs only an all-gather of bytes."""

from __future__ import annotations

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from ferry_ep.errors import PeerError, UsageError


@runtime_checkable
class Group(Protocol):
    """Anything with these members can stand as a communicator's group."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather(self, data: bytes, /) -> Sequence[bytes]:
        """Return every rank's ``data``, in rank order. All have the same length."""


class AbortableGroup(ABC):
    """A ``Group`` that may learn, while a communicator is being made, that this cannot succeed."""

    @abstractmethod
    def poll(self) -> None:
        """Is called again and again while the constructor waits, and ends that by raising."""


class Store(Protocol):
    """The part of ``torch.distributed.Store`` that a recovery needs."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...

    def check(self, keys: list[str], /) -> bool: ...

    def compare_set(self, key: str, expected: bytes, desired: bytes, /) -> bytes:
        """Ferry passes an empty ``expected``: set the key unless it is set already."""


@dataclass(frozen=True)
class _Members:
    """A ``Group``, with what else is known about the framework's group that it came from."""

    rank: int
    size: int
    gather: Callable[[bytes], Sequence[bytes]]
    store: Store | None = None
    of_paddle: bool = False
    process_group: Any = None
    fake: bool = False
    refusal: str | None = None
    """Why this rank cannot go on. It still joins the all-gather, so that all of them raise."""

    def all_gather(self, data: bytes, /) -> Sequence[bytes]:
        return self.gather(data)


class _MemoryStore:
    """A ``Store`` for threads. It needs no lock, because each dict operation is atomic."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes, /) -> None:
        self._values[key] = value

    def get(self, key: str, /) -> bytes:
        return self._values[key]

    def check(self, keys: list[str], /) -> bool:
        return all(key in self._values for key in keys)

    def compare_set(self, key: str, _: bytes, desired: bytes, /) -> bytes:
        return self._values.setdefault(key, desired)


def thread_group(size: int, timeout: float = 600.0) -> list[Group]:
    """Make a group for ``size`` threads of this process. Give each thread one member."""
    if size < 1:
        raise UsageError(f"thread_group: size is {size}, but must be at least 1")
    posted = [b""] * size
    store = _MemoryStore()
    barrier = threading.Barrier(size, timeout=timeout)

    def member(rank: int) -> Group:
        def gather(data: bytes) -> list[bytes]:
            posted[rank] = data
            try:
                barrier.wait()
                everyone = list(posted)
                barrier.wait()
            except threading.BrokenBarrierError:
                raise PeerError(
                    f"create: not all {size} threads made their communicator within {timeout:g} s"
                ) from None
            return everyone

        return _Members(rank, size, gather, store)

    return [member(rank) for rank in range(size)]


def _through_process_group(dist: Any, group: Any) -> Group:
    """Uses the group's own methods: ``dist.get_rank`` knows only registered groups."""

    def gather(data: bytes) -> list[bytes]:
        everyone = [b""] * group.size()
        # Given as a keyword, the group is looked up in torch's registry when the call fails.
        dist.all_gather_object(everyone, data, group)
        return everyone

    # Older versions of torch give the fake back end no name.
    fake_type = sys.modules["torch._C._distributed_c10d"].FakeProcessGroup
    fake = any(isinstance(group._get_backend(each), fake_type) for each in group._device_types)
    store = _store_of(dist, group)
    return _Members(group.rank(), group.size(), gather, store, process_group=group, fake=fake)


def _store_of(dist: Any, group: Any) -> Store | None:
    """The store through which the group's own back ends met, which every member reaches."""
    store: Store | None = group.get_group_store() if hasattr(group, "get_group_store") else None
    if store is None:  # torch 2.4 keeps it only in the registry.
        _, store = dist.distributed_c10d._world.pg_map.get(group, (None, None))
    return store


def backend_name(group: Any, device: Any) -> str:
    """The group's back end for a torch device. Raises a ``RuntimeError`` if it has none."""
    # A group that is implemented in Python has no back ends, and is its own.
    return str((group._get_backend(device) if group._device_types else group).name())


def is_paddle_group(group: object) -> bool:
    module = sys.modules.get("paddle.distributed.communication.group")
    return module is not None and isinstance(group, module.Group) and group.rank >= 0


def _through_paddle(group: Any) -> Group:
    def gather(data: bytes) -> list[bytes]:
        if group.world_size == 1:  # Paddle refuses a collective of one.
            return [data]
        everyone: list[bytes] = []
        sys.modules["paddle.distributed"].all_gather_object(everyone, data, group)
        return everyone

    return _Members(group.rank, group.world_size, gather, of_paddle=True)


def _through_store(store: Any, rank: int | None, size: int | None) -> Group:
    if rank is None or size is None:
        raise UsageError("create: a Store knows no ranks; pass rank= and world_size= with it")

    def gather(data: bytes) -> list[bytes]:
        # Each rank counts its own all-gathers, so one store serves any number of communicators.
        number = store.add(f"ferry/{size}/meetings/{rank}", 1)
        store.set(f"ferry/{size}/{number}/{rank}", data)
        return [bytes(store.get(f"ferry/{size}/{number}/{peer}")) for peer in range(size)]

    return _Members(rank, size, gather, store)


def as_group(group: Any, rank: int | None = None, size: int | None = None) -> Group:
    """Adapt whatever the user passed as a group. Imports no framework."""
    members = _adapt(group, rank, size)
    if rank in (None, members.rank) and size in (None, members.size):
        return members
    given = f"rank is {rank!r}" if size in (None, members.size) else f"world_size is {size!r}"
    refusal = (
        f"{given}, but the group has this as rank {members.rank} of {members.size}. Pass the "
        "group that is meant: only a Store needs rank= and world_size="
    )
    if not isinstance(members, _Members):
        members = _Members(members.rank, members.size, members.all_gather)
    if members.fake:
        raise UsageError(f"create: {refusal}")
    return replace(members, refusal=refusal)


def _experts_group(mesh: Any) -> Any:
    if mesh.ndim > 1 and "ep" not in (mesh.mesh_dim_names or ()):
        raise UsageError(
            f"create: the mesh has the dimensions {mesh.mesh_dim_names or mesh.shape}. Name the "
            'one that the experts are spread over "ep", or pass that one alone'
        )
    return mesh.get_group("ep" if mesh.ndim > 1 else 0)


def _adapt(group: Any, rank: int | None, size: int | None) -> Group:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available():
        if isinstance(group, dist.Store):
            return _through_store(group, rank, size)
        if isinstance(group, dist.DeviceMesh):
            group = _experts_group(group)
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        if isinstance(group, dist.ProcessGroup):
            return _through_process_group(dist, group)
    if is_paddle_group(group):
        return _through_paddle(group)
    if group is None:
        return _Members(0, 1, lambda data: [data])
    if hasattr(group, "Get_rank"):
        return _Members(group.Get_rank(), group.Get_size(), group.allgather)
    if isinstance(group, Group):
        return group
    raise UsageError(
        f"create: group is {group!r}, but must be a torch or Paddle group that this rank belongs "
        "to, a torch DeviceMesh or Store, an mpi4py communicator or a ferry_ep.Group"
    )
