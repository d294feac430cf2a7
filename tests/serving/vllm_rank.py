"""One rank of vLLM's own MoE layer with `--moe-backend ferry`, and a dense reference."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import vllm_on_cpu.worker  # noqa: F401 - it replaces vLLM's compiled operators
from ferry_ep_hooks import vllm_backend
from torch import Tensor
from torch.nn.functional import gelu, silu
from vllm import config, distributed
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.model_loader import reload
from vllm.plugins import load_general_plugins

EXPERTS, TOPK, HIDDEN, INNER = 8, 2, 256, 128
OF_GATE = {"silu": silu, "gelu": gelu, "gelu_tanh": lambda gate: gelu(gate, approximate="tanh")}
_numbers = itertools.count()


@contextlib.contextmanager
def engine(me: Any, tensor_parallel: int = 1, expert_parallel: bool = True) -> Iterator[None]:
    """vLLM's configuration and groups, with data parallelism over the remaining ranks."""
    load_general_plugins()
    parallel = config.ParallelConfig(
        tensor_parallel_size=tensor_parallel, enable_expert_parallel=expert_parallel
    )
    settings = config.VllmConfig(
        parallel_config=parallel, kernel_config=config.KernelConfig(moe_backend="ferry")
    )
    # vLLM would look for its own launcher's ports if it knew of data parallelism any sooner.
    parallel.distributed_executor_backend = "external_launcher"
    parallel.data_parallel_size = me.size // tensor_parallel
    parallel.data_parallel_rank = me.rank // tensor_parallel
    with config.set_current_vllm_config(settings):
        store = f"file://{me.folder}/vllm-{next(_numbers)}"
        distributed.init_distributed_environment(me.size, me.rank, store, me.rank, "gloo")
        distributed.initialize_model_parallel(tensor_parallel)
        try:
            yield
        finally:
            for ep in list(vllm_backend.communicators.values()):
                ep.close()
            vllm_backend.communicators.clear()
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def compressed_tensors_fp8(edge: int) -> CompressedTensorsConfig:
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "block", "block_structure": [edge, edge]},
        "input_activations": fp8 | {"strategy": "group", "group_size": edge, "dynamic": True},
    }
    stored = {"format": "float-quantized", "ignore": [], "config_groups": {"experts": group}}
    return CompressedTensorsConfig.from_config(stored)


class Gain(torch.nn.Module):
    """Stands for a shared expert, or for a tensor-parallel rank's part of one."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class Layer:
    """Every rank draws the same weights.

    `options` are those of `FusedMoEFactory`, and `skip_final_all_reduce`, which models set later.
    """

    def __init__(
        self, dtype: torch.dtype = torch.bfloat16, fp8: bool = False, **options: Any
    ) -> None:
        skip_final_all_reduce = options.pop("skip_final_all_reduce", False)
        if fp8:
            options["quant_config"] = Fp8Config(True, weight_block_size=[128, 128])
        sizes = {"num_experts": EXPERTS, "top_k": TOPK}
        sizes |= {"hidden_size": HIDDEN, "intermediate_size": INNER}
        self.options, self.dtype, self.fp8 = sizes | options, dtype, fp8
        self.draws = torch.Generator().manual_seed(0)
        self.moe = FusedMoEFactory(
            params_dtype=dtype,
            prefix=f"layers.{next(_numbers)}",
            custom_routing_function=lambda **_: (self.weights.clone(), self.ids.clone()),
            **self.options,
        )
        self.moe.moe_config.skip_final_all_reduce |= skip_final_all_reduce
        self.experts = self.moe.routed_experts
        reload.record_metadata_for_reloading(self.moe)
        self.load()
        self.experts.quant_method.process_weights_after_loading(self.experts)
        for ep in vllm_backend.communicators.values():
            ep._why_composed = ""  # The CPU has the fused layer's kernels too, for tests.

    def load(self) -> None:
        """Draw new weights, and give them to vLLM's loaders."""
        hidden, inner = self.options["hidden_size"], self.options["intermediate_size"]
        self.matrices, self.biases = {}, {}
        shapes = {"w1": (inner, hidden), "w3": (inner, hidden), "w2": (hidden, inner)}
        for expert, shard in itertools.product(range(self.options["num_experts"]), shapes):
            rows, columns = shapes[shard]
            matrix = (torch.randn(rows, columns, generator=self.draws) / 12).to(self.dtype)
            stored = {"weight": matrix}
            if self.fp8:
                blocks = -(-rows // 128), -(-columns // 128)
                scales = 2 ** (torch.rand(blocks, generator=self.draws) * 2 - 9)
                data = (matrix * 256).to(torch.float8_e4m3fn)
                stored = {"weight": data, "weight_scale_inv": scales}
                each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
                matrix = data.float() * each[:rows, :columns]
            self.matrices[expert, shard] = matrix.double()
            for kind, value in stored.items():
                name = f"{'w2' if shard == 'w2' else 'w13'}_{kind}"
                parameter = getattr(self.experts, name)
                parameter.weight_loader(parameter, value, name, shard, expert)

    def draw_biases(self) -> None:
        """In place, since only the models have loaders for them."""
        held = len(self.experts.w2_bias)
        for expert in range(self.options["num_experts"]):
            gate_up, down = (
                torch.randn(each.shape[1], generator=self.draws).to(self.dtype)
                for each in (self.experts.w13_bias, self.experts.w2_bias)
            )
            for shard, bias in zip(("w1", "w3", "w2"), (*gate_up.chunk(2), down), strict=True):
                self.biases[expert, shard] = bias.double()
            if expert // held == self.moe.moe_config.ep_rank:
                self.experts.w13_bias[expert % held] = gate_up
                self.experts.w2_bias[expert % held] = down

    def reverse_experts(self) -> Tensor:
        """Move each rank's experts in place, as EPLB does. Gives each expert's new id."""
        for each in self.experts.get_expert_weights():
            each.view(torch.uint8).copy_(each.view(torch.uint8).flip(0))
        ids = torch.arange(self.options["num_experts"], dtype=torch.int32)
        return ids.view(-1, self.experts.local_num_experts).flip(1).flatten()

    def reload(self) -> None:
        """As a trainer's update does."""
        reload.initialize_layerwise_reload(self.moe)
        self.load()
        reload.finalize_layerwise_reload(self.moe, None)

    def draw(self, tokens: int, seed: int) -> Tensor:
        """Gives tokens, and sets their `ids` and `weights`."""
        draws = torch.Generator().manual_seed(seed)
        scores = torch.rand(tokens, self.options["num_experts"], generator=draws)
        self.weights, ids = scores.topk(self.options["top_k"])
        self.ids = ids.int()
        return torch.randn(tokens, self.options["hidden_size"], generator=draws).to(self.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        with torch.inference_mode(), set_forward_context(None, config.get_current_vllm_config()):
            return self.moe(x.clone(), x.new_zeros(len(x), self.options["num_experts"]))

    def expected(self, x: Tensor) -> Tensor:
        y = torch.zeros(x.shape, dtype=torch.float64)
        for expert in range(self.options["num_experts"]):
            tokens, slots = (self.ids == expert).nonzero().T
            rows, weights = x[tokens].double(), self.weights[tokens, slots, None].double()
            if self.options.get("apply_router_weight_on_input"):
                rows, weights = rows * weights, 1

            def linear(rows: Tensor, shard: str, expert: int = expert) -> Tensor:
                return rows @ self.matrices[expert, shard].T + self.biases.get((expert, shard), 0)

            gate = OF_GATE[self.options.get("activation", "silu")](linear(rows, "w1"))
            y.index_add_(0, tokens, linear(gate * linear(rows, "w3"), "w2") * weights)
        return y

    def check(self, x: Tensor, expected: Tensor | None = None) -> None:
        y, expected = self(x), self.expected(x) if expected is None else expected
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        error = (y - expected).norm() / expected.norm().clamp(min=1e-9)
        assert error < (0.07 if "quant_config" in self.options else 0.01), error
