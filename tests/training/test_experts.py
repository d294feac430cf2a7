"""`ep.experts` in its composed form, and what it checks in either. See also test_fused.py."""

import ferry_ep
import pytest
from support import layers
from support.failures import raises, sticks
from support.gradients import ROUTES, on_route
from support.layers import CLAMPED, JOINS
from support.worlds import TORCH, on_ranks

EXPERTS = 4


class Case(layers.Case):
    """Small, in float32 unless a test says otherwise, and checked element by element too."""

    def __init__(self, me, ep, tokens, **options):
        super().__init__(me, ep, tokens, hidden=16, inner=8, **options)

    def errors(self, found, expected):
        torch = self.me.torch
        for name, got in found.items():
            want = expected[name]
            largest = float(want.abs().max()) if want.numel() else 0
            error = 8 * torch.finfo(found["y"].dtype).eps * largest
            own = {name: self.part(name, want)}
            torch.testing.assert_close({name: got.double()}, own, rtol=0, atol=error)
        return super().errors(found, expected)

    def verify(self, call=None, dtype="float32", **options):
        return super().verify(call, dtype, **options)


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
        assert ep.info.layer.startswith("composed: ")


@on_ranks(2, worlds=TORCH)
def test_a_gate_that_rounds_onto_the_limit_has_the_slope_below_it(me):
    """With this seed, one is 0.501."""
    case = Case(me, me.communicator(EXPERTS), (7, 12), seed=339061321)
    case.verify(dtype="bfloat16", activation=CLAMPED)


@on_ranks(2, worlds=TORCH)
def test_it_follows_the_placement(me):
    ep = me.communicator(EXPERTS)
    ep.set_placement([[3, 0], [2, 1]])
    Case(me, ep, (12, 7)).verify()
    ep.set_placement([[3, 0], [2, 2]], partial=True)
    with raises("leaves experts out"):
        Case(me, ep, (12, 7)).run()


@pytest.mark.one_node("the compiler sees the same operators across nodes")
@on_ranks(2, worlds=TORCH)
def test_it_compiles_and_checkpoints(me):
    from torch.utils.checkpoint import checkpoint

    me.torch.compiler.reset()
    ep = me.communicator(EXPERTS)
    compiled = me.torch.compile(ep.experts, fullgraph=True, backend="aot_eager")
    Case(me, ep, (7, 12)).verify(compiled, activation=CLAMPED)
    Case(me, ep, (7, 0)).verify(lambda **args: checkpoint(ep.experts, use_reentrant=False, **args))


@pytest.mark.parametrize("capacity", [None, 40])
@on_ranks(2, worlds=TORCH)
def test_one_ranks_bad_argument_fails_on_all(me, capacity):
    ep = me.communicator(EXPERTS)
    case = Case(me, ep, (4, 5))
    good = case.arguments("float32")
    for name, value, words in (
        ("x", me.get(good["x"]), "torch tensor"),
        ("x", good["x"].double(), "float64"),
        ("topk_idx", [[0]], "torch tensor"),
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
