"""What every rank of the benchmark runs: each case in turn, and its baselines."""

from __future__ import annotations

from typing import Any

import torch

import ferry_ep
from ferry_ep.cli import machine
from ferry_ep.cli.bench import baselines
from ferry_ep.cli.bench.layer import measure_layer
from ferry_ep.cli.bench.measure import measure
from ferry_ep.cli.bench.settings import Settings
from ferry_ep.cli.numbering import many
from ferry_ep.cli.rank_context import RankContext


def run(ctx: RankContext, settings: Settings) -> dict[str, Any]:
    """The measured parts of the report."""
    # Under a launcher, each rank has chosen defaults from its own view of the machine, so all take
    # rank 0's.
    settings = ctx.all_gather(settings if ctx.rank == 0 else None)[0] or settings
    ctx.progress("copy speed", 0.0)
    copy = baselines.copy_speed(ctx, settings)
    floor = baselines.graph_floor(ctx, settings) if settings.decode and ctx.on_gpu else None

    entries, layers = [], []
    torch_times: dict[object, dict[str, Any]] = {}
    for number, case in enumerate(settings.cases):
        done, share = number / len(settings.cases), 1 / len(settings.cases)
        if settings.layer:
            ctx.progress(f"the layer: {many(case.tokens, 'token')}", done + 0.1 * share)
            layers.append(measure_layer(ctx, settings, case))
            continue
        ctx.progress(f"Ferry: {case}", done + 0.1 * share)
        entry, load = measure(ctx, settings, case)

        baseline = None
        if settings.baseline:
            threads = 0 if ctx.on_gpu else entry["num_sms"]
            key = (case.tokens, case.layout == "rank", case.dtype, threads)
            if key not in torch_times:
                ctx.progress(f"plain torch: {case}", done + 0.4 * share)
                torch_times[key] = baselines.torch_baseline(ctx, settings, case, threads)
            baseline = torch_times[key]
        entries.append(entry | {"placement": None, "baseline": baseline})

        if settings.balance is not None:
            ctx.progress(f"Ferry, balanced: {case}", done + 0.7 * share)
            experts_per_rank = -(-settings.model.experts // ctx.size) + settings.balance
            table = ferry_ep.balance(load, ctx.size, experts_per_rank)
            entry, _ = measure(ctx, settings, case, table)
            entries.append(entry | {"placement": table.tolist(), "baseline": None})

    return {
        "torch": str(torch.__version__),
        "hardware": _hardware(ctx),
        "copy": copy,
        "graph_floor_us": floor,
        "cases": entries,
        "layers": layers,
    }


def _hardware(ctx: RankContext) -> dict[str, Any]:
    gpu = None
    if ctx.on_gpu:
        properties = torch.cuda.get_device_properties(ctx.device)
        gpu = {
            "name": properties.name,
            "count": ctx.gpus,
            "sms": properties.multi_processor_count,
            "memory_bytes": properties.total_memory,
            "cuda": torch.version.cuda,
            "shared": ctx.gpus < ctx.size,
        }
    machines = ctx.all_gather(machine.identity())
    numbers = {name: number for number, name in enumerate(dict.fromkeys(machines))}
    return {
        "machines": [numbers[name] for name in machines],
        "device": ctx.device.type,
        "cpu": machine.cpu_name(),
        "cores": machine.cores(),
        "gpu": gpu,
    }
