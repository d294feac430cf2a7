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
    group: int
    """How many consecutive elements share a scale."""
    scale_dtype: int
    groups_per_scale: int
    """How many groups' scales are packed into one element of the tensor of scales."""

    def scales(self, hidden: int) -> int:
        """The width of the tensor of scales. ``hidden`` may be symbolic."""
        elements = self.group * self.groups_per_scale
        return (hidden + elements - 1) // elements


WIRE_FORMATS = {fields["name"]: WireFormat(**fields) for fields in wire_formats()}
"""By name, in the order of ``FERRY_QUANTIZE_*``, which start at 1."""
