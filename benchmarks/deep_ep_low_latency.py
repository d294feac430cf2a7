"""A decode round trip through ``deep_ep.Buffer``, with hooks as vLLM calls it, and natively.

DeepSeek-V3's shape, with an FP8 dispatch and a process a rank. On one GPU the ranks share it under
MPS. A CUDA graph holds many round trips back to back, as a model's does, and the time of one is the
median of the slowest rank's. Host time is how long the eager calls hold the host. On the CPU both
are the time of the eager calls.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import deep_ep_ranks
import ferry_ep
import numpy as np
import torch
import torch.distributed as dist
from ferry_ep.cli.bench.timer import Timer
from figures import Figures

if TYPE_CHECKING:
    from ferry_ep.cli.rank_context import RankContext

USUAL = {"ranks": 8, "experts": 256, "topk": 8}
SHAPES = {
    "cuda": USUAL | {"tokens": [1, 128], "hidden": 7168, "layers": 100, "iterations": 10},
    "cpu": USUAL | {"tokens": [1, 8], "hidden": 256, "layers": 4, "iterations": 10},
}
NATIVE, HOOKS = "Native, whole calls", "deep_ep with hooks"

Result = tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor, torch.Tensor]
"""The FP8 rows with their scales, the counts, and the sums."""


class Layer:
    """One rank's batch, its experts' output, and the ways to make a round trip with them."""

    def __init__(
        self, ctx: RankContext, shape: argparse.Namespace, tokens: int, buffer: Any, ep: Any
    ) -> None:
        generator = torch.Generator(ctx.device).manual_seed(ctx.rank)

        def uniform(columns: int) -> torch.Tensor:
            return torch.rand(tokens, columns, generator=generator, device=ctx.device)

        self.buffer, self.ep, self.most, self.experts = buffer, ep, max(shape.tokens), shape.experts
        self.x = (uniform(shape.hidden) - 0.5).bfloat16()
        self.ids, self.weights = (
            uniform(shape.experts).topk(shape.topk).indices,
            uniform(shape.topk),
        )
        self.out = torch.empty_like(self.x)
        self.options = {
            "layout": "masked",
            "capacity": ctx.size * self.most,
            "quantize": "fp8",
            "scale_layout": "column",
            "rules": ferry_ep.Rules(max_tokens=self.most),
        }

        # Expert e multiplies a row by e + 1.
        rows, self.counts, handle, *_ = buffer.low_latency_dispatch(
            self.x, self.ids, self.most, self.experts, use_fp8=False
        )
        self.used = torch.arange(rows.shape[1], device=ctx.device) < self.counts[:, None]
        self.rows = rows[self.used].float()
        first = ctx.rank * -(-shape.experts // ctx.size)
        factors = torch.arange(first + 1, first + 1 + len(rows), device=ctx.device)
        self.output = rows.mul_(factors[:, None, None].bfloat16())
        sums = torch.zeros_like(self.x, dtype=torch.float32)
        for ids, weights in zip(self.ids.T, self.weights.T, strict=True):
            sums += weights[:, None] * (self.x * (ids[:, None] + 1).bfloat16())
        self.sums, self.handle = sums.bfloat16(), handle

    def fill_combine_buffer(self) -> None:
        """The experts' work is not timed. A combine hands this memory on to the next one."""
        self.buffer.get_next_low_latency_combine_buffer(self.handle).copy_(self.output)
        self.buffer.low_latency_combine(
            self.output, self.ids, self.weights, self.handle, zero_copy=True
        )

    def is_right(self, result: Result) -> bool:
        (data, scales), counts, sums = result
        values = data.view(torch.uint8)[self.used].view(data.dtype).float()
        rows = values * scales[self.used].repeat_interleave(128, dim=1)[:, : values.shape[1]]
        close = torch.allclose(rows, self.rows, rtol=2**-4 + 1e-6, atol=1e-5)
        return close and torch.equal(counts, self.counts) and torch.equal(sums, self.sums)

    def native(self) -> Result:
        got = self.ep.dispatch(self.x, self.ids, self.weights, **self.options)
        return got.x, got.counts, self.ep.combine(self.output, got.plan)

    def native_halves(self) -> Result:
        got = self.ep.dispatch_send(self.x, self.ids, self.weights, **self.options).wait()
        return got.x, got.counts, self.ep.combine_send(self.output, got.plan).wait()

    def hooks(self, zero_copy: bool = False) -> Result:
        rows, counts, handle, _, hook = self.buffer.low_latency_dispatch(
            self.x,
            self.ids,
            self.most,
            self.experts,
            use_fp8=True,
            async_finish=False,
            return_recv_hook=True,
        )
        hook()
        if zero_copy:
            self.buffer.get_next_low_latency_combine_buffer(handle)
        sums, _, hook = self.buffer.low_latency_combine(
            self.output,
            self.ids,
            self.weights,
            handle,
            async_finish=False,
            zero_copy=zero_copy,
            return_recv_hook=True,
            out=self.out,
        )
        hook()
        return rows, counts, sums

    def ways(self) -> dict[str, Callable[[], Result]]:
        return {
            NATIVE: self.native,
            "Native, halves": self.native_halves,
            HOOKS: self.hooks,
            "With zero_copy": lambda: self.hooks(zero_copy=True),
        }


def repeated(way: Callable[[], Result], layers: int) -> Callable[[], Result]:
    def model() -> Result:
        for _ in range(layers - 1):
            way()
        return way()

    return model


@torch.no_grad()
def run(ctx: RankContext, shape: argparse.Namespace) -> dict[str, Any]:
    from deep_ep import Buffer

    group, device, options = dist.group.WORLD, str(ctx.device), deep_ep_ranks.options_for(ctx)
    most = max(shape.tokens)
    size = Buffer.get_low_latency_rdma_size_hint(most, shape.hidden, ctx.size, shape.experts)
    window = ferry_ep.window_needed(ctx.size, most, 2 * shape.hidden, shape.topk)
    own = options | ({"window_bytes": window} if most > 128 else {})
    report: dict[str, Any] = {"device": deep_ep_ranks.device_name(ctx), "times": {}, "host": {}}
    for turn, tokens in enumerate(shape.tokens):
        ctx.progress(f"{tokens} tokens", turn / len(shape.tokens))
        ep = ferry_ep.Communicator(group, shape.experts, device, reduction="exact", **own)
        buffer = Buffer(
            group, 0, size, True, explicitly_destroy=True, device=device, options=options
        )
        layer = Layer(ctx, shape, tokens, buffer, ep)
        layer.fill_combine_buffer()
        times = report["times"][tokens] = {}
        for name, way in layer.ways().items():
            # A communicator's first call in a graph waits for its last eager one. So the call that
            # aligns the ranks, which is not timed, must be on the same communicator.
            timer = Timer(ctx, ep if name.startswith("Native") else buffer.runtime)
            timer.time(way, 1)
            if turn == 0 and name != "With zero_copy":
                report["host"][name] = timer.host_time(way)
            layer.out.zero_()
            time = timer.time_in_graph if ctx.on_gpu else timer.time
            samples, result = time(repeated(way, shape.layers), shape.iterations)
            deep_ep_ranks.require_right(ctx, name, layer.is_right(result))
            times[name] = float(np.median(samples)) / shape.layers
        slow = buffer.runtime.info.slow_calls
        times["Slow calls"] = sum(ctx.all_gather(slow.window + slow.schedule + slow.heap))
        ep.close()
        buffer.destroy()
    return report


def show(out: Figures, report: dict[str, Any], _: bool) -> None:
    for tokens, times in report["times"].items():
        out.add("times", {"Tokens": tokens} | times)
    host, tokens = report["host"], next(iter(report["times"]))
    out.add("host", {"Tokens": tokens} | host | {"Ratio": host[HOOKS] / host[NATIVE]})


if __name__ == "__main__":
    deep_ep_ranks.main(__doc__, "deep_ep_low_latency:run", SHAPES, show)
