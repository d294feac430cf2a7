"""One rank of SGLang's dispatchers, with torch in place of its expert kernels."""

import contextlib
import functools
import gc
import os
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from engines import OFFLINE
from support.deepep import gloo

EXPERTS, TOPK, HIDDEN = 8, 3, 512


def _no_gpu():
    """Told of none, SGLang loads no compiled kernels, and allows every overlap on any GPU."""
    return patch.object(torch.cuda, "is_available", lambda: False)


@functools.cache
def load():
    os.environ.update(OFFLINE)
    with patch.dict(os.environ, FERRY_DEEP_EP="1"), _no_gpu():
        from sglang.srt.plugins import load_plugins

        load_plugins()

        from sglang.srt import runtime_context
        from sglang.srt.batch_overlap import single_batch_overlap, two_batch_overlap
        from sglang.srt.layers import deep_gemm_wrapper, dp_attention
        from sglang.srt.layers.moe import topk, utils
        from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2
        from sglang.srt.managers import io_struct
        from sglang.srt.managers.scheduler_components import output_streamer, weight_updater

    return SimpleNamespace(
        context=runtime_context,
        single_batch=single_batch_overlap,
        two_batch=two_batch_overlap,
        gemm=deep_gemm_wrapper,
        set_prefill=dp_attention.set_is_extend_in_batch,
        TopK=topk.StandardTopKOutput,
        moe=utils,
        v1=deepep,
        v2=deepep_v2,
        requests=io_struct,
        streamer=output_streamer,
        updater=weight_updater,
    )


def _without_streams():
    gpu = SimpleNamespace(multi_processor_count=132)
    return [
        patch.object(torch, "get_device_module", Mock()),
        patch.multiple(
            torch.cuda,
            get_device_properties=lambda *_, **__: gpu,
            Event=Mock,
            Stream=Mock,
            stream=contextlib.nullcontext,
        ),
    ]


@contextlib.contextmanager
def engine(me, **flags):
    """Gives SGLang's modules, set up as by these server flags."""
    sgl = load()
    flags = {"moe_a2a_backend": "deepep", "deepep_dispatcher_output_dtype": "bf16"} | flags
    with contextlib.ExitStack() as stack:
        for manager in (
            gloo(me),
            patch.dict(os.environ, FERRY_DEVICE=me.device, FERRY_TIMEOUT=str(me.timeout)),
            patch.object(sgl.gemm, "ENABLE_JIT_DEEPGEMM", True),
            patch.object(sgl.v1, "_is_mnnvl_fabric_supported", lambda: False),
            patch.object(sgl.v1.DeepEPConfig, "_instance", None),
            patch.object(sgl.v1.Buffer, "num_sms", sgl.v1.Buffer.num_sms),
            *([] if me.cuda else _without_streams()),
        ):
            stack.enter_context(manager)
        with _no_gpu():
            stack.enter_context(sgl.context.get_context().override_server_args(**flags))
            sgl.moe.initialize_moe_config()
        yield sgl
        me.synchronize()
        for holder in (sgl.v1.DeepEPBuffer, sgl.v2.DeepEPv2Buffer):
            if buffer := holder._state().buffer:
                buffer.runtime.check()
        me.barrier()
        sgl.context.get_resources().buffers.clear()
        gc.collect()


def _layer(me):
    return {
        "group": torch.distributed.group.WORLD,
        "router_topk": TOPK,
        "num_experts": EXPERTS,
        "num_local_experts": EXPERTS // me.size,
        "hidden_size": HIDDEN,
        "params_dtype": torch.bfloat16,
    }


def v1_dispatcher(me, sgl, mode="auto"):
    return sgl.two_batch.MaybeTboDeepEPDispatcher(
        **_layer(me), deepep_mode=sgl.moe.DeepEPMode(mode), async_finish=True, return_recv_hook=True
    )


def v2_dispatcher(me, sgl):
    return sgl.v2.DeepEPv2Dispatcher(**_layer(me), use_fp8_dispatch=False)


def gains(me, own=False):
    """Each expert multiplies each channel by a number of its own."""
    values = torch.rand(EXPERTS, HIDDEN, generator=torch.Generator().manual_seed(0)) + 0.5
    return (values.chunk(me.size)[me.rank] if own else values).to(me.device)


class Batch:
    def __init__(self, me, sgl, tokens, exact_in_nvfp4=False):
        random = torch.Generator().manual_seed(me.seed() * me.size + me.rank)
        x = torch.rand(tokens, HIDDEN, generator=random) + 0.5
        if exact_in_nvfp4:
            blocks = torch.randint(1, 5, (tokens, HIDDEN // 16, 16), generator=random)
            blocks[..., 0] = 6
            x = (blocks << torch.randint(4, (tokens, HIDDEN // 16, 1), generator=random)).flatten(1)
        weights, ids = torch.rand(tokens, EXPERTS, generator=random).topk(TOPK)
        ids[1::5, -1] = -1
        self.x, ids, weights = (each.to(me.device) for each in (x.bfloat16(), ids, weights))
        self.routing = sgl.TopK(weights, ids.int(), None)
        self.inputs = {"hidden_states": self.x, "topk_output": self.routing}
        self.dense = self.x * mix(gains(me), ids, weights)

    def check(self, y, tolerance=0.02):
        torch.testing.assert_close(y.float(), self.dense, rtol=tolerance, atol=0)


def mix(gain, ids, weights):
    return torch.where(ids[..., None] >= 0, gain[ids] * weights[..., None], 0).sum(1)


def v1_experts(own_gains, received):
    """Gives the input of the combine."""
    x, scales = received.hidden_states.float(), received.hidden_states_scale
    if scales is not None:
        x = x * scales.repeat_interleave(128, -1)
    if received.format.is_deepep_normal():
        y = x * mix(own_gains, received.topk_ids, received.topk_weights)
    else:
        y = x * own_gains[:, None]
    return y.bfloat16().contiguous(), received.topk_ids, received.topk_weights


def from_nvfp4(packed, tiled_scales):
    """Takes `[experts, rows, hidden / 2]`, and scales in the tiles that FlashInfer reads."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=packed.device)
    codes = torch.stack([packed & 7, packed >> 4 & 7], -1).flatten(2).long()
    scales = tiled_scales.view(torch.float8_e4m3fn).permute(5, 2, 1, 0, 4, 3).float()
    return values[codes] * scales.reshape(*packed.shape[:2], -1).repeat_interleave(16, -1)


def v2_experts(sgl, own_gains, received):
    x, weights = received.hidden_states.float(), received.topk_weights
    if received.is_expanded:
        rows = torch.arange(len(x), device=x.device)
        ends = received.psum_num_recv_tokens_per_expert
        expert = (rows[:, None] >= ends[None, :-1]).sum(1)
        y = x * own_gains[expert] * weights[:, None]
    else:
        y = x * mix(own_gains, received.topk_ids, weights)
    return sgl.v2.DeepEPv2CombineInput(y.bfloat16(), None if received.is_expanded else weights)
