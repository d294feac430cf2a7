"""Computes a group's waits, expert load and link rates, for the charts and the findings."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ferry_ep.cli.trace.folder import Group
from ferry_ep.cli.trace.operations import WITH_PLAN, Transfer

# A transfer smaller than this shows a link's latency, or a proxy's sleep, and not its rate.
_FEWEST_BYTES = 32 << 10


def wait_matrix(group: Group) -> NDArray[np.float64]:
    """Nanoseconds that each rank (row) waited for each other (column), for one operation."""
    waits = np.zeros((group.size, group.size))
    for rank, trace in group.ranks.items():
        total = Counter[int]()
        for operation in trace.operations.values():
            total.update(operation.waited)
        for peer, waited in total.items():
            waits[rank, peer] = waited / len(trace.operations)
    return waits


@dataclass(frozen=True)
class Load:
    """The rows in each dispatch that did not reuse a plan.

    ``by_expert`` and ``by_rank`` have a row for each dispatch, and a column for each of ``experts``
    and of ``ranks``.
    """

    experts: list[int]
    ranks: list[int]
    by_expert: NDArray[np.float64]
    by_rank: NDArray[np.float64]
    ranks_of_expert: dict[int, set[int]]
    """The ranks that held each expert."""


def expert_load(group: Group) -> Load | None:
    """The load in the dispatches with the commonest number of experts and set of traced ranks."""
    alike = defaultdict(list)
    for collective in group.collectives.values():
        loads = {
            rank: operation.load
            for rank, operation in collective.items()
            if operation.load is not None and not operation.flags & WITH_PLAN
        }
        if loads:
            alike[collective[min(loads)].shape.experts, tuple(loads)].append(loads)
    dispatches = max(alike.values(), key=len, default=[])
    ranks_of_expert = defaultdict(set)
    for loads in dispatches:
        for rank, load in loads.items():
            for expert, _ in load:
                ranks_of_expert[expert].add(rank)
    if not ranks_of_expert:
        return None
    column = {expert: index for index, expert in enumerate(sorted(ranks_of_expert))}
    ranks = sorted(set().union(*ranks_of_expert.values()))
    by_expert, by_rank = [], []
    for loads in dispatches:
        rows_of = [0] * len(column)
        for load in loads.values():
            for expert, rows in load:
                rows_of[column[expert]] += rows
        by_expert.append(rows_of)
        by_rank.append([sum(rows for _, rows in loads[rank]) for rank in ranks])
    return Load(
        list(column), ranks, np.array(by_expert, float), np.array(by_rank, float), ranks_of_expert
    )


@dataclass(frozen=True)
class LinkRate:
    source: int
    target: int
    transport: str
    size: int
    busy: int
    samples: int
    rate: float
    """Bytes a second that its fastest quarter reached, since a busy host slows the rest."""


def link_rates(group: Group) -> list[LinkRate]:
    """The rates of the internode links that carried enough to measure, slowest first."""
    rates = []
    for target, trace in group.ranks.items():
        by_source = defaultdict[int, list[Transfer]](list)
        for transfer in trace.transfers:
            if transfer.size >= _FEWEST_BYTES and transfer.busy > 0:
                by_source[transfer.source].append(transfer)
        for source, transfers in by_source.items():
            # The quartile is weighted by bytes, since a rate-limited link may let small transfers
            # through at full speed.
            transfers.sort(key=lambda one: one.busy / one.size)
            sizes = np.cumsum([float(one.size) for one in transfers])
            typical = transfers[int(np.searchsorted(sizes, sizes[-1] / 4))]
            link = trace.about.links.get(source)
            rates.append(
                LinkRate(
                    source,
                    target,
                    link.transport if link else "unknown",
                    int(sizes[-1]),
                    sum(one.busy for one in transfers),
                    len(transfers),
                    typical.size / typical.busy * 1e9,
                )
            )
    return sorted(rates, key=lambda link: link.rate)
