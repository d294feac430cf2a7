"""A torch tensor of zeros that takes no memory until it is used for more than being zeroed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ferry_ep.compat.late_tensor import READ_NO_VALUE


class _Unwritten(Tensor):
    allocated: Callable[[], bool]
    stands_for: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        if function is Tensor.zero_ and not args[0].allocated():
            return args[0]
        if function in READ_NO_VALUE:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **keywords or {})
        return cls.__torch_dispatch__(function, types, args, keywords)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        args, keywords = tree_map_only(cls, lambda each: each.stands_for(), (args, keywords or {}))
        return function(*args, **keywords)


def unwritten(
    like: Tensor, shape: list[int], allocated: Callable[[], bool], real: Callable[[], Tensor]
) -> Tensor:
    """Stands for ``real()``, which has ``like``'s type and device, and is zero until allocated."""
    tensor = Tensor._make_wrapper_subclass(_Unwritten, shape, dtype=like.dtype, device=like.device)
    tensor.allocated, tensor.stands_for = allocated, real
    return tensor
