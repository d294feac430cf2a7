"""Cases for `ep.experts`, with their results in float64."""

import ferry_ep
import numpy as np
import pytest

from support import data

CLAMPED = ferry_ep.ClampedSwiglu(1.5, 0.5)
JOINS = {
    "swiglu": lambda g, u: g / (1 + (-g).exp()) * u,
    "geglu": lambda g, u: g * (1 + (g / 2**0.5).erf()) / 2 * u,
    "geglu_tanh": lambda g, u: (
        g * (1 + ((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3)).tanh()) / 2 * u
    ),
    CLAMPED: lambda g, u: (
        g.clamp(max=0.5) / (1 + (-1.5 * g.clamp(max=0.5)).exp()) * (u.clamp(-0.5, 0.5) + 1)
    ),
    abs: lambda g, u: g.abs() * u,
}
OF_EXPERTS = ("gate_up", "down", "gate_up_bias", "down_bias")


def fusing(me, ep):
    """Makes a CPU's communicator take the C API's layer, as a Hopper's does by itself."""
    if not ep.info.gemm_engine:
        pytest.skip("this GPU has no fused layer")
    if not me.cuda:
        ep._why_composed = ""
    return ep


def communicator(me, experts=6, **options):
    """One that fuses. Its batches are large from 9 tokens on."""
    threads = {} if me.cuda else {"num_sms": 5}
    return fusing(me, me.communicator(experts, **{"small_batch": 8} | threads | options))


def composed(ep):
    """`ep.experts`, as it is where there are no fused kernels."""

    def call(**arguments):
        before, ep._why_composed = ep._why_composed, "the test asks for it"
        try:
            return ep.experts(**arguments)
        finally:
            ep._why_composed = before

    return call


class Case:
    """All ranks' tokens and all the experts, in values that every dtype holds exactly."""

    def __init__(
        self, me, ep, tokens, hidden=64, inner=64, topk=3, routing="any", biases=True, seed=None
    ):
        rng = np.random.default_rng(me.seed() if seed is None else seed)
        self.me, self.ep, total, experts = me, ep, sum(tokens), ep.num_experts
        each = -(-experts // ep.world_size)
        self.held = list(range(experts))[ep.rank * each :][:each]
        if ep.placement is not None:
            self.held = ep.placement[ep.rank].tolist()
        self.own = slice(sum(tokens[: ep.rank]), sum(tokens[: ep.rank + 1]))
        self.ids = me.put(data.routing(rng, routing, total, topk, experts)).long()

        def draw(*shape, scale=1.0):
            steps = me.put(rng.integers(-127, 128, shape, dtype=np.int8))
            return steps.double() / 64 * 2.0 ** round(np.log2(scale))

        self.whole = {
            "x": draw(total, hidden),
            "topk_weights": draw(total, topk, scale=0.5),
            "gate_up": draw(experts, 2 * inner, hidden, scale=hidden**-0.5),
            "down": draw(experts, hidden, inner, scale=inner**-0.5),
        }
        if biases:
            self.whole["gate_up_bias"] = draw(experts, 2 * inner, scale=0.25)
            self.whole["down_bias"] = draw(experts, hidden, scale=0.25)
            self.whole["bias"] = draw(total, hidden)
        self.of_y = draw(total, hidden)

    def part(self, name, tensor):
        return tensor.detach()[self.held if name in OF_EXPERTS else self.own]

    def arguments(self, dtype="bfloat16", frozen=()):
        return {
            name: self.part(name, value)
            .to(self.me.dtype("float32" if name == "topk_weights" else dtype))
            .requires_grad_(name not in frozen)
            for name, value in self.whole.items()
        } | {"topk_idx": self.ids[self.own].clone()}

    def run(self, call=None, dtype="bfloat16", frozen=(), **options):
        """This rank's sums, as "y", and the gradient of each argument that is not frozen."""
        args = self.arguments(dtype, frozen)
        y = (call or self.ep.experts)(**args, **options)
        assert y.dtype == args["x"].dtype
        names = [name for name in self.whole if name not in frozen]
        gradients = self.me.torch.autograd.grad(
            y, [args[name] for name in names], self.of_y[self.own].to(y)
        )
        return {"y": y.detach()} | dict(zip(names, gradients, strict=True))

    def expected(self, activation="swiglu", rounding=None):
        """The same for all ranks together. Gate and up are rounded to the dtype `rounding`."""
        given = {name: value.clone().requires_grad_() for name, value in self.whole.items()}
        y = given.get("bias", 0 * given["x"])
        for expert in range(self.ep.num_experts):
            tokens, slots = (self.ids == expert).nonzero().T
            own = {name: given[name][expert] if name in given else 0 for name in OF_EXPERTS}
            product = given["x"][tokens] @ own["gate_up"].T
            both = product + own["gate_up_bias"]
            if rounding:
                rounded = (product.to(rounding).double() + own["gate_up_bias"]).to(rounding)
                both = both + (rounded - both).detach()
            rows = JOINS[activation](*both.chunk(2, 1)) @ own["down"].T + own["down_bias"]
            y = y.index_add(0, tokens, rows * given["topk_weights"][tokens, slots, None])
        gradients = self.me.torch.autograd.grad(y, list(given.values()), self.of_y)
        return {"y": y.detach()} | dict(zip(given, gradients, strict=True))

    def errors(self, found, expected):
        """For each result, the norm of all ranks' errors over that of the true values."""
        own = {
            name: float((got.double() - self.part(name, expected[name])).square().sum())
            for name, got in found.items()
        }
        everyone = self.me.gather(own)
        # A lone token's dot product may be near zero by chance.
        least = {"topk_weights": 4 * self.of_y.shape[1] ** 0.5}
        return {
            name: sum(each[name] for each in everyone) ** 0.5
            / max(float(expected[name].norm()), least.get(name, 1e-30))
            for name in own
        }

    def verify(self, call=None, dtype="bfloat16", activation="swiglu", **options):
        found = self.run(call, dtype, activation=activation, **options)
        kind = found["y"].dtype
        # Where the slope jumps, the rounding of gate and up decides which side they are on.
        jumps = activation in (CLAMPED, abs)
        errors = self.errors(found, self.expected(activation, kind if jumps else None))
        bound = max(2 * self.me.torch.finfo(kind).eps, 1e-6)
        assert all(error < bound for error in errors.values()), errors
        return found


def assert_same_bits(me, got, want):
    assert got.keys() == want.keys()
    for name in got:
        data.assert_same(me.get(got[name]), me.get(want[name]), name)
