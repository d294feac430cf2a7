"""Generates rows from their identity alone, so that any rank can compute any other's.

A row's job, operation, rank and token are packed into 64 bits. Each 8 bytes of the row are an
invertible hash of that key and of the column, so a misplaced row can be traced to its owner.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Words = NDArray[np.uint64]

MOST_JOBS, MOST_RANKS, MOST_TOKENS, _OPERATIONS = 1 << 6, 1 << 10, 1 << 16, 1 << 32

DATA, SCALES, BIAS, TERMS = range(4)
"""The ``part`` of each of a token's rows in one operation. Combine's term k is ``TERMS + k``."""

# SplitMix64's constants.
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))

# For each dtype, the masks to AND and to OR. They give magnitudes from 1/8 to 2, so that no term of
# a sum is lost in rounding.
_MODERATE = {
    "bfloat16": (0x81FF, 0x3E00),
    "float16": (0x8FFF, 0x3000),
    "float32": (0x81FFFFFF, 0x3E000000),
}


def dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # Imported late, since every command loads this module.

    return np.dtype(getattr(ml_dtypes, name, name))


def _mix(words: Words) -> Words:
    for shift, factor in _ROUNDS:
        words ^= words >> np.uint64(shift)
        if factor != 1:
            words *= np.uint64(factor)
    return words


def _unmix(word: int) -> int:
    for shift, factor in reversed(_ROUNDS):
        word = word * pow(factor, -1, 1 << 64) % (1 << 64)
        word ^= word >> shift ^ word >> 2 * shift
    return word


@dataclass(frozen=True)
class Rows:
    """The rows of one operation. ``ranks``, ``tokens`` and ``part`` broadcast to one dimension."""

    seed: int
    job: int
    operation: int

    def bits(self, ranks: Any, tokens: Any, part: Any, width: int, name: str) -> Array:
        """``[rows, width]`` of the dtype ``name``, with any bits at all."""
        kind = dtype(name)
        size = width * kind.itemsize
        within = np.asarray(ranks * MOST_TOKENS + tokens).astype(np.uint64)
        above = (self.operation % _OPERATIONS * MOST_JOBS + self.job) * MOST_RANKS * MOST_TOKENS
        step = np.uint64(self._step())
        keys = _mix((within + np.uint64(above)) ^ step)
        keys += (np.atleast_1d(part).astype(np.uint64) << np.uint64(32)) * step
        words = _mix(keys[:, None] + np.arange(-(-size // 8), dtype=np.uint64) * step)
        return np.ascontiguousarray(words.view(kind)[:, :width])

    def numbers(self, ranks: Any, tokens: Any, part: Any, width: int, name: str) -> Array:
        """Like ``bits``, but finite numbers of moderate size, which can be summed or quantised."""
        values = self.bits(ranks, tokens, part, width, name)
        raw = values.view(f"u{values.itemsize}")
        kept, fixed = map(raw.dtype.type, _MODERATE[name])
        raw &= kept
        raw |= fixed
        return values

    def owner(self, row: bytes) -> str | None:
        """Name the job, operation, rank and token whose row of ``bits`` begins like this one."""
        first, second = (int.from_bytes(row[at : at + 8], "little") for at in (0, 8))
        key = _unmix(first)
        if (key + self._step()) % (1 << 64) != _unmix(second):
            return None
        rest, token = divmod(_unmix(key) ^ self._step(), MOST_TOKENS)
        rest, rank = divmod(rest, MOST_RANKS)
        operation, job = divmod(rest, MOST_JOBS)
        return f"job {job}, operation {operation}, source {rank}, token {token}"

    def _step(self) -> int:
        """An odd multiplier from the seed, so that a row of another run is traced to no owner."""
        return (2 * self.seed + 1) * _GOLDEN % (1 << 64)
