"""Detects a caller's edits in place that would otherwise change a result without an error."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferry_ep.frameworks import Frameworks
from ferry_ep.frameworks.base import Framework
from ferry_ep.plans import Plan, TensorPlan
from ferry_ep.results import Tensor
from ferry_ep.rules import Rules

EDITED_WEIGHTS = (
    "the weights that dispatch returned have been changed in place, but combine applies those that "
    "it was given. Change topk_weights before the dispatch, or apply these yourself and pass "
    "weighted=False"
)
_MOST_WATCHED = 6


class InputGuard:
    """Protects the inputs of an operation that goes on reading them after its call has returned.

    It watches an input whose edits the framework counts, and copies any other.
    """

    __slots__ = ("_frameworks", "_watched", "copied")

    def __init__(self, frameworks: Frameworks) -> None:
        self._frameworks = frameworks
        self._watched: list[tuple[str, Callable[[Tensor], object], Tensor, object]] = []
        self.copied = False

    def keep(
        self,
        name: str,
        value: Any,
        copy: Callable[[Tensor], Tensor] | None = None,
        before_copy: Callable[[Tensor], None] | None = None,
    ) -> Any:
        """What to give the operation in place of this argument, which need not be a tensor."""
        if value is None:
            return None
        if isinstance(value, Rules):
            return value._replace(
                to_ranks=self.keep(name, value.to_ranks, None, before_copy),
                counts=self.keep(name, value.counts, None, before_copy),
            )
        if isinstance(value, (tuple, list)) and len(value) <= 2:
            return tuple(self.keep(name, each, None, before_copy) for each in value)
        framework = self._frameworks.find(value)
        if framework is None:
            return value
        if (state := framework.edit_state(value)) is not None:
            self._watched.append((name, framework.edit_state, value, state))
            return value
        if before_copy is not None:
            before_copy(value)
        self.copied = True
        return (copy or framework.clone)(framework.plain(value, name))

    def pin(self, name: str, value: Any) -> None:
        """Watch only the address of an argument whose values are allowed to change."""
        for tensor in value[:2] if isinstance(value, (tuple, list)) else (value,):
            framework = None if tensor is None else self._frameworks.find(tensor)
            if framework is not None:
                self._watched.append((name, framework.address, tensor, framework.address(tensor)))

    def __call__(self) -> str | None:
        """Gives the error's text if a watched input has changed, and otherwise None."""
        for name, look, tensor, seen in self._watched:
            if look(tensor) != seen:
                return (
                    f"{name} was changed in place while the operation was still using it. Change "
                    "it after wait(), or pass a copy"
                )
        return None


def still_watched(plan: Plan) -> tuple[tuple[Tensor, object], ...]:
    """A plan may be repeated without end, so it keeps only its first weights and the last few."""
    returned = plan.returned_weights
    return returned if len(returned) <= _MOST_WATCHED else (returned[0], *returned[2:])


def note_returned_weights(framework: Framework, plan: Plan, weights: Tensor) -> None:
    """Keep the weights' version in the plan, so that a combine can tell if they were edited."""
    plan.returned_weights = (*still_watched(plan), (weights, framework.version(weights)))


def differ_in_value(returned: Tensor, copy: Tensor, plan: Any) -> bool:
    """Whether the returned weights differ from the plan's copy of them.

    An edit within a compiled graph gives a new tensor, so no version shows it. On a GPU comparing
    makes the host wait, so this is skipped under a capacity, which promises that the host does not.
    """
    if returned.is_cuda and getattr(plan, "capacity", None) is not None:
        return False
    return not returned.allclose(copy, rtol=0, atol=0, equal_nan=True)


def weights_were_edited(frameworks: Frameworks, plan: Any) -> bool:
    compiled = type(plan) is TensorPlan and plan.compiled and plan.returned_weights
    if compiled and differ_in_value(plan.returned_weights[-1][0], plan.anchor, plan):
        return True
    for weights, version in getattr(plan, "returned_weights", ()):
        if frameworks.of(weights).version(weights) != version:
            return True
    return False
