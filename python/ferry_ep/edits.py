"""Keeps edits in place from changing a result unnoticed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferry_ep.frameworks import Frameworks
from ferry_ep.frameworks.base import Framework
from ferry_ep.plans import Plan, Recorded
from ferry_ep.results import Tensor
from ferry_ep.rules import Rules

EDITED_WEIGHTS = (
    "the weights that dispatch returned have been changed in place, but combine applies those that "
    "it was given. Change topk_weights before the dispatch, or apply these yourself and pass "
    "weighted=False"
)
_MOST_WATCHED = 6


class Guard:
    """For the inputs of an operation that goes on reading them after its call has returned.

    It watches those whose framework counts their edits, and copies the others.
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
            return Rules._make((*self.keep(name, value[:2], None, before_copy), *value[2:]))
        if isinstance(value, (tuple, list)) and len(value) <= 2:
            return tuple(self.keep(name, each, None, before_copy) for each in value)
        framework = self._frameworks.find(value)
        if framework is None:
            return value
        if (stamp := framework.stamp(value)) is not None:
            self._watched.append((name, framework.stamp, value, stamp))
            return value
        if before_copy is not None:
            before_copy(value)
        self.copied = True
        return (copy or framework.clone)(framework.plain(value, name))

    def pin(self, name: str, value: Any) -> None:
        """For an argument whose values may change, but not its memory."""
        for tensor in value[:2] if isinstance(value, tuple | list) else (value,):
            framework = None if tensor is None else self._frameworks.find(tensor)
            if framework is not None:
                self._watched.append((name, framework.address, tensor, framework.address(tensor)))

    def __call__(self) -> str | None:
        """Why the operation cannot be finished, if it cannot."""
        for name, look, tensor, seen in self._watched:
            if look(tensor) != seen:
                return (
                    f"{name} was changed in place while the operation was still using it. Change "
                    "it after wait(), or pass a copy"
                )
        return None


def still_watched(plan: Plan) -> tuple[tuple[Tensor, object], ...]:
    """A plan may be repeated without end, so it keeps its first weights and the last few."""
    issued = plan.issued
    return issued if len(issued) <= _MOST_WATCHED else (issued[0], *issued[2:])


def issue_weights(framework: Framework, plan: Plan, weights: Tensor) -> None:
    """Note in the plan how the weights were when a dispatch returned them."""
    plan.issued = (*still_watched(plan), (weights, framework.version(weights)))


def differ_in_value(issued: Tensor, copy: Tensor, plan: Any) -> bool:
    """An edit within a compiled graph gives a new tensor, whose version shows nothing afterwards.

    On a GPU this makes the host wait, so it is left out where a capacity says that none may.
    """
    if issued.is_cuda and getattr(plan, "capacity", None) is not None:
        return False
    return not issued.allclose(copy, rtol=0, atol=0, equal_nan=True)


def weights_were_edited(frameworks: Frameworks, plan: Any) -> bool:
    compiled = type(plan) is Recorded and plan.compiled and plan.issued
    if compiled and differ_in_value(plan.issued[-1][0], plan.anchor, plan):
        return True
    for weights, version in getattr(plan, "issued", ()):
        if frameworks.of(weights).version(weights) != version:
            return True
    return False
