"""Finds the first operation at which two runs of one group differ, by their fingerprints."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from itertools import pairwise

from ferry_ep.cli.numbering import named, ranges
from ferry_ep.cli.trace.folder import Group
from ferry_ep.cli.trace.masks import absences
from ferry_ep.cli.trace.operations import WEIGHTED, Fingerprints, Operation
from ferry_ep.cli.trace.words import counted

# One operation's record on each rank that has one.
Collective = dict[int, Operation]
# The ranks that were masked in each operation, by its sequence number.
Masked = defaultdict[int, set[int]]
# A run's operations before and after the first gap in its traces.
Split = tuple[list[Collective], list[Collective]]

_RADIX, _MODULUS = 0x9E3779B97F4A7C15, 1 << 64
# These fingerprints index their rows by the rank's own tokens. The others cover rows on the
# experts' ranks.
_BY_TOKEN = {"dispatch": ("rows", "routing", "bias"), "combine": ("routing", "bias", "output")}
_INPUTS = {
    "dispatch": {"rows": "x", "routing": "topk_idx or topk_weights"},
    "combine": {"rows": "the experts' output", "routing": "the weights", "bias": "a bias"},
}
_MOST_NAMED = 5


@dataclass(frozen=True)
class Difference:
    side: str
    """One of "call", "input", "output" and "unknown"."""
    operation: int
    """The operation's sequence number in the first run."""
    kind: str
    ordinal: int | None
    """Its number among operations of its kind, from 1, or None after a gap in the traces."""
    ranks: list[int]
    """The ranks on which it shows, if both runs divide the batch among the ranks alike."""
    evidence: str
    advice: str


@dataclass
class Comparison:
    groups: tuple[str, str]
    matched: int = 0
    difference: Difference | None = None
    partial: list[str] = field(default_factory=list)
    """What was not compared, and why. Empty if everything was."""


def group_fingerprint(collective: Collective, part: str) -> int:
    """Add up the ranks' fingerprints into one that does not depend on how the batch is divided."""
    total = first_token = 0
    for _, operation in sorted(collective.items()):
        shift = first_token if part in _BY_TOKEN[operation.kind] else 0
        total += getattr(operation.fingerprints, part) * pow(_RADIX, shift, _MODULUS)
        first_token += operation.shape.tokens
    return total % _MODULUS


def _masked_ranks(group: Group) -> Masked:
    masked: Masked = defaultdict(set)
    for rank, sequences in absences(group):
        for sequence in sequences:
            masked[sequence].add(rank)
    return masked


def _split_at_gap(group: Group, masked: Masked) -> Split:
    """The operations that moved rows, split into those before and after the traces' first gap."""
    gaps = [trace.whole_until for trace in group.ranks.values() if trace.whole_until is not None]
    parts: Split = [], []
    for sequence, records in group.collectives.items():
        collective = {rank: one for rank, one in records.items() if rank not in masked[sequence]}
        kinds = {one.kind for one in collective.values()}
        done = {rank: one for rank, one in collective.items() if one.finished}
        failed = any(one.failed for one in collective.values())
        if done and not failed and len(kinds) == 1 and kinds <= set(_BY_TOKEN):
            parts[sequence > min(gaps, default=sequence)].append(done)
    return parts


def _any(collective: Collective) -> Operation:
    return next(iter(collective.values()))


def _call(collective: Collective, whole: bool) -> str:
    one = _any(collective)
    tokens = (
        f" of {counted(sum(o.shape.tokens for o in collective.values()), 'token')}" if whole else ""
    )
    return (
        f"{'weighted' if one.flags & WEIGHTED else 'unweighted'} {one.name}{tokens}, with rows of "
        f"{one.shape.rows}, top-{one.shape.topk} of {one.shape.experts} experts"
        f"{', by rank' if one.shape.layout == 'rank' else ''}"
    )


def _placed_apart(a: Collective, b: Collective) -> bool:
    """Whether a rank held other experts in one run's dispatch than in the other's."""

    def experts(operation: Operation) -> list[int]:
        return [expert for expert, _ in operation.load or ()]

    return any(experts(a[rank]) != experts(b[rank]) for rank in a.keys() & b.keys())


def _overflowed(collective: Collective) -> bool:
    """Whether a dispatch with ``overflow=`` found its capacity too small, and gave no rows."""
    return all(
        one.load == [] and one.shape.capacity_plus_one and not one.fingerprints.output
        for one in collective.values()
    )


class _Pair:
    """One operation in both runs. ``moved`` says that they place the experts differently."""

    def __init__(
        self, groups: tuple[Group, Group], a: Collective, b: Collective, moved: bool
    ) -> None:
        self.groups, self.a, self.b = groups, a, b
        self.moved = moved or groups[0].size != groups[1].size
        self.kind = _any(a).kind
        self.whole = len(a) == groups[0].size and len(b) == groups[1].size
        self.common = sorted(a.keys() & b.keys())
        self.alike = groups[0].size == groups[1].size and all(
            a[rank].shape.tokens == b[rank].shape.tokens for rank in self.common
        )
        self.comparable = self.whole or (self.alike and bool(self.common))

    def _elsewhere(self, part: str) -> bool:
        """Whether the rows of this fingerprint lie on other ranks in each run."""
        return self.moved and part not in _BY_TOKEN[self.kind]

    def _hidden(self, part: str) -> bool:
        """Whether this fingerprint is incomparable: the rank layout's rows vary with placement."""
        return self._elsewhere(part) and _any(self.a).shape.layout == "rank"

    def left_out(self) -> str | None:
        """What cannot be compared, if anything."""
        if not self.whole:
            return "the ranks that have no record"
        if any(map(self._hidden, Fingerprints._fields)):
            return "the experts' rows, which in the rank layout depend on the ranks and placement"
        return None

    def _ranks(self, part: str) -> list[int]:
        return [
            rank
            for rank in (self.common if self.alike and not self._elsewhere(part) else ())
            if getattr(self.a[rank].fingerprints, part) != getattr(self.b[rank].fingerprints, part)
        ]

    def _differs(self, part: str) -> bool:
        if not self.whole:
            return bool(self._ranks(part))
        return not self._hidden(part) and group_fingerprint(self.a, part) != group_fingerprint(
            self.b, part
        )

    def difference(self, ordinal: int | None) -> Difference | None:
        def found(side: str, parts: list[str], evidence: str, advice: str) -> Difference:
            ranks = sorted({rank for part in parts for rank in self._ranks(part)})
            where = f", on {named('rank', ranks)}" if ranks else ""
            number = _any(self.a).sequence
            return Difference(
                side, number, self.kind, ordinal, ranks, f"{evidence}{where}.", advice
            )

        calls = _call(self.a, self.whole), _call(self.b, self.whole)
        if calls[0] != calls[1]:
            evidence = f"The calls differ. A: {calls[0]}. B: {calls[1]}"
            return found("call", [], evidence, "The runs are not of one model and global batch.")
        if parts := [part for part in Fingerprints._fields[:-1] if self._differs(part)]:
            what = " and ".join(_INPUTS[self.kind].get(part, part) for part in parts)
            return found(
                "input",
                parts,
                f"Its input already differed: {what}",
                "The cause lies in the model, and not in communication. Look at what computed "
                "that input since the operation before.",
            )
        if not self._differs("output"):
            return None
        for name, run in (("A", self.a), ("B", self.b)):
            if _overflowed(run):
                evidence = f"The rows overflowed the capacity in run {name}"
                return found("call", [], evidence, "Give both runs a capacity that holds them.")
        if self._hidden("rows") or not self.whole:
            why = "a rank's record is missing" if not self.whole else "of the rank layout"
            advice = f"Whether all its input was the same cannot be told, because {why}."
            return found("unknown", ["output"], "Its output differs", advice)
        evidence = "Its input was the same, and only its output differs"
        advice = f"The cause lies in communication. {self._why_output()}"
        return found("output", ["output"], evidence, advice)

    def _why_output(self) -> str:
        a, b = (group.about for group in self.groups)
        if self.kind == "combine" and a.reduction != b.reduction:
            return f"A adds by the {a.reduction} reduction and B by the {b.reduction}."
        suspect = "Run with FERRY_VERIFY=1, and try the machines with ferry-ep stress."
        if self.kind != "combine" or (
            a.reduction == "exact" and _any(self.a).shape.layout != "rank"
        ):
            return suspect
        if a.nodes != b.nodes:
            return (
                "This sum is rounded rank by rank and node by node, and the runs have different "
                'ones. reduction="exact", in the expert or masked layout, gives the same bits.'
            )
        return f"This sum depends on which rank holds each expert. If that is the same: {suspect}"


def _mask_difference(
    operation: Operation, ordinal: int | None, a: set[int], b: set[int]
) -> Difference | None:
    if a == b:
        return None
    lists = [named("rank", ranks) if ranks else "none" for ranks in (a, b)]
    return Difference(
        "call",
        operation.sequence,
        operation.kind,
        ordinal,
        sorted(a ^ b),
        f"The masked ranks differ. A: {lists[0]}. B: {lists[1]}.",
        "A masked rank's tokens and experts take no part. ferry-ep report says for how long.",
    )


def _pairs(a: Split, b: Split) -> Iterator[tuple[Collective, Collective, bool]]:
    """Pair the two runs' operations, and say of each pair whether it was matched by order.

    Matching by order tolerates an extra ``check()`` in one run. After a gap in the traces the order
    is unknown, so operations are matched by sequence number.
    """
    (head_a, tail_a), (head_b, tail_b) = a, b
    yield from ((one, other, True) for one, other in zip(head_a, head_b, strict=False))
    done = min(len(head_a), len(head_b))
    if tail_a or tail_b:
        later = {_any(collective).sequence: collective for collective in head_b[done:] + tail_b}
        for collective in head_a[done:] + tail_a:
            if other := later.get(_any(collective).sequence):
                yield collective, other, False


def _losses(group: Group) -> list[str]:
    notes = group.losses()
    if group.with_flaw("overwritten"):
        notes.append(
            "The middle has been overwritten, and a difference may begin there. "
            "Raise FERRY_TRACE_MB."
        )
    if abrupt := [rank for rank, trace in group.ranks.items() if trace.ends_abruptly]:
        notes.append(
            f"The trace of {named('rank', abrupt)} was not closed, so its last operations may be "
            "missing."
        )
    return notes


def _first_few(spans: list[str]) -> str:
    more = ", and later ones" if len(spans) > _MOST_NAMED else ""
    return ", ".join(spans[:_MOST_NAMED]) + more


def _not_compared(group: Group, compared: Set[int]) -> list[str]:
    """The spans of operations that may have given a result, recorded or not, but were left out."""
    without_result = {
        sequence
        for sequence, collective in group.collectives.items()
        if all(one.kind == "check" or one.failed for one in collective.values())
    }
    bounds = [0, *sorted(compared | without_result), max(group.collectives, default=0) + 1]
    return [
        f"{before + 1}-{after - 1}" if after - before > 2 else str(before + 1)
        for before, after in pairwise(bounds)
        if after - before > 1
    ]


def compare_groups(a: Group, b: Group) -> Comparison:
    result, runs = Comparison((a.about.group, b.about.group)), {"A": a, "B": b}
    bare = [
        f"Run {name}: The traces of {named('rank', ranks)} have no fingerprints. Run again with "
        "FERRY_TRACE_FINGERPRINTS=1."
        for name, group in runs.items()
        if (ranks := [rank for rank, trace in group.ranks.items() if not trace.about.fingerprints])
    ]
    result.partial += bare
    if bare:
        return result
    for name, group in runs.items():
        result.partial += [f"Run {name}: {loss}" for loss in _losses(group)]
    compared: dict[str, set[int]] = {"A": set(), "B": set()}
    in_part = defaultdict[str, list[int]](list)
    seen, moved = Counter[str](), False
    masked_a, masked_b = _masked_ranks(a), _masked_ranks(b)
    splits = _split_at_gap(a, masked_a), _split_at_gap(b, masked_b)
    for one, other, in_order in _pairs(*splits):
        if _any(one).kind == "dispatch":  # A combine's record does not name its experts.
            moved = _placed_apart(one, other)
        pair = _Pair((a, b), one, other, moved)
        seen[pair.kind] += 1
        ordinal = seen[pair.kind] if in_order else None
        result.difference = _mask_difference(
            _any(one), ordinal, masked_a[_any(one).sequence], masked_b[_any(other).sequence]
        ) or (pair.difference(ordinal) if pair.comparable else None)
        if result.difference:
            return result
        if not pair.comparable:
            continue
        result.matched += 1
        compared["A"].add(_any(one).sequence)
        compared["B"].add(_any(other).sequence)
        if left_out := pair.left_out():
            in_part[left_out].append(_any(one).sequence)
    lengths = [sum(map(len, split)) for split in splits]
    cut = any(one.whole_until is not None for run in (a, b) for one in run.ranks.values())
    if lengths[0] != lengths[1] and not cut:
        result.partial.append(
            f"Run A has {counted(lengths[0], 'operation')}, and B {lengths[1]:,}."
        )
    for name, group in runs.items():
        if spans := _not_compared(group, compared[name]):
            result.partial.append(f"Run {name}: Not compared: operations {_first_few(spans)}.")
    for left_out, numbers in in_part.items():
        spans = ranges(numbers).split(", ")
        result.partial.append(f"Not compared in A's operations {_first_few(spans)}: {left_out}.")
    return result
