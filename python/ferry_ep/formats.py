"""The formats to which dispatch can quantise rows. The table itself is ``src/core/formats.h``."""

from __future__ import annotations

from typing import NamedTuple

from ferry_ep._native import wire_formats


class WireFormat(NamedTuple):
    """One value of ``quantize=``. Each dtype is a ``FERRY_DTYPE`` code."""

    name: str
    source_dtype: int
    """What the caller's rows must be."""
    element_dtype: int
    """What travels, and what the output holds."""
    packing: int
    """How many of the source's elements one of those holds."""
    group: int
    """How many consecutive elements share a scale."""
    scale_dtype: int
    """The words in which scales travel, and a column-major output's type."""
    groups_per_scale: int
    """How many groups' scales are packed into one word."""
    unpacked_dtype: int
    """If not 0, the other outputs show each group's scale as one of these."""
    has_global_scale: bool

    def scales(self, hidden: int, scale_layout: str = "row") -> tuple[int, int]:
        """The width and the dtype of the tensor of scales. ``hidden`` may be symbolic."""
        elements = self.group * self.groups_per_scale
        words = (hidden + elements - 1) // elements
        if self.unpacked_dtype == 0 or scale_layout == "column":
            return words, self.scale_dtype
        return words * self.groups_per_scale, self.unpacked_dtype


SWIZZLE_ROWS = 128
"""The rows in a tile of swizzled scales."""

WIRE_FORMATS = {fields["name"]: WireFormat(**fields) for fields in wire_formats()}
"""By name, in the order of ``FERRY_QUANTIZE_*``, which start at 1."""
