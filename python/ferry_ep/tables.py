"""Local kernels on a routing or a plan, for interfaces that expose more of them than Ferry's does.

Each function is one launch on the current stream. It involves no other rank, never waits on the
host, and writes into tensors that the caller supplies, with any strides unless it says otherwise.
"""

from __future__ import annotations

from ferry_ep.communicator import Communicator
from ferry_ep.operators import engine_plan
from ferry_ep.options import PlanTables, RoutingTables
from ferry_ep.plans import Plan
from ferry_ep.results import Tensor


def count_routing(
    ep: Communicator,
    topk_idx: Tensor,
    *,
    per_expert: Tensor,
    per_rank: Tensor,
    to_ranks: Tensor,
    per_block: Tensor | None = None,
    block: int = 1,
) -> None:
    """Count this rank's routing under the default placement. Ids out of range are skipped.

    Args:
        per_expert: int32 ``[num_experts]``: slots. Its length says how many experts there are.
        per_rank: int32 ``[ranks]``: tokens.
        to_ranks: bool ``[tokens, ranks]``.
        per_block: int32 ``[ceil(ranks / block)]``: tokens, for each ``block`` consecutive ranks.
    """
    outputs = RoutingTables(per_expert, per_rank, to_ranks, per_block)
    ep.engine.count_routing(topk_idx, outputs, block)


def describe_plan(
    ep: Communicator,
    plan: Plan,
    counts: Tensor,
    *,
    tokens: Tensor | None = None,
    tokens_per_rank: int = 0,
    sources: Tensor | None = None,
    slot_rows: Tensor | None = None,
    row_tokens: Tensor | None = None,
    runs: Tensor | None = None,
    source_ends: Tensor | None = None,
    expert_ends: Tensor | None = None,
    alignment: int = 1,
    totals: Tensor | None = None,
) -> None:
    """Say where a dispatch's rows came from. It must follow that dispatch's receive half.

    An *arrival* is a token that reached this rank. Arrivals are ordered by source rank and token.
    Entries past the last arrival, or for unused rows, are left as they are. All is int32 but
    ``runs``.

    Args:
        counts: ``Dispatched.counts``.
        tokens: By arrival: its source's rank times ``tokens_per_rank``, plus its index there.
        sources: By arrival: its source's rank.
        slot_rows: ``[arrivals, topk]``: each slot's row here, or -1. Not for the rank layout.
        row_tokens: By row, ``[local experts, capacity]`` if masked: its token's index.
        runs: int64 ``[local experts, ranks]``, for the masked layout: each source's first row of
            the expert in the high half, and its number of rows in the low.
        source_ends: ``[n]``: the running total of arrivals, by source rank modulo ``n``.
        expert_ends: ``[local experts]``: where each expert would end if each started at a multiple
            of ``alignment``. In the rank layout, that is rounded up too.
        totals: ``[local experts]``: is increased by ``counts``.
    """
    outputs = PlanTables(
        tokens, sources, slot_rows, row_tokens, runs, source_ends, expert_ends, totals
    )
    ep.engine.describe_plan(
        engine_plan(ep.engine, plan), counts, outputs, tokens_per_rank, alignment
    )


def keep_own_slots(
    ep: Communicator, plan: Plan, values: Tensor, topk_idx: Tensor | None, *, out: Tensor
) -> None:
    """Prepare a value for each slot, so that an unweighted combine of ``out`` returns it there.

    Args:
        values: float32: one for each row, or ``[rows, topk]`` in the rank layout.
        topk_idx: ``Dispatched.topk_idx``.
        out: float32 ``[rows, topk]``. It gets zero in the columns that are not the row's own.
    """
    ep.engine.keep_own_slots(engine_plan(ep.engine, plan), values, topk_idx, out)


def copy_rows(ep: Communicator, plan: Plan, x: Tensor, *, out: Tensor) -> None:
    """Copy those rows of ``x`` that a combine would read. ``out`` needs contiguous rows."""
    ep.engine.copy_rows(engine_plan(ep.engine, plan), x, out)


def to_int8(ep: Communicator, x: Tensor, counts: Tensor, scales: Tensor, *, out: Tensor) -> None:
    """Write ``127 * scale * x``, within ±127 and with ties rounded away from zero. NaN gives 0.

    Args:
        x: bfloat16 ``[local experts, capacity, hidden]``, with contiguous rows.
        counts: ``Dispatched.counts``. Other rows are left as they are.
        scales: float32 ``[local experts]``.
        out: int8, shaped like ``x``, with contiguous rows.
    """
    ep.engine.to_int8(x, counts, scales, out)
