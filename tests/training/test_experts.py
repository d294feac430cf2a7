"""`ep.experts` against every expert for every token in float64."""

import ferry_ep
import numpy as np
import pytest
from support import data
from support.failures import raises, sticks
from support.gradients import ROUTES, on_route
from support.worlds import TORCH, on_ranks

EXPERTS, TOPK, HIDDEN, INNER = 4, 3, 16, 8
SHAPES = {
    "gate_up": (2 * INNER, HIDDEN),
    "down": (HIDDEN, INNER),
    "gate_up_bias": (2 * INNER,),
    "down_bias": (HIDDEN,),
}
JOINS = {
    "swiglu": lambda g, u: g / (1 + (-g).exp()) * u,
    "geglu": lambda g, u: g * (1 + (g / 2**0.5).erf()) / 2 * u,
    "geglu_tanh": lambda g, u: (
        g * (1 + ((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3)).tanh()) / 2 * u
    ),
    ferry_ep.ClampedSwiglu(1.5, 0.5): lambda g, u: (
        g.clip(None, 0.5) / (1 + (-1.5 * g.clip(None, 0.5)).exp()) * (u.clip(-0.5, 0.5) + 1)
    ),
    abs: lambda g, u: g.abs() * u,
}


class Case:
    """All ranks' tokens, and all the experts. `held` lists this rank's."""

    def __init__(self, me, ep, tokens, held=None):
        torch, rng = me.torch, np.random.default_rng(me.seed())
        self.me, self.ep, total = me, ep, sum(tokens)
        each = -(-EXPERTS // me.size)
        self.held = held or list(range(EXPERTS))[me.rank * each :][:each]
        self.own = slice(sum(tokens[: me.rank]), sum(tokens[: me.rank + 1]))
        self.ids = torch.from_numpy(data.routing(rng, "any", total, TOPK, EXPERTS)).long()
        by_token = {"x": (total, HIDDEN), "topk_weights": (total, TOPK), "bias": (total, HIDDEN)}
        shapes = by_token | {name: (EXPERTS, *shape) for name, shape in SHAPES.items()}
        # Every dtype holds these values exactly.
        self.whole = {
            name: torch.from_numpy(rng.integers(-16, 17, shape) / 32).requires_grad_()
            for name, shape in shapes.items()
        }
        self.of_y = torch.from_numpy(rng.integers(-16, 17, (total, HIDDEN)) / 32)

    def part(self, name, tensor):
        return tensor.detach()[self.held if name in SHAPES else self.own]

    def arguments(self, dtype):
        return {
            name: self.part(name, value).to(self.me.device, dtype).requires_grad_()
            for name, value in self.whole.items()
        } | {"topk_idx": self.ids[self.own].to(self.me.device)}

    def expected(self, activation):
        torch, (x, weights, bias, gate_up, down, first, second) = self.me.torch, self.whole.values()
        both = torch.einsum("th,eih->tei", x, gate_up) + first
        each = torch.einsum("tei,ehi->teh", JOINS[activation](*both.chunk(2, 2)), down) + second
        shares = (weights[..., None] * (self.ids[..., None] == torch.arange(EXPERTS))).sum(1)
        y = bias + torch.einsum("te,teh->th", shares, each)
        return y, *torch.autograd.grad(y, list(self.whole.values()), self.of_y)

    def verify(self, call=None, dtype="float32", activation="swiglu", **options):
        torch, args = self.me.torch, self.arguments(self.me.dtype(dtype))
        y = (call or self.ep.experts)(**args, activation=activation, **options)
        leaves = [args[name] for name in self.whole]
        found = y, *torch.autograd.grad(y, leaves, self.of_y[self.own].to(y))
        assert y.dtype == args["x"].dtype
        expected = self.expected(activation)
        for name, got, want in zip(("y", *self.whole), found, expected, strict=True):
            largest = float(want.detach().abs().max()) if want.numel() else 0
            error = 8 * torch.finfo(y.dtype).eps * largest
            got, own = {name: got.detach().double().cpu()}, {name: self.part(name, want)}
            torch.testing.assert_close(got, own, rtol=0, atol=error)


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(3, worlds=TORCH)
def test_it_matches_float64(me, route):
    """The last rank has no experts."""
    with on_route(me, route) as communicator:
        ep = communicator(EXPERTS)
        for activation in JOINS:
            Case(me, ep, (17, 0, 9)).verify(activation=activation)
        for dtype in ("bfloat16", "float16"):
            Case(me, ep, (5, 11, 9)).verify(dtype=dtype, capacity=80)
        Case(me, ep, (0, 0, 0)).verify()


@on_ranks(2, worlds=TORCH)
def test_it_follows_the_placement(me):
    ep, table = me.communicator(EXPERTS), [[3, 0], [2, 1]]
    ep.set_placement(table)
    Case(me, ep, (12, 7), table[me.rank]).verify()


@pytest.mark.one_node("the compiler sees the same operators across nodes")
@on_ranks(2, worlds=TORCH)
def test_it_compiles_and_checkpoints(me):
    from torch.utils.checkpoint import checkpoint

    me.torch.compiler.reset()
    ep, clamped = me.communicator(EXPERTS), ferry_ep.ClampedSwiglu(1.5, 0.5)
    compiled = me.torch.compile(ep.experts, fullgraph=True, backend="aot_eager")
    Case(me, ep, (7, 12)).verify(compiled, activation=clamped)
    Case(me, ep, (7, 0)).verify(lambda **args: checkpoint(ep.experts, use_reentrant=False, **args))


@pytest.mark.parametrize("capacity", [None, 40])
@on_ranks(2, worlds=TORCH)
def test_one_ranks_bad_argument_fails_on_all(me, capacity):
    ep = me.communicator(EXPERTS)
    case = Case(me, ep, (4, 5))
    good = case.arguments(me.torch.float32)
    for name, value, words in (
        ("x", me.get(good["x"]), "torch tensor"),
        ("x", good["x"].double(), "float64"),
        ("topk_weights", None, "torch tensor"),
        ("topk_weights", good["topk_idx"], "floating"),
        ("gate_up", good["gate_up"].mT[:, :8], "2, 16, 16"),
        ("gate_up", good["gate_up"].bfloat16(), "bfloat16"),
        ("down", good["down"].repeat(2, 1, 1), "2, 16, 8"),
        ("down", good["down"].to("meta"), "meta"),
        ("gate_up_bias", good["gate_up_bias"][0], "2, 16"),
        ("down_bias", 1.0, "torch tensor"),
        ("bias", good["bias"][:1], "5, 16"),
        ("activation", "relu", "swiglu"),
        ("activation", ferry_ep.ClampedSwiglu(limit=-1), "positive"),
    ):
        patterns = "rank 1", name, words
        with raises(*patterns) if capacity is None else sticks(me, ep, *patterns, scattered=True):
            ep.experts(**good | ({name: value} if me.rank == 1 else {}), capacity=capacity)
    case.verify(capacity=capacity)
