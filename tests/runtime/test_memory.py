"""The heap, the window, and the bytes that cross each link."""

import gc
import re

import ferry_ep
import numpy as np
import pytest
from ferry_ep import reference
from support import data, topologies
from support.data import assert_same
from support.failures import raises
from support.rank import MIB, PATHS
from support.steps import REDUCTIONS, Step, round_trip
from support.worlds import CUDA, EACH_DEVICE, on_ranks


def fill_heap(me, ep):
    blocks, size = [], ep.info.heap_bytes
    while size >= 4096:
        block = ep.empty(size, me.dtype("uint8"))
        if ep.in_heap(block):
            blocks.append(block)
        else:
            size //= 2
    return blocks


@on_ranks(2, worlds=EACH_DEVICE)
def test_empty(me):
    ep = me.communicator(4, heap_bytes=32 * MIB)
    arrays = [data.rows(data.keys(np.arange(5), i), 33, t) for i, t in enumerate(data.FLOATS)]
    tensors = [ep.empty(array.shape, me.dtype(array.dtype)) for array in arrays]
    for tensor, array in zip(tensors, arrays, strict=True):
        me.write(tensor, array)
    for tensor, array in zip(tensors, arrays, strict=True):
        assert ep.in_heap(tensor)
        assert ep.in_heap(tensor[2:])
        assert_same(me.get(tensor), array, "a heap tensor")
    assert sum(array.nbytes for array in arrays) <= ep.info.heap_used <= ep.info.heap_bytes
    assert not ep.in_heap(me.put(arrays[0]))

    too_large = ep.empty((33, MIB), me.dtype("uint8"))
    assert tuple(too_large.shape) == (33, MIB)
    assert not ep.in_heap(too_large)
    assert tuple(ep.empty((0, 8), me.dtype("float32")).shape) == (0, 8)
    with raises("-1"):
        ep.empty((-1, 8), me.dtype("float32"))


@on_ranks(2, worlds=EACH_DEVICE)
def test_only_bulk_outputs_go_to_the_heap(me):
    ep = me.communicator(4, small_batch=16)
    assert not ep.in_heap(round_trip(me, ep, tokens=16).x)
    assert ep.in_heap(round_trip(me, ep, tokens=17).x)


@on_ranks(3, or_more=True)
def test_full_heap_on_one_rank(me):
    ep = me.communicator(2 * me.size, "direct", heap_bytes=32 * MIB, window_bytes=MIB)
    blocks = fill_heap(me, ep) if me.rank == 1 else []
    for layout, capacity in (("expert", None), ("rank", "loose"), ("masked", "loose")):
        case = {"tokens": 150, "hidden": 256, "layout": layout, "capacity": capacity}
        assert ep.in_heap(round_trip(me, ep, in_heap=True, **case).x) == (me.rank != 1)
    blocks.clear()
    me.synchronize()
    assert ep.in_heap(round_trip(me, ep, tokens=150, hidden=256).x)


@on_ranks(2, worlds=EACH_DEVICE)
def test_freed_blocks_are_reused(me):
    """The outputs add up to several heaps."""
    ep = me.communicator(2, "direct", heap_bytes=32 * MIB)
    for turn in range(24):
        step = Step(me, ep, tokens=8, hidden=2048, capacity=1024 + 50 * (turn % 5))
        assert ep.in_heap(step.dispatch().x)


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(3)
def test_outputs_outlive_later_calls_and_the_communicator(me, path):
    ep = me.communicator(6, path, heap_bytes=2 * MIB, managed=False)
    kept = []
    with ep:
        # The heap fills up on the way.
        for _ in range(10):
            step = Step(me, ep, tokens=(60, 30), hidden=1024, scales=(4, "float32"), in_heap=False)
            got = step.dispatch()
            kept.append((step, got, step.combine(got.plan)))
            step.ep = None
    del ep
    gc.collect()
    round_trip(me, me.communicator(6, path), tokens=60, hidden=1024)
    for step, got, y in kept:
        step.verify_dispatch(got)
        step.verify_combine(y)


def resident_bytes(tensor):
    """Of the mapping that holds it."""
    with open("/proc/self/smaps") as maps:
        for entry in re.finditer(r"^(\w+)-(\w+) .*?^Rss: +(\d+)", maps.read(), re.M | re.S):
            if int(entry[1], 16) <= tensor.data_ptr() < int(entry[2], 16):
                return int(entry[3]) * 1024
    raise AssertionError("the tensor is not mapped")


@on_ranks(2, worlds=("cpu",))
def test_a_closed_heap_keeps_only_the_pages_of_its_live_tensors(me):
    ep = me.communicator(4)
    early, small, late = (ep.empty(n, me.dtype("uint8")).fill_(7) for n in (32 * MIB, 9, 16 * MIB))
    del early
    assert resident_bytes(small) > 48 * MIB
    ep.close()
    assert 16 * MIB < resident_bytes(small) < 21 * MIB
    assert (late == 7).all()
    del late
    assert resident_bytes(small) < 5 * MIB
    assert (small == 7).all()


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_inputs_are_left_unchanged(me):
    ep = me.communicator(2 * me.size, "mixed")
    step = Step(me, ep, quantize="fp8", biases=1, in_heap=True)
    routing, sums = step.dispatch_args(), step.combine_args()
    inputs = [routing["x"], routing["topk_idx"], routing["topk_weights"], sums["x"], sums["bias"]]
    before = [me.get(tensor) for tensor in inputs]
    step.verify_combine(ep.combine(plan=ep.dispatch(**routing).plan, **sums))
    for tensor, array in zip(inputs, before, strict=True):
        assert_same(me.get(tensor), array, "an input")


@pytest.mark.one_node("the query knows only even nodes, which test_nodes_setup.py gives it")
@on_ranks(1, 3, worlds=EACH_DEVICE)
def test_size_query_is_exact(me):
    for options in (
        {"heap_bytes": None},
        {"heap_bytes": 0, "window_bytes": MIB + 1, "max_in_flight": 1},
        {"heap_bytes": 5 * MIB + 3, "window_bytes": 7 * MIB, "max_in_flight": 7},
    ):
        needed = ferry_ep.memory_needed(me.size, me.device, **options)
        with me.communicator(**options) as ep:
            info = ep.info
        assert needed == ferry_ep.Memory(info.window_bytes, info.heap_bytes, info.host_bytes)


@on_ranks(3, worlds=EACH_DEVICE)
def test_window_query_gives_the_small_batch_schedule(me):
    """A small batch shows by its output, which is not in the heap."""
    window = ferry_ep.window_needed(me.size, 200, 1024, 4)
    case = {"tokens": 200, "hidden": 512, "routing": "distinct"}
    for window_bytes, small in ((window, True), (window // 8, False)):
        ep = me.communicator(12, window_bytes=window_bytes, small_batch=200)
        assert ep.in_heap(round_trip(me, ep, **case).x) != small
        me.synchronize()
        assert ep.info.slow_calls.window == (0 if small else 2)


@pytest.mark.parametrize("ranks", [1, 8, 16, 32, 64, 72, 256, 1024])
def test_the_default_window_holds_a_declared_batch(ranks):
    def allocated(**options):
        return ferry_ep.memory_needed(ranks, nodes=-(-ranks // 8), **options).window_bytes

    for tokens in (128, 256, 1024):
        needed = ferry_ep.window_needed(ranks, tokens, 2 * 7168, 8)
        assert allocated(window_bytes=needed) <= allocated(small_batch=tokens)
    if ranks <= 32:
        assert allocated(small_batch=128) == allocated()


def test_default_sizes():
    default = ferry_ep.memory_needed(8, "cuda")
    assert ferry_ep.window_needed(8, 128, 2 * 7168, 8) <= 58 << 20
    assert default.window_bytes <= 360 << 20
    assert default.device_bytes == default.window_bytes + (1 << 30)


def test_sizes_past_32_bits():
    assert ferry_ep.memory_needed(16, heap_bytes=40 << 30).heap_bytes == 40 << 30
    assert ferry_ep.window_needed(16, 1 << 16, 10240, 8) > 1 << 32


@pytest.mark.parametrize("ranks", ["8", 5000], ids=["a wrong type", "past the limit"])
def test_a_size_query_names_itself_once(ranks):
    for query, rest in ((ferry_ep.memory_needed, ()), (ferry_ep.window_needed, (1, 64, 2))):
        with raises(str(ranks)) as caught:
            query(ranks, *rest)
        assert str(caught.value).count(query.__name__) == 1


def rows_on_each_link(step, by_slot=False):
    """[a, b]: the tokens, or slots, that go from a to b. They enter another node at a relay."""
    nodes = step.me.nodes
    rows = np.zeros((len(nodes), len(nodes)), np.int64)
    for source, route in enumerate(step.routes):
        for node in set(nodes):
            relay, there = topologies.relay(nodes, source, node), topologies.members(nodes, node)
            for a, b, targets in [(source, relay, there), *((relay, p, [p]) for p in there)]:
                hits = np.isin(route.sent_to, targets)
                rows[a, b] += (hits if by_slot else hits.any(axis=1)).sum()
    np.fill_diagonal(rows, 0)
    return rows


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_bytes_on_each_link(me, path, reduction):
    ep = me.communicator(3 * me.size, path, reduction=reduction)

    def carried():
        """[a, b]: the bytes that have gone from a to b, whichever of them moved them."""
        me.synchronize()
        me.barrier()  # A proxy may be sending for an operation that has ended on its own rank.
        written, read = np.array(
            [(b.written, b.read) for b in me.gather(ep.link_bytes())]
        ).swapaxes(0, 1)
        return written + read.T

    ranks = range(me.size)
    linked = np.array([np.isin(ranks, list(topologies.neighbours(me.nodes, r))) for r in ranks])
    want = np.zeros((me.size, me.size), np.int64)

    def compare(what):
        """Between nodes the count includes each token's routing, and the protocol's messages."""
        got = carried()
        assert_same(got, want, what, where=~linked)
        assert (got >= want)[linked].all(), f"{what} are {got}, but must be at least {want}"

    for case, row_bytes in (
        ({"in_heap": True}, 512),
        ({"in_heap": False, "scales": (4, "float32"), "layout": "masked"}, 512 + 16),
        ({"quantize": "fp8", "layout": "rank"}, 256 + 8),
    ):
        step = Step(me, ep, hidden=256, topk=8, **case)
        plan = step.dispatch().plan
        want += rows_on_each_link(step) * row_bytes
        compare(f"bytes after the dispatch of {case}")
        step.combine(plan)
        by_slot = reduction == "exact" and plan.layout != "rank"
        want += rows_on_each_link(step, by_slot).T * 512
        compare(f"bytes after the combine of {case}")


@pytest.mark.slow
@pytest.mark.parametrize("heap_bytes", [7 << 30, 0])
@on_ranks(2, worlds=("threads", *CUDA))
def test_offsets_past_4_gib(me, heap_bytes):
    """Rank 1's last expert starts beyond 2^32 bytes, in dispatch's output and combine's input."""
    ep = me.communicator(6, "direct", heap_bytes=heap_bytes * me.rank)
    hidden = 16384
    # The same rows without the space between them are what to expect.
    step = Step(me, ep, ids=[np.array([[3, 5], [5, 0], [5, 5]])] * 2, hidden=hidden)
    capacity = (1 << 31) // (2 * hidden) + 8 if me.rank == 1 else 8
    got = ep.dispatch(**step.dispatch_args() | {"layout": "masked", "capacity": capacity})
    assert ep.in_heap(got.x) == bool(heap_bytes * me.rank)

    counts = step.route.counts.tolist()
    arrived = np.concatenate([me.get(got.x[e, :count]) for e, count in enumerate(counts)])
    assert_same(arrived, reference.dispatch(step.x, step.route), "x")
    for e, rows in enumerate(np.split(step.expert_output(), np.cumsum(counts)[:-1])):
        me.write(got.x[e, : len(rows)], rows)
    step.verify_combine(ep.combine(got.x, got.plan))
