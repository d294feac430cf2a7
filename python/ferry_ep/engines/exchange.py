"""The portable route's protocol: ranks agree on an operation before any row moves."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ferry_ep.engines.arithmetic import as_bytes
from ferry_ep.engines.host_plan import host_copy
from ferry_ep.errors import PeerError, UsageError
from ferry_ep.reference import Array, Indices

_HEADER_BYTES = 768
_LONGEST_REASON = _HEADER_BYTES - 64


class Header(NamedTuple):
    """What each rank tells all the others at the start of an operation."""

    operation: str
    shape: dict[str, Any]
    """What must be the same on every rank."""
    capacity: int | None = None
    """This may differ between ranks. In ``recover`` it holds the rank's step."""
    refusal: str | None = None
    """What is wrong with this rank's arguments, if anything."""


class Exchange:
    """The all-to-alls of one process group."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device
        self.ranks = int(group.size())

    def rows(self, rows: Tensor, sent: Indices, received: Indices, spare: int = 0) -> Tensor:
        """Send each rank its run of ``rows``. The result ends with ``spare`` rows of zeros."""
        count = int(received.sum())
        result = rows.new_empty((count + spare, rows.shape[1]))
        as_bytes(result[count:]).zero_()
        if rows.shape[1] == 0:
            return result
        try:
            dist.all_to_all_single(
                as_bytes(result[:count]),
                as_bytes(rows),
                received.tolist(),
                sent.tolist(),
                self._group,
            )
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise PeerError(f"the process group's all-to-all failed: {error}") from error
        return result

    def arrays(
        self, rows: Array, sent: Indices | None = None, received: Indices | None = None
    ) -> Array:
        """As ``rows``, for an array on the host. By default each rank gets one row."""
        one = np.ones(self.ranks, np.int64)
        there = torch.from_numpy(np.array(rows, order="C")).to(self._device)
        return host_copy(
            self.rows(there, one if sent is None else sent, one if received is None else received)
        )

    def agree(self, header: Header) -> list[Header]:
        """Give every rank's header, or raise the same error on all of them."""
        if header.refusal is not None:
            reason = header.refusal[:_HEADER_BYTES]
            while len(json.dumps(reason)) > _LONGEST_REASON:
                reason = reason[:-1]
            header = Header(header.operation, {}, None, reason)
        text = json.dumps(header).encode().ljust(_HEADER_BYTES)
        posted = self.arrays(np.tile(np.frombuffer(text, np.int8), (self.ranks, 1)))
        everyone = [self._read(rank, row.tobytes()) for rank, row in enumerate(posted)]
        require_alike(header.operation, everyone)
        return everyone

    @staticmethod
    def _read(rank: int, text: bytes) -> Header:
        try:
            return Header(*json.loads(text))
        except (TypeError, ValueError):
            raise PeerError(
                f"rank {rank} is out of step: it is in another collective of the group"
            ) from None


def require_alike(operation: str, everyone: list[Header]) -> None:
    """Raise unless all ranks are in the same operation, with good arguments of the same shape."""
    first = everyone[0]
    for rank, theirs in enumerate(everyone):
        if theirs.operation != first.operation:
            raise PeerError(
                f"{operation}: the ranks are out of step: rank {rank} is in {theirs.operation}, "
                f"but rank 0 is in {first.operation}"
            )
    for rank, theirs in enumerate(everyone):
        if theirs.refusal is not None:
            raise UsageError(f"{operation}: on rank {rank}, {theirs.refusal}")
    for rank, theirs in enumerate(everyone):
        for name, value in first.shape.items():
            if theirs.shape.get(name) != value:
                raise UsageError(
                    f"{operation}: {name} is {theirs.shape.get(name)} on rank {rank}, but {value} "
                    "on rank 0. It must be the same on every rank"
                )
