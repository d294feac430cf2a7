"""What vLLM needs beyond the name ``deep_ep``: a way past NCCL's checks, sleep, and errors."""

from __future__ import annotations

import functools
import importlib
import sys

from ferry_ep_hooks import vllm_backend, when_imported
from ferry_ep_hooks.replays import raise_if_stuck
from ferry_ep_hooks.sleep import set_asleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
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


def _buffers_of(manager: Any) -> list[Any]:
    return list(manager.handle_cache._cache.values())


def _set_asleep(manager: Any, reason: str, asleep: bool) -> None:
    set_asleep(_buffers_of(manager), reason, asleep)


def _adapt_managers(all2all: Any) -> None:
    all2all.DeepEPV2All2AllManager._check_gin_support = lambda self, group: None
    for kind in (all2all.DeepEPAll2AllManagerBase, all2all.DeepEPV2All2AllManager):
        kind.ferry_buffers = _buffers_of
        kind.checkpoint_prepare = functools.partialmethod(_set_asleep, "checkpoint", True)
        kind.checkpoint_restore = functools.partialmethod(_set_asleep, "checkpoint", False)
    of_layers = all2all.PassThroughAll2AllManager
    of_layers.checkpoint_prepare = lambda _: vllm_backend.set_layers_asleep("checkpoint", True)
    of_layers.checkpoint_restore = lambda _: vllm_backend.set_layers_asleep("checkpoint", False)


def _buffers() -> list[Any]:
    from vllm.distributed import parallel_state

    found: list[Any] = []
    parallel_state._apply_to_device_comms(
        lambda each: found.extend(getattr(each.all2all_manager, "ferry_buffers", list)())
    )
    return found


def _then_check(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def checked(*args: Any, **keywords: Any) -> Any:
        output = step(*args, **keywords)
        if hasattr(output, "get_output"):
            _check_later(output.__class__)
        elif output is not None:
            runtimes = [buffer.runtime for buffer in _buffers()]
            raise_if_stuck([*runtimes, *vllm_backend.communicators.values()])
        return output

    return checked


@functools.cache
def _check_later(kind: Any) -> None:
    """An asynchronous output waits for the device only in its ``get_output``."""
    kind.get_output = _then_check(kind.get_output)


def _adapt_worker(gpu_worker: Any) -> None:
    """The worker calls its communicators' ``suspend`` only under an experimental flag of NCCL's."""
    worker = gpu_worker.Worker
    sleep, wake_up = worker.sleep, worker.wake_up

    def tell_managers(asleep: bool) -> None:
        set_asleep(_buffers(), "sleep", asleep)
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

    worker.sleep, worker.wake_up = sleep_with_ferry, wake_up_with_ferry
    worker.execute_model = _then_check(worker.execute_model)
    worker.sample_tokens = _then_check(worker.sample_tokens)
