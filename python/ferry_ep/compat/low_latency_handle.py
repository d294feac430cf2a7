"""The handle of a low-latency dispatch: DeepEP's two tables, and what a combine needs to know."""

from __future__ import annotations

from typing import Any

from ferry_ep.compat.handle_tables import HandleTables, LazyHandle, stored
from ferry_ep.engines.interface import Engine
from ferry_ep.frameworks.streams import GpuFramework
from ferry_ep.options import PlanTables
from ferry_ep.plans import Plan
from ferry_ep.results import Tensor

Handle = tuple[Any, ...]


class HandleState:
    """Callers unpack a handle and build another, so this is an attribute of its first table."""

    topk_idx: Tensor = None
    """With ``runs``, kept under ``enable_shrink`` to plan again if a rank is masked meanwhile."""
    runs: Tensor = None

    def __init__(
        self, plan: Plan, ranks: tuple[int, ...], shape: tuple[int, int, int], num_experts: int
    ) -> None:
        """``ranks`` are those that were not masked at the time."""
        self.plan, self.ranks, self.shape, self.num_experts = plan, ranks, shape, num_experts


class UnmaskedPart:
    """Stands in for a table whose last axis has every rank, with only those that are not masked."""

    def __init__(self, framework: GpuFramework, ranks: tuple[int, ...], whole: Tensor) -> None:
        self._ranks, self._whole = ranks, whole
        self.tensor = framework.zeros((*whole.shape[:-1], len(ranks)), whole.dtype)

    def add_to_whole(self) -> None:
        for index, rank in enumerate(self._ranks):
            self._whole[..., rank] += self.tensor[..., index]


class LowLatencyTables(HandleTables):
    """Each row's token, and each source's run of an expert's rows."""

    state: HandleState
    totals: Tensor | None
    """The caller's running counts, which the same launch increases. So it must run just once."""

    def _allocate(self, framework: GpuFramework) -> tuple[Tensor, ...]:
        experts, capacity, _ = self.state.shape
        entries, ranks = self._plan.local_experts, self._source.ranks
        make = framework.empty if len(self.state.ranks) == ranks else framework.zeros
        tokens = self._all_tokens = framework.empty((entries, capacity), framework.dtype("int32"))
        runs = self._all_runs = make((entries, ranks), framework.dtype("int64"))
        if experts != entries:
            tokens, runs = tokens[:experts], runs[:experts]
        tokens._ferry_state = self.state
        return tokens, runs

    def _describe(self, engine: Engine, *tensors: Tensor) -> None:
        experts, ranks, totals = self.state.shape[0], self.state.ranks, self.totals
        runs, part = self._all_runs, None
        if len(ranks) != self._source.ranks:
            part = UnmaskedPart(self._source.framework, ranks, runs)
            runs = part.tensor
        if totals is not None and experts != self._plan.local_experts:
            totals.add_(self._counts[:experts])
            totals = None
        outputs = PlanTables(row_tokens=self._all_tokens, runs=runs, totals=totals)
        engine.describe_plan(self._plan, self._counts, outputs, 0, 1)
        if part is not None:
            part.add_to_whole()


def state_of(handle: Any) -> HandleState | None:
    """Gives None for what is not a low-latency handle."""
    if type(handle) is LazyHandle and type(tables := stored(handle, 0)) is LowLatencyTables:
        return tables.state
    if isinstance(handle, (tuple, list)) and handle:
        return getattr(handle[0], "_ferry_state", None)
    return None
