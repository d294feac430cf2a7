"""A rank that is dead, late, stopped, cut off or out of step is named as just that."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import ferry_ep
import numpy as np
import pytest
from ferry_ep import PeerError
from support.failures import raises, sticks
from support.folders import FolderGroup, eventually
from support.mishaps import DEAD, on_layouts, set_link, stopped
from support.process import variables
from support.steps import Step, round_trip
from support.worlds import ONE_CUDA, TORCH


@contextlib.contextmanager
def promptly(me):
    """For a communicator whose timeout is `4 * me.timeout`."""
    start = time.monotonic()
    yield
    assert time.monotonic() - start < me.timeout


def assert_device_works(me):
    assert me.get(me.put(np.arange(100)) * 2).sum() == 9900


@on_layouts(4, "1", "2x2", worlds=TORCH)
def test_a_dead_rank_is_named_on_every_survivor(me):
    """Across nodes, rank 0 has no connection to it, and it is rank 1's relay."""
    ep = me.communicator(8, timeout=4 * me.timeout)
    step = Step(me, ep)
    routing, sums = step.dispatch_args(), step.combine_args()
    plan = step.dispatch().plan
    assert ep.lost_ranks() == ()
    me.barrier()
    if me.rank == 3:
        time.sleep(0.1)
        me.die()
    with promptly(me):
        if me.rank == 2:  # The only witness on that node is in no call, until all the others know.
            assert eventually(ep.lost_ranks, me.timeout)
        else:
            with raises(f"rank 3 {DEAD}", "shrink", kind=PeerError):
                if me.rank == 1:
                    ep.combine(plan=plan, **sums)
                ep.dispatch(**routing)
        assert ep.lost_ranks() == (3,)
        me.barrier()
        for _ in range(2):
            with raises(f"rank 3 {DEAD}", kind=PeerError):
                ep.check()
        ep.close()
    assert_device_works(me)


def fork_an_idle_child(me):
    """It holds every descriptor of this process until the test's other ranks have ended."""
    others = [pid for pid in me.gather(os.getpid()) if pid != os.getpid()]
    if me.rank == me.size - 1 and os.fork() == 0:
        done = Path(me.folder, "done")
        eventually(lambda: done.exists() or not os.path.exists(f"/proc/{others[0]}"), 100)
        os._exit(0)


@on_layouts(3, "1+2")
def test_a_forked_child_does_not_hide_its_parents_death(me):
    """The child keeps the connections open, so rank 0 can hear of it only from rank 1."""
    ep = me.communicator(6, timeout=4 * me.timeout)
    args = Step(me, ep).dispatch_args()
    fork_an_idle_child(me)
    if me.rank == 2:
        me.die()
    with promptly(me):
        with raises(f"rank 2 {DEAD}", kind=PeerError):
            ep.dispatch(**args)
        me.barrier()
        ep.close()
    me.barrier()
    Path(me.folder, "done").touch()


@on_layouts(3, "2+1", harms=False)
def test_a_forked_child_that_exits_takes_nothing_with_it(me):
    ep = me.communicator(6)
    if (child := os.fork()) == 0:
        ferry_ep.communicator._close_all()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    time.sleep(0.25)
    assert ep.lost_ranks() == ()
    round_trip(me, ep)


@on_layouts(2, "1", harms=False)
def test_a_forked_child_leaves_the_operations_in_flight_to_its_parent(me):
    ep = me.communicator(4)
    step = Step(me, ep)
    pending = ep.dispatch_send(**step.dispatch_args())
    me.barrier()
    if (child := os.fork()) == 0:
        ep.close()  # As `sys.exit` would, by leaving a `with` block or by collecting it.
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    step.verify_dispatch(pending.wait())
    round_trip(me, ep)


@on_layouts(4, "1", "2x2", worlds=("threads", *ONE_CUDA), harms=False)
def test_a_late_rank_is_named_as_alive_with_its_latest_call(me):
    timeout = 1.5 if me.timeout <= 20 else 4
    ep = me.communicator(8, timeout=timeout)
    step = Step(me, ep)
    args = step.dispatch_args()
    me.barrier()
    ep.dispatch(**args)
    start = min(me.gather(time.monotonic()))
    if me.rank != 3:
        calls = "Its latest call is number 1, a dispatch, and this rank's is number 2"
        with raises("rank 3 is late", "It is alive", calls, kind=PeerError):
            ep.dispatch(**args)
        assert time.monotonic() - start >= timeout
    me.barrier()
    assert ep.lost_ranks() == ()
    with raises("rank 3", kind=PeerError):
        ep.check()
    step.dispatch()


@on_layouts(4, "1", "2x2", harms=False)
def test_a_stopped_rank_gives_no_sign_of_life_and_can_come_back(me):
    ep = me.communicator(8, timeout=me.timeout / 10)
    step = Step(me, ep)
    args = step.dispatch_args()
    with stopped(me, 3):
        if me.rank != 3:
            with raises("rank 3 is late", r"no sign of life for \d+\.\d s", kind=PeerError):
                ep.dispatch(**args)
            assert ep.lost_ranks() == ()
    me.barrier()
    with raises("rank 3", kind=PeerError):
        ep.check()
    step.dispatch()


@pytest.mark.slow
@on_layouts(3, "1", "2+1")
def test_a_long_stop_within_the_timeout_is_no_death(me):
    """As under a debugger. It outlasts every keep-alive of the link."""
    ep = me.communicator(6, timeout=4 * me.timeout)
    step = Step(me, ep, tokens=2000, hidden=1024)
    with stopped(me, 2):
        pending = ep.dispatch_send(**step.dispatch_args())
        time.sleep(25 * (me.rank != 2))
    step.verify_dispatch(pending.wait())
    ep.check()


@on_layouts(3, "2+1", netns=True, harms=False)
def test_a_rank_that_is_cut_off_is_named(me):
    ep = me.communicator(6, timeout=me.timeout / 10)
    args = Step(me, ep).dispatch_args()
    me.barrier()
    if me.rank == 2:
        set_link(me, "down")
    try:
        me.barrier()
        culprit = "rank [01]" if me.rank == 2 else "rank 2"
        with raises(f"{culprit} (is late.*no sign of life|{DEAD})", kind=PeerError):
            ep.dispatch(**args)
        me.barrier()
    finally:
        if me.rank == 2:
            set_link(me, "up")


@on_layouts(4, "1", "2x2", worlds=("threads", *ONE_CUDA), harms=False)
def test_ranks_out_of_step_get_a_table(me):
    ep = me.communicator(8)
    step = Step(me, ep, capacity="loose")
    plan = step.dispatch().plan
    routing, sums = step.dispatch_args(), step.combine_args()
    table = ("In operation 2:", "dispatch +rank 2", "combine +ranks 0-1, 3")
    with sticks(me, ep, "rank 2 is out of step", *table, kind=PeerError):
        if me.rank == 2:
            ep.dispatch(**routing)
        else:
            ep.combine(plan=plan, **sums)
    round_trip(me, ep)


@on_layouts(3, "1", "1+2", worlds=TORCH, harms=False)
def test_ctrl_c_interrupts_every_wait(me):
    ep = me.communicator(6, "direct", timeout=4 * me.timeout)
    step = Step(me, ep)
    plan = step.dispatch().plan
    routing, sums = step.dispatch_args(), step.combine_args()

    def interrupt(call):
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with promptly(me), pytest.raises(KeyboardInterrupt):
            call()
        signal.signal(signal.SIGINT, previous)

    def combine():
        ep.combine(plan=plan, **sums)
        ep.check()  # On CUDA this is where the host waits.

    for calls in (
        [lambda: ep.dispatch(**routing), ep.check],  # This check waits for the others to recover.
        [lambda: ep.dispatch_send(**routing).wait()],
        [combine],
        [ep.check],
    ):
        me.barrier()
        for call in calls * (me.rank == 0):
            interrupt(call)
        me.barrier()
        with promptly(me), raises("rank 0", kind=ferry_ep.Error):
            ep.check()
            ep.check()  # The first may have met the one that rank 0 began.
        # The others have passed a check that rank 0 has not, or its host has run past the combine.
        if calls == [ep.check] or (me.cuda and calls == [combine]):
            ep.recover(at=0)
        round_trip(me, ep)


LEAVER = """
import ctypes, sys
import ferry_ep, numpy as np
from support.folders import FolderGroup

group = FolderGroup(sys.argv[1], "job", 1, 2, 100)
ep = ferry_ep.Communicator(group, 2, "cpu", node_id=sys.argv[2], num_sms=1)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(ep))  # As a framework's cache might: never collected.
rows = np.arange(100 * 4096, dtype=np.float32).reshape(100, -1)
ep.dispatch(rows, np.zeros((100, 1), np.int64))
"""


@pytest.mark.parametrize("node", ["here", "elsewhere"])
def test_a_script_that_never_closes_is_not_dead_and_loses_no_send(tmp_path, node):
    environment = {"FERRY_TRANSPORT": "tcp"}
    folder = Path(__file__).parents[1]
    command = [sys.executable, "-c", LEAVER, tmp_path, node]
    with variables(environment), subprocess.Popen(command, cwd=folder) as leaver:
        group = FolderGroup(tmp_path, "job", 0, 2, 100)
        with ferry_ep.Communicator(group, 2, "cpu", node_id="here", timeout=100) as ep:
            nothing = np.zeros((0, 4096), np.float32), np.zeros((0, 1), np.int64)
            pending = ep.dispatch_send(*nothing)
            assert leaver.wait(100) == 0
            time.sleep(0.25)
            assert np.array_equal(pending.wait().x.ravel(), np.arange(100 * 4096))
            with raises("rank 1 has closed", kind=PeerError):
                ep.dispatch(*nothing)
