"""Findings that need no timing: a dead or masked rank, ranks out of step, and fallback to TCP."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator

from ferry_ep.cli.numbering import named
from ferry_ep.cli.trace.finding import (
    DEAD_RANK,
    MASKED_RANK,
    OUT_OF_STEP,
    SLOW_RANK,
    TCP_FALLBACK,
    Finding,
)
from ferry_ep.cli.trace.folder import Group
from ferry_ep.cli.trace.masks import absences
from ferry_ep.cli.trace.operations import Cause, Fault
from ferry_ep.cli.trace.words import counted, sentence

# Traces newer than this may belong to a running job, whose files end at different operations with
# no rank at fault.
_QUIET_SECONDS = 2


def find_failures(group: Group) -> Iterator[Finding]:
    yield from _out_of_step(group)
    blamed = _first_blamed(group)
    for (cause, culprit), reporters in sorted(blamed.items()):
        trace = group.ranks.get(culprit)
        vanished = trace is not None and trace.ends_abruptly and not trace.faults
        if cause == Cause.DIED and _was_missed(group, culprit):
            yield _dead(group, culprit, f"{named('rank', reporters)} saw it die or lost its link")
        elif cause == Cause.LATE and vanished and _last(group, culprit) < _awaited(reporters):
            yield _dead(group, culprit, f"{named('rank', reporters)} timed out waiting for it")
        elif cause == Cause.LATE:
            yield _timed_out(group, culprit, reporters)
        elif cause == Cause.CLOSED and not (trace and trace.faults):
            yield _left_early(group, culprit, reporters)
    if not blamed:
        yield from _never_arrived(group)
    yield from _masked(group)
    yield from _fallbacks(group)


def _first_blamed(group: Group) -> dict[tuple[int, int], dict[int, Fault]]:
    """For each cause and culprit, the ranks that reported it, with their faults.

    A rank that saw another die is not itself blamed, since the launcher then kills the rest.
    """
    blamed = defaultdict[tuple[int, int], dict[int, Fault]](dict)
    survivors = set()
    for rank, trace in group.ranks.items():
        for fault in trace.faults:
            if fault.cause in (Cause.DIED, Cause.LATE, Cause.CLOSED):
                blamed[fault.cause, fault.culprit].setdefault(rank, fault)
            if fault.cause == Cause.DIED:
                survivors.add(rank)
                break
    # Two ends of a broken link blame each other, and then both are named.
    return {key: seen for key, seen in blamed.items() if key[1] not in survivors} or blamed


def _last(group: Group, rank: int) -> int:
    trace = group.ranks.get(rank)
    return max(trace.operations, default=0) if trace else 0


def _awaited(reporters: dict[int, Fault]) -> int:
    return max(fault.sequence for fault in reporters.values())


def _was_missed(group: Group, culprit: int) -> bool:
    """Whether any rank needed ``culprit`` after it died.

    Exiting after the last call is harmless.
    """
    return any(
        latest.failed or (not latest.finished and latest.sequence > _last(group, culprit))
        for rank, trace in group.ranks.items()
        if rank != culprit and (latest := trace.latest)
    )


def _last_seen(group: Group, rank: int) -> str:
    trace = group.ranks.get(rank)
    if trace is None:
        return "It left no trace here."
    if trace.latest is None:
        return "Its trace has no operation."
    return f"Its trace ends with operation {trace.latest.sequence}, a {trace.latest.name}."


def _dead(group: Group, rank: int, sign: str) -> Finding:
    return Finding(
        DEAD_RANK,
        f"rank {rank}",
        [rank],
        f"{sentence(sign)} {_last_seen(group, rank)}",
        f"Read the log of {group.describe_rank(rank)}, and its host's dmesg for the OOM killer "
        "or a GPU's Xid. The others can go on without it by calling shrink().",
    )


def _timed_out(group: Group, rank: int, reporters: dict[int, Fault]) -> Finding:
    # The late rank hears of the timeout too, but perhaps only in a later operation.
    reporters = {peer: fault for peer, fault in reporters.items() if peer != rank} or reporters
    return Finding(
        SLOW_RANK,
        f"rank {rank}",
        [rank],
        sentence(f"{named('rank', reporters)} timed out on it in operation {_awaited(reporters)}"),
        f"See what {group.describe_rank(rank)} was doing then. If it was compiling or saving a "
        "checkpoint, raise the communicator's timeout.",
    )


def _left_early(group: Group, rank: int, reporters: dict[int, Fault]) -> Finding:
    return Finding(
        OUT_OF_STEP,
        f"rank {rank}",
        [rank],
        f"It closed its communicator, while {named('rank', reporters)} went on to operation "
        f"{_awaited(reporters)}. {_last_seen(group, rank)}",
        f"Look for an exception in the log of {group.describe_rank(rank)}, or for a loop that ends "
        "sooner there. A rank with no tokens must still make every call.",
    )


def _masked(group: Group) -> Iterator[Finding]:
    missed = defaultdict[int, list[int]](list)
    for rank, sequences in absences(group):
        missed[rank] += sequences
    for rank, sequences in missed.items():
        trace = group.ranks[rank]
        if _last(group, rank) > sequences[-1]:
            fate = "It then came back."
        elif trace.closed:
            fate = "It closed its communicator without coming back."
        else:
            fate = _last_seen(group, rank)
        yield Finding(
            MASKED_RANK,
            f"rank {rank}",
            [rank],
            f"The others made {counted(len(sequences), 'operation')} without it, from number "
            f"{sequences[0]} to {sequences[-1]}, so their sums lack its experts. {fate}",
            f"Unless mask() was called on purpose, read the log of {group.describe_rank(rank)}: it "
            "died, closed, lost its link or was later than the timeout.",
        )


def _never_arrived(group: Group) -> Iterator[Finding]:
    """Find ranks that never began the last operation, in a job that hangs or was killed."""
    traces = group.ranks.values()
    if not group.collectives or time.time() - max(t.modified for t in traces) < _QUIET_SECONDS:
        return
    sequence = max(group.collectives)
    waiting = group.collectives[sequence]
    # On a GPU, the last few milliseconds of records are lost with the process, so the traces of
    # killed ranks end unevenly. Only an operation that most ranks began and none finished counts.
    if 2 * len(waiting) < len(traces) or any(one.finished for one in waiting.values()):
        return
    for trace in traces:
        if trace.rank not in waiting and trace.ends_abruptly:
            sign = f"{named('rank', waiting)} began operation {sequence}, and it never did"
            yield _dead(group, trace.rank, f"{sign}, so it has died or hangs outside Ferry")


def _out_of_step(group: Group) -> Iterator[Finding]:
    """Report the first operation in which the ranks' calls differ. Later ones follow from it."""
    faults = [
        fault
        for trace in group.ranks.values()
        for fault in trace.faults
        if fault.cause == Cause.OUT_OF_STEP
    ]
    mixed = [
        n
        for n, collective in group.collectives.items()
        if len({o.kind for o in collective.values()}) > 1
    ]
    # After a halt, one rank may be in check() while another has yet to hear of it.
    halted = {
        fault.sequence
        for trace in group.ranks.values()
        for fault in trace.faults
        if fault.cause != Cause.OUT_OF_STEP
    }
    sequences = [fault.sequence for fault in faults] + [n for n in mixed if n not in halted]
    if not sequences:
        return
    sequence = min(sequences)
    calls = defaultdict(list)
    for rank, operation in group.collectives.get(sequence, {}).items():
        calls[operation.kind].append(rank)
    odd = sorted({fault.culprit for fault in faults if fault.sequence == sequence})
    odd = odd or min(calls.values(), key=len)
    table = ", and ".join(f"{named('rank', ranks)} called {kind}" for kind, ranks in calls.items())
    if len(calls) < 2:
        table = f"the others found {named('rank', odd)} in another call than theirs"
    yield Finding(
        OUT_OF_STEP,
        named("rank", odd),
        odd,
        f"In operation {sequence}, {table}.",
        "Every rank must make the same calls in the same order. Look for a branch that depends "
        "on a rank's own data, such as one that skips a layer when it has no tokens.",
    )


def _fallbacks(group: Group) -> Iterator[Finding]:
    """Report ranks that fell back to TCP, which leaves out those that asked for it."""
    found = defaultdict(list)
    for rank, trace in group.ranks.items():
        about = trace.about
        if about.transport != "tcp" and any(not link.rdma for link in about.links.values()):
            found[about.fallback].append(rank)
    if not found:
        return
    # A rank that has RDMA uses TCP too, towards one that has none.
    by_reason = {why: ranks for why, ranks in found.items() if why} or found
    ranks = sorted(rank for some in by_reason.values() for rank in some)
    links = [link for rank in ranks for link in group.ranks[rank].about.links.values()]
    paths = ", ".join(sorted({link.transport for link in links if not link.rdma})[:4])
    reasons = [
        sentence(f"on {named('rank', some)}: {why or 'UCX chose TCP although there is RDMA'}")
        for why, some in list(by_reason.items())[:3]
    ]
    yield Finding(
        TCP_FALLBACK,
        named("rank", ranks),
        ranks,
        f"Rows cross between nodes over {paths}, and not by RDMA. {' '.join(reasons)}",
        "Run ferry-ep doctor there for the cause and its cure. FERRY_TRANSPORT=rdma makes this an "
        "error, and FERRY_TRANSPORT=tcp says that it is meant.",
    )
