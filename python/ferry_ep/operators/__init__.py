"""Dispatch and combine as torch operators, for autograd, ``torch.compile`` and fake tensors.

This module imports no torch. Calls that need none of those go straight to their route.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ferry_ep.errors import UsageError
from ferry_ep.plans import Recorded

T = TypeVar("T")

_engines: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count()
_uncompiled: list[Any] = []


def enrol(engine: Any) -> int:
    """An operator takes no object, so it finds its communicator by this number."""
    number = next(_numbers)
    _engines[number] = engine
    return number


def engine_of(number: int) -> Any:
    engine = _engines.get(number)
    if engine is None:
        raise UsageError("the communicator that this graph was traced with no longer exists")
    return engine


def joined(engine: Any, head: Any, sent: Any, received: Any) -> Any:
    """The route's own plan, from ``Recorded.tables``."""
    plan = engine.join_plan(head.numpy().tobytes(), sent, received)
    return "a plan of another route" if plan is None else plan  # The operation refuses it.


def own(engine: Any, plan: Any) -> Any:
    """The route's own form of any plan. One that was made of meta or fake tensors has none."""
    if type(plan) is not Recorded:
        return plan
    from ferry_ep.frameworks.for_torch import has_values

    return joined(engine, *plan.tables) if has_values(plan.tables[0]) else None


def _has_tangent(tensor: Any) -> bool:
    from ferry_ep.frameworks.for_torch import has_tangent

    return has_tangent(tensor)


def _any(plan: Any, inputs: Any, or_valueless: bool) -> bool:
    torch = sys.modules["torch"]
    for value in (*inputs, plan.anchor) if type(plan) is Recorded else inputs:
        if value is None:
            continue
        if isinstance(value, torch.Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                return True
            if torch.autograd.forward_ad._current_level >= 0 and _has_tangent(value):
                return True
            if or_valueless and (value.is_meta or isinstance(value, torch._subclasses.FakeTensor)):
                return True
        elif isinstance(value, tuple | list) and _any(None, value[:2], or_valueless):
            return True
    return False


def records(plan: Any, *inputs: Any) -> bool:
    """Whether autograd would record a call with these arguments."""
    return sys.modules.get("torch") is not None and _any(plan, inputs, False)


def needed(plan: Any, *inputs: Any) -> bool:
    """Whether a call with these arguments has to go through an operator."""
    return compiling() or (sys.modules.get("torch") is not None and _any(plan, inputs, True))


def compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())


def outside_graph(call: Callable[[], T]) -> T:
    """Make the call as eager code, even within compiled code.

    ``compiling`` cannot tell when that is needed: after a graph break a frame may run eagerly, and
    its callees still be compiled.
    """
    if "torch._dynamo" not in sys.modules:
        return call()
    if not _uncompiled:
        _uncompiled.append(sys.modules["torch"].compiler.disable(lambda inner: inner()))
    result: T = _uncompiled[0](call)
    return result
