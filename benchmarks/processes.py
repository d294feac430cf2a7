"""Runs a benchmark's ranks as processes."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from ferry_ep.cli import launch, mps
from ferry_ep.cli.errors import CommandError
from ferry_ep.cli.progress import showing_progress


def offer_drop_in() -> None:
    """Lets the ranks, which inherit the path, import this checkout's ``deep_ep``."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "dropin"))


def run(job: launch.Job, *, share_a_gpu: bool) -> Any:
    """Gives the job's report."""
    with mps.service(start=share_a_gpu) as service, showing_progress() as progress:
        if share_a_gpu and service.kind is None:
            raise CommandError(f"MPS did not start. Put a working {mps.CONTROL} on the PATH")
        return launch.run(job, service, progress)
