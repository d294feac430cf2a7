"""Send and receive halves, several operations in flight, and long runs with a rank delayed."""

import random
import time

import numpy as np
import pytest
from support.failures import raises, sticks
from support.rank import MIB, PATHS
from support.steps import LAYOUTS, Step, round_trip
from support.worlds import EACH_DEVICE, on_ranks


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, or_more=True)
def test_operations_in_flight(me, path):
    ep = me.communicator(3 * me.size - 1, path, max_in_flight=4)
    for order in ((0, 1), (2, 0, 3, 1)):
        steps = [
            Step(me, ep, layout=LAYOUTS[i % 3], capacity=(None, "loose")[i % 2]) for i in order
        ]
        pending = [ep.dispatch_send(**step.dispatch_args()) for step in steps]
        got = {i: pending[i].wait() for i in order}
        assert pending[0].wait() is got[0]
        pending = [
            ep.combine_send(plan=got[i].plan, **step.combine_args()) for i, step in enumerate(steps)
        ]
        sums = {i: pending[i].wait() for i in reversed(order)}
        for i, step in enumerate(steps):
            step.verify_dispatch(got[i])
            step.verify_combine(sums[i])


@pytest.mark.parametrize("path", ["small", "mixed"])
@on_ranks(3, or_more=True)
def test_one_micro_batch_combines_while_the_next_dispatches(me, path):
    ep = me.communicator(3 * me.size - 1, path, max_in_flight=2)
    previous = Step(me, ep)
    plan = previous.dispatch().plan
    for _ in range(6):
        step = Step(me, ep, quantize="fp8")
        arriving = ep.dispatch_send(**step.dispatch_args())
        returning = ep.combine_send(plan=plan, **previous.combine_args())
        got = arriving.wait()
        previous.verify_combine(returning.wait())
        step.verify_dispatch(got)
        previous, plan = step, got.plan


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_whole_calls_pass_a_pending_one_up_to_the_depth(me):
    ep = me.communicator(2 * me.size, max_in_flight=5)
    step = Step(me, ep)
    pending = ep.dispatch_send(**step.dispatch_args())
    for _ in range(2):
        round_trip(me, ep)
    with raises("max_in_flight"):
        ep.dispatch(**step.dispatch_args())
    step.verify_dispatch(pending.wait())


@pytest.mark.parametrize("path", ["small", "staged"])
@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_a_send_half_ends_before_any_peer_has_begun(me, path):
    """So it makes no round trip, and leaves no kernel running."""
    ep = me.communicator(2 * me.size, path)

    def rank_0_first(send, **args):
        if me.rank == 0:
            pending = send(**args)
            me.synchronize()
        me.barrier()
        return (pending if me.rank == 0 else send(**args)).wait()

    step = Step(me, ep, in_heap=False)
    got = rank_0_first(ep.dispatch_send, **step.dispatch_args())
    step.verify_dispatch(got)
    step.verify_combine(rank_0_first(ep.combine_send, plan=got.plan, **step.combine_args()))


@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_small_batches_arrive_without_the_senders_receive_half(me):
    """Across nodes a rank needs those of its own node, which relay for it, and of no other."""
    ep = me.communicator(2 * me.size)
    step = Step(me, ep)
    pending = ep.dispatch_send(**step.dispatch_args())
    for turn in range(me.size):
        if turn == (me.node if me.spans else me.rank):
            step.verify_dispatch(pending.wait())
        me.barrier()


@pytest.mark.parametrize("depth", [1, 3])
@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_too_many_in_flight(me, depth):
    ep = me.communicator(2 * me.size, max_in_flight=depth)
    steps = [Step(me, ep) for _ in range(depth)]
    pending = [ep.dispatch_send(**step.dispatch_args()) for step in steps]
    if me.rank == 1:
        for call in (ep.dispatch_send, ep.dispatch):
            with raises("max_in_flight", str(depth)):
                call(**steps[0].dispatch_args())
    for step, operation in zip(steps, pending, strict=True):
        step.verify_dispatch(operation.wait())
    round_trip(me, ep)


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_input_is_free_once_combine_has_ended(me, path):
    ep = me.communicator(2 * me.size, path)
    for keep_input in (False, True):
        step = Step(me, ep, in_heap=True)
        plan, args = step.dispatch().plan, step.combine_args()
        pending = ep.combine_send(plan=plan, **args)
        if me.rank == 2:
            time.sleep(0.05)
        y = pending.wait(keep_input=keep_input)
        pending.release()
        me.write(args["x"], np.full(args["x"].shape, np.nan, "bfloat16"))
        step.verify_combine(y)


@pytest.mark.parametrize("lenders", [(0, 1), (0,)])
@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_a_kept_input_counts_as_in_flight(me, lenders):
    """On every rank: if only lenders refused a call, the ranks would end up one apart."""
    ep = me.communicator(2 * me.size, max_in_flight=1)
    step = Step(me, ep, in_heap=me.rank in lenders)
    pending = ep.combine_send(plan=step.dispatch().plan, **step.combine_args())
    step.verify_combine(pending.wait(keep_input=True))
    with raises("max_in_flight"):
        ep.dispatch(**step.dispatch_args())
    pending.release()
    round_trip(me, ep)


@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_async_calls(me):
    ep = me.communicator(2 * me.size, "mixed")
    steps = [Step(me, ep, capacity=capacity) for capacity in (None, "loose")]
    pending = [ep.dispatch_async(**step.dispatch_args()) for step in steps]
    got = [operation.wait() for operation in pending]
    pending = [
        ep.combine_async(plan=arrived.plan, **step.combine_args())
        for step, arrived in zip(steps, got, strict=True)
    ]
    for step, arrived, operation in zip(steps, got, pending, strict=True):
        step.verify_combine(operation.wait())
        step.verify_dispatch(arrived)


@on_ranks(4)
def test_1000_rounds_with_a_rank_delayed(me):
    """Decode with prefill between. Bursts run unchecked, so that fast ranks can get ahead."""
    ep = me.communicator(8, window_bytes=2 * MIB, heap_bytes=0 if me.rank == 3 else 64 * MIB)
    shared = random.Random(me.seed())

    def delay():
        late, seconds = shared.randrange(2 * me.size), shared.random() / 1000
        if late == me.rank:
            time.sleep(seconds)

    for _ in range(me.soak(50)):
        steps = [
            Step(
                me,
                ep,
                tokens=tuple(shared.choices((0, 1, 8, 16, 200), (1, 4, 8, 4, 1), k=me.size)),
                hidden=shared.choice((24, 64)),
                topk=2,
                layout=shared.choice(("expert", "rank")),
                capacity=shared.choice((None, "worst", "worst")),
            )
            for _ in range(20)
        ]
        inputs = [(step.dispatch_args(), step.combine_args()) for step in steps]
        results = []
        for routing, sums in inputs:
            delay()
            got = ep.dispatch(**routing)
            delay()
            results.append((got, ep.combine(plan=got.plan, **sums)))
        for step, (got, y) in zip(steps, results, strict=True):
            step.verify_dispatch(got)
            step.verify_combine(y)


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_check_finishes_a_dropped_operation(me):
    ep = me.communicator(2 * me.size, "mixed", max_in_flight=1)
    ep.dispatch_send(**Step(me, ep).dispatch_args())
    ep.check()
    round_trip(me, ep)


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_check_leaves_a_held_operation_to_its_wait(me):
    ep = me.communicator(2 * me.size, "mixed")
    step = Step(me, ep, biases=1)
    bias = me.put(step.biases[0] * 0)
    pending = ep.combine_send(plan=step.dispatch().plan, **step.combine_args() | {"bias": bias})
    ep.check()
    me.write(bias, step.biases[0])
    step.verify_combine(pending.wait())


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_wait_after_close_raises(me):
    ep = me.communicator(2 * me.size, "mixed")
    pending = ep.dispatch_send(**Step(me, ep).dispatch_args())
    ep.close()
    with raises("closed"):
        pending.wait()


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_a_bias_for_two_halves_is_never_copied(me):
    """It may be computed between them, so one that would need a copy is refused."""
    ep = me.communicator(2 * me.size)
    step = Step(me, ep, biases=1, tokens=(13, 7))
    plan, args = step.dispatch().plan, step.combine_args()
    strided = me.put(step.biases[0].repeat(2, axis=1))[:, ::2]
    with sticks(me, ep, "bias", "contiguous"):
        ep.combine_send(plan=plan, **args | {"bias": strided})
    step.verify_combine(ep.combine(plan=plan, **args | {"bias": strided}))
