"""Notice PEFT's wrappers around the experts, whether they come before the sharding or after."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from ferry_ep.errors import UsageError
from ferry_ep.torch.experts import Experts


def is_adapter(module: object) -> bool:
    peft = sys.modules.get("peft.tuners.tuners_utils")
    return isinstance(module, getattr(peft, "BaseTunerLayer", ()))


def unwrap(module: Any) -> tuple[Any, list[Any]]:
    """What lies beneath any adapters, and those, outermost first."""
    adapters = []
    while is_adapter(module):
        adapters.append(module)
        module = module.base_layer
    return module, adapters


def _idle_copies(wrapper: Any) -> Iterator[nn.Module]:
    """For ``modules_to_save``, PEFT has the original and each adapter's copy, and runs one."""
    if {"original_module", "modules_to_save"} <= wrapper._modules.keys():
        copies = dict(wrapper.modules_to_save)
        names = [] if wrapper.disable_adapters else wrapper.active_adapters
        running = copies.get(next(iter(names), ""), wrapper.original_module)
        for each in (wrapper.original_module, *copies.values()):
            yield from () if each is running else each.modules()


def entry_modules(model: nn.Module) -> dict[Experts, nn.Module]:
    """Each layer of experts, in the model's order, and the module by which the model calls it."""
    found: dict[Experts, nn.Module] = {}
    idle = {each for module in model.modules() for each in _idle_copies(module)}
    for module in model.modules():
        if isinstance(layer := unwrap(module)[0], Experts) and layer not in idle:
            found.setdefault(layer, module)
    return found


def _shard_new_adapter(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    """A wrapper takes in its layer before it makes any adapter."""
    if name != "base_layer" or not is_adapter(wrapper):
        return
    layer = unwrap(module)[0]
    if isinstance(layer, Experts):
        from ferry_ep.torch.lora import adopt

        adopt(wrapper, layer)
    elif getattr(layer, "_plugged_into_ferry", False):
        raise UsageError(
            "transformers' expert parallelism takes no adapters on the experts. Leave them out of "
            "the targets, or load the model with ferry_ep.torch.from_pretrained"
        )


nn.modules.module.register_module_module_registration_hook(_shard_new_adapter)
