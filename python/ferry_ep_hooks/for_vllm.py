"""What vLLM needs beyond the name ``deep_ep``: a way past its checks of NCCL, and sleep."""

from __future__ import annotations

import functools
import importlib
import sys

from ferry_ep_hooks import vllm_backend, when_imported
from ferry_ep_hooks.sleep import set_asleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    vllm_backend.install()
    when_imported("vllm.utils.import_utils", _offer_v2)
    when_imported("vllm.distributed.device_communicators.all2all", _adapt_managers)
    when_imported("vllm.v1.worker.gpu_worker", _adapt_worker)
    # This module looks for DeepEP as it is imported, which `from vllm import LLM` does.
    if backends := sys.modules.get("vllm.model_executor.layers.fused_moe.all2all_utils"):
        importlib.reload(backends)


def _offer_v2(import_utils: Any) -> None:
    """DeepEP's V2 needs a recent NCCL. Ferry's needs none."""
    import_utils.deep_ep_v2_unavailable_reason = lambda: None
    import_utils._has_module.cache_clear()  # It may have found that there is no deep_ep.


def _set_asleep(manager: Any, reason: str, asleep: bool) -> None:
    set_asleep(list(manager.handle_cache._cache.values()), reason, asleep)


def _adapt_managers(all2all: Any) -> None:
    all2all.DeepEPV2All2AllManager._check_gin_support = lambda self, group: None
    for kind in (all2all.DeepEPAll2AllManagerBase, all2all.DeepEPV2All2AllManager):
        kind.ferry_set_asleep = _set_asleep
        kind.checkpoint_prepare = functools.partialmethod(_set_asleep, "checkpoint", True)
        kind.checkpoint_restore = functools.partialmethod(_set_asleep, "checkpoint", False)
    of_layers = all2all.PassThroughAll2AllManager
    of_layers.checkpoint_prepare = lambda _: vllm_backend.set_layers_asleep("checkpoint", True)
    of_layers.checkpoint_restore = lambda _: vllm_backend.set_layers_asleep("checkpoint", False)


def _adapt_worker(gpu_worker: Any) -> None:
    """The worker calls its communicators' ``suspend`` only under an experimental flag of NCCL's."""
    from vllm.distributed import parallel_state

    sleep, wake_up = gpu_worker.Worker.sleep, gpu_worker.Worker.wake_up

    def tell_managers(asleep: bool) -> None:
        def tell(communicator: Any) -> None:
            if hasattr(manager := communicator.all2all_manager, "ferry_set_asleep"):
                manager.ferry_set_asleep("sleep", asleep)

        parallel_state._apply_to_device_comms(tell)
        vllm_backend.set_layers_asleep("sleep", asleep)

    @functools.wraps(sleep)
    def sleep_with_ferry(self: Any, *args: Any, **keywords: Any) -> None:
        tell_managers(True)
        sleep(self, *args, **keywords)

    @functools.wraps(wake_up)
    def wake_up_with_ferry(self: Any, tags: list[str] | None = None) -> None:
        wake_up(self, tags)
        # A trainer wakes the weights alone while it sends new ones, and needs the room meanwhile.
        if tags is None or "kv_cache" in tags:
            tell_managers(False)

    gpu_worker.Worker.sleep, gpu_worker.Worker.wake_up = sleep_with_ferry, wake_up_with_ferry
