"""The options of ``ferry-ep stress``, and its summary."""

from __future__ import annotations

import json
import secrets
from typing import Annotated, Any

import typer

from ferry_ep.cli import launch, machine, options, worker
from ferry_ep.cli.errors import InputError
from ferry_ep.cli.numbering import many
from ferry_ep.cli.options import Device, count, option
from ferry_ep.cli.progress import showing_progress
from ferry_ep.cli.stress import supervise
from ferry_ep.cli.stress.rows import MOST_JOBS, MOST_RANKS, MOST_TOKENS
from ferry_ep.cli.stress.settings import LEAST_HIDDEN, MOST_HIDDEN, Settings

_DEFAULT_SECONDS = 60


def stress(
    jobs: Annotated[int, count("Work", "Jobs to run at once. Default: 2.", 1, MOST_JOBS)] = 2,
    operations: Annotated[int | None, count("Work", "Dispatches and combines a job.")] = None,
    seconds: Annotated[
        int | None, count("Work", "How long to run. Default: 60, without --operations.")
    ] = None,
    seed: Annotated[int | None, count("Work", "Settles all the work. Default: random.", 0)] = None,
    start: Annotated[int, count("Work", "Skip ahead to this operation.", 0, 1 << 32)] = 0,
    tokens: Annotated[
        int, count("Work", "The most tokens on a rank. Default: 512.", 1, MOST_TOKENS)
    ] = 512,
    hidden: Annotated[
        int, count("Work", "The most channels in a row. Default: 2048.", LEAST_HIDDEN, MOST_HIDDEN)
    ] = 2048,
    delay: Annotated[int, count("Work", "The longest delay, in ms. Default: 10.", 0)] = 10,
    device: Annotated[
        Device, option("Run", "auto (default), cuda or cpu.", metavar="NAME", case_sensitive=False)
    ] = Device.auto,
    ranks: Annotated[int | None, count("Run", "Processes in each job.", 1, MOST_RANKS)] = None,
    nodes: Annotated[
        int | None,
        count("Run", "Split the ranks into N nodes, even on one machine.", 1, MOST_RANKS),
    ] = None,
    timeout: Annotated[int, count("Run", "Seconds to wait for a rank. Default: 60.")] = 60,
    as_json: Annotated[bool, option("Run", "Print the summary as JSON.", "--json")] = False,
) -> None:
    """Run several jobs at once on random work, and check every row.

    Starts its own ranks, or one for each job from each rank of torchrun or mpirun.
    """
    seat = worker.launcher_seat()
    options.check_ranks(ranks, seat)
    ranks = seat.size if seat else ranks
    options.check_nodes(nodes, ranks)
    if delay >= 1000 * timeout:
        raise InputError(
            f"--delay is {delay} ms, so a rank could be later than the --timeout of {timeout} s. "
            "Lower --delay, or raise --timeout"
        )
    machine.require_torch()
    found = machine.probe_for_test(device.value)
    settings = Settings(
        seed=secrets.randbelow(10**9) if seed is None else seed,
        jobs=jobs,
        ranks=ranks or -(-max(found.gpus, 2) // (nodes or 1)) * (nodes or 1),
        nodes=nodes,
        device=found.device,
        operations=operations,
        seconds=seconds if seconds or operations else _DEFAULT_SECONDS,
        start=start,
        tokens=tokens,
        hidden=hidden,
        delay=delay,
        timeout=timeout,
    )

    with showing_progress(silent=bool(seat and seat.rank)) as progress:
        if seat:
            # The launcher's own ranks only supervise, and so stay off the GPU.
            function = "ferry_ep.cli.stress.supervise:run_as_rank"
            job = launch.Job(function, settings, seat.size, "cpu", timeout)
            report = worker.run_here(job, seat, progress)
        else:
            report = supervise.run(settings, progress)
    if not (seat and seat.rank):
        typer.echo(json.dumps(report, indent=2) if as_json else summary(report))


def summary(report: dict[str, Any]) -> str:
    settings, jobs = report["settings"], report["jobs"]

    def total(name: str) -> int:
        return sum(job[name] for job in jobs)

    seconds = f"{max(job['seconds'] for job in jobs):.1f}"
    if len(jobs) > 1:
        seconds += f", with all jobs running for {report['seconds_together']:.1f}"
    lines = {
        "Operations": f"{total('operations'):,}, on {many(total('communicators'), 'communicator')}",
        "Rows checked": f"{total('rows_checked'):,}",
        "Seconds": seconds,
        "Transport": ", ".join(sorted({n for job in jobs for n in job["transports"]})) or "none",
        "Between nodes": f"{total('bytes_sent') / 1e6:,.1f} MB",
        "Messages refused": f"{total('messages_refused'):,}",
    }
    if report["mps"]:
        lines["Note"] = "an MPS daemon is running, so the jobs did not pre-empt each other"
    heading = (
        f"No wrong row: {many(len(jobs), 'job')} of {many(settings['ranks'], 'rank')} on "
        f"{many(max(jobs[0]['nodes']) + 1, 'node')}, {settings['device']}, seed {settings['seed']}"
    )
    return "\n".join([heading, *(f"  {name:<18}{value}" for name, value in lines.items())])
