"""Finds the torch process groups that reduce gradients and write checkpoints."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ferry_ep.communicator import Communicator
from ferry_ep.errors import UsageError

Ranks = dist.ProcessGroup | DeviceMesh | None
_replicas: WeakKeyDictionary[Communicator, dist.ProcessGroup] = WeakKeyDictionary()


def group_of(operation: str, ranks: Ranks) -> tuple[dist.ProcessGroup | None, int]:
    """A group and its size. ``None`` is torch's default group if it has one, else this rank."""
    everyone = dist.get_world_size() if dist.is_initialized() else 1
    group: Any = ranks
    if isinstance(ranks, DeviceMesh):
        group = None if ranks.size() == everyone else ranks._flatten().get_group()
    if group is None:
        return None, everyone
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            f"{operation}: {group!r} is not a torch group or mesh that this rank belongs to"
        )
    return group, int(group.size())


def replicas_of(ep: Communicator) -> dist.ProcessGroup:
    """The ranks of torch's default group with this one's experts. All of them must call it."""
    if ep not in _replicas:
        ep_ranks = [0] * dist.get_world_size()
        dist.all_gather_object(ep_ranks, ep.rank)
        alike = [
            [rank for rank, ep_rank in enumerate(ep_ranks) if ep_rank == wanted]
            for wanted in sorted(set(ep_ranks))
        ]
        _replicas[ep], _ = dist.new_subgroups_by_enumeration(alike)  # type: ignore[no-untyped-call]
    return _replicas[ep]
