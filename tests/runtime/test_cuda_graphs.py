"""Dispatch, experts and combine, captured in CUDA graphs."""

import random

import numpy as np
import pytest
from support.failures import raises
from support.graphs import Layer, capture
from support.rank import MIB
from support.steps import REDUCTIONS, Step, round_trip
from support.worlds import CUDA, ONE_CUDA, on_ranks


@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_ranks(4, worlds=CUDA)
def test_replays_in_random_order_with_prefill_between(me, reduction):
    ep = me.communicator(
        8, reduction=reduction, window_bytes=4 * MIB, heap_bytes=0 if me.rank == 3 else 256 * MIB
    )
    layers = [
        Layer(me, ep, tokens=1, layout="masked", hidden=512, quantize="fp8", scale_layout="column"),
        Layer(me, ep, tokens=16, layout="masked", halves=True),
        Layer(me, ep, tokens=128, alignment=8, in_heap=False),
        Layer(me, ep, tokens=(5, 0, 300, 40), layout="rank"),
        Layer(me, ep, tokens=4096, hidden=32, topk=2),
    ]
    shared = random.Random(me.seed())
    for _ in range(me.rounds(5)):
        for layer in shared.sample(layers, len(layers)):
            layer.verify(routing=shared.choice(("any", "skewed")))
            if shared.random() < 0.3:
                round_trip(me, ep, tokens=(500, 3, 200), hidden=256)
    ep.check()


@on_ranks(3, worlds=ONE_CUDA, or_more=True)
def test_replays_back_to_back_and_beside_eager_calls(me):
    """A rank may replay what its peers call eagerly, and no host keeps the ranks in step."""
    ep = me.communicator(2 * me.size)
    step = Step(me, ep, capacity="loose")
    routing, sums = step.dispatch_args(), step.combine_args()

    def run():
        got = ep.dispatch(**routing)
        return got, ep.combine(plan=got.plan, **sums)

    replay = capture(me, run)
    for turn in range(me.rounds(200)):
        got, y = run() if turn % me.size == me.rank else replay()
    step.verify_dispatch(got)
    step.verify_combine(y)
    ep.check()


@on_ranks(2, worlds=ONE_CUDA)
def test_captured_blocks_stay_pinned(me):
    ep = me.communicator(4, "direct", heap_bytes=32 * MIB)
    layer = Layer(me, ep, tokens=40)
    size = layer.added.numel()
    others = [ep.empty(size, me.torch.bfloat16).fill_(3) for _ in range(8)]
    layer.verify()
    assert all((tensor == 3).all() for tensor in others)


@on_ranks(3, worlds=ONE_CUDA)
def test_graphs_follow_the_placement_and_count_load(me):
    tables = [[0, 1, 2], [3, 4, 0], [5, 0, -1]], [[5, 4, 3], [5, 2, 1], [0, 1, 5]]
    ep = me.communicator(6)
    ep.set_placement(tables[0])
    layer = Layer(me, ep, layout="masked", placement=tables[0])
    for table in tables:
        ep.set_placement(table)
        ep.expert_load(reset=True)
        ids = np.concatenate(layer.verify(placement=table).ids)
        assert ep.expert_load().tolist() == np.bincount(ids[ids >= 0], minlength=6).tolist()


@on_ranks(3, worlds=ONE_CUDA, or_more=True)
def test_a_graph_survives_an_error(me):
    ep = me.communicator(2 * me.size)
    layer = Layer(me, ep)
    layer.load()
    if me.rank == 1:
        layer.routing["topk_idx"][5, 2] = 99
    for _ in range(2):
        got, y = layer.replay()
        assert not me.get(got.counts).any()
        assert np.isnan(me.get(y)).all()
    with raises("rank 1", "99"):
        ep.check()
    layer.verify()


@on_ranks(2, worlds=ONE_CUDA)
def test_capture_needs_a_capacity(me):
    ep = me.communicator(4)
    round_trip(me, ep)
    args = Step(me, ep).dispatch_args()
    args["x"].neg_()
    with me.torch.cuda.graph(me.torch.cuda.CUDAGraph()):
        args["x"].neg_()  # torch warns of an empty graph.
        with raises("capacity"):
            ep.dispatch(**args)
    round_trip(me, ep)
