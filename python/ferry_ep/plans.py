"""What a dispatch returns in order to be undone or repeated."""

from __future__ import annotations

from abc import ABC
from dataclasses import dataclass, replace
from typing import Any

from ferry_ep import _native


class Plan(ABC):
    """Where every row of one dispatch went."""

    tokens: int
    rows: int
    arrivals: int
    """Tokens that reached this rank, if the host waited. Otherwise ``rows``."""
    topk: int
    layout: str
    capacity: int | None
    local_experts: int
    has_weights: bool
    wide_ids: bool
    """Whether ``topk_idx`` was int64."""
    issued: tuple[tuple[Any, object], ...] = ()
    """The weights that its dispatches returned, each with its version then."""
    zeroed: bool | None = False
    """Whether the rows that a capacity left spare were zeroed. None if the caller said not to."""

    def detach(self) -> Plan:
        """The same plan apart from any autograd graph, for use after that graph's backward pass."""
        return self


Plan.register(_native.Plan)


@dataclass(eq=False)
class Recorded(Plan):
    """A plan as torch tensors, which autograd can save and a compiler can follow."""

    tables: tuple[Any, Any, Any]
    """What ``parts`` gives, of the route's own plan."""
    anchor: Any
    """The rows' weights, or an empty tensor. Whatever uses the plan takes this as an input, so its
    backward pass runs, and before the dispatch's, even on a rank whose experts did nothing.
    """
    learns: bool
    """Whether the weights require a gradient."""
    tokens: int
    tally: Any
    """If the host waited, a list or a tensor that ends with the number of arrivals."""
    # The next seven are an Extent.
    layout: str
    rows: int
    capacity: int | None
    local_experts: int
    topk: int
    has_weights: bool
    wide_ids: bool
    issued: tuple[tuple[Any, object], ...] = ()
    zeroed: bool | None = False
    compiled: bool = False
    """Whether compiled code made it. ``anchor`` is then a copy of the weights."""

    @property
    def arrivals(self) -> int:  # type: ignore[override]
        return self.rows if self.tally is None else int(self.tally[-1])

    def detach(self) -> Plan:
        issued = tuple((weights.detach(), version) for weights, version in self.issued)
        return replace(self, anchor=self.anchor.detach(), learns=False, issued=issued)
