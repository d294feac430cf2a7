"""`ep.experts` on block-scaled FP8 weights."""

import numpy as np
import pytest
from ferry_ep import reference
from support.failures import raises
from support.gradients import ROUTES, on_route
from support.graphs import capture, needs_torchs_cache
from support.layers import CLAMPED, JOINS, Case
from support.worlds import ONE_CUDA, TORCH, on_ranks

EXPERTS = 4


class Fp8Case(Case):
    """The blocks' scales are far apart, so that none can stand in for another."""

    def __init__(self, me, ep, tokens):
        super().__init__(me, ep, tokens, hidden=256, inner=384)
        rng, self.pairs = np.random.default_rng(me.seed()), {}
        for name in ("gate_up", "down"):
            data = (self.whole[name] * 1024).to(me.torch.float8_e4m3fn)
            blocks = (EXPERTS, data.shape[1] // 128, data.shape[2] // 128)
            scales = me.put(np.float32(2 ** rng.uniform(-12, -9, blocks))).bfloat16().float()
            self.pairs[name] = data, scales
            self.whole[name] = data.double() * scales.repeat_interleave(128, 1).repeat_interleave(
                128, 2
            )

    def arguments(self):
        first = self.held[0] if self.held else 0
        return super().arguments(frozen=self.whole) | {
            name: tuple(each[first : first + len(self.held)] for each in pair)
            for name, pair in self.pairs.items()
        }

    def through_fp8(self, rows):
        data, scales = reference.quantize(self.me.get(rows.bfloat16()))
        return self.me.put(data.astype(np.float32) * scales.repeat(128, 1))

    def as_documented(self, activation):
        """In float64, but for the roundings that docs/formats.md states."""

        def linear(rows, name, expert):
            matrix, bias = self.whole[name][expert], self.whole[f"{name}_bias"][expert]
            product = self.through_fp8(rows).bfloat16().double() @ matrix.bfloat16().double().T
            return (product.bfloat16().double() + bias).bfloat16().double()

        y = self.whole["bias"].clone()
        for expert in range(EXPERTS):
            tokens, slots = (self.ids == expert).nonzero().T
            both = linear(self.whole["x"][tokens], "gate_up", expert)
            rows = linear(JOINS[activation](*both.chunk(2, 1)).bfloat16(), "down", expert)
            y.index_add_(0, tokens, rows * self.whole["topk_weights"][tokens, slots, None])
        return {"y": y}

    def verify(self, call=None, activation="swiglu", **options):
        y = (call or self.ep.experts)(**self.arguments(), activation=activation, **options)
        assert y.dtype == self.me.torch.bfloat16
        # With the inner activation left in bf16, the first error is above 0.015.
        assert self.errors({"y": y}, self.as_documented(activation))["y"] < 0.005
        assert self.errors({"y": y}, self.expected(activation))["y"] < 0.06
        return y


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
