"""Decode's round trip between nodes, whose ranks are processes that share one GPU under MPS.

The environment chooses the link, as for gpu_nodes.py. A graph holds many round trips, as a model's
holds many layers, and a figure is a replay's time over their number. This says nothing about a NIC.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ferry_ep
import figures
import processes
import torch
import torch.distributed as dist
from ferry_ep.cli import launch
from ferry_ep.cli.errors import CommandError
from figures import Figures

if TYPE_CHECKING:
    from ferry_ep.cli.rank_context import RankContext

EXPERTS, TOPK, HIDDEN = 256, 8, 7168
LAYERS = 20


class Decode:
    """FP8 dispatch and BF16 combine in the masked layout, with sums that are known exactly."""

    def __init__(self, ctx: RankContext, ep: ferry_ep.Communicator, tokens: int) -> None:
        self.ctx, self.ep, self.capacity = ctx, ep, ctx.size * tokens
        torch.manual_seed(ctx.rank)
        # Powers of two, with the largest in every group of 128, pass through FP8 unchanged.
        self.x = torch.tensor([-4, 1, 2, 4]).cuda()[torch.randint(4, (tokens, HIDDEN))].bfloat16()
        self.x[:, ::128] = 4
        self.ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOPK).indices
        self.weights = torch.randint(1, 3, (tokens, TOPK), device="cuda").float()
        data, scales = self.dispatch(ep.dispatch).x
        # Loading one of torch's kernels meanwhile would hold up the test link's launches.
        torch.cuda.synchronize()
        self.rows = (data.bfloat16() * scales.repeat_interleave(128, -1)).bfloat16()

    def dispatch(self, call: Callable[..., Any]) -> Any:
        options = {"layout": "masked", "capacity": self.capacity, "quantize": "fp8"}
        return call(self.x, self.ids, self.weights, **options)

    def whole(self, rows: torch.Tensor) -> torch.Tensor:
        sums: torch.Tensor = self.ep.combine(rows, self.dispatch(self.ep.dispatch).plan)
        return sums

    def in_halves(self, rows: torch.Tensor) -> torch.Tensor:
        plan = self.dispatch(self.ep.dispatch_send).wait().plan
        sums: torch.Tensor = self.ep.combine_send(rows, plan, guard=False).wait()
        return sums

    def time(self, round_trip: Callable[[], torch.Tensor], replays: int) -> tuple[float, float]:
        """The slowest rank's median microseconds, and this rank's messages for an operation."""
        round_trip()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(LAYERS):
                sums = round_trip()
        self.ctx.barrier()
        samples, before = [], self.messages()
        for _ in range(replays):
            start = time.perf_counter()
            graph.replay()
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) * 1e6 / LAYERS)
        messages = (self.messages() - before) / (2 * LAYERS * replays)
        self.ep.check()
        right = torch.equal(sums, self.x * self.weights.sum(1, keepdim=True).bfloat16())
        if not all(self.ctx.all_gather(right)):
            raise CommandError("a sum is wrong")
        return max(self.ctx.all_gather(statistics.median(samples))), messages

    def messages(self) -> int:
        network = self.ep.network()
        assert network is not None
        return network.messages_sent


@torch.no_grad()
def run(ctx: RankContext, options: argparse.Namespace) -> dict[str, Any]:
    os.environ["FERRY_NODE_ID"] = str(ctx.rank // options.ranks_per_node)
    rows = []
    for reduction in options.reductions:
        settings = {"reduction": reduction, "num_sms": options.sms, "timeout": options.timeout}
        with ferry_ep.Communicator(dist.group.WORLD, EXPERTS, "cuda", **settings) as ep:
            for tokens in options.tokens:
                ctx.progress(reduction, len(rows) / len(options.tokens) / len(options.reductions))
                decode = Decode(ctx, ep, tokens)
                in_heap = ep.empty(decode.rows.shape, torch.bfloat16).copy_(decode.rows)
                calls = {
                    "Whole calls": functools.partial(decode.whole, decode.rows),
                    "From the heap": functools.partial(decode.whole, in_heap),
                    "In halves": functools.partial(decode.in_halves, decode.rows),
                }
                timed = {name: decode.time(call, options.replays) for name, call in calls.items()}
                rows.append(
                    {"Reduction, tokens": f"{reduction}, {tokens}"}
                    | {name: microseconds for name, (microseconds, _) in timed.items()}
                    | {"Messages an operation": timed["Whole calls"][1]}
                )
            network = ep.network()
    assert network is not None
    link = f"{network.library}, with {network.memory} memory"
    return {"hardware": f"one {torch.cuda.get_device_name()}, over {link}", "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--nodes", type=int, default=2)
    add("--ranks-per-node", type=int, default=4)
    add("--sms", type=int, default=14, help="the test link's copies need some of the GPU too")
    add("--tokens", type=int, nargs="+", default=[1, 16, 128])
    add("--reductions", nargs="+", choices=("fast", "exact"), default=["fast", "exact"])
    add("--replays", type=int, default=15)
    add("--timeout", type=float, default=10, help="seconds to wait for a rank")
    figures.add_option(parser)
    options = parser.parse_args()
    counts = [options.ranks_per_node, options.sms, options.replays, *options.tokens]
    if options.nodes < 2 or min(counts) < 1:
        parser.error("there must be 2 nodes or more, and every other number must be above 0")

    ranks = options.nodes * options.ranks_per_node
    job = launch.Job("decode_nodes:run", options, ranks, "cuda", options.timeout)
    report = processes.run(job, share_a_gpu=True)
    names = ("UCX_TLS", "FERRY_GPUDIRECT", "LD_PRELOAD")
    variables = " ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
    out = Figures(report["hardware"], options.json, variables)
    for row in report["rows"]:
        out.add("times", row)


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(f"error: {error}")
