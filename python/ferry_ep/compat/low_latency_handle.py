"""The handle of a low-latency dispatch: DeepEP's two tables, and what a combine needs to know."""

from __future__ import annotations

import copy
import weakref
from typing import Any

from ferry_ep.compat.handle_edits import refuse_edit, require_copy
from ferry_ep.compat.handle_tables import HandleTables, LazyHandle, stored
from ferry_ep.engines.interface import Engine
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.streams import GpuFramework
from ferry_ep.options import PlanTables
from ferry_ep.plans import Plan
from ferry_ep.results import Tensor

Handle = tuple[Any, ...]


class HandleState:
    """Callers unpack a handle and build another, so this is an attribute of its first table."""

    declared: tuple[int, int]
    """The most tokens of a rank, and the group's experts."""
    written: tuple[GpuFramework, Tensor, list[object]]
    """The second table, and both tables' versions. To keep the first here would make a cycle."""
    mistake: str | None = None
    """An edit to the handle that Ferry cannot follow."""

    def __init__(self, plan: Plan, shape: tuple[int, int, int]) -> None:
        self.plan, self.shape = plan, shape

    def identity(self) -> object:
        """Is equal for the copies of one handle, and does not keep their plan alive."""
        return weakref.ref(self.plan), self.shape


class LowLatencyTables(HandleTables):
    """Each row's token, and each source's run of an expert's rows."""

    state: HandleState
    totals: Tensor | None
    """The caller's running counts, which the same launch increases. So it must run just once."""

    def _allocate(self, framework: GpuFramework) -> tuple[Tensor, ...]:
        experts, capacity, _ = self.state.shape
        entries, ranks = self._plan.local_experts, self._source.ranks
        tokens = self._all_tokens = framework.empty((entries, capacity), framework.dtype("int32"))
        runs = self._all_runs = framework.empty((entries, ranks), framework.dtype("int64"))
        if experts != entries:
            tokens, runs = tokens[:experts], runs[:experts]
        tokens._ferry_state = self.state
        return tokens, runs

    def _note_versions(self, tensors: tuple[Tensor, ...]) -> None:
        super()._note_versions(tensors)
        self.state.written = self._source.framework, tensors[1], self._versions

    def _describe(self, engine: Engine, *tensors: Tensor) -> None:
        experts, totals = self.state.shape[0], self.totals
        if totals is not None and experts != self._plan.local_experts:
            totals.add_(self._counts[:experts])
            totals = None
        outputs = PlanTables(row_tokens=self._all_tokens, runs=self._all_runs, totals=totals)
        engine.describe_plan(self._plan, self._counts, outputs, 0, 1)


def state_of(handle: Any) -> HandleState | None:
    """Gives None for what is not a low-latency handle, and for an edited one a state of its own."""
    if type(handle) is LazyHandle and type(tables := stored(handle, 0)) is LowLatencyTables:
        if not tables.handed_out:
            return tables.state
        handle = *tables.tensors(), *stored(handle, slice(2, None))
    if not (isinstance(handle, (tuple, list)) and len(handle) in (4, 5)):
        return None
    state: HandleState | None = getattr(handle[0], "_ferry_state", None)
    if state is None:
        return None
    try:
        hidden = _hidden_of(handle, state)
    except UsageError as error:  # The call raises it, where it can tell the peers.
        state = copy.copy(state)
        state.mistake = str(error)
        return state
    if hidden != state.shape[2]:
        state = copy.copy(state)
        state.shape = *state.shape[:2], hidden
    return state


def _hidden_of(handle: Handle | list[Any], state: HandleState) -> int:
    """The one item that a caller may change. Paddle leaves it out, and FastDeploy gives None."""
    tokens, runs, most, *hidden, experts = handle
    framework, own_runs, versions = state.written
    if [framework.version(tokens), framework.version(own_runs)] != versions:
        refuse_edit("a table of the handle", "has been changed in place")
    if runs is not own_runs:
        require_copy(framework, "handle[1]", runs, own_runs)
    if (most, experts) != state.declared:
        refuse_edit("the handle's (max tokens, experts)", f"is no longer {state.declared}")
    if hidden in ([], [None]):
        return state.shape[2]
    if not (isinstance(hidden[0], int) and hidden[0] >= 0):
        raise UsageError(f"the handle's hidden size is {hidden[0]!r}, but must be a whole number")
    return hidden[0]
