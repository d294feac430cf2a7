"""The options of ``ferry-ep bench``."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console

from ferry_ep.cli import launch, machine, mps, options, worker
from ferry_ep.cli.bench import display, models, report, routing, settings
from ferry_ep.cli.errors import InputError
from ferry_ep.cli.options import Device
from ferry_ep.cli.progress import showing_progress

Choice = TypeVar("Choice", bound=str)


def _list(text: str, metavar: str = "NAME") -> Any:
    return options.option("Configurations (each takes a list, such as 4,8)", text, metavar=metavar)


def bench(
    decode: Annotated[
        bool,
        options.option(
            "Workload",
            "Small batches, in CUDA graphs on a GPU. Defaults to masked, fp8 and exact.",
            "--decode",
        ),
    ] = False,
    layer: Annotated[
        bool,
        options.option(
            "Workload",
            "The whole layer, ep.experts, beside its bare GEMMs and the composed layer.",
            "--layer",
        ),
    ] = False,
    preset: Annotated[
        str,
        options.option("Workload", f"{models.PRESET_NAMES}. Default: the first.", metavar="NAME"),
    ] = models.PRESETS[0].name,
    hidden: Annotated[int | None, options.count("Workload", "Channels in a row.")] = None,
    intermediate: Annotated[
        int | None, options.count("Workload", "An expert's inner width, for --layer.")
    ] = None,
    experts: Annotated[int | None, options.count("Workload", "Experts in all.")] = None,
    topk: Annotated[int | None, options.count("Workload", "Experts for each token.")] = None,
    routed_by: Annotated[
        str,
        options.option(
            "Workload",
            "uniform (default), grouped, skewed, or a .npy file of expert ids.",
            "--routing",
            metavar="NAME",
        ),
    ] = "uniform",
    seed: Annotated[int, options.count("Workload", "Seeds the routing and the rows.", 0)] = 0,
    tokens: Annotated[list[str] | None, _list("Tokens on each rank.", "N")] = None,
    layout: Annotated[list[str] | None, _list("expert (default), rank or masked.")] = None,
    dtype: Annotated[
        list[str] | None,
        _list("Dispatch in bf16 (default) or fp8. --layer multiplies in it too."),
    ] = None,
    reduction: Annotated[list[str] | None, _list("fast (default) or exact.")] = None,
    num_sms: Annotated[list[str] | None, _list("SMs, or CPU threads, a rank.", "N")] = None,
    device: Annotated[
        Device,
        options.option("Run", "auto (default), cuda or cpu.", metavar="NAME", case_sensitive=False),
    ] = Device.auto,
    ranks: Annotated[int | None, options.count("Run", "Processes to start.")] = None,
    nodes: Annotated[
        int | None, options.count("Run", "Split the ranks into N nodes, even on one machine.")
    ] = None,
    window_bytes: Annotated[
        int | None, options.count("Run", "Staging memory on each rank.")
    ] = None,
    staged: Annotated[
        bool, options.option("Run", "Use no heap, so rows go through the window.", "--staged")
    ] = False,
    balance: Annotated[
        int | None, options.count("Run", "Measure again, balanced, with N spare places a rank.", 0)
    ] = None,
    iterations: Annotated[
        int | None, options.count("Run", "Timed calls of each operation.")
    ] = None,
    timeout: Annotated[int, options.count("Run", "Seconds to wait for a rank. Default: 60.")] = 60,
    no_baseline: Annotated[
        bool, options.option("Run", "Skip plain torch.", "--no-baseline")
    ] = False,
    no_mps: Annotated[bool, options.option("Run", "Start no MPS daemon.", "--no-mps")] = False,
    as_json: Annotated[bool, options.option("Run", "Print the report as JSON.", "--json")] = False,
) -> None:
    """Check and time dispatch and combine beside plain torch, or the whole layer.

    Starts its own ranks, or joins those of torchrun or mpirun. The defaults suit the machine.
    """
    seat = worker.launcher_seat()
    options.check_ranks(ranks, seat)
    if intermediate and not layer:
        raise InputError("--intermediate sizes the experts, which run only with --layer")
    model = models.preset(preset)
    generated = routed_by.lower() in routing.KINDS
    request = settings.Request(
        model=replace(
            model,
            hidden=hidden or model.hidden,
            intermediate=intermediate or model.intermediate,
            experts=experts or model.experts,
            topk=topk or model.topk,
        ),
        routing=routed_by.lower() if generated else "file",
        file=None if generated else routing.load(routed_by),
        ranks=seat.size if seat else ranks,
        nodes=nodes,
        window_bytes=window_bytes,
        decode=decode,
        layer=layer,
        tokens=_counts("--tokens", tokens),
        layouts=_choices("--layout", layout, ("expert", "rank", "masked")),
        dtypes=_choices("--dtype", dtype, ("bf16", "fp8")),
        reductions=_choices("--reduction", reduction, ("fast", "exact")),
        num_sms=_counts("--num-sms", num_sms),
        staged=staged,
        balance=balance,
        baseline=not no_baseline,
        iterations=iterations,
        seed=seed,
        timeout=timeout,
    )
    request = settings.fit_to_file(request, topk_given=topk is not None)
    settings.check(request)
    machine.require_torch()

    result = _run(request, device.value, seat, start_mps=not no_mps)
    if seat and seat.rank != 0:
        return
    if as_json:
        typer.echo(json.dumps(result, indent=2))
        display.warn(result, Console(stderr=True))
    else:
        display.show(result, Console())


def _run(
    request: settings.Request, device: str, seat: launch.Seat | None, start_mps: bool
) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(showing_progress(silent=bool(seat and seat.rank)))
        progress("starting the ranks", 0.0)
        found = machine.probe(device)
        service = mps.absent()
        local_ranks = seat.local_size if seat else None
        fewest_by_default = max(request.nodes or 1, 1 if request.layer else 2)
        if found.gpus and (local_ranks or request.ranks or fewest_by_default) > found.gpus:
            service = stack.enter_context(mps.service(start=start_mps and seat is None))
        chosen = settings.resolve(request, found, service.kind is not None, local_ranks)
        job = launch.Job(
            "ferry_ep.cli.bench.suite:run", chosen, chosen.ranks, found.device, chosen.timeout
        )
        if seat:
            measured = worker.run_here(job, seat, progress)
        else:
            measured = launch.run(job, service, progress)
    return report.assemble(chosen, measured, service.kind, ["ferry-ep", *sys.argv[1:]])


def _items(values: list[str] | None) -> list[str]:
    return list(dict.fromkeys(item.strip() for value in values or () for item in value.split(",")))


def _counts(option: str, values: list[str] | None) -> tuple[int, ...]:
    items = _items(values)
    for item in items:
        if not re.fullmatch(r"[1-9][0-9]{0,8}", item):
            raise InputError(
                f"{option} has {item!r}, but takes whole numbers from 1 up. A comma separates two"
            )
    return tuple(map(int, items))


def _choices(
    option: str, values: list[str] | None, known: tuple[Choice, ...]
) -> tuple[Choice, ...]:
    by_name = {str(choice): choice for choice in known}
    items = _items(values)
    for item in items:
        if item.lower() not in by_name:
            raise InputError(f"{option} has {item!r}, but takes {' or '.join(known)}")
    return tuple(by_name[item.lower()] for item in items)
