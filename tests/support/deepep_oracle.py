"""What DeepEP's calls give, in plain NumPy. It shares nothing with Ferry or its reference.

A list has an entry for each rank. `masks[source]` is bool `[tokens, ranks]`: where each token goes.
"""

import ml_dtypes
import numpy as np

BF16, FP8, F32 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float32


def round_up(count, multiple):
    return -(-count // multiple) * multiple


def owners(ids, experts, ranks):
    """The rank of each slot's expert, or -1."""
    return np.where((ids >= 0) & (ids < experts), ids // -(-experts // ranks), -1)


def layout(ids, experts, ranks):
    """Tokens for each rank, for each block of 8 ranks, slots for each expert, and the mask."""
    mask = (owners(ids, experts, ranks)[:, :, None] == np.arange(ranks)).any(axis=1)
    blocks = [mask[:, first : first + 8].any(axis=1).sum() for first in range(0, ranks, 8)]
    return (
        mask.sum(axis=0).astype(np.int32),
        np.array(blocks, np.int32) if ranks > 8 else None,
        np.array([(ids == expert).sum() for expert in range(experts)], np.int32),
        mask,
    )


def received(arrays, masks, rank):
    """The rows that reach `rank`, by source and then by token."""
    return np.concatenate([rows[mask[:, rank]] for rows, mask in zip(arrays, masks, strict=True)])


def returned(outputs, masks, rank):
    """For each of this rank's tokens, a dict from the ranks that it went to, to their rows."""
    terms = [{} for _ in masks[rank]]
    for peer, rows in enumerate(outputs):
        first = sum(mask[:, peer].sum() for mask in masks[:rank])
        for row, token in enumerate(np.flatnonzero(masks[rank][:, peer]), first):
            terms[token][peer] = rows[row]
    return terms


def add(terms, width, dtype=BF16):
    """One stage of a sum: from zero, in fp32, in this order, and rounded once."""
    total = np.zeros(width, F32)
    for term in terms:
        total = total + term.astype(F32)
    return total.astype(dtype)


def v1_sum(rows, biases, ranks, width):
    """One token's sum. `rows` is a dict by rank."""
    if ranks <= 8:
        return add([*biases, *(rows[peer] for peer in sorted(rows))], width)
    blocks = sorted({peer // 8 for peer in rows})
    partial = [add([rows[peer] for peer in sorted(rows) if peer // 8 == b], width) for b in blocks]
    return add([*biases, *partial], width)


def v2_stage(parts, group_of, width):
    """Sum `(slot, rank, row)` parts by group. Each sum is ordered as its highest slot."""
    groups = {}
    for part in parts:
        groups.setdefault(group_of(part[1]), []).append(part)
    sums = [(*group[-1][:2], add([row for *_, row in group], width)) for group in groups.values()]
    return sorted(sums, key=lambda part: part[0])


def v2_sum(parts, biases, width, by_rank, domain):
    """One token's sum, from `(slot, rank, row)` in slot order. `domain` is a size, or None."""
    if by_rank:
        parts = v2_stage(parts, lambda rank: rank, width)
    if domain:
        parts = v2_stage(parts, lambda rank: rank // domain, width)
    return add([*biases, *(row for *_, row in parts)], width)


def quantize(x, round_scale=False, use_ue8m0=False):
    """The low-latency dispatch's FP8 data and scales."""
    tokens, hidden = x.shape
    groups = x.astype(F32).reshape(tokens, hidden // 128, 128)
    largest = np.maximum(np.abs(groups).max(axis=2), F32(1e-4))
    multiplier, scales = F32(448) / largest, largest * (F32(1) / F32(448))
    if round_scale:
        fraction, exponent = np.frexp(scales)
        power = exponent - (fraction == 0.5)
        multiplier, scales = np.ldexp(F32(1), -power), np.ldexp(F32(1), power)
    if use_ue8m0:
        scales = (power + 127).astype(np.uint8).view("<i4")
    data = np.clip(groups * multiplier[:, :, None], -448, 448).astype(FP8)
    return data.reshape(tokens, hidden), scales
