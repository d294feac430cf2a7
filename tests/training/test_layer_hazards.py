"""`ep.experts`, fused and composed, with what autograd, hooks and the compiler can do to it."""

from __future__ import annotations

import functools
import math
from typing import Any
from unittest import mock

import ferry_ep
import numpy as np
import pytest
from ferry_ep import ClampedSwiglu
from support.failures import raises
from support.layers import Case, assert_same_bits, communicator, composed
from support.worlds import TORCH, on_ranks

either_layer = pytest.mark.parametrize("fused", [True, False], ids=["fused", "composed"])
pytestmark = pytest.mark.one_node("it is about the Python around the operations")


def small_case(me: Any, fused: bool) -> tuple[Case, Any]:
    ep = communicator(me) if fused else me.communicator(6)
    return Case(me, ep, (12, 20)[: me.size]), ep.experts if fused else composed(ep)


@either_layer
@on_ranks(2, worlds=TORCH)
def test_a_second_derivative_is_never_taken_for_zero(me: Any, fused: bool) -> None:
    """The loss is linear in the sums, so the gradient that reaches the layer is a constant."""
    case, layer = small_case(me, fused)
    pairs = [("x", "topk_weights"), ("down", "topk_weights"), ("topk_weights", "x")]
    for first, second in pairs + [("x", "x"), ("down", "x")] * fused:
        args = case.arguments(frozen=set(case.whole) - {first, second})
        (gradient,) = me.torch.autograd.grad(layer(**args).sum(), args[first], create_graph=True)
        with raises("second derivative"):
            me.torch.autograd.grad(gradient.square().sum() + args[second].sum(), args[second])


@on_ranks(1, worlds=TORCH)
def test_the_composed_layers_second_derivative_under_fixed_routing_is_right(me: Any) -> None:
    torch, (case, layer) = me.torch, small_case(me, fused=False)
    case.ids = case.ids.clamp(min=0)

    def dense(x: Any, topk_idx: Any, topk_weights: Any, gate_up: Any, down: Any) -> Any:
        gate, up = torch.einsum("th,tkih->tki", x, gate_up[topk_idx]).chunk(2, 2)
        inner = gate * gate.sigmoid() * up
        return torch.einsum("tki,tkhi,tk->th", inner, down[topk_idx], topk_weights.double())

    def second(call: Any, dtype: str) -> list[Any]:
        args = case.arguments(dtype, frozen={"topk_weights"})
        leaves = [args[name] for name in ("x", "gate_up", "down")]
        y = call(**{name: value for name, value in args.items() if "bias" not in name})
        firsts = torch.autograd.grad(y.sum(), leaves, create_graph=True)
        penalty = sum(each.square().sum() for each in firsts)
        return [each.double() for each in torch.autograd.grad(penalty, leaves)]

    for got, wanted in zip(second(layer, "float32"), second(dense, "float64"), strict=True):
        assert (got - wanted).norm() < 1e-5 * wanted.norm()


@either_layer
@on_ranks(2, worlds=TORCH)
def test_saved_tensors_may_come_back_as_views_of_a_flat_buffer(me: Any, fused: bool) -> None:
    case, layer = small_case(me, fused)

    def pack(tensor: Any) -> Any:
        flat = me.torch.cat([tensor.new_zeros(1), tensor.detach().flatten()])
        return flat.to(me.device)[1:].view_as(tensor)

    for capacity in (None, 100):
        with me.torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            found = case.run(layer, capacity=capacity)
        assert max(case.errors(found, case.expected()).values()) < 0.02


@either_layer
@on_ranks(2, worlds=("cpu",))
def test_ranks_that_disagree_on_a_gradient_are_told_so(me: Any, fused: bool) -> None:
    case, layer = small_case(me, fused)
    with raises("must agree on whether x", kind=ferry_ep.Error):
        case.run(layer, frozen={"x"} if me.rank == 1 else ())


@on_ranks(1, worlds=TORCH)
def test_an_activations_hooks_run(me: Any) -> None:
    torch, (case, _) = me.torch, small_case(me, fused=True)
    wanted = case.verify(activation=abs)
    for kind in (torch.nn.SiLU, torch.nn.GELU):
        module = kind()
        with module.register_forward_hook(lambda _, inputs, __: inputs[0].abs()):
            assert_same_bits(me, case.run(activation=module), wanted)
            assert "hooks" in case.ep.info.layer
        for register in (
            module.register_forward_pre_hook,
            module.register_full_backward_pre_hook,
            module.register_full_backward_hook,
        ):
            with register(hook := mock.Mock(return_value=None)):
                case.run(activation=module)
            hook.assert_called_once()
        case.run(activation=module)
        assert case.ep.info.layer == "fused"
        module.forward = abs
        assert_same_bits(me, case.run(activation=module), wanted)


@on_ranks(1, worlds=TORCH)
def test_an_activation_may_work_in_place(me: Any) -> None:
    nn, (case, layer) = me.torch.nn, small_case(me, fused=False)
    wanted = case.run(layer, activation=nn.ReLU())
    assert_same_bits(me, case.run(layer, activation=nn.ReLU(inplace=True)), wanted)


@on_ranks(1, worlds=TORCH)
def test_spare_rows_reach_no_gradient_of_an_activations_parameter(me: Any) -> None:
    """A GPU's grouped GEMM leaves those rows unwritten. Here they are NaN on any device."""
    from ferry_ep.operators import grouped

    torch, (case, layer), product = me.torch, small_case(me, fused=False), grouped._product
    slope = torch.nn.PReLU(device=me.device)

    def spoiling(rows: Any, weight: Any, ends: Any, transpose: bool) -> Any:
        result = product(rows, weight, ends, transpose)
        result.data[int(ends[-1]) :] = math.nan
        return result

    def gradient(**options: Any) -> Any:
        y = layer(**case.arguments("float32"), **options)
        return torch.autograd.grad(y.sum(), slope.weight)

    wanted = gradient(activation=slope)
    with mock.patch.object(grouped, "_product", spoiling):
        for activation in (slope, lambda gate: gate.prelu(slope.weight)):
            found = gradient(activation=activation, capacity=100)
            torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@either_layer
@on_ranks(2, worlds=TORCH)
def test_both_layers_take_and_refuse_the_same_activations(me: Any, fused: bool) -> None:
    case, layer = small_case(me, fused)
    for odd, usual in (
        *((ClampedSwiglu(1.0, big), ClampedSwiglu(1.0, math.inf)) for big in (1e39, 10**30)),
        (ClampedSwiglu(np.float32(2), True), ClampedSwiglu(2.0, 1.0)),
    ):
        assert_same_bits(me, case.run(layer, activation=odd), case.run(layer, activation=usual))
    assert case.run(layer, "float16", activation=ClampedSwiglu(limit=1e9))["y"].isfinite().all()
    for bad, words in (
        *((ClampedSwiglu(alpha), "finite alpha") for alpha in (math.nan, math.inf, -1e39)),
        *((ClampedSwiglu(limit=limit), "positive limit") for limit in (math.nan, 1e-50)),
        (me.torch.nn.SiLU, "the class SiLU"),
    ):
        with raises("rank 1", words):
            layer(**case.arguments(), activation=bad if me.rank == 1 else "swiglu")


@on_ranks(1, worlds=TORCH)
def test_it_compiles_where_the_activations_numbers_are_symbolic(me: Any) -> None:
    me.torch.compiler.reset()
    case, layer = small_case(me, fused=True)
    compiled = me.torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for activation in (ClampedSwiglu(1.5, 0.5), ClampedSwiglu(2.0, 0.25)):
        run = functools.partial(case.run, activation=activation)
        assert_same_bits(me, run(compiled), run(layer))
