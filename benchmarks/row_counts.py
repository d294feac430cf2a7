"""Counts the rows that an operation moves within and between nodes, from the routing alone."""

from __future__ import annotations

import numpy as np
from ferry_ep.cli.bench.settings import Case, Settings
from numpy.typing import NDArray


class RowCounts:
    """Totals over all ranks, for nodes of equal size and the default placement of experts."""

    def __init__(
        self, ids: NDArray[np.int64], experts: int, nodes: int, layout: str, reduction: str
    ) -> None:
        """``ids`` is ``[ranks, tokens, topk]``."""
        ranks, tokens, _ = ids.shape
        size = ranks // nodes
        self._exact = reduction == "exact"

        holders = ids // -(-experts // ranks)
        rows = (holders[..., None] == np.arange(ranks)).sum(axis=2)
        if layout == "rank":
            rows = rows.clip(max=1)
        # [owner, token, node, local index]: the token's rows on each rank.
        self._rows = rows.reshape(ranks, tokens, nodes, size)
        self._on_node = self._rows.any(axis=3)
        owners = np.arange(ranks)[:, None, None]
        self._remote = np.arange(nodes) != owners // size
        # The rank that forwards a token on each node: its owner at home, and that owner's relay
        # elsewhere.
        self._forwards = np.arange(size) == owners[..., None] % size

    @classmethod
    def of(cls, settings: Settings, case: Case) -> RowCounts:
        assert settings.nodes is not None
        ids = settings.topk_idx(case.tokens)
        return cls(ids, settings.model.experts, settings.nodes, case.layout, case.reduction)

    def within_nodes(self, operation: str) -> int:
        """Rows that go from one rank to another of the same node."""
        each_slot = operation == "combine" and self._exact
        return int(((self._rows if each_slot else self._rows > 0) * ~self._forwards).sum())

    def crossing(self, operation: str) -> int:
        """Rows that must cross the network."""
        if operation == "round_trip":
            return self.crossing("dispatch") + self.crossing("combine")
        each_slot = operation == "combine" and self._exact
        return int(((self._rows.sum(axis=3) if each_slot else self._on_node) * self._remote).sum())

    def memory_passes(self, operation: str) -> int:
        """Rows read plus rows written, where the link is a copy within the same memory."""
        return 2 * self.crossing(operation) + self.kernel_passes(operation)

    def kernel_passes(self, operation: str) -> int:
        """Rows that the SMs read, plus those that they write."""
        return self._dispatching() if operation == "dispatch" else self._combining()

    def _dispatching(self) -> int:
        rows, leaving = self._rows, self._on_node & self._remote
        packing = leaving.any(axis=2).sum() + leaving.sum()
        # Every output row is written once. A rank that needs a token for several experts receives
        # it once, and reads it back to copy it.
        forwarding = self._on_node.sum() + rows.sum()
        return int(packing + forwarding + ((rows > 1) & ~self._forwards).sum())

    def _combining(self) -> int:
        rows = self._rows
        results = rows.shape[0] * rows.shape[1]
        if rows.shape[2] == 1:
            # The owner reads each row where it lies, or under `fast` a rank's partial sum.
            partial = 0 if self._exact else ((rows > 1) & ~self._forwards).sum()
            return int(rows.sum() + 2 * partial + results)
        if self._exact:
            # Each row is read and written by the forwarder, and then read by the owner.
            return int(3 * rows.sum() + results)
        # A rank's partial sum, and then a node's, is written once and read once.
        return int(rows.sum() + 2 * (rows > 1).sum() + 2 * self._on_node.sum() + results)
