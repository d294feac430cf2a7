"""The self-test's fixed cases, and the golden fingerprints that the reference computes for them.

``python -m ferry_ep.cli.selftest.golden`` prints what ``fingerprints.json`` must hold. A case may
be added there, but never changed: users rely on its bits.
"""

from __future__ import annotations

import hashlib
import json
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import Any

import ml_dtypes
import numpy as np

from ferry_ep import reference
from ferry_ep.reference import Array

FORMAT = {"format": "ferry-ep-fingerprints", "version": 1}
TOKENS = (37, 0, 64, 9)
"""The number of tokens on each rank."""
RANKS = len(TOKENS)
EXPERTS = 14
TOPK = 6

Parts = dict[str, Sequence[Array | None]]
"""One rank's results, by name, such as "dispatch"."""


def _noise(seed: int, *shape: int) -> Array:
    """Random bits from plain integer arithmetic, which no change to NumPy's generators affects."""
    v = np.arange(np.prod(shape), dtype=np.uint64) + np.uint64(seed << 32)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93):
        v = (v ^ (v >> np.uint64(31))) * np.uint64(factor)
    return (v >> np.uint64(32)).astype(np.uint32).reshape(shape)


def _rows(seed: int, count: int, hidden: int, dtype: Any) -> Array:
    """Random rows.

    Most span eight powers of two, so that summing in another order changes the result. Some are
    subnormal, and a few hold arbitrary bits.
    """
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    bits = _noise(seed, count, hidden)
    sign_and_mantissa = (1 << info.bits - 1) | ((1 << info.nmant) - 1)
    exponents = (bits >> 24) % 8
    kind = _noise(seed ^ 1, count, 1) % 32
    exponents = np.where(kind < 4, exponents % 2, exponents + (info.maxexp - 5)).astype(np.uint32)
    shaped = (bits & np.uint32(sign_and_mantissa)) | exponents << np.uint32(info.nmant)
    rows: Array = np.where(kind == 31, bits, shaped).astype(f"u{info.bits // 8}").view(dtype)
    return rows


@dataclass(frozen=True)
class Case:
    reduction: str
    nodes: int
    layout: str
    dtype: str
    hidden: int
    quantize: str | None = None
    scale_layout: str = "row"

    @property
    def name(self) -> str:
        where = "1 node" if self.nodes == 1 else f"{self.nodes} nodes"
        rows = f"{self.dtype} to {self.quantize}" if self.quantize else self.dtype
        scales = "" if self.scale_layout == "row" else f", {self.scale_layout}"
        return f"{self.reduction}, {where}, {self.layout}, {rows} x {self.hidden}{scales}"

    @property
    def global_scale(self) -> Array | None:
        return np.array([37.3], np.float32) if self.quantize == "nvfp4" else None

    @property
    def options(self) -> dict[str, Any]:
        capacity = 96 if self.layout == "masked" else None
        return {"layout": self.layout, "alignment": 4, "capacity": capacity}

    def node_of(self, rank: int) -> int:
        return rank * self.nodes // RANKS

    def _seed(self, purpose: str, rank: int) -> int:
        return zlib.crc32(f"{purpose} {rank}".encode())

    def by_token(self, purpose: str, rank: int) -> Array:
        return _rows(self._seed(purpose, rank), TOKENS[rank], self.hidden, np.dtype(self.dtype))

    def by_row(self, purpose: str, rank: int) -> Array:
        shape = self.routes[rank].source.shape
        rows = _rows(self._seed(purpose, rank), math.prod(shape), self.hidden, np.dtype(self.dtype))
        return rows.reshape(*shape, self.hidden)

    @cached_property
    def routing(self) -> tuple[list[Array], list[Array]]:
        """Each rank's expert ids and weights, with repeated experts and unused slots among them."""
        ids, weights = [], []
        for rank, tokens in enumerate(TOKENS):
            bits = _noise(self._seed("routing", rank), tokens, TOPK)
            ids.append((bits % (EXPERTS + 1)).astype(np.int64) - 1)
            weights.append(((bits >> 8).astype(np.float32) / np.float32(1 << 23)) - np.float32(0.5))
        return ids, weights

    @cached_property
    def routes(self) -> list[reference.Route]:
        ids, weights = self.routing
        return [
            reference.route(ids, EXPERTS, rank, weights=weights, **self.options)
            for rank in range(RANKS)
        ]

    def expected(self) -> list[Parts]:
        ranks, routes = range(RANKS), self.routes
        x = [self.by_token("x", rank) for rank in ranks]
        if self.quantize:
            quantized = (reference.quantize(rows, self.quantize, self.global_scale) for rows in x)
            data, scales = zip(*quantized, strict=True)
            arrange = reference.swizzle if self.scale_layout == "swizzled" else np.asarray
            return [
                {
                    "dispatch": [
                        reference.dispatch(data, route),
                        arrange(reference.dispatch(scales, route)),
                    ]
                }
                for route in routes
            ]
        outputs, of_rows = (
            [self.by_row(name, rank) for rank in ranks] for name in ("output", "rows")
        )
        of_sums = [self.by_token("sums", rank) for rank in ranks]
        backward = [
            reference.combine_backward(of_sums, outputs[rank], routes[rank]) for rank in ranks
        ]
        dots = [each for _, each in backward if each is not None]
        how: dict[str, Any] = {
            "reduction": self.reduction,
            "nodes": [self.node_of(rank) for rank in ranks],
        }
        return [
            {
                "dispatch": [
                    reference.dispatch(x, route),
                    route.counts,
                    route.weights,
                    route.topk_idx,
                ],
                "combine": [reference.combine(outputs, routes, rank, bias=[x[rank]], **how)],
                "gradient of the experts' output": [backward[rank][0]],
                "gradient of the tokens": [
                    reference.combine(of_rows, routes, rank, weighted=False, **how)
                ],
                "gradient of the weights": [
                    reference.weights_backward(dots, routes, rank) if dots else None
                ],
            }
            for rank, route in enumerate(routes)
        ]


_SHAPES = (
    ("expert", "bfloat16", 1304),
    ("expert", "float16", 520),
    ("masked", "float32", 260),
    ("expert", "bfloat16", 77),
    ("rank", "bfloat16", 512),
)
CASES = (
    *(
        Case(reduction, nodes, *shape)
        for reduction in ("fast", "exact")
        for nodes in (1, 2)
        for shape in _SHAPES
    ),
    *(
        Case("fast", 1, "expert", "bfloat16", 1200, mode)
        for mode in ("fp8", "fp8_pow2", "fp8_ue8m0")
    ),
    *(
        Case("fast", nodes, "expert", "bfloat16", hidden, mode, scale_layout)
        for mode in ("mxfp8", "nvfp4")
        for nodes, hidden, scale_layout in ((1, 1184, "swizzled"), (2, 1190, "row"))
    ),
)


def _digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:16]


def digests(parts: Parts) -> dict[str, str]:
    """A hash of each of one rank's results."""
    return {
        name: _digest(array.tobytes() for array in arrays if array is not None)
        for name, arrays in parts.items()
    }


def fingerprints(by_rank: Sequence[dict[str, str]]) -> dict[str, str]:
    return {name: _digest(own[name].encode() for own in by_rank) for name in by_rank[0]}


def computed() -> dict[str, dict[str, str]]:
    return {
        case.name: fingerprints([digests(parts) for parts in case.expected()]) for case in CASES
    }


def committed() -> dict[str, dict[str, str]]:
    text = resources.files("ferry_ep.cli.selftest").joinpath("fingerprints.json").read_text()
    cases: dict[str, dict[str, str]] = json.loads(text)["cases"]
    return cases


if __name__ == "__main__":
    print(json.dumps(FORMAT | {"cases": computed()}, indent=2))
