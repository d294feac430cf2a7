"""Generates test rows that the NumPy reference can check quickly at any hidden size.

Dispatch and combine treat every column alike. So the reference works on *narrow* rows of a few
hundred columns, and each column of a real row repeats a randomly chosen column of its narrow row.
Columns are shuffled within whole groups of 128, which keeps each group's FP8 scale. Every element
of a result then has an expected value, and a new shuffle gives new data with no new work for the
reference.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from ferry_ep.reference import GROUP

_NARROW_GROUPS = 2


def narrow_width(hidden: int) -> int:
    return min(hidden // GROUP, _NARROW_GROUPS) * GROUP + hidden % GROUP


def narrow_rows(key: tuple[int, ...], rows: NDArray[np.int64], hidden: int) -> NDArray[Any]:
    """bf16 rows between 2^-7 and 2^8 in size. Each depends on ``key`` and its own number alone."""
    odd = np.random.default_rng(key).integers(1 << 32, size=narrow_width(hidden), dtype=np.uint32)
    odd |= np.uint32(1)
    numbers = rows.astype(np.uint32)[:, None] + odd[0]
    noise = numbers * odd
    noise ^= noise >> np.uint32(15)
    noise *= np.uint32(0x85EBCA6B)
    # The noise gives the sign, three bits of exponent and the mantissa. The row's number then sets
    # its magnitude.
    bits = (noise >> np.uint32(16)).astype(np.uint16) & np.uint16(0x83FF)
    bits += ((120 + numbers % 8) << 7).astype(np.uint16)
    return np.asarray(bits.view(ml_dtypes.bfloat16))


@dataclass(frozen=True)
class Shuffle:
    """The narrow column behind each real column, and the narrow group behind each real group."""

    columns: torch.Tensor
    groups: torch.Tensor

    @classmethod
    def draw(cls, key: tuple[int, ...], hidden: int, device: torch.device) -> Shuffle:
        random = np.random.default_rng(key)
        whole, rest = divmod(hidden, GROUP)
        narrow = min(whole, _NARROW_GROUPS)
        groups = [int(random.integers(narrow)) for _ in range(whole)]
        columns = [group * GROUP + random.permutation(GROUP) for group in groups]
        if rest:
            groups.append(narrow)
            columns.append(narrow * GROUP + random.permutation(rest))
        return cls(
            torch.from_numpy(np.concatenate(columns)).to(device),
            torch.tensor(groups, device=device),
        )


def to_bits(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """An array's bits, as integers on the device."""
    return torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}")).to(device)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()])


def widen(narrow: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return narrow.gather(1, columns.expand(len(narrow), -1))


def chunks(rows: int, columns: int, device: torch.device) -> list[slice]:
    """Ranges of rows whose temporaries fit the CPU's cache, or are few on a GPU."""
    step = max((1 << 20 if device.type == "cpu" else 1 << 25) // columns, 1)
    return [slice(start, start + step) for start in range(0, rows, step)]
