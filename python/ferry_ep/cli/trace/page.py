"""Renders a report as one HTML page, which has no script and fetches nothing."""

from __future__ import annotations

from html import escape

from ferry_ep.cli.trace import charts
from ferry_ep.cli.trace.summary import Summary, Table

_MOST_ROWS = 1024

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Ferry report</title>
<style>
:root { color-scheme: light dark; --paper: #fff; --ink: #1c2128; --faint: #5c6670; --rule: #d8dee4;
  --heat: #c2410c; --even: #3b6ea5; --odd: #93b4d8; --good: #1a7f37; --warn: #9a6700; }
@media (prefers-color-scheme: dark) {
  :root { --paper: #14181d; --ink: #e3e8ee; --faint: #9aa5b1; --rule: #343c45; --heat: #fb8f4e;
    --even: #6ba3e0; --odd: #3d5f86; --good: #56c271; --warn: #e0b341; }
}
body { max-width: 68rem; margin: 2rem auto; padding: 0 1rem; background: var(--paper);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
h2 { margin: 2rem 0 0; padding-top: 1rem; border-top: 1px solid var(--rule); }
h3 { margin: 1.5rem 0 .3rem; font-size: 1.05rem; }
p { margin: .3rem 0; }
.faint { color: var(--faint); }
.card { margin: 1rem 0; padding: .5rem 1rem; border: 1px solid var(--rule);
  border-left: 4px solid var(--heat); }
.card h3 { margin-top: .2rem; }
.card.good { border-left-color: var(--good); }
.card.partial { border-left-color: var(--warn); }
.charts { display: flex; flex-wrap: wrap; gap: 0 2rem; }
.charts > div { flex: 448 1 18rem; max-width: 30rem; }
.charts > div + div { flex: 660 1 26rem; max-width: 44rem; }
svg { width: 100%; font-size: 12px; }
text { fill: var(--ink); pointer-events: none; }
.on-heat text { fill: var(--paper); }
.heat { fill: var(--heat); }
.even { fill: var(--even); }
.odd { fill: var(--odd); }
.rule, .unknown { fill: var(--rule); }
.mean { stroke: var(--ink); stroke-dasharray: 4 4; }
.scroll { max-height: 32rem; overflow: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
th, td { padding: .2rem 1.5rem .2rem 0; border-bottom: 1px solid var(--rule); text-align: left; }
th { position: sticky; top: 0; background: var(--paper); }
.figure { text-align: right; white-space: nowrap; }
@media (max-width: 32rem) {
  svg { font-size: 14px; }
  .charts > div + div svg { font-size: 17px; }
  table { font-size: 12px; }
  th, td { padding-right: .5rem; }
}
</style>
<h1>Ferry report</h1>
"""


def _partial(notes: list[str]) -> str:
    lines = "".join(f"<p>{escape(note)}</p>" for note in notes)
    return f'<div class="card partial"><h3>Partial report</h3>{lines}</div>' if notes else ""


def _table(table: Table) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        kinds = ["text"] * table.text_columns + ["figure"] * (len(cells) - table.text_columns)
        pairs = zip(kinds, cells, strict=True)
        return "<tr>" + "".join(f'<{tag} class="{k}">{escape(cell)}</{tag}>' for k, cell in pairs)

    rows = "\n".join(line("td", row) for row in table.rows[:_MOST_ROWS])
    more = f", the first {_MOST_ROWS}" if len(table.rows) > _MOST_ROWS else ""
    return (
        f"<h3>{escape(table.title)}{more}</h3>"
        f'<div class="scroll"><table>{line("th", table.columns)}{rows}</table></div>'
        f'<p class="faint">{escape(table.legend)}</p>'
    )


def _charts(summary: Summary) -> str:
    def figure(title: str, chart: str, caption: str) -> str:
        return f'<div><h3>{title}</h3>{chart}<p class="faint">{caption}</p></div>'

    missing = summary.group.missing
    caption = "The mean of an operation. A strong column is a rank that the others wait for."
    if summary.group.about.device == "cpu":
        caption += " A CPU rank waits for its peers in turn, so the first columns gather more."
    if missing:
        caption += " A grey row has no trace."
    figures = figure("Waits", charts.heat_map(summary.waits, missing), caption)
    if summary.load is not None:
        caption = "The shade changes with the rank. Hot experts are orange."
        if missing:
            caption += " The experts of a rank with no trace are left out."
        figures += figure("Expert load", charts.load_chart(summary.load), caption)
    return f'<div class="charts">{figures}</div>'


def _section(summary: Summary) -> list[str]:
    parts = [f"<h2>{escape(summary.title)}</h2>"]
    parts += [f'<p class="faint">{escape(line)}</p>' for line in (summary.facts, *summary.notes)]
    parts.append(_partial(summary.losses))
    for finding in summary.findings:
        parts.append(
            f'<div class="card"><h3>{escape(finding.cause)}: {escape(finding.subject)}</h3>'
            f"<p><b>Evidence.</b> {escape(finding.evidence)}</p>"
            f"<p><b>Remedy.</b> {escape(finding.remedy)}</p></div>"
        )
    if not summary.findings:
        parts.append(f'<div class="card good"><h3>{summary.no_finding}</h3></div>')
    if summary.errors:
        parts += ["<h3>Errors raised</h3>", *(f"<p>{escape(line)}</p>" for line in summary.errors)]
    if summary.group.collectives:
        parts.append(_charts(summary))
    return parts + [_table(table) for table in summary.tables]


def as_page(summaries: list[Summary], unreadable: list[str]) -> str:
    sections = [part for summary in summaries for part in _section(summary)]
    return "\n".join([_HEAD, _partial(unreadable), *sections, "</html>\n"])
