"""Placement tables, replicas and load counts."""

import ferry_ep
import numpy as np
import pytest
from support.data import assert_same
from support.failures import raises
from support.rank import PATHS
from support.steps import LAYOUTS, REDUCTIONS, Step, round_trip
from support.worlds import EACH_DEVICE, on_ranks

SHUFFLED = [[5, 0], [3, 1], [2, 4]]
REPLICATED = [[0, 1, -1, 2], [0, 3, 0, 4], [5, -1, 1, 0]]
LOPSIDED = [[-1] * 6, [0, 1, 2, 3, 4, 5], [-1, -1, 3, -1, -1, -1]]


def load_of(steps, experts):
    ids = np.concatenate([mine.ravel() for step in steps for mine in step.ids])
    return np.bincount(ids[ids >= 0], minlength=experts)


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3)
def test_tables_change_between_steps(me, path):
    ep = me.communicator(6, path, reduction=REDUCTIONS[path in ("small", "staged")])
    for table in (SHUFFLED, REPLICATED, LOPSIDED, None):
        ep.set_placement(table)
        assert ep.local_experts == (len(table[0]) if table else 2)
        for layout in LAYOUTS if table is REPLICATED else ["expert"]:
            round_trip(me, ep, placement=table, layout=layout, alignment=2)
        if table is REPLICATED:
            round_trip(me, ep, placement=table, weights=False, index="int32", topk=35)


@on_ranks(3, worlds=EACH_DEVICE)
def test_a_plan_keeps_its_placement(me):
    ep = me.communicator(6, "mixed")
    ep.set_placement(me.put(np.int64(REPLICATED)))
    step = Step(me, ep, placement=REPLICATED)
    plan = step.dispatch().plan
    ep.set_placement(SHUFFLED)
    step.combine(plan)
    Step(me, ep, like=step).dispatch(plan)


@on_ranks(3, worlds=EACH_DEVICE)
def test_bad_tables(me):
    ep = me.communicator(6)
    for table, value in (
        ([[0, 1], [2, 3], [5, 5]], "expert 4"),
        ([[0, 1, 6], [2, 3, -1], [4, 5, -1]], "6"),
        ([[0, 1, -2], [2, 3, -1], [4, 5, -1]], "-2"),
        ([[0, 1, 2**32], [2, 3, -1], [4, 5, -1]], str(2**32)),
        ([[0, 1, 2], [3, 4, 5]], "3 ranks"),
        ([[0, 1], [2, 3], [4]], "length"),
        (np.float64(SHUFFLED), "float64"),
        (np.arange(3 * 1400).reshape(3, -1) % 6, "1400"),
    ):
        with raises(value):
            ep.set_placement(table)
    round_trip(me, ep)


@on_ranks(3, worlds=EACH_DEVICE)
def test_tables_that_differ_between_ranks(me):
    ep = me.communicator(6)
    ep.set_placement(SHUFFLED[::-1] if me.rank == 1 else SHUFFLED)
    with raises("rank 1", "placement"):
        ep.dispatch(**Step(me, ep).dispatch_args())
    ep.set_placement(SHUFFLED)
    round_trip(me, ep, placement=SHUFFLED)


@on_ranks(3, worlds=EACH_DEVICE)
def test_load_counts_fresh_dispatches_by_expert(me):
    ep = me.communicator(6, "mixed")
    steps = []
    for table, layout in zip((None, REPLICATED, SHUFFLED), LAYOUTS, strict=True):
        ep.set_placement(table)
        steps.append(Step(me, ep, placement=table, layout=layout))
        steps[-1].dispatch(steps[-1].dispatch().plan)
        assert_same(ep.expert_load(), load_of(steps, 6), "the load")
    assert_same(ep.expert_load(reset=True), load_of(steps, 6), "the load")
    assert not ep.expert_load().any()


@on_ranks(4, worlds=EACH_DEVICE)
def test_balancing_relieves_the_busiest_rank(me):
    ep = me.communicator(32)
    case = {"tokens": 500, "hidden": 8, "routing": "skewed"}
    before = me.gather(len(round_trip(me, ep, **case).x))
    table = ferry_ep.balance(ep.expert_load(), me.size, 10)
    ep.set_placement(table)
    after = me.gather(len(round_trip(me, ep, placement=table, **case).x))
    assert max(before) > 2.5 * np.mean(before)
    assert max(after) < 1.1 * np.mean(after)


@pytest.mark.parametrize("routing", ["equal", "periodic", "one token"])
@on_ranks(4, worlds=EACH_DEVICE)
def test_replicas_get_equal_shares_whatever_the_routing(me, routing):
    ep = me.communicator(5)
    table = [[0, 1 + rank] for rank in range(4)]
    ep.set_placement(table)
    ids = np.zeros((1 if routing == "one token" else 2000, 1), np.int64)
    if routing == "periodic":
        ids[:, 0] = np.arange(2000) % 4
    case = {"ids": [ids] * 4, "hidden": 8, "weights": False, "placement": table}
    shares = me.gather(int(round_trip(me, ep, **case).counts[0]))
    assert shares == [(ids == 0).sum()] * 4


@on_ranks(1, worlds=EACH_DEVICE)
def test_so_do_those_of_one_ranks_tokens(me):
    ep, table = me.communicator(2), [[0, 0, 0, 0, 1]]
    ep.set_placement(table)
    ids = [np.zeros((4000, 1), np.int64)]
    counts = me.get(round_trip(me, ep, ids=ids, hidden=8, weights=False, placement=table).counts)
    assert (abs(counts[:4] - 1000) < 100).all()
