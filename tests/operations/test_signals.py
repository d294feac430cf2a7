"""A combine whose input is still being written, and which follows the producer's signals."""

import os
import signal
import threading
import time

import ferry_ep
import numpy as np
import pytest
from ferry_ep import Signals
from ferry_ep.options import CombineOptions
from support.failures import raises, sticks
from support.gradients import on_route
from support.graphs import capture, needs_torchs_cache
from support.kernels import kernels_of_rank_0
from support.producer import THRESHOLD, Producer
from support.rank import PATHS
from support.steps import LAYOUTS, REDUCTIONS, Step, round_trip
from support.worlds import EACH_DEVICE, ONE_CUDA, TORCH, on_nodes, on_ranks

CULPRIT = 1


def produced(me, step, block_rows=5, num_sms=None, dtype="int32"):
    """A producer for the step's expert output, and the arguments of the combine that follows it."""
    args = step.combine_args()
    producer = Producer(me, step.expert_output(), block_rows, args["x"], dtype)
    return producer, args | {"signals": Signals(producer.counters, block_rows, THRESHOLD, num_sms)}


def every_layout(me, ep, **case):
    for turn, layout in enumerate(LAYOUTS):
        step = Step(me, ep, layout=layout, biases=turn, **case)
        plan = step.dispatch().plan
        for halves in (False, True):
            block_rows = None if halves and layout == "masked" else 5 + 2 * turn
            sms = (None, 1, 3)[(turn + halves + me.rank) % 3]
            producer, args = produced(me, step, block_rows, sms, "uint32" if halves else "int32")
            with producer.running():
                if halves:
                    y = ep.combine_send(plan=plan, **args).wait()
                else:
                    y = ep.combine(plan=plan, **args)
            step.verify_combine(y)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_ranks(3, or_more=True)
def test_signals_change_no_bit(me, reduction, path):
    every_layout(me, me.communicator(4 * me.size, path, reduction=reduction))


@pytest.mark.parametrize("path", ["small", "mixed"])
@on_nodes("2+2", worlds=("threads", *ONE_CUDA))
def test_signals_between_nodes(me, path):
    every_layout(me, me.communicator(4 * me.size, path, reduction="exact"))


@pytest.mark.parametrize(("verify", "fingerprints"), [("1", "0"), ("0", "1")])
@on_ranks(2, worlds=("threads", *ONE_CUDA))
def test_signals_with_a_trace_and_checksums_or_fingerprints(me, verify, fingerprints):
    with (
        me.environment("FERRY_TRACE", me.folder),
        me.environment("FERRY_TRACE_FINGERPRINTS", fingerprints),
        me.environment("FERRY_VERIFY", verify),
    ):
        ep = me.communicator(8)
    every_layout(me, ep, hidden=37)


@on_ranks(2, worlds=("threads", *ONE_CUDA))
def test_more_arrivals_than_one_list_holds(me):
    ep = me.communicator(4, small_batch=1500, reduction="exact")
    step = Step(me, ep, tokens=1500, hidden=8, layout="masked", in_heap=False)
    plan = step.dispatch().plan
    producer, args = produced(me, step, 400, num_sms=1)
    with producer.running():
        y = ep.combine(plan=plan, **args)
    step.verify_combine(y)


@on_ranks(3, worlds=EACH_DEVICE)
def test_only_some_ranks_have_signals_or_rows(me):
    ep = me.communicator(4 * me.size)
    for case in ({}, {"routing": "last", "topk": 1}, {"tokens": 0}):
        step = Step(me, ep, layout="masked", **case)
        plan = step.dispatch().plan
        if me.rank == CULPRIT:
            step.combine(plan)
            continue
        producer, args = produced(me, step)
        with producer.running():
            y = (
                ep.combine_async(plan=plan, **args).wait()
                if me.cuda
                else ep.combine(plan=plan, **args)
            )
        step.verify_combine(y)


@pytest.mark.parametrize("path", ["small", "mixed"])
@on_ranks(3, worlds=EACH_DEVICE)
def test_a_snapshot_is_taken_after_the_signals(me, path):
    ep = me.communicator(4 * me.size, path)
    step = Step(me, ep, layout="masked")
    plan = step.dispatch().plan
    producer, args = produced(me, step)
    options = CombineOptions(signals=args["signals"], snapshot=True)
    with producer.running():
        pending = ep.begin_combine(producer.x, plan, options, guard=False)
    producer.reset()
    step.verify_combine(pending.wait())


def have_left_early(me, ep, in_heap, seconds):
    """Whether the other ranks' rows had left `x` when the first block's signal came, last of all.

    They are overwritten before it does, so the sums are right only if their owners had them.
    """
    step = Step(me, ep, layout="masked", tokens=24, routing="distinct", in_heap=in_heap)
    plan = step.dispatch().plan
    producer, args = produced(me, step, block_rows=4, num_sms=2)
    first, *others = producer.blocks
    spoiled = step.expert_output()
    spoiled[step.route.source != me.rank] = np.nan
    spoiled, rest = me.put(spoiled.reshape(-1, spoiled.shape[-1])), producer.blocks[first].stop

    def steps():
        for index in reversed(others):
            producer.finish(index)
        producer.pause(seconds)
        producer.write(slice(rest, None), spoiled[rest:])
        producer.finish(first)

    me.barrier()
    with producer.running(steps):
        y = ep.combine(plan=plan, **args)
    if any(me.gather(bool(np.isnan(me.get(y).astype("float32")).any()))):
        return False
    step.verify_combine(y)
    return True


@pytest.mark.one_node("between nodes the rows wait for all the signals")
@pytest.mark.parametrize("in_heap", [False, True])
@on_ranks(3, worlds=EACH_DEVICE)
def test_blocks_reach_their_owners_while_a_signal_is_withheld(me, in_heap):
    ep = me.communicator(4 * me.size, reduction="exact")
    assert any(have_left_early(me, ep, in_heap, seconds) for seconds in (0.05, 0.5, 3))
    assert ep.info.slow_calls.schedule == 0
    large = me.communicator(4 * me.size, "direct", reduction="exact")
    assert not have_left_early(me, large, in_heap, 0.01)


def without_a_signal(me, ep, step):
    """Combine with a block that never comes on one rank."""
    plan = step.dispatch().plan
    producer, args = produced(me, step, block_rows=2)
    blocks = -(-step.capacities[me.rank] // 2)
    lost = me.gather(divmod(max(producer.blocks), blocks))[CULPRIT]
    says = f"rank {CULPRIT}", f"no signal for block {lost[1]} of its local expert {lost[0]}"
    without = max(producer.blocks) if me.rank == CULPRIT else None

    def combine():
        me.barrier()
        with producer.running(lambda: producer.shuffled(without)):
            ep.combine(plan=plan, **args)

    return combine, (*says, f"counter is {THRESHOLD - 1}, but must reach {THRESHOLD}")


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(3, worlds=("threads", *ONE_CUDA))
def test_a_signal_that_never_comes_is_named_on_every_rank(me, path):
    ep = me.communicator(4 * me.size, path, timeout=2)
    combine, says = without_a_signal(me, ep, Step(me, ep, layout="masked"))
    with raises(*says):
        combine()
        ep.check()
    ep.recover(at=0)
    round_trip(me, ep)


@on_ranks(1, worlds=TORCH)
def test_ctrl_c_ends_the_wait_for_a_signal(me):
    ep = me.communicator(4, timeout=60)
    step = Step(me, ep, layout="masked")
    plan, (_, args) = step.dispatch().plan, produced(me, step)
    start = time.monotonic()

    def combine():
        ep.combine(plan=plan, **args)
        ep.check()  # On a GPU, this is where the host waits.

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        combine()
    with raises("interrupted", kind=ferry_ep.Error):
        ep.check()
    assert time.monotonic() - start < 20


@pytest.mark.parametrize("route", ["native", "portable"])
@on_ranks(1, worlds=TORCH)
def test_bad_signals(me, route):
    with on_route(me, route) as communicator:
        ep = communicator(4)
        step = Step(me, ep, capacity=40_000, hidden=8)
        plan, x = step.dispatch().plan, step.combine_args()["x"]
        ready = me.put(np.ones(40_000, "int32"))
        for signals, says in (
            (ready, "must be a ferry_ep.Signals"),
            (Signals(None, 8), "signals is None"),
            (Signals(ready), "need block_rows"),
            (Signals(ready, 0), "block_rows is 0"),
            (Signals(ready, 8, 0), "threshold is 0"),
            (Signals(ready, 8, 1, 0), "num_sms is 0"),
            (Signals(ready, 1), "the limit for signals is 32768"),
            (Signals(ready[:4999], 8), "4999 counters, but x has 5000 blocks"),
            (Signals(ready.long(), 8), "int64, but must be int32 or uint32"),
            (Signals(ready.view(2, -1), 8), "2 dimensions, but must have 1"),
            (Signals(me.torch._neg_view(ready), 8), "signals would have to be copied"),
        ):
            with sticks(me, ep, says) if route == "native" else raises(says):
                ep.combine(x, plan, signals=signals)
        signals = Signals(ready, 8)
        wrong = [(x.clone().requires_grad_(), "where gradients are recorded")]
        if route == "native":  # Without signals, such rows are copied.
            wrong.append((x.T.contiguous().T, "make its rows contiguous"))
        for rows, says in wrong:
            with sticks(me, ep, says) if route == "native" else raises(says):
                ep.combine(rows, plan, signals=signals)
        step.verify_combine(ep.combine(x, plan, signals=signals))


@on_ranks(2, worlds=TORCH)
def test_signals_on_the_portable_route(me):
    with on_route(me, "portable") as communicator:
        every_layout(me, communicator(8))
        ep = communicator(8, timeout=1.5)
        combine, says = without_a_signal(me, ep, Step(me, ep, layout="masked"))
        with raises(*says):
            combine()


@needs_torchs_cache
@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(2, worlds=ONE_CUDA)
def test_a_graph_holds_the_producer_and_the_combine(me, path):
    ep = me.communicator(8, path, reduction="exact")
    step = Step(me, ep, layout="masked")
    plan = step.dispatch().plan
    producer, args = produced(me, step, num_sms=3)

    def layer():
        producer.reset()
        with producer.running():
            return ep.combine(plan=plan, **args)

    replay = capture(me, layer)
    for _ in range(3):
        y = replay()
        step.verify_combine(y)
        y.zero_()


@needs_torchs_cache
@on_ranks(2, worlds=ONE_CUDA)
def test_a_whole_combine_replays_between_the_halves_of_another_call(me):
    cuda, ep = me.torch.cuda, me.communicator(8, max_in_flight=2)
    step, other = Step(me, ep, layout="masked"), Step(me, ep, capacity="worst")
    plan, args, other_args = step.dispatch().plan, step.combine_args(), other.dispatch_args()
    signals = Signals(me.put(np.ones(ep.local_experts, "int32")))
    send, receive, *wholes = (cuda.CUDAGraph() for _ in range(4))
    with cuda.graph(send):
        pending = ep.dispatch_send(**other_args)
    with cuda.graph(receive):
        got = pending.wait()
    sums = []
    for whole in wholes:  # The second gets the same ticket as the halves.
        with cuda.graph(whole):
            sums.append(ep.combine(plan=plan, **args, signals=signals))
    for whole, y in zip(wholes, sums, strict=True):
        for graph in (send, whole, receive):
            graph.replay()
        ep.check()
        step.verify_combine(y)
        other.verify_dispatch(got)


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(2, worlds=ONE_CUDA, fresh={})
def test_the_wait_for_signals_takes_only_its_sms(me, path):
    ep = me.communicator(8, path)
    step = Step(me, ep, layout="masked")
    plan = step.dispatch().plan
    producer, args = produced(me, step, num_sms=3)
    with kernels_of_rank_0(me) as kernels, producer.running():
        y = ep.combine(plan=plan, **args)
    step.verify_combine(y)
    if me.rank == 0:
        own = sorted((k for k in kernels if "ferry" in k["name"]), key=lambda k: k["ts"])
        assert "SignalledCall" in own[0]["name"]
        assert own[0]["args"]["grid"] == [3, 1, 1]
