"""vLLM's experts on ``Communicator.experts``. ``ferry_ep_hooks.vllm_backend`` registers them."""

from __future__ import annotations

import weakref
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
_SCALES_AND_BIASES = ("w1_scale", "w2_scale", "w1_bias", "w2_bias")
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


def _why_not_spread(config: Any) -> str | None:
    """Each rank needs tokens of its own, and an equal share of whole experts."""
    parallel, ranks = config.moe_parallel_config, get_ep_group().world_size
    remedies = [] if parallel.use_ep else ["--enable-expert-parallel"]
    if parallel.dp_size == 1:
        remedies.append("--data-parallel-size in place of --tensor-parallel-size")
    if parallel.tp_size > 1:
        return f"each rank has a part of every expert. Use {', and '.join(remedies)}"
    if parallel.ep_size != ranks:
        return f"the model spreads a layer's experts over {parallel.ep_size} of {ranks} ranks"
    if ranks > 1 and not parallel.use_all2all_kernels:
        return f"all ranks have the same tokens. Use {remedies[0]}"
    if config.num_experts % ranks != 0:
        return f"{config.num_experts} experts cannot be divided equally among {ranks} ranks"
    return None


class FerryExperts(modular_kernel.FusedMoEExpertsModular):  # type: ignore[misc]
    """Is given this rank's own tokens, and gives their whole sums."""

    expects_unquantized_inputs = True
    activation_format = staticmethod(lambda: modular_kernel.FusedMoEActivationFormat.Standard)
    _supports_current_device = staticmethod(lambda: True)
    _supports_no_act_and_mul = staticmethod(lambda: False)
    _supports_quant_scheme = staticmethod(lambda *keys: keys in _SCHEMES)
    _supports_activation = staticmethod(lambda kind: kind.value in _ACTIVATIONS)
    _supports_expert_bias = staticmethod(lambda: True)
    _supports_parallel_config = staticmethod(lambda _: True)  # `is_supported_config` checks it.

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        # For compressed-tensors, vLLM names the scheme of 128 x 128 whatever the blocks are.
        if self.block_shape is not None and list(self.block_shape) != [128, 128]:
            raise UsageError(
                f"--moe-backend {NAME} takes FP8 in blocks of 128 x 128, but this model's are "
                f"{self.block_shape[0]} x {self.block_shape[1]}"
            )
        self._ep = _communicator(moe_config)
        self._checked = False
        self._layer: Any = None
        self._names: dict[str, str] = {}
        """The layer's name for each of ``_SCALES_AND_BIASES`` that is its parameter."""

    @staticmethod
    def is_supported_config(kind: Any, config: Any, weight_key: Any, *rest: Any) -> Any:
        """vLLM asks before it loads any weights, and stops with the reason."""
        if reason := _why_not_spread(config):
            return False, reason
        if weight_key == quant_utils.kFp8Static128BlockSym and config.in_dtype != torch.bfloat16:
            return False, "its FP8 experts need --dtype bfloat16"
        return modular_kernel.FusedMoEExperts.is_supported_config(kind, config, weight_key, *rest)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Find the layer's own scales and biases, which ``apply`` reads by name.

        After a reload, ``quant_config`` keeps the temporary tensors that vLLM has copied into the
        layer. Those miss any later change, as when EPLB moves an expert.
        """
        self._layer = weakref.proxy(layer)
        self._names = {
            field: name
            for field in _SCALES_AND_BIASES
            for name, parameter in layer.named_parameters(recurse=False)
            if parameter is getattr(self, field)
        }

    def _current(self, field: str) -> Any:
        name = self._names.get(field)
        return getattr(self, field) if name is None else getattr(self._layer, name)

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
        w1_scale, w2_scale, w1_bias, w2_bias = map(self._current, _SCALES_AND_BIASES)
        y = ep.experts(
            x,
            topk_ids,
            topk_weights,
            w1 if w1_scale is None else (w1, w1_scale),
            w2 if w2_scale is None else (w2, w2_scale),
            activation=_ACTIVATIONS[activation.value],
            gate_up_bias=w1_bias,
            down_bias=w2_bias,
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
