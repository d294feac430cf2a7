"""Findings about speed: a slow rank, a slow link, and skewed routing.

Waits alone cannot tell these causes apart, since each makes everyone wait for the same rank. So
each has a measure of its own: the time outside Ferry, a link's rate while it is busy, and the rows
that were routed. A finding needs a consistent effect, so that a busy host's noise does not make
one.
"""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferry_ep.cli.numbering import named
from ferry_ep.cli.trace.finding import SKEWED_ROUTING, SLOW_LINK, SLOW_RANK, Finding
from ferry_ep.cli.trace.folder import Group
from ferry_ep.cli.trace.metrics import LinkRate, Load
from ferry_ep.cli.trace.operations import Operation
from ferry_ep.cli.trace.words import counted, duration, size

FEWEST_SAMPLES = 5
_LATE_NS, _LATE_PART = 300_000, 0.1
_SLOWER_LINK, _LINK_PART = 4, 0.3
_HOT_EXPERT, _HOT_RANK = 1.8, 1.3


class _Lateness(NamedTuple):
    """One late arrival: the rank's time outside Ferry, the group's median, and the longest wait."""

    away: float
    usual: float
    waited: float
    tokens: float
    """The rank's tokens, as a multiple of the group's median."""


def _stragglers(collective: dict[int, Operation]) -> Iterator[tuple[int, _Lateness]]:
    aways = {rank: one.away for rank, one in collective.items() if one.away is not None}
    usual = statistics.median_low(aways.values())
    rows = max(statistics.median_low(one.rows_before for one in collective.values()), 1)
    for rank, away in aways.items():
        own = collective[rank]
        # Experts that were given more rows may take longer. That is the routing's doing.
        allowed = usual * (max(own.rows_before / rows, 1) if own.kind == "combine" else 1)
        if away - allowed < max(_LATE_NS, _LATE_PART * allowed):
            continue
        waited = max(one.waited.total() for peer, one in collective.items() if peer != rank)
        if waited >= (away - usual) / 4:
            tokens = statistics.median_low(one.shape.tokens for one in collective.values())
            yield rank, _Lateness(away, usual, waited, own.shape.tokens / max(tokens, 1))


def _is_persistent(times: int, chances: int, runner_up: int) -> bool:
    """Whether a rank is late most of the time, or often and far more than any other rank.

    The second case catches a rank that is slow only in some layers, or for part of the run.
    """
    if times >= max(FEWEST_SAMPLES, min(0.75 * chances + 2, chances)):
        return True
    return times >= max(0.1 * chances, 10 * (runner_up + 2))


def find_slow_ranks(group: Group) -> Iterator[Finding]:
    chances = Counter[tuple[int, str]]()
    late = defaultdict[tuple[int, str], list[_Lateness]](list)
    for whole in group.collectives.values():
        collective = {
            rank: one for rank, one in whole.items() if one.succeeded and one.away is not None
        }
        if len(collective) < 2:
            continue
        chances.update((rank, one.name) for rank, one in collective.items())
        for rank, lateness in _stragglers(collective):
            late[rank, collective[rank].name].append(lateness)
    told = set()
    for (rank, name), cases in sorted(late.items(), key=lambda item: (item[0][0], -len(item[1]))):
        runner_up = max(len(late.get((peer, name), ())) for peer in group.ranks if peer != rank)
        if rank in told or not _is_persistent(len(cases), chances[rank, name], runner_up):
            continue
        told.add(rank)
        away, usual, waited, tokens = np.median(cases, axis=0)
        before = "in its experts" if name == "combine" else "in the model or the input pipeline"
        yield Finding(
            SLOW_RANK,
            f"rank {rank}",
            [rank],
            f"It came {duration(away - usual)} late to {name}, {len(cases):,} times out of "
            f"{chances[rank, name]:,}. It spent {duration(away)} outside Ferry first. The others "
            f"spent {duration(usual)}, and then waited up to {duration(waited)}."
            + (f" It has {tokens:.1f} times their tokens." if tokens >= 1.2 else ""),
            f"The time goes {before}, on {group.describe_rank(rank)}. Profile that rank, and check "
            "it for a throttled GPU, another process on its cores, or work that only it does.",
        )


def find_slow_links(group: Group, rates: list[LinkRate]) -> Iterator[Finding]:
    rates = [link for link in rates if link.samples >= FEWEST_SAMPLES]
    if len(rates) < 2:
        return
    # One bad NIC can slow half the links of a small group, or more.
    good = rates[max(len(rates) // 2, 3 * len(rates) // 4 - 1)]
    inside = {
        rank: max(sum(one.inside for one in trace.operations.values()), 1)
        for rank, trace in group.ranks.items()
    }
    slow = [
        link
        for link in rates
        if link.rate * _SLOWER_LINK <= good.rate and link.busy >= _LINK_PART * inside[link.target]
    ]
    if not slow:
        return
    worst, nodes = slow[0], group.about.nodes
    pairs = ", ".join(f"{link.source} to {link.target}" for link in slow[:6])
    common = set.intersection(*({nodes[link.source], nodes[link.target]} for link in slow))
    ends = {end for link in slow for end in (link.source, link.target)}
    suspects = sorted(end for end in ends if nodes[end] in common) or sorted(ends)
    hosts = sorted({group.ranks[rank].about.host for rank in suspects if rank in group.ranks})
    yield Finding(
        SLOW_LINK,
        f"from rank {pairs}{f' and {len(slow) - 6} more' if len(slow) > 6 else ''}",
        suspects,
        f"The link from rank {worst.source} to rank {worst.target} ({worst.transport}) brings "
        f"{size(worst.rate)}/s while it has bytes to bring, where that from rank {good.source} to "
        f"rank {good.target} brings {size(good.rate)}/s. It was busy for "
        f"{min(worst.busy / inside[worst.target], 1):.0%} of rank {worst.target}'s time in Ferry."
        + (f" Every slow link has an end on node {min(common)}." if len(common) == 1 else ""),
        f"Check the NIC, cable and switch port of {named('rank', suspects)} "
        f"({', '.join(hosts[:4]) or 'no trace'}) for a lower speed, errors, shaping or other "
        "traffic. ferry-ep doctor under torchrun measures each pair alone.",
    )


def _stands_out(rows: NDArray[np.float64], ratio: float) -> NDArray[np.bool_]:
    """Which entries are ``ratio`` times the last axis's mean, and too far above it for chance."""
    mean = rows.mean(axis=-1, keepdims=True)
    return np.asarray((rows >= ratio * mean) & (rows - mean >= 5 * np.sqrt(mean) + 5))


def _hot(rows: NDArray[np.float64], ratio: float) -> list[int]:
    """The columns that stand out over the whole run, busiest first.

    If there are none, but most dispatches have some that do, those are returned.
    """
    # A benchmark may repeat one routing, and that is then only one sample.
    total = rows.mean(axis=0) * len(np.unique(rows, axis=0))
    hot = _stands_out(total, ratio)
    if not hot.any() and (each := _stands_out(rows, ratio)).any(axis=1).mean() >= 0.5:
        hot = each.sum(axis=0) > 0
    return sorted(np.flatnonzero(hot).tolist(), key=lambda column: -total[column])


def hot_experts(load: Load) -> list[int]:
    """The experts that get far more rows than the mean, busiest first."""
    return [load.experts[column] for column in _hot(load.by_expert, _HOT_EXPERT)]


def find_skew(load: Load | None) -> Iterator[Finding]:
    if load is None:
        return
    experts = hot_experts(load)[:8]
    ranks = [load.ranks[column] for column in _hot(load.by_rank, _HOT_RANK)]
    if not experts and not ranks:
        return
    ranks = ranks or sorted(set().union(*(load.ranks_of_expert[expert] for expert in experts)))

    def peak(rows: NDArray[np.float64]) -> str:
        most, mean = rows.max(axis=1).mean(), rows.mean()
        return f"{most:,.0f} rows, {most / mean:.1f} times the mean"

    yield Finding(
        SKEWED_ROUTING,
        f"{named('expert', experts)}, on {named('rank', ranks)}"
        if experts
        else named("rank", ranks),
        sorted(ranks),
        f"On average over {counted(len(load.by_rank), 'dispatch')}, the busiest expert gets "
        f"{peak(load.by_expert)}. The busiest rank gets {peak(load.by_rank)}, and every combine "
        "waits for its experts.",
        "Replicate the hot experts or move them apart: pass ep.expert_load() to "
        "ferry_ep.balance(), and its table to ep.set_placement(). In training, check the "
        "router's balancing loss.",
    )
