"""`ep.experts` on block-scaled FP8 weights."""

import pytest
from support.failures import raises
from support.fp8_layers import Fp8Case
from support.gradients import ROUTES, on_route
from support.graphs import capture, needs_torchs_cache
from support.layers import CLAMPED, Case, composed
from support.worlds import ONE_CUDA, TORCH, on_ranks

EXPERTS = 4


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(3, worlds=TORCH)
def test_it_follows_its_arithmetic_and_is_near_float64(me, route):
    """The last rank has no experts."""
    with on_route(me, route) as communicator:
        ep = communicator(EXPERTS)
        for activation in ("swiglu", "geglu", CLAMPED):
            Fp8Case(me, ep, (17, 0, 9)).verify(activation=activation)
        Fp8Case(me, ep, (5, 11, 9)).verify(capacity=80)
        Fp8Case(me, ep, (0, 0, 0)).verify()
        case = Fp8Case(me, ep, (17, 0, 9))
        case.verify(composed(ep))
        assert ep.info.layer.startswith("composed: ")


@pytest.mark.one_node("the weights do not travel")
@on_ranks(2, worlds=TORCH)
def test_it_compiles_and_takes_other_forms_of_the_same_weights(me):
    me.torch.compiler.reset()
    ep = me.communicator(EXPERTS)
    case = Fp8Case(me, ep, (7, 12))
    y, args = case.verify(), case.arguments()
    assert case.verify(me.torch.compile(ep.experts, fullgraph=True, backend="aot_eager")).equal(y)
    for name in case.pairs:  # Qwen3's checkpoints have their scales in bf16.
        data, scales = args[name]
        args[name] = [data.mT.contiguous().mT, scales.bfloat16()]
    assert ep.experts(**args).equal(y)


@needs_torchs_cache
@on_ranks(2, worlds=ONE_CUDA)
def test_a_graph_replays_it_on_new_routing(me):
    if me.torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("the host reads the counts for this GPU's grouped GEMM")
    ep = me.communicator(EXPERTS)
    case = Fp8Case(me, ep, (7, 12))
    args = case.arguments()
    replay = capture(me, lambda: ep.experts(**args, capacity=60))
    case.ids = case.ids.flip(0)
    args["topk_idx"].copy_(case.ids[case.own])
    assert replay().equal(case.verify(capacity=60))


@on_ranks(2, worlds=TORCH)
def test_one_ranks_bad_argument_fails_on_all(me):
    ep = me.communicator(EXPERTS)
    case = Fp8Case(me, ep, (4, 5))
    good, in_bf16 = case.arguments(), Case.arguments(case, frozen=case.whole)
    (data, scales), (down, _) = good["gate_up"], good["down"]
    narrow = {"gate_up": (data[:, :384], scales[:, :3]), "down": (down[..., :192], scales)}
    for changes, words in (
        ({"gate_up": data}, r"must each be \(data, scales\)"),
        ({"gate_up": data, "down": down}, r"must each be \(data, scales\)"),
        ({"down": in_bf16["down"]}, r"must each be \(data, scales\)"),
        ({"gate_up": (in_bf16["gate_up"], scales)}, "gate_up .* must be torch.float8_e4m3fn"),
        ({"gate_up": (data, scales.mT)}, "scale of gate_up .*2, 6, 2"),
        ({"gate_up": (data, scales.byte())}, "scale of gate_up is torch.uint8"),
        ({"down": (down, None)}, "scale of down.*torch tensor"),
        ({"x": good["x"].half()}, "need bfloat16"),
        (narrow, "multiples of 128"),
        ({"x": good["x"].clone().requires_grad_()}, "no backward pass"),
        ({"down_bias": good["down_bias"].clone().requires_grad_()}, "no backward pass"),
    ):
        with raises("rank 1", words):
            ep.experts(**good | (changes if me.rank == 1 else {}))
    with raises("rank 1 has no scales"):
        ep.experts(**(in_bf16 if me.rank == 1 else good))
    with me.torch.no_grad():
        y = ep.experts(**good | {"x": good["x"].clone().requires_grad_()})
    assert y.equal(case.verify())


def test_the_inner_activation_loses_less_than_with_a_scale_for_each_64_values():
    torch = pytest.importorskip("torch")
    from ferry_ep.operators.block_scaled import through_fp8

    gate, up = torch.randn(2, 1024, 512, generator=torch.Generator().manual_seed(0))
    inner = (torch.nn.functional.silu(gate) * up).bfloat16()
    halves = inner.float().view(-1, 64)
    scales = halves.abs().amax(1, keepdim=True) / 448
    plain = (halves / scales).to(torch.float8_e4m3fn).float() * scales
    assert (through_fp8(inner).float() - inner).norm() < 0.99 * (plain - halves).norm()
