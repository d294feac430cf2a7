"""Dispatch and combine as torch operators, for autograd, ``torch.compile`` and fake tensors.

This module decides whether a call needs an operator. It runs on every call and imports no torch.
A call that needs none goes straight to its engine. The others go through ``calls.py``, which checks
them and calls the operators of ``library.py``, whose backward passes are in ``autograd.py``.
"""

from __future__ import annotations

import sys
from typing import Any

from ferry_ep.engines.interface import Engine, EnginePlan
from ferry_ep.plans import TensorPlan
from ferry_ep.results import Tensor


def _aligned(table: Tensor) -> Tensor:
    return table if table.is_contiguous() and table.data_ptr() % 16 == 0 else table.clone()


def join_plan(engine: Engine, head: Tensor, sent: Tensor, received: Tensor) -> EnginePlan:
    """The engine's own plan, from ``TensorPlan.tables``."""
    # A saved-tensor hook may hand back views of a flat buffer, and the header on the GPU.
    plan = engine.join_plan(head.cpu().numpy().tobytes(), _aligned(sent), _aligned(received))
    # Raising here would leave the peers waiting. The engine refuses the text on every rank.
    return "a plan of another route" if plan is None else plan


def engine_plan(engine: Engine, plan: Any) -> EnginePlan:
    """The engine's own form of any plan, or None for one that was made of meta or fake tensors."""
    if type(plan) is not TensorPlan:
        return plan
    from ferry_ep.frameworks.for_torch import has_values

    return join_plan(engine, *plan.tables) if has_values(plan.tables[0]) else None


def _has_tangent(tensor: Tensor) -> bool:
    from ferry_ep.frameworks.for_torch import has_tangent

    return has_tangent(tensor)


def _any_special(torch: Any, plan: Any, inputs: Any, or_valueless: bool) -> bool:
    """Whether an input takes part in autograd or, with ``or_valueless``, is meta or fake."""
    tensor_type = torch.Tensor  # This runs on every call, so the look-up is made once.
    for value in (*inputs, plan.anchor) if type(plan) is TensorPlan else inputs:
        if value is None:
            continue
        if isinstance(value, tensor_type):
            if value.requires_grad and torch.is_grad_enabled():
                return True
            if torch.autograd.forward_ad._current_level >= 0 and _has_tangent(value):
                return True
            subclass = type(value) is not tensor_type
            if or_valueless and (
                value.is_meta or (subclass and isinstance(value, torch._subclasses.FakeTensor))
            ):
                return True
        elif isinstance(value, (tuple, list)) and _any_special(
            torch, None, value[:2], or_valueless
        ):
            return True
    return False


def records(plan: Any, *inputs: Any) -> bool:
    """Whether autograd would record a call with these arguments."""
    torch = sys.modules.get("torch")
    return torch is not None and _any_special(torch, plan, inputs, False)


def needed(plan: Any, *inputs: Any) -> bool:
    """Whether a call with these arguments has to go through an operator."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    return torch.compiler.is_compiling() or _any_special(torch, plan, inputs, True)
