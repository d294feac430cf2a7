"""A torch tensor that is brought up to date before each use.

A table that is filled after its dispatch is in none of the caller's events or graphs. So the tensor
itself has to make a stream wait for it, or have it filled again after a replay.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ferry_ep.frameworks.compiler import outside_graph

# If `_base` gave a late tensor, that would be a view too, and the chain would have no end.
_PROPERTIES = "shape", "dtype", "device", "ndim", "is_cuda", "_base", "_version"
_METHODS = "size", "stride", "dim", "numel", "is_contiguous", "is_inference"
READ_NO_VALUE = frozenset(
    [getattr(Tensor, name) for name in _METHODS]
    + [getattr(Tensor, name).__get__ for name in _PROPERTIES]
)


class _LateTensor(Tensor):
    catch_up: Callable[[], None]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        return outside_graph(_call, function, args, keywords or {})

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _call(function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        if function in READ_NO_VALUE:
            return function(*args, **keywords)
        late = [each for each in tree_leaves((args, keywords)) if isinstance(each, _LateTensor)]
        for catch_up in {each.catch_up for each in late}:
            catch_up()
        return _views_stay_late(function(*args, **keywords), late)


def _views_stay_late(result: Any, inputs: list[_LateTensor]) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_views_stay_late(each, inputs) for each in result)
    if type(result) is Tensor:
        for each in inputs:
            if torch._C._is_alias_of(result, each):  # type: ignore[attr-defined]
                return late_tensor(result, each.catch_up)
    return result


def late_tensor(tensor: Tensor, catch_up: Callable[[], None]) -> Tensor:
    """A view of ``tensor``, with its attributes, that calls ``catch_up`` before each use."""
    late = tensor.as_subclass(_LateTensor)
    vars(late).update(vars(tensor), catch_up=catch_up)
    return late
