"""Every tensor that torch's own operators take either works, or is a UsageError on every rank."""

import contextlib
import warnings
from unittest.mock import patch

import numpy as np
import pytest
from support.deepep import gloo, low_latency_buffer, v1_buffer, v2_buffer
from support.failures import raises, sticks
from support.gradients import ROUTES, on_route
from support.steps import Step, round_trip
from support.worlds import ONE_CUDA, TORCH, on_ranks

pytestmark = pytest.mark.one_node("a tensor is examined before any row moves")


def collectives_result(me, tensor):
    """A slice of one: it has no storage, so its address is its offset."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    wrapped = AsyncCollectiveTensor(me.torch.cat([tensor, tensor]).detach())[len(tensor) :]
    return wrapped.requires_grad_(tensor.requires_grad)


def readable_kinds(me):
    class Tagged(me.torch.Tensor):
        pass

    return [
        lambda tensor: collectives_result(me, tensor),
        lambda tensor: tensor.as_subclass(Tagged),
        lambda tensor: me.torch.nn.Parameter(tensor, tensor.requires_grad),
        lambda tensor: (-tensor)._neg_view(),
    ]


def unreadable_kinds(me, dist):
    """Each with words of its error."""
    from torch.distributed.tensor import DeviceMesh, DTensor
    from torch.testing._internal.two_tensor import TwoTensor

    torch, mesh = me.torch, DeviceMesh.from_group(dist.group.WORLD, me.device[:4])

    def freed(tensor):
        view = torch.cat([tensor, tensor])[len(tensor) :]
        view.untyped_storage().resize_(0)
        return view

    def dual(tensor):
        return torch.autograd.forward_ad.make_dual(tensor, torch.ones_like(tensor))

    return [
        ("DTensor", lambda tensor: DTensor.from_local(tensor, mesh)),
        ("TwoTensor", lambda tensor: TwoTensor(tensor, tensor.clone())),
        ("sparse", lambda tensor: tensor.to_sparse()),
        ("sparse", lambda tensor: tensor.to_sparse_csr()),
        ("nested", lambda tensor: torch.nested.as_nested_tensor(list(tensor))),
        ("nested", lambda tensor: torch.nested.as_nested_tensor(list(tensor), layout=torch.jagged)),
        ("freed", freed),
        ("tangent", dual),
    ]


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2, worlds=TORCH)
def test_a_subclass_or_a_lazy_tensor_is_read_as_its_values(me, route, gradients):
    with on_route(me, route) as communicator:
        ep = communicator(4)
        for kind in readable_kinds(me):
            step = Step(me, ep, biases=1, in_heap=False)
            routing, sums = step.dispatch_args(), step.combine_args()
            for args, names in ((routing, ("x", "topk_weights")), (sums, ("x", "bias"))):
                args |= {name: kind(args[name].requires_grad_(gradients)) for name in names}
            got = ep.dispatch(**routing | {"topk_idx": kind(routing["topk_idx"])})
            y = ep.combine(plan=got.plan, **sums)
            step.verify_dispatch(got)
            step.verify_combine(y)
            assert y.requires_grad == gradients
            with me.torch.no_grad():
                step.verify_dispatch(ep.dispatch_send(**routing).wait())
                step.verify_combine(ep.combine_async(plan=got.plan, **sums).wait())

        x = step.dispatch_args()["x"]
        zeros = me.torch._efficientzerotensor((2 * len(x), 8), device=me.device)[len(x) :]
        assert not ep.dispatch(zeros, plan=got.plan.detach()).x.any()


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2, worlds=TORCH)
def test_one_ranks_unreadable_tensor_fails_on_all(me, route, gradients):
    with gloo(me) as dist, me.torch.autograd.forward_ad.dual_level(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ep = me.communicator(4, group=dist.group.WORLD, route=route)
        step = Step(me, ep, dtype="float32", sum_dtype="float32", in_heap=False)
        plan = step.dispatch().plan
        for words, kind in unreadable_kinds(me, dist):
            routing, sums = step.dispatch_args(), step.combine_args()
            for args in (routing, sums):
                args["x"].requires_grad_(gradients)
                args["x"] = kind(args["x"]) if me.rank == 1 else args["x"]
            with raises("rank 1", words):
                ep.dispatch(**routing)
            with sticks(me, ep, "rank 1", words) if route == "native" else raises("rank 1", words):
                ep.combine(plan=plan, **sums)
        round_trip(me, ep)


@on_ranks(1, worlds=ONE_CUDA)
def test_a_lazy_view_is_recorded_on_a_stream_by_its_storage(me):
    """torch's `record_stream` corrupts the host's heap if it is given the view itself."""
    torch, ep = me.torch, me.communicator(4)
    x = torch.randn(6, 8, dtype=torch.complex64, device=me.device)
    ids, record = x.new_zeros(3, 1, dtype=torch.long), torch.Tensor.record_stream
    zeros = torch._efficientzerotensor((6, 8), device=me.device)[3:]
    recorded = []

    def spy(tensor, stream):
        assert not tensor.is_neg()
        assert not tensor.is_conj()
        recorded.append(tensor.data_ptr())
        record(tensor, stream)

    for view in (x.conj()[3:], x.conj().imag[3:], zeros):
        recorded.clear()
        with patch.object(torch.Tensor, "record_stream", spy):
            assert torch.equal(ep.dispatch_async(view, ids).wait().x, view.clone())
        assert view is zeros or x.data_ptr() in recorded


@on_ranks(1, worlds=("cpu",))
def test_transforms_and_outputs_with_no_memory_are_refused(me):
    torch, ep = me.torch, me.communicator(4)
    x, ids = torch.ones(3, 8), torch.zeros(3, 1, dtype=torch.long)
    for transform in (torch.func.grad, torch.func.functionalize):
        with raises("torch.func"):
            transform(lambda rows: ep.dispatch(rows, ids).x.sum())(x)
    with raises("torch.func"):
        torch.vmap(lambda rows: ep.dispatch(rows, ids).x)(x[None])
    with raises("quantized"):
        ep.dispatch(torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), ids)
    if hasattr(x, "refine_names"):  # Later releases of torch have no named tensors.
        with raises("named"):
            ep.dispatch(x.clone().requires_grad_().refine_names("token", "channel"), ids)
    with raises("topk_idx", "fake"):
        ep.dispatch(x.clone().requires_grad_(), torch._subclasses.FakeTensorMode().from_tensor(ids))
    got = ep.dispatch(x, ids)
    with raises("out", "no memory"):
        ep.combine(got.x, got.plan, weighted=False, out=collectives_result(me, x))
    assert not ep.in_heap(collectives_result(me, x))
    assert not ep.in_heap(x.to_sparse())


def through_deep_ep(me):
    """Each gives the sums of a round trip in which the experts change nothing."""
    v1, v2, quick = v1_buffer(me), v2_buffer(me), low_latency_buffer(me)

    def normal(x, ids, weights):
        per_rank, _, per_expert, mask, _ = v1.get_dispatch_layout(ids, 2)
        *got, done = v1.dispatch(
            x, None, per_rank, None, mask, per_expert, ids, weights, async_finish=True
        )
        done.current_stream_wait()
        return v1.combine(got[0], got[4])[0]

    def elastic(x, ids, weights):
        rows, _, _, handle, _ = v2.dispatch(x, ids, weights, num_experts=2)
        return v2.combine(rows, handle)[0]

    def low_latency(x, ids, weights):
        rows, _, handle, _, hook = quick.low_latency_dispatch(
            x, ids, 4, 2, use_fp8=False, return_recv_hook=True
        )
        hook()
        return quick.low_latency_combine(rows, ids, weights, handle)[0]

    return {normal: v1, elastic: v2, low_latency: quick}


@on_ranks(1, worlds=TORCH)
def test_the_same_through_deep_ep(me):
    x = me.put(np.arange(4 * 128, dtype=np.float32).reshape(4, 128)).bfloat16()
    ids, weights = me.put(np.ones((4, 1), np.int64)), me.put(np.ones((4, 1), np.float32))
    with gloo(me) as dist, me.torch.autograd.forward_ad.dual_level(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for trip, buffer in through_deep_ep(me).items():
            for kind in readable_kinds(me):
                rows = kind(x.clone().requires_grad_())
                assert me.torch.equal(trip(rows, kind(ids), kind(weights)), x)
            for words, kind in unreadable_kinds(me, dist):
                attempts = [(kind(x), ids, weights)]
                attempts += [(x, kind(ids), weights)] if words != "tangent" else []
                for inputs in attempts:
                    with raises():
                        trip(*inputs)
                    with contextlib.suppress(RuntimeError):
                        buffer.runtime.check()
