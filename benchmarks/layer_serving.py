"""The layer's forward pass on one rank, from 1 token up, beside DeepGEMM's fused layer in FP8.

Each layer is a CUDA graph, and they are replayed in turn. Before a replay, other memory is read, so
that the weights come from HBM, as in a model of many layers.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import figures
import one_gpu
import torch
from ferry_ep.operators.experts import as_mlps
from figures import Figures
from torch import Tensor

Layer = Callable[[], Tensor]
Scaled = tuple[Tensor, Tensor]


class Model(NamedTuple):
    hidden: int
    inner: int
    held: int


MODELS = {"V3": Model(7168, 2048, 32), "Qwen3": Model(2048, 768, 16)}
TOPK, BLOCK, TURNS, CHECKED_TOKENS = 8, 128, 9, 64


def in_fp8(matrices: Tensor) -> Scaled:
    blocks = matrices.unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax((2, 4), keepdim=True).float() / 448
    data = (blocks / scales).clamp_(-448, 448).to(torch.float8_e4m3fn)
    return data.view_as(matrices), scales.squeeze((2, 4))


def in_float64(matrices: Scaled, expert: int) -> Tensor:
    data, scales = (each[expert].double() for each in matrices)
    return data * scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


class DeepGemm:
    """Its fused layer, with a plain tensor for the symmetric memory that one rank does not need."""

    def __init__(self, model: Model, gate_up: Scaled, down: Scaled, most_tokens: int) -> None:
        import deep_gemm

        self._library = deep_gemm
        self._matrices = deep_gemm.transform_weights_for_mega_moe_sm90(gate_up, down)
        alone = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)
        with mock.patch.multiple(
            "torch.distributed._symmetric_memory",
            empty=torch.empty,
            rendezvous=lambda tensor, group: SimpleNamespace(buffer_ptrs=[tensor.data_ptr()]),
        ):
            self._buffer = deep_gemm.get_symm_buffer_for_sm90_mega_moe(
                alone, model.held, most_tokens, TOPK, model.hidden, model.inner
            )

    def __call__(self, batch: Batch) -> Tensor:
        to, y = self._buffer, torch.empty_like(batch.x)
        self._library.mega_moe_pre_dispatch_sm90(
            *batch, to.x, to.x_sf, to.topk_idx, to.topk_weights, len(y)
        )
        self._library.fp8_mega_moe(y, *self._matrices, to)
        return y


class Experts:
    def __init__(self, model: Model) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.bfloat16).normal_(std=shape[-1] ** -0.5)

        hidden, inner, held = self.model = model
        self.bf16 = normal(held, 2 * inner, hidden), normal(held, hidden, inner)
        self.fp8 = in_fp8(self.bf16[0]), in_fp8(self.bf16[1])

    def batch(self, tokens: int) -> Batch:
        weights, ids = torch.rand(tokens, self.model.held).topk(TOPK)
        x = torch.randn(tokens, self.model.hidden, dtype=torch.bfloat16)
        return Batch(x, ids.int(), weights.softmax(1))

    def exact(self, batch: Batch) -> Tensor:
        """The first tokens' sums, from the FP8 weights and with no rounding to speak of."""
        x, ids, weights = (each[:CHECKED_TOKENS] for each in batch)
        sums = torch.zeros(x.shape, dtype=torch.float64)
        for expert in range(self.model.held):
            gate_up, down = (in_float64(each, expert) for each in self.fp8)
            gate, up = (x.double() @ gate_up.T).chunk(2, dim=1)
            share = (weights * (ids == expert)).sum(1, keepdim=True)
            sums += share * (torch.nn.functional.silu(gate) * up @ down.T)
        return sums


class Replay:
    def __init__(self, layer: Layer) -> None:
        layer()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.sums = layer()

    def time(self, other_memory: Tensor) -> float:
        torch.cuda._sleep(300_000)
        other_memory.max()
        start = one_gpu.event()
        self.graph.replay()
        end = one_gpu.event()
        torch.cuda.synchronize()
        return float(start.elapsed_time(end)) * 1000

    def error(self, exact: Tensor) -> float:
        """In percent of the norm. A wrong layer ends the run."""
        percent = 100 * float((self.sums[: len(exact)] - exact).norm() / exact.norm())
        if not percent < 10:
            raise SystemExit(f"a layer's sums are {percent:.3g}% off")
        return percent


def time_in_turn(replays: dict[str, Replay]) -> dict[str, float]:
    other_memory = torch.ones(64 << 20, dtype=torch.int32)
    turns = [[each.time(other_memory) for each in replays.values()] for _ in range(TURNS + 2)]
    return dict(zip(replays, map(statistics.median, zip(*turns[2:], strict=True)), strict=True))


def measure(name: str, sizes: list[int], with_deep_gemm: bool, out: Figures) -> None:
    experts = Experts(MODELS[name])
    peer = DeepGemm(experts.model, *experts.fp8, max(sizes)) if with_deep_gemm else None
    composed = as_mlps(*experts.bf16, "swiglu", None, None)
    with one_gpu.communicators(1, experts.model.held)[0] as ep:

        def layers(batch: Batch) -> dict[str, Layer]:
            rows = batch.ids.numel()
            return {
                "FP8": lambda: ep.experts(*batch, *experts.fp8, capacity=rows),
                **({"DeepGEMM": lambda: peer(batch)} if peer else {}),
                "BF16": lambda: ep.experts(*batch, *experts.bf16, capacity=rows),
                "Composed BF16": lambda: ep.composed_experts(*batch, composed, capacity=rows),
            }

        for tokens in sizes:
            batch = experts.batch(tokens)
            replays = {label: Replay(layer) for label, layer in layers(batch).items()}
            times, exact = time_in_turn(replays), experts.exact(batch)
            ep.check()
            errors = {label: each.error(exact) for label, each in replays.items()}
            shown = {f"{k}'s error, %": v for k, v in errors.items() if "BF16" not in k}
            out.add(name, {"Tokens": str(tokens), **times, **shown})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens",
        type=int,
        nargs="+",
        default=[1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192],
    )
    parser.add_argument(
        "--deep-gemm", action="store_true", help="needs sgl-deep-gemm 0.1.5, and nvcc"
    )
    figures.add_option(parser)
    arguments = parser.parse_args()
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    out = Figures(one_gpu.hardware(), arguments.json)
    for name in MODELS:
        measure(name, arguments.tokens, arguments.deep_gemm, out)


if __name__ == "__main__":
    main()
