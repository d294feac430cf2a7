"""What a dispatch can be told beyond its routing, so that it matches another library to the bit."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ferry_ep._native import require_fields
from ferry_ep.results import Tensor

Order = Literal["rank", "last_slot"]


class Rules(NamedTuple):
    """For ``dispatch(rules=)``. The plan keeps the last four, on which all ranks must agree."""

    to_ranks: Tensor | None = None
    """bool ``[tokens, ranks]``: where each token goes, for the rank layout. ``topk_idx`` and
    ``topk_weights`` are then optional and only travel along, and an id out of range becomes -1.
    A token may go to ``max(topk, 16)`` ranks, or to 256 without ``topk_idx``.
    """
    counts: Tensor | None = None
    """With ``to_ranks``, int32 ``[num_experts]``: this rank's part of ``Dispatched.counts``."""
    all_weights: bool = False
    """In the rank layout, other ranks' slots keep their weights."""
    order: Order = "rank"
    """Partial sums are added in the order of their ranks, or of the highest slot in each."""
    block: int | None = None
    """Ranks' sums are first added within blocks of this many ranks, in place of within nodes.
    With the group's size or more there is no such level. A smaller block needs the rank layout and
    the order ``"rank"``. Across nodes that are not the blocks, more rows cross the network.
    """
    max_tokens: int | None = None
    """The most tokens that any rank may have. Up to 1024, this declares a decode batch, which is
    small if the window holds it, unless ``small_batch`` is 0.
    """


require_fields("Rules", Rules._fields)
