"""Sleep gives the memory back, and after a wake all is as it was."""

import dataclasses
import os
import time
from pathlib import Path

import ferry_ep
import numpy as np
import pytest
from support.data import assert_same
from support.failures import raises
from support.graphs import Layer, needs_torchs_cache
from support.memory import in_use
from support.mishaps import DEAD, meet, on_layouts, without
from support.process import held
from support.rank import MIB
from support.steps import Step, round_trip
from support.worlds import EACH_DEVICE, ONE_CUDA, on_nodes, on_ranks

ASLEEP = "the communicator is asleep"


@pytest.mark.parametrize("lazy", [False, True])
@on_ranks(3, worlds=EACH_DEVICE)
def test_plans_tensors_placement_and_load_survive(me, lazy):
    ep = me.communicator(6, "direct", lazy_heap=lazy)
    table = np.array([[5, 0, 1], [2, 5, -1], [3, 4, 0]])
    ep.set_placement(table)
    step = Step(me, ep, tokens=200, placement=table)
    got = step.dispatch()
    assert ep.in_heap(got.x)
    load = ep.expert_load()
    for _ in range(2):
        ep.sleep()
    assert (ep.info.asleep, ep.info.heap_committed) == (True, 0)
    step.verify_dispatch(got)
    assert not ep.in_heap(ep.empty((4,), got.x.dtype))
    for _ in range(2):
        ep.wake()
    assert not ep.info.asleep
    assert_same(ep.expert_load(), load, "the load")
    step.verify_dispatch(got)
    step.combine(got.plan)
    round_trip(me, ep, tokens=200, placement=table)


@on_ranks(2, worlds=EACH_DEVICE)
def test_calls_are_refused_while_asleep(me):
    ep = me.communicator()
    step = Step(me, ep)
    got, args = step.dispatch(), step.combine_args()
    ep.sleep()
    for call in (
        lambda: ep.dispatch(**step.dispatch_args()),
        lambda: ep.dispatch(None, None),
        lambda: ep.combine_send(plan=got.plan, **args),
        ep.check,
        lambda: ep.recover(at=0),
    ):
        if me.rank == 0:
            with raises(ASLEEP, r"wake\(\)"):
                call()
    ep.wake()
    step.combine(got.plan)
    ep.check()


@on_ranks(2, worlds=EACH_DEVICE)
def test_an_operation_in_flight_keeps_every_rank_awake(me):
    ep = me.communicator()
    step = Step(me, ep, capacity="worst")
    pending = ep.dispatch_send(**step.dispatch_args())
    with raises("rank 0", "in flight"):
        ep.sleep()
    assert not ep.info.asleep
    step.verify_dispatch(pending.wait())

    ep.dispatch_send(**step.dispatch_args())  # Nobody will wait for this one.
    ep.sleep()
    ep.wake()
    round_trip(me, ep)


@on_ranks(2, worlds=EACH_DEVICE)
def test_a_stuck_error_keeps_every_rank_awake(me):
    ep = me.communicator()
    me.barrier()
    if me.rank == 1:
        with raises("given up"):
            ep.engine.abandon("dispatch", "given up")
    with raises("rank 1", "an error has stuck"):
        ep.sleep()
    ep.recover(at=0)
    ep.sleep()
    ep.wake()
    round_trip(me, ep)


@on_ranks(2, worlds=EACH_DEVICE)
def test_a_rank_that_is_late_can_be_waited_for_again(me):
    ep = me.communicator(timeout=1)
    for call, name in ((ep.sleep, "sleep"), (ep.wake, "wake")):
        if me.rank == 0:
            with raises("rank 1 did not join", name, kind=ferry_ep.PeerError):
                call()
            with raises(ASLEEP):
                ep.check()
        me.barrier()
        call()
    me.barrier()
    ep.check()


@on_ranks(3, worlds=EACH_DEVICE)
def test_closing_while_asleep_keeps_tensors_and_holds_nobody_up(me):
    ep = me.communicator(path="direct")
    step = Step(me, ep, tokens=200)
    got = step.dispatch()
    ep.sleep()
    if me.rank == 0:
        ep.close()
    else:
        ep.wake()
        with raises("rank 0 has closed", kind=ferry_ep.PeerError):
            ep.check()
    step.verify_dispatch(got)
    me.barrier()


@pytest.mark.parametrize("moment", ["awake", "asleep"])
@on_layouts(3, "1", "2+1")
def test_a_dead_rank_holds_nobody_up(me, moment):
    ep = me.communicator(timeout=600)
    round_trip(me, ep)
    args = Step(me, ep).dispatch_args()
    if moment == "asleep":
        ep.sleep()
    me.barrier()
    if me.rank == 0:
        me.die()
    start = time.monotonic()
    ep.sleep()
    ep.wake()
    assert time.monotonic() - start < me.timeout
    with raises(f"rank 0 {DEAD}", kind=ferry_ep.PeerError):
        ep.dispatch(**args)
    meet(me, without(me, 0), "done")


@pytest.mark.parametrize("operation", ["dispatch", "combine"])
@on_layouts(3, "1", "2+1")
def test_what_a_dead_rank_sent_before_a_sleep_is_not_received_after_it(me, operation):
    ep = me.communicator()
    step = Step(me, ep, capacity="worst", in_heap=False)
    args = step.dispatch_args()
    if operation == "combine":
        args = step.combine_args() | {"plan": step.dispatch().plan}
    me.barrier()
    if me.rank == 0:
        _pending = getattr(ep, f"{operation}_send")(**args)
        time.sleep(0.1)  # For its proxy.
        me.die()
    ep.sleep()
    ep.wake()
    with raises(f"rank 0 {DEAD}", kind=ferry_ep.PeerError):
        getattr(ep, operation)(**args)
    meet(me, without(me, 0), "done")


@pytest.mark.slow  # It fills the GPU, which other tests may be sharing.
@on_nodes("1", worlds=ONE_CUDA)
def test_a_wake_that_finds_no_memory_can_be_tried_again(me):
    torch, ep = me.torch, me.communicator(heap_bytes=1 << 30)
    ep.sleep()
    hog = torch.empty(torch.cuda.mem_get_info()[0] - 900 * MIB, dtype=torch.uint8, device=me.device)
    with raises("cannot allocate", "still asleep", kind=ferry_ep.Error):
        ep.wake()
    del hog
    torch.cuda.empty_cache()
    ep.wake()
    round_trip(me, ep)


@needs_torchs_cache
@pytest.mark.parametrize("path", ["small", "direct", "staged"])
@on_ranks(2, worlds=ONE_CUDA)
def test_a_graph_gives_nan_while_asleep_and_its_old_bits_after(me, path):
    ep = me.communicator(path=path, **me.wide_window(path))
    layers = [Layer(me, ep, halves) for halves in (False, True)]
    for layer in layers:
        layer.verify()
    before = [me.get(layer.replay()[1]) for layer in layers]
    ep.sleep()
    for layer in layers * (me.rank == 0):
        got, y = layer.replay()
        assert not me.get(got.counts).any()
        assert np.isnan(me.get(y).astype("float32")).all()
    ep.wake()
    for layer, sums in zip(layers, before, strict=True):
        assert_same(me.get(layer.replay()[1]), sums, "the sums")
        layer.verify()
    ep.check()


def count_mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def sleep_often(me, cycles):
    def footprint():
        me.synchronize()
        me.barrier()
        used = in_use(me)
        me.barrier()
        return used

    def work():
        """Touches enough of the window and of the heap for a CPU's pages to count."""
        for tokens in (128, 1024):
            x = me.put(np.ones((tokens, 4096), "float32"))
            got = ep.dispatch(x, me.put(np.tile(np.arange(me.size), (tokens, 1))))
            sums = ep.combine(got.x, got.plan, weighted=False)
            assert me.get(sums)[-1, -1] == me.size
        del x, got, sums
        if me.cuda:
            me.torch.cuda.empty_cache()

    options = {"heap_bytes": 1024 * MIB} if me.cuda else {}
    with me.communicator(me.size, managed=False, **options) as ep:
        work()  # What the process allocates only once is not a communicator's.
        round_trip(me, ep, tokens=(5, 300))
    without_ferry = footprint()
    ep = me.communicator(me.size, **options)
    work()
    awake = footprint() - without_ferry
    ep.sleep()
    asleep = footprint() - without_ferry
    assert awake > 32 * MIB
    assert asleep < 0.05 * awake, f"{asleep} of {awake} bytes are left"

    before, mappings = held(me), count_mappings()
    for cycle in range(cycles):
        ep.wake()
        if cycle % 10 == 0:
            round_trip(me, ep, tokens=(5, 300))
        ep.sleep()
    if me.cuda:
        me.torch.cuda.empty_cache()
    assert held(me) == before
    assert footprint() - without_ferry <= asleep + 8 * MIB * me.cuda + MIB
    if "LD_PRELOAD" not in os.environ:  # A sanitizer holds freed memory back.
        assert count_mappings() < mappings + 40
    return awake, asleep


@pytest.mark.nodes("1", "2x2")
@pytest.mark.worlds(*EACH_DEVICE)
def test_100_sleeps_free_nearly_all_and_leak_nothing(world):
    size = len(world.topology.layout(2, True))
    patient = dataclasses.replace(world, timeout=max(world.timeout, 30))
    awake, asleep = patient.run(sleep_often, size, {"cycles": 100})[0]
    print(f"Ferry held {awake / MIB:.1f} MiB awake, and {asleep / MIB:.1f} MiB asleep")
