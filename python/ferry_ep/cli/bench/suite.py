"""What every rank runs: each case in turn, with its yardsticks."""

from __future__ import annotations

from typing import Any

import torch

import ferry_ep
from ferry_ep.cli import machine
from ferry_ep.cli.bench import yardsticks
from ferry_ep.cli.bench.measure import measure
from ferry_ep.cli.bench.settings import Settings
from ferry_ep.cli.team import Team


def run(team: Team, settings: Settings) -> dict[str, Any]:
    """The measured parts of the report."""
    # Under a launcher each rank has sized the defaults by its own view of the machine.
    settings = team.gather(settings if team.rank == 0 else None)[0] or settings
    team.progress("copy speed", 0.0)
    copy = yardsticks.copy_speed(team, settings)
    floor = yardsticks.graph_floor(team, settings) if settings.decode and team.on_gpu else None

    entries = []
    baselines: dict[object, dict[str, Any]] = {}
    for number, case in enumerate(settings.cases):
        done, share = number / len(settings.cases), 1 / len(settings.cases)
        team.progress(f"Ferry: {case}", done + 0.1 * share)
        entry, load = measure(team, settings, case)

        baseline = None
        if settings.baseline:
            threads = 0 if team.on_gpu else entry["num_sms"]
            key = (case.tokens, case.layout == "rank", case.dtype, threads)
            if key not in baselines:
                team.progress(f"plain torch: {case}", done + 0.4 * share)
                baselines[key] = yardsticks.torch_baseline(team, settings, case, threads)
            baseline = baselines[key]
        entries.append(entry | {"placement": None, "baseline": baseline})

        if settings.balance is not None:
            team.progress(f"Ferry, balanced: {case}", done + 0.7 * share)
            places = -(-settings.model.experts // team.size) + settings.balance
            table = ferry_ep.balance(load, team.size, places)
            entry, _ = measure(team, settings, case, table)
            entries.append(entry | {"placement": table.tolist(), "baseline": None})

    return {
        "torch": str(torch.__version__),
        "hardware": _hardware(team),
        "copy": copy,
        "graph_floor_us": floor,
        "cases": entries,
    }


def _hardware(team: Team) -> dict[str, Any]:
    gpu = None
    if team.on_gpu:
        properties = torch.cuda.get_device_properties(team.device)
        gpu = {
            "name": properties.name,
            "count": team.gpus,
            "sms": properties.multi_processor_count,
            "memory_bytes": properties.total_memory,
            "cuda": torch.version.cuda,
            "shared": team.gpus < team.size,
        }
    machines = team.gather(machine.identity())
    numbers = {name: number for number, name in enumerate(dict.fromkeys(machines))}
    return {
        "machines": [numbers[name] for name in machines],
        "device": team.device.type,
        "cpu": machine.cpu_name(),
        "cores": machine.cores(),
        "gpu": gpu,
    }
