"""Keeps Python from freeing a communicator's GPU memory in the middle of a graph capture.

Freeing it waits for the whole GPU, which invalidates a capture, and the collector may run at any
moment. So what dies then is kept until another communicator is closed or collected.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress

from ferry_ep._native import Block

_kept: list[object] = []


class Leftovers:
    """Those of one communicator."""

    _exiting = staticmethod(sys.is_finalizing)  # By then this module's names may be gone.

    def __init__(self, capturing: Callable[[], bool]) -> None:
        self._capturing = capturing
        self.closed = False

    def may_free(self, owner: object) -> bool:
        """Keeps ``owner`` if this thread is capturing."""
        if self._exiting():
            return False
        with suppress(RuntimeError):  # The GPU has failed, so no capture is left to spoil.
            if self._capturing():
                _kept.append(owner)
                return False
        return True

    def close(self, native: object) -> None:
        first, self.closed = not self.closed, True
        if first and self.may_free(native):
            _kept.clear()


class Tenant:
    """Holds a block for a tensor. After a close, the last block takes the heap with it."""

    __slots__ = ("_block", "_leftovers")

    def __init__(self, block: Block, leftovers: Leftovers) -> None:
        self._block, self._leftovers = block, leftovers

    def __del__(self) -> None:
        if self._leftovers.closed:
            self._leftovers.may_free(self._block)
