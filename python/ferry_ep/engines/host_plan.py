"""The plan of a route in torch. It is made on the host, which asks little of a device."""

from __future__ import annotations

import io
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferry_ep.errors import UsageError
from ferry_ep.plans import Plan
from ferry_ep.reference import Array, Indices, expert_rows

_MAGIC = b"host"


def host_copy(tensor: Any) -> Array:
    return np.array(tensor.cpu().numpy())


def require_known(ids: Array, num_experts: int) -> None:
    wrong = np.argwhere((ids < -1) | (ids >= num_experts))
    if len(wrong):
        token, slot = wrong[0]
        raise UsageError(
            f"token {token} has the expert {ids[token, slot]} in slot {slot}, but ids must be from "
            f"0 to {num_experts - 1}, or -1 for an unused slot"
        )


def planned_slots(given: Array, dispatched: Indices) -> Indices:
    """The slot in which each token was ``dispatched`` to each expert that combine is ``given``.

    It is -1 for a negative id. Where a token repeats an expert, the slots that have moved are
    paired in order.
    """
    slots = np.where(given < 0, -1, np.arange(given.shape[1]))
    moved = given != dispatched
    free = moved.copy()
    for slot in range(given.shape[1]):
        tokens = np.flatnonzero(moved[:, slot] & (given[:, slot] >= 0))
        matches = free[tokens] & (dispatched[tokens] == given[tokens, slot, None])
        for token in tokens[~matches.any(axis=1)]:
            raise UsageError(
                f"token {token} has expert id {given[token, slot]} in slot {slot}, but its "
                "dispatch has no such row. Pass the ids of that dispatch, in any order, with -1 "
                "for those to leave out"
            )
        slots[tokens, slot] = matches.argmax(axis=1)
        free[tokens, slots[tokens, slot]] = False
    return slots


def crossings(to_rank: Indices, ranks: int) -> tuple[Indices, Indices]:
    """The rank and the token of each row that is sent, in that order."""
    tokens = len(to_rank)
    wanted = np.zeros((ranks + 1, tokens), np.bool_)  # The last is for unused slots.
    wanted[to_rank, np.arange(tokens)[:, None]] = True
    rank, token = np.nonzero(wanted[:ranks])
    return rank, token


def rows_needed(layout: str, alignment: int, counts: Indices, arrivals: int) -> int:
    """What a capacity has to cover."""
    if layout == "masked":
        return int(counts.max(initial=0))
    return arrivals if layout == "rank" else int((-(-counts // alignment) * alignment).sum())


@dataclass(eq=False)
class HostPlan(Plan):
    """An arrival is a token that reached this rank. Arrivals are ordered by source and token."""

    stamp: int
    """Names the dispatch, alike on all ranks."""
    rank: int
    ranks: int
    layout: str
    alignment: int
    capacity: int | None
    has_weights: bool
    wide_ids: bool
    to_rank: Indices
    """``[tokens, topk]``, with -1 for an unused slot."""
    weights: NDArray[np.float32]
    arrived: Indices
    """By source: its arrivals."""
    local_ids: Indices
    """``[arrivals, topk]``, with -1 for other ranks' slots."""
    local_weights: NDArray[np.float32]
    counts: Indices
    slot_rows: Indices | None = None
    """``[arrivals, topk]``: each slot's row, or -1."""
    experts: Indices | None = None
    """The dispatch's ``topk_idx``."""

    def __post_init__(self) -> None:
        self.tokens, self.topk = self.to_rank.shape
        self.local_experts = len(self.counts)
        if self.capacity is None:
            self.arrivals = len(self.local_ids)
            self.rows = rows_needed(self.layout, self.alignment, self.counts, self.arrivals)
        else:
            self.rows = self.capacity * (self.local_experts if self.layout == "masked" else 1)
            self.arrivals = self.rows

    def rows_of_slots(self) -> Indices:
        if self.slot_rows is None:
            here = self.local_ids >= 0
            rows = np.empty(here.sum(), np.int64)
            order = np.argsort(self.local_ids[here].astype(np.int32), kind="stable")
            rows[order] = expert_rows(self.counts, self.layout, self.alignment, self.capacity)[0]
            self.slot_rows = np.full(here.shape, -1)
            self.slot_rows[here] = rows
        return self.slot_rows

    def by_row(self, by_slot: Array, fill: int) -> Array:
        """From a value for each slot of each arrival, to one for each row or each row's slot."""
        here = self.local_ids >= 0
        result: Array
        if self.layout == "rank":
            result = np.full((self.rows, self.topk), fill, by_slot.dtype)
            result[: len(here)][here] = by_slot[here]
        else:
            result = np.full(self.rows, fill, by_slot.dtype)
            result[self.rows_of_slots()[here]] = by_slot[here]
        return result

    def row_arrivals(self) -> Indices:
        """Each row's arrival. A gap or an unused row has the one past the last."""
        count = len(self.local_ids)
        if self.layout == "rank":
            return np.minimum(np.arange(self.rows), count)
        return self.by_row(np.broadcast_to(np.arange(count)[:, None], self.local_ids.shape), count)

    def parts(self) -> tuple[bytes, None, None]:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        rest = {name: value for name, value in fields.items() if name not in arrays}
        stream = io.BytesIO()
        stream.write(_MAGIC + json.dumps([rest, list(arrays)]).encode() + b"\n")
        for array in arrays.values():
            np.save(stream, array, allow_pickle=False)
        return stream.getvalue(), None, None

    @classmethod
    def join(cls, head: bytes) -> HostPlan | None:
        stream = io.BytesIO(head)
        if stream.read(len(_MAGIC)) != _MAGIC:
            return None
        rest, arrays = json.loads(stream.readline())
        return cls(**rest, **{name: np.load(stream) for name in arrays})
