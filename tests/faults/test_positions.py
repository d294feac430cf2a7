"""An error need not stop all ranks in the same operation. They must not go on as if it had."""

import numpy as np
import pytest
from ferry_ep import PeerError
from support.failures import raises
from support.gradients import on_route
from support.graphs import Layer
from support.mishaps import on_layouts
from support.steps import Step, round_trip
from support.worlds import EACH_DEVICE, ONE_CUDA, on_ranks

three_ranks = on_layouts(3, "1", worlds=EACH_DEVICE, harms=False)
two_ranks = on_layouts(2, "1", worlds=("threads",), harms=False)


def layer_inputs(me):
    ids = np.tile(np.arange(3), (4, 1))
    return me.put(np.ones((4, 16), np.float32)), me.put(ids), me.put(np.ones((4, 3), np.float32))


def let_the_others_overtake(me):
    """Rank 0 gives up on a dispatch that the others then finish. Gives its result there."""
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
    ep, inputs, got = let_the_others_overtake(me)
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
    ep, inputs, got = let_the_others_overtake(me)
    if me.rank != 0:
        fail_in(ep, inputs, got, "combine")
    with ep.shrink() as again:
        assert (again.origins, again.resume_at) == ((0, 1, 2), None)


@three_ranks
def test_check_leaves_ranks_in_different_layers_stuck_until_they_recover(me):
    ep, inputs, got = let_the_others_overtake(me)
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
def test_a_late_ranks_good_result_counts_even_if_its_next_call_is_the_check(me):
    ep, _, _ = let_the_others_overtake(me)
    with raises("different operations", kind=PeerError):
        ep.check()


@three_ranks
def test_check_is_enough_if_the_late_ranks_have_not_begun_the_operation(me):
    ep = me.communicator(3, timeout=1.0 if me.rank == 0 else me.timeout)
    if me.rank == 0:
        with raises("is late", kind=PeerError):
            ep.dispatch(*layer_inputs(me))
    me.barrier()
    with raises("is late", kind=PeerError):
        ep.check()
    round_trip(me, ep)


@two_ranks
def test_a_check_that_only_the_late_rank_passes_is_a_difference(me):
    ep = me.communicator(3, timeout=0.5 if me.rank == 0 else me.timeout)
    if me.rank == 0:
        with raises("Recovery failed", kind=PeerError):
            ep.check()
    me.barrier()
    if me.rank == 1:
        ep.check()
    with raises("different operations", kind=PeerError):
        ep.check()


@two_ranks
def test_a_rank_that_moves_on_after_a_failed_recovery_is_not_taken_at_its_old_word(me):
    ep = me.communicator(3, timeout=0.5 if me.rank == 0 else me.timeout)
    inputs = layer_inputs(me)

    def fails(call, *words):
        with raises(*words, kind=PeerError):
            call()

    if me.rank == 0:
        fails(lambda: ep.dispatch(*inputs))
        fails(ep.check, "Recovery failed")
        fails(lambda: ep.dispatch(*inputs))
    me.barrier()
    if me.rank == 1:
        fails(ep.check)
    me.barrier()
    fails(ep.check if me.rank == 0 else lambda: ep.dispatch(*inputs), "recover")
    me.barrier()
    fails(ep.check, "different operations")
    me.barrier()
    assert ep.recover(at=me.rank) == 0


@two_ranks
def test_a_sum_that_has_not_been_released_counts(me):
    ep = me.communicator(3, timeout=0.5 if me.rank == 0 else me.timeout)
    inputs = layer_inputs(me)
    got = ep.dispatch(*inputs)
    ep.dispatch(*inputs)
    if me.rank == 0:
        with raises("is late", kind=PeerError):
            ep.combine(got.x, got.plan)
    me.barrier()
    if me.rank == 1:
        pending = ep.combine_send(got.x, got.plan)
        pending.wait(keep_input=True)
        fail_in(ep, inputs, got, "dispatch")
    with raises("different operations"):
        ep.shrink(timeout=me.timeout)


@on_ranks(2, worlds=ONE_CUDA)
def test_among_replays_only_an_error_or_a_step_says_where_a_rank_is(me):
    ep = me.communicator(4)
    Layer(me, ep).verify()
    with raises("different operations"):
        ep.shrink()
    ep.shrink(at=3).close()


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
