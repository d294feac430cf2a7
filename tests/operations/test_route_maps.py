"""The local kernels that convert between a dense routing and a top-k."""

import numpy as np
from ferry_ep import tables
from support.data import assert_same
from support.failures import raises
from support.worlds import EACH_DEVICE, HOST, on_ranks

EXPERTS = 11


def unset(me, *shape, dtype=np.int32):
    return me.put(np.full(shape, 77, dtype))


@on_ranks(1, worlds=EACH_DEVICE)
def test_a_map_goes_to_a_topk_and_back(me):
    ep, rng = me.communicator(EXPERTS), np.random.default_rng(me.seed())
    for tokens in (0, 1, 9000):
        routes = rng.random((tokens, EXPERTS)) < rng.random((tokens, 1))
        probs = rng.random(routes.shape, np.float32)
        ids, weights = unset(me, tokens, EXPERTS), unset(me, tokens, EXPERTS, dtype=np.float32)
        by_column = me.put(routes.T).T
        tables.list_routes(ep, routing_map=by_column, probs=me.put(probs), ids=ids, weights=weights)
        order = np.argsort(~routes, axis=1, kind="stable")
        used = np.take_along_axis(routes, order, 1)
        assert_same(me.get(ids), np.where(used, order, -1).astype(np.int32), "ids")
        assert_same(me.get(weights), np.take_along_axis(probs, order, 1) * used, "weights")

        dense = unset(me, tokens, EXPERTS, dtype=np.float32)
        tables.spread_routes(ep, ids, weights, out=dense)
        assert_same(me.get(dense), probs * routes, "the dense values")


@on_ranks(1, worlds=EACH_DEVICE)
def test_a_topk_loses_its_repeats_and_keeps_its_bad_ids(me):
    ep = me.communicator(EXPERTS)
    given = me.put(np.array([[3, -1, 3, 5], [2**32, 11, -2, -1]]))
    values = me.put(np.array([[1, 2, 4, 8]] * 2, np.float32))
    ids, weights = unset(me, 2, 4), unset(me, 2, 4, dtype=np.float32)
    tables.list_routes(ep, topk_idx=given, topk_weights=values, ids=ids, weights=weights)
    assert me.get(ids).tolist() == [[3, -1, -1, 5], [2**31 - 1, 11, -2, -1]]
    assert me.get(weights)[0].tolist() == [5, 0, 0, 8]


@on_ranks(1, worlds=EACH_DEVICE)
def test_arrivals_as_a_map(me):
    ep = me.communicator(3)
    ids = me.put(np.array([[2, 0], [-1, -1], [-1, 2]]))
    got = ep.dispatch(unset(me, 3, 4), ids, alignment=4, capacity=9)
    counts, arrivals = unset(me, 3, dtype=np.int64), unset(me, 1)
    routes = unset(me, 9, 3, dtype=bool)
    tables.map_arrivals(
        ep, got.plan, got.counts, padded_counts=counts, arrivals=arrivals, local_map=routes
    )
    assert me.get(counts).tolist() == [4, 0, 4]
    assert me.get(arrivals) == 2
    assert me.get(routes).tolist() == [[1, 0, 1], [0, 0, 1], *[[1, 1, 1]] * 7]


@on_ranks(1, worlds=HOST)
def test_tensors_of_the_wrong_kind_are_refused(me):
    ep = me.communicator(EXPERTS)
    routes, ids = unset(me, 2, EXPERTS, dtype=bool), unset(me, 2, 4)
    probs, weights = unset(me, 2, EXPERTS, dtype=np.float32), unset(me, 2, 4, dtype=np.float32)
    for given, text in (
        ({}, "either a routing_map or a topk_idx"),
        ({"routing_map": routes, "topk_idx": ids}, "either a routing_map or a topk_idx"),
        ({"routing_map": routes, "topk_weights": weights}, "topk_weights go with topk_idx"),
        ({"routing_map": routes, "probs": probs}, "weights is missing"),
        ({"routing_map": routes[:1]}, r"routing_map has the shape \[1, 11\]"),
    ):
        with raises("list_routes", text):
            tables.list_routes(ep, ids=ids, **given)
    with raises("spread_routes", "out has the shape"):
        tables.spread_routes(ep, ids, weights, out=probs[:1])
