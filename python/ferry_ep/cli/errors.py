"""Failures that the command reports in one message, with no traceback."""

from __future__ import annotations

import os
import traceback
from pathlib import Path

import ferry_ep

# The advice does not name --ranks, which a launcher or a routing file may have fixed.
LESS_MEMORY = "In bench and stress, lower --tokens or --hidden"


class CommandError(Exception):
    """The run failed."""

    exit_code = 1


class SecondaryError(CommandError):
    """A rank failed because of another."""


class InputError(CommandError):
    """An option or a file is wrong."""

    exit_code = 2


class PartialError(CommandError):
    """Nothing was found wrong, but not everything was checked."""

    exit_code = 3


def describe(error: Exception, rank: int) -> str:
    """One message for whatever a rank raised. ``FERRY_LOG=info`` prints the traceback too."""
    if os.environ.get("FERRY_LOG") == "info":
        traceback.print_exception(error)
    if isinstance(error, CommandError):
        return str(error)
    if isinstance(error, ferry_ep.Error):
        return f"rank {rank} failed: {error}"
    summary = str(error).strip().partition("\n")[0]
    if isinstance(error, MemoryError) or "out of memory" in summary or "can't allocate" in summary:
        return f"rank {rank} ran out of memory. {LESS_MEMORY}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"rank {rank} failed: {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        f": {summary} (FERRY_LOG=info prints the traceback)"
    )
