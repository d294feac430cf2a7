"""Tells whether ``torch.compile`` is tracing, and steps outside it. This imports no torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_call_uncompiled: list[Any] = []
"""Holds one function, which is made at first use because making it needs torch."""


def compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())


def inside_compiler() -> bool:
    """Whether the caller is the compiler itself, looking at a value, and not the user's code."""
    guards = sys.modules.get("torch._guards")
    return guards is not None and guards.CompileContext.try_get() is not None


def outside_graph(call: Callable[..., T], *args: Any) -> T:
    """Make the call as eager code, even within compiled code.

    ``compiling`` cannot tell when that is needed: after a graph break a frame may run eagerly, and
    its callees still be compiled.
    """
    if "torch._dynamo" not in sys.modules:
        return call(*args)
    if not _call_uncompiled:
        _call_uncompiled.append(
            sys.modules["torch"].compiler.disable(lambda inner, args: inner(*args))
        )
    result: T = _call_uncompiled[0](call, args)
    return result
