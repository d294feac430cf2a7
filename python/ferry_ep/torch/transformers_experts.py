"""Converts transformers' expert modules, in their various forms, into sharded ``Experts``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ferry_ep.communicator import Communicator
from ferry_ep.operators.experts import GatedMlps, by_name, may_be_trained, on_used_rows
from ferry_ep.operators.grouped import grouped_linear
from ferry_ep.results import Dispatched
from ferry_ep.torch.experts import Experts
from ferry_ep.torch.mixins import mix_in
from ferry_ep.torch.shards import Split, is_dtensor

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class DeclaredExperts(Experts):
    """Experts whose form is given by the flags of transformers' ``use_experts_implementation``.

    This class is mixed into the model's own expert class, whose gate and norm it calls.
    """

    _nested: tuple[str, ...]
    _std: float
    has_gate = True
    has_bias: bool
    is_transposed: bool
    gate_up_proj_bias: Tensor
    down_proj_bias: Tensor
    act_fn: Any
    _apply_gate: Any
    _apply_post_expert_norm: Any

    def _splits(self) -> dict[str, Split]:
        return super()._splits() | dict.fromkeys(self._nested, Split(self.held, self.num_experts))

    def reset_parameters(self, *, std: float | None = None) -> None:
        """Initialize as transformers does: normal matrices, zero biases, and norms of one."""
        if self._has_values():
            for name, weight in zip(self._splits(), self._shards(), strict=True):
                weight.fill_(name in self._nested)
        super().reset_parameters(std=self._std if std is None else std)

    def _activation(self) -> Any:
        return activation_of(self)

    def _mlps(self, dtype: torch.dtype) -> GatedMlps:
        return mlps_of(self, dtype)

    def _linear(self, name: str, rows: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
        bias = getattr(self, f"{name}_bias").to(dtype) if self.has_bias else None
        weight = getattr(self, name).to(dtype)
        return grouped_linear(
            rows.to(dtype), weight, counts, bias=bias, transposed=self.is_transposed
        )

    def _activate(self, how: Callable[[Tensor], Tensor], rows: Tensor, counts: Tensor) -> Tensor:
        if self.capacity is not None and may_be_trained(getattr(self, "act_fn", "swiglu")):
            return on_used_rows(how, rows, counts)
        return how(rows)

    def _compute(self, got: Dispatched, dtype: torch.dtype) -> Tensor:
        assert isinstance(got.x, Tensor)
        assert got.weights is not None
        name, how = (
            ("gate_up_proj", self._apply_gate) if self.has_gate else ("up_proj", self.act_fn)
        )
        inner = self._activate(how, self._linear(name, got.x, got.counts, dtype), got.counts)
        if self.fold_weights:
            inner = inner * got.weights.unsqueeze(1)
        rows = self._linear("down_proj", inner, got.counts, dtype)
        if not (_has_norm(self) and self.held):
            return rows
        numbers = torch.arange(rows.shape[0], device=rows.device)
        local_experts = torch.searchsorted(got.counts.cumsum(0), numbers, right=True)
        # Rows past the last expert's are uninitialized, and must not reach the norm's gradient.
        used = local_experts < len(self.held)
        normed: Tensor = self._apply_post_expert_norm(
            rows.where(used.unsqueeze(1), 0), local_experts.where(used, 0)
        )
        return normed.to(dtype)


class Llama4Experts(DeclaredExperts):
    """Llama 4's experts, whose routing weight scales an expert's input and not its output."""

    has_bias, is_transposed = False, True

    def _compute(self, got: Dispatched, dtype: torch.dtype) -> Tensor:
        assert isinstance(got.x, Tensor)
        assert got.weights is not None
        rows = got.x * got.weights.unsqueeze(1)
        both = self._linear("gate_up_proj", rows, got.counts, dtype)
        inner = self._activate(self._gated, both, got.counts)
        return self._linear("down_proj", inner, got.counts, dtype)

    def _gated(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=1)
        inner: Tensor = self.act_fn(gate) * up
        return inner


class Llama4Block(nn.Module):
    """Replaces Llama 4's MoE block, which gives every expert every token and no routing."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        chosen = logits.topk(self.top_k).indices
        return self.shared_expert(x) + self.experts(x, chosen, scores.gather(1, chosen)), logits


def _is_llama4(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def _has_norm(module: nn.Module) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def activation_of(module: Any) -> Any:
    """The activation of experts that have the form of ``Communicator.experts``, or else None."""
    gate = getattr(type(module), "_apply_gate", None)
    if getattr(gate, "__name__", "") != "_default_apply_gate" or "_apply_gate" in module.__dict__:
        return None
    plain = module.has_gate and not (module.is_transposed or _has_norm(module))
    return by_name(module.act_fn) if plain and getattr(module, "is_concatenated", True) else None


def mlps_of(module: Any, dtype: torch.dtype) -> GatedMlps:
    """For experts that have an ``activation_of``."""
    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else ()
    return GatedMlps(
        module.gate_up_proj.to(dtype),
        module.down_proj.to(dtype),
        activation_of(module),
        *(bias.to(dtype) for bias in biases),
    )


def _top_k(module: nn.Module, block: nn.Module) -> int | None:
    """Find the layer's top-k, on its router if possible, since configs have many names for it.

    Gemma 4's router does not store it, so the config is the fallback.
    """
    config = getattr(module, "config", None)
    found = (
        *(getattr(each, "top_k", None) for each in block.modules()),
        *(getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts")),
    )
    return next((value for value in found if isinstance(value, int)), None)


def by_expert(module: Any) -> dict[str, nn.Parameter]:
    """The parameters with a slice for each expert.

    That leaves out a norm that all experts share.
    """
    count = len(module.down_proj)
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if parameter.ndim > 1 and len(parameter) == count
    }


def why_unsupported(module: Any, block: nn.Module) -> str | None:
    """Say why these experts cannot be sharded, or return None if they can."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return "has a module for each expert, as in transformers 4 and in remote code"
    if not (hasattr(module, "is_transposed") or _is_llama4(module)):
        return "does not state its form by use_experts_implementation"
    first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    suffixes = ("", "_bias") if getattr(module, "has_bias", False) else ("",)
    wanted = sorted(matrix + suffix for matrix in (first, "down_proj") for suffix in suffixes)
    names = sorted(name for name in module.state_dict() if "." not in name)
    if any("scale" in name or "blocks" in name for name in names):
        return "is quantised. Load the checkpoint with ferry_ep.torch.from_pretrained instead"
    if names != wanted:
        return f"has the tensors {', '.join(names) or 'none'}, not just {', '.join(wanted)}"
    if module.down_proj.dtype not in _DTYPES:
        return f"is {module.down_proj.dtype}, not bf16, fp16 or fp32"
    if is_dtensor(module.down_proj):
        return "has been sharded by something else. Call shard_experts before fully_shard"
    if _top_k(module, block) is None:
        return "has no router with a top_k beside it"
    return None


def convert(
    module: Any,
    block: nn.Module,
    ep: Communicator,
    capacity: int | None,
    fold_weights: bool,
    std: float,
) -> None:
    """Turn a module whose remote experts have been dropped into an ``Experts``, in place."""
    top_k = _top_k(module, block)
    module._nested = tuple(name for name in by_expert(module) if "." in name)
    if _is_llama4(module):
        mix_in(Llama4Experts, module)
        mix_in(Llama4Block, block)
        fold_weights = True
        vars(block).pop("forward", None)
    else:
        mix_in(DeclaredExperts, module)
        # The routing weights cannot move ahead of the second GEMM if a bias or a norm follows it.
        fold_weights = fold_weights and not (module.has_bias or _has_norm(module))
    # A ``forward`` set on the instance, such as accelerate's hook, would call the unsharded class's
    # method.
    vars(module).pop("forward", None)
    module._attach(ep, top_k, capacity, fold_weights)
    sizes = module.down_proj.shape[1:]
    module.hidden, module.intermediate = sizes[::-1] if module.is_transposed else sizes
    module._std = std
    module._enrol()
    module._accept_weights()
