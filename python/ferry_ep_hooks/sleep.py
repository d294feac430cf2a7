"""Engines repeat and nest their requests to sleep. A buffer sleeps while any of them stands."""

from __future__ import annotations

from weakref import WeakKeyDictionary

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_reasons: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def set_asleep(buffers: Iterable[Any], reason: str, asleep: bool) -> None:
    """Add or drop one reason for the buffers to sleep. Collective."""
    for buffer in buffers:
        before = _reasons.get(buffer, set())
        after = before | {reason} if asleep else before - {reason}
        # A call that raised may have left the buffer either way, and a repeat does nothing.
        if after:
            buffer.sleep()
        else:
            buffer.wake()
        _reasons[buffer] = after
