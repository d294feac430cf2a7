"""Decodes one rank's trace file into its description, and its records as lists of integers.

docs/tracing.md has the format. A file may be cut anywhere, damaged, or still being written.
"""

from __future__ import annotations

import json
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ferry_ep.cli.trace.words import printable

VERSION = 1
_FRAME = struct.Struct("<HI")
_END, _GOES_ON = b"\0\0", b"\xff\xff"
_MOST_RANKS = 1024


class UnreadableError(Exception):
    """Nothing can be made of a file. The message completes a sentence that its name begins."""


class Kind(IntEnum):
    BEGIN = 1
    END = 2
    FAULT = 3
    LINK = 4
    DOORBELL = 5
    LOST = 6
    CLOSE = 7
    SLOW_CALLS = 8


@dataclass(frozen=True)
class Link:
    transport: str
    rdma: bool


@dataclass(frozen=True)
class Description:
    """The header in which a rank describes itself. Its text is safe to print."""

    group: str
    rank: int
    nodes: tuple[int, ...]
    host: str
    pid: int
    started_ns: int
    device: str
    reduction: str
    fingerprints: bool
    links: dict[int, Link]
    fallback: str
    transport: str
    block_bytes: int


@dataclass(frozen=True)
class Block:
    number: int
    records: list[list[int]]
    flaw: str
    """Why the records end early: "truncated", "damaged", or "" if they do not."""


def _describe(line: bytes) -> Description:
    def field(of: Any, name: str, kind: type) -> Any:
        if type(value := of[name]) is not kind:
            raise TypeError(name)
        return printable(value) if isinstance(value, str) else value

    given = json.loads(line.decode(errors="replace"))
    made = Description(
        nodes=tuple(int(node) for node in field(given, "nodes", list)),
        links={
            field(link, "rank", int): Link(field(link, "transport", str), field(link, "rdma", bool))
            for link in field(given, "links", list)
        },
        fingerprints=field(given, "fingerprints", bool),
        **{name: field(given, name, int) for name in ("rank", "pid", "started_ns", "block_bytes")},
        **{
            name: field(given, name, str)
            for name in ("group", "host", "device", "reduction", "fallback", "transport")
        },
    )
    if not (
        0 <= made.rank < len(made.nodes) <= _MOST_RANKS
        and 1 << 10 <= made.block_bytes <= 1 << 24
        and 0 <= made.started_ns < 1 << 63
    ):
        raise ValueError("a number is out of range")
    return made


def _integers(payloads: list[bytes]) -> list[list[int]]:
    if not payloads:
        return []
    data = np.frombuffer(b"".join(payloads), np.uint8)
    ends = np.flatnonzero(data < 0x80) + 1
    starts = np.concatenate([[0], ends[:-1]])
    shifts = 7 * (np.arange(len(data)) - np.repeat(starts, ends - starts))
    parts = (data & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    values = np.add.reduceat(parts, starts).tolist()
    limits = np.searchsorted(ends, np.cumsum([len(one) for one in payloads]), "right").tolist()
    return [values[first:last] for first, last in zip([0, *limits], limits, strict=False)]


def _parse(number: int, data: bytes, cut: bool, newest: bool) -> Block:
    payloads, at, flaw = [], 8, ""
    while data[at : at + 2] not in (_END, _GOES_ON):
        start = at + _FRAME.size
        length, checksum = _FRAME.unpack_from(data, at) if start <= len(data) else (1, 0)
        at = start + length
        payload = data[start:at]
        if at > len(data):
            flaw = "truncated" if cut else "damaged"
        elif zlib.crc32(payload, number & 0xFFFFFFFF) != checksum or payload[-1] >= 0x80:
            flaw = "damaged"
        if flaw:
            break
        payloads.append(payload)
    # A short block is normal only if it ends with the record that closes the trace.
    closed = any(payload[0] == Kind.CLOSE for payload in payloads[-1:])
    if not flaw and ((newest and data[at : at + 2] == _GOES_ON) or (cut and not closed)):
        flaw = "truncated"
    return Block(number, _integers(payloads), flaw)


class TraceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.description = self._read_head(file)
                self._start = file.tell()
            self.modified = path.stat().st_mtime
        except OSError as error:
            raise UnreadableError(f"cannot be read: {error.strerror}") from None

    @staticmethod
    def _read_head(file: BinaryIO) -> Description:
        first = file.readline(64)
        if not (named := re.fullmatch(rb"ferry-trace (\d+)\n", first)):
            cut = b"ferry-trace 1".startswith(first)
            raise UnreadableError("is truncated in its header" if cut else "is not a Ferry trace")
        if int(named[1]) != VERSION:
            raise UnreadableError(
                f"is of format version {int(named[1])}, and this Ferry reads version {VERSION}. "
                "Use the Ferry that wrote it"
            )
        line = file.readline(1 << 20)
        if not line.endswith(b"\n"):
            raise UnreadableError("is truncated in its header")
        try:
            return _describe(line)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise UnreadableError("has a damaged header") from None

    def extent(self) -> tuple[int, int]:
        """How far the records go, which orders copies that were made at different times."""
        try:
            newest = next(self.blocks_from_last())
        except OSError:
            return -1, 0
        return newest.number, len(newest.records)

    def blocks_from_last(self) -> Iterator[Block]:
        """The newest block first. Each is read only when it is asked for."""
        size = self.description.block_bytes
        with self.path.open("rb") as file:
            end, numbers = file.seek(0, 2), {}
            for offset in range(self._start, end, size):
                file.seek(offset)
                if len(head := file.read(8)) == 8:
                    numbers[offset] = int.from_bytes(head, "little")
            if not numbers:
                yield Block(0, [], "truncated")
            for age, offset in enumerate(sorted(numbers, key=numbers.__getitem__, reverse=True)):
                file.seek(offset)
                data = file.read(size)
                yield _parse(numbers[offset], data, cut=len(data) < size, newest=age == 0)
