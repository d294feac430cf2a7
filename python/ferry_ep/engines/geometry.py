"""The settings of a communicator that a call's checks and its outputs' shapes depend on."""

from __future__ import annotations

from typing import NamedTuple


class Geometry(NamedTuple):
    """In the methods, ``num_experts`` is a call's own number, or None for the communicator's."""

    route: str
    rank: int
    ranks: int
    num_experts: int
    exact: bool
    """Whether the reduction is ``"exact"``."""
    table_width: int = 0
    """The placement table's number of experts for each rank, or 0 if there is no table."""

    @property
    def is_fake(self) -> bool:
        return self.route == "alone"

    def experts_per_rank(self, num_experts: int | None = None) -> int:
        return self.table_width or -(-(num_experts or self.num_experts) // self.ranks)

    def local_experts(self, num_experts: int | None = None) -> int:
        """Without a table, the last ranks hold fewer if the experts do not divide evenly."""
        if self.table_width:
            return self.table_width
        each = self.experts_per_rank(num_experts)
        return min(max((num_experts or self.num_experts) - self.rank * each, 0), each)
