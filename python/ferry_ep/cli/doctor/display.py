"""Prints the doctor's report. Strings are wrapped in ``Text``, so Rich reads none as markup."""

from __future__ import annotations

import statistics
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from ferry_ep.cli.doctor import inventory
from ferry_ep.cli.doctor.checks.group import kind_of
from ferry_ep.cli.doctor.examination import Facts
from ferry_ep.cli.doctor.findings import DEPLOYMENTS, SEVERITIES, Entry, listing
from ferry_ep.cli.numbering import many, named

_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_LABEL_WIDTH = 13
_MOST_PAIRS = 28  # Eight ranks make this many pairs.
_WORST_PAIRS = 10


def show(report: Entry, console: Console) -> None:
    everyone = [Facts(**machine) for machine in report["machines"]]
    console.print(Text(_heading(report, everyone), "bold"))
    _labelled(console, inventory.inventory(everyone[0]))
    if report["pairs"]:
        _pairs(console, report["pairs"])
    for finding in report["findings"]:
        _finding(console, finding)
    console.print()
    console.print(Text(_summary(report)))
    console.print()
    console.print(Text("The path that Ferry would take", "bold"))
    _labelled(console, _paths(everyone))


def _heading(report: Entry, everyone: list[Facts]) -> str:
    host = everyone[0].host
    version = f"Ferry {report['ferry_ep']}"
    if report["sysroot"]:
        return f"{version}, on the files in {report['sysroot']}. No driver or UCX was tried"
    if host:
        cuda = host["built_with_cuda"]
        version += f", built with CUDA {cuda}," if cuda else ", built for the CPU only,"
    ranks = f", as rank 0 of {len(everyone)} sees it" if len(everyone) > 1 else ""
    return f"{version} on {host.get('name') or 'this machine'}{ranks}"


def _labelled(console: Console, parts: Mapping[str, Sequence[str]]) -> None:
    # Wrapped here, since a table would pad each line, and break a path that is to be copied.
    width = max(console.width - _LABEL_WIDTH - 4, 20)
    for label, lines in parts.items():
        pieces = [
            piece
            for line in lines
            for piece in textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
        ]
        for number, piece in enumerate(pieces):
            margin = f"  {'' if number else label:<{_LABEL_WIDTH}}  "
            console.print(Text.assemble((margin, "dim"), piece), soft_wrap=True)


def _finding(console: Console, finding: Entry) -> None:
    ranks = f", on {named('rank', finding['ranks'])}" if finding["ranks"] else ""
    console.print()
    console.print(
        Text.assemble(
            (f"{finding['severity']}: ", _COLOURS[finding["severity"]]),
            (finding["title"] + ranks, "bold"),
            (f" ({finding['code']})", "dim"),
        ),
        soft_wrap=True,
    )
    remedies = {DEPLOYMENTS[deployment]: [words] for deployment, words in finding["remedy"].items()}
    _labelled(console, {"Evidence": finding["evidence"], "Cost": [finding["cost"]]} | remedies)


def _summary(report: Entry) -> str:
    counts = Counter(finding["severity"] for finding in report["findings"])
    found = [many(n, name) for name in SEVERITIES if (n := counts[name])]
    sentences = [f"Found {listing(found)}." if found else "Found nothing wrong."]
    for met, words in ((True, "Required and met"), (False, "Required but not met")):
        if names := [
            verdict["name"] for verdict in report["requirements"] if verdict["met"] == met
        ]:
            sentences.append(f"{words}: {listing(names)}.")
    return " ".join(sentences)


def _pairs(console: Console, pairs: list[Entry]) -> None:
    numbers = (Column(name, justify="right") for name in ("GB/s each way", "Latency, us"))
    table = Table("Ranks", "Transport", *numbers, box=None, pad_edge=False, header_style="dim")

    def add(name: str, transport: str, some: list[Entry]) -> None:
        if some[0]["error"]:
            table.add_row(Text(name), Text("failed", "red"))
            return
        rate, latency = (statistics.median(p[k] for p in some) for k in ("gb_per_s", "latency_us"))
        table.add_row(*map(Text, (name, transport, f"{rate:.3g}", f"{latency:,.0f}")))

    listed = pairs
    if len(pairs) > _MOST_PAIRS:
        for kind in sorted({kind_of(pair) for pair in pairs}):
            alike = [pair for pair in pairs if kind_of(pair) == kind]
            add(f"{len(alike)} pairs", f"{kind}, median", alike)
        listed = sorted(pairs, key=lambda pair: pair["gb_per_s"] or 0)[:_WORST_PAIRS]
    for pair in listed:
        add("{} and {}".format(*pair["ranks"]), pair["transport"], [pair])

    worst = "" if listed is pairs else f": the {_WORST_PAIRS} slowest, of all that --json has"
    console.print()
    console.print(Text(f"Pairs of ranks, with {pairs[0]['device'].upper()} tensors{worst}", "bold"))
    console.print(Padding(table, (0, 0, 0, 2), expand=False))
    if any(pair["one_gpu"] for pair in pairs):
        console.print(
            Text("  Ranks that share a GPU measure its memory and its turns, not a link.")
        )


def _paths(everyone: list[Facts]) -> dict[str, list[str]]:
    """Ranks or GPUs with the same path share a line."""
    intranode: dict[str, list[int]] = {}
    internode: dict[str, list[int]] = {}
    for rank, facts in enumerate(everyone):
        intranode.setdefault(inventory.intranode_path(facts), []).append(rank)
        for path in facts.paths:
            number = rank if len(everyone) > 1 else path["gpu"] or 0
            internode.setdefault(inventory.internode_path(facts, path), []).append(number)
    who = "rank" if len(everyone) > 1 else "GPU"
    return {
        label: [way if len(ways) == 1 else f"{named(who, ns)}: {way}" for way, ns in ways.items()]
        for label, ways in (("Within a node", intranode), ("Between nodes", internode))
    }
