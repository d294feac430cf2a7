"""`deep_ep.Buffer`: layout, dispatch and combine."""

import numpy as np
import pytest
from support import deepep_oracle as oracle
from support.data import put_as
from support.deepep import rejected, v1_buffer
from support.deepep_v1 import Normal
from support.failures import raises, sticks
from support.rank import PATHS
from support.worlds import TORCH, on_nodes, on_ranks

CULPRIT = 1


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, worlds=TORCH)
def test_round_trips(me, path):
    buffer = v1_buffer(me, path)
    for case in (
        {},
        {"tokens": (150, 0, 31), "hidden": 256, "topk": 8, "alignment": 128},
        {"tokens": (0, 5, 0), "hidden": 37, "experts": 7, "alignment": 3},
        {"hidden": 1, "topk": 1, "experts": 2},
        {"tokens": (3,), "hidden": 8192, "topk": 2},
        {"topk": 33, "experts": 390},
        {"tokens": (0,)},
        {"routing": "last"},
        {"routing": "unused"},
        {"hidden": 256, "scales": (2, "float32")},
        {"worst": 50},
        {"worst": 64, "hidden": 48, "scales": (3, "int32"), "tokens": (0, 20, 9)},
    ):
        Normal(me, **case).round_trip(buffer)


@on_ranks(1, worlds=TORCH)
def test_one_rank(me):
    buffer = v1_buffer(me)
    for case in ({}, {"tokens": (200,), "hidden": 7}, {"worst": 11}):
        Normal(me, **case).round_trip(buffer)


@on_ranks(3, worlds=TORCH)
def test_rows_are_raw_bytes_and_scales_have_any_strides(me):
    buffer = v1_buffer(me, "mixed")
    for dtype in ("uint8", "float16", "float32", "int64", "float8_e4m3fn"):
        step = Normal(me, hidden=19, dtype=dtype)
        step.dispatch(buffer)
    for view, scales in (
        ("transposed", (4, "float32")),
        ("transposed", (1, "int32")),
        ("padded", (7, "int32")),
        ("alternate columns", (3, "float32")),
    ):
        step = Normal(me, hidden=128, scales=scales)
        args = step.dispatch_args()
        args["x"] = args["x"][0], put_as(me, step.x[me.rank][1], view)
        results = buffer.dispatch(**args)
        step.check_dispatch(results)
        step.check_cached(buffer.dispatch(args["x"], handle=results[4]), step.x)


@on_ranks(3, worlds=TORCH)
def test_the_layout_is_local_and_the_mask_decides(me):
    buffer = v1_buffer(me, "mixed")
    step = Normal(me, tokens=(300, 9, 12), topk=5)
    for ids in step.ids:
        ids[::3, 1], ids[1::4, 0], ids[5, 2:] = step.experts, -7, (1 << 32) + 1
    if me.rank == 0:
        step.check_layout(buffer.get_dispatch_layout(**step.layout_args()))
    me.barrier()
    step.masks = [oracle.layout(ids, step.experts, me.size)[3] for ids in step.ids]
    step.round_trip(buffer)

    for topk in (True, False):
        step = Normal(me, topk=2, alignment=4)
        step.masks = [step.rng.random(mask.shape) < 0.6 for mask in step.masks]
        handle = step.dispatch(buffer, topk)
        step.combine(buffer, handle, weights=topk, biases=1)
        step.cached(buffer, handle)


@on_ranks(3, worlds=TORCH)
def test_handles_are_reusable_and_outlive_their_buffer(me):
    first = v1_buffer(me, "direct")
    steps = [Normal(me), Normal(me, tokens=(140, 2, 0), topk=6)]
    results = [first.dispatch(**step.dispatch_args()) for step in steps]
    second = v1_buffer(me, "mixed")
    for buffer in (first, second):
        for step, (*_, handle, _) in zip(steps, results, strict=True):
            step.cached(buffer, handle, step.payload("wider", 99, "float32"))
            step.combine(buffer, handle)
            step.cached(buffer, handle, step.payload("pair", 128, scales=(1, "float32")))
            step.hidden += 8
            step.combine(buffer, handle, weights=False)
        buffer.destroy()
    for step, result in zip(steps, results, strict=True):
        step.check_dispatch(result)


@on_ranks(2, worlds=TORCH)
def test_the_internode_names(me):
    from deep_ep import Config

    buffer, step = v1_buffer(me), Normal(me)
    results = buffer.internode_dispatch(config=Config(), **step.dispatch_args())
    step.check_dispatch(results)
    step.check_cached(buffer.internode_dispatch(config=Config(), **step.cached_args(results[4])))
    args = step.combine_args(results[4], biases=2)
    step.check_combine(buffer.internode_combine(config=Config(), **args), biases=2)


def check_sums(me, paths):
    for path in paths:
        buffer = v1_buffer(me, path, {"window_bytes": 16 << 20})
        step = Normal(me, tokens=(9, 12, 0, 5), topk=8, hidden=72)
        step.round_trip(buffer)
        handle = step.dispatch(buffer)
        for biases in range(3):
            step.combine(buffer, handle, weights=biases == 2, biases=biases)
        Normal(me, topk=6, experts=2 * me.size - 1, worst=13 * me.size).round_trip(buffer)


@on_nodes("2x2", worlds=TORCH)
def test_nodes_add_no_rounding_to_a_sum(me):
    check_sums(me, ("small", "direct"))


@pytest.mark.nodes("1")
@on_ranks(4, worlds=TORCH)
def test_sums_go_in_rank_order_after_the_biases(me):
    check_sums(me, ("small", "direct", "staged"))


@pytest.mark.nodes("1")
@on_ranks(8, 9, worlds=("cpu",))
def test_blocks_begin_at_nine_ranks(me):
    check_sums(me, ("mixed",))


@on_nodes("8+2", "3+7", worlds=("cpu",))
def test_sums_go_by_blocks_of_eight_on_any_nodes(me):
    check_sums(me, ("mixed",))


@on_ranks(3, worlds=TORCH)
def test_one_ranks_bad_input_raises_on_all(me):
    torch, buffer, step = me.torch, v1_buffer(me), Normal(me)
    handle = step.dispatch(buffer)

    def spoiled(args, name, spoil):
        return args | {name: spoil(args[name])} if me.rank == CULPRIT else args

    for name, spoil in (
        ("x", lambda x: x[:, :8].contiguous()),
        ("x", lambda x: x[:-1]),
        ("x", lambda x: x[0]),
        ("topk_weights", lambda _: None),
        ("topk_idx", lambda _: None),
        ("topk_idx", lambda ids: ids.float()),
        ("topk_weights", lambda weights: weights.double()),
        ("is_token_in_rank", lambda _: None),
        ("is_token_in_rank", lambda mask: mask[:, :2].contiguous()),
        ("num_tokens_per_expert", lambda _: None),
        ("expert_alignment", lambda _: 0),
    ):
        args = spoiled(step.dispatch_args(), name, spoil)
        with raises(f"rank {CULPRIT}"):
            buffer.dispatch(**args)

    for name, spoil in (
        ("x", lambda x: x[:-1]),
        ("x", lambda x: x.view(torch.int16)),
        ("handle", lambda _: None),
        ("bias", lambda bias: bias[:-1]),
        ("topk_weights", lambda weights: weights[:-1]),
    ):
        args = spoiled(step.combine_args(handle, biases=1), name, spoil)
        with sticks(me, buffer.runtime, f"rank {CULPRIT}", scattered=True):  # It is two combines.
            buffer.combine(**args)

    for name, spoil in (("x", lambda x: x[:-1]), ("topk_idx", lambda _: step.mine(step.ids))):
        args = spoiled(step.cached_args(handle) | {"topk_idx": None}, name, spoil)
        with sticks(me, buffer.runtime, f"rank {CULPRIT}"):
            buffer.dispatch(**args)

    assert np.min([step.arrivals(rank).sum() for rank in range(me.size)]) > 2
    args = step.dispatch_args()
    with sticks(me, buffer.runtime):
        buffer.dispatch(**args, num_worst_tokens=2)
    args = step.dispatch_args(topk=False)
    with rejected(buffer, "num_worst_tokens"):
        buffer.dispatch(**args, num_worst_tokens=100)
    step.round_trip(buffer)
