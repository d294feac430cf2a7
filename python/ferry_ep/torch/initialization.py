"""Initializes a transformers model that was sharded on the meta device and then given memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ferry_ep.torch.experts import Experts


def transformers_models(model: nn.Module) -> list[Any]:
    """The pretrained models in ``model``, inner ones first, since each has its own initializer."""
    library = sys.modules.get("transformers.modeling_utils")
    found = [
        each for each in model.modules() if library and isinstance(each, library.PreTrainedModel)
    ]
    return found[::-1]


def initializer_ranges(model: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, float]:
    """Each layer's ``initializer_range``, from the nearest config that has one."""

    def stated(module: nn.Module) -> float | None:
        return getattr(getattr(module, "config", None), "initializer_range", None)

    around: dict[nn.Module, float] = {}
    for each in reversed(transformers_models(model)):
        if value := stated(each):
            around |= dict.fromkeys(each.modules(), value)
    return {layer: float(stated(layer) or around.get(layer, 0.02)) for layer in layers}


def let_init_weights_draw_experts(model: nn.Module) -> None:
    """Make ``init_weights`` use Ferry's initializer, or every rank would draw the same experts."""
    for each in transformers_models(model):
        each._init_weights = functools.partial(_init_weights, each._init_weights)


def _init_weights(usual: Callable[[nn.Module], None], module: nn.Module) -> None:
    if isinstance(module, Experts):
        module.reset_parameters()
    else:
        usual(module)


def compute_unsaved_buffers(model: nn.Module) -> None:
    """Compute the buffers that no checkpoint holds, such as the rotary frequencies.

    transformers skips the modules that it has already initialized.
    """
    for each in transformers_models(model):
        for module in each.modules():
            if module._non_persistent_buffers_set and not module.state_dict():
                each._initialize_weights(module)
