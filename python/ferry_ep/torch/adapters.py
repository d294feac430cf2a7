"""Notice PEFT's wrappers around the experts, whether they come before the sharding or after."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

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


def entrances(model: nn.Module) -> dict[Experts, nn.Module]:
    """Each layer of experts, in the model's order, and the module by which the model calls it."""
    found: dict[Experts, nn.Module] = {}
    for module in model.modules():
        if isinstance(layer := unwrap(module)[0], Experts):
            found.setdefault(layer, module)
    return found


def _notice(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    """A wrapper takes in its layer before it makes any adapter."""
    if name == "base_layer" and is_adapter(wrapper) and isinstance(unwrap(module)[0], Experts):
        from ferry_ep.torch.lora import adopt

        adopt(wrapper, unwrap(module)[0])


nn.modules.module.register_module_module_registration_hook(_notice)
