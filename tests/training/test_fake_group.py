"""On torch's fake backend a communicator of any size runs alone, on the input's own device."""

import os

import ferry_ep
import pytest
from support.failures import raises
from support.fake_group import fake_group
from support.graphs import capture
from support.steps import LAYOUTS
from support.worlds import ONE_CUDA, TORCH, on_ranks

TOKENS, HIDDEN, TOPK, EXPERTS = 96, 256, 8, 512
KINDS = ("real", "meta", "fake")


def batch(me, kind="real", device=None):
    torch = me.torch
    scores = torch.rand(TOKENS, EXPERTS, generator=torch.Generator().manual_seed(me.seed()))
    weights, ids = scores.topk(TOPK)
    tensors = [torch.ones(TOKENS, HIDDEN, dtype=torch.bfloat16), ids, weights]
    tensors = [each.to(device or ("meta" if kind == "meta" else me.device)) for each in tensors]
    if kind == "fake":
        return list(map(torch._subclasses.FakeTensorMode().from_tensor, tensors))
    return tensors


def assert_like(x, *tensors):
    for tensor in tensors:
        assert (type(tensor), tensor.device) == (type(x), x.device)


def layer_is_consistent(ep, x, ids, weights, layout):
    capacity = 2 * TOKENS * TOPK // ep.local_experts if layout == "masked" else None
    got = ep.dispatch(x, ids, weights, layout=layout, capacity=capacity)
    y = ep.combine(got.x, got.plan)
    assert_like(x, got.x, got.counts, got.weights, y)
    assert (y.shape, y.dtype, got.counts.shape) == (x.shape, x.dtype, (ep.local_experts,))
    assert got.x.shape[:-1] == got.weights.shape[: got.x.dim() - 1]
    if layout == "expert":
        assert len(got.x) == sum(got.host_counts) == TOKENS * TOPK
    elif layout == "rank":
        assert TOKENS * TOPK * 0.9 < len(got.x) == len(got.topk_idx) <= sum(got.host_counts)
    assert ep.dispatch(x, plan=got.plan).x.shape == got.x.shape
    assert_like(x, ep.empty(3, x.dtype))
    with raises("topk_weights has the shape"):
        ep.dispatch(x, ids, weights[:1])
    with raises("but its dispatch had"):
        ep.combine(got.x[:1], got.plan)
    return y


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1, worlds=TORCH)
def test_fake_shapes_and_gradients(me, kind):
    with fake_group(me) as group, ferry_ep.Communicator(group, EXPERTS) as ep:
        assert (ep.route, ep.rank, ep.world_size, ep.local_experts) == ("alone", 3, 256, 2)
        for layout in LAYOUTS:
            x, ids, weights = batch(me, kind)
            layer_is_consistent(ep, x, ids, weights, layout)
            y = layer_is_consistent(ep, x.requires_grad_(), ids, weights.requires_grad_(), layout)
            y.sum().backward()
            assert (x.grad.shape, weights.grad.shape) == (x.shape, weights.shape)
            assert_like(x, x.grad, weights.grad)
            assert kind != "real" or (y.isfinite().all() and weights.grad.isfinite().all())


@on_ranks(1, worlds=("cpu",))
def test_a_fake_group_of_any_size_opens_nothing(me):
    def held():
        return sorted(os.listdir("/proc/self/fd")), sorted(os.listdir("/proc/self/task"))

    for size in (1, 7, 4096):
        with fake_group(me, size, size - 1) as group:
            inputs, before = batch(me), held()
            ep = ferry_ep.Communicator(None if size == 7 else group, 7 * 4096)
            ep.combine((got := ep.dispatch(*inputs)).x, got.plan)
            assert held() == before
            assert len(got.x) == TOKENS * TOPK


@on_ranks(1, worlds=TORCH)
def test_fake_load_follows_the_routing_and_fits_a_capacity(me):
    torch = me.torch
    with fake_group(me, 8, 0) as group, ferry_ep.Communicator(group, EXPERTS) as ep:
        x, ids, weights = batch(me)
        assert ep.dispatch(x, torch.zeros_like(ids)).counts.tolist() == [TOKENS * TOPK] + [0] * 63
        assert len(ep.dispatch(x, torch.full_like(ids, -1)).x) == 0
        for capacity in (None, 50, 5000):
            got = ep.dispatch(x, ids, weights, layout="rank", capacity=capacity)
            found = got.topk_idx[got.topk_idx >= 0].bincount(minlength=64)
            assert found.tolist() == got.counts.tolist()
            assert found.sum() > 0
        got = ep.dispatch(x, ids, alignment=16, quantize="fp8")
        assert got.x[1].shape == (((got.counts + 15) // 16 * 16).sum(), HIDDEN // 128)
        with raises("token 0", "512"):
            ep.dispatch(x, torch.full_like(ids, EXPERTS))
        with raises("but its dispatch had"):
            ep.combine(x, got.plan)


def deep_ep_is_consistent(group, x, ids, weights):
    import deep_ep

    buffer = deep_ep.Buffer(group, 1 << 20, 1 << 20, low_latency_mode=True)
    per_rank, per_node, per_expert, to_ranks, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    rows, local, arrived, counts, handle, event = buffer.dispatch(
        x, None, per_rank, per_node, to_ranks, per_expert, ids, weights, async_finish=True
    )
    event.current_stream_wait()
    y, sums, _ = buffer.combine(rows, handle, arrived)
    assert_like(x, per_rank, per_expert, to_ranks, rows, local, arrived, y, sums)
    assert (y.shape, sums.shape, local.shape) == (x.shape, ids.shape, (len(rows), TOPK))
    assert max(counts) <= len(rows) <= sum(counts) == TOKENS * TOPK
    assert buffer.dispatch(x, handle)[0].shape == rows.shape
    bare = buffer.dispatch(x, None, per_rank, per_node, to_ranks, per_expert)
    assert (len(bare[0]), bare[3]) == (len(rows), counts)

    (data, scales), counts, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, TOKENS, EXPERTS, return_recv_hook=True
    )
    hook()
    assert data.shape == (len(counts), group.size() * TOKENS, HIDDEN)
    y, _, hook = buffer.low_latency_combine(
        x.new_empty(data.shape), ids, weights, handle, return_recv_hook=True
    )
    hook()
    assert_like(x, data, scales, counts, y)
    assert y.shape == x.shape

    elastic = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=TOKENS, hidden=HIDDEN)
    rows, _, arrived, handle, _ = elastic.dispatch(
        x, ids, weights, num_experts=EXPERTS, do_expand=True
    )
    y, sums, _ = elastic.combine(rows, handle, arrived)
    assert_like(x, rows, handle.psum_num_recv_tokens_per_expert, y, sums)
    assert (y.shape, len(rows)) == (x.shape, sum(handle.num_recv_tokens_per_expert_list))
    return handle


@pytest.mark.parametrize("size", [8, 256])
@pytest.mark.parametrize("kind", KINDS)
@on_ranks(1, worlds=TORCH)
def test_deep_ep_on_a_fake_group(me, kind, size):
    with fake_group(me, size) as group:
        handle = deep_ep_is_consistent(group, *batch(me, kind))
    assert kind != "real" or handle.psum_num_recv_tokens_per_expert[-1] == TOKENS * TOPK


@on_ranks(1, worlds=("cpu",))
def test_a_mask_on_a_fake_group_waits_for_nobody(me):
    import deep_ep

    with fake_group(me, 8) as group:
        buffer = deep_ep.Buffer(group, low_latency_mode=True, enable_shrink=True)
        buffer.low_latency_update_mask_buffer(1, True)
        counts = buffer.low_latency_dispatch(*batch(me)[:2], TOKENS, EXPERTS)[1]
    assert len(counts) == EXPERTS // 8


@on_ranks(1, worlds=("cpu",))
def test_a_fake_group_under_the_fake_mode_and_the_compiler(me):
    torch = me.torch
    with fake_group(me) as group:
        with torch._subclasses.FakeTensorMode():
            inputs = batch(me)
            ep = ferry_ep.Communicator(group, EXPERTS)
            layer_is_consistent(ep, *inputs, "expert")
            deep_ep_is_consistent(group, *inputs)

        @torch.compile(fullgraph=True, backend="aot_eager")
        def layer(x, ids, weights):
            got = ep.dispatch(x, ids, weights)
            return ep.combine(got.x.relu(), got.plan)

        x, ids, weights = batch(me)
        layer(x.requires_grad_(), ids, weights).sum().backward()
        assert x.grad.shape == x.shape


@on_ranks(1, worlds=("cpu",), fresh={})
def test_a_fake_group_on_a_device_from_outside_torch(me):
    from support import npu

    npu.install()
    with fake_group(me) as group, ferry_ep.Communicator(group, EXPERTS, "npu") as ep:
        inputs = batch(me, device="npu")
        assert inputs[0].device.type == "npu"
        for layout in LAYOUTS:
            layer_is_consistent(ep, *inputs, layout)
        deep_ep_is_consistent(group, *inputs)


@on_ranks(1, worlds=ONE_CUDA)
def test_a_graph_on_a_fake_group_has_a_load(me):
    with fake_group(me) as group, ferry_ep.Communicator(group, EXPERTS) as ep:
        inputs = batch(me)
        replay = capture(me, lambda: ep.dispatch(*inputs, capacity=2 * TOKENS * TOPK).counts)
        assert replay().sum() == TOKENS * TOPK
