"""What the ranks of a torch group hold, and whether their supposed copies are the same."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping

import torch.distributed as dist
from torch import Tensor

from ferry_ep.errors import UsageError
from ferry_ep.groups import meet

_SAMPLES = 256


def size_of(operation: str, group: dist.ProcessGroup | None) -> int:
    """``None`` is torch's default group if it has one, and else this rank alone."""
    if group is None:
        return dist.get_world_size() if dist.is_initialized() else 1
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"{operation}: {group!r} is not a torch group that this rank belongs to")
    return int(group.size())


def first_unequal(tensors: Mapping[str, Tensor], group: dist.ProcessGroup | None) -> str | None:
    """Describe a name under which two ranks hold different values. Collective.

    A sample of each tensor is enough to tell weights that were drawn or trained apart.
    """
    members = meet(group)
    if members.size == 1 or getattr(members, "fake", False):
        return None
    own = {name: _checksum(tensor) for name, tensor in tensors.items()}
    first: dict[str, tuple[int, int]] = {}
    for rank, posted in enumerate(members.all_gather(json.dumps(own).encode())):
        for name, checksum in json.loads(posted).items():
            holder, wanted = first.setdefault(name, (rank, checksum))
            if checksum != wanted:
                return f"{name} differs between the group's ranks {holder} and {rank}"
    return None


def _checksum(tensor: Tensor) -> int:
    # An odd stride does not stay in one column of a matrix.
    sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLES | 1]
    return zlib.crc32(sample.float().cpu().numpy().tobytes())
