"""Writes a timeline in the Trace Event format, which Perfetto opens, with a track for each rank."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from ferry_ep.cli.trace.folder import Group
from ferry_ep.cli.trace.operations import CAPTURED, COUNT, RECEIVE, RELEASE, SEND, Operation

_HALVES = {SEND: " send", COUNT: " count", RECEIVE: " receive", RELEASE: " release"}


def _span(operation: Operation) -> tuple[int, int] | None:
    ends = [one.end for one in operation.launches if one.end is not None and one.steps & RECEIVE]
    return (operation.launches[0].start, ends[0]) if ends and operation.succeeded else None


def clock_offsets(group: Group) -> dict[int, int]:
    """The offset to add to each rank's times to put them on the first rank's wall clock.

    Hosts' clocks differ. But no rank ends an operation before another has begun it, which bounds
    the difference from both sides.
    """
    first = group.ranks[min(group.ranks)]
    offsets = {}
    for rank, trace in group.ranks.items():
        lows, highs = [], []
        for sequence, operation in trace.operations.items():
            other = first.operations.get(sequence)
            if other and (own := _span(operation)) and (theirs := _span(other)):
                lows.append(theirs[0] - own[1])
                highs.append(theirs[1] - own[0])
        offset = trace.about.started_ns - first.about.started_ns
        if lows and not max(lows) <= offset <= min(highs):
            offset = (max(lows) + min(highs)) // 2
        offsets[rank] = first.about.started_ns + offset
    return offsets


def _details(operation: Operation) -> dict[str, Any]:
    shape = operation.shape
    details: dict[str, Any] = {"operation": operation.sequence, "failed": operation.failed}
    if operation.kind != "check":
        details |= {
            "tokens": shape.tokens,
            "row": shape.rows,
            "top-k": shape.topk,
            "layout": shape.layout,
            "replayed from a graph": bool(operation.flags & CAPTURED),
            "bytes written": operation.written.total(),
            "bytes read": operation.read.total(),
        }
    if operation.load is not None:
        details["rows received"] = operation.rows
    longest = operation.waited.most_common(8)
    return details | {f"µs waited for rank {peer}": waited / 1000 for peer, waited in longest}


def _events(group: Group, process: int, origin: int) -> Iterator[dict[str, Any]]:
    name = f"Ferry group {group.about.group}"
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
    for rank, offset in clock_offsets(group).items():
        trace = group.ranks[rank]
        track = {"pid": process, "tid": process + 1 + rank}
        name = f"rank {rank} on {trace.about.host}"
        yield track | {"ph": "M", "name": "thread_name", "args": {"name": name}}
        for operation in trace.operations.values():
            details = _details(operation)
            for launch in operation.launches:
                whole = (
                    launch.steps & SEND and launch.steps & RECEIVE
                ) or operation.kind == "check"
                half = next((word for step, word in _HALVES.items() if launch.steps & step), "")
                event = track | {
                    "name": operation.kind + ("" if whole else half),
                    "ts": (launch.start + offset - origin) / 1000,
                    "args": details,
                }
                if launch.end is None:
                    yield event | {"ph": "B"}  # Perfetto shows that it did not end.
                else:
                    yield event | {"ph": "X", "dur": (launch.end - launch.start) / 1000}
        for fault in trace.faults:
            yield track | {
                "ph": "i",
                "name": "fault",
                "ts": (fault.time + offset - origin) / 1000,
                "args": {"rank at fault": fault.culprit, "message": fault.message},
            }


def as_timeline(groups: list[Group]) -> str:
    origin = min(min(clock_offsets(group).values()) for group in groups)
    events: list[dict[str, Any]] = []
    process = 1
    for group in groups:
        events += _events(group, process, origin)
        process += group.size + 1
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}, separators=(",", ":"))
