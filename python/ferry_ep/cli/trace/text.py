"""Renders a trace report for the terminal, as Markdown, and as JSON."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ferry_ep.cli.trace.summary import Summary, Table

_MOST_ROWS = 16


def _title(table: Table) -> str:
    more = f", the first {_MOST_ROWS} of {len(table.rows)}" if len(table.rows) > _MOST_ROWS else ""
    return table.title + more


def show(console: Console, summaries: list[Summary], unreadable: list[str]) -> None:
    """Every string goes in as a Text, which Rich does not read as markup."""
    for note in unreadable:
        console.print(Text.assemble(("Partial report: ", "bold yellow"), note))
    for summary in summaries:
        console.print(Text(summary.title, "bold"), Text(summary.facts), sep="\n")
        for loss in summary.losses:
            console.print(Text.assemble(("Partial report: ", "bold yellow"), loss))
        for note in summary.notes:
            console.print(Text(note, "dim"))
        for finding in summary.findings:
            console.print(Text(f"\n{finding.cause}: {finding.subject}", "bold red"))
            details = RichTable.grid(padding=(0, 0, 0, 2), pad_edge=True)
            details.add_column(style="bold")
            details.add_column(overflow="fold")
            details.add_row("Evidence", Text(finding.evidence))
            details.add_row("Remedy", Text(finding.remedy))
            console.print(details)
        if not summary.findings:
            console.print(Text(f"\n{summary.no_finding}", "bold green"))
        if summary.errors:
            console.print(Text("\nErrors raised", "bold"), *map(Text, summary.errors), sep="\n")
        for table in summary.tables:
            shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
            for index, name in enumerate(table.columns):
                figures = index >= table.text_columns
                shown.add_column(
                    f" {name}" if figures else name,
                    justify="right" if figures else "left",
                    overflow="fold",
                    no_wrap=figures,
                )
            for row in table.rows[:_MOST_ROWS]:
                shown.add_row(*(Text(f"{cell} ") for cell in row))
            console.print(Text(f"\n{_title(table)}", "bold"), shown)
            console.print(Text(table.legend, "dim"))
        console.print()


def _escape(text: str) -> str:
    """Escape Markdown.

    A zero-width space stops GitHub's mentions and links, as no backslash does.
    """
    text = re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", text)
    return re.sub(r"@|#(?=\d)|:(?=//)|www(?=\.)", r"\g<0>&#8203;", text)


def _grid(columns: tuple[str, ...], rows: Iterable[tuple[str, ...]], text_columns: int) -> str:
    rule = ["---" if index < text_columns else "--:" for index in range(len(columns))]
    lines = [columns, rule, *([_escape(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_markdown(summaries: list[Summary], unreadable: list[str]) -> str:
    parts = [f"**Partial report:** {_escape(note)}" for note in unreadable]
    for summary in summaries:
        parts += [f"### {_escape(summary.title)}", _escape(summary.facts)]
        parts += [f"**Partial report:** {_escape(loss)}" for loss in summary.losses]
        parts += map(_escape, summary.notes)
        rows = [(one.cause, one.subject, one.evidence, one.remedy) for one in summary.findings]
        columns = "Finding", "Where", "Evidence", "Remedy"
        parts.append(_grid(columns, rows, len(columns)) if rows else summary.no_finding)
        if summary.errors:
            parts.append("**Errors raised**")
            parts.append("\n".join(f"- {_escape(error)}" for error in summary.errors))
        for table in summary.tables:
            parts.append(f"**{_title(table)}**")
            parts.append(_grid(table.columns, table.rows[:_MOST_ROWS], table.text_columns))
            parts.append(table.legend)
    return "\n\n".join(parts)


def as_json(summaries: list[Summary], unreadable: list[str]) -> str:
    def load_of(summary: Summary) -> dict[int, float]:
        load = summary.load
        return dict(zip(load.experts, load.by_expert.mean(axis=0), strict=True)) if load else {}

    groups = [
        {
            "group": summary.group.about.group,
            "ranks": summary.group.size,
            "operations": len(summary.group.collectives),
            "partial": summary.losses,
            "notes": summary.notes,
            "findings": [dataclasses.asdict(finding) for finding in summary.findings],
            "errors": summary.errors,
            "wait_ns": summary.waits.round().astype(int).tolist(),
            "expert_rows": load_of(summary),
        }
        for summary in summaries
    ]
    return json.dumps({"version": 1, "unreadable": unreadable, "groups": groups})
