"""Findings about calls that fell off a fast path, from the counts that ``ep.info`` shows too."""

from __future__ import annotations

from collections.abc import Iterator

from ferry_ep.cli.numbering import named
from ferry_ep.cli.trace.finding import SLOW_PATH, Finding
from ferry_ep.cli.trace.folder import Group
from ferry_ep.cli.trace.words import counted

_PATHS = {
    "window": (
        "had a small batch that did not fit the window, and went in rounds",
        "Raise window_bytes to ferry_ep.window_needed(), or declare the batch with small_batch.",
    ),
    "schedule": (
        "had a small batch that the low-latency schedule could not take",
        "Make rows multiples of 16 bytes and as aligned, give no token an expert twice, and keep "
        "every rank's batch small.",
    ),
    "heap": (
        "found no room in the heap for a large output, and were staged",
        "Raise heap_bytes, or free the outputs of earlier dispatches sooner.",
    ),
}


def find_slow_paths(group: Group) -> Iterator[Finding]:
    for path, (what, remedy) in _PATHS.items():
        calls = {rank: getattr(trace.slow_calls, path) for rank, trace in group.ranks.items()}
        # A call that fails also leaves the low-latency schedule, and has a finding of its own.
        if ranks := sorted(rank for rank, count in calls.items() if count > 1):
            most = counted(max(calls.values()), "call")
            evidence = f"On {named('rank', ranks)}, up to {most} {what}."
            yield Finding(SLOW_PATH, path, ranks, evidence, remedy)
