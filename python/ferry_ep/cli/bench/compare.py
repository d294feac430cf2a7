"""Compares a result with the reference, bit for bit, on the device where it lies."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ferry_ep.cli.bench import rows
from ferry_ep.cli.errors import CommandError
from ferry_ep.cli.rank_context import RankContext


@dataclass(frozen=True)
class Expected:
    """The bits that a tensor must hold."""

    name: str
    bits: torch.Tensor
    """The expected bits of each used row."""
    leading: tuple[int, ...]
    """The tensor's dimensions that count rows."""
    used: torch.Tensor | None = None
    """The flat numbers of the used rows, if some are unused."""

    def mismatch(
        self, tensor: torch.Tensor | None, columns: torch.Tensor | None = None
    ) -> str | None:
        """Describe the first difference, or return None if there is none.

        If ``bits`` holds narrow rows (see ``rows``), ``columns`` gives the narrow column behind
        each real one.
        """
        if tensor is None:
            return f"{self.name}: got None"
        row_shape = tuple(self.bits.shape[1:] if columns is None else columns.shape)
        shape = (*self.leading, *row_shape)
        if tensor.shape != shape or tensor.element_size() != self.bits.element_size():
            return (
                f"{self.name}: got {tensor.dtype} {list(tensor.shape)}, expected "
                f"{list(shape)} of {self.bits.element_size()}-byte elements"
            )
        width = math.prod(row_shape)
        flat = rows.as_bits(tensor).reshape(math.prod(self.leading), width)
        for chunk in rows.chunks(len(self.bits), width, tensor.device):
            got = flat[chunk] if self.used is None else flat.index_select(0, self.used[chunk])
            wanted = self.bits[chunk]
            wanted = wanted.view(got.shape) if columns is None else rows.widen(wanted, columns)
            if torch.equal(got, wanted):
                continue
            row, column = divmod(int((got != wanted).view(torch.uint8).argmax()), width)
            number = chunk.start + row if self.used is None else int(self.used[chunk][row])
            mask = (1 << 8 * tensor.element_size()) - 1
            return (
                f"{self.name}, row {number}, column {column}: got bits "
                f"{int(got[row, column]) & mask:#x}, expected {int(wanted[row, column]) & mask:#x}"
            )
        return None


def require_no_mismatch(ctx: RankContext, mismatch: str | None, context: str) -> None:
    """Fail on every rank if any rank has found a mismatch. Collective."""
    mismatches = [(rank, theirs) for rank, theirs in enumerate(ctx.all_gather(mismatch)) if theirs]
    if mismatches:
        rank, first = mismatches[0]
        others = f" {len(mismatches)} of {ctx.size} ranks are wrong." if len(mismatches) > 1 else ""
        raise CommandError(f"wrong result on rank {rank} ({context}): {first}.{others}")
