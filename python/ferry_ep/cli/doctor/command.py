"""The options of ``ferry-ep doctor``."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ferry_ep.cli import machine, options, worker
from ferry_ep.cli.doctor import display, requirements
from ferry_ep.cli.doctor import report as reports
from ferry_ep.cli.doctor.examination import examine
from ferry_ep.cli.doctor.findings import Entry, printable
from ferry_ep.cli.errors import InputError
from ferry_ep.cli.options import count, option


def doctor(
    require: Annotated[
        list[str] | None,
        option(
            "Check",
            "Exit with 3 unless the machine has these: gpu, gpu=N, rdma, gpudirect.",
            metavar="A,B",
        ),
    ] = None,
    sysroot: Annotated[
        Path | None, option("Check", "Read sys, dev and proc in this folder.", metavar="DIR")
    ] = None,
    cpu: Annotated[
        bool, option("Check", "Give the path, and test the pairs, for CPU tensors.", "--cpu")
    ] = False,
    nodes: Annotated[
        int | None, count("Run", "Split a launcher's ranks into N nodes, even on one machine.")
    ] = None,
    timeout: Annotated[
        int, count("Run", "Seconds to wait for a driver or a rank. Default: 40.", 1, 86400)
    ] = 40,
    as_json: Annotated[bool, option("Run", "Print the report as JSON.", "--json")] = False,
) -> None:
    """Say what is wrong with this machine, and which path Ferry would take.

    Under torchrun or mpirun, it also tests each pair of ranks.
    """
    required = requirements.parse(require or [])
    root = _root(sysroot)
    # The files of a sysroot say nothing of a job that this process may be part of.
    seat = None if sysroot else worker.launcher_seat()
    if nodes and not seat:
        raise InputError("--nodes splits a launcher's ranks. Use torchrun, and no --sysroot")
    if seat:
        options.check_nodes(nodes, seat.size)
        machine.require_torch()
        if node := options.node_id(seat.rank, seat.size, nodes):
            os.environ["FERRY_NODE_ID"] = node

    def publish(report: Entry) -> None:
        if as_json:
            typer.echo(json.dumps(report, indent=2))
        else:
            display.show(report, Console(highlight=False))

    facts = examine(root, timeout, on_cpu=cpu, local_rank=seat.local_rank if seat else None)
    if seat:
        from ferry_ep.cli.doctor import distributed

        report = distributed.run(seat, facts, required, timeout, publish)
    else:
        publish(report := reports.of_machine(facts, root, required))
    if failure := reports.failure(report):
        raise typer.Exit(failure.exit_code) if seat and seat.local_rank else failure


def _root(sysroot: Path | None) -> Path:
    if sysroot is None:
        return Path("/")
    # A mistyped folder would pass for a machine that has nothing.
    if not any(os.path.isdir(sysroot / name) for name in ("sys", "dev", "proc")):
        lack = "holds no sys, dev or proc" if os.path.isdir(sysroot) else "is no folder"
        raise InputError(f"--sysroot is '{printable(str(sysroot))}', which {lack}")
    return sysroot.resolve()
