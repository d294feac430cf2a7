"""What the benchmarks of ``deep_ep`` have in common: their options, and a process for each rank."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import figures
import processes
import torch
from ferry_ep.cli import launch, machine
from ferry_ep.cli.errors import CommandError
from figures import Figures

if TYPE_CHECKING:
    from ferry_ep.cli.rank_context import RankContext

TIMEOUT = 20.0

Shapes = dict[str, dict[str, Any]]
"""By device, each option's default: an integer, a list of them, or None."""


def options_for(ctx: RankContext) -> dict[str, Any]:
    """Default settings, but for a short timeout, and one thread a rank on the CPU."""
    return {"timeout": TIMEOUT} | ({} if ctx.on_gpu else {"num_sms": 1})


def require_right(ctx: RankContext, name: str, right: bool) -> None:
    if not all(ctx.all_gather(right)):
        raise CommandError(f"the result of {name} is wrong")


def device_name(ctx: RankContext) -> str:
    return torch.cuda.get_device_name(ctx.device) if ctx.on_gpu else machine.cpu_name()


def main(
    description: str, entry: str, shapes: Shapes, show: Callable[[Figures, Any, bool], None]
) -> None:
    """Run ``entry`` on all ranks. ``show`` gets its report, and whether the shape is peers.py's."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=shapes, default="cuda", help="cpu takes a tiny shape")
    for name, default in shapes["cuda"].items():
        count = "+" if isinstance(default, list) else None
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, nargs=count, metavar="N")
    figures.add_option(parser)
    parser.set_defaults(**shapes[parser.parse_args().device])
    shape = parser.parse_args()

    processes.offer_drop_in()
    try:
        shared = 0 < machine.probe(shape.device).gpus < shape.ranks
        job = launch.Job(entry, shape, shape.ranks, shape.device, TIMEOUT)
        report = processes.run(job, share_a_gpu=shared)
    except CommandError as error:
        sys.exit(f"error: {error}")
    usual = shape.device == "cuda" and shapes["cuda"].items() <= vars(shape).items()
    show(Figures(f"one {report['device']}", shape.json), report, usual)
