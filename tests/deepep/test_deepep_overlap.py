"""`low_latency_combine(overlap=True)`, as SGLang's single-batch overlap calls it."""

import pytest
from support.deepep import low_latency_buffer, rejected
from support.deepep_v1 import LowLatency
from support.producer import THRESHOLD, Producer
from support.worlds import TORCH, on_ranks

BLOCK_M = 10  # It does not divide an expert's 48 rows.


def for_deep_gemm(me, output, counts, x=None):
    producer = Producer(me, output, BLOCK_M, x)
    return producer, {
        "packed_recv_count": counts,
        "comp_signal": producer.counters,
        "block_m": BLOCK_M,
        "threshold": THRESHOLD,
        "num_sms": 3,
    }


def for_flashinfer(me, output, counts, x=None):
    producer = Producer(me, output, None, x, "uint32")
    return producer, {"src_signals": producer.counters, "src_signal_expect_value": THRESHOLD}


@pytest.mark.parametrize("path", ["small", "mixed"])
@on_ranks(3, worlds=TORCH)
def test_a_combine_follows_either_gemms_signals(me, path):
    buffer = low_latency_buffer(me, path)
    step = LowLatency(me, hidden=128, tokens=(16, 9, 14), experts=6, topk=4)
    _, counts, handle, _, _ = buffer.low_latency_dispatch(**step.dispatch_args())
    args = step.combine_args(handle)
    output = me.get(args["x"])
    for form in (for_deep_gemm, for_flashinfer):
        for flags in ({"hook": True}, {"async_finish": True}, {}, {"zero_copy": True}):
            x = buffer.get_next_low_latency_combine_buffer(handle) if "zero_copy" in flags else None
            producer, keywords = form(me, output, counts, x)
            with producer.running():
                step.combine(buffer, args, x=producer.x, overlap=True, **keywords, **flags)


@on_ranks(3, worlds=TORCH)
def test_x_and_the_signals_are_free_before_the_hook(me):
    buffer, step = low_latency_buffer(me), LowLatency(me, hidden=128)
    args = step.combine_args(step.dispatch(buffer))
    producer, keywords = for_deep_gemm(me, me.get(args.pop("x")), None)
    with producer.running():
        combined, _, hook = buffer.low_latency_combine(
            producer.x, **args, return_recv_hook=True, overlap=True, **keywords
        )
    producer.reset()
    hook()
    step.check_combine(combined)


@pytest.mark.one_node("between nodes the rows wait for all the signals")
@on_ranks(3, worlds=TORCH)
def test_a_combine_with_a_hook_sends_block_by_block(me):
    buffer, step = low_latency_buffer(me), LowLatency(me, hidden=128, tokens=(16,), experts=6)
    args = step.combine_args(step.dispatch(buffer))
    output = me.get(args.pop("x"))

    def combine(seconds):
        """The other blocks are overwritten before the first is signalled."""
        producer, keywords = for_deep_gemm(me, output, None)
        first, *others = producer.blocks

        def steps():
            for index in others:
                producer.finish(index)
            producer.pause(seconds)
            producer.write(slice(None), float("nan"))
            producer.finish(first)

        assert others
        me.barrier()
        with producer.running(steps):
            combined, _, hook = buffer.low_latency_combine(
                producer.x, **args, return_recv_hook=True, overlap=True, **keywords
            )
        hook()
        return combined

    for seconds in (0.05, 0.5, 3):
        combined = combine(seconds)
        if not any(me.gather(bool(combined.isnan().any()))):
            break
    step.check_combine(combined)


@on_ranks(1, worlds=TORCH)
def test_the_keywords_of_overlap(me):
    buffer, step = low_latency_buffer(me), LowLatency(me)
    args = step.combine_args(step.dispatch(buffer))
    never = me.torch.zeros(64, dtype=me.torch.int32, device=me.device)
    step.combine(buffer, args, overlap=False, src_signals=None, src_signal_expect_value=0)
    step.combine(buffer, args, overlap=False, comp_signal=never, block_m=64, threshold=1, num_sms=3)
    for keywords, says in (
        ({}, "either comp_signal or src_signals"),
        ({"comp_signal": never, "src_signals": never}, "either comp_signal or src_signals"),
        ({"comp_signal": never}, "threshold is 0"),
        ({"src_signals": never[:1], "src_signal_expect_value": 1}, "has 1 counters"),
    ):
        with rejected(buffer, says):
            buffer.low_latency_combine(**args, overlap=True, **keywords)
    step.combine(buffer, args)
