"""Generates one rank's inputs to an operation, and checks its results.

A rank generates only the rows that it sends or should receive. To allow that, an expert's output is
a function of the token's owner, the token and the slot, and not of the row that was dispatched.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferry_ep import reference
from ferry_ep.cli.stress.rows import BIAS, DATA, SCALES, TERMS, Array, Rows, dtype
from ferry_ep.cli.stress.workload import Operation

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Oracle:
    """Knows what one rank of one communicator sends, and what it must get."""

    seed: int
    job: int
    rank: int
    nodes: Sequence[int]
    reduction: str

    def inputs(self, operation: Operation) -> Arrays:
        route, rows = operation.routing.route, self._rows(operation)
        tokens = np.arange(len(route.sent_to))
        if operation.kind != "combine":
            arrays = self._dispatched(operation, self.rank, tokens)
            if operation.global_scale is not None:
                arrays["global scale"] = np.array([operation.global_scale], np.float32)
            if operation.kind == "dispatch":
                assert route.sent_weights is not None
                arrays |= {"expert ids": operation.routing.topk_idx, "weights": route.sent_weights}
            return arrays

        form = (operation.hidden, operation.dtype)
        term = self.rank if route.layout == "rank" else route.slot.ravel()
        terms = rows.numbers(route.source.ravel(), route.token.ravel(), TERMS + term, *form)
        arrays = {"rows": terms.reshape(*route.source.shape, operation.hidden)}
        if operation.bias:
            arrays["bias"] = rows.numbers(self.rank, tokens, BIAS, *form)
        return arrays

    def expected(self, operation: Operation) -> Arrays:
        """The right results.

        Rows of a dispatch that are not ``route.defined`` may hold anything.
        """
        if operation.kind == "combine":
            return {"sums": self._sums(operation)}
        route = operation.routing.route
        used = route.source >= 0
        arrived = self._dispatched(operation, route.source[used], route.token[used])
        if operation.quantize:
            data, scales = reference.quantize(
                arrived["rows"], operation.quantize, operation.global_scale
            )
            arrived = {"rows": data, "scales": scales}
        arrays: Arrays = {"counts": route.counts}
        for name, values in arrived.items():
            arrays[name] = np.zeros((*used.shape, values.shape[1]), values.dtype)
            arrays[name][used] = values
        if operation.scale_layout == "swizzled":
            arrays["scales"] = reference.swizzle(arrays["scales"])
        for name, by_row in (("weights", route.weights), ("expert ids", route.topk_idx)):
            if by_row is not None:
                arrays[name] = by_row
        return arrays

    def mismatch(self, operation: Operation, results: Arrays) -> str | None:
        """Say where ``results`` first differ from the expected bits, or return None."""
        for name, expected in self.expected(operation).items():
            if problem := self._compare(operation, name, results.get(name), expected):
                return f"wrong {name} on rank {self.rank}, seed {self.seed}, {operation}: {problem}"
        return None

    def _compare(
        self, operation: Operation, name: str, got: Array | None, expected: Array
    ) -> str | None:
        if got is None or (got.shape, got.itemsize) != (expected.shape, expected.itemsize):
            found = "nothing" if got is None else f"{list(got.shape)} of {got.itemsize} bytes"
            return f"got {found}, expected {list(expected.shape)} of {expected.itemsize} bytes"
        if name == "counts":
            same = np.array_equal(got, expected)
            return None if same else f"got {got.tolist()}, expected {expected.tolist()}"

        route = operation.routing.route
        defined = np.ones(len(got), bool) if name == "sums" else route.defined.ravel()
        if not got.size:
            return None
        if name == "scales" and operation.scale_layout == "swizzled":
            got, expected = (
                reference.unswizzle(a, route.defined.shape[-1]) for a in (got, expected)
            )
        got, expected = (
            a.view(f"u{a.itemsize}").reshape(len(defined), -1) for a in (got, expected)
        )
        differs = got != expected
        wrong = np.flatnonzero(differs.any(axis=1) & defined)
        if not wrong.size:
            return None

        row = int(wrong[0])
        columns = np.flatnonzero(differs[row])
        if name == "sums":
            holders = sorted(set(route.sent_to[row].tolist()) - {-1})
            place = f"token {row}, the sum from sources {holders}"
        elif (source := route.source.flat[row]) < 0:
            place = f"row {row}, a gap"
        else:
            place = f"row {row}, from source {source}, token {route.token.flat[row]}"
        text = (
            f"{place}: {len(columns)} of {got.shape[1]} columns differ, and column {columns[0]} "
            f"has bits {got[row, columns[0]]:#x} for {expected[row, columns[0]]:#x}. "
            f"{len(wrong)} of {defined.sum()} rows are wrong"
        )
        # Try to name whose data arrived in its place. That works only if the foreign bytes start at
        # column 0.
        owners = [self._rows(operation).owner(a[row].tobytes()) for a in (got, expected)]
        if owners[0] and owners[0] != owners[1]:
            text += f". This one begins as the row of {owners[0]}"
        return text

    def _rows(self, operation: Operation) -> Rows:
        return Rows(self.seed, self.job, operation.number)

    def _dispatched(self, operation: Operation, ranks: int | Array, tokens: Array) -> Arrays:
        rows = self._rows(operation)
        make = rows.numbers if operation.quantize else rows.bits
        arrays = {"rows": make(ranks, tokens, DATA, operation.hidden, operation.dtype)}
        if operation.scales:
            arrays["scales"] = rows.bits(ranks, tokens, SCALES, operation.scales, "float32")
        return arrays

    def _sums(self, operation: Operation) -> Array:
        """What ``reference.combine`` gives, at a cost that does not grow with the group."""
        route, rows = operation.routing.route, self._rows(operation)
        form, kind = (operation.hidden, operation.dtype), dtype(operation.dtype)
        count, topk = route.sent_to.shape
        by_rank = route.layout == "rank"
        flat = self.reduction == "exact" and not by_rank
        weights = route.sent_weights if operation.weighted and not by_rank else None

        # Put each token's slots in the order in which they are added. A last column of -1 ends the
        # token's last rank and node.
        node_of = np.array([*self.nodes, -1])
        order = node_of[route.sent_to] * len(self.nodes) + route.sent_to
        slots = np.argsort(np.zeros_like(order) if flat else order, axis=1, kind="stable")
        holders = np.full((count, topk + 1), -1)
        holders[:, :-1] = np.take_along_axis(route.sent_to, slots, axis=1)
        nodes = node_of[holders]
        used = holders[:, :-1] >= 0
        ends_rank = used & (holders[:, :-1] != holders[:, 1:])
        ends_node = used & (nodes[:, :-1] != nodes[:, 1:])

        total = np.zeros((count, operation.hidden), np.float32)
        if operation.bias:
            total += rows.numbers(self.rank, np.arange(count), BIAS, *form).astype(np.float32)
        of_node = total if flat or max(self.nodes) == 0 else np.zeros_like(total)
        of_rank = total if flat else np.zeros_like(total)

        def carry(partial: Array, into: Array, ended: Array) -> None:
            if partial is not into:
                into[ended] += partial[ended].astype(kind).astype(np.float32)
                partial[ended] = 0

        for k in range(topk):
            # The rank layout has one row for all of a rank's slots.
            tokens = np.flatnonzero((ends_rank if by_rank else used)[:, k])
            term = (holders if by_rank else slots)[tokens, k]
            values = rows.numbers(self.rank, tokens, TERMS + term, *form).astype(np.float32)
            of_rank[tokens] += values if weights is None else weights[tokens, term, None] * values
            carry(of_rank, of_node, ends_rank[:, k])
            carry(of_node, total, ends_node[:, k])
        return total.astype(kind)
