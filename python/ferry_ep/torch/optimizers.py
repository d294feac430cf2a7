"""What every torch optimizer must know of sharded parameters. Global hooks tell it.

Its state for them is sharded as they are. And whatever the training loop is, its first step is the
last moment at which to find that their gradients were handled as those of replicas.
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
from ferry_ep.torch.copies import first_unequal, sample_of, twin_of
from ferry_ep.torch.ddp import wrappers as under_ddp
from ferry_ep.torch.experts import Experts
from ferry_ep.torch.marks import Gradient, unmark
from ferry_ep.torch.sharded import Part, all_parts
from ferry_ep.torch.shards import Shard, Split, own_part


@dataclass
class _Known:
    parameters: int
    """How many the optimizer had. It may be given more."""
    parts: dict[int, Part]
    """By their numbers in its state dict."""
    early: bool
    """It has not yet stepped, so its model may still come to be sharded."""
    audited: bool = False


_known: WeakKeyDictionary[Optimizer, _Known] = WeakKeyDictionary()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order in which its state dict numbers them."""
    return [each for group in optimizer.param_groups for each in group["params"]]


def _look_at(optimizer: Optimizer, *, stepping: bool) -> _Known:
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    known = _known.get(optimizer)
    if known is None or known.parameters != count or known.early:
        every = all_parts()
        parts = {
            number: part
            for number, parameter in enumerate(parameters_of(optimizer))
            if (part := every.get(parameter)) and part.holder.ep.world_size > 1
        }
        known = _known[optimizer] = _Known(count, parts, early=not stepping)
    return known


@_disable_dynamo
def _before_step(optimizer: Optimizer, args: Any, options: dict[str, Any]) -> Any:
    known = _look_at(optimizer, stepping=True)
    if not known.parts:
        return None
    closure = args[1] if len(args) > 1 else options.get("closure")
    if not callable(closure):
        return _settle(optimizer, known)

    def close_and_settle() -> Any:
        """Backward runs in it, as under Lightning."""
        loss = closure()
        _settle(optimizer, known)
        return loss

    if len(args) > 1:
        return (optimizer, close_and_settle, *args[2:]), options
    return args, options | {"closure": close_and_settle}


def _settle(optimizer: Optimizer, known: _Known) -> None:
    """Audit the first step, and leave the optimizer nothing but ordinary tensors."""
    if not known.audited:
        # torch.distributed.checkpoint makes an optimizer's state by a step on zeros of its own.
        if trained := [p for p in known.parts.values() if isinstance(p.parameter.grad, Gradient)]:
            _audit(optimizer, trained)
        known.audited = bool(trained)
    for parameter, split, _holder in known.parts.values():
        unmark(parameter.grad)
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if (
                isinstance(value, Tensor)
                and (own := own_part(value, parameter, split)) is not value
            ):
                state[key] = own.clone(memory_format=torch.contiguous_format)


def _audit(optimizer: Optimizer, trained: list[Part]) -> None:
    kind = type(optimizer).__name__
    group = getattr(optimizer, "process_group", None)
    if isinstance(group, dist.ProcessGroup) and first_unequal({"": trained[0].parameter}, group):
        raise UsageError(
            f"{kind}: it would copy one rank's experts over the others'. Give it "
            "ferry_ep.torch.dense_parameters(model), and another optimizer expert_parameters(model)"
        )
    averaged = {each for wrapper in (*under_ddp, *under_fsdp) for each in wrapper.modules()}
    sharded = {part.parameter for part in trained}
    # A hook on the experts may have scaled their gradients. One on every parameter only watches.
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
        if (twin := twin_of(holder.ep, sample_of([gradient]))) is not None:
            raise UsageError(
                f"{kind}.step: the experts' gradients equal those of rank {twin}, which has other "
                "experts, so something has reduced them as if they were replicas. Reduce only "
                "ferry_ep.torch.dense_parameters(model), or leave it all to reduce_gradients(model)"
            )
    for layer in {part.holder for part in trained}:
        if isinstance(layer, Experts):
            layer._audit_around_step(kind)


def as_shard(value: Any, split: Split) -> Any:
    """An entry of a parameter's state, marked if it has a part for each of this rank's experts."""
    plain = isinstance(value, Tensor) and not isinstance(value, Shard) and value.ndim > 1
    return Shard(value, split) if plain and split.fits(value, len(split.held)) else value


_usual_state_dict = Optimizer.state_dict


@functools.wraps(_usual_state_dict)
def _state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """torch has no global hook for this, and one that has only been loaded has never stepped."""
    packed: dict[str, Any] = _usual_state_dict(optimizer)
    for number, part in _look_at(optimizer, stepping=False).parts.items():
        if entries := packed.get("state", {}).get(number):
            # The inner dict is the optimizer's own.
            packed["state"][number] = {k: as_shard(v, part.split) for k, v in entries.items()}
    return packed


Optimizer.state_dict = _state_dict  # type: ignore[method-assign, assignment]
register_optimizer_step_pre_hook(_before_step)
