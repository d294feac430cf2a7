"""Looks for cliffs: over tokens, ranks, schedules, halves, models, routing and SM budgets.

BF16, the expert layout and `fast`, with the default settings unless a table varies one. The experts
return their rows as they are, and the values are small integers, so the right sum is known exactly.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import figures
import numpy as np
import one_gpu
import torch
from ferry_ep import Communicator, Dispatched
from ferry_ep.cli.bench import routing
from ferry_ep.cli.bench.models import PRESETS, Model
from figures import Figures, Row

DEEPSEEK = PRESETS[0]
TOKENS = (1, 4, 16, 64, 128, 256, 1024, 4096, 16384, 65536)
AROUND_THE_SWITCH = (64, 128, 256, 512, 1024)
SAMPLED = (1, 2, 4, 8, 16, 32, 64, 96, 128, 129, 192, 256, 384, 512, 513, 768, 1024)
STREAMS = [torch.cuda.Stream() for _ in range(one_gpu.RANKS)]


class Batch:
    def __init__(self, eps: list[Communicator], model: Model, tokens: int, kind: str) -> None:
        ranks = len(eps)
        self.eps, self.name = eps, f"{model.name}, {tokens} tokens"
        drawn = routing.draw(kind, model, ranks, tokens, seed=tokens)
        self.rows = np.bincount(drawn.ravel() // (model.experts // ranks), minlength=ranks)
        ids = torch.from_numpy(drawn).cuda()
        x = torch.randint(-7, 8, (ranks, tokens, model.hidden), device="cuda", dtype=torch.bfloat16)
        weights = torch.randint(1, 3, ids.shape, device="cuda", dtype=torch.float32)
        self.inputs = list(zip(x, ids, weights, strict=True))

    def dispatch(self, rank: int) -> Dispatched:
        return self.eps[rank].dispatch(*self.inputs[rank], capacity=max(int(self.rows[rank]), 1))

    def time(self, call: Callable[[int], torch.Tensor], repeats: int) -> float:
        """Microseconds until the last rank has its sums."""
        time, sums = one_gpu.time_together(STREAMS[: len(self.eps)], call, repeats)
        for rank, (y, (x, _, weights)) in enumerate(zip(sums, self.inputs, strict=True)):
            if not torch.equal(y, x * weights.sum(1, keepdim=True).bfloat16()):
                raise SystemExit(f"{self.name}: rank {rank}'s sum is wrong")
        return time


def round_trip(
    eps: list[Communicator], model: Model, tokens: int, kind: str = "uniform"
) -> float | None:
    """Microseconds until the last rank is done, or None if the rows do not fit the GPU."""
    if tokens > 1024:
        torch.cuda.empty_cache()
    if len(eps) * tokens * (model.topk + 3) * model.hidden * 2 > torch.cuda.mem_get_info()[0]:
        return None
    batch = Batch(eps, model, tokens, kind)

    def call(rank: int) -> Any:
        got = batch.dispatch(rank)
        return eps[rank].combine(got.x, got.plan)

    return batch.time(call, 3 if tokens > 1024 else 7)


def over_tokens(out: Figures) -> None:
    groups = {ranks: one_gpu.communicators(ranks) for ranks in (2, 4, 8)}
    for tokens in TOKENS:
        times = {f"{n} ranks": round_trip(eps, DEEPSEEK, tokens) for n, eps in groups.items()}
        out.add("tokens", {"Tokens": tokens, **times})


def steps(out: Figures) -> None:
    """The largest rise in time from one size to the next. Sizes are sampled, and then bisected."""
    for ranks in (1, 2, 4, 8):
        eps = one_gpu.communicators(ranks)

        @functools.cache
        def time(tokens: int, eps: list[Communicator] = eps) -> float:
            return round_trip(eps, DEEPSEEK, tokens) or math.nan

        def rise(span: tuple[int, int], time: Callable[[int], float] = time) -> float:
            return time(span[1]) / time(span[0])

        found = []
        for span in itertools.pairwise(SAMPLED):
            while span[1] - span[0] > 1 and rise(span) > 1.15:
                middle = sum(span) // 2
                span = max((span[0], middle), (middle, span[1]), key=rise)
            if span[1] - span[0] == 1:
                found.append(span)
        worst = max(found, key=rise)
        row: Row = {"Ranks": ranks, "After tokens": worst[0], "From": time(worst[0])}
        out.add("steps", row | {"To": time(worst[1]), "Step, %": 100 * (rise(worst) - 1)})


def around_the_switch(out: Figures) -> None:
    schedules = {
        f"{ranks} {'ranks' if ranks > 1 else 'rank'}, {name}": one_gpu.communicators(
            ranks, small_batch=small_batch
        )
        for ranks in (1, 4, 8)
        for name, small_batch in (("small", 1024), ("large", 0))
    }
    for tokens in AROUND_THE_SWITCH:
        times = {name: round_trip(eps, DEEPSEEK, tokens) for name, eps in schedules.items()}
        out.add("schedules", {"Tokens": tokens, **times})


def in_halves(out: Figures) -> None:
    """A combine of 4096 tokens on 12 SMs, from memory that peers cannot read."""
    eps = one_gpu.communicators(num_sms=12, heap_bytes=0)
    batch = Batch(eps, DEEPSEEK, 4096, "uniform")
    _, got = one_gpu.time_together(STREAMS, batch.dispatch, 1)

    def whole(rank: int) -> Any:
        return eps[rank].combine(got[rank].x, got[rank].plan)

    def halves(rank: int) -> Any:
        return eps[rank].combine_send(got[rank].x, got[rank].plan).wait()

    one, two = batch.time(whole, 5), batch.time(halves, 5)
    out.add("halves", {"Whole": one, "In halves": two, "Longer by, %": 100 * (two / one - 1)})


def over_models(out: Figures) -> None:
    for model in PRESETS:
        eps = one_gpu.communicators(experts=model.experts)
        row: Row = {"Model": model.name, "MB a rank": 4096 * model.topk * model.hidden * 2 / 1e6}
        for tokens in (128, 4096):
            row[f"{tokens} tokens"] = round_trip(eps, model, tokens)
            row[f"{tokens}, skewed"] = round_trip(eps, model, tokens, "skewed")
        for sms in (8, 12):
            eps = one_gpu.communicators(experts=model.experts, num_sms=sms)
            row[f"4096, {sms} SMs"] = round_trip(eps, model, 4096)
        out.add("models", row)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    figures.add_option(parser)
    out = Figures(one_gpu.hardware(), parser.parse_args().json)
    for sweep in (steps, in_halves, over_tokens, around_the_switch, over_models):
        sweep(out)


if __name__ == "__main__":
    main()
