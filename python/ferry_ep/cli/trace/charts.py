"""Draws the HTML report's two charts as SVG.

They hold no text from a trace, so need no escaping.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from ferry_ep.cli.numbering import named
from ferry_ep.cli.trace.metrics import Load
from ferry_ep.cli.trace.slowness import hot_experts
from ferry_ep.cli.trace.words import duration

_MOST_CELLS = 64
_SIDE, _LEFT, _TOP = 384, 56, 44


def _label(x: float, y: float, words: object, anchor: str = "middle", turned: bool = False) -> str:
    rotation = f' transform="rotate(-90 {x:.1f} {y:.1f})"' if turned else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{rotation}>{words}</text>'


def _box(x: float, y: float, width: float, height: float, style: str, tip: str = "") -> str:
    return (
        f'<rect x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}" {style}>'
        f"{f'<title>{tip}</title>' if tip else ''}</rect>"
    )


def _svg(width: int, height: int, description: str, parts: list[str]) -> str:
    return (
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{description}">'
        f"{''.join(parts)}</svg>"
    )


def _heat(part: float) -> str:
    return f'class="heat" fill-opacity="{0.05 + 0.95 * part:.2f}"'


def heat_map(waits: NDArray[np.float64], missing: list[int]) -> str:
    """Draw who waited for whom. In a large group, a cell shows several ranks' longest wait."""
    ranks = len(waits)
    span = math.ceil(ranks / _MOST_CELLS)
    starts = np.arange(0, ranks, span)
    cells = np.maximum.reduceat(np.maximum.reduceat(waits, starts, 0), starts, 1)
    step, most = _SIDE / len(starts), max(cells.max(), 1)
    edge = 1 if step > 10 else 0
    runs = [range(start, min(start + span, ranks)) for start in range(0, ranks, span)]
    parts = [
        _label(_LEFT + _SIDE / 2, 14, "For rank"),
        _label(14, _TOP + _SIDE / 2, "Waiting rank", turned=True),
    ]
    for row, waiters in enumerate(runs):
        if row % math.ceil(len(runs) / 16) == 0:
            middle = (row + 0.5) * step
            parts.append(_label(_LEFT - 6, _TOP + middle + 4, waiters[0], "end"))
            parts.append(_label(_LEFT + middle, _TOP - 8, waiters[0]))
        unknown = set(waiters) <= set(missing)
        for column, awaited in enumerate(runs):
            x, y, wait = _LEFT + column * step, _TOP + row * step, cells[row, column]
            tip = f"{named('rank', waiters)} waited {duration(wait)} for {named('rank', awaited)}"
            style = 'class="unknown"' if unknown else _heat(wait / most)
            parts.append(
                _box(x, y, step - edge, step - edge, style, "no trace" if unknown else tip)
            )
            if ranks <= 6 and not unknown and row != column:
                figure = _label(x + step / 2, y + step / 2 + 4, duration(wait))
                parts.append(f'<g class="{"on-heat" if wait > 0.6 * most else ""}">{figure}</g>')
    below = _TOP + _SIDE + 14
    parts += [_box(_LEFT + i * _SIDE / 16, below, _SIDE / 16, 8, _heat(i / 15)) for i in range(16)]
    parts.append(_label(_LEFT, below + 24, 0, "start"))
    parts.append(_label(_LEFT + _SIDE, below + 24, duration(most), "end"))
    return _svg(_LEFT + _SIDE + 8, below + 32, "Heat map of waits", parts)


def load_chart(load: Load) -> str:
    rows, hottest = load.by_expert.mean(axis=0), hot_experts(load)
    hot = set(hottest)
    width, base = 550, _TOP + _SIDE
    tick = 10.0 ** math.floor(math.log10(max(rows.max(), 0.01) / 2))
    tick *= next(times for times in (1, 2, 5) if rows.max() <= 6 * times * tick)
    ticks = max(math.ceil(rows.max() / tick), 1)
    scale, step = _SIDE / (ticks * tick), width / len(rows)
    parts = [
        _label(_LEFT + width / 2, base + 40, "Expert"),
        _label(12, _TOP + _SIDE / 2, "Rows in a dispatch", turned=True),
    ]
    for index in range(ticks + 1):
        y = base - index * tick * scale
        parts.append(_box(_LEFT, y, width, 0.6, 'class="rule"'))
        parts.append(_label(_LEFT - 6, y + 4, f"{index * tick:g}", "end"))
    for index, (expert, count) in enumerate(zip(load.experts, rows, strict=True)):
        x, holders = _LEFT + index * step, load.ranks_of_expert[expert]
        shade = "heat" if expert in hot else ("even", "odd")[load.ranks.index(min(holders)) % 2]
        tip = f"expert {expert}, on {named('rank', holders)}: {count:,.1f} rows"
        breadth = max(step * (0.85 if step > 4 else 1), 1.5 if expert in hot else 0)
        parts.append(_box(x, base - count * scale, breadth, count * scale, f'class="{shade}"', tip))
        if expert in hottest[:1]:
            middle = max(x + breadth / 2, _LEFT + 40)  # Clear of the axis.
            parts.append(_label(middle, base - count * scale - 5, f"expert {expert}"))
        if index % math.ceil(len(rows) / (16 if len(rows) <= 100 else 8)) == 0:
            parts.append(_label(x + breadth / 2, base + 16, expert))
    mean = base - rows.mean() * scale
    parts.append(f'<path class="mean" d="M{_LEFT} {mean:.1f}h{width}"/>')
    parts.append(_label(_LEFT + width + 4, mean + 4, "mean", "start"))
    return _svg(_LEFT + width + 54, base + 46, "Load of each expert", parts)
