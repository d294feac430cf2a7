"""An error need not stop all ranks in the same operation. They must not go on as if it had."""

import numpy as np
import pytest
from ferry_ep import PeerError
from support.failures import raises
from support.gradients import on_route
from support.mishaps import on_layouts
from support.steps import Step, round_trip
from support.worlds import EACH_DEVICE, on_ranks

three_ranks = on_layouts(3, "1", worlds=EACH_DEVICE, harms=False)


def layer_inputs(me):
    ids = np.tile(np.arange(3), (4, 1))
    return me.put(np.ones((4, 16), np.float32)), me.put(ids), me.put(np.ones((4, 3), np.float32))


def let_rank_1_overtake(me):
    """Rank 0 gives up on a dispatch that rank 1 then finishes. Gives its result there.

    Rank 2 takes part in that dispatch only.
    """
    ep = me.communicator(3, timeout=1.0 if me.rank == 0 else me.timeout)
    inputs, got = layer_inputs(me), None
    ep.dispatch(*inputs)
    me.barrier()
    if me.rank == 0:
        with raises("is late", kind=PeerError):
            ep.dispatch(*inputs)
    me.barrier()
    if me.rank != 0:
        got = ep.dispatch(*inputs)
    me.barrier()
    return ep, inputs, got


def fail_in(ep, inputs, got, call):
    """On a GPU the host may need a call that waits, to hear of it."""
    with raises(kind=PeerError):
        if call == "combine":
            ep.combine(got.x, got.plan)
        ep.dispatch(*inputs)


@three_ranks
def test_shrink_refuses_ranks_in_different_layers_and_gives_the_earliest(me):
    ep, inputs, got = let_rank_1_overtake(me)
    if me.rank == 2:
        return ep.close()
    if me.rank == 1:
        fail_in(ep, inputs, got, "dispatch")
    with raises("ranks 0 and 1 stopped in different operations", r"shrink\(at=step\)"):
        ep.shrink()
    with raises("only some"):
        ep.shrink(at=7 if me.rank else None)
    with ep.shrink(at=7 + me.rank) as smaller:
        assert (smaller.origins, smaller.resume_at) == ((0, 1), 7)
        got = smaller.dispatch(*inputs)
        assert (me.get(smaller.combine(got.x, got.plan)) == 2).all()
    return None


@on_layouts(3, "1", worlds=("threads", "cpu"), harms=False)
def test_a_dispatch_and_its_own_combine_are_one_place_to_resume_from(me):
    ep, inputs, got = let_rank_1_overtake(me)
    if me.rank != 0:
        fail_in(ep, inputs, got, "combine")
    with ep.shrink() as again:
        assert (again.origins, again.resume_at) == ((0, 1, 2), None)


@three_ranks
def test_check_leaves_ranks_in_different_layers_stuck_until_they_recover(me):
    ep, inputs, got = let_rank_1_overtake(me)
    if me.rank != 0:
        fail_in(ep, inputs, got, "dispatch")
    for _ in range(2):
        with raises("is late", "ranks 0 and 1 in different operations", "recover", kind=PeerError):
            ep.check()
        assert ep.info.stuck
    assert ep.recover(at=5 + (me.rank > 0)) == 5
    round_trip(me, ep)
    ep.check()


@three_ranks
def test_check_recovers_ranks_that_went_on_to_make_the_same_calls(me):
    ep, inputs, got = let_rank_1_overtake(me)
    fail_in(ep, inputs, got, "dispatch")
    with raises("is late", kind=PeerError):
        ep.check()
    round_trip(me, ep)


@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_recover_ends_whatever_the_others_are_doing(me):
    """Rank 0 has an error of its own. Rank 1 is in a dispatch, and the rest are in a check."""
    ep = me.communicator()
    args = Step(me, ep).dispatch_args()
    for turn in range(2):
        if me.rank != 0:
            with raises("recover", kind=PeerError):
                ep.dispatch(**args) if me.rank == 1 else ep.check()
        assert ep.recover(at=10 * turn + me.size - me.rank) == 10 * turn + 1
        round_trip(me, ep)


@on_layouts(2, "1", "1+1", worlds=("threads",), harms=False)
def test_recover_names_a_rank_that_is_gone(me):
    ep = me.communicator(2)
    if me.rank == 1:
        return ep.close()
    with raises("rank 1 has closed", kind=PeerError):
        ep.recover(at=0)
    return None


@pytest.mark.parametrize("route", ["native", "portable"])
@on_ranks(2, worlds=("cpu",))
def test_a_step_is_a_whole_number_and_the_lowest_wins(me, route):
    with on_route(me, route) as communicator:
        ep = communicator(2)
        for bad in (-1, 1.5, "1", 2**63):
            with raises("recover", "at is"):
                ep.recover(at=bad)
            with raises("shrink"):
                ep.shrink(at=bad)
        assert ep.recover(at=np.int64(2**62 + me.rank)) == 2**62
