"""Between nodes on CUDA: graphs replay with no host, and a wait for the network holds no SM."""

import random
import time

import pytest
from support.graphs import Layer
from support.kernels import kernels_of_rank_0
from support.rank import MIB
from support.steps import REDUCTIONS, Step, round_trip
from support.worlds import CUDA, ONE_CUDA, on_nodes


@pytest.mark.parametrize("reduction", REDUCTIONS)
@on_nodes("2x2", "1+2+1", worlds=CUDA)
def test_graphs_replay_across_nodes(me, reduction):
    """The last layer wraps the link's rings several times in each replay."""
    ep = me.communicator(8, reduction=reduction, window_bytes=2 * MIB)
    layers = [
        Layer(me, ep, tokens=4, layout="masked", hidden=512, quantize="fp8"),
        Layer(me, ep, tokens=(16, 0, 9), layout="rank", halves=True, in_heap=False),
        Layer(me, ep, tokens=(900, 3), hidden=256, topk=2),
    ]
    shared = random.Random(me.seed())
    for _ in range(me.rounds(3)):
        for layer in shared.sample(layers, len(layers)):
            for _ in range(shared.randrange(8)):
                layer.replay()
            layer.verify(routing=shared.choice(("any", "skewed")))
        round_trip(me, ep, tokens=(200, 3))
    ep.check()


@on_nodes("2x2", worlds=ONE_CUDA, fresh={})
def test_no_kernel_is_resident_while_a_remote_node_is_late(me):
    """Node 0 waits `late` for every large batch, so a kernel that did would last as long."""
    late, work = 0.6, []
    for path in ("staged", "direct"):
        ep = me.communicator(8, path)
        step = Step(me, ep, tokens=64, routing="distinct", capacity="worst")
        step.combine(step.dispatch().plan)
        work.append((step, step.dispatch_args(), step.combine_args()))

    def with_node_1_late(call, **args):
        me.barrier()
        time.sleep(late * me.node)
        start = time.monotonic()
        result = call(**args)
        me.synchronize()
        assert me.node == 1 or time.monotonic() - start > late / 2, "the stream did not wait"
        return result

    results = []
    with kernels_of_rank_0(me) as kernels:
        for step, routing, sums in work:
            got = with_node_1_late(step.ep.dispatch, **routing)
            results.append((step, got, with_node_1_late(step.ep.combine, plan=got.plan, **sums)))
    for step, got, y in results:
        step.verify_dispatch(got)
        step.verify_combine(y)
    if me.rank == 0:
        assert len(kernels) >= 2 * len(work), f"the trace has {len(kernels)} of Ferry's kernels"
        longest = max(kernels, key=lambda kernel: kernel["dur"])
        assert longest["dur"] < 1e6 * late / 2, f"{longest['name']} ran for {longest['dur']} µs"
