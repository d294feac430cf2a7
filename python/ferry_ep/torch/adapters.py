"""Detects PEFT's wrappers around the experts, whether they are added before or after sharding."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from ferry_ep.errors import UsageError
from ferry_ep.torch.experts import Experts, refuse_fp8


def is_adapter(module: object) -> bool:
    peft = sys.modules.get("peft.tuners.tuners_utils")
    return isinstance(module, getattr(peft, "BaseTunerLayer", ()))


def unwrap(module: Any) -> tuple[Any, list[Any]]:
    """Return the module beneath any PEFT wrappers, and those wrappers, outermost first."""
    adapters = []
    while is_adapter(module):
        adapters.append(module)
        module = module.base_layer
    return module, adapters


def _idle_copies(wrapper: Any) -> Iterator[nn.Module]:
    """Yield the copies of a module that PEFT holds but does not run.

    For ``modules_to_save``, PEFT keeps the original and a copy for each adapter, and runs only one.
    """
    if {"original_module", "modules_to_save"} <= wrapper._modules.keys():
        copies = dict(wrapper.modules_to_save)
        names = [] if wrapper.disable_adapters else wrapper.active_adapters
        running = copies.get(next(iter(names), ""), wrapper.original_module)
        for each in (wrapper.original_module, *copies.values()):
            yield from () if each is running else each.modules()


def entry_modules(model: nn.Module) -> dict[Experts, nn.Module]:
    """Map each layer of experts, in the model's order, to the module that the model calls.

    That module is the layer's outermost PEFT wrapper, or the layer itself if it has none.
    """
    found: dict[Experts, nn.Module] = {}
    idle = {each for module in model.modules() for each in _idle_copies(module)}
    for module in model.modules():
        if isinstance(layer := unwrap(module)[0], Experts) and layer not in idle:
            found.setdefault(layer, module)
    return found


def _shard_new_adapter(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    """torch calls this hook whenever any module is given a submodule.

    A PEFT wrapper registers its ``base_layer`` before it creates any adapter weights, so this is
    early enough to have those weights sharded.
    """
    if name != "base_layer" or not is_adapter(wrapper):
        return
    layer = unwrap(module)[0]
    if isinstance(layer, Experts):
        from ferry_ep.torch.lora import adopt

        refuse_fp8("LoRA", layer)
        adopt(wrapper, layer)
    elif getattr(layer, "_plugged_into_ferry", False):
        raise UsageError(
            "transformers' expert parallelism takes no adapters on the experts. Leave them out of "
            "the targets, or load the model with ferry_ep.torch.from_pretrained"
        )


nn.modules.module.register_module_module_registration_hook(_shard_new_adapter)
