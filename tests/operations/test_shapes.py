"""Any group, batch, width and routing gives the reference's bits, on every path."""

import numpy as np
import pytest
from support.data import assert_same
from support.rank import MIB, PATHS
from support.steps import LAYOUTS, REDUCTIONS, Step, round_trip
from support.worlds import EACH_DEVICE, on_ranks

every_path = pytest.mark.parametrize("path", PATHS)


@every_path
@on_ranks(1, 2, 3, 5, 8)
def test_group_sizes(me, path):
    for reduction in REDUCTIONS:
        ep = me.communicator(19, path, reduction=reduction)
        for layout in LAYOUTS if reduction == "fast" else ["expert"]:
            round_trip(me, ep, layout=layout, topk=6)


@every_path
@on_ranks(3, or_more=True)
def test_widths(me, path):
    ep = me.communicator(8 * me.size, path, window_bytes=16 * MIB if path == "small" else 4 * MIB)
    for turn, hidden in enumerate((1, 3, 1001, 1024, 1536, 2880, 7168, 16384)):
        round_trip(me, ep, hidden=hidden, topk=6, layout=LAYOUTS[turn % 2])
    round_trip(me, ep, hidden=1001, layout="expert", alignment=4)
    round_trip(me, ep, hidden=16384, layout="masked", tokens=(9, 2))


@every_path
@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_ranks(3, or_more=True)
def test_topk(me, path, reduction):
    ep = me.communicator(17 * me.size - 1, path, reduction=reduction, **me.wide_window(path))
    for turn, topk in enumerate((1, 2, 8, 10, 22, 32, 33, 40, 256)):
        layout = "rank" if turn % 3 == 1 and reduction == "fast" else "expert"
        round_trip(me, ep, topk=topk, hidden=40, layout=layout, index=("int32", "int64")[turn % 2])


@on_ranks(2, worlds=EACH_DEVICE)
def test_every_topk_to_40(me):
    ep = me.communicator(41, small_batch=8)
    for topk in range(1, 41):
        round_trip(me, ep, topk=topk, hidden=16, routing="distinct", layout=LAYOUTS[topk % 3])


@every_path
@on_ranks(5)
def test_expert_counts(me, path):
    """Ranks at the end hold fewer experts, or none."""
    ep = me.communicator(6, path)
    assert ep.local_experts == (2, 2, 2, 0, 0)[me.rank]
    for layout in LAYOUTS:
        round_trip(me, ep, layout=layout)
    for experts in (1, 11, 448, 4095):
        round_trip(me, ep, experts=experts, alignment=2)


@every_path
@on_ranks(3, or_more=True)
def test_empty_ranks(me, path):
    ep = me.communicator(3 * me.size - 1, path)
    for layout in LAYOUTS:
        round_trip(me, ep, layout=layout, tokens=(0, 1, 0), topk=8)
        round_trip(me, ep, layout=layout, tokens=0, topk=8, capacity="some", biases=1)
    round_trip(me, ep, tokens=0, quantize="fp8", scale_layout="column")


@every_path
@on_ranks(3, or_more=True)
def test_extreme_routing(me, path):
    ep = me.communicator(3 * me.size, path)
    for routing in ("first", "last", "unused", "skewed"):
        for layout in ("expert", "rank"):
            round_trip(me, ep, routing=routing, layout=layout, tokens=(128, 5, 128), topk=8)


@pytest.mark.parametrize("heap_bytes", [64 * MIB, 0])
@on_ranks(3, or_more=True)
def test_one_token_beside_4096(me, heap_bytes):
    ep = me.communicator(11 * me.size - 1, heap_bytes=heap_bytes, window_bytes=4 * MIB, num_sms=3)
    round_trip(me, ep, tokens=(1, 4096, 0), hidden=128, topk=8)
    round_trip(me, ep, tokens=(4096, 1, 129), hidden=128, layout="rank", capacity="loose")
    round_trip(me, ep, tokens=(127, 128, 129), layout="masked")


@on_ranks(3)
def test_routes_ahead_of_their_rows(me):
    """Every rank is direct, in the rank layout: over many rounds, and beside a small batch."""
    ep = me.communicator(300, heap_bytes=64 * MIB, window_bytes=me.window(2 * MIB), num_sms=2)
    round_trip(me, ep, layout="rank", tokens=(2500, 1, 129), hidden=128, topk=8)
    round_trip(me, ep, layout="rank", tokens=(0, 700, 300), hidden=256, quantize="fp8")
    for topk in (1, 7, 16, 17):  # The last is too wide to go ahead.
        round_trip(me, ep, layout="rank", tokens=(450, 200, 130), hidden=16, topk=topk)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_ranks(3, or_more=True)
def test_window_far_smaller_than_the_batch(me, reduction):
    window = me.window(MIB // 4)
    ep = me.communicator(4 * me.size, "staged", window_bytes=window, reduction=reduction, num_sms=2)
    round_trip(me, ep, tokens=(600, 3, 350), hidden=520)
    round_trip(me, ep, tokens=(0, 500, 90), hidden=1001, routing="last", layout="rank")
    round_trip(me, ep, tokens=(300, 200), hidden=512, routing="first", quantize="fp8", biases=2)


@on_ranks(2, or_more=True)
def test_small_batch_too_wide_for_its_share_of_the_window(me):
    ep = me.communicator(4 * me.size, window_bytes=MIB)
    round_trip(me, ep, tokens=(100, 2), hidden=2880)
    round_trip(me, ep, tokens=(100, 2), hidden=8, sum_hidden=2880)


@on_ranks(8, or_more=True)
def test_deepseek_v3_decode(me):
    ep = me.communicator(256)
    case = {"tokens": (128, 16, 1, 9), "hidden": 7168, "topk": 8, "routing": "distinct"}
    round_trip(me, ep, quantize="fp8", **case)


@every_path
@on_ranks(3, or_more=True)
def test_alignment_and_capacity(me, path):
    ep = me.communicator(2 * me.size + 1, path)
    # Freed blocks come back dirty, so gaps that are merely left alone would show.
    round_trip(me, ep, tokens=90, hidden=256)
    for layout in LAYOUTS:
        for alignment, capacity in ((3, "tight"), (8, "some"), (128, "loose")):
            round_trip(
                me, ep, layout=layout, alignment=alignment, capacity=capacity, scales=(3, "float32")
            )


@every_path
@on_ranks(2, or_more=True)
def test_non_contiguous_input(me, path):
    ep = me.communicator(3 * me.size, path)
    options = {"in_heap": False, "biases": 2}
    for view in ("offset", "padded", "alternate rows", "alternate columns", "transposed"):
        round_trip(me, ep, view=view, scales=(5, "float32"), **options)
    round_trip(me, ep, view="offset", hidden=256, quantize="fp8", layout="rank", **options)


@on_ranks(2, worlds=EACH_DEVICE)
def test_broadcast_input(me):
    ep = me.communicator(6)
    shape = (9, 24)
    x = [np.broadcast_to(np.arange(24, dtype="float32") + 100 * rank, shape) for rank in (0, 1)]
    step = Step(me, ep, tokens=9, x=x)
    row = me.put(x[me.rank][:1])
    rows = row.expand(shape) if hasattr(row, "expand") else np.broadcast_to(row, shape)
    step.verify_dispatch(ep.dispatch(**step.dispatch_args() | {"x": rows}))


@on_ranks(2, worlds=["threads"])
def test_reversed_arrays(me):
    ep = me.communicator(6)
    step = Step(me, ep)
    args = step.dispatch_args()
    args["x"] = args["x"][::-1].copy()[::-1]
    args["topk_idx"] = args["topk_idx"][:, ::-1].copy()[:, ::-1]
    step.verify_dispatch(ep.dispatch(**args))


@on_ranks(3, worlds=EACH_DEVICE)
def test_row_order_by_hand(me):
    """The contract's order, spelled out without the reference."""
    ep = me.communicator(5)
    ids = [[[1, 0], [4, -1]], [[0, 0], [2, 1]], [[-1, -1], [1, 4]]][me.rank]
    x = np.float32([[10 * me.rank], [10 * me.rank + 1]])
    got = ep.dispatch(me.put(x), me.put(np.int32(ids)), me.put(np.float32([[1, 2], [3, 4]])))
    rows, weights, counts, factors = [
        ([0, 10, 10, 0, 11, 21], [2, 1, 2, 1, 4, 3], [3, 3], [3, 3]),
        ([11], [3], [1, 0], [3, 7]),
        ([1, 21], [3, 4], [2], [0, 7]),
    ][me.rank]
    assert_same(me.get(got.x), np.float32(rows)[:, None], "x")
    assert_same(me.get(got.weights), np.float32(weights), "weights")
    assert_same(me.get(got.counts), np.int32(counts), "counts")
    assert_same(me.get(ep.combine(got.x, got.plan)), x * np.float32(factors)[:, None], "the sum")
