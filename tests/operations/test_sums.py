"""Combine's arithmetic: its order, its rounding, and what the bits may depend on."""

import hashlib
import random
import time

import ferry_ep
import numpy as np
import pytest
from ferry_ep import reference
from support import data
from support.data import FLOATS, assert_same
from support.failures import raises
from support.rank import PATHS
from support.steps import LAYOUTS, REDUCTIONS, Step, round_trip
from support.worlds import EACH_DEVICE, on_ranks


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_ranks(3, or_more=True)
def test_types_weights_and_biases(me, path, reduction):
    ep = me.communicator(2 * me.size, path, reduction=reduction)
    for turn, dtype in enumerate(FLOATS):
        case = {"sum_dtype": dtype, "topk": 6}
        round_trip(me, ep, **case, in_heap=True, biases=turn, values="edges", hidden=203)
        round_trip(me, ep, **case, in_heap=False, values="tiny", out=True, layout=LAYOUTS[turn])
        round_trip(me, ep, **case, biases=2, weighted=turn == 0, layout=LAYOUTS[turn - 1])
    round_trip(me, ep, weights=False)
    round_trip(me, ep, weights=False, layout="rank", values="edges")


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(3, or_more=True)
def test_combine_of_the_dispatched_tensor(me, path):
    ep = me.communicator(2 * me.size, path)
    for layout in LAYOUTS:
        step = Step(me, ep, layout=layout, alignment=4)
        got = step.dispatch()
        arrived = [reference.dispatch(step.x, route) for route in step.routes]
        step.verify_combine(ep.combine(got.x, got.plan), arrived)


@pytest.mark.parametrize("path", ["small", "direct", "staged"])
@on_ranks(2, or_more=True)
def test_views_as_input_and_out(me, path):
    """Peers read a strided view of the heap, and `out` leaves its surroundings alone."""
    ep = me.communicator(3 * me.size, path)
    step = Step(me, ep, biases=1)
    plan = step.dispatch().plan
    output = step.expert_output()
    for start in (8, 1):
        columns = np.s_[1:, start : start + 72]
        x = ep.empty((len(output) + 1, 88), me.dtype("bfloat16"))[columns]
        me.write(x, output)
        around = np.full((step.tokens + 1, 88), 5, "bfloat16")
        base = me.put(around)
        y = ep.combine(x, plan, bias=me.put(step.biases[0]), out=base[columns])
        step.verify_combine(y)
        around[columns] = me.get(y)
        assert_same(me.get(base), around, "the tensor that out is part of")


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_out_may_be_the_bias(me):
    ep = me.communicator(3 * me.size, "mixed")
    step = Step(me, ep, biases=1)
    args = step.combine_args()
    ep.combine(plan=step.dispatch().plan, out=args["bias"], **args)
    step.verify_combine(args["bias"])


@pytest.mark.parametrize("isa", ["avx512", "avx2", "portable"])
@on_ranks(2, worlds=["threads"])
def test_each_instruction_set(me, isa):
    with open("/proc/cpuinfo") as cpu:
        supported = {"avx512": "avx512bw", "avx2": "avx2", "portable": ""}[isa] in cpu.read()
    with me.environment("FERRY_CPU_ISA", isa):
        if not supported:
            with raises(isa, kind=ferry_ep.EnvironmentError):
                me.communicator()
            return
        eps = [me.communicator(6, "mixed", reduction=name) for name in REDUCTIONS]
    for ep in eps:
        assert ep.info.copy_engine == isa
        for dtype in FLOATS:
            for values, hidden in (("normal", 1001), ("tiny", 64), ("edges", 203), ("normal", 7)):
                round_trip(me, ep, sum_dtype=dtype, values=values, hidden=hidden, biases=hidden % 3)
    every = data.every_bf16()
    for mode in ("fp8", "fp8_pow2", "fp8_ue8m0"):
        Step(me, eps[0], x=[every] * 2, tokens=len(every), quantize=mode).dispatch()
        round_trip(me, eps[0], hidden=333, quantize=mode)
    round_trip(me, eps[0], tokens=600, hidden=2051)


@on_ranks(2, worlds=["cpu"])
def test_subnormals_survive_flush_to_zero(me):
    def flushes():
        return (me.torch.tensor(1e-38) / 4).item() == 0

    try:
        # Helper threads inherit the mode from the thread that starts them.
        me.torch.set_flush_denormal(True)
        ep = me.communicator(6, "direct", num_sms=2)
        for dtype in FLOATS:
            me.torch.set_flush_denormal(False)
            step = Step(me, ep, sum_dtype=dtype, values="tiny", tokens=200, hidden=1024)
            routing, sums = step.dispatch_args(), step.combine_args()
            supported = me.torch.set_flush_denormal(True)
            y = ep.combine(plan=ep.dispatch(**routing).plan, **sums)
            assert flushes() == supported, "the caller's mode was not put back"
            me.torch.set_flush_denormal(False)
            step.verify_combine(y)
    finally:
        me.torch.set_flush_denormal(False)


def scale_by_expert(rows, experts):
    """A row-wise model of the experts."""
    return (rows.astype("float32") * (1 + experts[:, None] / 7).astype("float32")).astype(
        rows.dtype
    )


def layer(me, ep, x, ids, weights, table=None):
    got = ep.dispatch(me.put(x), me.put(ids), me.put(weights))
    counts = me.get(got.counts)
    first = me.rank * -(-ep.num_experts // me.size)
    held = first + np.arange(len(counts)) if table is None else table[me.rank]
    output = scale_by_expert(me.get(got.x), np.repeat(held, counts))
    return me.get(ep.combine(me.put(output), got.plan))


def batch(seed, tokens, experts):
    rng = np.random.default_rng(seed)
    x = data.rows(data.keys(seed, np.arange(tokens)), 136, "bfloat16")
    return x, data.routing(rng, "any", tokens, 8, experts), rng.random((tokens, 8), np.float32)


@on_ranks(1, 2, 3, 5, 8, or_more=True)
def test_exact_bits_are_the_same_at_every_size_and_on_every_device(me):
    x, ids, weights = batch(0, 60, 23)
    alone = reference.route([ids], 23, 0, weights=[weights])
    output = scale_by_expert(reference.dispatch([x], alone), ids[alone.token, alone.slot])
    want = reference.combine([output], [alone], 0, reduction="exact")

    ep = me.communicator(23, "mixed", reduction="exact")
    mine = np.array_split(np.arange(60), me.size)[me.rank]
    assert_same(layer(me, ep, x[mine], ids[mine], weights[mine]), want[mine], "the sum")


@pytest.mark.parametrize(("reduction", "replicas"), [("fast", False), ("exact", True)])
@on_ranks(3, worlds=EACH_DEVICE)
def test_a_token_does_not_feel_its_neighbours(me, reduction, replicas):
    """The bits ignore the batch, the token's position and rank, and the schedule."""
    ep = me.communicator(9, small_batch=16, reduction=reduction)
    table = ferry_ep.balance(np.arange(9, 0, -1), 3, 5) if replicas else None
    ep.set_placement(table)
    token = batch(1, 1, 9)
    token[1][:] = [8, 0, 4, 1, 0, 7, 2, 5]
    seen = set()
    for turn, tokens in enumerate((1, 5, 40, 16, 200)):
        inputs = batch(me.seed() + 100 * me.rank, tokens, 9)
        position = turn * 7 % tokens
        for array, row in zip(inputs, token, strict=True):
            array[position] = row[0]
        seen.update(me.gather(layer(me, ep, *inputs, table)[position].tobytes()))
    assert len(seen) == 1


@on_ranks(3, or_more=True)
def test_timing_changes_no_bit(me):
    ep = me.communicator(3 * me.size - 1, "mixed")
    step = Step(me, ep, tokens=(40, 6, 70), alignment=4)
    routing, sums = step.dispatch_args(), step.combine_args()
    delays, digests = random.Random(me.rank), set()
    for _ in range(me.soak(100)):
        time.sleep(delays.random() / 2000)
        got = ep.dispatch(**routing)
        time.sleep(delays.random() / 2000)
        y = ep.combine(plan=got.plan, **sums)
        results = b"".join(me.get(tensor).tobytes() for tensor in (got.x, got.weights, y))
        digests.add(hashlib.sha256(results).digest())
    assert len(digests) == 1
    step.verify_dispatch(got)
    step.verify_combine(y)
