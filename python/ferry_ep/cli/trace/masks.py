"""Finds the operations that a group with masks made without one of its ranks.

No record says that a rank is masked. It shows as operations that succeeded on the other ranks, and
of which its own trace has no record.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from ferry_ep.cli.trace.folder import Group
from ferry_ep.cli.trace.operations import Operation, RankTrace

_FEWEST_COMBINES = 3
# Every peer sees a mask. Asking only a few keeps the cost linear in the number of ranks.
_MOST_PEERS = 8
# Between nodes, a combine's header still goes to a masked rank.
_HEADER_BYTES = 128


class Absence(NamedTuple):
    rank: int
    sequences: list[int]


def _moved_rows(operation: Operation, rank: int) -> bool:
    moved = operation.written[rank] + operation.read[rank]
    return moved > _HEADER_BYTES and moved >= operation.shape.row_bytes


def _treated_as_masked(rank: int, others: list[Operation]) -> bool:
    """Whether the others' waits for ``rank`` kept falling short, and no combine moved its rows."""
    combines = [one for one in others if one.kind == "combine"]
    moved = {one.sequence for one in combines if _moved_rows(one, rank)}
    return (
        len({one.sequence for one in combines}) >= _FEWEST_COMBINES
        and len(moved) <= 1  # The rank may have been lost after a dispatch.
        and sum(rank in one.waited for one in others) >= 0.9 * len(others)
    )


def _was_masked(group: Group, trace: RankTrace, sequences: list[int]) -> bool:
    others = [
        one
        for sequence in sequences
        if sequence not in trace.operations
        for one in islice(group.collectives[sequence].values(), _MOST_PEERS)
        if one.succeeded
    ]
    # Without masks, no dispatch ends until every rank has begun it.
    if not any(one.kind == "dispatch" for one in others):
        return False
    if not trace.flaws and (trace.closed or sequences[-1] < max(trace.operations, default=0)):
        return True
    # The records may only have been lost, or not yet written when the file was read or copied.
    return _treated_as_masked(trace.rank, others)


def absences(group: Group) -> Iterator[Absence]:
    """Each stretch of dispatches and combines for which a rank was masked."""
    succeeded = {
        sequence: ranks
        for sequence, collective in group.collectives.items()
        if (ranks := {r for r, one in collective.items() if one.succeeded and one.kind != "check"})
    }
    for rank, trace in group.ranks.items():
        took_part = {sequence: rank in ranks for sequence, ranks in succeeded.items()}
        for present, stretch in groupby(took_part, took_part.get):
            if not present and _was_masked(group, trace, sequences := list(stretch)):
                yield Absence(rank, sequences)
