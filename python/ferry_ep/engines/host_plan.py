"""The plan of the portable and fake engines. It is made with NumPy, so any device will do."""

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
            f"topk_idx has expert id {ids[token, slot]} at token {token}, slot {slot}. Ids must be "
            f"from 0 to {num_experts - 1}, or -1 for an unused slot"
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
                f"topk_idx has expert id {given[token, slot]} at token {token}, slot {slot}, but "
                "its dispatch has no such row. Pass the ids of that dispatch, in any order, with "
                "-1 for those to leave out"
            )
        slots[tokens, slot] = matches.argmax(axis=1)
        free[tokens, slots[tokens, slot]] = False
    return slots


def sent_rows(to_rank: Indices, ranks: int) -> tuple[Indices, Indices]:
    """The destination and the token of each row that is sent, ordered by rank and then token."""
    tokens = len(to_rank)
    wanted = np.zeros(
        (ranks + 1, tokens), np.bool_
    )  # Unused slots, which are -1, mark the last row.
    wanted[to_rank, np.arange(tokens)[:, None]] = True
    rank, token = np.nonzero(wanted[:ranks])
    return rank, token


def rows_needed(layout: str, alignment: int, counts: Indices, arrivals: int) -> int:
    """The least capacity that holds these rows."""
    if layout == "masked":
        return int(counts.max(initial=0))
    return arrivals if layout == "rank" else int((-(-counts // alignment) * alignment).sum())


@dataclass(eq=False)
class HostPlan(Plan):
    """An arrival is a token that reached this rank. Arrivals are ordered by source and token."""

    dispatch_id: int
    """Identifies the dispatch that made the plan, and is the same on every rank."""
    rank: int
    ranks: int
    layout: str
    alignment: int
    capacity: int | None
    has_weights: bool
    wide_ids: bool
    to_rank: Indices
    """``[tokens, topk]``: the rank that each slot went to, or -1 for an unused slot."""
    weights: NDArray[np.float32]
    """``[tokens, topk]``: the weights of this rank's tokens."""
    arrived: Indices
    """The number of arrivals from each rank."""
    local_ids: Indices
    """``[arrivals, topk]``: each slot's local expert, or -1 for other ranks' slots."""
    local_weights: NDArray[np.float32]
    """``[arrivals, topk]``: each slot's weight."""
    counts: Indices
    slot_rows: Indices | None = None
    """``[arrivals, topk]``: each slot's row, or -1. ``rows_of_slots`` fills it in when asked."""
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
        """Rearrange ``[arrivals, topk]`` values as ``[rows]``, or by rank as ``[rows, topk]``."""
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
        """Each row's arrival. A gap or an unused row gets the index past the last arrival."""
        count = len(self.local_ids)
        if self.layout == "rank":
            return np.minimum(np.arange(self.rows), count)
        return self.by_row(np.broadcast_to(np.arange(count)[:, None], self.local_ids.shape), count)

    def parts(self) -> tuple[bytes, None, None]:
        """As for a native plan, but everything is in the header and there are no tables."""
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
