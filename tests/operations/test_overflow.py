"""With `overflow=`, rows that do not fit set a flag, and the group carries on."""

import numpy as np
import pytest
from support.failures import sticks
from support.graphs import capture, needs_torchs_cache
from support.mishaps import on_layouts
from support.rank import PATHS
from support.steps import LAYOUTS, Step, round_trip
from support.worlds import CUDA, EACH_DEVICE, on_ranks


def new_flag(me):
    return me.put(np.zeros(1, np.int32))


def one_row_short(step, rank):
    """The arguments of a step with tight capacities, less one row on that rank."""
    args = step.dispatch_args()
    return args | {"capacity": args["capacity"] - (step.me.rank == rank)}


def crowded_step(me, ep, **case):
    """A step in which every rank has rows to receive."""
    ids = [np.arange(4 * tokens).reshape(tokens, 4) % ep.num_experts for tokens in (13, 7, 21)]
    return Step(me, ep, ids=[ids[rank % 3] for rank in range(me.size)], capacity="tight", **case)


def experts_output(me, ep, got, in_heap=False):
    ones = np.ones(tuple(got.x.shape), "bfloat16")
    if not in_heap:
        return me.put(ones)
    rows = ep.empty(ones.shape, me.dtype("bfloat16"))
    me.write(rows, ones)
    return rows


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, or_more=True)
def test_overflow_sets_the_flag_and_the_group_carries_on(me, path):
    ep = me.communicator(2 * me.size, path)
    for short, layout in enumerate(LAYOUTS):
        step, flag = crowded_step(me, ep, layout=layout), new_flag(me)
        fitting = ep.dispatch(**step.dispatch_args(), overflow=flag)
        step.verify_dispatch(fitting)
        assert me.get(flag) == 0

        got = ep.dispatch(**one_row_short(step, short), overflow=flag)
        again = ep.dispatch(**step.dispatch_args(got.plan))
        sums = [
            ep.combine(experts_output(me, ep, got, in_heap), got.plan) for in_heap in (False, True)
        ]
        step.combine(fitting.plan)
        assert me.get(flag) == 1
        assert not me.get(got.counts).any()
        assert not me.get(again.counts).any()
        assert all(np.isnan(me.get(each).astype("float32")).all() for each in sums)

        step.verify_dispatch(ep.dispatch(**step.dispatch_args(), overflow=flag))
        assert me.get(flag) == 1, "only the caller clears the flag"
    ep.check()


@pytest.mark.parametrize("path", ["small", "staged"])
@on_ranks(3, or_more=True)
def test_overflow_among_operations_in_flight(me, path):
    ep = me.communicator(2 * me.size, path)
    step, flag = crowded_step(me, ep), new_flag(me)
    for _ in range(3):
        first = ep.dispatch_send(**one_row_short(step, 1), overflow=flag)
        second = ep.dispatch_send(**step.dispatch_args())
        got = first.wait()
        sums = ep.combine_send(experts_output(me, ep, got), got.plan)
        fitting = second.wait()
        assert np.isnan(me.get(sums.wait()).astype("float32")).all()
        step.verify_dispatch(fitting)
        step.combine(fitting.plan)
    assert me.get(flag) == 1
    ep.check()


@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_mistakes_are_still_errors(me):
    ep = me.communicator(2 * me.size)
    step, flag = crowded_step(me, ep), new_flag(me)
    with sticks(me, ep, "rank 1 has .*an overflow flag"):
        ep.dispatch(**step.dispatch_args(), overflow=flag if me.rank == 1 else None)
    assert me.get(flag) == 0

    fitting = step.dispatch()
    overflowed = ep.dispatch(**one_row_short(step, 0), overflow=flag)
    got = overflowed if me.rank == 2 else fitting
    with sticks(me, ep, "rank 2 passed the plan of a dispatch that failed"):
        ep.combine(experts_output(me, ep, got), got.plan)
    with sticks(me, ep, "rank 1 has .*not weighted"):
        ep.combine(experts_output(me, ep, overflowed), overflowed.plan, weighted=me.rank != 1)
    round_trip(me, ep)


@pytest.mark.parametrize("absent", [0, 2])
@on_layouts(3, "1", "2+1", worlds=("cpu", "cuda-tma"), harms=False)
def test_overflow_while_a_rank_is_masked(me, absent):
    ep, tokens = me.communicator(me.size, masks=True, reduction="exact"), 4
    x = me.put(np.ones((tokens, 64), "bfloat16"))
    ids = me.put(np.ones((tokens, 1), np.int64))
    me.barrier()
    if me.rank != absent:
        ep.mask(absent)
        for capacity in (2 * tokens - 1, 2 * tokens):
            flag, fits = new_flag(me), capacity == 2 * tokens
            got = ep.dispatch(x, ids, capacity=capacity, overflow=flag)
            sums = me.get(ep.combine(got.x, got.plan, weighted=False)).astype("float32")
            assert me.get(flag) == (not fits)
            assert (sums == 1 if fits else np.isnan(sums)).all()
    me.barrier()
    ep.unmask(absent)
    ep.check()


@needs_torchs_cache
@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(2, worlds=CUDA, or_more=True)
def test_a_graph_overflows_and_then_fits(me, path):
    ep, tokens = me.communicator(me.size, path), 16
    x = me.put(np.ones((tokens, 64), "bfloat16"))
    spread, crowded = np.full((tokens, 1), me.rank), np.zeros((tokens, 1), np.int64)
    ids, flag = me.put(spread), new_flag(me)

    def layer():
        got = ep.dispatch(x, ids, capacity=tokens, overflow=flag.zero_())
        return ep.combine(got.x, got.plan, weighted=False)

    replay = capture(me, layer)
    for routing in (crowded, spread, crowded, crowded, spread):
        me.write(ids, routing)
        sums = me.get(replay()).astype("float32")
        assert me.get(flag) == (routing is crowded)
        assert (np.isnan(sums) if routing is crowded else sums == 1).all()
    ep.check()
