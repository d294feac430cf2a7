"""Builds all that a report says of a group, as plain text that each format escapes for itself."""

from __future__ import annotations

import datetime
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ferry_ep.cli.numbering import named
from ferry_ep.cli.trace import failures, metrics, slow_paths, slowness
from ferry_ep.cli.trace.finding import Finding
from ferry_ep.cli.trace.folder import Group
from ferry_ep.cli.trace.operations import Operation
from ferry_ep.cli.trace.words import counted, duration, sentence, size

_MOST_ERRORS = 10


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    """Those that matter most come first, unless all fit a screen."""
    legend: str
    text_columns: int = 2
    """How many columns hold text. The rest hold figures."""


@dataclass(frozen=True)
class Summary:
    group: Group
    title: str
    facts: str
    losses: list[str]
    """Why the report is partial."""
    notes: list[str]
    findings: list[Finding]
    errors: list[str]
    tables: list[Table]
    waits: NDArray[np.float64]
    load: metrics.Load | None

    @property
    def no_finding(self) -> str:
        timed = len(self.group.collectives) > 2 * slowness.FEWEST_SAMPLES
        unread = self.losses or any(map(self.group.with_flaw, ("skipped", "overwritten")))
        verdict = "No finding in the part that was read" if unread else "No finding"
        return f"{verdict}." if timed else f"{verdict}, but too few operations to judge speed."


def summarize(group: Group) -> Summary:
    about, load, rates = group.about, metrics.expert_load(group), metrics.link_rates(group)
    waits = metrics.wait_matrix(group)
    findings = [*failures.find_failures(group)]
    named_already = {(finding.cause, finding.subject) for finding in findings}
    findings += [
        finding
        for finding in slowness.find_slow_ranks(group)
        if (finding.cause, finding.subject) not in named_already
    ]
    findings += [*slowness.find_slow_links(group, rates), *slowness.find_skew(load)]
    findings += slow_paths.find_slow_paths(group)
    started = datetime.datetime.fromtimestamp(about.started_ns // 10**9, datetime.timezone.utc)
    span = (
        f", numbers {min(group.collectives)} to {max(group.collectives)}"
        if group.collectives
        else ""
    )
    tables = [_operations(group), _ranks(group, waits), _links(rates)]
    return Summary(
        group,
        f"Group {about.group}",
        f"{counted(group.size, 'rank')} on {counted(len(set(about.nodes)), 'node')}, "
        f"{about.device}, {about.reduction} reduction. Began {started:%Y-%m-%d %H:%M:%S} UTC. "
        f"{counted(len(group.collectives), 'operation')}{span}.",
        group.losses(),
        _notes(group),
        findings,
        _errors(group),
        [table for table in tables if table.rows],
        waits,
        load,
    )


def _notes(group: Group) -> list[str]:
    notes = []
    if group.with_flaw("skipped"):
        notes.append("Only the latest operations were read. --last reads more.")
    if group.with_flaw("overwritten"):
        notes.append("The middle of the run has been overwritten. FERRY_TRACE_MB keeps more.")
    if abrupt := [rank for rank, trace in group.ranks.items() if trace.ends_abruptly]:
        notes.append(
            sentence(f"{named('rank', abrupt)} did not close: still running, or ended without it")
        )
    return notes


def _errors(group: Group) -> list[str]:
    raised = defaultdict(list)
    for rank, trace in group.ranks.items():
        for fault in trace.faults:
            if fault.message:
                raised[fault.sequence, fault.message].append(rank)
    errors = [
        f"Operation {sequence}, on {named('rank', ranks)}: {message}"
        for (sequence, message), ranks in sorted(raised.items())
    ]
    more = len(errors) - _MOST_ERRORS
    return errors[:_MOST_ERRORS] + [f"And {more:,} more."] * (more > 0)


def _median(values: list[int]) -> str:
    return duration(statistics.median(values)) if values else ""


def _operations(group: Group) -> Table:
    alike = defaultdict[tuple[str, ...], list[Operation]](list)
    for trace in group.ranks.values():
        for one in trace.operations.values():
            if one.succeeded and one.kind != "check":
                shape = f"{one.shape.rows}, top-{one.shape.topk}, {one.shape.layout} layout"
                alike[one.name, shape].append(one)
    rows = []
    for key, some in sorted(alike.items(), key=lambda item: -len(item[1])):
        tokens = sorted({one.shape.tokens for one in some})
        times = sorted(one.inside for one in some)
        rows.append(
            (
                *key,
                f"{len({one.sequence for one in some}):,}",
                f"{tokens[0]}-{tokens[-1]}" if len(tokens) > 1 else str(tokens[0]),
                _median(times),
                duration(times[len(times) * 99 // 100]),
            )
        )
    legend = "Tokens and times are those of one rank."
    return Table("Operations", ("Kind", "Shape", "Calls", "Tokens", "Median", "p99"), rows, legend)


def _ranks(group: Group, waits: NDArray[np.float64]) -> Table:
    awaited = waits.sum(axis=0) / np.maximum(len(group.ranks) - 1, 1)
    many = group.size > 16
    order = sorted(group.ranks, key=lambda rank: -awaited[rank] if many else rank)
    rows: list[tuple[str, ...]] = []
    for rank in order:
        trace, moved = group.ranks[rank], Counter[int]()
        done = list(trace.operations.values())
        for one in done:
            moved.update(one.written)
            moved.update(one.read)
        routed = [one.rows for one in done if one.load is not None]
        aways = [one.away for one in done if one.away is not None]
        rows.append(
            (
                str(rank),
                trace.about.host,
                duration(sum(aways) / max(len(aways), 1)),
                duration(sum(one.inside for one in done) / max(len(done), 1)),
                duration(awaited[rank]),
                f"{statistics.mean(routed):,.0f}" if routed else "",
                size(moved.total() / max(len(done), 1)),
            )
        )
    columns = "Rank", "Host", "Outside", "In Ferry", "Awaited", "Rows in", "Moved"
    legend = "Most awaited first. " * many + (
        "Outside: the time in other code, before the call. Awaited: how long each other rank "
        "waited for this one. Rows in: from a dispatch. Moved: bytes to and from peers."
    )
    return Table("Ranks, mean of an operation", columns, rows, legend)


def _links(rates: list[metrics.LinkRate]) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            f"{link.source} to {link.target}",
            link.transport,
            size(link.size),
            duration(link.busy),
            f"{size(link.rate)}/s",
        )
        for link in rates
    ]
    columns = "Ranks", "Transport", "Brought", "Busy", "Rate"
    legend = "Slowest first. Rate: what the quickest quarter of its bytes reached."
    return Table("Links between nodes", columns, rows, legend)
