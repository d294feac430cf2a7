"""What Ferry's SMs cost the expert GEMMs beside it, and a whole layer against plain torch.

One rank has the GPU, with one rank's share of DeepSeek-V3 at EP 8: 4096 tokens, and 32 experts that
get 32,768 rows. Its rows stay on the card, so this shows SMs and memory traffic, and no link.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import ferry_ep
import figures
import one_gpu
import torch
from ferry_ep.torch import grouped_linear
from figures import Figures, Row
from one_gpu import HIDDEN, TOPK, event, let_the_host_run_ahead

TOKENS, EXPERTS, INNER = 4096, 32, 2048
ROWS = TOKENS * TOPK
REPEATS = 7


def microseconds(*calls: Callable[[], object]) -> list[float]:
    """The median time of each call, when all start at once. The first has the higher priority."""
    streams = [torch.cuda.Stream(priority=-1 if i == 0 else 0) for i in range(len(calls))]
    runs = []
    for _ in range(REPEATS + 2):
        let_the_host_run_ahead()
        start, ends = event(), []
        for stream, call in zip(streams, calls, strict=True):
            with torch.cuda.stream(stream):
                stream.wait_event(start)
                call()
                ends.append(event())
        torch.cuda.synchronize()
        runs.append([start.elapsed_time(end) * 1000 for end in ends])
    return [statistics.median(times) for times in zip(*runs[2:], strict=True)]


class Layer:
    def __init__(self) -> None:
        def normal(*shape: int, scale: float = 1.0) -> torch.Tensor:
            return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale)

        torch.manual_seed(0)
        self.x, self.of_y = normal(TOKENS, HIDDEN).requires_grad_(), normal(TOKENS, HIDDEN)
        self.weights, self.ids = torch.rand(TOKENS, EXPERTS, device="cuda").topk(TOPK)
        self.weights.requires_grad_()
        self.up = normal(EXPERTS, 2 * INNER, HIDDEN, scale=HIDDEN**-0.5).requires_grad_()
        self.down = normal(EXPERTS, HIDDEN, INNER, scale=INNER**-0.5).requires_grad_()

    def experts(self, rows: Any, counts: torch.Tensor) -> torch.Tensor:
        gate, up = grouped_linear(rows, self.up, counts).chunk(2, dim=1)
        inner = torch.nn.functional.silu(gate) * up
        return grouped_linear(inner, self.down, counts)

    def on_ferry(self, ep: ferry_ep.Communicator) -> torch.Tensor:
        got = ep.dispatch(self.x, self.ids, self.weights, capacity=ROWS)
        y: torch.Tensor = ep.combine(self.experts(got.x, got.counts), got.plan)
        return y

    def on_torch(self) -> torch.Tensor:
        """A copy stands in for each all-to-all."""
        order = self.ids.flatten().argsort(stable=True)
        counts = (self.ids.view(-1, 1) == torch.arange(EXPERTS, device="cuda")).sum(0)
        rows = self.x.index_select(0, order // TOPK).clone()
        rows = self.experts(rows, counts).clone().index_select(0, order.argsort())
        weights = self.weights.to(rows.dtype)[:, None]
        return torch.bmm(weights, rows.view(TOKENS, TOPK, HIDDEN))[:, 0]

    def step(self, y: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves = self.x, self.weights, self.up, self.down
        return y.detach(), *torch.autograd.grad(y, leaves, self.of_y)


def communicator(sms: int | None) -> ferry_ep.Communicator:
    return ferry_ep.Communicator(None, EXPERTS, num_sms=sms, heap_bytes=3 << 30, timeout=5)


@torch.no_grad()
def beside_gemms(layer: Layer, sms: int) -> Row:
    """Time one micro-batch's dispatch and combine while another's experts run."""
    with communicator(sms) as ep:
        got = ep.dispatch(layer.x, layer.ids, layer.weights, capacity=ROWS)

        def communicate() -> None:
            ep.dispatch(layer.x, layer.ids, layer.weights, capacity=ROWS)
            ep.combine(got.x, got.plan)

        def compute() -> None:
            layer.experts(got.x, got.counts)

        (alone,), (gemms_alone,) = microseconds(communicate), microseconds(compute)
        # A persistent GEMM must leave these SMs out, or some of its blocks wait for the others.
        torch._C._set_sm_carveout_experimental(sms)
        communication, gemms = microseconds(communicate, compute)
        torch._C._set_sm_carveout_experimental(None)
        ep.check()
    return {
        "SMs": sms,
        "Communication alone": alone,
        "Communication": communication,
        "GEMMs alone": gemms_alone,
        "GEMMs": gemms,
        "GEMM slowdown, %": 100 * (gemms / gemms_alone - 1),
        "Step": max(communication, gemms),
    }


def whole_layer(layer: Layer, budgets: list[int], out: Figures) -> None:
    wanted = layer.step(layer.on_torch())

    def measure(name: str, forward: Callable[[], torch.Tensor]) -> None:
        for found, want in zip(layer.step(forward()), wanted, strict=True):
            error = (found - want).float().norm() / want.float().norm()
            if not error < 0.02:
                raise SystemExit(f"{name} is off torch's result by {error:.3g}")
        (first,), (both,) = microseconds(forward), microseconds(lambda: layer.step(forward()))
        out.add("layer", {"Rows moved by": name, "Forward": first, "Forward and backward": both})

    measure("torch, on every SM", layer.on_torch)
    for sms in budgets:
        with communicator(sms) as ep:
            measure(f"Ferry, on {sms} SMs", functools.partial(layer.on_ferry, ep))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sms", type=int, nargs="*", default=[2, 4, 6, 8, 10, 12, 14, 16, 20])
    parser.add_argument("--layer-sms", type=int, nargs="*", default=[12, 24, 64])
    figures.add_option(parser)
    arguments = parser.parse_args()

    out, layer = Figures(one_gpu.hardware(), arguments.json), Layer()
    for sms in arguments.sms:
        out.add("overlap", beside_gemms(layer, sms))
    whole_layer(layer, arguments.layer_sms, out)


if __name__ == "__main__":
    main()
