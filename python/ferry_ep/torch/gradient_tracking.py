"""Tensor subclasses that track the experts' gradients, from backward until the optimizer's step.

They compute as ordinary tensors do, and only record what is done to them. That lets Ferry stop a
tool that treats a shard as the whole gradient, such as torch's own gradient clipping, and correct
GradScaler.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ferry_ep.communicator import Communicator
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import is_capturing
from ferry_ep.torch.shards import is_dtensor

_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm"}
_SCALINGS = {
    "mul_",
    "div_",
    "__imul__",
    "__idiv__",
    "__itruediv__",
    "_foreach_mul_",
    "_foreach_div_",
}
_ZEROINGS = {"zero_", "fill_", "_foreach_zero_"}
_REPLACINGS = {"copy_", "_foreach_copy_", "__setitem__", "__set__"}
_COLLECTIVES = ("all_reduce", "all_gather", "numpy", "data_ptr", "__dlpack__")
"""Calls that may reduce a tensor over ranks.

The last three hand its memory to a library like MPI.
"""


@dataclass
class History:
    """What has happened to a gradient since it was last zero."""

    ep: Communicator
    scaled: bool = False
    """The program itself has scaled or replaced it since the last backward."""
    reduced: bool = False
    """``reduce_gradients`` has reduced it."""
    added_to: bool = False
    """A backward has added to it after it was reduced."""
    captured: bool = False
    """A CUDA graph writes it, and so may have replaced it unseen."""


class _Tracked(Tensor):
    """A tensor subclass that turns back into an ordinary tensor when copied, saved or formatted."""

    def __format__(self, specification: str) -> str:
        return format(self.as_subclass(Tensor), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.as_subclass(Tensor), memo)


class Gradient(_Tracked):
    """The gradient of a sharded parameter. It records in ``history`` what is done to it."""

    history: History

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            if name == "_amp_foreach_non_finite_check_and_unscale_":
                return _unscale(*args, **kwargs)
            if name in _SCALINGS:
                _refuse_local_norm(args)
            if name in _SCALINGS or name in _ZEROINGS or name in _REPLACINGS:
                for gradient in _gradients_in(args[0]):
                    gradient.history.scaled = name not in _ZEROINGS
                    if name not in _SCALINGS:
                        gradient.history.reduced = gradient.history.added_to = False
            result = function(*args, **kwargs)
            if name == "detach" or function == Tensor.data.__get__:  # type: ignore[attr-defined]
                _track(result, args[0].history)
            elif name in _NORMS:
                tree_map_only(Tensor, _track_norm, result)
            return result


class LocalNorm(_Tracked):
    """The norm of a ``Gradient``, or a value that was computed from one."""

    collectives: ClassVar[int] = 0
    """How many collectives have been given a ``LocalNorm``.

    Any of them may have made the earlier norms global, so a norm counts as local only while its
    ``made_after`` equals this count.
    """
    made_after: int

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name.startswith(_COLLECTIVES):
                cls.collectives += 1
            if name in _SCALINGS:
                _refuse_local_norm(args)
            result = function(*args, **(kwargs or {}))
            if isinstance(result, Tensor) and _has_local_norm((args, kwargs)):
                if is_dtensor(result):  # A DTensor, such as FSDP's norm, cannot be tracked further.
                    raise UsageError(_CLIPPED_LOCALLY)
                _track_norm(result)
            return result


_CLIPPED_LOCALLY = (
    "gradients are being clipped by a norm that has only this rank's experts, so each rank would "
    "scale by another factor. After ferry_ep.torch.reduce_gradients(model), clip with "
    "ferry_ep.torch.clip_grad_norm_(model, max_norm) instead"
)


def _has_local_norm(values: Any) -> bool:
    norms = (each for each in tree_leaves(values) if isinstance(each, LocalNorm))
    return any(norm.made_after == LocalNorm.collectives for norm in norms)


def _refuse_local_norm(args: Any) -> None:
    if _has_local_norm(args[1:]) and not isinstance(args[0], LocalNorm):
        raise UsageError(_CLIPPED_LOCALLY)


def _track_norm(value: Any) -> None:
    if type(value) in (Tensor, LocalNorm) and value.ndim <= 1:
        value.__class__ = LocalNorm
        value.made_after = LocalNorm.collectives


def _gradients_in(values: Any) -> list[Gradient]:
    return [each for each in tree_leaves(values) if isinstance(each, Gradient)]


def _track(gradient: Any, history: History) -> None:
    gradient.__class__ = Gradient
    gradient.history = history


def history_of(ep: Communicator, gradient: Tensor) -> History:
    """The gradient's history. A gradient that is not yet tracked is tracked from now on."""
    if isinstance(gradient, Gradient):
        return gradient.history
    history = History(ep)
    if type(gradient) is Tensor:
        _track(gradient, history)
    return history


def track_accumulation(ep: Communicator, parameter: nn.Parameter) -> None:
    if parameter.grad is not None:
        history = history_of(ep, parameter.grad)
        history.scaled, history.added_to = False, history.reduced
        history.captured |= is_capturing(parameter.device)


def untrack(gradient: Any) -> None:
    if isinstance(gradient, Gradient):
        del gradient.history
        gradient.__class__ = Tensor  # type: ignore[assignment]


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """GradScaler's unscaling, extended to tell every rank of an overflow in any rank's experts."""
    # torch refuses a list that mixes DTensors with others.
    for kind in (False, True):
        if alike := [each for each in gradients if is_dtensor(each) == kind]:
            torch._amp_foreach_non_finite_check_and_unscale_(alike, found_inf, inverse)
    for ep in dict.fromkeys(gradient.history.ep for gradient in _gradients_in(gradients)):
        # A rank that has overflowed sends a row to every rank. The host need not wait.
        everyone = torch.arange(ep.world_size, device=found_inf.device).unsqueeze(1)
        targets = everyone.where(found_inf > 0, -1)
        got = ep.dispatch(everyone, targets, num_experts=ep.world_size, capacity=ep.world_size)
        found_inf.copy_(got.counts.any())
