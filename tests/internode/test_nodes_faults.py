"""Faults reach ranks that have no connection to the culprit, and the group recovers together."""

import time

import numpy as np
import pytest
from ferry_ep import PeerError
from support import topologies
from support.failures import raises, sticks
from support.rank import MIB
from support.steps import Step, round_trip
from support.worlds import on_nodes

both_schedules = pytest.mark.parametrize("path", ["small", "staged"])


def far_rank(me):
    """The last rank, which is neither on rank 0's node nor its neighbour."""
    culprit = me.size - 1
    assert me.nodes[culprit] != me.nodes[0]
    assert culprit not in topologies.neighbours(me.nodes, 0)
    return culprit, f"rank {culprit}"


@both_schedules
@on_nodes("3x2", "2+4")
def test_bad_input_far_away(me, path):
    ep = me.communicator(2 * me.size, path)
    culprit, name = far_rank(me)
    step = Step(me, ep, tokens=9)
    plan = step.dispatch().plan
    bad_ids = step.ids[culprit].copy()
    bad_ids[5, 2] = 777

    def spoiled(args, changes):
        return args | changes if me.rank == culprit else args

    for changes, *values in (
        ({"layout": "diagonal"}, "diagonal"),
        ({"topk_idx": me.put(bad_ids)}, "777", "token 5"),
        ({"x": me.put(np.zeros((9, 80), "bfloat16"))}, "80"),
        ({"layout": "rank"}, "layout"),
    ):
        with raises("dispatch", name, *values):
            ep.dispatch(**spoiled(step.dispatch_args(), changes))
        step.combine(plan)

    rows = step.routes[culprit].source.size
    with sticks(me, ep, name, "capacity", str(rows), str(rows - 1)):
        ep.dispatch(**spoiled(step.dispatch_args() | {"capacity": 999}, {"capacity": rows - 1}))
    for changes, value in (
        ({"plan": None}, "plan"),
        ({"x": me.put(np.zeros((rows, 88), "bfloat16"))}, "88|176"),
    ):
        with sticks(me, ep, "combine", name, value):
            ep.combine(**spoiled(step.combine_args() | {"plan": plan}, changes))
    round_trip(me, ep)


@both_schedules
@on_nodes("3x2")
def test_a_whole_node_that_disagrees(me, path):
    """Each node agrees within itself, so only the others' headers can show it."""
    ep = me.communicator(12, path)
    step = Step(me, ep, tokens=9, capacity="loose")
    plan = step.dispatch().plan
    routing, sums = step.dispatch_args(), step.combine_args()
    wider = {"x": me.put(np.zeros((9, 80), "bfloat16"))} if me.node == 2 else {}
    with sticks(me, ep, "rank [45]", "80"):
        ep.dispatch(**routing | wider)
    with sticks(me, ep, "rank [45]", "dispatch", "combine", kind=PeerError):
        if me.node == 2:
            ep.dispatch(**routing)
        else:
            ep.combine(plan=plan, **sums)
    round_trip(me, ep)


@on_nodes("2x2")
def test_failed_operations_leak_no_credit(me):
    """Their rows add up to many rings."""
    ep = me.communicator(8, window_bytes=MIB)
    culprit, name = far_rank(me)
    step = Step(me, ep, tokens=(20, 20, 20, 8), hidden=512)
    good = step.dispatch_args()
    bad_ids = me.put(np.full_like(step.ids[culprit], 777))
    for turn in range(me.rounds(40)):
        changes = {"layout": "diagonal"} if turn % 2 else {"topk_idx": bad_ids}
        with raises(name):
            ep.dispatch(**good | changes if me.rank == culprit else good)
    round_trip(me, ep, tokens=400, hidden=512)


@pytest.mark.parametrize(("operation", "path"), [("dispatch", "staged"), ("combine", "small")])
@on_nodes("3x2")
def test_a_late_rank_far_away_is_named_and_check_recovers(me, operation, path):
    """Rank 0 waits for its neighbour, which waits for the culprit. It must not blame the former."""
    ep = me.communicator(12, path, timeout=me.timeout / 10)
    culprit, name = far_rank(me)
    step = Step(me, ep, tokens=30, routing="distinct")
    routing, sums = step.dispatch_args(), step.combine_args()
    me.barrier()
    plan = ep.dispatch(**routing).plan
    if me.rank != culprit:
        with raises(f"{name} is late", kind=PeerError):
            if operation == "combine":
                ep.combine(plan=plan, **sums)
            # On CUDA it takes a call that waits to see what became of the combine.
            if operation == "dispatch" or me.cuda:
                ep.dispatch(**routing)
    me.barrier()
    with raises(f"{name} is late", kind=PeerError):
        ep.check()
    if me.cuda and operation == "combine":  # The others' hosts have run past it.
        ep.recover(at=0)
    step.combine(plan)
    round_trip(me, ep, tokens=300, hidden=512)


@on_nodes("3x2")
def test_a_closed_rank_far_away_is_named_without_a_timeout(me):
    ep = me.communicator(12)
    culprit, name = far_rank(me)
    args = Step(me, ep).dispatch_args()
    start = time.monotonic()
    if me.rank == culprit:
        ep.close()
    else:
        with raises(f"{name} has closed", kind=PeerError):
            ep.dispatch(**args)
    assert time.monotonic() - start < me.timeout / 2
    me.barrier()


@pytest.mark.parametrize("operation", ["dispatch", "combine"])
@on_nodes("2x2", "1+3")
def test_close_right_after_the_last_operation_fails_no_peer(me, operation):
    """Node 0 only sends in this operation, so it may be done long before its rows have landed."""
    source, target = (0, me.size - 1) if operation == "dispatch" else (me.size - 1, 0)
    for turn, (path, tokens) in enumerate(2 * [("small", 100), ("direct", 300), ("staged", 300)]):
        ep = me.communicator(me.size, path)
        ids = [np.full((tokens * (rank == source), 1), target) for rank in range(me.size)]
        step = Step(me, ep, ids=ids, hidden=1024, capacity="tight")
        if operation == "dispatch":
            pending = ep.dispatch_send(**step.dispatch_args())
        else:
            pending = ep.combine_send(plan=step.dispatch().plan, **step.combine_args())
        time.sleep(0.05 * (me.node == 1 and turn < 3))
        result = pending.wait()
        ep.close()
        (step.verify_dispatch if operation == "dispatch" else step.verify_combine)(result)


@pytest.mark.parametrize("moment", ["between calls", "between halves"])
@on_nodes("3x2", "2+1", worlds=["cpu"])
def test_a_killed_process_is_named(me, moment):
    ep = me.communicator(2 * me.size, "staged", timeout=me.timeout / 10)
    victim = me.size - 1
    step = Step(me, ep, tokens=300, hidden=512)
    args = step.dispatch_args()
    me.barrier()
    ep.dispatch(**args)
    me.barrier()
    if me.rank == victim:
        if moment == "between halves":
            ep.dispatch_send(**args)
        me.die()
    with raises(f"rank {victim}", kind=PeerError) as caught:
        ep.dispatch(**args)
    assert f": rank {victim}" in str(caught.value), "another rank is blamed first"
    me.barrier()
    start = time.monotonic()
    ep.close()
    assert time.monotonic() - start < me.timeout / 2
