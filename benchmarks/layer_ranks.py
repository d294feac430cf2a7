"""How well the fused layer hides a modelled NVLink. No NVLink is involved.

The ranks are threads of one process, each on SMs of its own, with the kernels of link_model/. As
in nvlink.py, there are two ways to give a rank the traffic of one of eight:

whole     Two or four ranks, with the whole link. Each has more tokens, with fewer experts each.
slices    Eight ranks with their true routing, and the link's rate times their share of the SMs.
          For lack of memory, each has half of the tokens and of the experts.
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
TURNS = 3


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
    """With skew, a rank's n-th expert has the weight 1/n, and rank 0 gets a third more rows."""
    popularity = torch.arange(1.0, model.held + 1) ** -float(skewed)
    if ranks == 8:
        weights = popularity.repeat(ranks)
        weights[: model.held] *= 1.5 if skewed else 1
        return weights.expand(model.tokens, -1).multinomial(TOPK)
    tokens = round(model.tokens * RANKS_A_TOKEN * 7 / 8 / (ranks - 1))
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

        if ranks == 8:
            model = model._replace(tokens=model.tokens // 2, held=model.held // 2)
        self.model = model
        self.ids = [routing(model, ranks, rank, skewed) for rank in range(ranks)]
        everyone = torch.cat(self.ids)
        self.rows_by_rank = (everyone[everyone >= 0] // model.held).bincount().tolist()
        self.rows = max(self.rows_by_rank)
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

    def gemms(self, backward: bool) -> Callable[[int], None]:
        """Runs a rank's bare GEMMs, on equal groups of as many rows as it has."""
        _, hidden, inner, held = self.model
        pairs = []
        for rows, leaves in zip(self.rows_by_rank, self.leaves, strict=True):
            x, both, joined = (
                torch.randn(held, rows // held, width, dtype=torch.bfloat16)
                for width in (hidden, 2 * inner, inner)
            )
            gate_up, down = (each.detach() for each in leaves[2:])
            later = [(x, down), (both, gate_up), (both.mT, x), (x.mT, joined)] if backward else []
            pairs.append([(x, gate_up.mT), (joined, down.mT), *later])

        def run(rank: int) -> None:
            for left, right in pairs[rank]:
                torch.bmm(left, right)

        return run


def link_totals(eps: list[ferry_ep.Communicator]) -> torch.Tensor:
    """The bytes that have left each rank, and those that have come to it."""
    counts = [ep.link_bytes() for ep in eps]
    pairs = torch.tensor([c.written for c in counts]) + torch.tensor([c.read for c in counts]).T
    return torch.cat([pairs.sum(0), pairs.sum(1)])


def measure(case: Case, rate: int, streams: list[torch.cuda.Stream]) -> dict[str, figures.Row]:
    ranks, sms = len(streams), torch.cuda.get_device_properties().multi_processor_count
    link = Link(round(rate * (sms // ranks) / sms) if ranks == 8 else rate, 2000)
    link.set()
    # A rank with a GPU of its own takes half of it by default, but one that shares it an eighth.
    eps = one_gpu.communicators(ranks, ranks * case.model.held, num_sms=sms // ranks // 2)
    rows = {}
    for name, backward in (("forward", False), ("both", True)):
        before, layers, bare = link_totals(eps), [], []
        gemms = case.gemms(backward)
        for _ in range(TURNS):
            time, sums = one_gpu.time_together(
                streams, lambda rank, both=backward: case.layer(eps[rank], both), 1, lead=ranks
            )
            layers.append(time)
            bare.append(one_gpu.time_together(streams, gemms, 1, lead=ranks)[0])
        case.check(sums[0])
        # time_together makes two more calls than it times.
        on_link = int((link_totals(eps) - before).max()) / (3 * TURNS) / link.gb_per_s / 1000
        layer, floor = statistics.median(layers), statistics.median(bare)
        rows[name] = {
            "The layer": layer,
            "Its bare GEMMs": floor,
            "The link's time": on_link,
            "Over the longer": layer / max(floor, on_link),
        }
    for ep in eps:
        ep.close()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=(2, 4, 8), default=[2, 4, 8])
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
                    for table, row in measure(case, rate, streams).items():
                        out.add(table, {"Shape, ranks, GB/s": label, **row})
                del case
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
