"""Progress on standard error: a bar on a terminal, and a line for each step elsewhere."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console
from rich.table import Column

Progress = Callable[[str, float], None]
"""Takes the step now running, and the fraction of the job that is done."""


@contextlib.contextmanager
def stdout_to(descriptor: int) -> Iterator[None]:
    """Divert what native libraries print, which would spoil a JSON report."""
    saved = os.dup(1)
    try:
        os.dup2(descriptor, 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def showing_progress(silent: bool = False) -> Iterator[Progress]:
    console = Console(stderr=True, quiet=silent)
    if silent or not console.is_interactive:
        yield lambda step, done: console.out(f"{done:4.0%} {step}", highlight=False)
        return
    with bars.Progress(
        bars.BarColumn(bar_width=12),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,  # Drawing takes a core from the ranks.
    ) as bar:
        task = bar.add_task("", total=1.0)
        yield lambda step, done: bar.update(task, description=step, completed=done)
