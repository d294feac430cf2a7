"""The settings of a stress run. With a job's number, they determine all of that job's work."""

from __future__ import annotations

from dataclasses import asdict, dataclass

LEAST_HIDDEN = 16
"""A row needs this many bytes for ``Rows.owner`` to identify it."""
MOST_HIDDEN = 32768
"""The default window holds rows this wide, whatever other settings are drawn."""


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
