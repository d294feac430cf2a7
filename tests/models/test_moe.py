"""The expert-parallel layer against plain torch, and across EP sizes."""

import ferry_ep
import ferry_ep.torch as moe
import pytest
import torch
from small_layers import HIDDEN, TOPK, alone, make_layer, tokens_of
from small_models import my_part
from support.deepep import gloo
from support.worlds import ONE_CUDA, TORCH, on_ranks
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def plainly(layer, x):
    """What a layer that holds every expert should give, by way of every expert for every token."""
    chosen, weights = layer.router(x)
    experts = layer.experts
    gate, up = torch.einsum("th,eih->tei", x, experts.gate_up_proj).chunk(2, dim=2)
    each = torch.einsum("tei,ehi->teh", nn.functional.silu(gate) * up, experts.down_proj)
    shares = weights.new_zeros(len(x), experts.num_experts).scatter(1, chosen, weights)
    return layer.shared(x) + torch.einsum("te,teh->th", shares.to(x.dtype), each)


def assert_matches(me, run, layer, counts, tolerance=1e-5):
    """Run forward and backward on ranks with these numbers of tokens."""
    ep, dtype = layer.experts.ep, layer.experts.down_proj.dtype
    whole = make_layer(alone(me, ep.num_experts), dtype=dtype)
    inputs = [tokens_of(rank, count, me, dtype) for rank, count in enumerate(counts)]
    outputs = [plainly(whole, x) for x in inputs]
    # The experts' gradients come from every rank's tokens, and the others from this rank's.
    losses = [y.square().sum() for y in outputs]
    sharded = set(moe.expert_parameters(whole))
    wanted = {"y": outputs[me.rank]}
    for name, leaf in [("x", inputs[me.rank]), *whole.named_parameters()]:
        loss = sum(losses) if leaf in sharded else losses[me.rank]
        (gradient,) = torch.autograd.grad(loss, leaf, retain_graph=True)
        wanted[name] = my_part(gradient, name, ep)

    layer.zero_grad()
    x = tokens_of(me.rank, counts[me.rank], me, dtype)
    y = run(x)
    y.square().sum().backward()
    got = {"y": y, "x": x.grad} | {name: p.grad for name, p in layer.named_parameters()}
    for name, value in wanted.items():
        scale = float(value.detach().abs().max()) if value.numel() else 0
        assert_close({name: got[name]}, {name: value}, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("options", [{}, {"capacity": 80}, {"fold_weights": True}], ids=str)
@pytest.mark.parametrize("experts", [8, 4])
@on_ranks(3, worlds=TORCH)
def test_it_matches_plain_torch(me, experts, options):
    """Eight experts split unevenly, and four leave a rank with none."""
    ep = me.communicator(experts)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 4e-2)):
        layer = make_layer(ep, dtype=dtype, **options)
        for counts in ((17, 0, 9), (0, 1, 0), (0, 0, 0)):
            assert_matches(me, layer, layer, counts, tolerance)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(3, worlds=TORCH)
def test_activation_checkpointing(me, reentrant):
    layer = make_layer(me.communicator(8))
    assert_matches(me, lambda x: checkpoint(layer, x, use_reentrant=reentrant), layer, (5, 0, 9))


@pytest.mark.parametrize("capacity", [None, pytest.param(80, marks=pytest.mark.slow)])
@on_ranks(2, worlds=TORCH)
def test_it_traces_as_one_graph_for_any_number_of_tokens(me, capacity):
    torch.compiler.reset()
    layer = make_layer(me.communicator(8), capacity=capacity)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches(me, compiled, layer, (7, 12))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(me, compiled, layer, (19, 3))
    assert_matches(me, compiled, layer, (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [None, 80])
@on_ranks(2, worlds=TORCH)
def test_inductor_compiles_it(me, capacity):
    torch.compiler.reset()
    layer = make_layer(me.communicator(8, timeout=5 * me.timeout), capacity=capacity)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for counts in ((7, 12), (19, 3)):
        assert_matches(me, compiled, layer, counts)


@on_ranks(2, worlds=TORCH)
def test_autocast_sets_the_dtype_of_the_gemms(me):
    ep = me.communicator(8)
    experts = make_layer(ep).experts
    x = tokens_of(me.rank, 9, me)
    weights, chosen = x.detach()[:, :8].softmax(1).topk(TOPK)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = experts(x, chosen, weights)
    y.sum().backward()
    assert y.dtype == experts.down_proj.grad.dtype == torch.float32
    assert torch.equal(y, experts.bfloat16()(x.bfloat16(), chosen, weights).float())


@on_ranks(2, worlds=ONE_CUDA)
def test_with_a_capacity_a_cuda_graph_captures_forward_and_backward(me):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        return  # This GPU has no grouped kernel, and the loop waits for the counts.
    ep = me.communicator(8)
    layer = make_layer(ep, dtype=torch.bfloat16, capacity=64)
    x = tokens_of(me.rank, 16, me, torch.bfloat16)

    def step():
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            replayed = step()
        for turn in range(2):
            x.detach().copy_(tokens_of(10 * turn + me.rank + 2, 16, me).detach())
            graph.replay()
            assert_close(replayed, step(), rtol=0, atol=0)
    ep.check()


@pytest.mark.parametrize("tensors", ["meta", "fake"])
@on_ranks(1, worlds=("cpu",))
def test_a_large_job_is_traced_alone_with_no_memory(me, tensors):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist = torch.distributed
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=64)
    try:
        ep = ferry_ep.Communicator(dist.group.WORLD, 256, device="cpu")
        with torch.device("meta") if tensors == "meta" else FakeTensorMode():
            layer = moe.MoE(ep, 7168, 2048, 8, dtype=torch.bfloat16)
            x = torch.empty(2, 2048, 7168, dtype=torch.bfloat16, requires_grad=True)
            layer(x).sum().backward()
    finally:
        dist.destroy_process_group()
    assert x.grad.shape == x.shape
    assert layer.experts.held == range(12, 16)
    assert layer.experts.down_proj.grad.shape == (4, 7168, 2048)


def one_layer_of_a_fixed_batch(me, ep, dtype):
    """This rank's outputs, and the gradients of its inputs and its experts."""
    layer = make_layer(ep, top_k=4, dtype=dtype)
    x = tokens_of(0, 128, me, dtype)
    mine = torch.arange(len(x), device=me.device).chunk(ep.world_size)[ep.rank]
    # A GEMM's bits may depend on its number of rows, so the router always takes the whole batch.
    chosen, weights = layer.router(x)
    y = layer.experts(x[mine], chosen[mine], weights[mine])
    y.backward(tokens_of(1, 128, me, dtype).detach()[mine])
    return y.detach(), x.grad[mine], *(p.grad for p in moe.expert_parameters(layer))


@on_ranks(2, 4, 8, worlds=TORCH)
def test_exact_reduction_gives_the_bits_of_one_rank(me):
    single = alone(me, 16, reduction="exact")
    exact, fast = (me.communicator(16, reduction=name) for name in ("exact", "fast"))
    for dtype in (torch.float32, torch.bfloat16):
        whole = one_layer_of_a_fixed_batch(me, single, dtype)
        wanted = [tensor.chunk(me.size)[me.rank].view(torch.uint8) for tensor in whole]
        got = one_layer_of_a_fixed_batch(me, exact, dtype)
        assert_close([tensor.view(torch.uint8) for tensor in got], wanted)
        # The comparison is sharp enough to see another order of the same sum.
        other = one_layer_of_a_fixed_batch(me, fast, dtype)
        assert not torch.equal(other[0], got[0])


@on_ranks(4, worlds=TORCH)
def test_gradients_are_reduced_and_clipped_over_two_copies_of_the_experts(me):
    whole = make_layer(alone(me, 5))
    for rank in range(me.size):
        (plainly(whole, tokens_of(rank, 6, me)).square().sum() / me.size).backward()
    norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
    assert norm > 1

    with gloo(me) as dist:
        pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        ep = me.communicator(5, group=pair, rank=None, world_size=None)
        layer = make_layer(ep)
        layer(tokens_of(me.rank, 6, me)).square().sum().backward()
        with pytest.raises(ferry_ep.UsageError, match="same experts as replicas"):
            moe.reduce_gradients(layer, replicas=dist.group.WORLD)
        moe.reduce_gradients(layer, replicas=replicas)
        assert_close(moe.clip_grad_norm_(layer, 0.5), norm, rtol=1e-5, atol=0)
    for name, parameter in whole.named_parameters():
        assert_close(layer.get_parameter(name).grad, my_part(parameter.grad, name, ep))


@on_ranks(2, worlds=("cpu",))
def test_no_norm_is_taken_over_just_some_of_the_experts(me):
    with pytest.raises(ferry_ep.UsageError, match="group has 1 ranks, but the experts are on 2"):
        moe.clip_grad_norm_(make_layer(me.communicator(8)), 0.5)


@on_ranks(2, worlds=("cpu",))
def test_one_ranks_bad_input_raises_on_both(me):
    layer = make_layer(me.communicator(8))
    x = torch.zeros(3, HIDDEN + me.rank)
    with pytest.raises(ferry_ep.UsageError, match="rank 1"):
        layer.experts(x, torch.zeros(3, TOPK, dtype=torch.long), torch.ones(3, TOPK))
    x, weights = torch.zeros(3, HIDDEN), torch.ones(3, TOPK)
    good = {"x": x, "topk_idx": weights.long(), "topk_weights": weights}
    for name, value, words in (
        ("x", x.long(), "floating"),
        ("x", x.numpy(), "torch tensor"),
        ("topk_weights", weights.long(), "floating"),
        ("topk_weights", None, "torch tensor"),
        ("bias", (x, None), "torch tensor"),
    ):
        with pytest.raises(ferry_ep.UsageError, match=f"rank 1: {name} is .*{words}"):
            layer.experts(**good | ({name: value} if me.rank == 1 else {}))
    assert_matches(me, layer, layer, (3, 4))


@on_ranks(1, worlds=("cpu",))
def test_a_bad_activation_is_refused_as_it_is_set(me):
    ep = me.communicator(8)
    layer = moe.Experts(ep, HIDDEN, 8, TOPK)
    for bad in ("relu", None, nn.SiLU, ferry_ep.ClampedSwiglu(limit=-1)):
        with pytest.raises(ferry_ep.UsageError, match="activation is"):
            moe.Experts(ep, HIDDEN, 8, TOPK, activation=bad)
        with pytest.raises(ferry_ep.UsageError, match="activation is"):
            layer.activation = bad


@on_ranks(2, worlds=("cpu",))
def test_experts_that_were_placed_elsewhere_are_refused(me):
    ep = me.communicator(4)
    layer = make_layer(ep)
    ep.set_placement([[2, 3], [0, 1]])
    with pytest.raises(ferry_ep.UsageError, match="placement table"):
        layer(tokens_of(me.rank, 3, me))
