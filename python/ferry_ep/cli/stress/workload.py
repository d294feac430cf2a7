"""Draws a job's operations from its seed. Every rank draws the same, so they need not communicate.

A *segment* is the lifetime of one communicator. It consists of *bursts*: operations whose inputs
are all made beforehand and whose results are all checked afterwards, so that they run back to back.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ferry_ep import reference
from ferry_ep.cli.stress.settings import LEAST_HIDDEN, Settings
from ferry_ep.formats import WIRE_FORMATS

if TYPE_CHECKING:
    from ferry_ep.options import Layout, Quantize, ScaleLayout

EXPERTS_PER_RANK = 4
_MOST_TOPK = 8
_FIRST_SEGMENT, _LONGEST_SEGMENT = 100, 3200
_LONGEST_BURST = 12
_KEPT_PLANS = 3
_LARGE_SHARE, _DELAYED_SHARE = 1 / 32, 1 / 32
_FEW_TOKENS, _FEW_CHANNELS = 24, 320
_SUMMED = ("bfloat16", "float16", "float32")


@dataclass(frozen=True, eq=False)
class Routing:
    """One dispatch's routing, as one rank needs it."""

    made_by: int
    """The operation whose plan holds it."""
    large: bool
    experts: int
    alignment: int
    capacity: int | None
    layout: Layout
    topk_idx: reference.Array
    route: reference.Route


@dataclass(frozen=True, eq=False)
class Operation:
    """A dispatch or a combine. A *replay* is a dispatch with an earlier one's plan."""

    number: int
    kind: Literal["dispatch", "replay", "combine"]
    routing: Routing
    hidden: int
    dtype: str
    in_heap: bool
    """Whether this rank's input lies in the heap."""
    scales: int = 0
    """The width of the scales that are sent with the rows, if any are."""
    quantize: Quantize | None = None
    global_scale: float | None = None
    scale_layout: ScaleLayout = "row"
    weighted: bool = False
    bias: bool = False

    def __str__(self) -> str:
        tokens, topk = self.routing.topk_idx.shape
        form = f" to {self.quantize}" if self.quantize else " with scales" if self.scales else ""
        form += ", swizzled" if self.scale_layout == "swizzled" else ""
        return (
            f"operation {self.number} ({self.kind}, {self.routing.layout} layout, top-{topk}, "
            f"{tokens} x {self.hidden} {self.dtype}{form})"
        )


@dataclass(frozen=True)
class Step:
    """One call, which this rank makes after sleeping for ``delay`` seconds."""

    call: Literal["whole", "send", "wait"]
    operation: Operation
    delay: float


def segments(start: int) -> Iterator[tuple[int, range]]:
    """Yield each segment's number and operations, from the one that holds operation ``start``.

    The first segments are short, so that a short run has several communicators too.
    """
    first, length = 0, _FIRST_SEGMENT
    for number in itertools.count():
        if start < first + length:
            yield number, range(first, first + length)
        first, length = first + length, min(2 * length, _LONGEST_SEGMENT)


class Workload:
    """The calls that one rank makes in one segment."""

    def __init__(self, settings: Settings, job: int, segment: int, rank: int) -> None:
        self._settings, self._rank = settings, rank
        # `_all` draws what the ranks must agree on, and `_own` what may differ between them.
        self._all = random.Random(f"{settings.seed} {job} {segment}")
        self._own = random.Random(f"{settings.seed} {job} {segment} {rank}")
        self._arrays = np.random.default_rng(self._all.getrandbits(64))
        self.kept: list[Routing] = []
        """The routings whose plans later bursts may use."""

        self._depth = self._all.choice((1, 2, 3, 3, 4, 4))
        # This is near the smallest window that holds the widest token, so that the ring buffers
        # wrap and credits run out.
        tight = (self._depth + 1) * 64 * (4 * max(settings.hidden, 1024) + 512)
        self.options: dict[str, Any] = {
            "reduction": ("fast", "exact")[(job + segment) % 2],
            "max_in_flight": self._depth,
            "small_batch": self._all.choice((0, 8, 8, 128)),
            "window_bytes": self._all.choice((tight, tight, None)),
            "heap_bytes": self._own.choice((0, 4 << 20, None, None)),
        }
        """The communicator's settings."""

    def bursts(self, numbers: range) -> Iterator[list[Step]]:
        """Yield the calls of the operations ``numbers``, burst by burst.

        A shorter range gives the same calls for the operations that it keeps, so a failure can be
        reproduced with a shorter run.
        """
        first = numbers.start
        while first < numbers.stop:
            count = self._all.randint(1, _LONGEST_BURST)
            steps = self._order([self._operation(first + n) for n in range(count)])
            yield [step for step in steps if step.operation.number < numbers.stop]
            first += count

    def _order(self, operations: list[Operation]) -> list[Step]:
        steps: list[Step] = []
        in_flight: list[Operation] = []

        def add(call: Literal["whole", "send", "wait"], operation: Operation) -> None:
            delayed = self._own.random() < _DELAYED_SHARE
            delay = self._settings.delay / 1000 * self._own.random() ** 3 if delayed else 0.0
            steps.append(Step(call, operation, delay))

        def wait_for(due: list[Operation]) -> None:
            for operation in self._all.sample(due, len(due)):
                in_flight.remove(operation)
                add("wait", operation)

        for operation in operations:
            needed = (operation.number - self._depth, operation.routing.made_by)
            wait_for([o for o in in_flight if o.number in needed or self._all.random() < 0.2])
            if self._all.random() < 0.35:
                add("whole", operation)
            else:
                add("send", operation)
                in_flight.append(operation)
        wait_for(in_flight)
        return steps

    def _operation(self, number: int) -> Operation:
        draw = self._all
        kind: Any = draw.choices(("dispatch", "replay", "combine"), (4, 1, 5))[0]
        if kind == "dispatch" or not self.kept:
            kind, routing = "dispatch", self._routing(number)
            self.kept = [*self.kept, routing][-_KEPT_PLANS:]
        else:
            routing = draw.choice(self.kept)

        most = self._settings.hidden if routing.large else min(self._settings.hidden, _FEW_CHANNELS)
        hidden = draw.randint(LEAST_HIDDEN, most)
        if draw.random() < 0.6:  # Aligned rows take the vector and bulk copies.
            hidden -= hidden % 16
        form: dict[str, Any]
        if kind == "combine":
            weighted, bias = draw.random() < 0.8, draw.random() < 0.2
            form = {"dtype": draw.choice(_SUMMED), "weighted": weighted, "bias": bias}
        elif (choice := draw.random()) < 0.15:
            wire = draw.choice(tuple(WIRE_FORMATS.values()))
            hidden -= hidden % wire.packing
            form = {"dtype": "bfloat16", "quantize": wire.name}
            if wire.has_global_scale:
                form["global_scale"] = draw.uniform(0.5, 500)
        elif choice < 0.3:
            form = {"dtype": "float8_e4m3fn", "scales": -(-hidden // reference.GROUP)}
        else:
            form = {"dtype": draw.choice((*_SUMMED, "uint8"))}
        if ("quantize" in form or "scales" in form) and draw.random() < 0.4:
            form["scale_layout"] = "swizzled"
        return Operation(number, kind, routing, hidden, in_heap=self._own.random() < 0.5, **form)

    def _routing(self, number: int) -> Routing:
        draw, arrays, ranks = self._all, self._arrays, self._settings.ranks
        large = draw.random() < _LARGE_SHARE
        most = self._settings.tokens
        if not large:
            most = draw.randint(1, min(most, _FEW_TOKENS))
        tokens = arrays.integers(1, most, ranks, endpoint=True)
        tokens[arrays.random(ranks) < draw.choice((0, 0, 0.1, 0.5))] = 0

        experts = draw.randint(ranks, EXPERTS_PER_RANK * ranks)
        # A quarter of the experts may take everything. A token may repeat an expert.
        busy = draw.choice((experts, experts, -(-experts // 4)))
        shape = (int(tokens.sum()), draw.randint(1, _MOST_TOPK))
        ids = (arrays.integers(0, busy, shape) + draw.randrange(experts)) % experts
        ids[arrays.random(shape) < draw.choice((0, 0, 0.1, 0.7))] = -1
        ids = ids.astype(draw.choice(("int32", "int64")))
        weights = 1 - arrays.random(shape, np.float32) / 2

        layouts: tuple[Layout, ...] = ("expert", "rank", "masked")
        layout = draw.choice(layouts)
        alignment = 1 if layout == "rank" else draw.choice((1, 1, 4, 16))
        capacity = None
        if layout == "masked" or self._own.random() < 0.5:
            needed = self._rows_needed(ids, experts, layout, alignment)
            capacity = max(needed + self._own.choice((0, 0, 5)), 1)

        ends = np.cumsum(tokens).tolist()
        parts = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
        route = reference.route(
            [ids[part] for part in parts],
            experts,
            self._rank,
            layout=layout,
            alignment=alignment,
            capacity=capacity,
            weights=[weights[part] for part in parts],
        )
        own = ids[parts[self._rank]]
        return Routing(number, large, experts, alignment, capacity, layout, own, route)

    def _rows_needed(self, ids: reference.Array, experts: int, layout: str, alignment: int) -> int:
        width = -(-experts // self._settings.ranks)
        here = ids // width == self._rank
        if layout == "rank":
            return int(here.any(axis=1).sum())
        aligned = -(-np.bincount(ids[here] % width) // alignment) * alignment
        return int(aligned.max(initial=0) if layout == "masked" else aligned.sum())
