"""The baselines for Ferry's times: plain torch, a plain copy, and the timer's own cost."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ferry_ep.cli.bench.compare import require_no_mismatch
from ferry_ep.cli.bench.measure import HEAP_SLACK, communicator, summarise
from ferry_ep.cli.bench.settings import Case, Settings
from ferry_ep.cli.bench.timer import Timer
from ferry_ep.cli.bench.torch_exchange import TorchExchange
from ferry_ep.cli.bench.workload import Workload
from ferry_ep.cli.rank_context import RankContext

_COPY_ITERATIONS = 7
_BASELINE_ITERATIONS = {"cpu": 3, "cuda": 10}
_COPY_BYTES = {"cpu": 128 << 20, "cuda": 256 << 20}


def copy_speed(ctx: RankContext, settings: Settings) -> dict[str, Any]:
    """Every rank copies a buffer larger than the caches at once, with all the cores or SMs."""
    size = _COPY_BYTES[ctx.device.type]
    with communicator(ctx, settings, heap_bytes=HEAP_SLACK) as ep:
        source = torch.ones(size // 4, device=ctx.device)
        target = torch.empty_like(source)
        samples, _ = Timer(ctx, ep).time(lambda: target.copy_(source), _COPY_ITERATIONS)
    return {"bytes": size, "gb_per_s": size / float(np.median(samples)) / 1e3}


def graph_floor(ctx: RankContext, settings: Settings) -> float:
    """The microseconds that the timer reports for a CUDA graph of one trivial kernel."""
    with communicator(ctx, settings, heap_bytes=HEAP_SLACK) as ep:
        timer, counter = Timer(ctx, ep), torch.zeros(1, device=ctx.device)
        counter.add_(1)
        samples, _ = timer.time_in_graph(lambda: counter.add_(1), min(settings.iterations, 40))
    return float(np.median(samples))


def torch_baseline(
    ctx: RankContext, settings: Settings, case: Case, threads: int
) -> dict[str, Any]:
    """Check and time plain torch on the case's inputs."""
    transport, group = _transport(ctx)
    exchange = TorchExchange(group, ctx.size, settings.model.experts, case.layout == "rank")
    work = Workload(ctx, settings, case)
    inputs = (work.x if isinstance(work.x, tuple) else (work.x,), work.topk_idx, work.topk_weights)

    with communicator(ctx, settings, heap_bytes=HEAP_SLACK) as ep:
        require_no_mismatch(ctx, exchange.mismatch(*inputs), "the torch baseline")
        plan = exchange.dispatch(*inputs)[1]
        shape = (sum(plan.received), work.hidden)
        expert_output = torch.ones(shape, dtype=torch.bfloat16, device=ctx.device)
        calls: dict[str, Callable[[], object]] = {
            "dispatch": lambda: exchange.dispatch(*inputs),
            "combine": lambda: exchange.combine(expert_output, plan),
            "round_trip": lambda: exchange.combine(expert_output, exchange.dispatch(*inputs)[1]),
        }
        timer = Timer(ctx, ep)
        iterations = min(settings.iterations, _BASELINE_ITERATIONS[ctx.device.type])
        before = torch.get_num_threads()
        if not ctx.on_gpu:
            torch.set_num_threads(threads)
        times = {name: summarise(timer.time(call, iterations)[0]) for name, call in calls.items()}
        torch.set_num_threads(before)
    return {"transport": transport, "iterations": iterations, **times}


def _transport(ctx: RankContext) -> tuple[str, Any]:
    if not ctx.on_gpu:
        return "gloo", dist.group.WORLD
    if ctx.gpus == ctx.size > 1:
        return "nccl", ctx.nccl()
    # Between ranks on one GPU, NCCL and gloo both go through the host, which would flatter Ferry.
    return "copy", None
