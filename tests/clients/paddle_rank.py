"""One rank of test_paddle.py. It never imports torch."""

import gc
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ferry_ep
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from ferry_ep import reference
from ferry_ep.compat.paddle import install
from paddle_hybrid import check_hybrid
from support import data
from support.data import assert_same
from support.failures import raises
from support.process import mapped_files

HIDDEN, TOPK, MOST = 256, 3, 12


def put(array):
    if array.dtype.name == "bfloat16":
        return paddle.to_tensor(array.astype(np.float32)).astype("bfloat16")
    return paddle.to_tensor(array)


def get(tensor):
    name = str(tensor.dtype).removeprefix("paddle.")
    if name == "float8_e4m3fn":
        return tensor.view("uint8").numpy().view(name)
    return tensor.numpy().view(name)


class Batch:
    """The inputs of every rank of a group. The last has no tokens if `ragged`."""

    def __init__(self, group, seed, ragged=True):
        self.rank, self.ranks, self.experts = (
            group.rank,
            range(group.world_size),
            2 * group.world_size,
        )
        rng = np.random.default_rng(seed)
        tokens = [0 if ragged and r == self.ranks[-1] else MOST - r for r in self.ranks]
        self.ids = [data.routing(rng, "distinct", n, TOPK, self.experts + 1) - 1 for n in tokens]
        self.weights = [rng.random(ids.shape, np.float32) for ids in self.ids]
        self.x = [
            data.rows(data.keys(seed, r, np.arange(n)), HIDDEN, "bfloat16")
            for r, n in enumerate(tokens)
        ]

    def own(self):
        return [put(part[self.rank]) for part in (self.x, self.ids, self.weights)]

    def routes(self, layout, capacity=None):
        options = {"layout": layout, "capacity": capacity, "weights": self.weights}
        return [reference.route(self.ids, self.experts, r, **options) for r in self.ranks]

    def summed(self, routes, reduction="fast"):
        rows = [reference.dispatch(self.x, route) for route in routes]
        return reference.combine(rows, routes, self.rank, reduction=reduction)


def check_native(group):
    batch = Batch(group, 1)
    routes = batch.routes("expert")
    for small_batch in (128, 0):  # The second gives tensors in the heap.
        with ferry_ep.Communicator(group, batch.experts, "cpu", small_batch=small_batch) as ep:
            got = ep.dispatch(*batch.own())
            assert isinstance(got.x, paddle.Tensor)
            assert ep.in_heap(got.x) == (small_batch == 0)
            assert_same(get(got.x), reference.dispatch(batch.x, routes[batch.rank]), "x")
            assert_same(get(ep.combine(got.x, got.plan)), batch.summed(routes), "the sums")
            assert ep.in_heap(ep.empty((3, 5), paddle.float16))
            x, *routing = batch.own()
            x.stop_gradient = False
            with raises("requires a gradient"):
                ep.dispatch(x, *routing)


def check_edits_and_spare_rows(group):
    batch = Batch(group, 4, ragged=False)
    want = batch.summed(batch.routes("expert"))
    with ferry_ep.Communicator(group, batch.experts, "cpu", small_batch=0) as ep:
        paddle.assign(
            paddle.ones([256, HIDDEN], "bfloat16"), ep.empty((256, HIDDEN), paddle.bfloat16)
        )
        x, *routing = batch.own()
        pending = ep.dispatch_send(x, *routing, capacity=256)
        x.zero_()
        got = pending.wait()
        assert not get(got.x)[int(got.counts.sum()) :].any()

        pending = ep.combine_send(got.x, got.plan, out=x)
        got.x.zero_()
        version = x.inplace_version
        assert_same(get(pending.wait()), want, "the sums")
        assert x.inplace_version > version

        got.weights.scale_(2.0)
        with raises("weights", "changed in place"):
            ep.combine(got.x, got.plan)


def check_normal(deep_ep, group):
    batch = Batch(group, 2)
    routes = batch.routes("rank")
    route, (x, ids, weights) = routes[batch.rank], batch.own()
    x.stop_gradient = False
    buffer = deep_ep.Buffer(group, 1 << 20, 0, False, 12)
    per_rank, per_node, per_expert, to_ranks, _ = buffer.get_dispatch_layout(ids, batch.experts)
    before = deep_ep.get_event_from_calc_stream(group.id)
    layout = per_rank, per_node, to_ranks, per_expert
    # By position, since Paddle's differ from DeepEP's.
    rows, local_ids, local_weights, counts, handle, event = buffer.dispatch(
        x, None, *layout, ids, weights, 4, None, before, True, True
    )
    event.calc_stream_wait(group.id)
    deep_ep.get_event_from_comm_stream(group.id).comm_stream_wait(group.id)
    assert isinstance(event, deep_ep.EventOverlap)
    assert event.event is not None
    assert_same(get(rows), reference.dispatch(batch.x, route), "x")
    assert_same(get(local_ids), route.topk_idx, "topk_idx")
    assert_same(get(local_weights), route.weights, "topk_weights")
    assert counts == (-(-route.counts // 4) * 4).tolist()
    assert get(handle[3]).tolist() == route.token.tolist()
    assert get(handle[0])[:, batch.rank].tolist() == [
        (route.source <= r).sum() for r in batch.ranks
    ]

    total, total_weights, event = buffer.combine(
        rows, handle, local_weights, None, buffer.capture(), True
    )
    assert event.event is not None
    assert_same(get(total), batch.summed(routes), "the sums")
    want = np.where(batch.ids[batch.rank] >= 0, batch.weights[batch.rank], np.float32(0))
    assert_same(get(total_weights), want, "the weights' sums")

    pairs = [reference.quantize(part) for part in batch.x]
    fp8, scales = pairs[batch.rank]
    fp8 = (
        put(fp8.view(np.uint8)).view("float8_e4m3fn")
        if len(fp8)
        else paddle.empty(fp8.shape, "float8_e4m3fn")
    )
    arrived = buffer.dispatch((fp8, put(scales)), handle=handle)[0]
    for part in (0, 1):
        assert_same(get(arrived[part]), reference.dispatch([p[part] for p in pairs], route), "FP8")
    buffer.barrier_all()
    assert not hasattr(buffer, "destroy")


def check_low_latency(deep_ep, group):
    batch = Batch(group, 3)
    routes = batch.routes("masked", MOST * group.world_size)
    route, (x, ids, weights) = routes[batch.rank], batch.own()
    rows, used = reference.dispatch(batch.x, route), route.defined
    buffer = deep_ep.Buffer(group, 0, 1 << 20, True)

    (fp8, scales), counts, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, None, MOST, batch.experts, return_recv_hook=True
    )
    hook()
    want = [reference.quantize(part) for part in batch.x]
    assert_same(get(fp8), reference.dispatch([w[0] for w in want], route), "FP8", used)
    assert_same(get(scales), reference.dispatch([w[1] for w in want], route), "scales", used)
    assert scales.strides[1:] == [1, MOST * group.world_size]
    assert get(counts).tolist() == route.counts.tolist()
    tokens, runs, most, experts = handle
    assert (most, experts) == (MOST, batch.experts)
    assert_same(get(tokens), route.token.astype(np.int32), "the tokens' indices", used)

    for form in (handle, (tokens, runs, most, None, experts)):
        total, _, hook = buffer.low_latency_combine(
            put(rows), ids, weights, form, False, False, True
        )
        hook()
        assert_same(get(total), batch.summed(routes, "exact"), "the sums")
    paddle.assign(put(rows), buffer.get_next_low_latency_combine_buffer(handle))
    out = paddle.empty_like(x)
    assert buffer.low_latency_combine(put(-rows), ids, weights, handle, True, out=out)[0] is out
    assert_same(get(out), batch.summed(routes, "exact"), "the sums with zero_copy")

    scale = np.linspace(0.1, 2, batch.experts, dtype=np.float32)
    narrow = buffer.low_latency_dispatch(x, ids, put(scale), MOST, batch.experts)[0]
    scaled = (127 * scale)[2 * batch.rank :][:2, None, None] * rows.astype(np.float32)
    scaled = scaled.clip(-127, 127).astype(np.float64)
    assert_same(
        get(narrow), np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int8), "int8", used
    )

    for call in (
        lambda: buffer.low_latency_dispatch(x, ids, None, MOST, batch.experts, num_per_channel=-1),
        lambda: buffer.low_latency_dispatch_two_stage(x, ids, weights, MOST, batch.experts),
        lambda: deep_ep.M2NBuffer(group),
    ):
        with pytest.raises(NotImplementedError, match="does not offer"):
            call()


def check_fleet_names():
    from paddle.base.core import Config
    from paddlefleet_ops import deep_ep, deep_ep_v2, is_sonic_moe_available
    from paddlefleet_ops.deep_ep import topk_idx_t

    fleet = sys.modules["paddlefleet_ops"]
    assert fleet.is_deep_ep_available()
    assert fleet.is_deep_ep_v2_available()
    assert fleet.is_hybrid_ep_available()
    assert not is_sonic_moe_available()
    assert topk_idx_t is deep_ep_v2.topk_idx_t is paddle.int64
    assert Config is deep_ep.Config
    assert deep_ep.Buffer.is_sm90_compiled()


def check_fleet_v1(group):
    """By position, since the fork's are DeepEP's and not Paddle's."""
    from paddlefleet_ops import deep_ep

    batch = Batch(group, 5, ragged=False)
    routes = batch.routes("rank")
    route, (x, ids, weights) = routes[batch.rank], batch.own()
    buffer = deep_ep.Buffer(group, 1 << 20, 1 << 20, True, 24, True, False, False, True)
    per_rank, per_node, per_expert, to_ranks, _ = buffer.get_dispatch_layout(ids, batch.experts)
    layout, worst = (per_rank, per_node, to_ranks, per_expert), MOST * group.world_size
    before = deep_ep.EventOverlap(deep_ep.EventHandle())
    rows, _, _, counts, handle, event = buffer.dispatch(
        x, None, *layout, ids, weights, 1, worst, None, before, True, True, True
    )
    event.calc_stream_wait(group.id)
    assert (rows.shape[0], counts) == (worst, [])
    assert_same(get(rows)[: len(route.token)], reference.dispatch(batch.x, route), "x")
    total, _, event = buffer.combine(
        rows, handle, None, x, None, buffer.capture(), True, skip_x_record_stream=True
    )
    deep_ep.get_event_from_comm_stream(group.id).calc_stream_wait(group.id)
    arrived = [reference.dispatch(batch.x, each) for each in routes]
    want = reference.combine(arrived, routes, batch.rank, bias=[batch.x[batch.rank]])
    assert_same(get(total), want, "the sums with a bias")

    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MOST, batch.experts, use_fp8=False)
    assert handle[2:] == (MOST, HIDDEN, batch.experts)
    total = buffer.low_latency_combine(rows, ids, weights, handle)[0]
    assert_same(get(total), batch.summed(batch.routes("masked", worst), "exact"), "the sums")

    # Paddle's CPU build cannot make a stream.
    assert buffer.runtime.get_comm_stream() is None
    with mock.patch.object(buffer, "_stream", SimpleNamespace(stream_base="raw")):
        assert buffer.runtime.get_comm_stream() == "raw"
    buffer.destroy()
    assert buffer.runtime is None


def check_fleet_v2(group):
    """The calls of PaddleFleet's `deepep_v2` dispatcher, forward and backward."""
    from paddlefleet_ops import deep_ep_v2

    batch = Batch(group, 6)
    x, ids, weights = batch.own()
    sent = batch.ids[batch.rank] >= 0
    for expand in (False, True):
        buffer = deep_ep_v2.EPBuffer(group, None, MOST, HIDDEN, TOPK, explicitly_destroy=True)
        layout = {"do_expand": True, "do_zero_padding": True, "expert_alignment": 4}
        layout = layout if expand else {}
        options = {"layout": "expert", "alignment": 4} if expand else {"layout": "rank"}
        route = reference.route(batch.ids, batch.experts, batch.rank, **options)
        rows, _, probs, handle, _ = buffer.dispatch(
            x, topk_idx=ids, topk_weights=weights, num_experts=batch.experts, **layout
        )
        assert_same(get(rows), reference.dispatch(batch.x, route), "x")
        before = buffer.capture()
        assert isinstance(before, deep_ep_v2.EventHandle)
        ones = put(np.ones(rows.shape, np.float32))
        total, returned, event = buffer.combine(ones, handle, probs, None, 0, 0, before, True, True)
        event.current_stream_wait()
        owners = np.where(sent, batch.ids[batch.rank] // 2, -1)
        terms = sent.sum(1) if expand else [len(set(each) - {-1}) for each in owners]
        assert get(total)[:, 0].tolist() == list(terms)
        assert_same(get(returned), batch.weights[batch.rank] * sent, "the weights")
        again, *_, event = buffer.dispatch(
            x, handle=handle, num_sms=handle.num_sms, async_with_compute_stream=True, **layout
        )
        event.current_stream_wait()
        assert_same(get(again), get(rows), "x again")

    # With the last handle, which is expanded: the rows move down by one, and the metadata follows.
    metadata = get(handle.recv_src_metadata).copy()
    metadata[:, 2:] += metadata[:, 2:] >= 0
    handle.recv_src_metadata = put(metadata)
    ones, probs = (paddle.concat([paddle.zeros([1, *t.shape[1:]]), t]) for t in (ones, probs))
    total, returned, _ = buffer.combine(ones, handle, probs)
    assert get(total)[:, 0].tolist() == list(terms)
    assert_same(get(returned), batch.weights[batch.rank] * sent, "the moved weights")


def check_outgrown_buffers_are_freed(group):
    """Nobody destroys them. The collector is off, so a cycle would keep them."""
    from paddlefleet_ops import deep_ep_v2

    batch, mappings, handles = Batch(group, 7), [], []
    x, ids, _ = batch.own()
    gc.collect()
    gc.disable()
    for most in (256, 512, 768):
        buffer = deep_ep_v2.EPBuffer(group, None, most, HIDDEN, TOPK, explicitly_destroy=True)
        handles.append(buffer.dispatch(x, ids, num_experts=batch.experts)[3])
        mappings.append(len(mapped_files("memfd:")))
    gc.enable()
    assert mappings == mappings[:1] * 3
    del buffer
    assert len(mapped_files("memfd:")) < mappings[0]


def main():
    dist.init_parallel_env()
    world = dist.get_group(0)
    install()
    import paddle.distributed.communication.deep_ep as deep_ep

    check_fleet_names()
    deep_ep.get_event_from_comm_stream(world.id).calc_stream_wait(world.id)  # With no buffer yet.
    pair = dist.new_group([0, 2])
    for group in (world, pair) if pair.is_member() else (world,):
        check_native(group)
        check_edits_and_spare_rows(group)
        check_normal(deep_ep, group)
        check_low_latency(deep_ep, group)
        check_fleet_v1(group)
        check_fleet_v2(group)
        check_hybrid(group)
        check_outgrown_buffers_are_freed(group)
    assert "torch" not in sys.modules


def leave():
    """Paddle's store may crash an exiting process when a peer hangs up, so skip its destructors."""
    Path(f"{dist.get_rank()}.done").touch()
    while len(list(Path().glob("*.done"))) < dist.get_world_size():
        time.sleep(0.01)
    os._exit(0)


if __name__ == "__main__":
    main()
    leave()
