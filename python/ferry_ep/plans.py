"""A dispatch's plan, with which a combine reverses it and another dispatch repeats it."""

from __future__ import annotations

from abc import ABC
from dataclasses import dataclass, replace
from typing import Any

from ferry_ep._native import Plan as NativePlan


class Plan(ABC):
    """Where every row of one dispatch went."""

    tokens: int
    rows: int
    arrivals: int
    """How many tokens reached this rank. Under a capacity that is unknown, and this is ``rows``."""
    topk: int
    layout: str
    capacity: int | None
    local_experts: int
    has_weights: bool
    wide_ids: bool
    """Whether ``topk_idx`` was int64."""
    returned_weights: tuple[tuple[Any, object], ...] = ()
    """The weights that its dispatches returned, each with its version then, to detect edits."""
    zeroed: bool | None = False
    """Whether the rows that a capacity left spare were zeroed. None if the caller said not to."""

    def detach(self) -> Plan:
        """The same plan apart from any autograd graph, for use after that graph's backward pass."""
        return self


Plan.register(NativePlan)


@dataclass(eq=False)
class TensorPlan(Plan):
    """A plan as torch tensors, which autograd can save and a compiler can follow."""

    tables: tuple[Any, Any, Any]
    """The engine's own plan: its header, and the tables of what was sent and of what arrived."""
    anchor: Any
    """The rows' weights, or an empty tensor. Whatever uses the plan takes this as an input, so its
    backward pass runs, and before the dispatch's, even on a rank whose experts did nothing.
    """
    weights_require_grad: bool
    tokens: int
    host_totals: Any
    """A list or a tensor that ends with the number of arrivals, or None if the host did not wait.
    From a dispatch, each local expert's count comes before that.
    """
    # The next seven fields are those of an engines.outputs.Extent, in its order.
    layout: str
    rows: int
    capacity: int | None
    local_experts: int
    topk: int
    has_weights: bool
    wide_ids: bool
    returned_weights: tuple[tuple[Any, object], ...] = ()
    zeroed: bool | None = False
    compiled: bool = False
    """Whether compiled code made it. ``anchor`` is then a copy of the weights."""

    @property
    def arrivals(self) -> int:  # type: ignore[override]
        return self.rows if self.host_totals is None else int(self.host_totals[-1])

    def detach(self) -> Plan:
        returned = tuple((weights.detach(), version) for weights, version in self.returned_weights)
        return replace(
            self, anchor=self.anchor.detach(), weights_require_grad=False, returned_weights=returned
        )
