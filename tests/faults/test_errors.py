"""One rank's bad input raises on every rank, names the rank and the value, and harms nothing."""

import ferry_ep
import numpy as np
import pytest
from support.failures import raises, sticks
from support.rank import MIB
from support.steps import Step, round_trip
from support.worlds import EACH_DEVICE, ONE_CUDA, TORCH, on_ranks

CULPRIT = 1


def spoiled(me, args, **changes):
    """`args`, with changes on the culprit only. Arrays go to the device, unless they are views."""
    if me.rank != CULPRIT:
        return args
    arrays = {k: v for k, v in changes.items() if isinstance(v, np.ndarray) and v.base is None}
    return args | changes | {k: me.put(v) for k, v in arrays.items()}


def with_bad_id(me, step, value):
    ids = step.ids[CULPRIT].copy()
    ids[5, 2] = value
    return spoiled(me, step.dispatch_args(), topk_idx=ids)


def test_errors_share_a_base():
    assert issubclass(ferry_ep.Error, RuntimeError)
    for name in ("UsageError", "PeerError", "CorruptionError", "EnvironmentError"):
        assert issubclass(getattr(ferry_ep, name), ferry_ep.Error)


@pytest.mark.parametrize("path", ["small", "direct", "staged"])
@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_id_out_of_range(me, path):
    ep = me.communicator(256, path)
    for value, index in ((256, "int32"), (-2, "int64"), (2**32 + 1, "int64"), (-(2**31), "int32")):
        args = with_bad_id(me, Step(me, ep, index=index), value)
        with raises("dispatch", "rank 1", "token 5", str(value)):
            ep.dispatch(**args)
        round_trip(me, ep)
    args = with_bad_id(me, Step(me, ep, capacity="loose"), 300)
    with sticks(me, ep, "rank 1", "token 5", "300"):
        ep.dispatch(**args)
    round_trip(me, ep)


@on_ranks(3, worlds=EACH_DEVICE)
def test_id_of_a_place_that_holds_no_expert(me):
    ep = me.communicator(7)
    with raises("rank 1", "7"):
        ep.dispatch(**with_bad_id(me, Step(me, ep), 7))


@pytest.mark.parametrize("path", ["small", "direct", "staged"])
@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_capacity_too_small(me, path):
    ep = me.communicator(2 * me.size, path)
    for layout, alignment in (("expert", None), ("expert", 16), ("rank", None), ("masked", None)):
        step = Step(me, ep, layout=layout, alignment=alignment, capacity="tight")
        needed = step.capacities[CULPRIT]
        args = spoiled(me, step.dispatch_args(), capacity=needed - 1)
        with sticks(me, ep, "capacity", "rank 1", str(needed - 1), str(needed)):
            ep.dispatch(**args)
        step.combine(step.dispatch().plan)


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_dispatches_that_disagree(me, path):
    ep = me.communicator(2 * me.size, path)
    step = Step(me, ep, hidden=64, dtype="uint8")
    args, tokens = step.dispatch_args(), len(step.ids[CULPRIT])
    wider = {
        "topk_idx": np.zeros((tokens, 11), "int64"),
        "topk_weights": np.ones((tokens, 11), "f4"),
    }
    for changes, value in (
        ({"x": np.zeros((tokens, 80), "uint8")}, "80"),
        ({"x": np.zeros((tokens, 64), "int8")}, "int8|d?type"),
        ({"x": (args["x"], me.put(np.zeros((tokens, 17), "uint8")))}, "scales"),
        (wider, "11"),
        ({"topk_weights": None}, "(topk_)?weights"),
        ({"layout": "rank"}, "layout"),
        ({"num_experts": 4 * me.size}, str(4 * me.size)),
    ):
        with raises("rank 1", value):
            ep.dispatch(**spoiled(me, args, **changes))
    round_trip(me, ep)


@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_bad_dispatch_arguments(me):
    ep = me.communicator(2 * me.size)
    step = Step(me, ep)
    args, tokens = step.dispatch_args(), len(step.ids[CULPRIT])
    for changes, value in (
        ({"x": np.zeros((tokens + 30, 72), "bfloat16")}, str(tokens + 30)),
        ({"x": np.zeros(72, "bfloat16")}, "x"),
        ({"x": "rows"}, "str|rows"),
        ({"x": None}, "x"),
        ({"x": (args["x"],) * 3}, "x"),
        ({"x": (args["x"], me.put(np.zeros(tokens, "float32")))}, "scales"),
        ({"x": (args["x"], me.put(np.zeros((tokens + 30, 2), "float32")))}, str(tokens + 30)),
        ({"x": np.zeros((tokens, 72), "float32"), "quantize": "fp8"}, "float32|fp32"),
        ({"topk_idx": None}, "topk_idx"),
        ({"topk_idx": np.zeros((tokens, 4), "int16")}, "int16"),
        ({"topk_idx": np.zeros((tokens, 257), "int64"), "topk_weights": None}, "257"),
        ({"topk_weights": np.zeros((tokens, 4), "float64")}, "float64"),
        ({"topk_weights": np.zeros((tokens, 19), "float32")}, "19"),
        ({"layout": "diagonal"}, "diagonal"),
        ({"layout": "masked"}, "capacity"),
        ({"alignment": -4}, "-4"),
        ({"alignment": "wide"}, "alignment"),
        ({"quantize": "fp3"}, "fp3"),
        ({"scale_layout": "spiral"}, "spiral"),
        ({"num_experts": 5000}, "5000"),
    ):
        with raises("dispatch", "rank 1", value):
            ep.dispatch(**spoiled(me, args, **changes))
    round_trip(me, ep)
    step = Step(me, ep, capacity="loose")
    with sticks(me, ep, "rank 1", "-3"):
        ep.dispatch(**spoiled(me, step.dispatch_args(), capacity=-3))
    round_trip(me, ep)


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_bad_combine_arguments(me, path):
    ep = me.communicator(2 * me.size, path)
    step = Step(me, ep)
    plan = step.dispatch().plan
    args = step.combine_args() | {"plan": plan}
    rows, tokens = step.routes[CULPRIT].source.size, len(step.ids[CULPRIT])
    for changes, value in (
        ({"x": np.zeros((rows + 100, 72), "bfloat16")}, str(rows + 100)),
        ({"x": np.zeros((rows, 88), "bfloat16")}, "88|176"),
        ({"x": np.zeros((rows, 72), "float16")}, "float16|fp16"),
        ({"x": np.zeros((rows, 72), "int32")}, "int32"),
        ({"plan": None}, "plan"),
        ({"bias": np.zeros((tokens, 99), "bfloat16")}, "99"),
        ({"bias": np.zeros((tokens, 72), "float32")}, "bias"),
        ({"out": np.zeros((tokens + 30, 72), "bfloat16")}, str(tokens + 30)),
        ({"out": args["x"][:tokens]}, "overlaps"),
    ):
        with sticks(me, ep, "combine", "rank 1", value):
            ep.combine(**spoiled(me, args, **changes))
    step.combine(plan)


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_weighted_combine_needs_weights(me):
    ep = me.communicator(2 * me.size)
    step = Step(me, ep, weights=False)
    plan = step.dispatch().plan
    with sticks(me, ep, "weighted"):
        ep.combine(step.combine_args()["x"], plan)
    step.combine(plan)


@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_bad_input_to_a_send_half(me):
    ep = me.communicator(2 * me.size, max_in_flight=2)
    step = Step(me, ep)
    for args, value in 2 * (
        (with_bad_id(me, step, 777), "777"),
        (spoiled(me, step.dispatch_args(), layout="diagonal"), "diagonal"),
    ):
        pending = None if me.rank == CULPRIT else ep.dispatch_send(**args)
        with raises("rank 1", value):
            (pending or ep.dispatch_send(**args)).wait()
    round_trip(me, ep)


@on_ranks(2, worlds=EACH_DEVICE)
def test_window_too_small_for_a_row(me):
    ep = me.communicator(4, "staged", window_bytes=MIB // 4)
    step = Step(me, ep, hidden=65536, topk=8, tokens=2)
    with raises("window_bytes"):
        ep.dispatch(**step.dispatch_args())
    round_trip(me, ep)


@on_ranks(2, worlds=TORCH, or_more=True)
def test_tensors_that_ferry_cannot_take(me):
    ep = me.communicator(2 * me.size)
    step = Step(me, ep)
    args = step.dispatch_args()
    elsewhere = args["x"].to("cpu" if me.cuda else "meta")
    with raises("rank 1", "cpu|CPU|meta"):
        ep.dispatch(**spoiled(me, args, x=elsewhere))
    tracked = args["x"].clone().requires_grad_()
    with raises("rank 1", "gradient"):
        ep.dispatch_send(**spoiled(me, args, x=tracked)).wait()
    with me.torch.no_grad():
        step.verify_dispatch(ep.dispatch(**args | {"x": tracked}))


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(3, worlds=ONE_CUDA, or_more=True)
def test_an_error_sticks_where_no_host_waits(me, path):
    ep = me.communicator(2 * me.size, path)
    step = Step(me, ep, capacity="loose")
    plan = step.dispatch().plan
    step.combine(plan)
    good, bad, sums = (
        step.dispatch_args(),
        with_bad_id(me, step, ep.num_experts),
        step.combine_args(),
    )
    me.synchronize()

    # The culprit goes last, so the others queue all this before there is an error to see.
    results = []
    with sticks(me, ep, "rank 1", "token 5"):
        if me.rank == CULPRIT:
            me.barrier()
            ep.dispatch(**bad)
        else:
            results = [ep.dispatch(**good), ep.dispatch(**good), ep.combine(plan=plan, **sums)]
            me.barrier()
    if me.rank != CULPRIT:
        first, later, y = results
        assert not me.get(first.counts).any()
        assert not me.get(later.counts).any()
        assert np.isnan(me.get(y)).all()
    ep.check()
    step.combine(plan)
    round_trip(me, ep)
