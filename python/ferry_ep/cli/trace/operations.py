"""What one rank did: the operations, faults and link figures that its records add up to."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from ferry_ep.cli.trace.file import Block, Kind, TraceFile
from ferry_ep.cli.trace.words import dtype_name, printable
from ferry_ep.formats import WIRE_FORMATS
from ferry_ep.results import SlowCalls

SEND, COUNT, RECEIVE, RELEASE = 1, 2, 4, 8
WITH_PLAN, WEIGHTED, SMALL, IN_HEAP, CAPTURED, JOINED = 1, 2, 4, 8, 16, 32
_KINDS = {1: "dispatch", 2: "combine", 3: "check"}
_LAYOUTS = {0: "expert", 1: "rank", 2: "masked"}
_FORMATS = dict(enumerate(WIRE_FORMATS, start=1))


class Cause(IntEnum):
    BAD_INPUT = 0
    DIED = 1
    LATE = 2
    OUT_OF_STEP = 3
    CLOSED = 4
    CORRUPT = 5
    INTERRUPTED = 6


class Shape(NamedTuple):
    tokens: int
    topk: int
    experts: int
    layout_code: int
    dtype: int
    hidden: int
    row_bytes: int
    capacity_plus_one: int
    quantize: int

    @property
    def layout(self) -> str:
        return _LAYOUTS.get(self.layout_code, "unknown")

    @property
    def rows(self) -> str:
        rows = f"{self.hidden} {dtype_name(self.dtype)}"
        if self.quantize == 0:
            return rows
        return f"{rows} to {_FORMATS.get(self.quantize, f'format {self.quantize}')}"


class Fingerprints(NamedTuple):
    rows: int
    routing: int
    bias: int
    output: int = 0


@dataclass(slots=True)
class Launch:
    steps: int
    start: int
    end: int | None = None


@dataclass(slots=True)
class Operation:
    """Times are nanoseconds since the trace began."""

    sequence: int
    kind: str
    shape: Shape
    fingerprints: Fingerprints
    away: int | None
    """The time outside Ferry since the operation before this one began."""
    rows_before: int
    """How many rows the previous dispatch gave this rank's experts."""
    flags: int = 0
    launches: list[Launch] = field(default_factory=list)
    waited: Counter[int] = field(default_factory=Counter)
    written: Counter[int] = field(default_factory=Counter)
    read: Counter[int] = field(default_factory=Counter)
    load: list[tuple[int, int]] | None = None
    """Each local expert's id and rows."""
    inside: int = 0
    """The time spent within Ferry on this operation."""
    finished: bool = False
    failed: bool = False

    @property
    def name(self) -> str:
        return "dispatch with a plan" if self.flags & WITH_PLAN else self.kind

    @property
    def succeeded(self) -> bool:
        return self.finished and not self.failed

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.load or ())


class Fault(NamedTuple):
    time: int
    cause: int
    culprit: int
    sequence: int
    message: str
    """Empty unless the caller was given the error."""


class Transfer(NamedTuple):
    time: int
    source: int
    size: int
    busy: int


class RankTrace:
    """Reads a file's operations: all of them, or at least the ``last`` ones."""

    def __init__(self, file: TraceFile, last: int | None = None) -> None:
        self.about = file.description
        self.rank = self.about.rank
        self.modified = file.modified
        self.operations: dict[int, Operation] = {}
        self.faults: list[Fault] = []
        self.transfers: list[Transfer] = []
        self.slow_calls = SlowCalls()
        self.closed = False
        self.flaws: set[str] = set()
        """Some of "truncated", "damaged", "overwritten", "overrun" and "skipped"."""
        self.whole_until: int | None = None
        """The last operation before the first gap in the records, if there is a gap."""

        self._current: Operation | None = None
        self._running: Launch | None = None
        self._ended: int | None = None
        self._away: int | None = None
        self._rows = 0
        self._held: dict[int, int] = {}
        self._doorbells: dict[int, list[int]] = {}

        expected = 0
        for block in self._choose_blocks(file, last):
            if block.number != expected:
                self._note_gap("" if self.flaws else "overwritten")
            expected = block.number + 1
            try:
                for kind, *values in block.records:
                    self._take(kind, values)
            except (ValueError, TypeError):
                self._note_gap("damaged")
            if block.flaw:
                self._note_gap(block.flaw)
        self._add_doorbell_waits()

    @property
    def latest(self) -> Operation | None:
        return self.operations[max(self.operations)] if self.operations else None

    @property
    def ends_abruptly(self) -> bool:
        """Whether the rank itself, and not the file, stopped short of closing."""
        return not self.closed and not self.flaws & {"truncated", "damaged"}

    def _choose_blocks(self, file: TraceFile, last: int | None) -> list[Block]:
        blocks, begun = [], 0
        for block in file.blocks_from_last():
            if last is not None and begun >= last:
                self.flaws.add("skipped")
                break
            blocks.append(block)
            begun += sum(r[0] == Kind.BEGIN and len(r) > 4 and r[4] & SEND for r in block.records)
        return blocks[::-1]

    def _note_gap(self, flaw: str) -> None:
        if flaw:
            self.flaws.add(flaw)
        if self.whole_until is None:
            self.whole_until = max(self.operations, default=0)
        self._current = self._running = self._ended = self._away = None

    def _take(self, kind: int, values: list[int]) -> None:
        if kind == Kind.BEGIN:
            self._begin(values)
        elif kind == Kind.END:
            self._end(values)
        elif kind == Kind.FAULT:
            self._fault(values)
        elif kind == Kind.LINK:
            self.transfers.append(Transfer(*values[:4]))
            self._require_ranks([self.transfers[-1].source])
        elif kind == Kind.DOORBELL:
            sequence, *pairs = values
            self._require_ranks(pairs[::2])
            self._doorbells[sequence] = pairs
        elif kind == Kind.SLOW_CALLS:
            self.slow_calls = SlowCalls(*values[1:4])
        elif kind == Kind.LOST:
            self._note_gap("overrun")
        elif kind == Kind.CLOSE:
            self.closed = True

    def _require_ranks(self, ranks: list[int]) -> None:
        if ranks and max(ranks) >= len(self.about.nodes):
            raise ValueError("no such rank")

    def _begin(self, values: list[int]) -> None:
        time, sequence, kind, steps, flags = values[:5]
        gap = None if self._ended is None else max(time - self._ended, 0)
        if gap is not None and not flags & JOINED:
            self._away = (self._away or 0) + gap
        if steps & SEND:
            self.operations[sequence] = Operation(
                sequence,
                _KINDS.get(kind, "unknown"),
                Shape(*values[5:14]),
                Fingerprints(*values[15:18]),
                self._away,
                self._rows,
            )
            self._away = None
        self._running, self._ended = Launch(steps, time), None
        self._current = operation = self.operations.get(sequence)
        if operation is None:
            return
        if gap is not None and flags & JOINED:
            operation.inside += gap
            self._held.setdefault(sequence, gap)
        operation.flags |= flags
        operation.launches.append(self._running)

    def _end(self, values: list[int]) -> None:
        launch, operation = self._running, self._current
        if launch is None:
            return
        took, failed, output, experts, *rest = values
        launch.end = self._ended = launch.start + took
        self._running = None
        if operation is None:
            return
        load, peers = rest[: 2 * experts], rest[2 * experts :]
        self._require_ranks(peers[::4])
        operation.inside += took
        operation.failed |= bool(failed)
        if launch.steps & RECEIVE or operation.kind == "check":
            operation.finished = True
            operation.fingerprints = operation.fingerprints._replace(output=output)
        if launch.steps & RECEIVE and operation.kind == "dispatch" and not failed:
            pairs = zip(load[::2], load[1::2], strict=True)
            operation.load = [(id_plus_one - 1, rows) for id_plus_one, rows in pairs if id_plus_one]
            self._rows = operation.rows
        totals = operation.waited, operation.written, operation.read
        for column, total in enumerate(totals, 1):
            for rank, amount in zip(peers[::4], peers[column::4], strict=True):
                if amount:
                    total[rank] += amount

    def _fault(self, values: list[int]) -> None:
        time, cause, culprit, sequence, *text = values
        message = printable(bytes(text).decode(errors="replace"))
        if self._current is not None:
            sequence = sequence or self._current.sequence
            self._current.failed |= bool(message)
        self.faults.append(Fault(time, cause, culprit, sequence, message))

    def _add_doorbell_waits(self) -> None:
        """A late doorbell is a wait only for as long as it held the stream between launches."""
        for sequence, held in self._held.items():
            pairs = self._doorbells.get(sequence, [])
            for rank, late in zip(pairs[::2], pairs[1::2], strict=False):
                self.operations[sequence].waited[rank] += min(late, held)
