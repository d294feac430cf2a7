"""DeepSeek-V3's shape through ``deep_ep.Buffer``, with ordinary tensors and a process a rank.

On one GPU the ranks share it under MPS, and HBM stands in for the link. That says nothing about
NVLink. A time is the median of the slowest rank's, and includes any wait of the host.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ferry_ep
import figures
import numpy as np
import peers
import torch
import torch.distributed as dist
from ferry_ep.cli import launch, machine, mps
from ferry_ep.cli.bench.timer import Timer
from ferry_ep.cli.errors import CommandError
from ferry_ep.cli.progress import showing_progress
from figures import Figures

if TYPE_CHECKING:
    from ferry_ep.cli.rank_context import RankContext

DROP_IN = Path(__file__).resolve().parents[1] / "dropin"
TIMEOUT = 20.0
SAME_CALL = {
    "dispatch, FP8 pair with top-k": "Rank, FP8 dispatch",
    "dispatch, BF16 with top-k": "Rank, BF16 dispatch",
    "combine": "Rank, combine",
}
SHAPES = {
    "cuda": {"tokens": 4096, "hidden": 7168},
    "cpu": {"tokens": 64, "hidden": 256},
}


class Batch:
    """One rank's inputs, which any rank can make again. Routing is uniform."""

    def __init__(self, ctx: RankContext, shape: argparse.Namespace, rank: int) -> None:
        generator = torch.Generator(ctx.device).manual_seed(rank)

        def uniform(columns: int) -> torch.Tensor:
            return torch.rand(shape.tokens, columns, generator=generator, device=ctx.device)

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

    def combined(self) -> torch.Tensor:
        """Combine's result if each rank returns ``expert`` of its rows.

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


def run(ctx: RankContext, shape: argparse.Namespace) -> dict[str, Any]:
    from deep_ep import Buffer

    Buffer.set_num_sms(shape.sms)
    group, device = dist.group.WORLD, str(ctx.device)
    options = {"timeout": TIMEOUT} | ({} if ctx.on_gpu else {"num_sms": 1})
    if shape.heap_mib is not None:
        options["heap_bytes"] = shape.heap_mib << 20
    buffer = Buffer(group, explicitly_destroy=True, device=device, options=options)
    barrier_ep = ferry_ep.Communicator(
        group, ctx.size, device, heap_bytes=0, num_sms=1, timeout=TIMEOUT
    )
    timer, times = Timer(ctx, barrier_ep), {}

    mine = Batch(ctx, shape, ctx.rank)
    sources = [Batch(ctx, shape, rank).arriving_at(ctx.rank) for rank in range(ctx.size)]
    rows, fp8, scales, ids, weights = map(torch.cat, zip(*sources, strict=True))
    del sources
    output, combined = expert(rows, ctx.rank), mine.combined()

    def measure(name: str, call: Callable[[], Any], pick: Callable[[Any], Any], *want: Any) -> None:
        ctx.progress(name, len(times) / 6)
        timer.time(call, shape.iterations)  # A host that runs ahead makes torch's allocator grow.
        samples, results = timer.time(call, shape.iterations)
        buffer.runtime.check()
        right = all(torch.equal(a, b) for a, b in zip(pick(results), want, strict=True))
        if not all(ctx.all_gather(right)):
            raise CommandError(f"the result of {name} is wrong")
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
    ctx.barrier()
    barrier_ep.close()
    buffer.destroy()
    name = torch.cuda.get_device_name(ctx.device) if ctx.on_gpu else machine.cpu_name()
    return {"device": name, "times": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cuda", help="cpu takes a tiny shape")
    defaults = {"ranks": 8, "experts": 256, "topk": 8, "sms": 14, "iterations": 20}
    for name in (*defaults, "tokens", "hidden", "heap_mib"):
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N")
    figures.add_option(parser)
    defaults |= SHAPES[parser.parse_args().device]
    parser.set_defaults(**defaults)
    shape = parser.parse_args()

    sys.path.insert(0, str(DROP_IN))  # The ranks inherit it.
    shared = 0 < machine.probe(shape.device).gpus < shape.ranks
    job = launch.Job("deep_ep_buffer:run", shape, shape.ranks, shape.device, TIMEOUT)
    with mps.service(start=shared) as service, showing_progress() as progress:
        if shared and not service.kind:
            raise CommandError("the ranks share a GPU, and MPS could not be started")
        report = launch.run(job, service, progress)

    out = Figures(f"one {report['device']}", shape.json)
    like_v1 = shape.device == "cuda" and all(getattr(shape, k) == v for k, v in defaults.items())
    for name, time in report["times"].items():
        v1 = peers.V1.get(SAME_CALL.get(name, "")) if like_v1 else None
        out.add(
            "times", {"Call": name, "Ferry": time, "DeepEP V1": v1, "Speed-up": v1 and v1 / time}
        )


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(f"error: {error}")
