"""The options of ``ferry-ep selftest``, and its summary."""

from __future__ import annotations

import json
from enum import Enum
from typing import Annotated, Any

import typer

import ferry_ep
from ferry_ep.cli import launch, machine, mps, worker
from ferry_ep.cli.errors import CommandError, InputError, PartialError
from ferry_ep.cli.options import count, option
from ferry_ep.cli.progress import showing_progress

_MOST_SHOWN = 5


class Route(str, Enum):
    all = "all"
    native = "native"
    portable = "portable"


def _resolve_device(device: str, route: Route) -> tuple[str, Route]:
    if device in ("auto", "cpu") or (device == "cuda" and route is not Route.portable):
        return machine.probe_for_test(device).device, route
    import torch

    if not (
        device.isidentifier() and getattr(getattr(torch, device, None), "is_available", bool)()
    ):
        raise InputError(f"--device is {device!r}, but torch has no such device on this machine")
    if route is Route.native:
        raise InputError(f"--route is native, but {device} has no native back end")
    return device, Route.portable


def selftest(
    device: Annotated[
        str,
        option(
            "Run", "auto (default), cuda, cpu, or another of torch's, such as npu.", metavar="NAME"
        ),
    ] = "auto",
    route: Annotated[
        Route,
        option("Run", "all (default), native or portable.", metavar="NAME", case_sensitive=False),
    ] = Route.all,
    timeout: Annotated[int, count("Run", "Seconds to wait for a rank. Default: 60.")] = 60,
    as_json: Annotated[bool, option("Run", "Print the result as JSON.", "--json")] = False,
) -> None:
    """Check that this machine gives the same bits as every other, as after an upgrade.

    Runs dispatch, combine and their gradients on fixed inputs, with four ranks of its own.
    """
    from ferry_ep.cli.selftest import golden

    if worker.launcher_seat():
        raise InputError(
            "selftest starts its own ranks. Run it once on each machine, with no launcher"
        )
    machine.require_torch()
    kind, route = _resolve_device(device.lower(), route)
    job = launch.Job(
        "ferry_ep.cli.selftest.job:run", (kind, route.value, timeout), golden.RANKS, "cpu", timeout
    )
    with showing_progress() as progress, mps.service(start=False) as service:
        found = launch.run(job, service, progress)
    entries = found["back_ends"]
    differences = sum(len(entry["differences"]) for entry in entries)
    # A processor may lack an instruction set, but the route that was asked for has to run.
    native = [entry["matched"] for entry in entries if entry["route"] == "native"]
    ran = any(native) if native else entries[0]["matched"] > 0
    header = {"format": "ferry-ep-selftest", "version": 1, "ferry_ep": ferry_ep.__version__}
    gaps = [f"{each['name']} ({each['not_run'][0]})" for each in entries if not each["complete"]]
    report = header | {"passed": ran and differences == 0, "complete": not gaps} | found
    typer.echo(json.dumps(report, indent=2) if as_json else summary(report))
    if differences:
        raise CommandError(
            f"{differences} fingerprints differ, so results here are not those of other machines"
        )
    if not ran:
        raise CommandError(f"the {'native' if native else 'portable'} route could not run")
    if gaps:
        raise PartialError(f"no fingerprint differs, but not all were checked: {'; '.join(gaps)}")


def summary(report: dict[str, Any]) -> str:
    lines = [f"ferry-ep {report['ferry_ep']}, torch {report['torch']}"]
    for entry in report["back_ends"]:
        wrong = entry["differences"]
        if entry["matched"] or wrong:
            verdict = f"{entry['matched']} fingerprints match, and {len(wrong) or 'none'} differ"
            lines.append(f"  {entry['name']:<28}{verdict}")
        lines += [f"  {entry['name']:<28}not run: {reason}" for reason in entry["not_run"]]
        for each in wrong[:_MOST_SHOWN]:
            path = f", {each['path']} path" if each["path"] else ""
            values = f"{each['found']}, not {each['expected']}"
            lines.append(f"    {each['part']} ({each['case']}{path}) is {values}")
        if len(wrong) > _MOST_SHOWN:
            lines.append(f"    and {len(wrong) - _MOST_SHOWN} more, which --json lists")
    return "\n".join(lines)
