"""`deep_ep.Buffer`: NVFP4 and MXFP8, with the keywords and the shapes of vLLM and SGLang."""

import numpy as np
import pytest
from ferry_ep import UsageError, reference
from support import data
from support.data import assert_same
from support.deepep import low_latency_buffer
from support.graphs import capture, needs_torchs_cache
from support.worlds import ONE_CUDA, TORCH, on_ranks

MOST, EXPERTS, TOPK, HIDDEN = 70, 4, 2, 320


class Batch:
    """The whole group's inputs. The first expert gets more rows than a tile of scales has."""

    def __init__(self, me, tokens=(MOST, MOST - 3)):
        self.me, rng = me, np.random.default_rng(me.seed())
        self.x = [rng.standard_normal((n, HIDDEN)).astype("bfloat16") for n in tokens]
        self.ids = [data.routing(rng, "distinct", n, TOPK, EXPERTS - 1) + 1 for n in tokens]
        for ids in self.ids:
            ids[:, 1] = 0
        self.route = reference.route(self.ids, EXPERTS, me.rank, layout="masked", capacity=2 * MOST)
        self.routing = me.put(self.ids[me.rank]), MOST, EXPERTS

    def quantized(self, mode, global_scale=None):
        return list(zip(*(reference.quantize(x, mode, global_scale) for x in self.x), strict=True))

    def check(self, found, by_rank, name):
        assert_same(found, reference.dispatch(by_rank, self.route), name, self.route.defined)

    def check_tiles(self, scales, by_rank):
        """FlashInfer reads `(m32, m4, rm, k4, rk, l)`, laid out as `(l, rm, rk, m32, m4, k4)`."""
        assert scales.shape == (32, 4, 2, 4, HIDDEN // 64, 2)
        in_memory = scales.permute(5, 2, 4, 0, 1, 3)
        assert in_memory.is_contiguous()
        by_row = self.me.get(in_memory).transpose(0, 1, 4, 3, 2, 5).reshape(2, 256, HIDDEN // 16)
        self.check(by_row[:, : 2 * MOST], by_rank, "scales")

    def check_nvfp4(self, rows, global_scale):
        packed, scales = self.quantized("nvfp4", global_scale)
        assert rows[0].shape == (2 * MOST, HIDDEN // 2, 2)
        assert rows[0].permute(2, 0, 1).is_contiguous()
        self.check(self.me.get(rows[0].permute(2, 0, 1)), packed, "x")
        self.check_tiles(rows[1], scales)

    def check_combine(self, buffer, handle):
        """The experts return full-width rows, here those that were sent."""
        me, x = self.me, self.x[self.me.rank]
        weights = me.put(np.ones((len(x), TOPK), np.float32))
        rows = me.put(reference.dispatch(self.x, self.route))
        y, _, _ = buffer.low_latency_combine(rows, self.routing[0], weights, handle)
        assert_same(me.get(y), x + x, "the sum")
        zero_copy = buffer.get_next_low_latency_combine_buffer(handle)
        assert zero_copy.shape == rows.shape


def finished(results):
    rows, _, handle, event, hook = results
    hook() if hook else event.current_stream_wait()
    return rows, handle


def waiting(hook):
    return {"return_recv_hook": hook, "async_finish": not hook}


@on_ranks(2, worlds=TORCH)
def test_use_nvfp4(me):
    buffer = low_latency_buffer(me)
    # SGLang passes a scalar, and vLLM a copy for each local expert.
    for shape, hook in (((), False), ((2,), True)):
        batch = Batch(me)
        scale = me.torch.full(shape, 99.5, device=me.device)
        keywords = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": scale} | waiting(hook)
        x = me.put(batch.x[me.rank])
        rows, handle = finished(buffer.low_latency_dispatch(x, *batch.routing, **keywords))
        batch.check_nvfp4(rows, 99.5)
        batch.check_combine(buffer, handle)


@on_ranks(2, worlds=TORCH)
def test_an_unused_global_scale_and_mxfp8(me):
    buffer, batch = low_latency_buffer(me), Batch(me)
    x, scale = me.put(batch.x[me.rank]), me.torch.ones(1, device=me.device)
    rows = buffer.low_latency_dispatch(x, *batch.routing, use_fp8=False, x_global_scale=scale)[0]
    batch.check(me.get(rows), batch.x, "x")

    rows, scales = buffer.low_latency_dispatch(x, *batch.routing, use_mxfp8=True)[0]
    want, exponents = batch.quantized("mxfp8")
    batch.check(me.get(rows), want, "x")
    batch.check(me.get(scales), [each.view(np.int32) for each in exponents], "scales")
    assert scales.stride(1) == 1


@on_ranks(2, worlds=TORCH)
def test_rows_that_the_caller_quantised(me):
    buffer = low_latency_buffer(me)
    for tokens, hook, swizzle in (
        ((MOST, 9), True, True),
        ((0, 5), False, True),
        ((3, 1), True, 0),
    ):
        batch = Batch(me, tokens)
        packed, scales = batch.quantized("nvfp4", 3)
        scales = [each.view(np.uint8) for each in scales]
        own = [np.arange(n, dtype=np.float32) + rank / 2 for rank, n in enumerate(tokens)]
        results = buffer.low_latency_dispatch_fp4(
            me.put(packed[me.rank]),
            me.put(scales[me.rank]),
            *batch.routing,
            per_token_scale=me.put(own[me.rank]),
            swizzle_scales=swizzle,
            **waiting(hook),
        )
        (rows, found, per_token), handle = finished(results)
        batch.check(me.get(rows), packed, "x")
        if swizzle:
            batch.check_tiles(found, scales)
        else:
            batch.check(me.get(found), scales, "scales")
        assert per_token.is_contiguous()
        batch.check(me.get(per_token)[..., None], [each[:, None] for each in own], "per token")
        batch.check_combine(buffer, handle)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_nvfp4": True}, "use_nvfp4 needs x_global_scale"),
        ({"use_nvfp4": True, "use_mxfp8": True}, "use_nvfp4 excludes use_mxfp8"),
        ({"x_scales": (4, 8)}, r"x_scales is \[4, 8\] of torch.uint8, but must have 4 bytes"),
        ({"x_scales": (4, 4), "per_token_scale": (4,)}, r"per_token_scale must be float32 \[4\]"),
    ],
    ids=("no scale", "both", "block scales", "token scales"),
)
@on_ranks(1, worlds=("cpu",))
def test_mistakes(me, changes, message):
    torch, buffer = me.torch, low_latency_buffer(me)
    call, x = buffer.low_latency_dispatch, torch.ones(4, 64, dtype=torch.bfloat16)
    if "x_scales" in changes:
        call, x = buffer.low_latency_dispatch_fp4, torch.ones(4, 32, dtype=torch.uint8)
        changes = {name: torch.ones(shape, dtype=torch.uint8) for name, shape in changes.items()}
    routing = {"topk_idx": torch.zeros(4, 1).long(), "num_max_dispatch_tokens_per_rank": 4}
    with pytest.raises(UsageError, match=message):
        call(x, num_experts=1, **routing, **changes)


@needs_torchs_cache
@on_ranks(2, worlds=ONE_CUDA)
def test_a_replay_reads_the_global_scale_anew(me):
    buffer, batch = low_latency_buffer(me), Batch(me)
    x, scale = me.put(batch.x[me.rank]), me.torch.ones((), device=me.device)
    keywords = {"use_nvfp4": True, "x_global_scale": scale, "return_recv_hook": True}
    replay = capture(
        me, lambda: finished(buffer.low_latency_dispatch(x, *batch.routing, **keywords))[0]
    )
    for value in (7.25, 300):
        scale.fill_(value)
        batch.check_nvfp4(replay(), value)
