"""ferry_ep.tables, against the reference's routes."""

import numpy as np
import pytest
from ferry_ep import reference, tables
from support import data
from support.data import assert_same
from support.failures import raises, sticks
from support.steps import LAYOUTS, Step
from support.worlds import EACH_DEVICE, HOST, on_ranks

UNSET = -77


def unset(me, *shape, dtype=np.int32):
    return me.put(np.full(shape, UNSET, dtype))


def dispatched(me, ep, step):
    inputs = [me.put(part[me.rank]) for part in (step.x, step.ids, step.weights)]
    return ep.dispatch(
        *inputs,
        layout=step.case.layout,
        alignment=step.case.alignment,
        capacity=step.capacities[me.rank],
    )


def check_routing(me, ep, tokens, topk, experts, block):
    ids = np.random.default_rng(me.seed()).integers(-2, experts + 2, (tokens, topk))
    ids[:1] = 1 << 32  # Its low half is a valid id.
    valid = (ids >= 0) & (ids < experts)
    ranks = np.where(valid, ids // -(-experts // me.size), -1)
    mask = (ranks[:, :, None] == np.arange(me.size)).any(axis=1)
    blocks = np.logical_or.reduceat(mask, np.arange(0, me.size, block), axis=1)
    got = {
        "per_expert": unset(me, experts),
        "per_rank": unset(me, me.size),
        "per_block": unset(me, blocks.shape[1]),
        "to_ranks": me.put(~mask),
    }
    tables.count_routing(ep, data.put_as(me, ids, "transposed"), block=block, **got)
    wanted = [np.bincount(ids[valid], minlength=experts), mask.sum(0), blocks.sum(0), mask]
    for (name, table), want in zip(got.items(), wanted, strict=True):
        assert me.get(table).tolist() == want.tolist(), name


@on_ranks(3, worlds=EACH_DEVICE)
def test_a_routing_is_counted(me):
    ep = me.communicator()
    for shape in ((1500, 8, 256, 2), (0, 2, 6, 1), (9, 40, 4, 8), (5, 1, 4095, 3)):
        check_routing(me, ep, *shape)


@pytest.mark.one_node("counting involves no other rank")
@on_ranks(70, worlds=["threads"])
def test_a_routing_is_counted_for_more_ranks_than_a_word_has_bits(me):
    check_routing(me, me.communicator(heap_bytes=0, window_bytes=1 << 20), 20, 30, 140, 10)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(4, worlds=EACH_DEVICE)
def test_a_plan_is_described(me, layout):
    ep = me.communicator(path="mixed", **me.wide_window("mixed"))
    step = Step(me, ep, layout=layout, alignment=4, capacity="loose", tokens=(600, 7, 0, 30))
    got, route = dispatched(me, ep, step), step.route
    by_rank = reference.route(step.ids, 16, me.rank, layout="rank")
    arrivals, used = len(by_rank.source), route.source >= 0
    table = unset(me, arrivals + 2, 6)
    out = {"row_tokens": unset(me, *route.source.shape), "source_ends": unset(me, 2)}
    out |= {"expert_ends": unset(me, 4), "totals": unset(me, 4)}
    out |= {"runs": unset(me, 4, 4, dtype=np.int64)} if layout == "masked" else {}
    slot_rows = None if layout == "rank" else table[:, 2:]
    columns = {"tokens": table[:, 0], "sources": table[:-3, 1], "slot_rows": slot_rows}
    tables.describe_plan(
        ep, got.plan, got.counts, tokens_per_rank=1000, alignment=4, **columns, **out
    )

    want = np.full((arrivals + 2, 6), UNSET, np.int32)
    want[:arrivals, 0] = by_rank.source * 1000 + by_rank.token
    want[: arrivals - 1, 1] = by_rank.source[:-1]
    if layout != "rank":
        want[:arrivals, 2:] = -1
        arrival = np.searchsorted(want[:arrivals, 0], (route.source * 1000 + route.token)[used])
        want[arrival, 2 + route.slot[used]] = np.flatnonzero(used)
    assert_same(me.get(table), want, "the arrivals")
    out = {name: me.get(tensor).tolist() for name, tensor in out.items()}
    assert out["row_tokens"] == np.where(used, route.token, UNSET).tolist()
    assert out["source_ends"] == [(by_rank.source % 2 == 0).sum(), arrivals]
    assert out["totals"] == (route.counts + UNSET).tolist()
    padded = -(-route.counts // 4) * 4
    ends = padded.cumsum() + (0 if layout == "rank" else route.counts - padded)
    assert out["expert_ends"] == ends.tolist()
    for local, runs in enumerate(out.get("runs", [])):
        for source, run in enumerate(runs):
            first, count = divmod(run, 1 << 32)
            assert (
                list(range(first, first + count))
                == np.flatnonzero(route.source[local] == source).tolist()
            )


@on_ranks(2, worlds=HOST)
def test_a_plan_is_described_with_more_threads_than_ranks(me):
    ep = me.communicator(num_sms=5)
    for _ in range(20):
        step = Step(me, ep, layout="rank")
        got, tokens = dispatched(me, ep, step), unset(me, len(step.route.token))
        tables.describe_plan(ep, got.plan, got.counts, tokens=tokens)
        assert me.get(tokens).tolist() == step.route.token.tolist()


@pytest.mark.parametrize("layout", ["expert", "rank"])
@on_ranks(3, worlds=EACH_DEVICE)
def test_each_slots_value_returns_to_its_column(me, layout):
    ep = me.communicator()
    step = Step(me, ep, layout=layout, alignment=2, capacity="loose")
    got = dispatched(me, ep, step)
    # In the rank layout this fills the columns of other ranks too, which must not come back.
    values, out = got.weights + (me.rank + 1), unset(me, got.plan.rows, 4, dtype=np.float32)
    tables.keep_own_slots(ep, got.plan, values, got.topk_idx, out=out)
    ranks = step.route.sent_to
    want = np.where(
        ranks >= 0, step.weights[me.rank] + (ranks + 1).astype(np.float32), np.float32(0)
    )
    assert_same(me.get(ep.combine(out, got.plan, weighted=False)), want, "the slots' values")


@on_ranks(2, worlds=EACH_DEVICE)
def test_slots_are_gathered_as_a_table_lists_them(me):
    ep = me.communicator(4)
    for hidden, topk in ((256, 3), (5, 40)):
        # Rank 0 has the first two slots of each of the 12 tokens, and rank 1 the third.
        ids = np.tile(np.array([0, 1, 2] + [-1] * (topk - 3)), (6, 1))
        got = ep.dispatch(me.put(np.zeros((6, 1), np.float32)), me.put(ids))
        tokens, slot_rows = unset(me, 12), unset(me, 12, topk)
        tables.describe_plan(
            ep, got.plan, got.counts, tokens=tokens, tokens_per_rank=7, slot_rows=slot_rows
        )
        own, ids = me.get(slot_rows), me.get(tokens)[:-1].copy()
        listed = np.full((11, topk), -1, np.int32)
        listed[0, :3], listed[1, -1], listed[2, 1:3], listed[3, 0] = (3, 2, 1), 2, (1, 3), 4
        ids[5:9] = ids[6], -1, 14, ids[8] - 7
        nan = np.nan
        want = [[nan, nan], [3, 0], [4, 2]] if me.rank == 0 else [[nan], [3], [nan]]
        first = [[nan, 0], [0, 0]] if me.rank == 0 else [[nan], [0]]
        want = np.array(want + first + [want[0]] * 4 + [first[1]] * 2 + [want[0]], np.float32)

        x = np.arange(1, 5, dtype=np.float32)[:, None].repeat(hidden, 1)
        fillers = np.array([[0], [nan]], np.float32).repeat(hidden, 1)
        out = unset(me, got.plan.rows, hidden, dtype=np.float32)
        arguments = {"tokens": me.put(ids), "tokens_per_rank": 7, "slot_rows": me.put(listed)}
        tables.gather_slots(ep, got.plan, me.put(x), **arguments, fillers=me.put(fillers), out=out)
        np.testing.assert_array_equal(
            me.get(out)[own[own >= 0]], want.reshape(-1, 1).repeat(hidden, 1)
        )
        with raises("fillers must be two rows"):
            tables.gather_slots(ep, got.plan, me.put(x), **arguments, fillers=me.put(x), out=out)


@on_ranks(2, worlds=EACH_DEVICE)
def test_only_the_used_rows_are_copied_or_converted(me):
    ep = me.communicator()
    for hidden, topk in ((1024, 2), (37, 40)):
        step = Step(me, ep, layout="masked", capacity="loose", hidden=hidden, topk=topk)
        got, used = dispatched(me, ep, step), step.route.source[..., None] >= 0
        rows = reference.dispatch(step.x, step.route)
        copy = unset(me, *rows.shape, dtype="bfloat16")
        tables.copy_rows(ep, got.plan, got.x, out=copy)
        assert_same(me.get(copy), np.where(used, rows, rows.dtype.type(UNSET)), "the copy")

        rows[..., :6] = [2.5, -2.5, 0.498, np.nan, np.inf, -200]
        scales = np.float32([1 / 127, 0.3, 1, 0, -1 / 127, 0.01, 2, 0.05])
        out = unset(me, *rows.shape, dtype=np.int8)
        tables.to_int8(ep, me.put(rows), got.counts, me.put(scales), out=out)
        with np.errstate(invalid="ignore"):
            scaled = (127 * scales)[:, None, None] * rows.astype(np.float32)
        scaled = np.nan_to_num(scaled.clip(-127, 127)).astype(np.float64)
        want = np.where(used, np.trunc(scaled + np.copysign(0.5, scaled)), UNSET)
        assert_same(me.get(out), want.astype(np.int8), "int8")


@on_ranks(2, worlds=["cuda-tma"])
def test_the_plan_of_a_failed_dispatch_has_no_arrivals(me):
    ep = me.communicator()
    x, ids = me.put(np.ones((9, 8), np.float32)), me.put(np.zeros((9, 2), np.int64))
    ends, tokens = unset(me, 2), unset(me, 5)
    with sticks(me, ep, "capacity"):
        got = ep.dispatch(x, ids, capacity=1)
        tables.describe_plan(ep, got.plan, got.counts, tokens=tokens, source_ends=ends)
    assert (me.get(ends).tolist(), me.get(tokens).tolist()) == ([0, 0], [UNSET] * 5)


@on_ranks(1, worlds=HOST)
def test_tables_of_the_wrong_kind_are_refused(me):
    ep = me.communicator()
    got = dispatched(me, ep, Step(me, ep, layout="rank"))
    for name, table, text in (
        ("totals", unset(me, 15), r"totals has the shape \[15\], but must have \[16\]"),
        ("tokens", unset(me, 9, dtype=np.int64), "tokens is int64, but must be int32"),
        ("tokens", unset(me, 9, 1), r"must have \[any\]"),
        ("row_tokens", unset(me, 1), "row_tokens has the shape"),
        ("slot_rows", unset(me, 9, 4), "no slot_rows"),
        ("runs", unset(me, 16, 1, dtype=np.int64), "only the masked layout"),
        ("tokens_per_rank", (1 << 31) - 1, "tokens_per_rank"),
    ):
        with raises("describe_plan", text):
            tables.describe_plan(ep, got.plan, got.counts, **{name: table})
    with raises("out must have the shape"):
        tables.copy_rows(ep, got.plan, got.x, out=unset(me, got.plan.rows, 3))
    with raises("values has the shape"):
        tables.keep_own_slots(ep, got.plan, got.weights[1:], got.topk_idx, out=got.weights)
