"""`deep_ep.Buffer`: the low-latency calls."""

import itertools
import time

import numpy as np
import pytest
from support.data import every_bf16
from support.deepep import low_latency_buffer, rejected, same, v1_buffer, v2_buffer
from support.deepep_v1 import LowLatency, Normal
from support.failures import raises, sticks
from support.worlds import TORCH, on_ranks

CULPRIT = 1
FORMATS = (
    {"use_fp8": True},
    {"use_fp8": True, "round_scale": True},
    {"use_fp8": True, "round_scale": True, "use_ue8m0": True},
)


@pytest.mark.parametrize("path", ["small", "mixed"])
@on_ranks(3, worlds=TORCH)
def test_round_trips(me, path):
    buffer = low_latency_buffer(me, path)
    for turn, case in enumerate(
        (
            {},
            {"tokens": (13, 0, 1), "most": 13, "hidden": 37, "experts": 7},
            {"topk": 12, "experts": 15},
            {"tokens": (600, 3, 40), "most": 600, "hidden": 16, "experts": 3, "topk": 2},
            {"tokens": (0,)},
            {"topk": 2, "experts": 2},
            {"routing": "last", "topk": 1, "tokens": (16,)},
            {"routing": "unused"},
        )
    ):
        LowLatency(me, **case).round_trip(buffer, hook=turn % 3 == 1, async_finish=turn % 3 == 2)
    # With 3 ranks of 5 or 13 tokens, a column of scales is no multiple of 4.
    for formats in FORMATS:
        LowLatency(me, hidden=1024, tokens=(5, 0, 4), most=5).round_trip(buffer, **formats)
        LowLatency(me, hidden=512, most=13).round_trip(buffer, hook=True, **formats)
    LowLatency(me, hidden=384).round_trip(buffer, use_fp8=True)


@on_ranks(1, worlds=TORCH)
def test_every_finite_value_is_quantised_to_the_bit(me):
    x = every_bf16()
    x[(x.view(np.uint16) & 0x7F80) == 0x7F80] = 0
    buffer = low_latency_buffer(me)
    step = LowLatency(me, len(x), tokens=(len(x),), hidden=2048, topk=1, experts=1, routing="first")
    step.x = [x]
    for formats in FORMATS:
        step.dispatch(buffer, **formats)
    args = step.dispatch_args()
    del args["use_fp8"]
    step.check_dispatch(buffer.low_latency_dispatch(**args), use_fp8=True)


@on_ranks(3, worlds=TORCH)
def test_the_options_of_combine(me):
    torch, buffer = me.torch, low_latency_buffer(me)
    step = LowLatency(me, hidden=128, topk=6)
    handle = step.dispatch(buffer)
    args = step.combine_args(handle)
    for hook in (False, True):
        out = torch.ones(step.tokens[me.rank], 128, dtype=torch.bfloat16, device=me.device)
        assert step.combine(buffer, args, hook, out=out).data_ptr() == out.data_ptr()
        step.combine(buffer, args, hook, use_logfmt=True)

        view = buffer.get_next_low_latency_combine_buffer(handle)
        assert (view.shape, view.dtype) == (args["x"].shape, torch.bfloat16)
        view.copy_(args["x"])
        step.combine(buffer, args, hook, zero_copy=True, x=torch.zeros_like(args["x"]))

    # The indices and weights are those given to the combine, not those of the dispatch.
    step.weights = step.everyones("other weights", step.topk, "float32")
    step.ids[me.rank][::2, 1] = -1
    step.combine(buffer, args | step.routing_args())


@on_ranks(2, worlds=TORCH)
def test_results_stay_valid_and_normal_calls_mix_in(me):
    buffer = low_latency_buffer(me)
    steps = [LowLatency(me) for _ in range(5)]
    results = [buffer.low_latency_dispatch(**step.dispatch_args()) for step in steps]
    Normal(me).round_trip(buffer)
    buffer.clean_low_latency_buffer(16, 40, 4 * me.size)
    buffer.get_local_buffer_tensor(me.torch.uint8, use_rdma_buffer=True).zero_()
    sums = [
        buffer.low_latency_combine(**step.combine_args(result[2]))
        for step, result in zip(steps, results, strict=True)
    ]
    for step, result, (combined, event, hook) in zip(steps, results, sums, strict=True):
        assert (event.event, hook, result[3].event, result[4]) == (None,) * 4
        step.check_dispatch(result)
        step.check_combine(combined)


@on_ranks(2, worlds=TORCH)
def test_a_combine_before_its_dispatchs_hook_is_refused(me):
    buffer, step = low_latency_buffer(me), LowLatency(me)
    rows, _, handle, _, _hook = buffer.low_latency_dispatch(
        **step.dispatch_args(return_recv_hook=True)
    )
    with raises("dispatch still awaits its wait.. or hook"):
        buffer.low_latency_combine(rows, handle=handle, **step.routing_args())


@on_ranks(2, worlds=TORCH)
def test_a_send_waits_for_nobody(me):
    """Rank 0 is through each send before rank 1 begins its own."""
    buffer = low_latency_buffer(me, options={"timeout": me.timeout / 4})
    LowLatency(me).round_trip(buffer, hook=True)

    def in_turn(call, args):
        for rank in range(me.size):
            me.barrier()
            if rank == me.rank:
                results = call(**args, return_recv_hook=True)
                me.synchronize()
        results[-1]()
        return results

    step = LowLatency(me)
    results = in_turn(buffer.low_latency_dispatch, step.dispatch_args())
    step.check_dispatch(results)
    step.check_combine(in_turn(buffer.low_latency_combine, step.combine_args(results[2]))[0])


@on_ranks(3, worlds=TORCH)
def test_rows_may_be_overwritten_before_the_hook(me):
    for path in ("small", "mixed"):
        buffer = low_latency_buffer(me, path)
        for tokens, use_fp8 in itertools.product((5, 150), (False, True)):
            step = LowLatency(me, tokens, tokens=(tokens,), hidden=128)
            args = step.dispatch_args(use_fp8=use_fp8)
            results = buffer.low_latency_dispatch(**args, return_recv_hook=True)
            args["x"].zero_()
            results[-1]()
            step.check_dispatch(results, use_fp8)

            args = step.combine_args(results[2])
            combined, _, hook = buffer.low_latency_combine(**args, return_recv_hook=True)
            args["x"].zero_()
            hook()
            step.check_combine(combined)


@on_ranks(2, worlds=TORCH)
def test_statistics_accumulate(me):
    buffer, step = low_latency_buffer(me), LowLatency(me)
    step.round_trip(buffer)
    start, delay = 1 << 40, 0.1
    received = me.put(np.full(step.local, 5, np.int32))
    waits = [me.put(np.full(me.size, start, np.int64)) for _ in range(2)]

    def late(call, args):
        me.synchronize()
        me.barrier()
        time.sleep(delay * me.rank)
        results = call(**args)
        if results[-1]:
            results[-1]()
        return results

    for hook in (False, True):
        args = step.dispatch_args(
            cumulative_local_expert_recv_stats=received,
            dispatch_wait_recv_cost_stats=waits[0],
            return_recv_hook=hook,
        )
        handle = late(buffer.low_latency_dispatch, args)[2]
        more = {"combine_wait_recv_cost_stats": waits[1], "return_recv_hook": hook}
        step.check_combine(late(buffer.low_latency_combine, step.combine_args(handle) | more)[0])
    same(me, received, 5 + 2 * step.counts(), "the received tokens")
    for tensor in waits:
        seconds = (me.get(tensor) - start) / 1e9
        assert ((seconds >= 0) & (seconds < me.timeout)).all(), f"it waited {seconds} s"
        # For another node, a GPU's stream waits with no kernel there to count.
        uncounted = me.rank == 1 or (me.cuda and me.spans)
        assert uncounted or seconds[1] > max(delay / 4, seconds[0]), f"it waited {seconds} s"


@on_ranks(3, worlds=TORCH)
def test_one_ranks_bad_input_raises_on_all(me):
    torch, buffer, step = me.torch, low_latency_buffer(me), LowLatency(me, hidden=512)
    handle = step.dispatch(buffer)
    small = torch.zeros(1, dtype=torch.int32, device=me.device)
    ids = step.ids[me.rank].copy()
    ids[0, 0] = step.experts

    args = step.dispatch_args()
    for change in (
        {"x": args["x"].float()},
        {"x": args["x"][:-1]},
        {"topk_idx": me.put(ids)},
        {"x": torch.cat(3 * [args["x"]]), "topk_idx": torch.cat(3 * [args["topk_idx"]])},
        {"cumulative_local_expert_recv_stats": small},
        {"dispatch_wait_recv_cost_stats": small},
        {"use_fp8": True, "use_ue8m0": True},
        {"async_finish": True, "return_recv_hook": True},
    ):
        with sticks(me, buffer.runtime):
            buffer.low_latency_dispatch(**args | (change if me.rank == CULPRIT else {}))

    args = step.combine_args(handle)
    for change in (
        {"x": args["x"][:-1]},
        {"topk_weights": args["topk_weights"][:-1]},
        {"topk_idx": args["topk_idx"][:-1]},
        {"out": small},
        {"handle": None},
        {"use_logfmt": True, "zero_copy": True},
        {"async_finish": True, "return_recv_hook": True},
    ):
        with sticks(me, buffer.runtime, f"rank {CULPRIT}"):
            buffer.low_latency_combine(**args | (change if me.rank == CULPRIT else {}))
    step.round_trip(buffer)

    plain, args = v1_buffer(me), step.dispatch_args()
    with rejected(plain, "low_latency_mode"):
        plain.low_latency_dispatch(**args)


@pytest.mark.parametrize("hook", [False, True])
@on_ranks(2, worlds=TORCH)
def test_combine_takes_the_slots_in_another_order(me, hook):
    buffer, step = low_latency_buffer(me), LowLatency(me, topk=5)
    args = step.combine_args(step.dispatch(buffer))
    for tables in (step.ids, step.weights):
        tables[me.rank] = tables[me.rank][:, [3, 0, 4, 2, 1]]
    step.combine(buffer, args | step.routing_args(), hook)


@on_ranks(2, worlds=TORCH)
def test_ranks_that_disagree_on_the_most_tokens(me):
    buffer, step = low_latency_buffer(me), LowLatency(me, most=16 + 4 * me.rank)
    with sticks(me, buffer.runtime, "at most 16 tokens", "at most 20 tokens"):
        buffer.low_latency_dispatch(**step.dispatch_args())
    elastic, routing = v2_buffer(me), (step.mine(step.x), step.mine(step.ids))
    with raises("at most 16 tokens", "at most 20 tokens"):
        elastic.dispatch(*routing, num_experts=step.experts, num_max_tokens_per_rank=step.most)
