"""Decides which group of one run is compared with which of another.

A process creates its communicators in the same order in every run. But groups of different
processes, such as data-parallel replicas, begin in any order, and are told apart by their inputs.
"""

from __future__ import annotations

from collections import Counter
from itertools import product, takewhile
from typing import NamedTuple

from ferry_ep.cli.trace.difference import group_fingerprint
from ferry_ep.cli.trace.file import TraceFile
from ferry_ep.cli.trace.folder import Group

Files = list[TraceFile]


class _History(NamedTuple):
    earlier: int
    """How many groups its first rank's process had joined before."""
    inputs: list[int]
    """The fingerprint of each dispatch's rows."""


def _histories(groups: list[Files]) -> list[_History]:
    joined, histories = Counter[tuple[str, int]](), []
    for files in groups:
        processes = [(file.description.host, file.description.pid) for file in files]
        inputs = [
            group_fingerprint(collective, "rows")
            for collective in Group(files, None).collectives.values()
            if all(one.kind == "dispatch" and one.succeeded for one in collective.values())
        ]
        histories.append(_History(joined[processes[0]], inputs))
        joined.update(set(processes))
    return histories


def _agreement(a: _History, b: _History) -> int:
    """For how many dispatches two groups had the same input, if they can be counterparts."""
    if a.earlier != b.earlier:
        return 0
    return sum(takewhile(bool, (x == y for x, y in zip(a.inputs, b.inputs, strict=False))))


def pair_groups(a: list[Files], b: list[Files]) -> list[tuple[Files, Files]]:
    """Pair the groups that agree for longest first, and the rest in the order of their start."""
    if len(a) == 1:
        return [(a[0], b[0])]
    ours, theirs = _histories(a), _histories(b)
    candidates = product(range(len(a)), range(len(b)))
    partners: dict[int, int] = {}
    taken = set()
    for i, j in sorted(candidates, key=lambda pair: -_agreement(ours[pair[0]], theirs[pair[1]])):
        if i not in partners and j not in taken:
            partners[i] = j
            taken.add(j)
    return [(a[i], b[j]) for i, j in sorted(partners.items())]
