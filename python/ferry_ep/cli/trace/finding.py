"""Defines a trace report's findings, and the causes that they can name."""

from __future__ import annotations

from dataclasses import dataclass

SLOW_RANK = "slow rank"
SLOW_LINK = "slow link"
SKEWED_ROUTING = "skewed routing"
SLOW_PATH = "off a fast path"
DEAD_RANK = "dead rank"
MASKED_RANK = "masked rank"
OUT_OF_STEP = "ranks out of step"
TCP_FALLBACK = "fallback to TCP"


@dataclass(frozen=True)
class Finding:
    cause: str
    subject: str
    ranks: list[int]
    """The ranks to look at."""
    evidence: str
    remedy: str
