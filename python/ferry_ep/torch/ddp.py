"""Keeps DistributedDataParallel away from the experts, which differ from rank to rank.

DDP skips parameters by name, and every wrapper around a model changes the names. So the layers only
carry a flag, and a global hook looks up their names when a DDP registers its module, before it has
broadcast or reduced anything.
"""

from __future__ import annotations

from weakref import WeakSet

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ferry_ep.errors import UsageError
from ferry_ep.torch.experts import expert_layers
from ferry_ep.torch.sharded import parts_of

wrappers: WeakSet[nn.Module] = WeakSet()
"""The DDP instances from which experts have been excluded."""


def hide_experts_from_ddp(model: nn.Module) -> None:
    """Have any later DDP leave this model's experts alone, however it is wrapped by then."""
    for layer in expert_layers(model).values():
        layer._hidden_from_ddp = True


def _refuse_fsdp1(_: nn.Module, name: str, model: nn.Module | None) -> None:
    layers = expert_layers(model) if name == "_fsdp_wrapped_module" and model is not None else {}
    if any(layer.ep.world_size > 1 for layer in layers.values()):
        raise UsageError(
            "FullyShardedDataParallel: it would join different ranks' experts into one tensor. "
            "Use fully_shard, with ignored_params=set(ferry_ep.torch.expert_parameters(model))"
        )


def _exclude_experts(ddp: nn.Module, name: str, model: nn.Module | None) -> None:
    """Make a new DDP ignore the sharded parameters, or raise if it would overwrite them."""
    if not isinstance(ddp, DistributedDataParallel) or name != "module" or model is None:
        return
    parts = parts_of(model)
    if not parts or hasattr(ddp, "module"):
        return
    # DDP broadcasts by the names of ``named_parameters``, but reduces by names that it builds from
    # ``named_modules``. The two differ under checkpoint_wrapper, so both are ignored.
    copied_as = {parameter: path for path, parameter in model.named_parameters()}
    hidden = set()
    for parameter, _, holder in parts.values():
        asked = all(layer._hidden_from_ddp for layer in expert_layers(holder).values())
        if asked or copied_as[parameter] in ddp.parameters_to_ignore:
            ddp.parameters_to_ignore.add(copied_as[parameter])
            hidden.add(parameter)
        elif holder.ep.world_size > 1 and ddp.process_group.size() > 1:
            raise UsageError(
                f"DistributedDataParallel: {copied_as[parameter]} differs from rank to rank, and "
                "rank 0's would overwrite the others. Call "
                "ferry_ep.torch.hide_experts_from_ddp(model) first, and "
                "reduce_gradients(model, dense=False) after backward"
            )
    for path, module in model.named_modules():
        own = module.named_parameters(recurse=False)
        ddp.parameters_to_ignore |= {f"{path}.{name}" for name, each in own if each in hidden}
    ddp._module_parameters = [each for each in ddp._module_parameters if each not in hidden]
    if hidden:
        wrappers.add(ddp)
    if not any(parameter.requires_grad for parameter in ddp._module_parameters):
        raise UsageError(
            "DistributedDataParallel: only the experts are trained, so it has nothing to reduce. "
            "Leave it out, and call ferry_ep.torch.reduce_gradients(model) after backward"
        )


nn.modules.module.register_module_module_registration_hook(_exclude_experts)
nn.modules.module.register_module_module_registration_hook(_refuse_fsdp1)
