"""How a combine learns which rows of its input are ready, while others are still being computed."""

from __future__ import annotations

from typing import NamedTuple

from ferry_ep._native import require_fields
from ferry_ep.results import Tensor


class Signals(NamedTuple):
    """For ``combine(signals=)``, which then reads no row before its block's counter says so.

    The producer writes a block, and then raises its counter with release order. A block that has no
    rows needs no signal. The caller zeroes the counters before the producer and the combine start.
    """

    counters: Tensor
    """int32 or uint32, contiguous, with one for each block. Any further ones are ignored."""
    block_rows: int | None = None
    """Row ``r`` is in block ``r // block_rows``. In the masked layout each expert has
    ``ceil(capacity / block_rows)`` counters of its own, and by default just one.
    """
    threshold: int = 1
    """A block is ready once its counter is at least this."""
    num_sms: int | None = None
    """The SMs that the call takes while it waits for signals. By default, its usual number."""


require_fields("Signals", Signals._fields)
