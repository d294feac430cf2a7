"""Looks for cliffs: a round trip over tokens, ranks, schedules, models, routing and SM budgets.

BF16, the expert layout and `fast`, with the default settings unless a table varies one. The experts
return their rows as they are, and the values are small integers, so the right sum is known exactly.
"""

from __future__ import annotations

import argparse
from typing import Any

import figures
import numpy as np
import one_gpu
import torch
from ferry_ep import Communicator
from ferry_ep.cli.bench import routing
from ferry_ep.cli.bench.models import PRESETS, Model
from figures import Figures, Row

DEEPSEEK = PRESETS[0]
TOKENS = (1, 4, 16, 64, 128, 129, 256, 1024, 4096, 16384, 65536)
AROUND_THE_SWITCH = (16, 32, 64, 128, 256, 512)
STREAMS = [torch.cuda.Stream() for _ in range(one_gpu.RANKS)]


def round_trip(
    eps: list[Communicator], model: Model, tokens: int, kind: str = "uniform"
) -> float | None:
    """Microseconds until the last rank is done, or None if the rows do not fit the GPU."""
    ranks = len(eps)
    torch.cuda.empty_cache()
    if ranks * tokens * (model.topk + 3) * model.hidden * 2 > torch.cuda.mem_get_info()[0]:
        return None
    drawn = routing.draw(kind, model, ranks, tokens, seed=tokens)
    rows = np.bincount(drawn.ravel() // (model.experts // ranks), minlength=ranks).clip(min=1)
    ids = torch.from_numpy(drawn).cuda()
    x = torch.randint(-7, 8, (ranks, tokens, model.hidden), device="cuda", dtype=torch.bfloat16)
    weights = torch.randint(1, 3, ids.shape, device="cuda", dtype=torch.float32)
    inputs = list(zip(x, ids, weights, strict=True))

    def call(rank: int) -> torch.Tensor:
        got = eps[rank].dispatch(*inputs[rank], capacity=int(rows[rank]))
        y: torch.Tensor = eps[rank].combine(got.x, got.plan)
        return y

    time, sums = one_gpu.time_together(STREAMS[:ranks], call, 3 if tokens > 1024 else 9)
    for rank, y in enumerate(sums):
        if not torch.equal(y, x[rank] * weights[rank].sum(1, keepdim=True).bfloat16()):
            raise SystemExit(f"{model.name}, {tokens} tokens: rank {rank}'s sum is wrong")
    return time


def over_tokens(out: Figures) -> None:
    groups = {ranks: one_gpu.communicators(ranks) for ranks in (2, 4, 8)}
    for tokens in TOKENS:
        times = {f"{n} ranks": round_trip(eps, DEEPSEEK, tokens) for n, eps in groups.items()}
        out.add("tokens", {"Tokens": tokens, **times})


def around_the_switch(out: Figures) -> None:
    small: dict[str, Any] = {"small_batch": 512, "window_bytes": 232 << 20}
    half = torch.cuda.get_device_properties(0).multi_processor_count // 2
    schedules = {
        f"2 ranks, small, {half} SMs": one_gpu.communicators(2, num_sms=half, **small),
        "2 ranks, large": one_gpu.communicators(2, small_batch=0),
        "8 ranks, small": one_gpu.communicators(**small),
        "8 ranks, large": one_gpu.communicators(small_batch=0),
    }
    for tokens in AROUND_THE_SWITCH:
        times = {name: round_trip(eps, DEEPSEEK, tokens) for name, eps in schedules.items()}
        out.add("schedules", {"Tokens": tokens, **times})


def over_models(out: Figures) -> None:
    for model in PRESETS:
        eps = one_gpu.communicators(experts=model.experts)
        row: Row = {"Model": model.name, "MB a rank": 4096 * model.topk * model.hidden * 2 / 1e6}
        for tokens in (128, 4096):
            row[f"{tokens} tokens"] = round_trip(eps, model, tokens)
            row[f"{tokens}, skewed"] = round_trip(eps, model, tokens, "skewed")
        for sms in (8, 16):
            eps = one_gpu.communicators(experts=model.experts, num_sms=sms)
            row[f"4096, {sms} SMs"] = round_trip(eps, model, 4096)
        out.add("models", row)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    figures.add_option(parser)
    out = Figures(one_gpu.hardware(), parser.parse_args().json)
    for sweep in (over_tokens, around_the_switch, over_models):
        sweep(out)


if __name__ == "__main__":
    main()
