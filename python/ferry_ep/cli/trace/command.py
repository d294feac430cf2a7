"""The options of ``ferry-ep report`` and ``ferry-ep compare``."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from ferry_ep.cli.errors import InputError, PartialError
from ferry_ep.cli.options import count, option
from ferry_ep.cli.trace import text
from ferry_ep.cli.trace.difference import Comparison, compare_groups
from ferry_ep.cli.trace.folder import Group, open_folder
from ferry_ep.cli.trace.page import as_page
from ferry_ep.cli.trace.pairing import pair_groups
from ferry_ep.cli.trace.summary import summarize
from ferry_ep.cli.trace.timeline import as_timeline
from ferry_ep.cli.trace.words import counted, printable

_RECORDS, _FEWEST = 100_000, 200
_PANEL = "Options"
# Each file that a report writes, and text near its start that shows that an earlier report did.
_SIGNATURES = {"report.html": b"<title>Ferry report</title>", "timeline.json": b'"Ferry group '}


def _folder(name: str, help_text: str) -> Any:
    return typer.Argument(metavar=name, help=help_text, show_default=False)


def report(
    folder: Annotated[Path, _folder("DIR", "The folder that FERRY_TRACE named.")],
    out: Annotated[
        Path | None,
        option(_PANEL, "Where report.html and timeline.json go. Default: DIR.", metavar="FOLDER"),
    ] = None,
    group: Annotated[
        str | None, option(_PANEL, "Only the groups whose identities begin so.", metavar="ID")
    ] = None,
    last: Annotated[
        int | None, count(_PANEL, "Operations to read. Default: 100,000 divided by the ranks.")
    ] = None,
    markdown: Annotated[
        bool, option(_PANEL, "Print Markdown. Writes files only with --out.", "--markdown")
    ] = False,
    as_json: Annotated[
        bool, option(_PANEL, "Print JSON. Writes files only with --out.", "--json")
    ] = False,
) -> None:
    """Say what a traced job waited for, and why.

    Prints a summary, and writes an HTML page and a Perfetto timeline.
    """
    if markdown and as_json:
        raise InputError("--markdown and --json both print the report. Give one of them")
    found = open_folder(folder, group)
    groups = [Group(files, last or max(_RECORDS // len(files), _FEWEST)) for files in found.groups]
    summaries = [summarize(one) for one in groups]
    plain = text.as_markdown if markdown else text.as_json if as_json else None
    written = []
    try:
        # Write the files first, since printing ends the command if a reader such as head closes the
        # pipe.
        if out is not None or not plain:
            written = _write(out or folder, as_page(summaries, found.unreadable), groups)
    finally:
        if plain:
            typer.echo(plain(summaries, found.unreadable))
        else:
            text.show(Console(), summaries, found.unreadable)
    for line in written:
        typer.echo(printable(line), err=bool(plain))


def _is_foreign(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return bool(start) and _SIGNATURES[path.name] not in start


def _write(out: Path, html: str, groups: list[Group]) -> list[str]:
    """Write the page and the timeline, and return the lines that say where they are."""
    page, timeline = (out / name for name in _SIGNATURES)
    try:
        if foreign := next(filter(_is_foreign, (page, timeline)), None):
            raise InputError(
                f"{printable(str(foreign))} is not from ferry-ep report, and would be overwritten. "
                "Move it, or name another folder with --out"
            )
        out.mkdir(parents=True, exist_ok=True)
        page.write_text(html, encoding="utf-8")
        timeline.write_text(as_timeline(groups), encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"cannot write the page to {printable(str(out))}: {error.strerror}. "
            "Name another folder with --out"
        ) from None
    return [f"Page: {page}", f"Timeline, for Perfetto: {timeline}"]


def _show(console: Console, result: Comparison) -> None:
    console.print(Text("Group {} (A) against {} (B)".format(*result.groups), "bold"))
    for note in result.partial:
        console.print(Text.assemble(("Partial comparison: ", "bold yellow"), note))
    if (found := result.difference) is None:
        verdict = f"No difference in {counted(result.matched, 'operation')}"
        if result.partial:
            console.print(Text(f"{verdict}, but the rest may differ.", "bold yellow"))
        else:
            console.print(Text(f"{verdict}.", "bold green"))
        return
    which = f"{found.kind} number {found.ordinal}" if found.ordinal else f"a {found.kind}"
    heading = f"First difference: operation {found.operation}, {which}, after {result.matched:,} "
    console.print(Text(f"{heading}that match.", "bold red"))
    console.print(Text(found.evidence), Text(found.advice), sep="\n")


def compare(
    first: Annotated[Path, _folder("DIR_A", "The traces of one run, with fingerprints.")],
    second: Annotated[Path, _folder("DIR_B", "Those of the other.")],
    group_a: Annotated[str | None, option(_PANEL, "Only this group of A.", metavar="ID")] = None,
    group_b: Annotated[str | None, option(_PANEL, "Only this group of B.", metavar="ID")] = None,
    as_json: Annotated[bool, option(_PANEL, "Print JSON.", "--json")] = False,
) -> None:
    """Find the first operation at which two runs differ, and whether its input already did.

    Exits with 0 if none does, 1 if one does, 2 if the runs cannot be compared, and 3 if only a
    part could be, in which none does.
    """
    a, b = open_folder(first, group_a), open_folder(second, group_b)
    if len(a.groups) != len(b.groups):
        lists = [", ".join(files[0].description.group for files in one.groups) for one in (a, b)]
        raise InputError(
            f"{a.name} has {counted(len(a.groups), 'group')} ({lists[0]}), but {b.name} has "
            f"{len(b.groups)} ({lists[1]}). Choose with --group-a and --group-b"
        )
    results = []
    for ours, theirs in pair_groups(a.groups, b.groups):
        if ours[0].path.resolve() == theirs[0].path.resolve():
            known = ", ".join(files[0].description.group for files in open_folder(first).groups)
            raise InputError(
                f"group {ours[0].description.group} would be compared with itself. Give two "
                f"folders, or choose two groups with --group-a and --group-b. {a.name} has {known}"
            )
        result = compare_groups(Group(ours, None), Group(theirs, None))
        for name, folder in (("A", a), ("B", b)):
            result.partial += [f"Run {name}: {note}" for note in folder.unreadable]
        results.append(result)
    if not any(result.matched or result.difference for result in results):
        why = " ".join(note for result in results for note in result.partial)
        raise InputError(f"no operation of the two runs can be compared. {why}".strip())
    if as_json:
        typer.echo(json.dumps({"version": 1, "groups": [dataclasses.asdict(r) for r in results]}))
    else:
        for result in results:
            _show(Console(), result)
    if any(result.difference for result in results):
        raise typer.Exit(1)
    if any(result.partial for result in results):
        raise typer.Exit(PartialError.exit_code)
