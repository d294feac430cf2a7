"""Starts the jobs, alone or as one rank of a launcher, and puts their results together."""

from __future__ import annotations

import secrets
import time
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import ferry_ep
from ferry_ep.cli import launch, mps
from ferry_ep.cli.errors import CommandError, SecondaryError
from ferry_ep.cli.progress import Progress
from ferry_ep.cli.stress.settings import Settings

if TYPE_CHECKING:
    from ferry_ep.cli.rank_context import RankContext

# A launcher kills every rank once one has exited, so the rank that knows the cause must be first.
_SECONDS_FOR_THE_CAUSE_TO_EXIT = 3


def run(
    settings: Settings, progress: Progress, parent: launch.Seat | None = None
) -> dict[str, Any]:
    """The report, if every row was right."""
    job = launch.Job(
        "ferry_ep.cli.stress.job:run", settings, settings.ranks, settings.device, settings.timeout
    )
    under_mps = settings.device == "cuda" and mps.running()
    service = replace(mps.absent(), kind="existing" if under_mps else None)
    progress(f"starting the ranks, with seed {settings.seed}", 0.0)
    try:
        entries = launch.run_copies(job, settings.jobs, service, progress, parent)
    except CommandError as error:
        if parent and isinstance(error, SecondaryError):
            time.sleep(_SECONDS_FOR_THE_CAUSE_TO_EXIT)
        raise CommandError(
            f"{error}\nTo repeat the work{', under the same launcher' if parent else ''}: "
            f"{settings.command()}\nWith --start N it skips ahead to operation N"
        ) from None

    # These ranks are all children of this process, so they read one clock.
    began, ended = ([entry.pop(name) for entry in entries] for name in ("began", "ended"))
    for entry, first, last in zip(entries, began, ended, strict=True):
        entry["seconds"] = last - first
    return {
        "format": "ferry-ep-stress",
        "version": 1,
        "ferry_ep": ferry_ep.__version__,
        "settings": asdict(settings),
        "mps": under_mps,
        "seconds_together": max(min(ended) - max(began), 0.0),
        "jobs": entries,
    }


def run_as_rank(ctx: RankContext, settings: Settings) -> dict[str, Any]:
    """Start this rank of each job. Rank 0's settings hold, since it has drawn the seed."""
    settings, prefix = ctx.all_gather((settings, f"ferry-{secrets.token_hex(8)}"))[0]
    return run(settings, ctx.progress, replace(ctx.seat, store_prefix=prefix))
