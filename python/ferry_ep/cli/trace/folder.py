"""Opens a folder of traces, and sorts them into the groups that wrote them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ferry_ep.cli.errors import InputError
from ferry_ep.cli.numbering import named
from ferry_ep.cli.trace.file import Description, TraceFile, UnreadableError
from ferry_ep.cli.trace.operations import Operation, RankTrace
from ferry_ep.cli.trace.words import printable

_FLAWS = {
    "truncated": "The trace of {} is truncated, so its last operations are missing.",
    "damaged": "The trace of {} is damaged, so some of its operations are missing.",
    "overrun": "The trace of {} lacks some operations, which came faster than they were written.",
}


class Group:
    """The traces of one communicator's ranks."""

    def __init__(self, files: list[TraceFile], last: int | None) -> None:
        self.about: Description = files[0].description
        self.size = len(self.about.nodes)
        try:
            self.ranks = {file.description.rank: RankTrace(file, last) for file in files}
        except OSError as error:
            name = printable(str(error.filename or files[0].path.parent))
            raise InputError(f"cannot read {name}: {error.strerror}") from None
        self.missing = [rank for rank in range(self.size) if rank not in self.ranks]

    @cached_property
    def collectives(self) -> dict[int, dict[int, Operation]]:
        """Each operation, by its number and then by rank, on the ranks that recorded it."""
        found = defaultdict[int, dict[int, Operation]](dict)
        for rank, trace in self.ranks.items():
            for sequence, operation in trace.operations.items():
                found[sequence][rank] = operation
        return dict(sorted(found.items()))

    def with_flaw(self, flaw: str) -> list[int]:
        return [rank for rank, trace in self.ranks.items() if flaw in trace.flaws]

    def losses(self) -> list[str]:
        """A sentence for each way in which the traces are missing or incomplete."""
        notes = [f"The trace of {named('rank', self.missing)} is missing."] * bool(self.missing)
        for flaw, note in _FLAWS.items():
            if ranks := self.with_flaw(flaw):
                notes.append(note.format(named("rank", ranks)))
        return notes

    def describe_rank(self, rank: int) -> str:
        if trace := self.ranks.get(rank):
            return f"rank {rank} (process {trace.about.pid} on {trace.about.host})"
        return f"rank {rank}"


@dataclass(frozen=True)
class Folder:
    name: str
    groups: list[list[TraceFile]]
    """Each group's files. The groups are in the order in which they began."""
    unreadable: list[str]


def open_folder(path: Path, only: str | None = None) -> Folder:
    """Read the traces' headers. With ``only``, keep the groups whose identities begin with it."""
    name = printable(str(path))
    try:
        paths = sorted(one for one in path.iterdir() if one.suffix == ".trace" and one.is_file())
    except OSError as error:
        raise InputError(
            f"cannot read the folder {name}: {error.strerror}. Give the one that FERRY_TRACE named"
        ) from None
    found = defaultdict[tuple[str, int], dict[int, TraceFile]](dict)
    unreadable = []
    for one in paths:
        try:
            file = TraceFile(one)
        except UnreadableError as error:
            unreadable.append(f"{printable(one.name)} {error}.")
            continue
        about = file.description
        files = found[about.group, len(about.nodes)]
        if about.rank not in files or file.extent() > files[about.rank].extent():
            files[about.rank] = file
    if not found:
        why = " ".join(unreadable[:3]) or f"Run the job with FERRY_TRACE={name}"
        raise InputError(f"{name} holds no trace that can be read. {why}")
    groups = [
        [files[rank] for rank in sorted(files)]
        for (identity, _), files in found.items()
        if identity.startswith(only or "")
    ]
    if not groups:
        known = ", ".join(identity for identity, _ in found)
        raise InputError(f"{name} has no group {printable(only or '')}. Its groups are {known}")
    groups.sort(key=lambda files: min(file.description.started_ns for file in files))
    return Folder(name, groups, unreadable)
