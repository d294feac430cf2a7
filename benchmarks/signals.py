"""Decode: a GEMM that signals its blocks of rows, and the combine beside it or after it.

Only rank 0 is timed, so that it has the GPU to itself. The other ranks have sent their rows before.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import figures
import one_gpu
import torch
import triton
import triton.language as tl
from ferry_ep import Communicator, Signals
from figures import Figures
from one_gpu import EXPERTS, HIDDEN, RANKS, Batch

REPEATS = 15
# In bf16, these weights take as long to read as DeepSeek-V3's down projection does in FP8.
DEPTH = 1024
BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_DEPTH = 64, 128, 128
TILES_ACROSS = HIDDEN // BLOCK_COLUMNS


@triton.jit
def signalling_gemm(
    inputs,
    weights,
    out,
    counters,
    blocks,
    tiles,
    blocks_per_expert,
    depth: tl.constexpr,
    width: tl.constexpr,
    m: tl.constexpr,
    n: tl.constexpr,
    k: tl.constexpr,
):
    """A persistent grouped GEMM over the blocks of rows that ``blocks`` lists."""
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        block = tl.load(blocks + tile // (width // n))
        rows = block * m + tl.arange(0, m)
        columns = tile % (width // n) * n + tl.arange(0, n)
        own = weights + block // blocks_per_expert * width * depth
        total = tl.zeros((m, n), tl.float32)
        for first in range(0, depth, k):
            inner = first + tl.arange(0, k)
            left = tl.load(inputs + rows[:, None] * depth + inner[None, :])
            total = tl.dot(left, tl.load(own + columns[None, :] * depth + inner[:, None]), total)
        tl.store(out + rows[:, None] * width + columns[None, :], total.to(tl.bfloat16))
        tl.debug_barrier()  # One thread releases the stores of all.
        tl.atomic_add(counters + block, 1, sem="release")


class Layer:
    """What follows one dispatch of every rank."""

    def __init__(self, eps: list[Communicator], weights: torch.Tensor, tokens: int) -> None:
        self.eps, self.weights, self.side = eps, weights, torch.cuda.Stream(priority=-1)
        batch, capacity = Batch(tokens), BLOCK_ROWS * triton.cdiv(RANKS * tokens, BLOCK_ROWS)
        sent = [
            ep.dispatch_send(x[:, :DEPTH], ids, scores, layout="masked", capacity=capacity)
            for ep, x, ids, scores in zip(eps, batch.x, batch.ids, batch.weights, strict=True)
        ]
        self.got = [each.wait() for each in sent]
        self.blocks_per_expert = capacity // BLOCK_ROWS
        blocks = [
            expert * self.blocks_per_expert + block
            for expert, count in enumerate(self.got[0].counts.tolist())
            for block in range(triton.cdiv(count, BLOCK_ROWS))
        ]
        self.blocks = torch.tensor(blocks, dtype=torch.int32, device="cuda")
        self.counters = self.blocks.new_zeros(len(weights) * self.blocks_per_expert)
        self.rows = weights.new_empty(len(weights), capacity, HIDDEN)
        self.others_rows = torch.randn_like(self.rows)

    def gemm(self, sms: int) -> None:
        signalling_gemm[(sms,)](
            *(self.got[0].x, self.weights, self.rows, self.counters, self.blocks),
            *(len(self.blocks) * TILES_ACROSS, self.blocks_per_expert),
            *(DEPTH, HIDDEN, BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_DEPTH),
            num_stages=4,
        )

    def in_sequence(self, sms: int) -> torch.Tensor:
        self.gemm(sms)
        self.gemm_end = one_gpu.event()
        return self.eps[0].combine(self.rows, self.got[0].plan)

    def overlapped(self, sms: int, spare: int) -> torch.Tensor:
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        self.gemm(sms - spare)
        self.gemm_end = one_gpu.event()
        signals = Signals(self.counters, BLOCK_ROWS, TILES_ACROSS, spare)
        with torch.cuda.stream(self.side):
            sums = self.eps[0].combine(self.rows, self.got[0].plan, signals=signals)
        main.wait_stream(self.side)
        return sums

    def time(self, run: Callable[..., torch.Tensor], *args: int) -> tuple[float, float, Any]:
        """Median microseconds until the GEMM's end and until the sums, and every rank's sums."""
        times = []
        for _ in range(REPEATS + 2):
            self.rows.fill_(torch.nan)
            self.counters.zero_()
            others = [
                ep.combine_send(self.others_rows, got.plan, guard=False)
                for ep, got in zip(self.eps[1:], self.got[1:], strict=True)
            ]
            one_gpu.let_the_host_run_ahead()
            start = one_gpu.event()
            own = run(*args)
            end = one_gpu.event()
            sums = torch.stack([own, *(each.wait() for each in others)])
            torch.cuda.synchronize()
            times.append([1000 * start.elapsed_time(each) for each in (self.gemm_end, end)])
        gemm, whole = map(statistics.median, zip(*times[2:], strict=True))
        return gemm, whole, sums


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--sms", type=int, nargs="+", default=[3, 8, 32], help="for the combine")
    figures.add_option(parser)
    arguments = parser.parse_args()

    out = Figures(one_gpu.hardware(), arguments.json)
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    eps = one_gpu.communicators(reduction="exact", num_sms=sms // 2, heap_bytes=0)
    weights = torch.randn(EXPERTS // RANKS, HIDDEN, DEPTH, device="cuda", dtype=torch.bfloat16)
    for tokens in arguments.tokens:
        layer = Layer(eps, weights, tokens)
        alone, in_sequence, expected = layer.time(layer.in_sequence, sms)
        for spare in arguments.sms:
            beside, overlapped, sums = layer.time(layer.overlapped, sms, spare)
            if not torch.equal(sums, expected):  # A NaN is equal to nothing.
                raise SystemExit("the sums differ from those without signals")
            out.add(
                "times",
                {
                    "Tokens": tokens,
                    "Combine's SMs": spare,
                    "GEMM alone": alone,
                    "Then combine": in_sequence,
                    "GEMM beside it": beside,
                    "Overlapped": overlapped,
                },
            )


if __name__ == "__main__":
    main()
