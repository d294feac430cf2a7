"""A graph's replay cannot raise. It gives NaN, which an engine would turn into tokens."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any


def raise_if_stuck(communicators: Iterable[Any]) -> None:
    """Call it once the device has finished a step. With masks, the engine asks by itself."""
    for ep in communicators:
        if ep is not None and not ep.settings["masks"] and ep.info.stuck:
            # Any operation now raises the error at once, whereas check() would wait for the peers.
            ep.refuse("dispatch", "an earlier operation has failed", host_waits=False)
