"""Shard the experts of a Hugging Face transformers model."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from ferry_ep.communicator import Communicator
from ferry_ep.errors import UsageError
from ferry_ep.torch.ddp import hide_experts_from_ddp
from ferry_ep.torch.experts import Experts, expert_layers
from ferry_ep.torch.generation import uneven_steps
from ferry_ep.torch.initialization import let_init_weights_draw_experts

MATRICES = ("gate_up_proj", "down_proj")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SUPPORTED = (
    "Ferry shards the unquantised, gated experts of transformers 5, as in DeepSeek-V3, Qwen3-MoE, "
    "GLM-4.5, Mixtral and Granite MoE"
)


def shard_experts(
    model: nn.Module,
    group: Any = None,
    *,
    device: Any = None,
    capacity: int | None = None,
    fold_weights: bool = False,
    **settings: Any,
) -> Communicator:
    """Keep only this rank's experts of a transformers model, in place. Every rank must call it.

    Each rank then runs the model on its own tokens. Parameters keep their names, and an optimizer
    that has not yet stepped still holds them. ``generate`` lets the ranks finish at different
    steps.

    Args:
        model: The same on every rank. It may be on the meta device, or be part of a model.
        group: As for ``Communicator``, or a communicator to use.
        device: Where the model goes once it is sharded. By default where its experts are. A model
            on the meta device stays there.
        capacity, fold_weights: As for ``Experts``.
        settings: For the ``Communicator``, such as ``reduction``. One that is given as ``group``
            must have them already.

    Returns:
        The communicator, which all the layers share.
    """
    originals = find_experts(model)
    ep = connect(originals, group, device, settings)
    replace_experts(model, ep, capacity, fold_weights)
    if not any(parameter.is_meta for parameter in model.parameters()):
        model.to(ep.device)
    adapt_methods(model)
    return ep


def find_experts(model: nn.Module) -> dict[str, Any]:
    """The modules to replace, by name. Refuses a model unless it can replace them all."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"shard_experts: model is {model!r}, but must be a torch module")
    kind = type(model).__name__
    if expert_layers(model):
        raise UsageError(f"shard_experts: this {kind} is already sharded")
    found = {
        name: module
        for name, module in model.named_modules()
        if name.rpartition(".")[2] == "experts"
    }
    if not found:
        raise UsageError(f"shard_experts: {kind} has no module named experts. {_SUPPORTED}")
    for name, module in found.items():
        if obstacle := _obstacle(module):
            raise UsageError(f"shard_experts: {name} of {kind} {obstacle}. {_SUPPORTED}")
    sizes = {len(module.down_proj) for module in found.values()}
    if len(sizes) > 1:
        raise UsageError(
            f"shard_experts: the layers of {kind} have {sorted(sizes)} experts, but must all have "
            "the same number"
        )
    return found


def _obstacle(module: Any) -> str | None:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return "has a module for each expert, as in transformers 4 and in remote code"
    names = sorted(module.state_dict())
    if names != sorted(MATRICES):
        return f"has the tensors {', '.join(names) or 'none'}, not just {' and '.join(MATRICES)}"
    if module.down_proj.dtype not in _DTYPES:
        return f"is {module.down_proj.dtype}, not bf16, fp16 or fp32"
    if hasattr(module.down_proj, "device_mesh"):
        return "has been sharded by something else"
    if getattr(module, "is_transposed", False) or not getattr(module, "is_concatenated", True):
        return "has transposed or interleaved matrices"
    gate = getattr(getattr(module, "_apply_gate", None), "__name__", None)
    if gate != "_default_apply_gate" or not hasattr(module, "act_fn"):
        return "has a gate of its own"
    if not isinstance(getattr(module.config, "num_experts_per_tok", None), int):
        return "has no num_experts_per_tok in its config"
    return None


def connect(
    originals: dict[str, Any], group: Any, device: Any, settings: dict[str, Any]
) -> Communicator:
    """Make the communicator for these layers, or check the one that was given."""
    weight = next(iter(originals.values())).down_proj
    if not isinstance(group, Communicator):
        if device is None and weight.is_meta:
            raise UsageError(
                "shard_experts: the model is on the meta device; pass device= to say where it "
                "will run"
            )
        return Communicator(
            group, len(weight), weight.device if device is None else device, **settings
        )
    _require_settings(group, device, settings)
    if group.num_experts != len(weight):
        raise UsageError(
            f"shard_experts: the communicator has {group.num_experts} experts, but the model has "
            f"{len(weight)}"
        )
    return group


def _require_settings(ep: Communicator, device: Any, settings: dict[str, Any]) -> None:
    made = ep._settings | {"route": ep.route, "rank": ep.rank, "world_size": ep.world_size}
    if device is not None:
        wanted, has = torch.device(device), torch.device(ep.device)
        if wanted.type != has.type or wanted.index not in (None, has.index):
            settings = {"device": device} | settings
    for name, value in settings.items():
        if name not in made:
            raise UsageError(f"shard_experts: {name} is not a setting of a communicator")
        if value not in (None, "auto", made[name]):
            raise UsageError(
                f"shard_experts: {name} cannot be set to {value!r} on a communicator that is "
                f"already made, with {made[name]!r}"
            )


def replace_experts(
    model: nn.Module, ep: Communicator, capacity: int | None, fold_weights: bool
) -> None:
    for name, original in find_experts(model).items():
        _, hidden, intermediate = original.down_proj.shape
        layer = Experts(
            ep,
            hidden,
            intermediate,
            original.config.num_experts_per_tok,
            activation=original.act_fn,
            capacity=capacity,
            fold_weights=fold_weights,
            device="meta",
        )
        for matrix in MATRICES:
            whole = getattr(original, matrix)
            if len(whole) > len(layer.held):
                _keep_only(whole, layer.held)
            setattr(layer, matrix, whole)
            # Whoever still calls the original must not take these for all the experts.
            delattr(original, matrix)
        # transformers' init_weights must go on leaving alone what it has drawn or loaded.
        vars(layer)["_is_hf_initialized"] = getattr(original, "_is_hf_initialized", False)
        parent = model.get_submodule(name.rpartition(".")[0])
        parent.experts = layer.train(original.training)


def _keep_only(parameter: nn.Parameter, held: range) -> None:
    """In place, so that an optimizer that has the parameter does not go on with a stale one."""
    # A view would keep every expert's memory alive.
    mine = parameter.detach()[held.start : held.stop].clone()
    parameter.grad = None
    # Autograd remembers the shape while an earlier output lives, unless the dtype changes.
    parameter.data = mine.new_empty(0, dtype=torch.float64)
    parameter.data = mine


def adapt_methods(model: Any) -> None:
    """Mend what would otherwise hang, or silently lose experts, now that the ranks differ."""
    hide_experts_from_ddp(model)
    let_init_weights_draw_experts(model)
    if generate := getattr(model, "generate", None):

        @functools.wraps(generate)
        def generate_unevenly(*args: Any, **options: Any) -> Any:
            with uneven_steps(model):
                return generate(*args, **options)

        model.generate = generate_unevenly

    if save := getattr(model, "save_pretrained", None):

        @functools.wraps(save)
        def save_whole(*args: Any, **options: Any) -> Any:
            if not options.get("state_dict"):
                raise UsageError(
                    "save_pretrained: this rank has only its own experts. Call "
                    "ferry_ep.torch.gather_state_dict(model) on every rank, and pass rank 0's "
                    "result as state_dict="
                )
            return save(*args, **options)

        model.save_pretrained = save_whole
