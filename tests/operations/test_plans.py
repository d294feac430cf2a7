"""A plan is row indices: reusable both ways, many at once, on any communicator of the group."""

import ferry_ep
import pytest
from support.failures import raises, sticks
from support.rank import PATHS
from support.steps import LAYOUTS, Step, round_trip
from support.worlds import EACH_DEVICE, on_ranks


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, or_more=True)
def test_repeat_with_other_rows(me, path):
    ep = me.communicator(3 * me.size - 1, path)
    for layout, capacity in zip(LAYOUTS, (None, "some", "loose"), strict=True):
        first = Step(me, ep, layout=layout, capacity=capacity, alignment=4)
        plan = first.dispatch().plan
        wider = Step(me, ep, like=first, hidden=515, dtype="float32", sum_dtype="float16")
        wider.combine(wider.dispatch(plan).plan)
        Step(me, ep, like=first, hidden=256, quantize="fp8_pow2").dispatch(plan)
        first.combine(plan)


@on_ranks(3, or_more=True)
def test_many_live_plans(me):
    """As in training: every layer forwards, then every layer backwards."""
    ep = me.communicator(3 * me.size - 1, "mixed")
    steps = [Step(me, ep, tokens=(3 * i, 20 - 2 * i), layout=LAYOUTS[i % 3]) for i in range(9)]
    plans = [step.dispatch().plan for step in steps]
    for step, plan in zip(steps[::-1], plans[::-1], strict=True):
        backward = Step(me, ep, like=step, weighted=False)
        backward.dispatch(plan)
        backward.combine(plan)


@pytest.mark.parametrize(("made_on", "used_on"), [("small", "staged"), ("staged", "small")])
@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_plan_outlives_its_communicator(me, made_on, used_on):
    maker = me.communicator(3 * me.size - 1, made_on)
    first = Step(me, maker, alignment=2)
    plan = first.dispatch().plan
    maker.close()
    other = me.communicator(3 * me.size - 1, used_on, reduction="exact")
    step = Step(me, other, like=first)
    step.combine(plan)
    step.dispatch(plan)


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_attributes(me):
    ep = me.communicator(2 * me.size)
    for layout in LAYOUTS:
        step = Step(me, ep, layout=layout, topk=3, alignment=4)
        plan = step.dispatch().plan
        assert (plan.tokens, plan.topk, plan.layout) == (step.tokens, 3, layout)
        assert plan.rows == step.route.source.size
    with pytest.raises(AttributeError):
        plan.tokens = 1


@on_ranks(3, worlds=EACH_DEVICE, or_more=True)
def test_plans_of_different_dispatches(me):
    ep = me.communicator(3 * me.size - 1)
    steps = [Step(me, ep) for _ in range(2)]
    plans = [step.dispatch().plan for step in steps]
    mine = int(me.rank == 1)
    rows, sums = steps[mine].dispatch_args(plans[mine]), steps[mine].combine_args()
    with sticks(me, ep, r"rank \d", "plan", kind=ferry_ep.Error):
        ep.combine(plan=plans[mine], **sums)
    with sticks(me, ep, r"rank \d", "plan", kind=ferry_ep.Error):
        ep.dispatch(**rows)
    steps[0].combine(plans[0])


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_plan_excludes_routing_and_layout(me):
    ep = me.communicator(2 * me.size)
    step = Step(me, ep)
    plan = step.dispatch().plan
    fresh = step.dispatch_args()
    for extra in (
        {"topk_idx": fresh["topk_idx"]},
        {"layout": "rank"},
        {"alignment": 4},
        {"capacity": 99},
    ):
        with sticks(me, ep, "plan"):
            ep.dispatch(fresh["x"], plan=plan, **extra)
    round_trip(me, ep)


@on_ranks(2, worlds=["threads"], or_more=True)
def test_plan_of_another_group(me):
    ep = me.communicator(2 * me.size)
    step = Step(me, ep)
    plan = step.dispatch().plan
    with ferry_ep.Communicator(ferry_ep.thread_group(1)[0], 4, "cpu") as alone, raises("plan"):
        alone.combine(me.put(step.expert_output()), plan)
    step.combine(plan)
