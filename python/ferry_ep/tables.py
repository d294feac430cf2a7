"""Local kernels on a routing or a plan, for interfaces that expose more of them than Ferry's does.

Each function is one launch on the current stream. It involves no other rank, never waits on the
host, and writes into tensors that the caller supplies, with any strides unless it says otherwise.
"""

from __future__ import annotations

from ferry_ep.communicator import Communicator
from ferry_ep.operators import engine_plan
from ferry_ep.options import DenseRouting, PlanTables, RoutingTables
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


def list_routes(
    ep: Communicator,
    *,
    routing_map: Tensor | None = None,
    topk_idx: Tensor | None = None,
    probs: Tensor | None = None,
    topk_weights: Tensor | None = None,
    num_experts: int | None = None,
    ids: Tensor,
    weights: Tensor | None = None,
) -> None:
    """Turn a routing in which a token has a set of experts into a dispatch's ids and weights.

    Args:
        routing_map: bool ``[tokens, experts]``.
        topk_idx: In its place: int16, int32 or int64, like ``ids``. A repeated expert is one route.
        probs: float32 ``[tokens, experts]``.
        topk_weights: In its place: float32, like ``topk_idx``. A repeated expert's are added.
        num_experts: Overrides the communicator's.
        ids: int32 ``[tokens, topk]``. It gets a map's experts in order, and then -1. A token with
            more routes than that gets an id which makes the dispatch fail, and say so.
        weights: float32, like ``ids``, if there are ``probs`` or ``topk_weights``.
    """
    routing = DenseRouting(routing_map, topk_idx, probs, topk_weights)
    experts = ep.num_experts if num_experts is None else num_experts
    ep.engine.list_routes(routing, experts, ids, weights)


def spread_routes(ep: Communicator, ids: Tensor, values: Tensor, *, out: Tensor) -> None:
    """Put each slot's value in its expert's column, and zero in the others.

    Args:
        ids: From ``list_routes``.
        values: float32, like ``ids``.
        out: float32 ``[tokens, experts]``.
    """
    ep.engine.spread_routes(ids, values, out)


def map_arrivals(
    ep: Communicator,
    plan: Plan,
    counts: Tensor,
    *,
    padded_counts: Tensor,
    arrivals: Tensor,
    local_map: Tensor,
) -> None:
    """Describe a plan of the expert layout as a dense routing.

    Args:
        counts: ``Dispatched.counts``.
        padded_counts: int64 ``[local experts]``: each count, rounded up to the plan's alignment.
        arrivals: int32 ``[1]``: how many tokens reached this rank.
        local_map: bool ``[plan.arrivals, local experts]``: their experts here. Rows past the last
            arrival are left as they are.
    """
    ep.engine.map_arrivals(engine_plan(ep.engine, plan), counts, padded_counts, arrivals, local_map)


def gather_slots(
    ep: Communicator,
    plan: Plan,
    x: Tensor,
    *,
    tokens: Tensor,
    tokens_per_rank: int,
    slot_rows: Tensor,
    fillers: Tensor,
    out: Tensor,
) -> None:
    """Copy rows of ``x`` into the expert layout, as an edited ``slot_rows`` lists them.

    An arrival's rows take those listed under their own slots, then those under its other slots, and
    then zeros. They are NaN if it lists more rows than it has, lists one past the end of ``x``, or
    is no longer in its place in ``tokens``.

    Args:
        tokens: As from ``describe_plan``, with the same ``tokens_per_rank``.
        slot_rows: ``[arrivals, topk]``: a row of ``x``, or -1.
        fillers: Two rows of as many bytes as those of ``x``: zeros, and NaN.
        out: In the plan's layout, with contiguous rows. Unused rows are left as they are.
    """
    own = engine_plan(ep.engine, plan)
    ep.engine.gather_slots(own, x, tokens, slot_rows, fillers, out, tokens_per_rank)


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
