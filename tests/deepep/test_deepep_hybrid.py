"""`HybridEPBuffer`, against rows and sums that are worked out from every rank's map."""

import numpy as np
import pytest
from support.data import assert_same
from support.deepep import _managed, rejected
from support.failures import raises, sticks
from support.fake_group import fake_group
from support.graphs import capture, needs_torchs_cache
from support.worlds import ONE_CUDA, TORCH, on_ranks

HIDDEN = 64


def hybrid_buffer(me, local=3, path="small", **arguments):
    import deep_ep

    def make(explicitly_destroy, **given):
        return deep_ep.HybridEPBuffer(**given)

    sizes = {"hidden_dim": HIDDEN, "max_num_of_tokens_per_rank": 8, "num_local_experts": local}
    return _managed(me, make, path, None, sizes | arguments)


class Batch:
    """Every rank's tokens. Values are small integers, so that sums are exact even in bf16.

    Without `topk`, a token has any number of routes: the last rank's first token has them all.
    """

    def __init__(self, me, local=3, tokens=(13, 0, 21), topk=None, pad=None):
        rng = np.random.default_rng(me.seed())
        self.me, self.local, self.experts, self.pad = me, local, local * me.size, pad
        lengths = np.resize(tokens, me.size)
        self.x = [rng.integers(-1, 2, (n, HIDDEN)).astype("bfloat16") for n in lengths]
        self.probs = [rng.random((n, self.experts), np.float32) for n in lengths]
        if topk is None:
            self.maps = [rng.random((n, self.experts)) < rng.random((n, 1)) / 2 for n in lengths]
            self.maps[-1][:1] = True
        else:
            self.ids = [rng.integers(-1, self.experts, (n, topk)) for n in lengths]
            self.maps = [(ids[..., None] == np.arange(self.experts)).any(1) for ids in self.ids]

        self.own = slice(me.rank * local, (me.rank + 1) * local)
        self.local_map = np.concatenate(self.maps)[:, self.own]
        unit = pad or 1
        self.counts = -(-self.local_map.sum(0) // unit) * unit
        self.rows = int(self.counts.sum())

    def arguments(self, **changes):
        me, rank = self.me, self.me.rank
        given = {"hidden": self.x[rank], "routing_map": self.maps[rank], "probs": self.probs[rank]}
        given = given | {"pad_multiple": self.pad} | changes
        return {k: me.put(v) if isinstance(v, np.ndarray) else v for k, v in given.items()}

    def permuted(self, column_of):
        """column_of(local expert) has a value for each token of the group. Padding is zero."""
        parts = []
        for local, count in enumerate(self.counts):
            values = column_of(local)[self.local_map[:, local]]
            parts += [values, np.zeros((count - len(values), *values.shape[1:]), values.dtype)]
        return np.concatenate(parts)

    def check_rows(self, rows, by_rank=None):
        want = self.permuted(lambda _: np.concatenate(by_rank or self.x))
        assert_same(self.me.get(rows)[: self.rows], want, "the rows")

    def check_dispatch(self, results, capacity=None):
        me, (rows, probs, _, counts, handle) = self.me, results
        assert len(rows) == len(probs) == (self.rows if capacity is None else capacity)
        self.check_rows(rows)
        want = self.permuted(lambda local: np.concatenate(self.probs)[:, self.own][:, local])
        assert_same(me.get(probs)[: self.rows], want, "probs")
        assert counts.tolist() == self.counts.tolist()
        assert counts.dtype == me.torch.int64
        assert str(counts.device) == ("cpu" if capacity is None else me.device)
        arrived = self.local_map[self.local_map.any(1)]
        assert me.get(handle[3]) == len(arrived)
        assert_same(me.get(handle[4])[: len(arrived)], arrived, "the local map")
        assert me.get(handle[-1]) == 0

    def check_combine(self, results):
        me, (sums, dense) = self.me, results
        routes = self.maps[me.rank]
        want = self.x[me.rank].astype("float32") * routes.sum(1, keepdims=True) + 0
        assert_same(me.get(sums), want.astype("bfloat16"), "the sums")
        assert_same(me.get(dense), self.probs[me.rank] * routes, "the dense probs")

    def round_trip(self, buffer, capacity=None, **changes):
        sizes = {"num_permuted_tokens": capacity, "non_blocking": capacity is not None}
        results = buffer.dispatch_with_permute(**self.arguments(**sizes, **changes))
        self.check_dispatch(results, capacity)
        rows, probs, _, _, handle = results
        self.check_combine(buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle))
        return handle


def slots_of(handle):
    return handle[0].plan.topk


@pytest.mark.parametrize("path", ["small", "staged"])
@on_ranks(3, worlds=TORCH, or_more=True)
def test_a_token_has_any_number_of_routes(me, path):
    buffer = hybrid_buffer(me, path=path)
    for pad in (None, 4):
        batch = Batch(me, pad=pad)
        batch.round_trip(buffer)
        batch.round_trip(buffer, batch.rows + me.rank)


@on_ranks(2, worlds=TORCH)
def test_the_most_routes_of_all(me):
    buffer, batch = hybrid_buffer(me, 128), Batch(me, 128, tokens=(150, 5))
    assert slots_of(batch.round_trip(buffer, batch.rows)) == 256

    batch = Batch(me, 130, tokens=(3, 5))
    with rejected(buffer, "rank 1 routes token 0 to 260 experts, but the limit is 256"):
        buffer.dispatch_with_permute(**batch.arguments(num_of_experts_per_rank=130))


@on_ranks(3, worlds=TORCH, or_more=True)
def test_tokens_take_no_more_slots_than_is_known_to_suffice(me):
    from deep_ep.hybrid_ep_buffer import indices_to_map

    buffer, batch = hybrid_buffer(me), Batch(me, topk=3)
    assert slots_of(batch.round_trip(buffer)) == np.concatenate(batch.maps).sum(1).max()

    ids = batch.ids[me.rank]
    for dtype in ("int16", "int32", "int64"):
        routing = {"topk_idx": ids.astype(dtype), "num_of_experts": batch.experts}
        assert slots_of(batch.round_trip(buffer, batch.rows, routing_map=None, **routing)) == 3

    # Slots that repeat an expert share its probability.
    batch.probs = [np.round(each * 8) * 6 for each in batch.probs]
    repeats = (ids[:, None] == ids[..., None]).sum(2, dtype=np.float32)
    weights = np.take_along_axis(batch.probs[me.rank], ids, 1) / repeats
    batch.round_trip(buffer, routing_map=None, probs=None, topk_idx=ids, topk_weights=weights)
    routes, probs = indices_to_map(me.put(ids), me.put(weights), len(ids), batch.experts)
    assert slots_of(batch.round_trip(buffer, batch.rows, routing_map=routes, probs=probs)) == 3


@on_ranks(3, worlds=TORCH, or_more=True)
def test_max_routes_narrows_a_map_and_drops_nothing(me):
    with me.environment("FERRY_MAX_ROUTES", "4"):
        buffer = hybrid_buffer(me)
    batch = Batch(me, topk=4)
    assert slots_of(batch.round_trip(buffer, batch.rows)) == 4

    batch.maps[0][2] = np.arange(batch.experts) < 5
    with sticks(me, buffer.runtime, "rank 0 routes token 2 to 5 experts, but the limit is 4"):
        buffer.dispatch_with_permute(**batch.arguments(num_permuted_tokens=999, non_blocking=True))


@on_ranks(3, worlds=TORCH)
def test_the_largest_max_routes_holds_for_all(me):
    buffer, batch = hybrid_buffer(me, max_routes=(None, 4, 3)[me.rank % 3]), Batch(me, topk=3)
    assert slots_of(batch.round_trip(buffer)) == 4
    with raises("max_routes", "rank 1", "must be from 1 to 256"):
        hybrid_buffer(me, max_routes=0 if me.rank == 1 else 4)


@on_ranks(2, worlds=TORCH)
def test_a_handle_takes_new_topk_weights(me):
    buffer, batch = hybrid_buffer(me), Batch(me, tokens=(9, 5), topk=1, pad=4)
    handle, ids = batch.round_trip(buffer), batch.ids[me.rank]
    batch.probs = [1 - each for each in batch.probs]
    weights = np.take_along_axis(batch.probs[me.rank], ids, 1)
    given = batch.arguments(routing_map=None, probs=None, topk_weights=weights, handle=handle)
    batch.check_dispatch(buffer.dispatch_with_permute(**given, topk_idx=me.put(ids)))
    with rejected(buffer, "topk_weights needs topk_idx"):
        buffer.dispatch_with_permute(**given)


@on_ranks(2, worlds=TORCH)
def test_a_wrong_type_is_named(me):
    buffer, batch = hybrid_buffer(me), Batch(me, tokens=(5, 0))
    for name, value in (
        ("routing_map", batch.maps[me.rank].astype("float32")),
        ("num_permuted_tokens", 99.0),
        ("pad_multiple", 4.0),
    ):
        with rejected(buffer, f"{name} is (float32|99.0|4.0), but must be"):
            buffer.dispatch_with_permute(**batch.arguments(**{name: value}))


@on_ranks(3, worlds=TORCH, or_more=True)
def test_a_handle_repeats_its_dispatch(me):
    buffer, batch = hybrid_buffer(me), Batch(me, pad=4)
    for capacity in (None, batch.rows + 8):
        handle = batch.round_trip(buffer, capacity)
        batch.x = [-each for each in batch.x]
        batch.probs = [1 - each for each in batch.probs]
        given = batch.arguments(routing_map=None, handle=handle)
        batch.check_dispatch(buffer.dispatch_with_permute(**given), capacity)

        given |= {"probs": None, "num_permuted_tokens": me.put(batch.counts).sum()}
        rows, probs, scales, _, _ = buffer.dispatch_with_permute(**given)
        batch.check_rows(rows)
        assert probs is scales is None
        assert buffer.combine_with_unpermute(hidden=rows, handle=handle)[1] is None


@pytest.mark.parametrize("with_probs", [False, True])
@on_ranks(2, worlds=TORCH)
def test_handles_of_different_dispatches_are_refused(me, with_probs):
    buffer, batch = hybrid_buffer(me), Batch(me, tokens=(9,), topk=2)
    handles = [batch.round_trip(buffer, 40)]
    batch.maps = [np.roll(each, 1, 1) for each in batch.maps]
    given = batch.arguments(num_permuted_tokens=40, non_blocking=True)
    handles.append(buffer.dispatch_with_permute(**given)[-1])
    probs = given["probs"] if with_probs else None
    with sticks(me, buffer.runtime, "the plan of dispatch", "must be the same on every rank"):
        buffer.dispatch_with_permute(hidden=given["hidden"], probs=probs, handle=handles[me.rank])


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(3, worlds=TORCH, or_more=True)
def test_spare_rows_may_be_cut_off(me, path):
    buffer, batch = hybrid_buffer(me, path=path), Batch(me, pad=4)
    given = batch.arguments(num_permuted_tokens=batch.rows + 40, non_blocking=True)
    rows, probs, _, _, handle = buffer.dispatch_with_permute(**given)
    rows, probs = rows[: batch.rows].clone(), probs[: batch.rows].clone()
    batch.check_combine(buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle))
    again = buffer.dispatch_with_permute(
        hidden=given["hidden"], handle=handle, num_permuted_tokens=batch.rows
    )
    assert len(again[0]) == batch.rows
    batch.check_rows(again[0])
    with rejected(buffer, f"hidden has {batch.rows - 1} rows, but its dispatch filled"):
        buffer.combine_with_unpermute(hidden=rows[:-1], handle=handle)


@on_ranks(2, worlds=TORCH, or_more=True)
def test_fp8_rows_take_their_scales_along(me):
    buffer, batch = hybrid_buffer(me), Batch(me, tokens=(9, 14), pad=8)
    data = [each.view(np.uint8)[:, 1::2] for each in batch.x]
    scales = [each[:, :2] for each in batch.probs]
    given = batch.arguments(hidden=data[me.rank], scaling_factor=scales[me.rank], use_fp8=True)
    rows, _, got_scales, _, handle = buffer.dispatch_with_permute(**given)
    batch.check_rows(rows, data)
    batch.check_rows(got_scales, scales)
    assert len(handle) == 11
    assert handle[-3] == len(data[me.rank])
    assert "UINT8" in str(handle[-2].token_data_type)


@on_ranks(3, worlds=TORCH, or_more=True)
def test_an_overflow_is_flagged_and_can_be_retried(me):
    buffer, batch = hybrid_buffer(me), Batch(me, pad=4)
    given = batch.arguments(num_permuted_tokens=batch.rows - (me.rank == 1), non_blocking=True)
    rows, probs, _, counts, handle = buffer.dispatch_with_permute(**given)
    sums, dense = buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle)
    for probs in (None, given["probs"]):
        buffer.dispatch_with_permute(hidden=given["hidden"], probs=probs, handle=handle)
    assert me.get(handle[-1]) == 1
    assert me.get(handle[3]) == 0
    assert not counts.any()
    assert sums.isnan().all()
    assert_same(me.get(dense.isnan()), batch.maps[me.rank], "where the probs are NaN")
    batch.round_trip(buffer)
    buffer.runtime.check()


@on_ranks(2, worlds=TORCH)
def test_one_ranks_mistake_raises_on_all(me):
    buffer, batch = hybrid_buffer(me), Batch(me, tokens=(5,), topk=2)
    routes, probs = batch.maps[me.rank], batch.probs[me.rank]
    for changes, pattern in (
        ({"routing_map": None}, "there must be routing_map or topk_idx"),
        ({"routing_map": routes[:, :5]}, r"routing_map has the shape \[5, 5\], .* \[5, 6\]"),
        ({"routing_map": routes.astype("int32")}, "routing_map is int32, but must be bool8?"),
        ({"probs": probs.astype("bfloat16")}, "probs is bfloat16, but must be float32"),
        ({"non_blocking": True}, "non_blocking needs num_permuted_tokens"),
        ({"use_fp8": True}, "use_fp8 needs a scaling_factor"),
        ({"num_of_experts": 7}, "num_of_experts is 7, but 2 ranks have 3 each"),
    ):
        with rejected(buffer, "rank 1", pattern):
            buffer.dispatch_with_permute(**batch.arguments(**changes if me.rank == 1 else {}))
    with rejected(buffer, "expert id 6 at token 0"):
        buffer.dispatch_with_permute(
            **batch.arguments(routing_map=None, topk_idx=np.full((5, 1), 6))
        )

    handle, x = batch.round_trip(buffer), me.put(batch.x[me.rank])
    with rejected(buffer, "handle must come from dispatch_with_permute"):
        buffer.combine_with_unpermute(hidden=x, handle=handle[1:])
    with rejected(buffer, "pad_multiple is 8, but its dispatch had 1"):
        buffer.dispatch_with_permute(hidden=x, handle=handle, pad_multiple=8)
    batch.round_trip(buffer)


@pytest.mark.nodes("1")
@on_ranks(1, worlds=("cpu",))
def test_a_fake_group_is_refused(me):
    import deep_ep

    with fake_group(me) as group, raises("does not offer HybridEPBuffer on a fake group"):
        deep_ep.HybridEPBuffer(group, HIDDEN, 8, 1)


@needs_torchs_cache
@on_ranks(2, worlds=ONE_CUDA, or_more=True)
def test_a_graph_follows_its_map_through_an_overflow(me):
    buffer, tokens = hybrid_buffer(me), (24,)
    capacity = 2 * 24 * me.size
    given = Batch(me, tokens=tokens, topk=1).arguments(
        num_permuted_tokens=capacity, non_blocking=True
    )

    def layer():
        results = rows, probs, _, _, handle = buffer.dispatch_with_permute(**given)
        return results, buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle)

    replay = capture(me, layer)
    for overflows in (False, True, False):
        batch = Batch(me, tokens=tokens, topk=2)
        batch.maps[me.rank] |= overflows
        for name, value in batch.arguments().items():
            if value is not None:
                given[name].copy_(value)
        dispatched, combined = replay()
        if overflows:
            assert me.get(dispatched[-1][-1]) == 1
            assert combined[0].isnan().all()
        else:
            batch.check_dispatch(dispatched, capacity)
            batch.check_combine(combined)
