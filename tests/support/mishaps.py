"""Kill, stop or cut off one of a test's own ranks, and carry on with the rest."""

import contextlib
import copy
import os
import signal
import subprocess

import numpy as np
import pytest

from support.data import assert_same
from support.folders import FolderGroup, eventually
from support.steps import Step
from support.worlds import on_ranks

DEAD = "has died or cannot be reached"


def on_layouts(size, *topologies, worlds=("cpu",), netns=None, harms=True):
    """`size` ranks on each of these topologies, which may include "1", whatever `--nodes` says.

    A test that `harms` a process for good gets its own, and never runs under MPS, where the death
    of one client may fault the others.
    """

    def decorate(body):
        test = on_ranks(size, worlds=worlds, fresh={} if harms else None)(body)
        if harms:
            shared = "CUDA_MPS_PIPE_DIRECTORY" in os.environ
            test = pytest.mark.skipif(shared, reason="no process is killed under MPS")(test)
        return pytest.mark.nodes(*topologies, netns=netns)(test)

    return decorate


def among(me, ranks):
    """This rank's view of a group of just these ranks."""
    view = copy.copy(me)
    view.rank, view.size = list(ranks).index(me.rank), len(ranks)
    return view


def group_of(me, ranks, name, timeout=None, **hooks):
    """A group of these ranks, which needs nothing from the others, not even their barrier."""
    ranks = list(ranks)
    patience = timeout or 3 * me.timeout
    return FolderGroup(me.folder, name, ranks.index(me.rank), len(ranks), patience, **hooks)


def meet(me, ranks, name):
    group_of(me, ranks, name).all_gather(b"")


def without(me, *lost):
    return [rank for rank in range(me.size) if rank not in lost]


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] == "T"


@contextlib.contextmanager
def stopped(me, victim):
    """The victim's process stands still while the others are in the block. Collective."""
    pid, others = me.gather(os.getpid())[victim], without(me, victim)
    if me.rank == victim:
        os.kill(pid, signal.SIGSTOP)
        yield
        return
    try:
        assert eventually(lambda: is_stopped(pid), me.timeout)
        yield
        meet(me, others, "wake")
    finally:
        os.kill(pid, signal.SIGCONT)


def set_link(me, state):
    """Take this rank's node off the network, or put it back."""
    assert me.in_namespace, "only a namespace of the test's own may be cut off"
    subprocess.run(["ip", "link", "set", me.interface, state], check=True)


def default_table(experts, ranks):
    places = np.arange(-(-experts // ranks) * ranks)
    return np.where(places < experts, places, -1).reshape(ranks, -1)


def assert_flags(step, got, table):
    """Just those slots are flagged whose expert is not in `table`. Gives how many."""
    ids = step.ids[step.me.rank]
    want = (ids >= 0) & ~np.isin(ids, table)
    if np.isin(np.arange(step.ep.num_experts), table).all():
        assert got.dropped is None
    else:
        assert_same(step.me.get(got.dropped), want, "dropped")
    return int(want.sum())


def carry_on(me, ep, table, halves=False, **case):
    """A round trip in which only the experts of `table` are left. Gives the slots dropped."""
    step = Step(me, ep, placement=table, **case)
    args = step.dispatch_args()
    got = ep.dispatch_send(**args).wait() if halves else ep.dispatch(**args)
    step.verify_dispatch(got)
    step.combine(got.plan)
    return assert_flags(step, got, table)
