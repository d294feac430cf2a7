"""The low-latency schedule, and each case in which it hands an operation over to the general one.

It takes small batches of aligned rows. A dispatch must also have no token that repeats an expert,
which most other tests' routing has.
"""

import contextlib

import numpy as np
import pytest
from support import data
from support.failures import sticks
from support.graphs import Layer, needs_torchs_cache
from support.rank import MIB
from support.steps import REDUCTIONS, Step, round_trip
from support.worlds import ONE_CUDA, on_ranks

pytestmark = pytest.mark.one_node("the low-latency schedule is for one node")

ORDINARY = {"routing": "distinct", "capacity": "loose", "hidden": 136}
every_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def distinct_ids(me, tokens, topk, experts):
    rng = np.random.default_rng(me.seed())
    return [data.routing(rng, "distinct", tokens, topk, experts) for _ in range(me.size)]


def in_halves(step):
    got = step.ep.dispatch_send(**step.dispatch_args()).wait()
    step.verify_dispatch(got)
    pending = step.ep.combine_send(plan=got.plan, **step.combine_args())
    step.verify_combine(pending.wait(keep_input=True))
    pending.release()


def whole_and_in_halves(me, ep, **case):
    round_trip(me, ep, **ORDINARY | case)
    in_halves(Step(me, ep, **ORDINARY | case))


@contextlib.contextmanager
def low_latency(me, ep, expected=True):
    """Asserts whether all of this rank's decode calls in the block finish on that schedule."""
    me.synchronize()
    before = ep.info.slow_calls
    yield
    me.synchronize()
    after = ep.info.slow_calls
    assert (after.window, after.heap) == (before.window, before.heap)
    assert (after.schedule == before.schedule) == expected


DECODE = {"layout": "masked", "quantize": "fp8", "hidden": 7168, "topk": 8}


@pytest.mark.parametrize(
    ("case", "dispatch", "combine"),
    [
        pytest.param(DECODE | {"tokens": 1}, True, True, id="decode-1"),
        pytest.param(DECODE | {"tokens": 128, "sum_hidden": 256}, True, True, id="decode-128"),
        pytest.param({"tokens": (0, 40), "alignment": 4}, True, True, id="expert-layout"),
        pytest.param({"routing": "first"}, False, True, id="repeated-expert"),
        pytest.param({"hidden": 68}, False, False, id="unaligned"),
    ],
)
@every_reduction
@on_ranks(2)
def test_which_schedule_runs(me, reduction, case, dispatch, combine):
    ep = me.communicator(16, reduction=reduction, num_sms=None if me.cuda else 4)
    for in_heap, halves in ((False, False), (True, False), (False, True), (True, True)):
        step = Step(me, ep, **ORDINARY | case, in_heap=in_heap)
        args = step.dispatch_args()
        with low_latency(me, ep, dispatch):
            got = ep.dispatch_send(**args).wait() if halves else ep.dispatch(**args)
        step.verify_dispatch(got)
        args = step.combine_args() | {"plan": got.plan}
        with low_latency(me, ep, combine):
            total = ep.combine_send(**args).wait() if halves else ep.combine(**args)
        step.verify_combine(total)


@every_reduction
@on_ranks(1, 3, 8)
def test_batches_around_each_limit(me, reduction):
    """A set of tokens has four words, and a CTA preloads 512 slots."""
    ep = me.communicator(9 * me.size, reduction=reduction, num_sms=None if me.cuda else 3)
    for turn, tokens in enumerate((1, (0, 2), (31, 32, 33), (64, 65, 1), 128, (127, 129))):
        layout = ("masked", "expert")[turn % 2]
        whole_and_in_halves(me, ep, tokens=tokens, topk=(8, 8, 3, 8, 2, 1)[turn], layout=layout)
    whole_and_in_halves(me, ep, tokens=(128, 3), topk=8)
    whole_and_in_halves(me, ep, tokens=(114, 113), topk=9)


@every_reduction
@on_ranks(2)
def test_a_declared_batch_takes_it_up_to_1024_tokens(me, reduction):
    """With one CTA, every list of the schedule takes several passes."""
    for ctas in (1, 5):
        ep = me.communicator(16, reduction=reduction, small_batch=1024, num_sms=ctas)
        for tokens, topk in (((129, 128), 8), ((257, 3), 9), ((1024, 700), 8), ((300, 0), 1)):
            with low_latency(me, ep):
                whole_and_in_halves(me, ep, tokens=tokens, topk=topk, hidden=16, layout="masked")


@on_ranks(2)
def test_a_repeated_expert_late_in_a_long_batch(me):
    """The planner has written the routes of earlier tokens by the time that it hands over."""
    ep = me.communicator(12, small_batch=512, num_sms=3)
    ids = distinct_ids(me, 400, 4, 12)
    ids[1][399, 3] = ids[1][399, 0]
    with low_latency(me, ep, expected=me.rank != 1):
        whole_and_in_halves(me, ep, ids=ids, hidden=16)


@every_reduction
@on_ranks(40, worlds=["threads"])
def test_more_ranks_than_a_warp_has_lanes(me, reduction):
    ep = me.communicator(80, reduction=reduction, num_sms=1, heap_bytes=0)
    with low_latency(me, ep):
        round_trip(me, ep, **ORDINARY, tokens=(2, 0, 3), topk=6, layout="masked")


@every_reduction
@on_ranks(3)
def test_ranks_with_different_numbers_of_teams(me, reduction):
    """Planners and pushers may be the same CTA, and several CTAs may share a token."""
    for ctas in ((1, 2, 5), (9, 4, 17)):
        ep = me.communicator(16, reduction=reduction, num_sms=ctas[me.rank])
        for tokens in (1, 2, (7, 16, 40)):
            whole_and_in_halves(me, ep, tokens=tokens, topk=6, hidden=1416)
        whole_and_in_halves(me, ep, tokens=2, hidden=1416, sum_dtype="float32", capacity=None)


@every_reduction
@on_ranks(2)
def test_formats(me, reduction):
    ep = me.communicator(40, reduction=reduction)
    for case in (
        {"quantize": "fp8", "hidden": 7168, "scale_layout": "column", "layout": "masked"},
        {"quantize": "fp8_ue8m0", "hidden": 656, "alignment": 4, "index": "int32"},
        {"quantize": "fp8_pow2", "hidden": 8336, "tokens": (9, 1)},
        {"dtype": "uint8", "hidden": 4112, "scales": (130, "float32"), "view": "padded"},
        {"sum_dtype": "float16", "biases": 2, "weights": False, "out": True},
        {"sum_dtype": "float32", "topk": 30, "biases": 2, "tokens": (3, 5)},
        {"topk": 17, "tokens": 1, "values": "edges"},
        {"layout": "rank", "biases": 1} if reduction == "fast" else {"weighted": False},
        {"hidden": 0},
    ):
        for in_heap in (False, True):
            with low_latency(me, ep):
                whole_and_in_halves(me, ep, in_heap=in_heap, **case)


@every_reduction
@on_ranks(3)
def test_unused_slots(me, reduction):
    ep = me.communicator(12, reduction=reduction)
    ids = distinct_ids(me, 20, 5, 12)
    for rank, mine in enumerate(ids):
        mine[rank::3, 1::2] = -1
        mine[7] = -1
    with low_latency(me, ep):
        whole_and_in_halves(me, ep, ids=ids)


@on_ranks(3)
def test_a_placement_with_replicas(me):
    ep = me.communicator(7)
    table = np.array([[0, 1, 2, 6], [3, 0, -1, 4], [5, 6, 0, 1]])
    ep.set_placement(table)
    with low_latency(me, ep):
        whole_and_in_halves(me, ep, placement=table, layout="masked")


@on_ranks(3)
def test_one_token_that_repeats_an_expert(me):
    """Its planners and its pusher hand over, while the rank's other pushers go on."""
    ep = me.communicator(12, num_sms=6)
    for token in (0, 19, 39):
        ids = distinct_ids(me, 40, 4, 12)
        ids[1][token, 3] = ids[1][token, 0]
        whole_and_in_halves(me, ep, ids=ids)


@every_reduction
@on_ranks(3)
def test_a_peer_that_takes_the_full_schedule(me, reduction):
    ep = me.communicator(12, reduction=reduction, window_bytes=4 * MIB, num_sms=3)
    whole_and_in_halves(me, ep, view="offset" if me.rank == 1 else "contiguous")
    for in_heap in (False, True):
        whole_and_in_halves(me, ep, tokens=(2, 300, 5), in_heap=in_heap)


@on_ranks(2)
def test_a_peer_that_lends_unaligned_rows(me):
    ep = me.communicator(8, reduction="exact")
    step = Step(me, ep, **ORDINARY)
    got = step.dispatch()
    output = step.expert_output()
    rows, hidden = output.shape
    lent = ep.empty((rows, hidden + 8), me.dtype(output.dtype))[:, me.rank : me.rank + hidden]
    me.write(lent, output)
    step.verify_combine(ep.combine(lent, got.plan))


@pytest.mark.parametrize("fault", ["id", "capacity"])
@on_ranks(3)
def test_a_fault_reaches_every_rank(me, fault):
    ep = me.communicator(12, num_sms=4)
    args = Step(me, ep, **ORDINARY, tokens=24).dispatch_args()
    if me.rank == 2 and fault == "id":
        ids = me.get(args["topk_idx"]).copy()
        ids[23, 1] = 12
        args["topk_idx"] = me.put(ids)
    if me.rank == 2 and fault == "capacity":
        args["capacity"] = 1
    with sticks(me, ep, "rank 2"):
        ep.dispatch(**args)
    with low_latency(me, ep):
        whole_and_in_halves(me, ep)


@needs_torchs_cache
@pytest.mark.parametrize("halves", [False, True])
@on_ranks(3, worlds=ONE_CUDA)
def test_one_graph_takes_either_schedule_as_its_routing_changes(me, halves):
    ep = me.communicator(12)
    layer = Layer(me, ep, halves, routing="distinct", layout="masked")
    for routing in ("distinct", "any", "distinct", "distinct", "first", "unused", "distinct"):
        with (
            contextlib.nullcontext()
            if routing == "any"
            else low_latency(me, ep, routing != "first")
        ):
            layer.verify(routing=routing)
