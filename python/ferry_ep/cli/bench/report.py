"""The report that ``--json`` prints and ``display`` draws. docs/benchmark.md gives its format."""

from __future__ import annotations

import platform
import shlex
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

import ferry_ep
from ferry_ep.cli.bench.settings import Settings

FORMAT = "ferry-ep-bench"
VERSION = 1
"""Rises when a field is removed or changes its meaning, and not when one is added."""


def assemble(
    settings: Settings, measured: dict[str, Any], mps: str | None, command: list[str]
) -> dict[str, Any]:
    hardware = measured["hardware"] | {"mps": mps}
    return {
        "format": FORMAT,
        "version": VERSION,
        "command": shlex.join(command),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "software": {
            "ferry_ep": ferry_ep.__version__,
            "torch": measured["torch"],
            "python": platform.python_version(),
        },
        "hardware": hardware,
        "settings": {
            "model": asdict(settings.model),
            "ranks": settings.ranks,
            "nodes": settings.nodes,
            "window_bytes": settings.window_bytes,
            "routing": settings.routing,
            "routing_file": settings.file.name if settings.file else None,
            "decode": settings.decode,
            "layer": settings.layer,
            "staged": settings.staged,
            "balance": settings.balance,
            "iterations": settings.iterations,
            "seed": settings.seed,
        },
        "copy": measured["copy"],
        "graph_floor_us": measured["graph_floor_us"],
        "cases": measured["cases"],
        "layers": measured["layers"],
        "warnings": _warnings(settings, hardware, measured["cases"], measured["layers"]),
    }


def _warnings(
    settings: Settings,
    hardware: dict[str, Any],
    cases: list[dict[str, Any]],
    layers: list[dict[str, Any]],
) -> list[str]:
    warnings = []
    if hardware["gpu"] and hardware["gpu"]["shared"]:
        warnings.append(
            "Ranks share a GPU, so its HBM stands in for the link between them. These figures say "
            "nothing about NVLink."
        )
        if hardware["mps"] is None:
            warnings.append(
                "MPS is not running, so the ranks take turns on the GPU, and time slicing "
                "dominates these figures. Run under MPS (nvidia-cuda-mps-control), or give each "
                "rank a GPU."
            )
    if not hardware["gpu"] and (here := hardware["machines"].count(0)) > hardware["cores"]:
        warnings.append(
            f"{here} ranks share {hardware['cores']} cores, so these times include waiting for a "
            "core."
        )
    if network := (cases or layers)[0]["network"]:
        if max(network["nodes"]) > max(hardware["machines"]):
            warnings.append(
                "Some nodes are on the same machine, so their figures say nothing about a network "
                "between machines."
            )
        warnings += [f"TCP stands in for RDMA: {reason}" for reason in network["fallbacks"]]
        warnings += [f"The link could be faster: {reason}" for reason in network["slower"]]
    if not settings.staged and any(
        operation["expert_output"] != "ordinary" and not operation["in_heap"]
        for case in cases
        for operation in case["operations"]
    ):
        warnings.append("Some rows were not in the heap, so not every call took the direct path.")
    passes = [layer[key] for layer in layers for key in ("forward", "forward_backward")]
    if any(each and each["heap_was_full"] for each in passes):
        warnings.append("The heap was full, so some calls were staged. Raise FERRY_HEAP_BYTES.")
    return warnings
