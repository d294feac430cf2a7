"""Ferry's contract in plain NumPy: the oracle of the tests and of the benchmark.

Each function takes every rank's input, as a list in rank order, and gives what one rank must get::

    routes = [route(topk_idx, num_experts, r, weights=topk_weights) for r in range(ranks)]
    arrived = dispatch(x, routes[rank])       # compare it where routes[rank].defined is true
    summed = combine(expert_outputs, routes, rank)
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Indices = NDArray[np.int64]

GROUP = 128
"""Channels that share one FP8 scale."""
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
"""The magnitudes of FP4, by code."""
DOT_LANES = 256


@dataclass(frozen=True, eq=False)
class Route:
    """What one rank receives, and where its own slots go.

    Arrays with an entry for each output row have the output's leading shape: ``[rows]``, or
    ``[local experts, capacity]`` when masked.
    """

    layout: str
    source: Indices
    """The rank that each row came from, or -1 for a gap or an unused row."""
    token: Indices
    slot: Indices
    """-1 throughout in the rank layout, whose rows stand for all their slots."""
    defined: NDArray[np.bool_]
    """False for the unused rows under a capacity, which may hold anything."""
    counts: NDArray[np.int32]
    weights: NDArray[np.float32] | None
    topk_idx: Array | None
    """Local expert ids, in the rank layout only."""
    sent_to: Indices
    """``[tokens, topk]``: the rank that each of this rank's slots goes to, or -1."""
    sent_weights: NDArray[np.float32] | None


def _mix(v: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Murmur3's finaliser, after a step that keeps zero from being a fixed point."""
    v = v + np.uint32(0x9E3779B9)
    v = (v ^ (v >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    v = (v ^ (v >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return v ^ (v >> np.uint32(16))


def places(
    topk_idx: Array, placement: ArrayLike | None, weights: Array | None = None, rank: int = 0
) -> Indices:
    """The physical expert that each slot of ``rank``'s batch goes to, or -1.

    That is an index into the flattened placement table. Among an expert's replicas, a hash of the
    token's index, ids and weights chooses.
    """
    ids = topk_idx.astype(np.int64)
    if placement is None:
        return ids
    h: Array = _mix(np.arange(len(ids), dtype=np.uint32))
    for k in range(ids.shape[1]):
        h = _mix(h + ids[:, k].astype(np.uint32))
        if weights is not None:
            h = _mix(h + weights[:, k].view(np.uint32))
    choice = _mix(h[:, None] + np.arange(ids.shape[1], dtype=np.uint32)) + np.uint32(rank)
    table = np.ravel(placement)
    result = np.full_like(ids, -1)
    for expert in np.unique(ids[ids >= 0]):
        replicas = np.flatnonzero(table == expert)
        if len(replicas):
            result[ids == expert] = replicas[choice[ids == expert] % len(replicas)]
    return result


def expert_rows(
    counts: Indices, layout: str, alignment: int, capacity: int | None
) -> tuple[Indices, NDArray[np.bool_]]:
    """The flat positions of the used rows, and the mask of used rows and gaps."""
    aligned = -(-counts // alignment) * alignment
    if layout == "masked":
        if capacity is None or counts.max(initial=0) > capacity:
            raise ValueError(f"capacity is {capacity}, for counts of {counts.tolist()}")
        starts = np.arange(len(counts)) * capacity
        defined = np.arange(capacity) < aligned[:, None]
    else:
        starts = np.cumsum(aligned) - aligned
        defined = _leading_rows(int(aligned.sum()), capacity)
    shift = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return np.arange(counts.sum()) + shift, defined


def _leading_rows(rows: int, capacity: int | None) -> NDArray[np.bool_]:
    if capacity is not None and rows > capacity:
        raise ValueError(f"capacity is {capacity}, for {rows} rows")
    return np.arange(rows if capacity is None else capacity) < rows


def route(
    topk_idx: Sequence[Array],
    num_experts: int,
    rank: int,
    *,
    layout: str = "expert",
    alignment: int = 1,
    capacity: int | None = None,
    placement: ArrayLike | None = None,
    weights: Sequence[Array] | None = None,
) -> Route:
    """Work out ``rank``'s rows from every rank's routing. ``capacity`` is that rank's own."""
    if placement is None:
        width = -(-num_experts // len(topk_idx))
        local = min(max(num_experts - rank * width, 0), width)
    else:
        width = local = np.shape(placement)[1]

    # All tokens of the group, by (source rank, token).
    all_weights = None if weights is None else np.concatenate(weights)
    physical = np.concatenate(
        [
            places(ids, placement, None if weights is None else weights[source], source)
            for source, ids in enumerate(topk_idx)
        ]
    )
    sources = np.repeat(np.arange(len(topk_idx)), [len(ids) for ids in topk_idx])
    tokens = np.concatenate([np.arange(len(ids)) for ids in topk_idx])
    here = physical // width == rank
    counts = np.bincount(physical[here] % width, minlength=local)

    if layout == "rank":
        picked = np.flatnonzero(here.any(axis=1))
        slots = np.full_like(picked, -1)
        rows, defined = np.arange(len(picked)), _leading_rows(len(picked), capacity)
    else:
        order = np.argsort(physical[here], kind="stable")
        picked, slots = np.argwhere(here)[order].T
        rows, defined = expert_rows(counts, layout, alignment, capacity)

    def by_row(values: Array, fill: int) -> Array:
        result = np.full((defined.size, *values.shape[1:]), fill, values.dtype)
        result[rows] = values
        return result.reshape(defined.shape + values.shape[1:])

    row_weights = local_ids = None
    if layout == "rank":
        local_ids = by_row(np.where(here, physical % width, -1)[picked], -1)
        local_ids = local_ids.astype(topk_idx[rank].dtype)
        if all_weights is not None:
            row_weights = by_row(np.where(here, all_weights, np.float32(0))[picked], 0)
    elif all_weights is not None:
        row_weights = by_row(all_weights[picked, slots], 0)

    return Route(
        layout=layout,
        source=by_row(sources[picked], -1),
        token=by_row(tokens[picked], -1),
        slot=by_row(slots, -1),
        defined=defined,
        counts=counts.astype(np.int32),
        weights=row_weights,
        topk_idx=local_ids,
        sent_to=physical[sources == rank] // width,
        sent_weights=None if weights is None else weights[rank],
    )


def dispatch(x: Sequence[Array], route: Route) -> Array:
    """The rows that arrive, from every rank's ``[tokens, hidden]``. Other rows are zero bytes."""
    result = np.zeros((*route.source.shape, x[0].shape[1]), x[0].dtype)
    for source, rows in enumerate(x):
        wanted = route.source == source
        result[wanted] = rows[route.token[wanted]]
    return result


def _round(values: NDArray[np.float32], dtype: np.dtype[Any]) -> Array:
    """Round to nearest even. Every NaN becomes the one with every bit set but the sign."""
    result = values.astype(dtype)
    result.view(f"i{dtype.itemsize}")[np.isnan(values)] = np.iinfo(f"i{dtype.itemsize}").max
    return result


@np.errstate(all="ignore")
def combine(
    x: Sequence[Array] | Callable[[int, Indices], Array],
    routes: Sequence[Route],
    rank: int,
    *,
    reduction: str = "fast",
    weighted: bool = True,
    bias: Sequence[Array] = (),
    nodes: Sequence[Hashable] | None = None,
) -> Array:
    """``rank``'s sums, from every rank's expert output and route.

    Where the outputs are too large to hold at once, ``x(peer, rows)`` may compute just those rows
    of a peer's output, numbered as if it were flat.

    ``nodes`` gives each rank's node, as ``Communicator.nodes`` does. Where there are several, the
    sums of ``fast`` and of the rank layout are rounded once more, for each node.
    """
    if nodes is not None and len(nodes) != len(routes):
        raise ValueError(f"nodes has {len(nodes)} entries, for {len(routes)} ranks")

    def fetch(peer: int, rows: Indices) -> Array:
        if callable(x):
            return x(peer, rows)
        return x[peer].reshape(routes[peer].source.size, x[peer].shape[-1])[rows]

    mine = routes[rank]
    weights = mine.sent_weights if weighted and mine.layout != "rank" else None

    def add(total: NDArray[np.float32], peer: int, slot: int) -> None:
        """Add what ``peer`` holds for one slot of this rank's tokens."""
        theirs = routes[peer]
        rows = np.flatnonzero((theirs.source == rank) & (theirs.slot == slot))
        tokens = theirs.token.ravel()[rows]
        term = fetch(peer, rows).astype(np.float32)
        total[tokens] += term if weights is None else weights[tokens, slot, None] * term

    no_rows = fetch(rank, np.zeros(0, np.int64))
    tokens, topk = mine.sent_to.shape
    total = np.zeros((tokens, no_rows.shape[1]), np.float32)
    for term in bias:
        total += term.astype(np.float32)

    def add_rounded(
        total: NDArray[np.float32], partial: NDArray[np.float32], peers: Sequence[int]
    ) -> None:
        """Add the sum that ``peers`` made, to those tokens that have a slot there."""
        there = np.isin(mine.sent_to, peers).any(axis=1)
        total[there] += partial[there].astype(no_rows.dtype).astype(np.float32)

    def add_ranks(total: NDArray[np.float32], peers: Sequence[int]) -> None:
        for peer in peers:
            if mine.layout == "rank":
                add(total, peer, -1)
            else:
                partial = np.zeros_like(total)
                for slot in range(topk):
                    add(partial, peer, slot)
                add_rounded(total, partial, [peer])

    # Nodes come in the order of their lowest ranks.
    members: dict[Hashable, list[int]] = {}
    for peer in range(len(routes)):
        members.setdefault(0 if nodes is None else nodes[peer], []).append(peer)
    # Most ranks of a large group hold nothing of this rank's.
    holders = set(mine.sent_to.ravel().tolist())
    groups = [[peer for peer in peers if peer in holders] for peers in members.values()]

    if reduction == "exact" and mine.layout != "rank":
        for slot in range(topk):
            for peer in sorted(holders - {-1}):
                add(total, peer, slot)
    elif len(groups) == 1:
        add_ranks(total, groups[0])
    else:
        for peers in groups:
            partial = np.zeros_like(total)
            add_ranks(partial, peers)
            add_rounded(total, partial, peers)
    return _round(total, no_rows.dtype)


@np.errstate(all="ignore")
def dot(first: Array, second: Array) -> NDArray[np.float32]:
    """The dot product of each pair of rows, in the kernels' order of additions.

    Lane ``l`` adds the products of columns ``l``, ``l + 256``, and so on. Then the upper half of
    the lanes is added to the lower, until one is left.
    """
    products = first.astype(np.float32) * second.astype(np.float32)
    lanes = np.zeros((*products.shape[:-1], DOT_LANES), np.float32)
    for at in range(0, products.shape[-1], DOT_LANES):
        turn = products[..., at : at + DOT_LANES]
        lanes[..., : turn.shape[-1]] += turn
    while (half := lanes.shape[-1] // 2) > 0:
        lanes = lanes[..., :half] + lanes[..., half:]
    return _round(lanes[..., 0], lanes.dtype)


@np.errstate(all="ignore")
def combine_backward(
    gradient: Sequence[Array], x: Array, route: Route, *, weighted: bool = True
) -> tuple[Array, NDArray[np.float32] | None]:
    """From every rank's gradient of its sums: those of one rank's rows ``x`` and their weights."""
    rows = dispatch(gradient, route)
    if not weighted or route.layout == "rank" or route.weights is None:
        return rows, None
    scaled = np.float32(0) + route.weights[..., None] * rows.astype(np.float32)
    return _round(scaled, rows.dtype), np.where(route.source >= 0, dot(rows, x), np.float32(0))


def weights_backward(
    gradient: Sequence[NDArray[np.float32]], routes: Sequence[Route], rank: int
) -> NDArray[np.float32]:
    """From every rank's gradient of its rows' weights: that of ``rank``'s ``topk_weights``.

    The gradient of its tokens is the unweighted ``combine`` of those of the rows.
    """
    total = np.zeros(routes[rank].sent_to.shape, np.float32)
    for values, theirs in zip(gradient, routes, strict=True):
        mine = theirs.source == rank
        if theirs.topk_idx is None:
            total[theirs.token[mine], theirs.slot[mine]] += values[mine]
        else:
            total[theirs.token[mine]] += np.where(theirs.topk_idx >= 0, values, 0)[mine]
    return _round(total, total.dtype)


def _in_groups(x: Array, group: int) -> NDArray[np.float32]:
    values = np.pad(x.astype(np.float32), ((0, 0), (0, -x.shape[1] % group)))
    return values.reshape(len(x), values.shape[1] // group, group)


def _whole_words(scales: Array) -> Array:
    return np.pad(scales.view(np.uint8), ((0, 0), (0, -scales.shape[1] % 4))).view(scales.dtype)


def _nvfp4(x: Array, global_scale: ArrayLike) -> tuple[Array, Array]:
    copies = np.ravel(np.asarray(global_scale, np.float32))
    factor = copies[0]
    values = _in_groups(x, 16)
    amax = np.abs(values).max(axis=2)
    scales = np.minimum(amax * (np.float32(1) / np.float32(6)) * factor, np.float32(448))
    scales[~(np.isfinite(amax) & (copies == factor).all() & (0 < factor < np.inf))] = np.nan
    scales = _round(scales, np.dtype(ml_dtypes.float8_e4m3fn))

    divisor = scales.astype(np.float32)[:, :, None]
    scaled = np.where(divisor > 0, np.clip(values * factor / divisor, -6, 6), np.float32(0))
    size = np.abs(scaled)
    step = np.select([size < 2, size < 4], [0.5, 1], 2)
    codes = np.searchsorted(E2M1, np.rint(size / step) * step) + 8 * np.signbit(scaled)
    codes = codes.astype(np.uint8).reshape(len(x), amax.shape[1] * 16)[:, : x.shape[1]]
    return codes[:, 0::2] | codes[:, 1::2] << 4, _whole_words(scales)


@np.errstate(all="ignore")
def quantize(
    x: Array, mode: str = "fp8", global_scale: ArrayLike | None = None
) -> tuple[Array, Array]:
    """bf16 ``[tokens, hidden]`` to data and row-major scales, as ``dispatch(quantize=)`` does."""
    if (mode == "nvfp4") != (global_scale is not None):
        raise ValueError("nvfp4 needs a global_scale, and no other format takes one")
    if global_scale is not None:
        return _nvfp4(x, global_scale)
    tokens, hidden = x.shape
    values = _in_groups(x, 32 if mode == "mxfp8" else GROUP)
    amax = np.abs(values).max(axis=2, initial=np.float32(1e-4), where=~np.isnan(values))

    scales = amax * (np.float32(1) / np.float32(448))
    multiplier = np.float32(448) / amax
    if mode != "fp8":
        # Any mantissa bit carries into the exponent, which is ceil(log2(scale)) + 127.
        exponents = (scales.view(np.int32) + 0x7FFFFF) >> 23
        scales = (exponents << 23).view(np.float32)
        multiplier = np.float32(1) / scales
        if mode != "fp8_pow2":
            scales = _whole_words(exponents.astype(np.uint8))
        if mode == "fp8_ue8m0":
            scales = scales.view(np.int32)

    scaled = values * multiplier[:, :, None]
    scaled = scaled.reshape(tokens, values.shape[1] * values.shape[2])[:, :hidden]
    return _round(np.clip(scaled, -448, 448), np.dtype(ml_dtypes.float8_e4m3fn)), scales


def swizzle(scales: Array) -> Array:
    """What ``scale_layout="swizzled"`` makes of row-major ``[..., rows, columns]``."""
    *blocks, rows, columns = scales.shape
    padded = np.zeros((*blocks, -(-rows // 128) * 128, columns), scales.dtype)
    padded[..., :rows, :] = scales
    words = padded.view(np.uint32)
    tiles = words.reshape(*blocks, padded.shape[-2] // 128, 4, 32, words.shape[-1])
    return tiles.swapaxes(-3, -1).reshape(words.shape).copy().view(scales.dtype)


def unswizzle(scales: Array, rows: int) -> Array:
    """The inverse of ``swizzle``, for a tensor that had this many rows."""
    words = scales.view(np.uint32)
    *blocks, padded, columns = words.shape
    tiles = words.reshape(*blocks, padded // 128, columns, 32, 4).swapaxes(-3, -1)
    return tiles.reshape(words.shape)[..., :rows, :].copy().view(scales.dtype)
