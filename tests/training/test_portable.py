"""The route over a process group's all-to-all gives the native route's rows and bits."""

import ferry_ep
import numpy as np
import pytest
from support import data
from support.deepep import gloo
from support.failures import raises
from support.gradients import Backward, on_route
from support.steps import LAYOUTS, REDUCTIONS, Step, round_trip
from support.worlds import TORCH, on_nodes, on_ranks


@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_nodes("2+2", "interleaved", worlds=TORCH)
def test_portable_sums_across_nodes(me, reduction):
    every_layout(me, reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.one_node("the test above has the nodes")
@on_ranks(3, worlds=TORCH)
def test_portable_sums_on_one_node(me, reduction):
    every_layout(me, reduction)


def every_layout(me, reduction):
    with on_route(me, "portable") as communicator:
        ep = communicator(7, reduction=reduction)
        for layout in LAYOUTS:
            round_trip(me, ep, layout=layout, capacity="some", out=True, weighted=False)
            Backward(me, ep, layout=layout, alignment=4, capacity="loose", biases=2, topk=6).run()


@on_ranks(2, worlds=TORCH)
def test_portable_formats(me):
    with on_route(me, "portable") as communicator:
        ep = communicator(4)
        for quantize in ("fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"):
            every = [data.every_bf16()] * me.size
            Step(me, ep, x=every, tokens=len(every[0]), topk=1, quantize=quantize).dispatch()
            Step(
                me, ep, quantize=quantize, hidden=300, scale_layout="column", layout="masked"
            ).dispatch()
            Step(me, ep, quantize=quantize, tokens=0).dispatch()
        for case in (
            {"quantize": "nvfp4", "global_scale": 1, "layout": "masked", "hidden": 300},
            {"quantize": "nvfp4", "global_scale": [2, 3], "layout": "rank"},
            {"quantize": "mxfp8", "tokens": 0},
            {"scales": (3, "int32"), "alignment": 128},
        ):
            Step(me, ep, scale_layout="swizzled", **case).dispatch()
        for dtype in ("float8_e4m3fn", "int64", "bool"):
            round_trip(me, ep, dtype=dtype, scales=(3, "uint8"), view="offset", hidden=5)
        round_trip(me, ep, hidden=0)
        round_trip(me, ep, experts=1, routing="first")
        round_trip(me, ep, routing="unused")


@on_ranks(3, worlds=TORCH)
def test_portable_plans_placement_halves_and_load(me):
    with on_route(me, "portable") as communicator:
        ep = communicator(4)
        table = np.array([[0, 1], [2, 0], [3, -1]])
        ep.set_placement(table)
        first = Step(me, ep, placement=table)
        got = first.dispatch()
        ids = np.concatenate(first.ids)
        assert ep.expert_load().tolist() == np.bincount(ids[ids >= 0], minlength=4).tolist()
        Step(me, ep, like=first, hidden=9, dtype="float32").dispatch(got.plan)
        first.verify_dispatch(ep.dispatch_send(**first.dispatch_args()).wait())
        first.verify_combine(ep.combine_send(plan=got.plan, **first.combine_args()).wait())
        assert ep.paths()[me.rank - 1].transport == "gloo all-to-all"
        ep.check()
        ep.close()
        with raises("closed"):
            first.dispatch()


@on_ranks(2, worlds=TORCH)
def test_portable_halves_read_their_inputs_when_the_native_ones_do(me):
    torch = me.torch
    with on_route(me, "portable") as communicator:
        ep = communicator(4)
        x = torch.ones(3, 8, device=me.device)
        sent = ep.dispatch_send(x, torch.full((3, 1), 2 * me.rank, device=me.device))
        x.zero_()
        got = sent.wait()
        assert got.x.all()

        # An edit to part of a storage cannot be watched for, so these rows are copied.
        rows, bias = torch.cat([got.x, got.x])[:3], torch.zeros_like(x)
        pending = ep.combine_send(rows, got.plan, weighted=False, bias=bias)
        rows.zero_()
        bias.fill_(10)
        assert (pending.wait() == 11).all()

        pending = ep.combine_send(rows := got.x.clone(), got.plan, weighted=False)
        if me.rank == 1:
            rows.zero_()
        with raises("rank 1", "changed in place"):
            pending.wait()
        with raises("has failed"):
            pending.wait()
        round_trip(me, ep)


@on_ranks(3, worlds=TORCH)
def test_portable_errors_reach_every_rank_and_the_next_call_works(me):
    with on_route(me, "portable") as communicator:
        ep = communicator(6)
        step = Step(me, ep)
        args = step.dispatch_args()
        wrong = args["topk_idx"].clone()
        wrong[5, 1] = 2**32 + 1
        for bad, words in (
            ({"topk_idx": wrong}, ["token 5", "4294967297"]),
            ({"capacity": 2}, ["capacity is 2"]),
            ({"capacity": me.torch.tensor(9.0)}, []),
            ({"x": args["x"][:, :8]}, ["hidden is 8"]),
            ({"x": args["x"][:1]}, ["topk_idx"]),
            ({"layout": '"\\\x01é' * 300}, ["layout"]),
            ({"rules": ferry_ep.Rules(order="last_slot")}, ["rules"]),
            ({"rules": ferry_ep.Rules(max_tokens=1)}, ["max_tokens is 1"]),
        ):
            with raises("rank 1", *words):
                ep.dispatch(**args | (bad if me.rank == 1 else {}))
        plans = step.dispatch().plan, step.dispatch().plan
        with raises("rank 1", "plan"):
            step.combine(plans[me.rank % 2])
        with raises("rank 1", "out of step", kind=ferry_ep.PeerError):
            step.dispatch() if me.rank == 1 else step.combine(plans[0])
        step.combine(plans[0])


@on_ranks(2, worlds=("cpu",))
def test_choosing_the_route(me):
    with raises("process group"):
        me.communicator(route="portable")
    with gloo(me) as dist:
        group = dist.group.WORLD
        assert me.communicator(group=group).route == "native"
        with me.environment("FERRY_ROUTE", "portable"):
            assert me.communicator(group=group).route == "portable"
            assert me.communicator(group=group, route="native").route == "native"
        with raises("rank 1", "'ferry'"):
            me.communicator(group=group, route=("native", "ferry")[me.rank])
        with raises("route", kind=ferry_ep.Error):
            me.communicator(group=group, route=("native", "portable")[me.rank])
        with raises("num_experts", "rank 1"):
            me.communicator(4 + me.rank, group=group, route="portable")
        # torch knows this device, which has no native back end, and this machine lacks it.
        with raises("rank 0", "XPU|xpu"):
            me.communicator(group=group, device="xpu")


@on_ranks(2, worlds=TORCH)
def test_a_refused_combine_send_keeps_its_place_among_the_calls(me):
    """The peers exchange nothing until their `wait`, so a call may come between."""
    with on_route(me, "portable") as communicator:
        ep = communicator(4)
        got = Step(me, ep).dispatch()
        if me.rank == 0:
            got.weights.mul_(2)
        pending = ep.combine_send(got.x, got.plan)
        Step(me, ep).dispatch()
        with raises("rank 0", "changed in place"):
            pending.wait()
        round_trip(me, ep)


@on_ranks(2, worlds=TORCH)
def test_the_portable_route_compiles_with_graph_breaks(me):
    with on_route(me, "portable") as communicator:
        ep = communicator(4)
        args = Step(me, ep, capacity="loose").dispatch_args()

        def layer(args):
            got = ep.dispatch(**args)
            return ep.combine(2 * got.x, got.plan)

        compiled = me.torch.compile(layer, backend="aot_eager")
        data.assert_same(me.get(compiled(args)), me.get(layer(args)), "the sum")
