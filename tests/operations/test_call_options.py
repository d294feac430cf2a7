"""What one call may choose: its SMs, columns that are added up beside its rows, and a snapshot."""

import numpy as np
import pytest
from ferry_ep import reference
from ferry_ep.options import CombineOptions
from support import data
from support.data import assert_same
from support.failures import sticks
from support.rank import PATHS
from support.steps import LAYOUTS, REDUCTIONS, Step
from support.worlds import EACH_DEVICE, on_ranks


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, or_more=True)
def test_each_rank_names_its_own_sms_for_each_call(me, path):
    ep = me.communicator(4 * me.size, path)
    for turn, layout in enumerate(LAYOUTS):
        step = Step(me, ep, layout=layout, tokens=(150, 7, 40))
        sms = np.roll([1, 6, 3, 10_000], me.rank + turn).tolist()
        got = ep.dispatch(**step.dispatch_args(), num_sms=sms[0])
        step.verify_dispatch(got)
        step.verify_combine(ep.combine(plan=got.plan, **step.combine_args(), num_sms=sms[1]))
        step.verify_dispatch(
            ep.dispatch_send(**step.dispatch_args(got.plan), num_sms=sms[2]).wait()
        )
        pending = ep.combine_send(plan=got.plan, **step.combine_args(), num_sms=sms[3])
        step.verify_combine(pending.wait())


def with_extra(me, step, columns):
    """A combine's options with extra columns, and the sums that a combine of those alone gives."""
    extras = [
        data.rows(data.keys(step.seed, 9, rank, np.arange(route.source.size)), columns, "float32")
        for rank, route in enumerate(step.routes)
    ]
    sums = reference.combine(
        extras, step.routes, me.rank, reduction=step.reduction, weighted=False, nodes=step.nodes
    )
    out = me.put(np.full_like(sums, np.nan))
    return CombineOptions(
        step.combine_args()["weighted"], extra=me.put(extras[me.rank]), extra_out=out
    ), sums


@pytest.mark.parametrize("verify", ["0", "1"])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(3, or_more=True)
def test_extra_columns_have_the_bits_of_a_second_combine(me, layout, reduction, path, verify):
    with me.environment("FERRY_VERIFY", verify):
        ep = me.communicator(4 * me.size, path, reduction=reduction)
    for columns, in_heap, halves in ((8, True, False), (1, False, True), (256, "some", False)):
        step = Step(me, ep, layout=layout, tokens=(70, 0, 9), in_heap=in_heap, weighted=halves)
        plan, x = step.dispatch().plan, step.combine_args()["x"]
        options, sums = with_extra(me, step, columns)
        if halves:
            step.verify_combine(ep.begin_combine(x, plan, options, guard=False).wait())
        else:
            step.verify_combine(ep.engine.combine(x, plan, options))
        assert_same(me.get(options.extra_out), sums, "the extra sums")


@on_ranks(1, worlds=EACH_DEVICE)
def test_bad_extra_columns(me):
    ep = me.communicator(4)
    step = Step(me, ep)
    plan = step.dispatch().plan
    with sticks(me, ep, "the limit is 256"):
        ep.engine.combine(step.combine_args()["x"], plan, with_extra(me, step, 257)[0])
    with sticks(me, ep, "needs an x with columns"):
        ep.engine.combine(step.combine_args()["x"][:, :0], plan, with_extra(me, step, 4)[0])
    step.combine(plan)


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, or_more=True)
def test_a_snapshots_input_may_change_after_the_send_half(me, path):
    ep = me.communicator(4 * me.size, path)
    for layout in LAYOUTS:
        for in_heap in (False, True):
            step = Step(me, ep, layout=layout, in_heap=in_heap, weighted=layout != "rank")
            plan, x = step.dispatch().plan, step.combine_args()["x"]
            options = CombineOptions(step.case.weighted, snapshot=True)
            pending = ep.begin_combine(x, plan, options, guard=False)
            me.write(x, np.full(x.shape, np.nan, "bfloat16"))
            step.verify_combine(pending.wait())
