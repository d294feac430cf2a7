"""Adds Ferry's methods to another library's object, by giving it a new class."""

from __future__ import annotations

_classes: dict[tuple[type, type], type] = {}


def mix_in(ours: type, target: object) -> None:
    """Put ``ours`` ahead of the target's class, whose name is kept because libraries check it."""
    theirs = type(target)
    if not issubclass(theirs, ours):
        mixed = type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__})
        target.__class__ = _classes.setdefault((ours, theirs), mixed)
