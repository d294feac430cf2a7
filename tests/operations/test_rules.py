"""Routing by a mask, dictated orders of summation, and the other options that adapters need."""

import time

import numpy as np
import pytest
from ferry_ep import Rules, reference, tables
from support import data
from support.data import assert_same
from support.failures import raises, sticks
from support.gradients import ROUTES, on_route
from support.rank import PATHS
from support.steps import Step, round_trip
from support.worlds import EACH_DEVICE, HOST, TORCH, on_nodes, on_ranks

HIDDEN = 40


def tokens_of(rank):
    return (23, 5, 0, 31)[rank % 4]


def rounded_sum(terms):
    total = np.zeros(HIDDEN, np.float32)
    for term in terms:
        total += term
    return total.astype("bfloat16").astype(np.float32)


def grouped_sum(slots, group_of, by_last_slot):
    """Of `(slot, rank, row)`: within ranks, within groups of ranks, and over those."""

    def add(parts, key):
        groups = {}
        for slot, rank, row in parts:
            groups.setdefault(key(rank), []).append((slot, rank, row))
        sums = [
            (max(part[0] for part in group), group[0][1], rounded_sum(part[2] for part in group))
            for _, group in sorted(groups.items())
        ]
        return sorted(sums, key=lambda part: part[0]) if by_last_slot else sums

    parts = add(slots, lambda rank: rank)
    return [row for _, _, row in (add(parts, group_of) if group_of else parts)]


def check_order(me, ep, layout, order, block):
    step = Step(me, ep, layout=layout, topk=6, tokens=tuple(map(tokens_of, range(4))))
    ids, weights = step.ids[me.rank], step.weights[me.rank]
    rules = Rules(order=order, block=block)
    got = ep.dispatch(
        me.put(step.x[me.rank]), me.put(ids), me.put(weights), layout=layout, rules=rules
    )

    def result(rank, source, token, slot):
        return data.rows(data.keys(step.seed, rank, source, token, slot), HIDDEN, "bfloat16")

    route = step.route
    rows = result(me.rank, route.source, route.token, route.slot)
    x = ep.empty(rows.shape, me.dtype("bfloat16")) if (me.rank + step.seed) % 2 else me.put(rows)
    me.write(x, rows)
    bias = data.rows(data.keys(step.seed, np.arange(len(ids))), HIDDEN, "bfloat16")
    y = ep.combine(x, got.plan, bias=me.put(bias))

    if block is None:
        group_of = me.nodes.__getitem__ if me.spans else None
    else:
        group_of = (lambda rank: rank // block) if block < me.size else None
    want = np.zeros_like(bias)
    for token, ranks in enumerate(route.sent_to):
        if layout == "rank":
            last = {rank: slot for slot, rank in enumerate(ranks) if rank >= 0}
            slots = [
                (slot, rank, result(rank, me.rank, token, -1)[0]) for rank, slot in last.items()
            ]
        else:
            slots = [
                (
                    slot,
                    rank,
                    weights[token, slot] * result(rank, me.rank, token, slot)[0].astype("f4"),
                )
                for slot, rank in enumerate(ranks)
                if rank >= 0
            ]
        want[token] = rounded_sum(
            [bias[token], *grouped_sum(slots, group_of, order == "last_slot")]
        )
    assert_same(me.get(y), want, f"the sum in the {layout} layout, by {order}, block {block}")


def check_orders(me, path):
    ep = me.communicator(3 * me.size, path, **me.wide_window(path))
    for layout in ("rank", "expert"):
        for order, block in (("last_slot", None), ("last_slot", me.size), ("rank", 99)):
            check_order(me, ep, layout, order, block)
    for block in (1, 2, 3):
        check_order(me, ep, "rank", "rank", block)


@pytest.mark.parametrize("path", PATHS)
@on_ranks(5)
def test_a_plan_dictates_the_order_and_grouping_of_its_sums(me, path):
    check_orders(me, path)


@pytest.mark.parametrize("verify", ["0", "1"])
@on_nodes("2x2", "interleaved", worlds=("threads", "cuda-tma"))
def test_the_grouping_holds_whether_or_not_the_nodes_are_the_blocks(me, verify):
    with me.environment("FERRY_VERIFY", verify):
        check_orders(me, "mixed")


def check_mask(me, ep, topk, density, experts):
    rng, ranks = np.random.default_rng(me.seed()), range(me.size)
    masks = [rng.random((tokens_of(rank), me.size)) < density for rank in ranks]
    for mask in masks:
        mask[np.cumsum(mask, axis=1) > (16 if topk else 256)] = False
    ids = [rng.integers(-3, experts + 3, (len(mask), topk)) for mask in masks]
    weights = [rng.random(mine.shape, np.float32) for mine in ids]
    counts = rng.integers(0, 50, (me.size, experts), np.int32)
    x = [
        data.rows(data.keys(rank, np.arange(tokens_of(rank))), HIDDEN, "float32") for rank in ranks
    ]
    routing = [me.put(part[me.rank]) for part in (ids, weights)] if topk else []
    rules = Rules(me.put(masks[me.rank]), me.put(counts[me.rank]), all_weights=topk == 1)
    got = ep.dispatch(me.put(x[me.rank]), *routing, layout="rank", num_experts=experts, rules=rules)

    here = np.concatenate(masks)[:, me.rank]
    own = range(experts)[me.rank * -(-experts // me.size) :][: -(-experts // me.size)]
    assert_same(me.get(got.x), np.concatenate(x)[here], "x")
    assert got.host_counts == me.get(got.counts).tolist() == counts.sum(0)[list(own)].tolist()
    if topk:
        arrived = np.concatenate(ids)[here]
        mine = np.isin(arrived, own)
        assert_same(me.get(got.topk_idx), np.where(mine, arrived - own.start, -1), "topk_idx")
        kept = np.where(mine | rules.all_weights, np.concatenate(weights)[here], np.float32(0))
        assert_same(me.get(got.weights), kept, "weights")
    else:
        assert (got.topk_idx, got.weights) == (None, None)
    again = ep.dispatch(me.put(-x[me.rank]), plan=got.plan)
    assert_same(me.get(again.x), -np.concatenate(x)[here], "x under the plan")
    assert again.host_counts is None
    marks = np.full((here.sum(), 1), 2.0**me.rank, np.float32)
    want = masks[me.rank] @ 2.0 ** np.arange(me.size, dtype=np.float32)
    assert_same(me.get(ep.combine(me.put(marks), got.plan)), want[:, None], "the ranks' marks")


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3)
def test_a_mask_decides_the_routing_and_the_topk_travels_along(me, path):
    ep = me.communicator(path=path, **me.wide_window(path))
    for topk, density, experts in ((0, 0.5, 6), (1, 1.0, 7), (5, 0.5, 2), (2, 0.0, 6)):
        check_mask(me, ep, topk, density, experts)


@pytest.mark.one_node("the group is large enough")
@on_ranks(18, worlds=["threads"])
def test_a_token_with_ids_reaches_16_ranks_and_no_more(me):
    ep = me.communicator(window_bytes=4 << 20)
    for topk, density in ((2, 0.3), (2, 0.95), (0, 1.0)):
        check_mask(me, ep, topk, density, 36)
    mask = np.ones((3, 18), bool)
    mask[: 2 if me.rank == 5 else 3, :2] = False
    with raises("rank 5", "token 2", "more than 16 ranks"):
        ep.dispatch(np.zeros((3, 1)), np.zeros((3, 2), int), layout="rank", rules=Rules(mask))


@on_ranks(2, worlds=HOST)
def test_bad_rules_are_refused_on_every_rank(me):
    ep = me.communicator(4)
    x, ids = me.put(np.zeros((3, 8), np.float32)), me.put(np.zeros((3, 2), np.int64))
    mask = me.put(np.ones((3, 2), bool))
    for layout, rules, text in (
        ("expert", Rules(mask), "needs the rank layout"),
        ("rank", Rules(mask[:2]), "to_ranks has the shape"),
        ("rank", Rules(ids), "to_ranks is int64"),
        ("rank", Rules(mask, me.put(np.zeros(3, np.int32))), r"counts must have the shape \[4\]"),
        ("rank", Rules(counts=me.put(np.zeros(4, np.int32))), "no to_ranks"),
        ("expert", Rules(block=1), "block is 1"),
        ("rank", Rules(order="first"), "order is 'first'"),
        ("rank", "exact", "must be a ferry_ep.Rules"),
        ("rank", Rules(order="last_slot"), "order last_slot"),
    ):
        with raises("rank 1", text):
            ep.dispatch(x, ids, layout=layout, rules=rules if me.rank else None)
    round_trip(me, ep)


@pytest.mark.parametrize("path", ["small", "mixed"])
@on_ranks(3)
def test_an_exact_combine_takes_new_weights_and_leaves_out_slots(me, path):
    ep = me.communicator(path=path, reduction="exact", **me.wide_window(path))
    step = Step(me, ep, weights=False, layout="masked")
    ids = step.ids[me.rank]
    got = ep.dispatch(
        me.put(step.x[me.rank]), me.put(ids), layout="masked", capacity=step.capacities[me.rank]
    )
    rng = np.random.default_rng([step.seed, me.rank])
    weights = rng.standard_normal(ids.shape, np.float32)
    kept = np.where(rng.random(ids.shape) < 0.3, -1, ids)
    y = ep.combine(got.x, got.plan, topk_idx=me.put(kept), topk_weights=me.put(weights))
    want = np.zeros(step.x[me.rank].shape, np.float32)
    for slot, used in enumerate((kept >= 0).T):
        want[used] += (weights[:, slot, None] * step.x[me.rank].astype(np.float32))[used]
    assert_same(me.get(y), want.astype("bfloat16"), "the sums")

    fast = me.communicator()
    with sticks(me, fast, "only under the exact reduction"):
        fast.combine(got.x, got.plan, topk_weights=me.put(weights))


def combine_in_another_order(me, ep, **case):
    """The slots repeat experts, and each has a row of its own. Gives the step and its plan."""
    step = Step(me, ep, topk=6, sum_dtype="float32", **case)
    ids, plan, sums = step.ids[me.rank], step.dispatch().plan, step.combine_args()
    rng = np.random.default_rng([step.seed, me.rank])
    order = rng.permuted(np.tile(np.arange(6), (len(ids), 1)), axis=1)
    given = np.take_along_axis(ids, order, axis=1)

    def term(slot):
        """The rows of one slot, by a combine that leaves the others out."""
        alone = me.put(np.where(np.arange(6) == slot, ids, -1))
        return me.get(ep.combine(sums["x"], plan, weighted=False, topk_idx=alone))

    rows = np.stack([term(slot) for slot in range(6)], axis=1)
    slots = np.zeros_like(ids)
    for token, (had, asked) in enumerate(zip(ids, given, strict=True)):
        moved = [slot for slot in range(6) if had[slot] != asked[slot]]
        for slot, expert in enumerate(asked):
            same = slot if had[slot] == expert else next(k for k in moved if had[k] == expert)
            moved = [k for k in moved if k != same]
            slots[token, slot] = same
    rows = np.take_along_axis(rows, slots[..., None], axis=1)
    new = rng.standard_normal(ids.shape, np.float32)
    for weights in (new, None):
        y = ep.combine(
            sums["x"],
            plan,
            topk_idx=me.put(given),
            topk_weights=None if weights is None else me.put(weights),
        )
        factors = np.take_along_axis(step.weights[me.rank], slots, 1) if weights is None else new
        want = np.zeros_like(rows[:, 0])
        for slot in range(6):
            want += factors[:, slot, None] * rows[:, slot]
        assert_same(me.get(y), want, "the sums")
    return step, plan


@pytest.mark.parametrize("path", ["small", "mixed"])
@on_ranks(3)
def test_an_exact_combine_finds_each_row_by_its_expert(me, path):
    ep = me.communicator(6, path, reduction="exact", **me.wide_window(path))
    combine_in_another_order(me, ep, routing="distinct", layout="masked")
    table = [[0, 1, 5], [3, 0, 1], [4, 0, -1]]
    ep.set_placement(table, partial=True)
    for routing in ("any", "distinct"):
        combine_in_another_order(me, ep, routing=routing, placement=table)


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2, worlds=TORCH)
def test_an_expert_that_the_dispatch_did_not_have_is_an_error(me, route):
    with on_route(me, route) as communicator:
        ep = communicator(7, reduction="exact")
        combine_in_another_order(me, ep)
        step = Step(me, ep, ids=[np.array([[0, 1], [2, 3]])] * 2, topk=2)
        plan = step.dispatch().plan
        for wrong in (4, 2, 2 + 2**16, 99):
            ids = me.put(np.array([[0, 1], [2, wrong if me.rank == 1 else 3]]))
            with raises("rank 1", f"expert id {wrong}", "token 1", "slot 1"):
                try:
                    ep.combine(plan=plan, topk_idx=ids, **step.combine_args())
                finally:
                    ep.check()
        round_trip(me, ep)


@on_ranks(2, worlds=EACH_DEVICE)
def test_ranks_must_agree_on_the_most_tokens_and_keep_to_it(me):
    ep = me.communicator(4)
    args = Step(me, ep, tokens=8).dispatch_args()
    with raises("at most 8 tokens", "at most 9 tokens"):
        ep.dispatch(**args, rules=Rules(max_tokens=8 + me.rank))
    with raises("8 tokens", "max_tokens is 7"):
        ep.dispatch(**args, rules=Rules(max_tokens=7))
    round_trip(me, ep)


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(2, worlds=EACH_DEVICE)
def test_reserved_outputs_are_the_ones_that_get_filled(me, path):
    ep = me.communicator(path=path)
    step = Step(me, ep)
    inputs = [me.put(part[me.rank]) for part in (step.x, step.ids, step.weights)]
    pending = ep.dispatch_send(*inputs, capacity=len(step.route.source))
    early = pending.reserve()
    assert pending.reserve().x is early.x
    got = pending.wait()
    assert (got.x is early.x, got.counts is early.counts, got.plan is early.plan) == (True,) * 3
    assert_same(me.get(early.x), reference.dispatch(step.x, step.route), "x")

    pending = ep.dispatch_send(*inputs)
    with raises("without a capacity"):
        pending.reserve()
    assert pending.wait().host_counts == step.route.counts.tolist()


@on_ranks(2, worlds=("cpu",))
def test_a_reserved_plan_is_refused_until_it_is_written(me):
    ep = me.communicator()
    x, (weights, ids) = me.torch.randn(9, 16), me.torch.rand(9, ep.num_experts).topk(2)
    for call in (
        lambda got: ep.combine(got.x, got.plan),
        lambda got: ep.combine(got.x, got.plan, bias=x.clone().requires_grad_()),
        lambda got: ep.dispatch(x, plan=got.plan),
        lambda got: tables.copy_rows(ep, got.plan, got.x, out=got.x.clone()),
    ):
        pending = ep.dispatch_send(x, ids, weights, capacity=40)
        with raises("still awaits its wait"):
            call(pending.reserve())
        call(pending.wait())


@pytest.mark.one_node("a stream waits for other nodes between kernels")
@on_ranks(3, worlds=EACH_DEVICE)
def test_a_wait_is_counted_against_the_rank_that_was_late(me):
    ep = me.communicator()
    step = Step(me, ep)
    round_trip(me, ep)
    inputs = [me.put(part[me.rank]) for part in (step.x, step.ids, step.weights)]
    waited = me.put(np.full(3, 7, np.int64))
    me.barrier()
    if me.rank == 2:
        # The others are certain to be waiting only once they have posted, which nothing shows.
        time.sleep(1)
    ep.dispatch(*inputs, waited=waited)
    waited = me.get(waited)
    assert waited[me.rank] == 7
    assert me.rank == 2 or waited[2] > max(waited[:2])


@on_ranks(2, worlds=EACH_DEVICE)
def test_a_callers_refusal_reaches_every_rank(me):
    ep = me.communicator()
    x, ids = me.put(np.zeros((3, 8), np.float32)), me.put(np.zeros((3, 2), np.int64))
    with raises("rank 1", "no good"):
        ep.refuse("dispatch", "no good", host_waits=True) if me.rank else ep.dispatch(x, ids)
    assert not ep.info.stuck
    round_trip(me, ep)
