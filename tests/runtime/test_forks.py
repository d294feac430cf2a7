"""A forked child has its parent's results as it has any other tensor, and can do it no harm."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from support.data import assert_same
from support.failures import raises
from support.folders import eventually
from support.gradients import ROUTES, on_route
from support.rank import MIB
from support.steps import Step, round_trip
from support.worlds import ONE_CUDA, on_ranks


def fork(me, body):
    """Runs `body` in a child. Gives a function that waits for it, and requires it to succeed."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(me.timeout))
            body()
            os._exit(0)
        finally:
            os._exit(1)

    def join():
        assert os.waitpid(child, 0)[1] == 0

    return join


@pytest.mark.parametrize("closed", [False, True])
@on_ranks(2, worlds=("cpu",))
def test_neither_sees_the_others_writes(me, closed):
    ep = me.communicator(4, "direct")
    step = Step(me, ep, tokens=300, hidden=2048)
    got = step.dispatch()
    y, sparse = step.combine(got.plan), ep.empty(64 * MIB, me.dtype("uint8"))
    sparse[MIB], sparse[-1] = 1, 2
    assert all(map(ep.in_heap, (got.x, y, sparse)))
    changed = os.path.join(me.folder, f"changed {me.rank}")
    if closed:
        ep.close()

    def child():
        assert eventually(lambda: os.path.exists(changed), me.timeout)
        step.verify_dispatch(got)
        assert sparse[[MIB, 2 * MIB, -1]].tolist() == [1, 0, 2]
        y.zero_()
        fork(me, lambda: step.verify_dispatch(got))()

    join = fork(me, child)
    got.x.zero_()
    sparse[2 * MIB] = 3
    open(changed, "w").close()
    join()
    step.verify_combine(y)


@on_ranks(2, worlds=("cpu",))
def test_a_child_that_drops_its_tensors_frees_nothing_of_its_parents(me):
    with me.communicator(4, managed=False) as ep:
        kept = [ep.empty(MIB, me.dtype("uint8")).fill_(7)]
    fork(me, kept.clear)()
    assert_same(me.get(kept[0]), np.full(MIB, 7, np.uint8), "the parent's tensor")


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2, worlds=("cpu",))
def test_a_childs_calls_raise(me, route):
    with on_route(me, route) as communicator:
        ep = communicator(4)
        step = Step(me, ep, in_heap=False)
        routing, sums, plan = step.dispatch_args(), step.combine_args(), step.dispatch().plan
        pending = ep.combine_send(plan=plan, **sums)
        calls = [lambda: ep.dispatch(**routing), lambda: ep.combine(plan=plan, **sums), ep.check]
        calls += [pending.wait, lambda: ep.recover(at=0), lambda: ep.set_placement(None)]
        if route == "native":
            calls += [ep.shrink, lambda: ep.empty(8, me.dtype("uint8"))]

        def child():
            for call in calls:
                with raises("fork"):
                    call()
            ep.close()

        fork(me, child)()
        step.verify_combine(pending.wait())
        round_trip(me, ep)


@on_ranks(2, worlds=("cpu",))
def test_a_fork_while_another_thread_is_in_a_call(me):
    ep = me.communicator(4)
    step, kept = Step(me, ep), [ep.empty(8, me.dtype("uint8"))]

    def child():
        with raises("fork"):
            ep.check()
        kept.clear()

    if me.rank == 0:
        waiting = threading.Thread(target=step.dispatch)
        waiting.start()
        time.sleep(0.1)
        fork(me, child)()
    me.barrier()
    waiting.join() if me.rank == 0 else step.dispatch()
    round_trip(me, ep)


@on_ranks(2, worlds=ONE_CUDA)
def test_a_child_that_drops_a_gpu_tensor_harms_nothing(me):
    ep = me.communicator(4, "direct")
    step = Step(me, ep)
    kept = [step.dispatch()]

    def child():
        with raises("fork"):
            assert ep.info
        kept[0].x = None

    fork(me, child)()
    step.verify_dispatch(kept[0])
    round_trip(me, ep)
