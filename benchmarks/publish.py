"""Writes the plots, and the tables of docs/performance.md and README.md, from results/.

A page names a table with a line `<!-- figures REPORT TABLE -->`. All from there to `<!-- end -->`
is rewritten.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import figures
from figures import RESULTS, Row

DOCS = RESULTS.parents[1] / "docs"
PAGES = [DOCS / "performance.md", RESULTS.parent / "README.md"]
BLOCK = re.compile(r"^(<!-- figures (\w+) (\w+) -->\n).*?^(<!-- end -->)$", re.M | re.S)


def _from_layer(layer: dict[str, Any]) -> Iterator[Row]:
    for key, words in (("forward", "forward"), ("forward_backward", "with backward")):
        gemms, composed, experts = (layer[key][name] for name in ("gemms", "composed", "experts"))
        saved = experts["saved_bytes"]
        yield {
            "Tokens": f"{layer['tokens']}, {words}",
            "Bare GEMMs": float(gemms["median_us"]),
            "Composed": float(composed["median_us"]),
            "Fused": float(experts["median_us"]),
            "Over the GEMMs": float(experts["over_gemms"]),
            "MB saved, composed": saved and composed["saved_bytes"] / 1e6,
            "Fused ": saved and saved / 1e6,
        }


def _from_bench(report: dict[str, Any]) -> dict[str, Any]:
    """A report of ``ferry-ep bench``, as the scripts here would have written it."""
    rows: list[Row] = [row for layer in report.get("layers", ()) for row in _from_layer(layer)]
    for case in report["cases"]:
        words = [case["layout"].title(), case["dtype"].upper(), case["reduction"]]
        row: Row = {"Case": ", ".join(words), "SMs": case["num_sms"]}
        if report["settings"]["decode"]:
            row = {"Tokens": case["tokens"]}
        elif report["settings"]["balance"]:
            row = {
                "Placement": "Balanced" if case["placement"] else "Default",
                "Rows on the busiest rank": max(case["rows_by_rank"]),
            }
        for operation in case["operations"]:
            name = operation["name"].replace("_", " ").capitalize()
            in_heap = report["settings"]["decode"] and operation["expert_output"] == "heap"
            row[name + ", heap" * in_heap] = float(operation["median_us"])
        rows.append(row)
    gpu = report["hardware"]["gpu"]
    return {
        "command": report["command"].removesuffix(" --json"),
        "hardware": f"one {gpu['name']}" if gpu else report["hardware"]["cpu"],
        "tables": {"times": rows},
    }


def load(name: str) -> dict[str, Any]:
    report: dict[str, Any] = json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))
    kind = report.get("format"), report.get("version")
    if kind == ("ferry-ep-bench", 1):
        return _from_bench(report)
    if kind != (figures.FORMAT, figures.VERSION):
        raise SystemExit(f"{name}.json has the format {kind}, which this script does not know")
    return report


def _table(name: str, table: str) -> str:
    report = load(name)
    rows = report["tables"][table]
    lines = [list(rows[0]), *([figures.show(cell) for cell in row.values()] for row in rows)]
    text = ["| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines]
    text.insert(1, "|---" + "|--:" * (len(rows[0]) - 1) + "|")
    return "\n".join([*text, "", f"`{report['command']}`: {report['hardware']}.", ""])


def rewritten(page: Path) -> str:
    text = page.read_text(encoding="utf-8")
    return BLOCK.sub(lambda found: found[1] + _table(found[2], found[3]) + found[4], text)


def _lines(axes: Any, rows: list[Row], names: list[str], unit: float = 1) -> None:
    across = next(iter(rows[0]))
    for name in names:
        points = [(row[across], y / unit) for row in rows if isinstance(y := row[name], float)]
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=name)
    axes.set_xlabel(across)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)


def _plot_calls(axes: Any) -> None:
    rows = load("throughput")["tables"]["times"]
    names = ("Direct, 8 SMs", "Staged, 14 SMs", "DeepEP V1", "DeepEP V2")
    for k, name in enumerate(names):
        bars = [(i + 0.2 * k - 0.3, row[name]) for i, row in enumerate(rows) if row[name]]
        axes.barh(*zip(*bars, strict=True), height=0.2, label=name)
    axes.set_yticks(range(len(rows)), [row["Layout, call"] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("µs, with eight ranks on one H100")
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _plot_tokens(axes: Any) -> None:
    rows = load("sweep")["tables"]["tokens"]
    _lines(axes, rows, list(rows[0])[1:])
    axes.set(xscale="log", yscale="log", ylabel="Round trip, µs")


def _plot_overlap(axes: Any) -> None:
    rows = load("overlap")["tables"]["overlap"]
    _lines(axes, rows, ["Communication", "GEMMs", "GEMMs alone"], unit=1000)
    axes.set(ylabel="ms", ylim=(0, None), xticks=[row["SMs"] for row in rows])


def main() -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    for page in PAGES:
        page.write_text(rewritten(page), encoding="utf-8")
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ferry"})  # Small, and repeatable.
    (DOCS / "plots").mkdir(exist_ok=True)
    plots = {"calls": _plot_calls, "tokens": _plot_tokens, "overlap": _plot_overlap}
    for name, plot in plots.items():
        figure = Figure(figsize=(8, 3.8), layout="constrained")
        plot(figure.subplots())
        figure.savefig(DOCS / "plots" / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
