"""Compares weights among ranks: replicas must be equal, and different ranks' shards must not be.

The ranks exchange hashes of small samples, and never the tensors themselves.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ferry_ep.communicator import Communicator
from ferry_ep.groups import as_group

_SAMPLES = 256


def sample_of(tensors: Iterable[Tensor]) -> Tensor:
    """A few hundred values of each tensor, taken without synchronizing with the device.

    That is enough to tell apart weights that were initialized or trained separately.
    """
    # An odd stride does not stay in one column of a matrix.
    picked = [each.detach().flatten()[:: each.numel() // _SAMPLES | 1] for each in tensors]
    return torch.cat([each.float() for each in picked])


def first_mismatch(
    tensors: Mapping[str, Tensor], group: Any, *rank_and_size: int | None
) -> str | None:
    """Describe the first tensor that differs between two ranks, if any does. Collective.

    ``group`` and ``rank_and_size`` are a communicator's ``group``, ``rank`` and ``world_size``.
    """
    members = as_group(group, *rank_and_size)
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
    """Find another rank that has posted an equal sample, which suggests an overwritten shard.

    Equal samples count only if at least one of the two ranks passed ``suspect``. This is not a
    collective, so ranks may call it in any order: each posts its sample's hash in the group's
    store, and the later rank finds the earlier one's.
    """
    if ep.store is None or ep.route == "alone" or not (sample.any() and sample.isfinite().all()):
        return None
    key = f"ferry/samples/{ep.info.identity:x}/{_digest(sample)}"
    first = ep.store.compare_set(key, b"", json.dumps([ep.rank, suspect]).encode())
    rank, suspected = json.loads(first)
    return int(rank) if rank != ep.rank and (suspect or suspected) else None


def _digest(sample: Tensor) -> str:
    return hashlib.blake2b(sample.cpu().numpy().tobytes(), digest_size=16).hexdigest()
