"""Formats counts, and sets of ranks or devices, for the commands' output."""

from __future__ import annotations

import itertools
from collections.abc import Iterable


def many(count: int, noun: str) -> str:
    """As ``1 rank``, or ``8 ranks``."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def ranges(numbers: Iterable[int]) -> str:
    """As ``0-3, 8``."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0]):
        run = [number for _, number in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ", ".join(parts)


def named(noun: str, numbers: Iterable[int]) -> str:
    """As ``rank 2``, or ``ranks 0-3, 8``."""
    distinct = set(numbers)
    return f"{noun}{'s' * (len(distinct) > 1)} {ranges(distinct)}"
