"""Defines a finding, and makes text that came from the machine safe to print in one."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Entry = dict[str, Any]
Severity = Literal["error", "warning", "note"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
DEPLOYMENTS = {"anywhere": "Remedy", "docker": "Docker", "kubernetes": "Kubernetes", "host": "Host"}

_LONGEST_TEXT = 1500
_MOST_EVIDENCE = 16


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    title: str
    evidence: list[str]
    cost: str
    remedy: dict[str, str]
    """The remedy for each kind of deployment, by the keys of ``DEPLOYMENTS``."""
    ranks: list[int] = field(default_factory=list)
    """Under a launcher, the ranks to which the finding applies."""


@dataclass(frozen=True)
class Advice:
    """The text for one kind of finding. A remedy may have ``{fields}``, which ``given`` fills."""

    code: str
    severity: Severity
    title: str
    cost: str
    anywhere: str = ""
    docker: str = ""
    kubernetes: str = ""
    host: str = ""

    def given(self, *evidence: str, severity: Severity | None = None, **fields: str) -> Finding:
        lines = list(filter(None, evidence))
        if len(lines) > _MOST_EVIDENCE + 1:
            lines[_MOST_EVIDENCE:] = [f"and {len(lines) - _MOST_EVIDENCE} more"]
        remedies = {
            deployment: getattr(self, deployment).format(**fields) for deployment in DEPLOYMENTS
        }
        remedy = {deployment: words for deployment, words in remedies.items() if words}
        return Finding(self.code, severity or self.severity, self.title, lines, self.cost, remedy)


def printable(text: str) -> str:
    """Escape control characters and bytes that are not UTF-8, and cut off a very long text."""

    def spelled(character: str) -> str:
        if "\udc80" <= character <= "\udcff":
            return f"\\x{ord(character) - 0xDC00:02x}"
        return character if character.isprintable() else ascii(character)[1:-1]

    return "".join(map(spelled, text[:_LONGEST_TEXT])) + "..." * (len(text) > _LONGEST_TEXT)


def all_printable(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {printable(name): all_printable(item) for name, item in value.items()}
    return [all_printable(item) for item in value] if isinstance(value, list) else value


def flags(flag: str, values: Iterable[str]) -> str:
    """Part of a command that is safe to paste, whatever the values hold."""
    return " ".join(f"{flag} {shlex.quote(value)}" for value in values)


def listing(names: Sequence[str], most: int = 8) -> str:
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "none"


def amount(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift > 0:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} bytes"
