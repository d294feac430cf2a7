"""What Ferry's times are set beside: plain torch, a plain copy, and the timer's own cost."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ferry_ep.cli.bench.baseline import TorchExchange
from ferry_ep.cli.bench.clock import Clock
from ferry_ep.cli.bench.compare import require_none
from ferry_ep.cli.bench.measure import HEAP_SLACK, communicator, summarise
from ferry_ep.cli.bench.settings import Case, Settings
from ferry_ep.cli.bench.workload import Workload
from ferry_ep.cli.team import Team

_COPY_ITERATIONS = 7
_BASELINE_ITERATIONS = {"cpu": 3, "cuda": 10}
_COPY_BYTES = {"cpu": 128 << 20, "cuda": 256 << 20}


def copy_speed(team: Team, settings: Settings) -> dict[str, Any]:
    """Every rank copies a buffer larger than the caches at once, with all the cores or SMs."""
    size = _COPY_BYTES[team.device.type]
    with communicator(team, settings, heap_bytes=HEAP_SLACK) as ep:
        source = torch.ones(size // 4, device=team.device)
        target = torch.empty_like(source)
        samples, _ = Clock(team, ep).time(lambda: target.copy_(source), _COPY_ITERATIONS)
    return {"bytes": size, "gb_per_s": size / float(np.median(samples)) / 1e3}


def graph_floor(team: Team, settings: Settings) -> float:
    """The microseconds that the clock reads for a graph with next to nothing in it."""
    with communicator(team, settings, heap_bytes=HEAP_SLACK) as ep:
        clock, counter = Clock(team, ep), torch.zeros(1, device=team.device)
        counter.add_(1)
        samples, _ = clock.time_in_graph(lambda: counter.add_(1), min(settings.iterations, 40))
    return float(np.median(samples))


def torch_baseline(team: Team, settings: Settings, case: Case, threads: int) -> dict[str, Any]:
    """Check and time plain torch on the case's inputs."""
    transport, group = _transport(team)
    exchange = TorchExchange(group, team.size, settings.model.experts, case.layout == "rank")
    work = Workload(team, settings, case)
    inputs = (work.x if isinstance(work.x, tuple) else (work.x,), work.topk_idx, work.topk_weights)

    with communicator(team, settings, heap_bytes=HEAP_SLACK) as ep:
        require_none(team, exchange.fault(*inputs), "the torch baseline")
        plan = exchange.dispatch(*inputs)[1]
        shape = (sum(plan.received), work.hidden)
        expert_output = torch.ones(shape, dtype=torch.bfloat16, device=team.device)
        calls: dict[str, Callable[[], object]] = {
            "dispatch": lambda: exchange.dispatch(*inputs),
            "combine": lambda: exchange.combine(expert_output, plan),
            "round_trip": lambda: exchange.combine(expert_output, exchange.dispatch(*inputs)[1]),
        }
        clock = Clock(team, ep)
        iterations = min(settings.iterations, _BASELINE_ITERATIONS[team.device.type])
        before = torch.get_num_threads()
        if not team.on_gpu:
            torch.set_num_threads(threads)
        times = {name: summarise(clock.time(call, iterations)[0]) for name, call in calls.items()}
        torch.set_num_threads(before)
    return {"transport": transport, "iterations": iterations, **times}


def _transport(team: Team) -> tuple[str, Any]:
    if not team.on_gpu:
        return "gloo", dist.group.WORLD
    if team.gpus == team.size > 1:
        return "nccl", team.nccl()
    # Between ranks on one GPU, NCCL and gloo both go through the host, which would flatter Ferry.
    return "copy", None
