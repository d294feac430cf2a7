"""Turn per-expert load into a placement table."""

from __future__ import annotations

import heapq
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ferry_ep.errors import UsageError

_EMPTY = -1


def balance(load: Any, world_size: int, experts_per_rank: int) -> NDArray[np.int32]:
    """Make a table for ``Communicator.set_placement`` that keeps the busiest rank's load low.

    Every expert gets an entry. Spare entries go to replicas of the hottest experts, each of which
    takes an equal share of its expert's load. No rank holds an expert twice. The table depends on
    the arguments alone, so ranks that pass the same ones need not exchange it.

    Args:
        load: Rows routed to each expert, as from ``Communicator.expert_load``: a list, an array or
            a tensor.
        world_size: Ranks in the group.
        experts_per_rank: How many physical experts each rank has room for.

    Returns:
        int32 ``[world_size, experts_per_rank]`` of expert ids, with -1 for an empty entry.
    """
    loads = _scaled_loads(load, world_size, experts_per_rank)
    best, lowest = None, np.inf
    # A replica can make things worse: three equal shares pack badly on two ranks. So compare with
    # the table that has none.
    for entries in dict.fromkeys((len(loads), world_size * experts_per_rank)):
        replicas = _count_replicas(loads, entries, most=world_size)
        # An empty entry of the table, which is -1, indexes the appended zero.
        share = np.append(loads / replicas, 0.0)
        table = _deal(share, replicas, world_size, experts_per_rank)
        while _relieve_busiest(table, share):
            pass
        busiest = share[table].sum(axis=1).max()
        if busiest <= lowest * (1 + 1e-9):
            best, lowest = table, busiest
    assert best is not None
    # As unsigned numbers, the empty entries sort last.
    return np.sort(best.view(np.uint32), axis=1).view(np.int32)


def _scaled_loads(load: Any, world_size: int, experts_per_rank: int) -> NDArray[np.float64]:
    """The loads, scaled to at most 1 so that no sum overflows."""
    for name, value in (("world_size", world_size), ("experts_per_rank", experts_per_rank)):
        if not isinstance(value, int | np.integer) or value < 1:
            raise UsageError(f"balance: {name} is {value!r}, but must be an integer of 1 or more")
    try:
        loads = np.array(load.tolist() if hasattr(load, "tolist") else load, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"balance: load must hold one number for each expert: {error}") from error
    if loads.ndim != 1 or loads.size == 0:
        raise UsageError(
            f"balance: load has shape {list(loads.shape)}, but must hold one number for each expert"
        )
    bad = np.flatnonzero(~np.isfinite(loads) | (loads < 0))
    if bad.size:
        raise UsageError(
            f"balance: expert {bad[0]} has load {loads[bad[0]]:g}, but it must be finite and 0 or "
            "more"
        )
    if world_size * experts_per_rank < loads.size:
        raise UsageError(
            f"balance: {world_size} ranks of {experts_per_rank} places cannot hold {loads.size} "
            f"experts; raise experts_per_rank to {-(-loads.size // world_size)}"
        )
    scaled: NDArray[np.float64] = loads / (loads.max() or 1.0)
    return scaled


def _count_replicas(loads: NDArray[np.float64], entries: int, most: int) -> NDArray[np.int64]:
    """Give each spare entry to the expert whose replicas carry the most."""
    replicas = np.ones(len(loads), np.int64)
    hottest = [(-load, expert) for expert, load in enumerate(loads) if load > 0 and most > 1]
    heapq.heapify(hottest)
    for _ in range(entries - len(loads)):
        if not hottest:
            break
        _, expert = heapq.heappop(hottest)
        replicas[expert] += 1
        if replicas[expert] < most:
            heapq.heappush(hottest, (-loads[expert] / replicas[expert], expert))
    return replicas


def _deal(
    share: NDArray[np.float64], replicas: NDArray[np.int64], ranks: int, width: int
) -> NDArray[np.int32]:
    """Deal the replicas, heaviest first, each to the lightest of the ranks that hold the fewest.

    Ranks then never differ by more than one expert, so there is always one with room that lacks
    the expert.
    """
    table = np.full((ranks, width), _EMPTY, np.int32)
    held, totals = np.zeros(ranks, np.int64), np.zeros(ranks)
    for expert in np.argsort(-share[:-1], kind="stable"):
        chosen = np.lexsort((totals, held))[: replicas[expert]]
        table[chosen, held[chosen]] = expert
        held[chosen] += 1
        totals[chosen] += share[expert]
    return table


def _relieve_busiest(table: NDArray[np.int32], share: NDArray[np.float64]) -> bool:
    """Make the swap that most helps the busiest rank, if any does. An empty entry swaps too."""
    shares = share[table]
    totals = shares.sum(axis=1)
    busiest = int(totals.argmax())
    mine = table[busiest]

    # Indexed by [my column, other rank, its column].
    moved = shares[busiest][:, None, None] - shares
    gain = np.minimum(moved, (totals[busiest] - totals)[:, None] - moved)
    same = (mine[:, None, None] == table) & (table != _EMPTY)
    gain[same.any(axis=2)[:, :, None] | same.any(axis=0)] = 0

    column, rank, theirs = np.unravel_index(gain.argmax(), gain.shape)
    if gain[column, rank, theirs] <= 1e-6 * totals[busiest]:
        return False
    mine[column], table[rank, theirs] = table[rank, theirs], mine[column]
    return True


def checked_table(table: ArrayLike, world_size: int, num_experts: int) -> NDArray[np.int64]:
    """Check a table that a caller gave to ``set_placement``, and give it as an array."""
    try:
        entries = np.asarray(table.cpu() if hasattr(table, "cpu") else table)
    except ValueError as error:
        raise UsageError("set_placement: the table's rows differ in length") from error
    if entries.ndim != 2 or len(entries) != world_size or entries.dtype.kind not in "iu":
        raise UsageError(
            f"set_placement: the table is {entries.dtype} {list(entries.shape)}, but must hold "
            f"integers with one row for each of the {world_size} ranks"
        )
    outside = entries[(entries < -1) | (entries >= num_experts)]
    if outside.size:
        raise UsageError(
            f"set_placement: the table has the expert {outside[0]}, but ids must be from 0 to "
            f"{num_experts - 1}, or -1 for an empty place"
        )
    return entries.astype(np.int64)


def default_table(world_size: int, num_experts: int) -> NDArray[np.int64]:
    """The placement of a communicator that has been given no table."""
    entries = np.arange(-(-num_experts // world_size) * world_size)
    return np.where(entries < num_experts, entries, -1).reshape(world_size, -1)
