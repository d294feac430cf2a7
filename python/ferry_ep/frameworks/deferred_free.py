"""Keeps Python from freeing a communicator's GPU memory in the middle of a graph capture.

Freeing it waits for the whole GPU, which invalidates a capture, and the collector may run at any
moment. So whatever is collected during a capture is kept until another communicator is closed or
collected.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress

from ferry_ep._native import Block

_kept: list[object] = []


class DeferredFree:
    """Decides when one communicator's engine and heap blocks may be freed."""

    _exiting = staticmethod(sys.is_finalizing)  # By then this module's names may be gone.

    def __init__(self, capturing: Callable[[], bool]) -> None:
        self._capturing = capturing
        self.closed = False

    def may_free(self, owner: object) -> bool:
        """False at exit, and if this thread is capturing, in which case ``owner`` is kept alive."""
        if self._exiting():
            return False
        with suppress(RuntimeError):  # The GPU has failed, so no capture is left to spoil.
            if self._capturing():
                _kept.append(owner)
                return False
        return True

    def close(self, engine: object) -> None:
        first, self.closed = not self.closed, True
        if first and self.may_free(engine):
            _kept.clear()


class BlockOwner:
    """Holds a block for a tensor. After a close, freeing the last block frees the whole heap."""

    __slots__ = ("_block", "_deferred_free")

    def __init__(self, block: Block, deferred_free: DeferredFree) -> None:
        self._block, self._deferred_free = block, deferred_free

    def __del__(self) -> None:
        if self._deferred_free.closed:
            self._deferred_free.may_free(self._block)
