"""The modules whose parameters differ from rank to rank, and how to find those parameters."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from ferry_ep.communicator import Communicator
from ferry_ep.errors import UsageError
from ferry_ep.torch.gradient_tracking import track_accumulation
from ferry_ep.torch.shards import Shard, Split, is_dtensor, own_part

_live: WeakSet[Sharded] = WeakSet()
_lock = threading.Lock()


class Sharded(nn.Module):
    """A module that holds only this rank's part of some parameters.

    Its state dict wraps those parameters in ``Shard``s, and their gradients are tracked.
    """

    ep: Communicator

    def _splits(self) -> dict[str, Split]:
        """How each of this module's sharded parameters is split, by its name within the module."""
        raise NotImplementedError

    def _part(self, name: str) -> Any:
        return operator.attrgetter(name)(self)

    def _enrol(self) -> None:
        """Install the state dict's and the gradients' hooks.

        Call it once, when ``_splits`` works.
        """
        self._register_state_dict_hook(_wrap_in_shards)  # type: ignore[no-untyped-call]
        self._watch()

    def _watch(self) -> None:
        """Hook each sharded parameter that has no hook yet, as after it was copied or replaced."""
        with _lock:
            _live.add(self)
        if self.ep.world_size == 1:
            return
        for name in self._splits():
            parameter = self._part(name)
            hooks = (parameter._post_accumulate_grad_hooks or {}).values()
            hooked = any(getattr(hook, "func", None) is track_accumulation for hook in hooks)
            trainable = isinstance(parameter, nn.Parameter) and parameter.is_floating_point()
            if trainable and not (hooked or is_fake(parameter) or parameter.is_inference()):
                trained = parameter.requires_grad
                parameter.requires_grad_().register_post_accumulate_grad_hook(
                    functools.partial(track_accumulation, self.ep)
                )
                parameter.requires_grad_(trained)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Sharded:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._watch()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._watch()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Replace whole tensors and ``Shard``s in ``state`` by this rank's part.

        ``state`` is torch's own copy, which the child modules read after this call.
        """
        for name, split in self._splits().items():
            if isinstance(value := state.get(key := prefix + name), Tensor):
                state[key] = own_part(value, self.get_parameter(name), split, key)
        super()._load_from_state_dict(state, prefix, *rest)


def _wrap_in_shards(module: Sharded, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, split in module._splits().items():
        value = state[prefix + name]
        # keep_vars asks for the parameters themselves.
        if module.ep.world_size > 1 and not (isinstance(value, nn.Parameter) or is_fake(value)):
            state[prefix + name] = Shard(value, split)


class Part(NamedTuple):
    """A sharded parameter, how it is split, and the module that holds it."""

    parameter: nn.Parameter
    split: Split
    holder: Sharded


def parts_of(model: nn.Module) -> dict[str, Part]:
    """The model's sharded parameters, by name.

    A tied parameter appears under its first name only.
    """
    found = {
        f"{path}.{name}".lstrip("."): Part(module.get_parameter(name), split, module)
        for path, module in model.named_modules()
        if isinstance(module, Sharded)
        for name, split in module._splits().items()
    }
    for name, part in found.items():
        refuse_dtensor(name, part.parameter)
    first: dict[Tensor, str] = {}
    return {k: part for k, part in found.items() if first.setdefault(part.parameter, k) == k}


def all_parts() -> dict[Tensor, Part]:
    """The sharded parameters of every model in this process, for code that is given no model."""
    with _lock:
        holders = list(_live)
    found: dict[Tensor, Part] = {}
    for holder in holders:
        # A module with unsupported parameters raises in its own forward pass, and may have nothing
        # to do with the caller.
        with suppress(UsageError):
            parts = (Part(holder._part(name), at, holder) for name, at in holder._splits().items())
            found |= {part.parameter: part for part in parts}
    return found


def refuse_dtensor(name: str, value: object) -> None:
    if is_dtensor(value):
        raise UsageError(
            f"{name} is already sharded by expert, and FSDP or tensor parallelism would join "
            "different ranks' experts into one tensor. Give every fully_shard "
            "ignored_params=set(ferry_ep.torch.expert_parameters(model)), after any adapters have "
            "been added"
        )


def keep_part(parameter: nn.Parameter, split: Split) -> None:
    """Shrink a parameter to this rank's part, in place, since an optimizer may hold it."""
    if len(split.held) == split.experts:
        return
    # A view would keep every expert's memory alive.
    mine = split.part_of(parameter.detach()).contiguous().clone()
    parameter.grad = None
    # While an earlier output is alive, autograd expects gradients of the old shape. A change of
    # dtype makes it forget that shape.
    parameter.data = mine.new_empty(0).double()
    parameter.data = mine
