"""vLLM's CPU worker, with the all-to-all managers and the sleep of its GPU worker."""

import vllm.v1.worker.cpu.shm  # noqa: F401 - vLLM needs it first

# isort: split

import json
from types import SimpleNamespace

import torch
from ferry_ep_hooks import vllm_backend
from vllm.distributed import get_ep_group
from vllm.distributed.device_communicators import all2all
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll, deepep_v2
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.v1.worker import cpu_worker, gpu_worker

from vllm_on_cpu import experts, operators  # noqa: F401 - they install themselves

# vLLM binds these names only on a GPU.
all2all_utils.DeepEPHTPrepareAndFinalize = deepep_ht.DeepEPHTPrepareAndFinalize
all2all_utils.DeepEPLLPrepareAndFinalize = deepep_ll.DeepEPLLPrepareAndFinalize
all2all_utils.DeepEPV2PrepareAndFinalize = deepep_v2.DeepEPV2PrepareAndFinalize
all2all_utils.DEEPEP_QUANT_BLOCK_SHAPE = deepep_ll.DEEPEP_QUANT_BLOCK_SHAPE

layer_utils.check_cpu_sgl_kernel = lambda *_: False
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
torch.ops._C.init_cpu_memory_env = lambda *_: None
torch.cuda.is_current_stream_capturing = lambda: False
# vLLM wants a NUMA node for each rank, and free memory that no other process disturbs.
cpu_worker.get_worker_memory_nodes = lambda *_: [0]
torch.accelerator.get_memory_info = lambda *_: (1 << 30, 1 << 31)

MANAGERS = {
    "deepep_high_throughput": all2all.DeepEPHTAll2AllManager,
    "deepep_low_latency": all2all.DeepEPLLAll2AllManager,
    "deepep_v2": all2all.DeepEPV2All2AllManager,
    "passthrough": all2all.PassThroughAll2AllManager,
}


class Communicator(CpuCommunicator):
    def __init__(self, *args, **keywords):
        super().__init__(*args, **keywords)
        if self.use_all2all:
            self.all2all_manager = MANAGERS[self.all2all_backend](self.cpu_group)


class Worker(cpu_worker.CPUWorker):
    sleep, wake_up = gpu_worker.Worker.sleep, gpu_worker.Worker.wake_up
    sleep_mode_backend = SimpleNamespace(suspend=lambda _: None, resume=lambda _: None)

    def load_model(self, *args, **keywords):
        super().load_model(*args, **keywords)
        for ep in vllm_backend.communicators.values():
            ep._why_composed = ""  # The CPU has the fused layer's kernels too, for tests.

    def describe_buffer(self):
        manager = getattr(get_ep_group().device_communicator, "all2all_manager", None)
        if layers := list(vllm_backend.communicators.values()):
            (buffer,) = (ep,) = layers
        else:
            (buffer,) = manager.handle_cache._cache.values()
            ep = buffer.runtime
        return json.dumps(
            {
                "manager": type(manager).__name__,
                "module": type(buffer).__module__,
                "ranks": ep.world_size,
                "timeout": ep.timeout,
                "asleep": ep.info.asleep,
                "layer": ep.info.layer,
            }
        )
