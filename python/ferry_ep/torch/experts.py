"""The ``Experts`` module: one rank's experts of a layer, run between a dispatch and a combine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from ferry_ep.activations import Activation
from ferry_ep.communicator import Communicator
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.compiler import outside_graph
from ferry_ep.frameworks.for_torch import is_capturing
from ferry_ep.operators.expert_checks import check_activation
from ferry_ep.operators.experts import GatedMlps, by_name
from ferry_ep.results import Dispatched
from ferry_ep.rules import Rules
from ferry_ep.torch.replica_checks import rank_with_same_sample, sample_of
from ferry_ep.torch.sharded import Sharded, refuse_dtensor
from ferry_ep.torch.shards import Split

FP8_IS_FOR_INFERENCE = "the experts are in FP8, for inference. Load the model without keep_fp8"


class Experts(Sharded):
    """Gated MLPs spread over a communicator's ranks, which run as ``Communicator.experts`` does.

    The parameters are ``gate_up_proj``, ``[held, 2 * intermediate, hidden]`` with the gate first,
    and ``down_proj``, ``[held, hidden, intermediate]``. Any number of layers may share ``ep``.

    Args:
        ep: Its ``num_experts`` are this layer's. It must keep the default placement.
        hidden: The width of a token.
        intermediate: The width inside an expert.
        top_k: Slots for each token.
        activation: As for ``Communicator.experts``.
        capacity: Fixes the rows that this rank takes, so that the host never waits.
        fold_weights: Applies the routing weights ahead of the second GEMM, so that its output is
            not saved for backward. Their gradient is then torch's sum, and not Ferry's. The fused
            layer never saves that output, and ignores this.
        device: By default the communicator's, unless torch's default device is ``meta``.
        dtype: Of the parameters.
    """

    def __init__(
        self,
        ep: Communicator,
        hidden: int,
        intermediate: int,
        top_k: int,
        *,
        activation: Activation = nn.functional.silu,
        capacity: int | None = None,
        fold_weights: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(ep, Communicator):
            raise UsageError(f"Experts: ep is {ep!r}, but must be a ferry_ep.Communicator")
        for name, size in (("hidden", hidden), ("intermediate", intermediate), ("top_k", top_k)):
            if not isinstance(size, int) or size < 1:
                raise UsageError(f"Experts: {name} is {size!r}, but must be a positive integer")
        self._attach(ep, top_k, capacity, fold_weights)
        self.hidden, self.intermediate = hidden, intermediate
        self.activation = activation
        if device is None:
            device = "meta" if torch.get_default_device().type == "meta" else ep.device

        def matrices(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(len(self.held), *shape, device=device, dtype=dtype))

        self.gate_up_proj = matrices(2 * intermediate, hidden)
        self.down_proj = matrices(hidden, intermediate)
        self._enrol()
        self.reset_parameters()

    def _attach(
        self, ep: Communicator, top_k: int, capacity: int | None, fold_weights: bool
    ) -> None:
        """Set Ferry's attributes. transformers' modules, converted in place, skip ``__init__``."""
        self.ep = ep
        self.num_experts = ep.num_experts
        self.held = held_by(ep)
        """The ids of this rank's experts. The last ranks may have fewer than the rest, or none."""
        self.top_k, self.capacity, self.fold_weights = top_k, capacity, fold_weights
        self._rules: Rules | None = None
        self._hidden_from_ddp = False
        self._may_be_empty = False
        self._accepted_sample: Tensor | None = None
        """A sample of the weights as they were last set by code that knows they are sharded."""
        self._checked_grad_modes: set[bool] = set()
        """The values of ``torch.is_grad_enabled()`` under which these weights have been checked."""

    def _splits(self) -> dict[str, Split]:
        split = Split(self.held, self.num_experts)
        splits = {name: split for name, value in self._parameters.items() if value is not None}
        if "parametrizations" in self._modules:
            for name, value in self.get_submodule("parametrizations").named_parameters():
                is_original = name.rpartition(".")[2].startswith("original")
                if not (is_original and split.fits(value, len(self.held))):
                    raise UsageError(
                        f"Experts: Ferry cannot tell how the parametrization's {name} is split "
                        "among the experts. For LoRA, use PEFT's target_parameters"
                    )
                splits[f"parametrizations.{name}"] = split
        return splits

    def _shards(self) -> list[Tensor]:
        return [self._part(name).detach() for name in self._splits()]

    def _has_values(self) -> bool:
        return not any(weight.is_meta or is_fake(weight) for weight in self._shards())

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse FSDP2's DTensors as it assigns them, before it has freed the original weights."""
        refuse_dtensor(name, value)
        if name == "activation":
            check_activation(value)
        super().__setattr__(name, value)

    def reset_parameters(self, *, std: float | None = None) -> None:
        """Draw the weights as ``nn.Linear`` does, or else from a normal distribution of ``std``.

        A seed gives the same experts at any EP size.
        """
        if not self._has_values():
            return
        # One draw, however many experts are here, keeps the ranks' default generators in step.
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        generator = torch.Generator(self.down_proj.device)
        matrices = [weight for weight in self._shards() if weight.ndim == 3]
        for local, expert in enumerate(self.held):
            generator.manual_seed(seed + expert)
            for weight in matrices:
                matrix, bound = weight[local], weight.shape[2] ** -0.5
                if std is None:
                    matrix.uniform_(-bound, bound, generator=generator)
                else:
                    matrix.normal_(0, std, generator=generator)
        self._accept_weights()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Experts:
        """Fill ``to_empty``'s memory with NaN, to detect weights that are never loaded."""
        was_meta = self.down_proj.is_meta
        super()._apply(fn, recurse)
        if was_meta and self._has_values():
            for weight in self._shards():
                weight.fill_(torch.nan)
            self._may_be_empty, self._checked_grad_modes = True, set()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        given = state.get(prefix + "down_proj")
        # torch would convert the values, which mean nothing without their scales.
        if isinstance(given, Tensor) and _is_fp8(given) != _is_fp8(self.down_proj):
            raise UsageError(
                f"load_state_dict: {prefix}down_proj is {given.dtype}, but the layer's is "
                f"{self.down_proj.dtype}. ferry_ep.torch.from_pretrained converts FP8 checkpoints"
            )
        super()._load_from_state_dict(state, prefix, *rest)
        self._watch()
        # A tensor with every expert is sliced correctly. One that is already a shard's size may
        # have come from any rank, so the weights are checked again.
        if isinstance(given, Tensor) and given.shape[:1] == (self.num_experts,):
            self._accept_weights()
        elif given is not None:
            self._checked_grad_modes = set()

    def _accept_weights(self) -> None:
        """Record the present weights as correct, even if another rank's are equal to them."""
        self._accepted_sample = sample_of(self._shards()) if self._has_values() else None
        self._checked_grad_modes = set()

    def _weights_problem(self) -> str | None:
        """Say why these weights cannot be this rank's experts, if so. Synchronizes the device."""
        # A job on a fake group only measures shapes and memory, so its values do not matter.
        if self.ep.route == "alone" or not self._has_values():
            return None
        # A functional call puts other tensors in the parameters' place.
        if not all(isinstance(self._part(name), nn.Parameter) for name in self._splits()):
            return None
        weights = self._shards()
        sample = sample_of(weights)
        if self._may_be_empty and sample.isnan().any():
            return (
                "the experts have had no weights since to_empty. Load a checkpoint, or call the "
                "model's init_weights() or each Experts' reset_parameters()"
            )
        self._may_be_empty = False
        # Ranks may hold equal experts by design, as after upcycling a dense model.
        accepted = self._accepted_sample
        unchanged = (
            accepted is not None
            and accepted.shape == sample.shape
            and sample.allclose(accepted.to(sample.device), rtol=1e-2, atol=1e-6)
        )
        all_alike = len(self.held) > 1 and all(each[0].equal(each[1]) for each in weights)
        other = rank_with_same_sample(self.ep, sample, suspect=not (unchanged or all_alike))
        if other is None:
            return None
        return (
            f"ranks {other} and {self.ep.rank} have the same experts: something took them for "
            "replicas, and copied, averaged or gathered them. Keep "
            "ferry_ep.torch.expert_parameters(model) out of broadcasts, FSDP and ZeRO, and set "
            "them by load_checkpoint or from the whole model's state dict"
        )

    def _check_weights(self) -> None:
        self._watch()
        if is_capturing(self.down_proj.device):
            return
        if problem := self._weights_problem():
            self.ep.refuse("dispatch", problem, host_waits=self.capacity is None)
        self._checked_grad_modes.add(torch.is_grad_enabled())

    def _check_weights_at_step(self, optimizer: str) -> None:
        """Check the weights before an optimizer's step, and again in the next eager forward pass.

        The check here is needed because compiled forward passes make none.
        """
        if not is_capturing(self.down_proj.device) and (problem := self._weights_problem()):
            raise UsageError(f"{optimizer}.step: {problem}")
        self._checked_grad_modes = set()

    def forward(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """Give each token's weighted sum over its experts. Every rank must call it.

        Args:
            x: ``[tokens, hidden]``. A rank may have no tokens.
            topk_idx: ``[tokens, top_k]``, where -1 is an unused slot.
            topk_weights: ``[tokens, top_k]``, of any floating dtype.
            bias: ``[tokens, hidden]``, such as a shared expert's output. It joins the fp32 sum.
        """
        require_default_placement("Experts", self.ep)
        if (
            not torch.compiler.is_compiling()
            and torch.is_grad_enabled() not in self._checked_grad_modes
        ):
            self._check_weights()
        if problem := self._arguments_problem(x, topk_weights, bias):
            host_waits = self.capacity is None
            outside_graph(lambda: self.ep.refuse("dispatch", problem, host_waits=host_waits))
        dtype = self._dtype()
        bias = None if bias is None else bias.to(dtype)
        return self._run(x.to(dtype), topk_idx, topk_weights, bias).to(x.dtype)

    def _arguments_problem(self, x: Any, weights: Any, bias: Any) -> str | None:
        """Find what a conversion of dtype would hide, or what would fail on this rank alone."""
        for name, value in (("x", x), ("topk_weights", weights), ("bias", bias)):
            if isinstance(value, Tensor):
                if not value.is_floating_point():
                    return f"{name} is {value.dtype}, but must be of a floating type"
            elif value is not None or name != "bias":
                return f"{name} is of type {type(value).__name__}, but must be a torch tensor"
        if x.ndim != 2 or x.shape[1] != self.hidden:
            return f"x is {list(x.shape)}, but must be [tokens, {self.hidden}]"
        return None

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        """``x`` and ``bias`` have the dtype of the GEMMs."""
        if self.ep.fuses(x, x.dtype, self.hidden, self.intermediate, self._activation()):
            most = (self._rules.max_tokens or 0) if self._rules else 0
            fused: Tensor = self.ep.fused_experts(
                x, ids, weights, self._mlps(x.dtype), bias, self.capacity, most
            )
            return fused
        # Dispatch checks the rest, so that one rank's bad input raises on every rank.
        got = self.ep.dispatch(x, ids, weights.float(), capacity=self.capacity, rules=self._rules)
        rows = self._compute(got, x.dtype)
        y: Tensor = self.ep.combine(rows, got.plan, weighted=not self.fold_weights, bias=bias)
        return y

    def _activation(self) -> Any:
        """As ``Communicator.experts`` takes it, or None if that cannot describe these experts."""
        return by_name(self.activation)

    def _mlps(self, dtype: torch.dtype) -> GatedMlps:
        return GatedMlps(self.gate_up_proj.to(dtype), self.down_proj.to(dtype), self._activation())

    def _compute(self, got: Dispatched, dtype: torch.dtype) -> Tensor:
        """Run the experts on the dispatched rows, and apply the routing weights if folded."""
        factors = got.weights if self.fold_weights else None
        return self._mlps(dtype).run(got.x, got.counts, factors, spare=self.capacity is not None)

    def _no_tokens(self) -> tuple[Tensor, Tensor, Tensor]:
        """Empty arguments for ``forward``, with which this rank only runs other ranks' tokens."""
        slots = self.down_proj.new_empty(0, self.top_k)
        return self.down_proj.new_empty(0, self.hidden), slots.long(), slots

    def _dtype(self) -> torch.dtype:
        """The dtype of the GEMMs, in which the rows are also dispatched and combined."""
        kind = self.down_proj.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
        return self.down_proj.dtype

    def extra_repr(self) -> str:
        return (
            f"held={self.held}, num_experts={self.num_experts}, hidden={self.hidden}, "
            f"intermediate={self.intermediate}, top_k={self.top_k}, capacity={self.capacity}"
        )


def _is_fp8(matrices: Tensor) -> bool:
    return matrices.is_floating_point() and matrices.itemsize == 1


def refuse_fp8(operation: str, model: nn.Module) -> None:
    if any(_is_fp8(layer.down_proj) for layer in expert_layers(model).values()):
        raise UsageError(f"{operation}: {FP8_IS_FOR_INFERENCE}")


def require_default_placement(operation: str, ep: Communicator) -> None:
    if ep.placement is not None:
        raise UsageError(
            f"{operation}: the communicator has a placement table, but the weights lie in the "
            "default order; call set_placement(None)"
        )


def held_by(ep: Communicator) -> range:
    """The experts of this rank under the default placement."""
    each = -(-ep.num_experts // ep.world_size)
    return range(min(ep.rank * each, ep.num_experts), min((ep.rank + 1) * each, ep.num_experts))


def expert_layers(model: nn.Module) -> dict[str, Experts]:
    """The model's ``Experts`` modules by name, in the order in which they were registered."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Experts)}
