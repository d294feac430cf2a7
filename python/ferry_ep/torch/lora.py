"""PEFT's LoRA on sharded experts. This module imports PEFT."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from ferry_ep.errors import UsageError
from ferry_ep.rules import Rules
from ferry_ep.torch.sharded import Sharded, keep_part
from ferry_ep.torch.shards import Split


def _rules_that_carry(checksum: int) -> Rules:
    """Rules that change nothing, but fail the dispatch unless all ranks give the same checksum.

    Every dispatch compares ``max_tokens`` among the ranks, at no cost and even in a CUDA graph. No
    other field of its header is free. A value of 2^30 or more is beyond any batch, so limits none.
    """
    return Rules(max_tokens=1 << 30 | checksum >> 2)


def _carried_values_differ(error: UsageError) -> bool:
    """The C API reports a status and a text, so only the text tells which field differed.

    The ranks raise either way. This decides only whether the error is put in LoRA's terms.
    """
    return "tokens a rank" in str(error)


class ParamWrapper(Sharded, lora.ParamWrapper):  # type: ignore[misc]
    """PEFT's wrapper of one matrix, with the adapters of this rank's experts only.

    PEFT knows its wrappers by the class's name.
    """

    _sharded_adapters: dict[str, None]
    r: dict[str, int]
    lora_A: nn.ModuleDict
    get_base_layer: Callable[[], Any]
    get_param: Callable[[], Tensor]
    get_delta_factors: Callable[[str], tuple[Tensor, Tensor, float]]

    def _splits(self) -> dict[str, Split]:
        splits = {}
        # PEFT moves modules about while it is still making an adapter.
        for adapter in self._sharded_adapters:
            if adapter in self.lora_A:
                layer = self.get_base_layer()
                rank, experts = self.r[adapter], (layer.held, layer.num_experts)
                # A's rows run over [experts, rank], but B's columns over [rank, experts].
                splits[f"lora_A.{adapter}.weight"] = Split(*experts, width=rank)
                splits[f"lora_B.{adapter}.weight"] = Split(*experts, dim=1, runs=rank)
        return splits

    def update_layer(self, adapter_name: str, *args: Any, **options: Any) -> None:
        """Draw every expert's adapter first, so that a seed gives those of the unsharded model."""
        self._sharded_adapters.pop(adapter_name, None)
        self.num_experts = self.get_base_layer().num_experts
        try:
            super().update_layer(adapter_name, *args, **options)
        finally:
            self._keep_own_adapters()

    def _keep_own_adapters(self) -> None:
        known = self._splits()
        self._sharded_adapters = dict.fromkeys(self.lora_A)
        for name, split in self._splits().items():
            if name not in known:
                linear: Any = self.get_submodule(name.removesuffix(".weight"))
                keep_part(linear.weight, split)
                linear.out_features, linear.in_features = linear.weight.shape
        self.num_experts = len(self.get_base_layer().held)
        self._watch()

    def forward(self, *args: Any, **options: Any) -> Any:
        """A token meets the adapters that are on where its expert is, so all ranks' must agree."""
        wrapped: Any = self
        names = wrapped.merged_adapters or wrapped.active_adapters
        scales = {name: wrapped.scaling.get(name) for name in names if not wrapped.disable_adapters}
        layer = self.get_base_layer()
        layer._rules = _rules_that_carry(zlib.crc32(repr(scales).encode()))
        try:
            return lora.ParamWrapper.forward(self, *args, **options)
        except UsageError as error:
            if not _carried_values_differ(error):
                raise
            raise UsageError(
                "LoRA: the ranks have different adapters on, but serve each other's tokens. Call "
                "set_adapter and disable_adapter alike on every rank, and outside uneven_steps"
            ) from error
        finally:
            layer._rules = None

    def get_delta_weight(self, adapter_name: str, *_: Any, **__: Any) -> Tensor:
        """PEFT would take a rank's only expert for a linear layer, and so transpose gpt-oss's."""
        left, right, scaling = self.get_delta_factors(adapter_name)
        delta: Tensor = (left @ right * scaling).to(self.get_param().dtype)
        return delta


def require_adaptable(wrapper: nn.Module, experts: int, ranks: int) -> None:
    if not isinstance(wrapper, lora.ParamWrapper):
        raise UsageError(
            f"Ferry cannot tell how {type(wrapper).__name__} is split among the experts. Adapt "
            "them with LoRA's target_parameters, or leave them out of the targets"
        )
    if -(-experts // ranks) * (ranks - 1) >= experts:
        raise UsageError(
            f"LoRA needs an expert on every rank, but {experts} experts leave the last of {ranks} "
            "ranks with none. Spread them over fewer ranks"
        )


def adopt(wrapper: Any, layer: Any) -> None:
    """Make PEFT's wrapper, whole or still being made, shard its adapters as ``layer`` is."""
    require_adaptable(wrapper, layer.num_experts, layer.ep.world_size)
    if isinstance(wrapper, ParamWrapper):
        return
    wrapper.__class__ = ParamWrapper
    wrapper.ep, wrapper._sharded_adapters = layer.ep, {}
    wrapper._enrol()
    if "lora_A" in wrapper._modules:
        wrapper._keep_own_adapters()
