"""Whether the ranks' supposed copies are the same, and their supposed shards are not."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ferry_ep.communicator import Communicator
from ferry_ep.groups import meet

_SAMPLES = 256


def sample_of(tensors: Iterable[Tensor]) -> Tensor:
    """Enough to tell weights that were drawn or trained apart. The host does not wait for it."""
    # An odd stride does not stay in one column of a matrix.
    picked = [each.detach().flatten()[:: each.numel() // _SAMPLES | 1] for each in tensors]
    return torch.cat([each.float() for each in picked])


def first_mismatch(
    tensors: Mapping[str, Tensor], group: Any, *rank_and_size: int | None
) -> str | None:
    """Describe a name under which two ranks hold different values. Collective.

    ``group`` and ``place`` are a communicator's ``group``, ``rank`` and ``world_size``.
    """
    members = meet(group, *rank_and_size)
    if members.size == 1 or getattr(members, "fake", False):
        return None
    own = {name: _digest(sample_of([tensor])) for name, tensor in tensors.items()}
    first: dict[str, tuple[int, str]] = {}
    for rank, posted in enumerate(members.all_gather(json.dumps(own).encode())):
        for name, digest in json.loads(posted).items():
            holder, wanted = first.setdefault(name, (rank, digest))
            if digest != wanted:
                return f"{name} differs between the group's ranks {holder} and {rank}"
    return None


def rank_with_same_sample(ep: Communicator, sample: Tensor, *, suspect: bool = True) -> int | None:
    """Another rank that has shown the same sample, if it or this one held it ``suspect``.

    No rank waits for another, so the program's order of calls plays no part: each leaves its
    sample in the group's store, and the later of two twins finds the earlier.
    """
    if ep._store is None or ep.route == "alone" or not (sample.any() and sample.isfinite().all()):
        return None
    key = f"ferry/samples/{ep.info.identity:x}/{_digest(sample)}"
    first = ep._store.compare_set(key, b"", json.dumps([ep.rank, suspect]).encode())
    rank, suspected = json.loads(first)
    return int(rank) if rank != ep.rank and (suspect or suspected) else None


def _digest(sample: Tensor) -> str:
    return hashlib.blake2b(sample.cpu().numpy().tobytes(), digest_size=16).hexdigest()
