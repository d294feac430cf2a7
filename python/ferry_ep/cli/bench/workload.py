"""One rank's inputs for a case, and the results that the reference expects from them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ferry_ep import Dispatched, reference
from ferry_ep.cli.bench import rows
from ferry_ep.cli.bench.compare import Expected
from ferry_ep.cli.bench.settings import Case, Settings
from ferry_ep.cli.rank_context import RankContext

# Part of each random seed, so that the four kinds of data are independent.
_WEIGHTS, _TOKENS, _EXPERT_OUTPUT, _SHUFFLE = range(1, 5)


class Workload:
    """Every rank derives every rank's input from the seed, so checking takes no communication."""

    def __init__(
        self,
        ctx: RankContext,
        settings: Settings,
        case: Case,
        placement: NDArray[np.int32] | None = None,
    ) -> None:
        self._seed, self._device, self._version = settings.seed, ctx.device, 0
        self.hidden = settings.model.hidden
        self._fp8 = case.dtype == "fp8"
        # Decode quantises inside dispatch. Large batches arrive quantised by the layer before.
        self.quantize = self._fp8 and settings.decode

        ids = settings.topk_idx(case.tokens)
        weights = 1 - np.random.default_rng((self._seed, _WEIGHTS)).random(ids.shape, np.float32)
        self.topk_idx = torch.from_numpy(ids[ctx.rank]).to(ctx.device)
        self.topk_weights = torch.from_numpy(weights[ctx.rank]).to(ctx.device)

        self.capacity = _capacity(settings, case, ids, weights, placement)
        routes = [
            reference.route(
                list(ids),
                settings.model.experts,
                rank,
                layout=case.layout,
                capacity=self.capacity,
                placement=placement,
                weights=list(weights),
            )
            for rank in range(ctx.size)
        ]
        route = routes[ctx.rank]
        self.rows_by_rank = [int(each.defined.sum()) for each in routes]
        self.most_rows = max(each.defined.size for each in routes)
        self.output_shape = (*route.defined.shape, self.hidden)
        used = np.flatnonzero(route.defined)
        self._used = torch.from_numpy(used).to(ctx.device)

        self._expect_dispatch(ctx, case.tokens, route)
        self._expert_output = self._bits(self._expert_rows(ctx.rank, used))
        self._combine = functools.partial(
            reference.combine, self._expert_rows, routes, ctx.rank, reduction=case.reduction
        )
        self._sums: dict[tuple[int, ...], Expected] = {}

        self._inputs = [
            torch.empty(case.tokens, width, dtype=dtype, device=ctx.device)
            for width, dtype in self._parts(self._fp8 and not self.quantize)
        ]
        self.x: Any = tuple(self._inputs) if len(self._inputs) == 2 else self._inputs[0]
        self.row_bytes = sum(width * dtype.itemsize for width, dtype in self._parts(self._fp8))
        self.refill([])

    def refill(self, expert_outputs: list[torch.Tensor]) -> None:
        """Write new rows into ``x`` and ``expert_outputs``, so that no earlier result is right."""
        self._version += 1
        key = (self._seed, _SHUFFLE, self._version)
        shuffle = rows.Shuffle.draw(key, self.hidden, self._device)
        self._columns = (shuffle.columns, shuffle.groups)
        for tensor, narrow, columns in zip(self._inputs, self._sent, self._columns, strict=False):
            rows.as_bits(tensor).copy_(rows.widen(narrow, columns))
        for chunk in rows.chunks(len(self._used), self.hidden, self._device):
            for output in expert_outputs:
                wide = rows.widen(self._expert_output[chunk], shuffle.columns)
                rows.as_bits(output).view(-1, self.hidden).index_copy_(0, self._used[chunk], wide)

    def dispatch_mismatch(self, got: Dispatched) -> str | None:
        """Say where ``got`` first differs from the reference, if it does."""
        parts = got.x if isinstance(got.x, tuple) else (got.x,)
        mismatches = [
            self._counts.mismatch(got.counts),
            self._weights.mismatch(got.weights),
            self._ids.mismatch(got.topk_idx) if self._ids else None,
            *(
                expected.mismatch(part, columns)
                for expected, part, columns in zip(
                    self._arrived, parts, self._columns[: len(parts)], strict=True
                )
            ),
        ]
        return next(filter(None, mismatches), None)

    def combine_mismatch(self, y: torch.Tensor, nodes: tuple[int, ...]) -> str | None:
        """Say where ``y`` first differs from the reference. ``nodes`` sets the order of the sum."""
        if nodes not in self._sums:
            bits = self._bits(self._combine(nodes=nodes))
            self._sums[nodes] = Expected("combine's result", bits, (len(bits),))
        return self._sums[nodes].mismatch(y, self._columns[0])

    def _expect_dispatch(self, ctx: RankContext, tokens: int, route: reference.Route) -> None:
        def arriving(name: str, values: NDArray[Any]) -> Expected:
            bits = self._bits(values[route.defined])
            return Expected(f"dispatch's {name}", bits, route.defined.shape, self._used)

        numbers = np.arange(tokens)
        x = [
            rows.narrow_rows((self._seed, _TOKENS, rank), numbers, self.hidden)
            for rank in range(ctx.size)
        ]
        parts = list(zip(*map(reference.quantize, x), strict=True)) if self._fp8 else [tuple(x)]
        self._sent = [self._bits(part[ctx.rank]) for part in ([x] if self.quantize else parts)]
        self._arrived = [
            arriving(name, reference.dispatch(part, route))
            for name, part in zip(("rows", "scales"), parts, strict=False)
        ]
        assert route.weights is not None
        self._weights = arriving("weights", route.weights)
        self._ids = None if route.topk_idx is None else arriving("expert ids", route.topk_idx)
        self._counts = Expected("dispatch's counts", self._bits(route.counts), route.counts.shape)

    def _parts(self, fp8: bool) -> list[tuple[int, torch.dtype]]:
        if fp8:
            groups = -(-self.hidden // reference.GROUP)
            return [(self.hidden, torch.float8_e4m3fn), (groups, torch.float32)]
        return [(self.hidden, torch.bfloat16)]

    def _expert_rows(self, rank: int, numbers: NDArray[np.int64]) -> NDArray[Any]:
        return rows.narrow_rows((self._seed, _EXPERT_OUTPUT, rank), numbers, self.hidden)

    def _bits(self, array: NDArray[Any]) -> torch.Tensor:
        return rows.to_bits(array, self._device)


def _capacity(
    settings: Settings,
    case: Case,
    ids: NDArray[np.int64],
    weights: NDArray[np.float32],
    placement: NDArray[np.int32] | None,
) -> int:
    """The rows that the busiest rank receives, or in the masked layout the busiest expert."""
    physical = np.concatenate(
        [reference.places(own, placement, weights[rank], rank) for rank, own in enumerate(ids)]
    )
    if case.layout == "masked":
        # A server cannot know its routing, and allows for every token going to one expert.
        least = settings.ranks * case.tokens if settings.decode else 1
        return int(np.bincount(physical[physical >= 0]).max(initial=least))
    width = -(-settings.model.experts // settings.ranks) if placement is None else len(placement[0])
    hits = (physical // width == rank for rank in range(settings.ranks))
    return max(1, *(int((hit.any(axis=1) if case.layout == "rank" else hit).sum()) for hit in hits))
