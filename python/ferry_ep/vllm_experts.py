"""vLLM's experts on ``Communicator.experts``. ``ferry_ep_hooks.vllm_backend`` registers them."""

from __future__ import annotations

from typing import Any

import torch
from ferry_ep_hooks.vllm_backend import NAME, communicators
from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe import modular_kernel, topk_weight_and_reduce
from vllm.model_executor.layers.quantization.utils import quant_utils

from ferry_ep.activations import Activation
from ferry_ep.communicator import Communicator
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import is_capturing

_ACTIVATIONS: dict[str, Activation] = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
_MOST_SMALL_BATCH = 1024
_SCHEMES = ((None, None), (quant_utils.kFp8Static128BlockSym, quant_utils.kFp8Dynamic128Sym))


def _communicator(config: Any) -> Communicator:
    """Layers with as many experts share one."""
    key = group, experts = get_ep_group().cpu_group, config.num_experts
    ep: Communicator | None = communicators.get(key)
    if ep is None:
        # A graph keeps whatever it takes of the heap, which the prefills need. Small batches take
        # none of it.
        small_batch = min(config.max_capture_size or 0, _MOST_SMALL_BATCH) or None
        ep = Communicator(group, experts, config.device, small_batch=small_batch)
        communicators[key] = ep
    return ep


class FerryExperts(modular_kernel.FusedMoEExpertsModular):  # type: ignore[misc]
    """Is given this rank's own tokens, and gives their whole sums."""

    expects_unquantized_inputs = True
    activation_format = staticmethod(lambda: modular_kernel.FusedMoEActivationFormat.Standard)
    _supports_current_device = staticmethod(lambda: True)
    _supports_no_act_and_mul = staticmethod(lambda: False)
    _supports_quant_scheme = staticmethod(lambda *keys: keys in _SCHEMES)
    _supports_activation = staticmethod(lambda kind: kind.value in _ACTIVATIONS)
    _supports_expert_bias = staticmethod(lambda: True)

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        if moe_config.num_experts % moe_config.ep_size != 0:
            raise UsageError(
                f"--moe-backend {NAME} needs as many experts on each rank, but there are "
                f"{moe_config.num_experts} for {moe_config.ep_size} ranks"
            )
        self._ep = _communicator(moe_config)
        self._checked = False

    @staticmethod
    def _supports_parallel_config(parallel: Any) -> bool:
        """Otherwise the ranks have the same tokens, or a part of every expert."""
        alone = parallel.tp_size == parallel.ep_size == 1
        return bool(alone or parallel.use_all2all_kernels)

    def workspace_shapes(self, tokens: int, _: int, hidden: int, *__: Any) -> tuple[Any, ...]:
        return (0,), (0,), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return topk_weight_and_reduce.TopKWeightAndReduceNoOP()

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        x, ep = hidden_states, self._ep
        if not self._checked:
            self._check(expert_map)
        if apply_router_weight_on_input:  # vLLM does so only with one slot for each token.
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        # vLLM pads all ranks to the same number of tokens when it uses a graph.
        most_rows = ep.world_size * len(x) * topk_ids.shape[1]
        in_fp8 = self.w1_scale is not None
        y = ep.experts(
            x,
            topk_ids,
            topk_weights,
            (w1, self.w1_scale) if in_fp8 else w1,
            (w2, self.w2_scale) if in_fp8 else w2,
            activation=_ACTIVATIONS[activation.value],
            gate_up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            capacity=most_rows if is_capturing(x.device) else None,
        )
        output.copy_(y)

    def _check(self, expert_map: Tensor | None) -> None:
        """vLLM runs a layer eagerly before it captures it, so the host can wait here."""
        if self.activation_config.clamp_limit is not None or self.post_gemm2_hook is not None:
            raise UsageError(f"--moe-backend {NAME} lacks the clamp or the norm of these experts")
        held = self._ep.local_experts
        first, local = self._ep.rank * held, list(range(held))
        if expert_map is not None and expert_map[first : first + held].tolist() != local:
            raise UsageError(f"--moe-backend {NAME} needs vLLM's linear placement of the experts")
        self._checked = True
