"""Situations that have hung or corrupted other expert-parallel libraries, at quick sizes."""

import dataclasses
import random
import time

import ferry_ep
import numpy as np
import pytest
from ferry_ep import PeerError
from support.failures import raises
from support.mishaps import among, group_of, on_layouts
from support.rank import MIB
from support.steps import LAYOUTS, Step, round_trip


def as_threads(size, *topologies):
    return on_layouts(size, *topologies, worlds=("threads",), harms=False)


@as_threads(8, "2x4")
def test_a_rank_that_is_still_compiling(me):
    """It is too late for one limit, and in time for another."""
    hasty = me.communicator(16, timeout=me.timeout / 20)
    patient = me.communicator(16, timeout=4 * me.timeout)
    step = Step(me, patient)
    if me.rank != 3:
        with raises("rank 3 is late", "It is alive", "latest call is none", kind=PeerError):
            hasty.dispatch(**step.dispatch_args())
    me.barrier()
    time.sleep(0.3 * (me.rank == 3))
    step.dispatch()


@as_threads(16, "2x8")
def test_one_rank_of_16_skips_a_combine(me):
    ep = me.communicator(32)
    step = Step(me, ep)
    plan = step.dispatch().plan
    table = ("In operation 2:", "dispatch +rank 5", "combine +ranks 0-4, 6-15")
    with raises("rank 5 is out of step", *table, kind=PeerError):
        if me.rank == 5:
            ep.dispatch(**step.dispatch_args())
        else:
            ep.combine(plan=plan, **step.combine_args())
    round_trip(me, ep)


@as_threads(16, "2x8")
def test_idle_ranks_and_a_repeated_expert(me):
    ep = me.communicator(32)
    for layout in LAYOUTS:
        round_trip(me, ep, layout=layout, topk=8, tokens=tuple(int(r == 9) for r in range(16)))
        round_trip(me, ep, layout=layout, topk=8, tokens=0)
    got = round_trip(me, ep, ids=16 * [np.zeros((128, 8))], hidden=8)
    assert got.counts.sum() == (16 * 128 * 8 if me.rank == 0 else 0)


@as_threads(8, "1")
def test_a_writer_that_stalls_before_it_publishes(me):
    """A large batch's rows are written in the receive half, so a late one holds them back."""
    ep = me.communicator(16, "direct")
    for late in (2, 7):
        step = Step(me, ep, tokens=1024, topk=1, routing="distinct", hidden=32)
        pending = ep.dispatch_send(**step.dispatch_args())
        time.sleep(0.05 * (me.rank == late))
        got = pending.wait()
        step.verify_dispatch(got)
        step.combine(got.plan)


@as_threads(32, "1")
def test_groups_of_8_and_32_and_then_16(me):
    def join(size):
        group = group_of(me, range(size), f"group of {size}")
        ep = ferry_ep.Communicator(group, size, "cpu", window_bytes=4 * MIB, num_sms=1)
        return among(me, range(size)), ep

    together = [join(size) for size in (8, 32) if me.rank < size]
    for view, ep in together:
        round_trip(view, ep, tokens=(3, 1))
    for _, ep in together:
        ep.close()
    if me.rank < 16:
        view, ep = join(16)
        with ep:
            round_trip(view, ep, tokens=(3, 1))


@on_layouts(4, "1")
def test_one_of_two_jobs_is_killed_and_restarted(me):
    """Processes 0 and 1 are one job. The other is 2 and 3, and then 2 alone in a new group."""

    def join(ranks, name):
        group = group_of(me, ranks, name)
        return among(me, ranks), ferry_ep.Communicator(group, 4, "cpu", num_sms=1)

    for _ in range(1000 * (me.rank // 2)):  # The jobs' rows differ.
        me.seed()
    view, ep = join([0, 1] if me.rank < 2 else [2, 3], f"job {me.rank // 2}")
    round_trip(view, ep)
    me.barrier()
    if me.rank == 3:
        me.die()
    if me.rank == 2:
        with ep, raises("rank 1 has died", kind=PeerError):
            round_trip(view, ep)
        view, ep = join([2], "job 1 again")
    with ep:
        for _ in range(2):
            round_trip(view, ep, tokens=200)
            assert ep.lost_ranks() == ()
            me.barrier()


def alternate(me, rounds):
    ep = me.communicator(8, window_bytes=me.window(MIB))
    shared = random.Random(me.seed())
    for _ in range(rounds):
        round_trip(me, ep, tokens=4096, hidden=8, topk=2, layout=shared.choice(LAYOUTS))
        round_trip(me, ep, tokens=8, hidden=8, topk=2, layout="masked")


@pytest.mark.parametrize("rounds", [5, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.nodes("1", "2+1")
@pytest.mark.worlds("threads")
def test_prefill_and_decode_alternate_with_no_cleaning(world, rounds):
    patient = dataclasses.replace(world, timeout=max(world.timeout, rounds / 5))
    patient.run(alternate, 3, {"rounds": rounds})


@as_threads(16, "2x8")
def test_448_experts_take_no_more_memory(me):
    """A buffer for the worst case of 2048 tokens of 5120 channels would be over 32 GiB."""
    ep = me.communicator(448)
    stated = ferry_ep.memory_needed(16, "cpu", nodes=2)
    assert (ep.info.window_bytes, ep.info.heap_bytes) == (stated.window_bytes, stated.heap_bytes)
    assert ep.network().memory_bytes == stated.link_bytes
    assert stated.device_bytes + stated.link_bytes < 5 << 30
    many = tuple(2048 * (rank == 0) for rank in range(16))
    assert round_trip(me, ep, tokens=many, topk=8, hidden=8).counts.shape == (28,)
    round_trip(me, ep, tokens=1, topk=8, hidden=5120)
