"""Global hooks that make every torch optimizer aware of sharded parameters.

An optimizer's state for those parameters is sharded as they are. The hooks also check the first
step, since in any training loop that is the last chance to notice that the experts' gradients were
reduced as if they were replicas.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.distributed._composable_state import _module_state_mapping as under_fsdp
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ferry_ep.errors import UsageError
from ferry_ep.torch.ddp import wrappers as under_ddp
from ferry_ep.torch.experts import Experts
from ferry_ep.torch.gradient_tracking import Gradient, untrack
from ferry_ep.torch.replica_checks import first_mismatch, rank_with_same_sample, sample_of
from ferry_ep.torch.sharded import Part, all_parts
from ferry_ep.torch.shards import Shard, Split, own_part


@dataclass
class _OptimizerInfo:
    """What has been found out about one optimizer, cached so that later steps are cheap."""

    parameters: int
    """How many parameters the optimizer had. If it is given more, this entry is rebuilt."""
    parts: dict[int, Part]
    """Its sharded parameters, by their indices in its state dict."""
    early: bool
    """The optimizer has not stepped yet, so its model may still be sharded later."""
    checked: bool = False


_infos: WeakKeyDictionary[Optimizer, _OptimizerInfo] = WeakKeyDictionary()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters, in the order in which its state dict numbers them."""
    return [each for group in optimizer.param_groups for each in group["params"]]


def _info_of(optimizer: Optimizer, *, stepping: bool) -> _OptimizerInfo:
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    info = _infos.get(optimizer)
    if info is None or info.parameters != count or info.early:
        every = all_parts()
        parts = {
            number: part
            for number, parameter in enumerate(parameters_of(optimizer))
            if (part := every.get(parameter)) and part.holder.ep.world_size > 1
        }
        info = _infos[optimizer] = _OptimizerInfo(count, parts, early=not stepping)
    return info


@_disable_dynamo
def _before_step(optimizer: Optimizer, args: Any, options: dict[str, Any]) -> Any:
    info = _info_of(optimizer, stepping=True)
    if not info.parts:
        return None
    closure = args[1] if len(args) > 1 else options.get("closure")
    if not callable(closure):
        return _prepare_step(optimizer, info)

    def closure_then_prepare() -> Any:
        """The closure runs backward, as under Lightning, so the gradients exist only after it."""
        loss = closure()
        _prepare_step(optimizer, info)
        return loss

    if len(args) > 1:
        return (optimizer, closure_then_prepare, *args[2:]), options
    return args, options | {"closure": closure_then_prepare}


def _prepare_step(optimizer: Optimizer, info: _OptimizerInfo) -> None:
    """Check the first step's gradients, stop tracking them, and cut unsharded state to size."""
    if not info.checked:
        # torch.distributed.checkpoint creates an optimizer's state by a step on zero gradients.
        # Those are untracked, so that step does not count as the first.
        if trained := [p for p in info.parts.values() if isinstance(p.parameter.grad, Gradient)]:
            _check_gradients(optimizer, trained)
        info.checked = bool(trained)
    for parameter, split, _holder in info.parts.values():
        untrack(parameter.grad)
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if (
                isinstance(value, Tensor)
                and (own := own_part(value, parameter, split)) is not value
            ):
                state[key] = own.clone(memory_format=torch.contiguous_format)


def _check_gradients(optimizer: Optimizer, trained: list[Part]) -> None:
    kind = type(optimizer).__name__
    group = getattr(optimizer, "process_group", None)
    if isinstance(group, dist.ProcessGroup) and first_mismatch({"": trained[0].parameter}, group):
        raise UsageError(
            f"{kind}: it would copy one rank's experts over the others'. Give it "
            "ferry_ep.torch.dense_parameters(model), and another optimizer expert_parameters(model)"
        )
    averaged = {each for wrapper in (*under_ddp, *under_fsdp) for each in wrapper.modules()}
    sharded = {part.parameter for part in trained}
    # A backward hook on the experts may have scaled their gradients. A hook that the dense
    # parameters have too is taken to be only a monitor.
    dense = [p for p in parameters_of(optimizer) if p.grad is not None and p not in sharded]
    watched = bool(dense) and all(each._backward_hooks for each in dense)
    for parameter, _, holder in trained:
        gradient = parameter.grad
        assert isinstance(gradient, Gradient)
        if gradient.history.reduced:
            continue
        scaled = gradient.history.scaled or (parameter._backward_hooks and not watched)
        if holder in averaged and not scaled:
            raise UsageError(
                f"{kind}.step: DDP or FSDP has averaged the dense gradients, but the experts' are "
                f"still sums over {holder.ep.world_size} ranks. Call "
                "ferry_ep.torch.reduce_gradients(model, dense=False) before each step"
            )
        if (other := rank_with_same_sample(holder.ep, sample_of([gradient]))) is not None:
            raise UsageError(
                f"{kind}.step: the experts' gradients equal those of rank {other}, which has other "
                "experts, so something has reduced them as if they were replicas. Reduce only "
                "ferry_ep.torch.dense_parameters(model), or leave it all to reduce_gradients(model)"
            )
    for layer in {part.holder for part in trained}:
        if isinstance(layer, Experts):
            layer._check_weights_at_step(kind)


def as_shard(value: Any, split: Split) -> Any:
    """Wrap an optimizer's tensor in a ``Shard``, if it has a slice for each local expert."""
    plain = isinstance(value, Tensor) and not isinstance(value, Shard) and value.ndim > 1
    return Shard(value, split) if plain and split.fits(value, len(split.held)) else value


_usual_state_dict = Optimizer.state_dict


@functools.wraps(_usual_state_dict)
def _state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """``Optimizer.state_dict``, with sharded state wrapped in ``Shard``s.

    The method is patched because torch has no global hook for it. The step hook cannot install one,
    since an optimizer may be loaded and saved without ever stepping.
    """
    packed: dict[str, Any] = _usual_state_dict(optimizer)
    for number, part in _info_of(optimizer, stepping=False).parts.items():
        if entries := packed.get("state", {}).get(number):
            # The inner dict is the optimizer's live state, so it is replaced and not edited.
            packed["state"][number] = {k: as_shard(v, part.split) for k, v in entries.items()}
    return packed


Optimizer.state_dict = _state_dict  # type: ignore[method-assign, assignment]
register_optimizer_step_pre_hook(_before_step)
