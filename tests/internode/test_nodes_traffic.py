"""Rows between nodes: how many bytes cross, lopsided loads, tiny windows and every interleaving."""

import random
import time
from pathlib import Path
from types import SimpleNamespace

import ferry_ep
import numpy as np
import pytest
from support import topologies
from support.graphs import Layer
from support.rank import MIB
from support.steps import LAYOUTS, REDUCTIONS, Step, round_trip
from support.worlds import ONE_CUDA, on_nodes

HIDDEN, TOPK = 7168, 8


def crossings(me, ep, tokens):
    """Runs FP8 and bf16 dispatch and a combine. After each, yields the least that must cross."""
    step = Step(me, ep, tokens=tokens, hidden=1, topk=TOPK, routing="distinct")
    nodes = np.array(me.nodes)
    pairs = sum(
        len(set(token) - {nodes[source]})
        for source, route in enumerate(step.routes)
        for token in nodes[route.sent_to].tolist()
    )
    args = step.dispatch_args() | {"x": me.put(np.ones((tokens, HIDDEN), "bfloat16"))}
    yield "nothing", 0
    ep.dispatch(**args | {"quantize": "fp8"})
    yield "FP8 dispatch", pairs * (HIDDEN + HIDDEN // 128 * 4)
    got = ep.dispatch(**args)
    yield "bf16 dispatch", pairs * 2 * HIDDEN
    assert (me.get(ep.combine(got.x, got.plan, weighted=False)) == TOPK).all()
    yield "combine", pairs * 2 * HIDDEN


def measure(me, ep, tokens, read):
    """For each operation: its name, its least bytes, and how much the group's counters rose."""
    totals = []
    for name, least in crossings(me, ep, tokens):
        me.synchronize()
        me.barrier()
        totals.append(np.sum(me.gather(read()), axis=0))
        if least:
            yield name, least, totals[-1] - totals[-2]


@on_nodes("2x4", "4x2")
def test_a_token_crosses_to_a_node_once(me):
    ep = me.communicator(256)
    for tokens in (64, 200):
        for name, least, sent in measure(me, ep, tokens, lambda: ep.network().bytes_sent):
            assert least <= sent <= 1.03 * least, f"{name}: {sent} bytes for {least}"


@on_nodes("2x2", "4x2", worlds=["cpu"], netns=True)
def test_the_kernel_counts_the_same_bytes(me):
    with me.environment("FERRY_TRANSPORT", "tcp"):
        ep = me.communicator(256)
    counter = Path("/sys/class/net", me.interface, "statistics/tx_bytes")
    first_of_its_node = me.nodes.index(me.node) == me.rank

    def read():
        return ep.network().bytes_sent, int(counter.read_text()) * first_of_its_node

    for name, least, (counted, on_the_wire) in measure(me, ep, 300, read):
        assert least <= counted <= 1.03 * least, f"{name}: {counted} bytes for {least}"
        # The kernel also counts UCX's and TCP's headers, and acknowledgements.
        assert counted <= on_the_wire <= 1.03 * counted, f"{name}: {on_the_wire} for {counted}"


@pytest.mark.parametrize(("path", "reduction"), [("small", "exact"), ("mixed", "fast")])
@on_nodes("3x2", "1+3+2")
def test_skewed_routing(me, path, reduction):
    """Each rank holds the expert of its own number."""
    ep = me.communicator(me.size, path, reduction=reduction, window_bytes=me.window(MIB))
    on = [topologies.members(me.nodes, node) for node in range(3)]
    everyone = [*range(me.size)]
    for turn, (senders, targets) in enumerate(
        (
            (everyone, on[1]),
            (everyone, on[0] + on[2]),
            (everyone, on[2][-1:]),
            (on[0], on[1] + on[2]),  # The ranks that relay have no tokens.
            (on[1][-1:], on[2][:1]),  # Nor has the relay any rows.
            (on[2], on[2]),  # Nothing crosses.
        )
    ):
        rng = np.random.default_rng(me.seed())
        ids = [rng.choice(targets, ((300, 5)[r % 2] * (r in senders), 3)) for r in everyone]
        round_trip(me, ep, ids=ids, hidden=256, layout=LAYOUTS[turn % 3], biases=turn % 2)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_nodes("2x2", "1+2+1")
def test_many_rounds_in_a_tiny_window(me, reduction):
    """A ring holds a few tokens, so each batch wraps it many times and waits for credits."""
    window = me.window(MIB // 16)
    ep = me.communicator(8, "staged", window_bytes=window, reduction=reduction, num_sms=2)
    for case in (
        {"tokens": (700, 3, 350, 0), "hidden": 520},
        {"tokens": (0, 500), "hidden": 1001, "routing": "first", "layout": "rank"},
        {"tokens": 200, "hidden": 512, "routing": "last", "quantize": "fp8", "biases": 2},
    ):
        round_trip(me, ep, **case, topk=2)
    assert min(me.gather(ep.network().chunks_sent)) > 20


@pytest.mark.parametrize("path", ["small", "mixed"])
@on_nodes("2x2", "2+1+3")
def test_halves_in_flight_beside_whole_calls(me, path):
    """Each rank decides for itself how far its sends run ahead of its waits."""
    ep = me.communicator(2 * me.size, path, max_in_flight=4, window_bytes=me.window(MIB))
    shared, own = random.Random(me.seed()), random.Random(me.seed() + 1000 * me.rank)

    def run(calls):
        ahead, waiting, results = own.randrange(4), [], []
        for name, args in calls:
            time.sleep(own.choice((0, 0, 0, 0.0002, 0.005)))
            if ahead == 0:
                results.append(getattr(ep, name)(**args))
                continue
            waiting.append(getattr(ep, f"{name}_send")(**args))
            if len(waiting) > ahead:
                results.append(waiting.pop(0).wait())
        return results + [pending.wait() for pending in waiting]

    earlier = []
    for _ in range(me.rounds(8)):
        steps = [
            Step(
                me,
                ep,
                tokens=tuple(shared.choices((0, 1, 8, 200), (1, 3, 6, 1), k=me.size)),
                hidden=shared.choice((24, 264)),
                topk=3,
                layout=shared.choice(("expert", "rank")),
                capacity=shared.choice((None, "worst")),
            )
            for _ in range(3)
        ]
        work = [(step, None) for step in steps] + earlier
        shared.shuffle(work)
        results = run(
            [
                ("combine", step.combine_args() | {"plan": plan})
                if plan is not None
                else ("dispatch", step.dispatch_args())
                for step, plan in work
            ]
        )
        earlier = []
        for (step, plan), result in zip(work, results, strict=True):
            if plan is not None:
                step.verify_combine(result)
            else:
                step.verify_dispatch(result)
                earlier.append((step, result.plan))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_nodes("2x2", "2+3")
def test_a_small_combine_whenever_its_ranks_arrive(me, reduction):
    """A send half relays at once only if its node's ranks arrive together, and else `wait` does."""
    ep = me.communicator(2 * me.size, reduction=reduction)
    step = Step(me, ep, tokens=(9, 4), topk=6)
    plan, own = step.dispatch().plan, random.Random(me.seed() + 1000 * me.rank)

    def combine(*, last=(), rounds=1, jitter=0.0):
        """The ranks in `last` begin when the others' send halves have ended."""
        fresh = [Step(me, ep, like=step, in_heap=turn % 3 == 1) for turn in range(rounds)]
        inputs, sums = [one.combine_args() for one in fresh], []
        me.barrier()
        for args in inputs:
            if me.rank in last:
                me.barrier()
            time.sleep(jitter * own.random() ** 3)
            pending = ep.combine_send(plan=plan, **args)
            if last and me.rank not in last:
                me.synchronize()
                me.barrier()
            sums.append(pending.wait())
        for one, y in zip(fresh, sums, strict=True):
            one.verify_combine(y)

    combine(rounds=me.rounds(30))
    combine(rounds=me.rounds(30), jitter=0.003)
    for last in ([0], [me.size - 1], [1, 2], topologies.members(me.nodes, 1)):
        combine(last=last, rounds=2)


@on_nodes("2x2")
def test_a_small_combine_relays_in_its_send_half_only_if_its_node_is_there(me):
    """The even ranks make whole calls, which wait some milliseconds for the odd ones."""
    ep = me.communicator(8)
    step = Step(me, ep, tokens=9, hidden=1024, routing="distinct")
    plan, args = step.dispatch().plan, step.combine_args()

    def relayed_early(first):
        ep.check()
        me.barrier()
        if me.rank % 2 == 0:
            if first:
                me.barrier()
            step.verify_combine(ep.combine(plan=plan, **args))
            return None
        before = ep.network().bytes_sent
        time.sleep(0 if first else 0.002)
        pending = ep.combine_send(plan=plan, **args)
        me.synchronize()
        time.sleep(0.05)
        early = ep.network().bytes_sent - before > 4096  # A post alone is far shorter.
        if first:
            me.barrier()
        step.verify_combine(pending.wait())
        return early

    assert not relayed_early(first=True)
    # On a busy machine an even rank may still be the later one, or a proxy slow to send.
    assert any(any(me.gather(relayed_early(first=False))) for _ in range(100))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_nodes("2x1", "3x1")
def test_a_decode_operation_is_one_message_to_each_neighbour(me, reduction):
    """A rank alone on its node never waits for a peer, so its rows always leave with its post."""
    ep = me.communicator(12, reduction=reduction)
    step = Step(me, ep, tokens=128, hidden=256, topk=4, layout="masked", routing="distinct")
    before, trips = ep.network(), 10
    for _ in range(trips):
        step.combine(step.dispatch().plan)
    me.barrier()
    after = ep.network()
    messages = (after.messages_sent - before.messages_sent) / after.connections
    assert 2 * trips <= messages <= 2 * trips + 2, "the greeting and the last credit may count"
    assert after.chunks_sent == before.chunks_sent
    assert ep.info.slow_calls.window == 0


@on_nodes("2x2")
def test_skew_that_overflows_a_message_goes_in_chunks(me):
    """Every rank finds it in the plan, so all of them take the same schedule."""
    window = ferry_ep.window_needed(me.size, 64, 2048, 4)
    ep = me.communicator(16, reduction="exact", window_bytes=window)
    spread = [(np.arange(32)[:, None] + 4 * np.arange(4)) % 16] * me.size
    piled = [np.tile(np.arange(4), (32, 1))] * me.size
    for ids, slow in ((spread, 0), (piled, 1), (spread, 1)):
        round_trip(me, ep, ids=ids, hidden=1024, capacity="tight")
        me.synchronize()
        assert ep.info.slow_calls.window == slow


@on_nodes("2x2", worlds=ONE_CUDA, fresh={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
def test_decode_with_one_hardware_queue(me):
    """Megatron sets this. A kernel that waited for later work of its own process would hang."""
    for reduction in REDUCTIONS:
        ep = me.communicator(16, reduction=reduction)
        for halves in (False, True):
            layer = Layer(me, ep, halves, routing="distinct", layout="masked")
            for _ in range(3):
                layer.verify()
        assert ep.info.slow_calls.window == 0


def routed_once(me, ep, case):
    """For `like`. If each of hundreds of threads works out every route, that takes minutes."""
    routing = None
    if me.rank == 0:
        step = Step(me, ep, **case)
        routing = SimpleNamespace(
            ids=step.ids, weights=step.weights, routes=step.routes, capacities=step.capacities
        )
    else:
        me.seed()  # As that step does.
    return me.gather(routing)[0]


def small_shape(me):
    case = {"tokens": (3, 0, 6, 1, 2), "hidden": 24, "topk": 6}
    for reduction in REDUCTIONS:
        with me.communicator(
            2 * me.size, reduction=reduction, small_batch=4, window_bytes=4 * MIB, heap_bytes=MIB
        ) as ep:
            assert ep.network().connections == max(me.nodes)
            round_trip(me, ep, like=routed_once(me, ep, case), **case)


@on_nodes("8x8", worlds=["threads"])
def test_64_ranks_on_8_nodes(me):
    small_shape(me)


@pytest.mark.slow
@on_nodes("12x16", worlds=["threads"])
def test_192_ranks_on_12_nodes(me):
    small_shape(me)
