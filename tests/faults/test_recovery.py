"""The survivors of a loss agree on who they are, and carry on."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ferry_ep
import numpy as np
import pytest
from ferry_ep import LeftOutError, PeerError, recovery
from support.failures import raises
from support.folders import FolderGroup, FolderStore, eventually
from support.graphs import Layer
from support.mishaps import (
    DEAD,
    among,
    assert_flags,
    carry_on,
    default_table,
    group_of,
    on_layouts,
    stopped,
    without,
)
from support.steps import LAYOUTS, REDUCTIONS, Step, round_trip
from support.worlds import ONE_CUDA, TORCH, on_ranks


def prefill_and_decode(me, ep, table):
    """Gives how many of this rank's slots were dropped."""
    dropped = sum(
        carry_on(me, ep, table, **case)
        for case in (
            {"tokens": (400, 150, 0), "hidden": 256, "alignment": 8},
            {"tokens": (200, 300), "layout": "rank", "index": "int32"},
            {"tokens": 16, "layout": "masked", "hidden": 256, "quantize": "fp8"},
            {"tokens": (1, 8), "capacity": "tight", "halves": True, "biases": 1},
        )
    )
    if me.cuda:
        layer = Layer(me, ep, tokens=16, layout="masked", placement=table)
        for _ in range(2):
            step = layer.verify()
            assert_flags(step, layer.replay()[0], table)
    ep.check()
    return dropped


def lose(me, ep, victim):
    """The victim dies while the others are in a dispatch, with another one in flight."""
    args = Step(me, ep).dispatch_args()
    name = f"rank {victim} {DEAD}"
    me.barrier()
    if me.rank == victim:
        me.die()
    with raises(name, kind=PeerError):
        pending = ep.dispatch_send(**args)
        ep.dispatch(**args)
        pending.wait()


@on_layouts(4, "1", "2x2", worlds=TORCH)
def test_two_losses_one_after_the_other(me):
    """Rank 1's experts have replicas, and rank 0's have none."""
    ep = me.communicator(8, timeout=4 * me.timeout)
    table = np.array([[0, 1, 2], [3, 4, -1], [5, 6, 3], [7, 4, 5]])
    ep.set_placement(table)
    earlier = Step(me, ep, placement=table, tokens=200)
    got = earlier.dispatch()

    lose(me, ep, 1)
    with ep.shrink() as three:
        assert (three.origins, three.world_size) == ((0, 2, 3), 3)
        assert three.origins[three.rank] == me.rank
        assert three.lost_ranks() == ()
        with raises("closed"):
            ep.dispatch(**earlier.dispatch_args())
        view = among(me, three.origins)
        assert prefill_and_decode(view, three, table[[0, 2, 3]]) == 0

        lose(view, three, 0)
        with three.shrink() as two:
            assert two.origins == (2, 3)
            assert prefill_and_decode(among(me, two.origins), two, table[2:]) > 0
    earlier.verify_dispatch(got)


@on_layouts(4, "2x2", worlds=TORCH)
def test_a_replacement_joins_the_surviving_processes(me):
    """Process 3 stands by, and then takes the place of process 1."""

    def join(ranks, name):
        view = among(me, ranks)
        options = {"group": group_of(me, ranks, name), "rank": None, "world_size": None}
        return view, me.communicator(7, "mixed", **options)

    if me.rank == 3:
        me.barrier()
        me.barrier()
    else:
        view, ep = join([0, 1, 2], "first")
        lose(view, ep, 1)
        with ep.shrink(FolderStore(me.folder)) as smaller:
            assert smaller.nodes == (0, 1)
            table = default_table(7, 3)[[0, 2]]
            assert prefill_and_decode(among(me, [0, 2]), smaller, table) > 0
    view, whole = join([0, 3, 2], "second")
    assert round_trip(view, whole, tokens=(200, 5)).dropped is None


@on_layouts(4, "1", "3+1", worlds=("threads",), harms=False)
def test_a_rank_that_does_not_come_is_left_out_for_good(me):
    ep = me.communicator(7, "staged", reduction="exact")
    me.barrier()
    if me.rank != 3:
        with ep.shrink(timeout=min(me.timeout / 20, 2)) as smaller:
            assert (smaller.origins, smaller.reduction) == ((0, 1, 2), "exact")
            assert smaller.network() is None
            table = default_table(7, 4)[:3]
            assert prefill_and_decode(among(me, range(3)), smaller, table) > 0
    me.barrier()
    for _ in range(2 * (me.rank == 3)):
        with raises("rank 3 was given up for lost", kind=PeerError):
            ep.shrink(timeout=0.1)


@on_layouts(4, "1", "2x2", worlds=("threads",), harms=False)
def test_a_rank_that_has_closed_is_not_waited_for(me):
    """As when its script ends with an exception."""
    ep = me.communicator(8, timeout=100 * me.timeout)
    if me.rank == 3:
        ep.close()
    else:
        with raises("rank 3 has closed", kind=PeerError):
            ep.dispatch(**Step(me, ep).dispatch_args())
        with ep.shrink() as smaller:
            assert smaller.origins == (0, 1, 2)
            carry_on(among(me, range(3)), smaller, default_table(8, 4)[:3])
    me.barrier()


@on_layouts(3, "1", harms=False)
def test_a_stopped_rank_is_left_out_and_harms_nothing_when_it_wakes(me):
    """It wakes with rows to deliver, into memory that the survivors have given up."""
    ep = me.communicator(6, "direct", timeout=me.timeout / 10)
    args = Step(me, ep, tokens=200).dispatch_args()
    table, others = default_table(6, 3)[:2], without(me, 2)
    with stopped(me, 2):
        with raises("rank 2 is late" if me.rank != 2 else "rank", kind=PeerError):
            ep.dispatch(**args)
        if me.rank != 2:
            smaller = ep.shrink(timeout=me.timeout / 20)
    if me.rank == 2:
        with raises("rank 2 was given up for lost", kind=PeerError):
            ep.shrink()
    me.barrier()
    if me.rank != 2:
        with smaller:
            assert smaller.origins == (0, 1)
            assert carry_on(among(me, others), smaller, table, tokens=200) > 0


@pytest.mark.parametrize(("gather", "posted"), [(1, False), (1, True), (2, False)])
@on_layouts(4, "1", "2x2")
def test_a_loss_during_shrink_takes_another_shrink(me, gather, posted):
    """Once rank 2 has posted its card, the others wait for its memory and not for the store."""

    class Fatal(FolderStore):
        def set(self, key, value):
            fatal = me.rank == 2 and key.endswith(f"/1/{gather}/2")
            if fatal and not posted:
                me.die()
            super().set(key, value)
            if fatal:
                me.die()

    ep = me.communicator(8, timeout=4 * me.timeout)
    lose(me, ep, 0)
    with raises("rank 2 was lost too", "again", kind=PeerError):
        ep.shrink(Fatal(me.folder), timeout=me.timeout / 10)
    with ep.shrink(Fatal(me.folder), timeout=me.timeout / 10) as smaller:
        assert smaller.origins == (1, 3)
        assert carry_on(among(me, [1, 3]), smaller, default_table(8, 4)[1::2], tokens=50) > 0


@on_layouts(3, "1", "2+1", harms=False)
def test_a_rank_that_stalls_as_the_group_forms_cannot_go_on_alone(me):
    """It has its new communicator, and has yet to say so."""
    last = 6 if me.spans else 2

    class Stalling(FolderStore):
        def set(self, key, value):
            if me.rank == 2 and key.endswith(f"/1/{last}/2"):
                assert eventually(lambda: self.check(["gone on"]), me.timeout)
            super().set(key, value)

    ep, store = me.communicator(6), Stalling(me.folder)
    with mock.patch.multiple(recovery, _LEAST_SETUP_SECONDS=1.0, _ROLL_CALL_SECONDS=1.0):
        with raises("rank 2 was lost too", kind=PeerError):
            ep.shrink(store, timeout=1.5)
        if me.rank == 2:
            with raises("rank 2 was given up for lost", kind=LeftOutError):
                ep.shrink(store, timeout=0.1)
        else:
            with ep.shrink(store, timeout=1.5) as smaller:
                store.set("gone on", b"")
                assert smaller.origins == (0, 1)
                carry_on(among(me, [0, 1]), smaller, default_table(6, 3)[:2])
    me.barrier()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_layouts(3, "1", "2+1", worlds=("threads", *ONE_CUDA), harms=False)
def test_a_partial_table_flags_just_the_slots_without_a_place(me, reduction):
    ep = me.communicator(8, "mixed", reduction=reduction)
    table = np.array([[0, 5], [-1, -1], [5, 7]])
    with raises("expert 1"):
        ep.set_placement(table)
    ep.set_placement(table, partial=True)
    for layout in LAYOUTS:
        assert carry_on(me, ep, table, layout=layout, tokens=(40, 7, 20)) > 0
    ep.set_placement(None)
    assert round_trip(me, ep).dropped is None


@on_ranks(1, worlds=("cpu",))
def test_the_table_may_change_after_a_dispatch_in_inference_mode(me):
    ep, x, ids = me.communicator(4), me.torch.ones(1, 8), me.torch.tensor([[0, 3]])
    for held, dropped in (([0, 1], [False, True]), ([2, 3], [True, False])):
        ep.set_placement([held], partial=True)
        with me.torch.inference_mode():
            assert ep.dispatch(x, ids).dropped.tolist() == [dropped]


def test_shrink_says_what_it_needs(tmp_path):
    with ferry_ep.Communicator(FolderGroup(tmp_path, "job", 0, 1, 1), 2, "cpu") as ep:
        for timeout in (0, -1, float("nan")):
            with raises("shrink", "timeout", "positive"):
                ep.shrink(FolderStore(tmp_path), timeout=timeout)
    with ferry_ep.Communicator(None, 2, "cpu") as ep, raises("shrink", "store"):
        ep.shrink()


def test_a_rank_that_is_cut_off_cannot_evict_the_majority(tmp_path, monkeypatch):
    """It takes all the others for lost, and is the first to reach the store."""
    monkeypatch.setattr(recovery, "_MINORITY_DELAY_SECONDS", 100)
    store = FolderStore(tmp_path)

    def agree(rank, lost):
        return (
            recovery.Membership(store, "job", rank, 3, lambda: lost).agree(range(3), 0, 100).ranks
        )

    with ThreadPoolExecutor(3) as threads:
        alone = threads.submit(agree, 2, [0, 1])
        assert eventually(lambda: store.check(["job/1/here/2"]), 100)
        time.sleep(0.05)
        assert list(threads.map(agree, [0, 1], [[2], [2]])) == [[0, 1], [0, 1]]
        with raises("rank 2 was given up for lost", kind=PeerError):
            alone.result()


def test_a_rank_that_comes_again_is_not_taken_at_its_old_word(tmp_path):
    """It was interrupted after it had posted, and the other then settled the attempt."""
    store = FolderStore(tmp_path)
    store.set("job/1/here/1", b'"old"')
    first, second = (recovery.Membership(store, "job", rank, 2, tuple) for rank in range(2))
    assert first.agree(range(2), "own", 100).states == {0: "own", 1: "old"}
    with ThreadPoolExecutor(1) as thread:
        again = thread.submit(second.agree, range(2), "new", 100)
        assert eventually(lambda: store.check(["job/1/outcome"]), 100)
        first.catch_up()
        assert first.agree(range(2), "own", 100).states == {0: "own", 1: "new"}
        assert again.result().states == {0: "own", 1: "new"}
