"""Prints a benchmark's report, for a terminal of 80 columns or more.

Every string is wrapped in ``Text``, so that Rich reads none as markup. A stored report of version 1
may lack the fields that describe a network or a layer.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ferry_ep.cli.bench.models import preset
from ferry_ep.cli.numbering import many

Entry = dict[str, Any]

_TRANSPORTS = {
    "gloo": "all_to_all_single on gloo, as many threads as Ferry",
    "nccl": "all_to_all_single on NCCL, with every SM",
    "copy": "a copy on the GPU in place of each all-to-all (so it waits for no peer), on every SM",
}
_PASSES = {"forward": "forward", "forward_backward": "with backward"}
_LAYER_ROWS = {"gemms": "bare GEMMs", "composed": "composed", "experts": "ep.experts"}


def show(report: Entry, console: Console) -> None:
    _heading(report, console)
    if report.get("layers"):
        _show_layers(report, console)
    else:
        _show_cases(report, console)
    warn(report, console)


def _show_cases(report: Entry, console: Console) -> None:
    cases = report["cases"]
    for number, case in enumerate(cases):
        console.print()
        console.print(Text(_title(report, case), "bold"))
        console.print(_table(report, case))
        if case.get("network"):
            console.print(Text(_network_rates(case)))
        console.print(Text(_memory(case), "dim"))
        if case["placement"]:
            console.print(Text(_effect_of_balance(report, cases[number - 1], case)))
    console.print()
    console.print(Text("Every rank's results equal the reference, bit for bit.", "green"))
    for note in _notes(report):
        console.print(Text(note))


def _passes(layer: Entry) -> dict[str, str]:
    return {key: name for key, name in _PASSES.items() if layer[key]}


def _show_layers(report: Entry, console: Console) -> None:
    for layer in report["layers"]:
        title = (
            f"{many(layer['tokens'], 'token')} and {many(layer['local_experts'], 'expert')} a "
            f"rank, {layer['dtype'].upper()}, capacity {layer['capacity']}"
        )
        console.print()
        console.print(Text(title, "bold"))
        console.print(_layer_table(report, layer))
        for key, name in _passes(layer).items():
            console.print(Text(f"ep.experts, {name}, ran {layer[key]['ran']}"))
    trials = many(report["settings"]["iterations"], "interleaved trial")
    console.print()
    console.print(Text("Every rank's results match the composed layer's.", "green"))
    console.print(Text(f"Times are the slowest rank's, over {trials}."))
    if any(layer["dtype"] == "fp8" for layer in report["layers"]):
        console.print(Text("The bare GEMMs are in BF16, beside a layer in FP8 too."))


def warn(report: Entry, console: Console) -> None:
    for warning in report["warnings"]:
        console.print(Text(warning, "yellow"))


def _heading(report: Entry, console: Console) -> None:
    settings, hardware = report["settings"], report["hardware"]
    model, gpu = settings["model"], hardware["gpu"]
    where = f"{many(hardware['cores'], 'core')} of {hardware['cpu']}"
    if gpu:
        where = f"{gpu['count']} x {gpu['name']}" + (", under MPS" if hardware["mps"] else "")
    if (machines := len(set(hardware.get("machines", ())))) > 1:
        where += f" in {machines} machines" if gpu else f", the first of {machines} machines"
    version = report["software"]["ferry_ep"]
    console.print(Text(f"Ferry {version}: {many(settings['ranks'], 'rank')} on {where}", "bold"))

    published = preset(model["name"])
    widths = ("hidden", "intermediate") if report.get("layers") else ("hidden",)
    changed = any(model[key] != getattr(published, key) for key in (*widths, "experts", "topk"))
    file = settings["routing_file"]
    console.print(
        Text(
            f"{'Custom shape' if changed else model['name']}: "
            + "".join(f"{key} {model[key]}, " for key in widths)
            + f"{many(model['experts'], 'expert')}, top-{model['topk']}, "
            + (f"routing from {file}" if file else f"{settings['routing']} routing")
        )
    )
    if network := (report["cases"] or report["layers"])[0].get("network"):
        console.print(Text(_nodes(network)))


def _nodes(network: Entry) -> str:
    sizes = list(Counter(network["nodes"]).values())
    each = many(sizes[0], "rank") if len(set(sizes)) == 1 else f"{min(sizes)} to {max(sizes)} ranks"
    memory = " and ".join(network["memory"]).replace("gpu", "GPU")
    return (
        f"{len(sizes)} nodes of {each}, linked by {', '.join(network['transports'])} "
        f"({network['library']}, {memory} memory)"
    )


def _network_rates(case: Entry) -> str:
    # Decode has two combines, which send the same bytes. The dict keeps the last, which reads from
    # the heap.
    rates = {op["name"]: op["network"]["gb_per_s"] for op in case["operations"]}
    parts = (f"{name.replace('_', ' ')} {_number(rate)}" for name, rate in rates.items())
    return f"Network, GB/s sent by a rank: {', '.join(parts)}"


def _title(report: Entry, case: Entry) -> str:
    parts = [
        f"{many(case['tokens'], 'token')} a rank",
        f"{case['layout']} layout",
        case["dtype"].upper(),
        f"{case['reduction']} reduction",
        many(case["num_sms"], "SM" if report["hardware"]["gpu"] else "thread"),
    ]
    if report["settings"]["staged"]:
        parts.append("staged")
    if case["placement"]:
        parts.append("balanced")
    return ", ".join(parts)


def _time_unit(report: Entry) -> tuple[str, float]:
    quick = report["settings"]["decode"] or report["hardware"]["gpu"]
    return ("µs", 1.0) if quick else ("ms", 1e-3)


def _table(report: Entry, case: Entry) -> Table:
    decode, baseline = report["settings"]["decode"], case["baseline"]
    operations = case["operations"]
    unit, scale = _time_unit(report)
    worker = "SMs" if report["hardware"]["gpu"] else "threads"
    work_unit, work_scale = ("µs", 1.0) if decode else ("ms", 1e-3)

    columns = {f"median\n{unit}": [_number(op["median_us"] * scale) for op in operations]}
    if decode:
        columns[f"p99\n{unit}"] = [_number(op["p99_us"] * scale) for op in operations]
    if operations[0]["host_us"] is not None:
        columns["host\nµs"] = [_number(op["host_us"]) for op in operations]
    columns["GB/s\na rank"] = [_number(op["gb_per_s"]) for op in operations]
    columns[f"{worker}\nx {work_unit}"] = [_number(op["sm_us"] * work_scale) for op in operations]
    columns["busiest\nlink"] = [_size(max(map(max, op["link_bytes"]))) for op in operations]
    if baseline:
        pairs = [(baseline[op["name"]]["median_us"], op["median_us"]) for op in operations]
        columns[f"torch\n{unit}"] = [_number(theirs * scale) for theirs, _ in pairs]
        columns["speed-up"] = [f"{theirs / ours:.1f}x" for theirs, ours in pairs]

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="")
    table.add_column("")
    for header in columns:
        # A long figure is folded, since one that was cut off would read as another number.
        table.add_column(header, justify="right", overflow="fold")
    for row, operation in enumerate(operations):
        table.add_row(_name(report, operation), *(cells[row] for cells in columns.values()))
    return table


def _layer_table(report: Entry, layer: Entry) -> Table:
    unit, scale = _time_unit(report)
    table = Table("", "", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="")
    for header in (f"median\n{unit}", "over\nGEMMs", "TFLOP/s\na rank", "saved\nMB"):
        table.add_column(header, justify="right", overflow="fold")
    for key, pass_name in _passes(layer).items():
        for row, name in _LAYER_ROWS.items():
            figures = layer[key][row]
            table.add_row(
                pass_name if row == "gemms" else "",
                name,
                _number(figures["median_us"] * scale),
                f"{figures['over_gemms']:.2f}x",
                _number(figures["tflop_per_s"]),
                "" if figures["saved_bytes"] is None else _number(figures["saved_bytes"] / 1e6),
            )
    return table


def _name(report: Entry, operation: Entry) -> str:
    labelled = report["settings"]["decode"] and operation["expert_output"] == "heap"
    return f"{operation['name'].replace('_', ' ')}{', heap' if labelled else ''}"


def _memory(case: Entry) -> str:
    memory = case["memory"]
    heap = "no heap"
    if memory["heap_bytes"]:
        heap = f"heap {_size(memory['heap_bytes'])} ({_size(memory['heap_used_bytes'])} in use)"
    link = f", link {_size(case['network']['memory_bytes'])}" if case.get("network") else ""
    return f"Memory a rank: window {_size(memory['window_bytes'])}, {heap}{link}"


def _effect_of_balance(report: Entry, before: Entry, after: Entry) -> str:
    unit, scale = _time_unit(report)
    cases = (before, after)
    rows = " -> ".join(f"{max(case['rows_by_rank']):,}" for case in cases)
    times = " -> ".join(_number(case["operations"][-1]["median_us"] * scale) for case in cases)
    name = _name(report, after["operations"][-1])
    return f"Balancing: busiest rank {rows} rows; {name} {times} {unit}"


def _notes(report: Entry) -> list[str]:
    settings = report["settings"]
    graphs = report["graph_floor_us"] is not None
    calls = many(settings["iterations"], "graph replay" if graphs else "whole call")
    notes = [f"Times are the slowest rank's, over {calls}."]
    if graphs:
        notes.append(
            f"A graph of one trivial kernel reads {_number(report['graph_floor_us'])} µs, which "
            "they include. host: the CPU time of one eager Python call."
        )
    if settings["decode"] and not settings["staged"]:
        notes.append("heap: the experts' output is in memory from ep.empty.")
    notes.append(
        f"A plain copy, on every rank at once: {_number(report['copy']['gb_per_s'])} GB/s a rank."
    )
    if baseline := report["cases"][0]["baseline"]:
        notes.append(f"torch: sort, sum and {_TRANSPORTS[baseline['transport']]}.")
    return notes


def _number(value: float) -> str:
    """Three significant figures, or all the digits of a larger whole number."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def _size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{_number(count / size)} {unit}"
    return f"{count} B"
