"""How well the fused layer hides a modelled NVLink. No NVLink is involved.

The ranks are threads of one process, each on SMs of its own, with the kernels of link_model/. Each
has the rows, and the bytes on its link, of one rank of eight, as in nvlink.py's whole ranks.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import ferry_ep
import figures
import nvlink
import one_gpu
import torch
from figures import Figures
from nvlink import RANKS_A_TOKEN, TOPK, Link


class Model(NamedTuple):
    tokens: int
    hidden: int
    inner: int
    held: int


MODELS = {"V3": Model(4096, 7168, 2048, 32), "Qwen3-30B": Model(8192, 2048, 768, 16)}


def streams_on_own_sms(count: int) -> list[torch.cuda.Stream]:
    """A stream in each of `count` green contexts, which share out the GPU."""
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    resource, of_sms, in_pairs = ctypes.c_uint64 * 18, 1, 1  # From cuda.h.

    def call(name: str, *args: Any) -> None:
        if status := getattr(driver, name)(*args):
            raise SystemExit(f"error: {name} failed with CUDA error {status}")

    whole, parts, made = resource(), (resource * count)(), ctypes.c_uint(count)
    each = torch.cuda.get_device_properties().multi_processor_count // count // 2 * 2
    call("cuDeviceGetDevResource", 0, whole, of_sms)
    call("cuDevSmResourceSplitByCount", parts, ctypes.byref(made), whole, None, in_pairs, each)
    streams = []
    for part in parts:
        description, context, stream = handle(), handle(), handle()
        call("cuDevResourceGenerateDesc", ctypes.byref(description), part, 1)
        call("cuGreenCtxCreate", ctypes.byref(context), description, 0, 1)
        call("cuGreenCtxStreamCreate", ctypes.byref(stream), context, 1, 0)
        streams.append(torch.cuda.ExternalStream(stream.value))
    return streams


def routing(model: Model, ranks: int, rank: int, skewed: bool) -> torch.Tensor:
    """Two slots for each rank. With skew, rank 0 gets both, and expert n has the weight 1/n."""
    tokens = round(model.tokens * RANKS_A_TOKEN * 7 / 8 / (ranks - 1))
    popularity = torch.arange(1.0, model.held + 1) ** -float(skewed)
    ids = popularity.expand(tokens * ranks, -1).multinomial(2).view(tokens, ranks, 2)
    ids += model.held * torch.arange(ranks)[:, None]
    second = torch.full((ranks,), TOPK / RANKS_A_TOKEN - 1)
    second[0] = 1 if skewed else second[0]
    ids[..., 1][torch.rand(tokens, ranks) > second] = -1
    ids[:, rank][torch.rand(tokens) > (ranks - 1) / 7] = -1
    return ids.flatten(1)


class Case:
    def __init__(self, model: Model, ranks: int, skewed: bool) -> None:
        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(*shape, dtype=torch.bfloat16) * shape[-1] ** -(len(shape) // 3 / 2)

        self.model = model
        self.ids = [routing(model, ranks, rank, skewed) for rank in range(ranks)]
        everyone = torch.cat(self.ids)
        self.rows = int((everyone[everyone >= 0] // model.held).bincount().max())
        tokens, (_, hidden, inner, held) = len(self.ids[0]), model
        self.leaves = [
            [
                each.requires_grad_()
                for each in (
                    normal(tokens, hidden),
                    torch.rand(ids.shape),
                    normal(held, 2 * inner, hidden),
                    normal(held, hidden, inner),
                )
            ]
            for ids in self.ids
        ]

    def layer(self, ep: ferry_ep.Communicator, backward: bool) -> torch.Tensor:
        x, weights, gate_up, down = leaves = self.leaves[ep.rank]
        with torch.set_grad_enabled(backward):
            y = ep.experts(x, self.ids[ep.rank], weights, gate_up, down, capacity=self.rows)
        if backward:
            torch.autograd.grad(y, leaves, x.detach())
        return y.detach()

    @torch.no_grad()
    def check(self, y: torch.Tensor) -> None:
        """Rank 0's last tokens, against fp32."""
        x, weights, _, _ = (each[-4:] for each in self.leaves[0])
        expected = torch.zeros(x.shape)
        for token, ids in enumerate(self.ids[0][-4:].tolist()):
            for weight, expert in zip(weights[token], ids, strict=True):
                if expert >= 0:
                    rank, local = divmod(expert, self.model.held)
                    gate_up, down = (each[local].float() for each in self.leaves[rank][2:])
                    gate, up = (gate_up @ x[token].float()).chunk(2)
                    expected[token] += weight * (down @ (torch.nn.functional.silu(gate) * up))
        if not (y[-4:] - expected).norm() < 0.01 * expected.norm():
            raise SystemExit("the layer's sums are wrong")

    def gemms(self, backward: bool) -> Callable[[], None]:
        """The busiest rank's rows in equal groups, once for each rank, on the whole GPU."""
        _, hidden, inner, held = self.model
        x, both, joined = (
            torch.randn(held, self.rows // held, width, dtype=torch.bfloat16)
            for width in (hidden, 2 * inner, inner)
        )
        gate_up, down = (each.detach() for each in self.leaves[0][2:])
        pairs = [(x, gate_up.mT), (joined, down.mT)]
        if backward:
            pairs += [(x, down), (both, gate_up), (both.mT, x), (x.mT, joined)]

        def run() -> None:
            for left, right in pairs * len(self.ids):
                torch.bmm(left, right)

        return run


def link_totals(eps: list[ferry_ep.Communicator]) -> torch.Tensor:
    """The bytes that have left each rank, and those that have come to it."""
    counts = [ep.link_bytes() for ep in eps]
    pairs = torch.tensor([c.written for c in counts]) + torch.tensor([c.read for c in counts]).T
    return torch.cat([pairs.sum(0), pairs.sum(1)])


def measure(case: Case, link: Link, streams: list[torch.cuda.Stream], repeats: int) -> figures.Row:
    link.set()
    # A rank with a GPU of its own takes half of it by default, but one that shares it an eighth.
    half = torch.cuda.get_device_properties().multi_processor_count // len(streams) // 2
    eps = one_gpu.communicators(len(streams), len(streams) * case.model.held, num_sms=half)
    row: figures.Row = {}
    for backward in (False, True):
        gemms, before = case.gemms(backward), link_totals(eps)
        layers, bare = [], []
        for _ in range(repeats):
            time, sums = one_gpu.time_together(
                streams, lambda rank, both=backward: case.layer(eps[rank], both), 1
            )
            layers.append(time)
            bare.append(one_gpu.time_together([torch.cuda.current_stream()], lambda _, run=gemms: run(), 1)[0])
        case.check(sums[0])
        on_link = int((link_totals(eps) - before).max()) / (3 * repeats) / link.gb_per_s / 1000
        layer, floor = statistics.median(layers), statistics.median(bare)
        name = "With backward" if backward else "Forward"
        row |= {
            f"{name}, µs": layer,
            f"GEMMs{' ' * backward}": floor,
            f"Link{' ' * backward}": on_link,
            f"Over the longer{' ' * backward}": layer / max(floor, on_link),
        }
    for ep in eps:
        ep.close()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=(2, 4), default=[2, 4])
    parser.add_argument("--repeats", type=int, default=3)
    figures.add_option(parser)
    arguments = parser.parse_args()
    nvlink.require_model()
    torch.set_default_device("cuda")
    torch.manual_seed(0)

    hardware = f"a model of NVLink on {one_gpu.hardware()}"
    out = Figures(hardware, arguments.json, f"LD_PRELOAD={os.environ['LD_PRELOAD']}")
    for ranks in arguments.ranks:
        torch.cuda.synchronize()
        streams = streams_on_own_sms(ranks)
        for name, model in MODELS.items():
            for skewed, rates in ((False, (370, 160)), (True, (370,))):
                case = Case(model, ranks, skewed)
                for rate in rates:
                    label = f"{name}, {ranks}, {rate}{', skewed' if skewed else ''}"
                    row = measure(case, Link(rate, 2000), streams, arguments.repeats)
                    out.add("times", {"Shape, ranks, GB/s": label, **row})


if __name__ == "__main__":
    main()
