"""Peers that are late, out of step or gone."""

import contextlib
import os
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest
from ferry_ep import Error, PeerError, UsageError
from support.failures import raises, sticks
from support.steps import Step, round_trip
from support.worlds import EACH_DEVICE, TORCH, on_ranks


@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_a_late_rank_within_the_timeout(me):
    ep = me.communicator(2 * me.size, "mixed")
    step = Step(me, ep)
    time.sleep(0.3 * (me.rank == 2))
    plan = step.dispatch().plan
    time.sleep(0.3 * (me.rank == 0))
    step.combine(plan)
    ep.check()


@pytest.mark.parametrize(("operation", "path"), [("dispatch", "small"), ("combine", "direct")])
@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_timeout_names_the_late_rank_and_sticks_until_a_recovery(me, operation, path):
    ep = me.communicator(2 * me.size, path, timeout=me.timeout / 15)
    step = Step(me, ep)
    routing, sums = step.dispatch_args(), step.combine_args()
    me.barrier()
    plan = ep.dispatch(**routing).plan

    def call():
        if operation == "combine":
            ep.combine(plan=plan, **sums)
        # On CUDA it takes a call that waits to see what became of the combine.
        if operation == "dispatch" or me.cuda:
            ep.dispatch(**routing)

    if me.rank != 2:
        with raises("rank 2", kind=PeerError):
            call()
    me.barrier()
    if me.rank == 2 and operation == "dispatch":
        # Its peers pushed their rows before they gave up, so this one call may still succeed.
        with contextlib.suppress(PeerError):
            step.verify_dispatch(ep.dispatch(**routing))
    with raises(kind=PeerError):
        call()
    me.barrier()
    with raises("rank 2", kind=PeerError):
        ep.check()
    ep.recover(at=0)
    step.combine(plan)
    round_trip(me, ep)


@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_a_rank_that_skips_a_combine(me):
    ep = me.communicator(2 * me.size)
    step = Step(me, ep, capacity="loose")
    plan = step.dispatch().plan
    routing, sums = step.dispatch_args(), step.combine_args()
    with sticks(me, ep, "rank 1", "dispatch", "combine", kind=PeerError):
        if me.rank == 1:
            ep.dispatch(**routing)
        else:
            ep.combine(plan=plan, **sums)
    round_trip(me, ep)


@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_a_closed_peer_is_reported_without_a_timeout(me):
    ep = me.communicator(2 * me.size)
    args = Step(me, ep).dispatch_args()
    if me.rank == 1:
        time.sleep(0.1)
        ep.close()
        return
    start = time.monotonic()
    with raises("rank 1", "closed|left", kind=PeerError):
        ep.dispatch(**args)
    assert time.monotonic() - start < me.timeout / 2


@pytest.mark.parametrize("path", ["small", "direct", "staged"])
@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_close_fails_nothing_that_a_peer_is_completing(me, path):
    ep = me.communicator(2 * me.size, path)
    step = Step(me, ep)
    pending = ep.combine_send(plan=step.dispatch().plan, **step.combine_args())
    time.sleep(0.05 * (me.rank % 3))
    y = pending.wait()
    ep.close()
    step.verify_combine(y)


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_use_after_close(me):
    ep = me.communicator(2 * me.size)
    step = Step(me, ep, in_heap=False)
    plan = step.dispatch().plan
    ep.close()
    ep.close()
    with raises("closed", kind=UsageError):
        ep.dispatch(**step.dispatch_args())
    with raises("closed", kind=UsageError):
        ep.combine(plan=plan, **step.combine_args())
    with raises("closed", kind=Error):
        ep.check()


@on_ranks(2, worlds=EACH_DEVICE)
def test_collection_closes(me):
    ep = me.communicator(4, managed=False)
    round_trip(me, ep)
    if me.rank == 1:
        del ep
        me.barrier()
        return
    with ep, raises("rank 1", "closed|left", kind=PeerError):
        ep.dispatch(**Step(me, ep).dispatch_args())
    me.barrier()


@on_ranks(2, worlds=TORCH, or_more=True)
def test_sigint_interrupts_a_wait(me):
    ep = me.communicator(2 * me.size)
    round_trip(me, ep)  # A process's first call can take longer to begin than the signal to come.
    args = Step(me, ep).dispatch_args()
    me.barrier()
    if me.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            ep.dispatch(**args)
        ep.close()
        assert time.monotonic() - start < me.timeout / 2
    me.barrier()


@on_ranks(2, worlds=TORCH, or_more=True)
def test_a_signal_handler_that_calls_the_communicator_does_not_deadlock(me):
    ep = me.communicator(2 * me.size)
    round_trip(me, ep)  # A process's first call can take longer to begin than the signal to come.
    args = Step(me, ep).dispatch_args()
    me.barrier()
    if me.rank == 0:
        with raises("signal handler"), alarm(0.2, ep.close):
            ep.dispatch(**args)
    me.barrier()
    with raises("rank 0", kind=PeerError):
        ep.check()
    round_trip(me, ep)


@contextlib.contextmanager
def alarm(seconds, handler):
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.one_node("the peer's rows must be here by the time that its send half returns")
@pytest.mark.parametrize("keep_input", [False, True])
@on_ranks(2, worlds=["cpu"])
def test_an_interrupted_call_that_still_succeeds_leaks_nothing(me, keep_input):
    ep = me.communicator(2)
    x = np.ones((64, 4096), "float32")  # Its sum is large enough to go to the heap.
    ids, weights = np.ones((64, 1), "int32"), np.ones((64, 1), "float32")
    got = ep.dispatch(x, ids, weights, heap=False)

    def interrupt_once_the_peer_has_sent():
        me.barrier()
        me.barrier()
        raise KeyboardInterrupt

    if me.rank == 0:
        pending = ep.combine_send(got.x, got.plan)
        with pytest.raises(KeyboardInterrupt), alarm(0.2, interrupt_once_the_peer_has_sent):
            pending.wait(keep_input=keep_input)
    else:
        me.barrier()
        pending = ep.combine_send(got.x, got.plan)
        me.barrier()
    if me.rank == 1 or keep_input:
        assert (pending.wait() == x).all()
    del pending
    assert ep.info.heap_used == 0
    for _ in range(2):
        round_trip(me, ep)


@on_ranks(1, worlds=["cpu"])
def test_ctrl_c_while_an_output_is_allocated_is_no_lack_of_memory(me):
    ep = me.communicator(1)
    x, ids = np.ones((4, 8), "float32"), np.zeros((4, 1), "int32")
    empty, raised = np.empty, []

    def interrupted_once(*args):
        if not raised:
            raised.append(True)
            raise KeyboardInterrupt
        return empty(*args)

    with mock.patch("numpy.empty", interrupted_once), pytest.raises(KeyboardInterrupt):
        ep.dispatch(x, ids)
    round_trip(me, ep)
