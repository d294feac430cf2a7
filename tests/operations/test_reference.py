"""The oracle itself, against examples that are worked out in the comments."""

import numpy as np
import pytest
from ferry_ep import reference

IDS = [np.array([[1, 0], [2, -1]]), np.array([[0, 0], [2, 1]])]
WEIGHTS = [np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])]


def test_expert_layout():
    route = reference.route(IDS, 3, 0, alignment=4, capacity=9, weights=WEIGHTS)
    assert route.source.tolist() == [0, 1, 1, -1, 0, 1, -1, -1, -1]
    assert route.token.tolist() == [0, 0, 0, -1, 0, 1, -1, -1, -1]
    assert route.weights.tolist() == [2, 5, 6, 0, 1, 8, 0, 0, 0]
    assert route.defined.tolist() == [True] * 8 + [False]
    assert route.counts.tolist() == [3, 2]
    assert reference.route(IDS, 3, 1).counts.tolist() == [2]


def test_masked_layout():
    route = reference.route(IDS, 3, 0, layout="masked", alignment=2, capacity=3)
    x = [np.array([[1], [2]]), np.array([[3], [4]])]
    assert reference.dispatch(x, route).tolist() == [[[1], [3], [3]], [[1], [4], [0]]]
    assert route.defined.tolist() == [[True, True, True], [True, True, False]]


def test_rank_layout():
    route = reference.route(IDS, 3, 1, layout="rank", capacity=3, weights=WEIGHTS)
    assert (route.source.tolist(), route.token.tolist()) == ([0, 1, -1], [1, 1, -1])
    assert route.topk_idx.tolist() == [[0, -1], [0, -1], [-1, -1]]
    assert route.weights[:2].tolist() == [[3, 0], [7, 0]]


@pytest.mark.parametrize("layout", ["expert", "rank", "masked"])
def test_capacity_never_drops_a_row(layout):
    with pytest.raises(ValueError, match="capacity is 2"):
        reference.route(IDS, 3, 0, layout=layout, capacity=2)


def test_fast_rounds_at_each_rank_and_exact_once():
    # 256 + 1 is a tie in bf16, which goes to 256, twice. 256 + 1 + 1 is exact.
    ids = [np.array([[0, 0, 1]]), np.zeros((0, 3), int)]
    routes = [reference.route(ids, 2, rank) for rank in (0, 1)]
    x = [np.array([[256], [1]], "bfloat16"), np.array([[1]], "bfloat16")]
    assert reference.combine(x, routes, 0, reduction="fast").tolist() == [[256]]
    assert reference.combine(x, routes, 0, reduction="exact").tolist() == [[258]]


@pytest.mark.parametrize(
    ("nodes", "grouped"), [(None, 258), ("aaa", 258), ("aab", 256), ("aba", 256), ("abb", 258)]
)
def test_fast_and_the_rank_layout_round_at_each_node_and_exact_does_not(nodes, grouped):
    # The three ranks hold 256, 1 and 1. A node that adds 256 and one 1 loses it to the tie.
    ids = [np.array([[0, 1, 2]]), np.zeros((0, 3), int), np.zeros((0, 3), int)]
    x = [np.array([[value]], "bfloat16") for value in (256, 1, 1)]

    def total(layout, reduction):
        routes = [reference.route(ids, 3, rank, layout=layout) for rank in range(3)]
        return reference.combine(x, routes, 0, reduction=reduction, nodes=nodes).item()

    assert total("expert", "fast") == total("rank", "fast") == total("rank", "exact") == grouped
    assert total("expert", "exact") == 258


def test_the_bias_comes_first_and_nodes_in_the_order_of_their_lowest_ranks():
    # In fp32 the 0.5 survives only if it is added after 2^24 and its negative have cancelled.
    ids = [np.array([[0, 1]]), np.zeros((0, 2), int)]
    routes = [reference.route(ids, 2, rank) for rank in (0, 1)]
    x, bias = [np.float32([[-(2**24)]]), np.float32([[0.5]])], [np.float32([[2**24]])]
    assert reference.combine(x, routes, 0, bias=bias, nodes="ba").tolist() == [[0.5]]


def test_products_are_rounded_before_they_are_added():
    # (1 + 2^-12)^2 is 1 + 2^-11 + 2^-24, whose last term only a fused operation would keep.
    near_one = np.float32([[1 + 2**-12]])
    routes = [reference.route([np.array([[0]])], 1, 0, weights=[near_one])]
    y = reference.combine([near_one], routes, 0, reduction="exact", bias=[np.float32([[-1]])])
    assert y.tolist() == [[2**-11]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_one_nan_and_no_negative_zero(dtype):
    routes = [reference.route([np.array([[0]])], 1, 0)]
    y = reference.combine([np.array([[-np.nan, -0.0]], dtype)], routes, 0)
    assert y.view(f"u{y.itemsize}").tolist() == [[2 ** (8 * y.itemsize - 1) - 1, 0]]


def test_quantize():
    x = np.zeros((1, 258), "bfloat16")
    x[0, [0, 1, 2, 256, 257]] = 3, -1.5, np.nan, np.inf, 1
    c = np.float32(1) / np.float32(448)
    data, scales = reference.quantize(x, "fp8")
    assert data.view("u1")[0, [0, 1, 2, 128, 256, 257]].tolist() == [0x7E, 0xF6, 0x7F, 0, 0x7F, 0]
    assert scales.tolist() == [[3 * c, np.float32(1e-4) * c, np.inf]]

    # 3/448 lies between 2^-8 and 2^-7, and 1e-4/448 between 2^-23 and 2^-22.
    data, scales = reference.quantize(x, "fp8_pow2")
    assert data[0, :2].tolist() == [384, -192]
    assert scales.tolist() == [[2**-7, 2**-22, np.inf]]
    assert reference.quantize(x, "fp8_ue8m0")[1].tolist() == [[120 | 105 << 8 | 255 << 16]]


def test_replicas_share_their_experts_rows_evenly():
    weights = np.random.default_rng(0).random((3000, 1), np.float32)
    places = reference.places(np.zeros((3000, 1), int), [[0, 1], [0, 0]], weights)
    assert np.bincount(places.ravel()) == pytest.approx([1000, 0, 1000, 1000], rel=0.1)
