"""What a run does. With a job's number, these settle all of that job's work."""

from __future__ import annotations

from dataclasses import asdict, dataclass

LEAST_HIDDEN = 16
"""Enough for a row of bytes to say whose it is."""
MOST_HIDDEN = 32768
"""The default window holds such rows, whatever else is drawn."""


@dataclass(frozen=True)
class Settings:
    """Each field is the option of that name."""

    seed: int
    jobs: int
    ranks: int
    nodes: int | None
    device: str
    operations: int | None
    seconds: int | None
    start: int
    tokens: int
    hidden: int
    delay: int
    timeout: int

    def command(self) -> str:
        """A command line that does the same work."""
        given = (f"--{name} {value}" for name, value in asdict(self).items() if value is not None)
        return " ".join(["ferry-ep stress", *given])
