"""What SGLang needs beyond the name ``deep_ep``: sleep, errors, and the SMs that it sets aside."""

from __future__ import annotations

import functools

from ferry_ep_hooks import when_imported
from ferry_ep_hooks.replays import raise_if_stuck
from ferry_ep_hooks.sleep import set_asleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SETTLED_AT_IMPORT = (
    "sglang.srt.layers.moe.token_dispatcher.deepep",
    "sglang.srt.layers.moe.token_dispatcher.deepep_v2",
)


def install() -> None:
    when_imported("sglang.srt.layers.moe.token_dispatcher.deepep", _adapt_dispatcher)
    when_imported("sglang.srt.managers.scheduler_components.weight_updater", _adapt_updater)
    when_imported("sglang.srt.managers.scheduler_components.output_streamer", _adapt_streamer)


def _adapt_dispatcher(deepep: Any) -> None:
    def configure(_: type, buffer: Any) -> None:
        # SGLang gives DeepGEMM all SMs but `Buffer.num_sms`, and Ferry's default may be more.
        if deepep.is_tbo_enabled():
            buffer.set_num_sms(buffer.num_sms)

    deepep.DeepEPBuffer._configure_buffer = classmethod(configure)


def _buffers() -> list[Any]:
    from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPBuffer
    from sglang.srt.layers.moe.token_dispatcher.deepep_v2 import DeepEPv2Buffer

    made = (holder._state().buffer for holder in (DeepEPBuffer, DeepEPv2Buffer))
    return [buffer for buffer in made if buffer is not None]


def _adapt_streamer(module: Any) -> None:
    stream = module.SchedulerOutputStreamer.stream_output

    @functools.wraps(stream)
    def stream_unless_stuck(*args: Any, **keywords: Any) -> Any:
        raise_if_stuck(buffer.runtime for buffer in _buffers())
        return stream(*args, **keywords)

    module.SchedulerOutputStreamer.stream_output = stream_unless_stuck


def _then_follow_kv_cache(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(method)
    def call(updater: Any, request: Any) -> Any:
        from sglang.srt.runtime_context import is_control_broadcast_local

        reply = method(updater, request)
        # The ranks then take the request in different steps, and one that waited here for the
        # others would keep them from finishing theirs.
        if is_control_broadcast_local():
            return reply
        # The tags say what happened, where the request may have been refused or have been a repeat.
        released = updater.memory_saver_adapter.enabled and "kv_cache" in updater.offload_tags
        set_asleep(_buffers(), "sleep", released)
        return reply

    return call


def _adapt_updater(module: Any) -> None:
    kind = module.SchedulerWeightUpdaterManager
    kind.release_memory_occupation = _then_follow_kv_cache(kind.release_memory_occupation)
    kind.resume_memory_occupation = _then_follow_kv_cache(kind.resume_memory_occupation)
