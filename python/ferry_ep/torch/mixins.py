"""Give another library's object some methods of Ferry's, and leave it what it was otherwise."""

from __future__ import annotations

_classes: dict[tuple[type, type], type] = {}


def mix_in(ours: type, target: object) -> None:
    """Its class keeps its name, by which these libraries often know it."""
    theirs = type(target)
    if not issubclass(theirs, ours):
        mixed = type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__})
        target.__class__ = _classes.setdefault((ours, theirs), mixed)
