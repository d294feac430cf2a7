"""Inference in which some ranks run out of work before others.

Dispatch and combine are collective, so a rank that has finished must go on running its experts for
the others' tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ferry_ep.errors import UsageError
from ferry_ep.torch.adapters import entry_modules
from ferry_ep.torch.experts import Experts

_active: WeakKeyDictionary[Experts, _Lockstep] = WeakKeyDictionary()
"""The open ``uneven_steps`` blocks, by first layer, which a model shares with its wrappers."""


class _Lockstep:
    """Keeps the ranks' calls in step: before each forward pass, they agree on which have tokens."""

    def __init__(self, layers: dict[Experts, nn.Module]) -> None:
        self.layers = layers
        self.first = next(iter(layers))
        self.running: nn.Module | None = None
        """The outermost module whose pass is under way."""
        self.expected: Iterator[Experts] | None = None
        """The layers that idle ranks have yet to run in this pass, or None if no rank is idle."""
        self.dtype: torch.dtype | None = None
        """The compute dtype of this rank's latest pass, which it reuses once it is idle.

        It is recorded because accelerate turns autocast on only inside the model's ``forward``.
        """

    def busy_ranks(self, busy: bool) -> int:
        """Count the ranks that have tokens. Collective.

        Each busy rank dispatches one row to every rank, so no torch process group is needed.
        """
        ep, device = self.first.ep, self.first.down_proj.device
        everyone = torch.arange(ep.world_size if busy else 0, device=device).unsqueeze(1)
        return len(ep.dispatch(everyone, everyone, num_experts=ep.world_size).x)

    @contextmanager
    def hooked_on(self, model: nn.Module) -> Iterator[None]:
        # With a static cache, ``generate`` compiles the model's call, and would compile these hooks
        # too.
        eagerly: Any = torch.compiler.disable
        with (
            model.register_forward_pre_hook(eagerly(self.begin)),
            model.register_forward_hook(eagerly(self.end)),
        ):
            yield

    def begin(self, model: nn.Module, *_: object) -> None:
        if self.running is not None:
            return
        self.running = model
        served = self.busy_ranks(True) < self.first.ep.world_size
        self.expected = iter(self.layers) if served else None

    def enter(self, layer: Any, *_: object) -> None:
        """Refuse a layer that is out of order, since idle ranks would run another layer."""
        if torch.compiler.is_compiling():
            self.expected = None
            return
        self.dtype = layer._dtype()
        if self.expected is not None and layer is not next(self.expected, layer):
            reason = (
                "under uneven_steps, each call must pass once through every Experts layer, in the "
                "order of model.modules(), since ranks with no tokens run them so"
            )
            layer.ep.refuse("dispatch", reason, host_waits=layer.capacity is None)

    def end(self, model: nn.Module, *_: object) -> None:
        if model is self.running:
            self.running = None

    def serve(self) -> None:
        """Run this rank's experts on the other ranks' tokens, until every rank is idle."""
        self.expected = None
        dtype, weight = self.dtype or self.first._dtype(), self.first.down_proj
        with torch.autocast(weight.device.type, dtype, enabled=dtype != weight.dtype):
            while self.busy_ranks(False):
                for layer, entry in self.layers.items():
                    # The call goes through any adapters, since they apply to other ranks' tokens
                    # too.
                    entry.forward(*layer._no_tokens())


def _under_fsdp(model: nn.Module) -> bool:
    return any(getattr(each, "_is_fsdp_managed_module", False) for each in model.modules())


def generate(model: nn.Module, usual: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """transformers' ``generate``, for ranks that finish at different steps."""
    if _under_fsdp(model):
        return usual(*args, **options | {"synced_gpus": True})
    with uneven_steps(model):
        return usual(*args, **options)


@contextmanager
def uneven_steps(model: nn.Module) -> Iterator[None]:
    """Let each rank call ``model`` as often as it likes, or never, with gradients off.

    Every rank must enter the block. One that reaches its end goes on running its experts for the
    others, and nothing else of the model, until all have. Each call must pass once through every
    ``Experts`` layer, in the order of ``model.modules()``.
    """
    layers = entry_modules(model)
    if not layers:
        raise UsageError(
            f"uneven_steps: {type(model).__name__} has no sharded experts; call shard_experts first"
        )
    if _under_fsdp(model):
        raise UsageError(
            "uneven_steps: under FSDP every rank must run every pass, to gather the dense weights. "
            "generate does that by itself"
        )
    if lockstep := _active.get(next(iter(layers))):
        with lockstep.hooked_on(model):
            yield
        return
    lockstep = _active[next(iter(layers))] = _Lockstep(layers)
    try:
        with torch.no_grad(), lockstep.hooked_on(model), ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(lockstep.enter))
            try:
                yield
            except Exception:
                # An error between forward passes leaves this rank in step, so it can still serve
                # the others.
                if lockstep.running is None:
                    lockstep.serve()
                raise
            lockstep.serve()
    finally:
        del _active[lockstep.first]
