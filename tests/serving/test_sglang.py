"""SGLang's own dispatchers, against a dense reference."""

import contextlib
import threading
import time
from unittest.mock import Mock, patch

import pytest
from engines import needs
from ferry_ep import PeerError, reference
from support.failures import raises
from support.worlds import ONE_CUDA, TORCH, on_ranks

pytestmark = needs("sglang")

FP8_TOLERANCE = 0.08
TUNING = '{"num_sms": 2, "num_max_nvl_chunked_send_tokens": 8}'


def one_layer(me, sgl, dispatcher, tokens, tolerance=0.02):
    import sglang_rank as rank

    batch = rank.Batch(me, sgl, tokens)
    received = dispatcher.dispatch(**batch.inputs)
    y = dispatcher.combine(combine_input=rank.v1_experts(rank.gains(me, own=True), received))
    batch.check(y, tolerance)
    return received


@pytest.mark.parametrize("mode", ["auto", "normal", "low_latency"])
@on_ranks(2, worlds=TORCH)
def test_prefill_and_decode_in_turn(me, mode):
    import sglang_rank as rank

    config = f'{{"normal_dispatch": {TUNING}, "normal_combine": {TUNING}}}'
    with rank.engine(me, deepep_config=config if mode == "normal" else None) as sgl:
        dispatcher = rank.v1_dispatcher(me, sgl, mode)
        for prefill, tokens in ((True, 100), (False, 7), (False, 128), (True, 30 * me.rank)):
            sgl.set_prefill(prefill)
            received = one_layer(me, sgl, dispatcher, tokens)
            normal = prefill if mode == "auto" else mode == "normal"
            assert received.format.is_deepep_normal() == normal


@on_ranks(2, worlds=TORCH)
def test_decode_in_fp8(me):
    import sglang_rank as rank

    with rank.engine(me, deepep_dispatcher_output_dtype="fp8") as sgl:
        dispatcher = rank.v1_dispatcher(me, sgl, "low_latency")
        received = one_layer(me, sgl, dispatcher, 33, FP8_TOLERANCE)
        assert received.hidden_states.dtype == me.torch.float8_e4m3fn


@pytest.mark.parametrize("per_token", [False, True])
@on_ranks(2, worlds=TORCH)
def test_decode_in_nvfp4(me, per_token):
    import sglang_rank as rank

    def quantize_per_token(x):
        own = 2.0 ** (me.torch.arange(len(x), device=me.device) % 3)
        packed, scales = reference.quantize(me.get((x / own[:, None]).bfloat16()), "nvfp4", 1)
        return me.put(packed), me.put(scales.view("uint8")), own

    with (
        rank.engine(me, deepep_dispatcher_output_dtype="nvfp4") as sgl,
        patch.object(sgl.v1, "_quantize_per_token_nvfp4", quantize_per_token),
    ):
        dispatcher = rank.v1_dispatcher(me, sgl, "low_latency")
        scale = me.torch.full((), 4.0, device=me.device)
        dispatcher.set_quant_config(
            {"nvfp4_per_token_activation": True} if per_token else {"input_global_scale": scale}
        )
        batch = rank.Batch(me, sgl, 128 - 50 * me.rank, exact_in_nvfp4=True)
        received = dispatcher.dispatch(**batch.inputs)
        packed, scales = received.hidden_states, received.hidden_states_scale
        if per_token:
            x = rank.from_nvfp4(packed, scales) * received.per_token_scale[..., None]
        else:
            x = rank.from_nvfp4(packed.permute(2, 0, 1), scales) / scale
        received = received._replace(hidden_states=x, hidden_states_scale=None)
        outputs = rank.v1_experts(rank.gains(me, own=True), received)
        batch.check(dispatcher.combine(combine_input=outputs))


@pytest.mark.parametrize("prefill", [False, True])
@on_ranks(2, worlds=TORCH)
def test_two_batch_overlap(me, prefill):
    import sglang_rank as rank

    with rank.engine(me, enable_two_batch_overlap=True) as sgl:
        dispatcher, gains = rank.v1_dispatcher(me, sgl), rank.gains(me, own=True)
        sgl.set_prefill(prefill)

        def stages(index):
            which = {"tbo_subbatch_index": index}
            for layer in range(3):
                batch = rank.Batch(me, sgl, 20 * index + 9 * me.rank + layer)
                yield dispatcher.dispatch_a(**batch.inputs, **which)
                outputs = rank.v1_experts(gains, dispatcher.dispatch_b(**which))
                yield dispatcher.combine_a(combine_input=outputs, **which)
                yield batch.check(dispatcher.combine_b(**which))

        # The first batch runs one stage ahead, so each has a call in flight during the other's.
        first, second = stages(0), stages(1)
        next(first)
        for _ in second:
            next(first, None)
        left_by_deep_gemm = sgl.v1.DeepEPConfig.get_instance().num_sms
        assert sgl.v1.Buffer.get_dispatch_config(me.size)._num_sms == left_by_deep_gemm


@contextlib.contextmanager
def slow_down_gemm(me, rows, signal, threshold):
    """Gives NaNs that turn into `rows` part by part. Each part then raises its signal."""
    out = me.torch.full_like(rows, float("nan"))
    counters = signal.signal.view(me.torch.int32)
    parts = [each.view(len(counters), -1) for each in (out, rows)]
    signal.start_event.record()

    def run():
        for i in reversed(range(len(counters))):
            counters[i].fill_(threshold - 1)
            me.torch.cuda._sleep(2_000_000) if me.cuda else time.sleep(0.002)
            parts[0][i].copy_(parts[1][i])
            counters[i].fill_(threshold)

    if me.cuda:
        run()
        yield out
    else:
        thread = threading.Thread(target=run)
        thread.start()
        yield out
        thread.join()


def overlapped_layer(me, sgl, dispatcher, batch, gains, stream):
    """As SGLang's DeepSeek layer does it, with the combine beside the down GEMM."""
    import sglang_rank as rank

    blackwell, backends = sgl.v1.is_blackwell(), sgl.moe.MoeRunnerBackend
    backend = backends.FLASHINFER_CUTEDSL if blackwell else backends.DEEP_GEMM
    received = dispatcher.dispatch(**batch.inputs)
    combine, gemm, meta = sgl.single_batch.compute_overlap_args(received, stream, backend)
    assert combine.overlap
    meta |= {"block_m": 64, "threshold": 4}  # DeepGEMM returns these.
    dispatcher.set_overlap_args(combine, meta)
    rows, *routing = rank.v1_experts(gains, received)
    with slow_down_gemm(me, rows, gemm, combine.threshold if blackwell else 4) as out:
        y = dispatcher.combine(combine_input=(out, *routing))
    dispatcher.clear_overlap_args()
    return y


@contextlib.contextmanager
def single_batch_engine(me, generation):
    import sglang_rank as rank

    with (
        rank.engine(me, enable_single_batch_overlap=True) as sgl,
        patch.object(sgl.v1, "is_blackwell", lambda: generation == "blackwell"),
        patch.object(sgl.single_batch, "is_blackwell", lambda: generation == "blackwell"),
    ):
        yield sgl, rank.v1_dispatcher(me, sgl, "low_latency")


@pytest.mark.parametrize("generation", ["hopper", "blackwell"])
@on_ranks(2, worlds=TORCH)
def test_single_batch_overlap(me, generation):
    import sglang_rank as rank

    with single_batch_engine(me, generation) as (sgl, dispatcher):
        gains, stream = rank.gains(me, own=True), me.torch.cuda.Stream()
        for tokens in (128, 5 * me.rank, 100):
            batch = rank.Batch(me, sgl, tokens)
            batch.check(overlapped_layer(me, sgl, dispatcher, batch, gains, stream))


@pytest.mark.parametrize("expand", [False, True])
@on_ranks(2, worlds=TORCH)
def test_v2(me, expand):
    import sglang_rank as rank

    with (
        me.environment("SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND", str(int(expand))),
        rank.engine(me, moe_a2a_backend="deepep_v2", deepep_v2_mode="hybrid") as sgl,
        sgl.context.get_parallel().override(tp_group=None),
    ):
        dispatcher, gains = rank.v2_dispatcher(me, sgl), rank.gains(me, own=True)
        for prefill, tokens in ((True, 100), (False, 7), (True, 30 * me.rank), (False, me.rank)):
            sgl.set_prefill(prefill)
            batch = rank.Batch(me, sgl, tokens)
            received = dispatcher.dispatch(**batch.inputs)
            assert received.is_expanded == (expand or not prefill)
            batch.check(dispatcher.combine(rank.v2_experts(sgl, gains, received)))


@on_ranks(2, worlds=TORCH)
def test_the_buffer_sleeps_while_the_kv_cache_is_released(me):
    import sglang_rank as rank

    with (
        rank.engine(me) as sgl,
        patch.multiple(
            sgl.updater,
            control_request_barrier=me.barrier,
            control_request_all_gather_object=me.gather,
        ),
        patch.object(sgl.updater.SchedulerWeightUpdaterManager, "__post_init__", Mock()),
    ):
        dispatcher, idle = rank.v1_dispatcher(me, sgl, "low_latency"), Mock()
        one_layer(me, sgl, dispatcher, 9)
        updater = sgl.updater.SchedulerWeightUpdaterManager(
            tp_worker=Mock(),
            draft_worker=None,
            memory_saver_adapter=Mock(enabled=True),
            flush_cache=Mock(),
            is_fully_idle=idle,
        )
        release = updater.release_memory_occupation, sgl.requests.ReleaseMemoryOccupationReqInput
        resume = updater.resume_memory_occupation, sgl.requests.ResumeMemoryOccupationReqInput
        for (method, request), tag, idle.return_value, asleep in (
            (release, "kv_cache", me.rank == 0, False),
            (release, "cuda_graph", True, False),
            (release, "kv_cache", True, True),
            (release, "kv_cache", True, True),
            (resume, "cuda_graph", True, True),
            (resume, "kv_cache", True, False),
        ):
            with patch.object(type(updater), "_select_runners", lambda _: []):
                method(request(tags=[tag]))
            assert sgl.v1.DeepEPBuffer._state().buffer.runtime.info.asleep == asleep
        one_layer(me, sgl, dispatcher, 9)


@on_ranks(2, worlds=("cpu",))
def test_a_step_whose_replay_failed_streams_no_tokens(me):
    """The CPU has no graphs, so an error that is caught stands in for one that a replay hides."""
    import sglang_rank as rank

    with rank.engine(me) as sgl:
        one_layer(me, sgl, dispatcher := rank.v1_dispatcher(me, sgl, "low_latency"), 9)
        ep, streamer = sgl.v1.DeepEPBuffer._state().buffer.runtime, Mock(defer_outputs=False)
        stream = sgl.streamer.SchedulerOutputStreamer.stream_output
        stream(streamer, [], False)
        with contextlib.suppress(PeerError):  # A check on only some ranks sticks.
            ep.check() if me.rank == 0 else one_layer(me, sgl, dispatcher, 9)
        with raises("out of step", kind=PeerError):
            stream(streamer, [], False)
        assert streamer._stream_output_generation.call_count == 1
        ep.recover(at=0)


@on_ranks(2, worlds=ONE_CUDA)
def test_single_batch_overlap_in_a_graph(me):
    import sglang_rank as rank

    cuda = me.torch.cuda
    with single_batch_engine(me, "hopper") as (sgl, dispatcher):
        batch = rank.Batch(me, sgl, 100)
        arguments = me, sgl, dispatcher, batch, rank.gains(me, own=True), cuda.Stream()
        batch.check(overlapped_layer(*arguments))
        with cuda.graph(graph := cuda.CUDAGraph()):
            y = overlapped_layer(*arguments)
        for _ in range(3):
            batch.x *= 2
            batch.dense *= 2
            graph.replay()
            batch.check(y)
