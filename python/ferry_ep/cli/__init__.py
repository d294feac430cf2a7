"""The ``ferry-ep`` command. Only the modules that run inside a rank import torch at the top."""

from __future__ import annotations

import io
import signal
import sys
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

import ferry_ep
from ferry_ep.cli.bench.command import bench
from ferry_ep.cli.doctor.command import doctor
from ferry_ep.cli.errors import CommandError
from ferry_ep.cli.selftest.command import selftest
from ferry_ep.cli.stress.command import stress
from ferry_ep.cli.trace.command import compare, report

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(bench)
app.command()(selftest)
app.command()(doctor)
app.command()(stress)
app.command()(report)
app.command()(compare)


def _print_version(wanted: bool) -> None:
    if wanted:
        back_ends = "CPU and CUDA" if ferry_ep.has_cuda() else "CPU only"
        typer.echo(f"ferry-ep {ferry_ep.__version__} ({back_ends})")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Expert-parallel dispatch and combine for mixture-of-experts models."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name, or a unit, may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")


def main() -> None:
    """Run the command line."""
    # These signals unwind the stack as Ctrl-C does, so that ranks, daemons and scratch folders are
    # cleaned up.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        app(prog_name="ferry-ep")
    except CommandError as error:
        message = Text.assemble(("error: ", "bold red"), str(error))
        Console(stderr=True).print(message, soft_wrap=True)
        sys.exit(error.exit_code)
