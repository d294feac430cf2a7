"""vLLM's expert kernels, and the Triton kernels of its V2 back end, in torch."""

import torch
from torch.nn.functional import silu
from vllm.model_executor.layers.fused_moe import modular_kernel, topk_weight_and_reduce
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_v2

Format = modular_kernel.FusedMoEActivationFormat


def mlp(x, w1, w2):
    gate, up = (x @ w1.T).chunk(2, -1)
    return (silu(gate) * up) @ w2.T


class Experts(modular_kernel.FusedMoEExpertsModular):
    """For rows that carry their ids."""

    activation_format = staticmethod(lambda: Format.PaddedStandard)
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda *_: True)
    _supports_quant_scheme = _supports_activation = staticmethod(lambda *_: True)
    _supports_parallel_config = staticmethod(lambda *_: True)

    def workspace_shapes(self, rows, width, hidden, *_, **__):
        return (0,), (0,), (rows, hidden)

    def workspace_dtype(self, dtype):
        # vLLM's own finalize step refuses any other type for these two.
        backend = self.moe_config.moe_parallel_config.all2all_backend
        return dtype if backend == "deepep_low_latency" else torch.bfloat16

    def finalize_weight_and_reduce_impl(self):
        return topk_weight_and_reduce.TopKWeightAndReduceNoOP()

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
        local = torch.where(topk_ids < 0, -1, expert_map[topk_ids.long()])
        total = torch.zeros(hidden_states.shape)
        for e in range(len(w1)):
            rows, slots = (local == e).nonzero(as_tuple=True)
            y = mlp(hidden_states[rows], w1[e], w2[e])
            total.index_add_(0, rows, y * topk_weights[rows, slots, None])
        output.copy_(total)


class BatchedExperts(Experts):
    """For the low-latency layout."""

    activation_format = staticmethod(lambda: Format.BatchedExperts)

    def workspace_shapes(self, rows, width, hidden, topk, experts, local_experts, *_, **__):
        return (0,), (0,), (local_experts, self.max_num_tokens * self.num_dispatchers, hidden)

    def finalize_weight_and_reduce_impl(self):
        return topk_weight_and_reduce.TopKWeightAndReduceDelegate()

    def apply(self, output, hidden_states, w1, w2, expert_tokens_meta, **_):
        for e, count in enumerate(expert_tokens_meta.expert_num_tokens.tolist()):
            output[e, :count] = mlp(hidden_states[e, :count], w1[e], w2[e])


def make_ids_global(ids, ends, first_expert, num_experts):
    received = (ids >= 0) & (torch.arange(len(ids)) < ends[-1])[:, None]
    return ids.copy_(torch.where(received, ids + first_expert, -1))


unquantized.backend_to_kernel_cls = lambda _: [Experts, BatchedExperts]
deepep_v2._globalize_recv_topk_idx = make_ids_global
