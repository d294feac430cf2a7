"""DeepSeek-V3's shape through ``deep_ep.Buffer``, with ordinary tensors and a process a rank.

On one GPU the ranks share it under MPS, and HBM stands in for the link. That says nothing about
NVLink. A time is the median of the slowest rank's, and includes any wait of the host. A round
trip is a layout, a BF16 dispatch with top-k and a combine. Those run eagerly and back to back, and
are timed by the wall clock.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import deep_ep_ranks
import numpy as np
import peers
import torch
import torch.distributed as dist
from ferry_ep.cli.bench.timer import Timer
from figures import Figures

if TYPE_CHECKING:
    from ferry_ep.cli.rank_context import RankContext

SAME_CALL = {
    "dispatch, FP8 pair with top-k": "Rank, FP8 dispatch",
    "dispatch, BF16 with top-k": "Rank, BF16 dispatch",
    "combine": "Rank, combine",
}
USUAL = {"ranks": 8, "experts": 256, "topk": 8, "sms": 14, "iterations": 20, "heap_mib": None}
SHAPES = {
    "cuda": USUAL | {"tokens": 4096, "hidden": 7168, "trip_tokens": [64, 512], "trips": 100},
    "cpu": USUAL | {"tokens": 64, "hidden": 256, "trip_tokens": [4, 16], "trips": 5},
}


class Batch:
    """One rank's inputs, which any rank can make again. Routing is uniform."""

    def __init__(self, ctx: RankContext, shape: argparse.Namespace, rank: int, tokens: int) -> None:
        generator = torch.Generator(ctx.device).manual_seed(rank)

        def uniform(columns: int) -> torch.Tensor:
            return torch.rand(tokens, columns, generator=generator, device=ctx.device)

        self.x = (uniform(shape.hidden) - 0.5).bfloat16()
        self.fp8 = self.x.to(torch.float8_e4m3fn)
        self.scales = uniform(-(-shape.hidden // 128))
        self.ids = uniform(shape.experts).topk(shape.topk).indices
        self.weights = uniform(shape.topk)
        self.local = -(-shape.experts // ctx.size)
        self.owners = self.ids // self.local
        ranks = torch.arange(ctx.size, device=ctx.device)
        self.mask = (self.owners[:, :, None] == ranks).any(dim=1)

    def arriving_at(self, rank: int) -> list[torch.Tensor]:
        """BF16 rows, FP8 rows as bytes, scales, local ids and weights."""
        here = self.owners == rank
        ids = torch.where(here, self.ids - rank * self.local, -1)
        parts = self.x, self.fp8.view(torch.uint8), self.scales, ids, self.weights * here
        return [part[self.mask[:, rank]] for part in parts]

    def combined(self, expert: Callable[[torch.Tensor, int], torch.Tensor]) -> torch.Tensor:
        """Combine's result if each rank returns ``expert(rows, rank)``.

        Each block of 8 ranks is summed and rounded before the blocks are added.
        """
        total = torch.zeros_like(self.x, dtype=torch.float32)
        for first in range(0, self.mask.shape[1], 8):
            block = torch.zeros_like(total)
            for rank, went in enumerate(self.mask.T[first : first + 8], first):
                block += expert(self.x, rank) * went[:, None]
            total += block.bfloat16()
        return total.bfloat16()


def expert(rows: torch.Tensor, rank: int) -> torch.Tensor:
    return rows * (rank + 1)


def time_round_trip(ctx: RankContext, shape: argparse.Namespace, buffer: Any, tokens: int) -> float:
    mine = Batch(ctx, shape, ctx.rank, tokens)
    x, ids, weights, samples = mine.x, mine.ids, mine.weights, []
    for _ in range(6):
        ctx.barrier()
        start = time.perf_counter()
        for _ in range(shape.trips):
            per_rank, per_block, per_expert, mask, _ = buffer.get_dispatch_layout(
                ids, shape.experts
            )
            rows, _, _, _, handle, _ = buffer.dispatch(
                x,
                num_tokens_per_rank=per_rank,
                num_tokens_per_rdma_rank=per_block,
                is_token_in_rank=mask,
                num_tokens_per_expert=per_expert,
                topk_idx=ids,
                topk_weights=weights,
            )
            sums, _, _ = buffer.combine(rows, handle)
        if ctx.on_gpu:
            torch.cuda.synchronize()
        samples.append(max(ctx.all_gather(time.perf_counter() - start)) / shape.trips * 1e6)
    buffer.runtime.check()
    right = torch.equal(sums, mine.combined(lambda rows, _: rows))
    deep_ep_ranks.require_right(ctx, f"a round trip of {tokens} tokens", right)
    return float(np.median(samples[1:]))  # The first run loads kernels and grows the allocator.


def time_calls(ctx: RankContext, shape: argparse.Namespace, buffer: Any) -> dict[str, float]:
    timer, times = Timer(ctx, buffer.runtime), {}
    mine = Batch(ctx, shape, ctx.rank, shape.tokens)
    sources = [
        Batch(ctx, shape, rank, shape.tokens).arriving_at(ctx.rank) for rank in range(ctx.size)
    ]
    rows, fp8, scales, ids, weights = map(torch.cat, zip(*sources, strict=True))
    del sources
    output, combined = expert(rows, ctx.rank), mine.combined(expert)

    def measure(name: str, call: Callable[[], Any], pick: Callable[[Any], Any], *want: Any) -> None:
        ctx.progress(name, len(times) / 6)
        timer.time(call, shape.iterations)  # A host that runs ahead makes torch's allocator grow.
        samples, results = timer.time(call, shape.iterations)
        buffer.runtime.check()
        right = all(torch.equal(a, b) for a, b in zip(pick(results), want, strict=True))
        deep_ep_ranks.require_right(ctx, name, right)
        times[name] = float(np.median(samples))

    def layout() -> Any:
        return buffer.get_dispatch_layout(mine.ids, shape.experts)

    slots = torch.bincount(mine.ids.flatten(), minlength=shape.experts).int()
    counts = mine.mask.sum(dim=0).int(), slots, mine.mask
    measure("get_dispatch_layout", layout, lambda got: (got[0], *got[2:4]), *counts)
    per_rank, per_block, per_expert, mask, _ = layout()
    routing = {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_rdma_rank": per_block,
        "num_tokens_per_expert": per_expert,
        "is_token_in_rank": mask,
        "topk_idx": mine.ids,
        "topk_weights": mine.weights,
    }
    measure(
        "dispatch, FP8 pair with top-k",
        lambda: buffer.dispatch((mine.fp8, mine.scales), **routing),
        lambda got: (got[0][0].view(torch.uint8), got[0][1], *got[1:3]),
        *(fp8, scales, ids, weights),
    )
    measure(
        "dispatch, BF16 with top-k",
        lambda: buffer.dispatch(mine.x, **routing),
        lambda got: got[:3],
        *(rows, ids, weights),
    )
    handle = buffer.dispatch(mine.x, **routing)[4]
    measure(
        "dispatch, BF16 cached", lambda: buffer.dispatch(mine.x, handle), lambda got: got[:1], rows
    )
    measure("combine", lambda: buffer.combine(output, handle), lambda got: got[:1], combined)
    measure(
        "combine with topk_weights",
        lambda: buffer.combine(output, handle, weights),
        lambda got: got[:2],
        *(combined, mine.weights),
    )
    return times


def run(ctx: RankContext, shape: argparse.Namespace) -> dict[str, Any]:
    from deep_ep import Buffer

    Buffer.set_num_sms(shape.sms)
    options = deep_ep_ranks.options_for(ctx)
    if shape.heap_mib is not None:
        options["heap_bytes"] = shape.heap_mib << 20
    group, device = dist.group.WORLD, str(ctx.device)
    buffer = Buffer(group, explicitly_destroy=True, device=device, options=options)
    trips = {tokens: time_round_trip(ctx, shape, buffer, tokens) for tokens in shape.trip_tokens}
    times = time_calls(ctx, shape, buffer)
    ctx.barrier()
    buffer.destroy()
    return {"device": deep_ep_ranks.device_name(ctx), "times": times, "round_trips": trips}


def show(out: Figures, report: dict[str, Any], usual: bool) -> None:
    def beside_v1(own: float, v1: int | None) -> dict[str, Any]:
        v1 = v1 if usual else None
        return {"Ferry": own, "DeepEP V1": v1, "Speed-up": v1 and v1 / own}

    for name, own in report["times"].items():
        out.add("times", {"Call": name} | beside_v1(own, peers.V1.get(SAME_CALL.get(name, ""))))
    for tokens, own in report["round_trips"].items():
        out.add(
            "round_trips", {"Tokens": tokens} | beside_v1(own, peers.V1_ROUND_TRIP.get(int(tokens)))
        )


if __name__ == "__main__":
    deep_ep_ranks.main(__doc__, "deep_ep_buffer:run", SHAPES, show)
