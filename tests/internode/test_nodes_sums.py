"""What the bits of a sum may depend on once the group spans nodes."""

import numpy as np
from ferry_ep import reference
from support.data import FLOATS, assert_same
from support.rank import MIB
from support.steps import Step
from support.topologies import USUAL
from support.worlds import on_nodes


def through(me, ep, step):
    """The rows that arrive and the sums, with the step's inputs on this communicator."""
    step.ep = ep
    got = ep.dispatch(**step.dispatch_args())
    y = ep.combine(plan=got.plan, **step.combine_args())
    return me.get(got.x)[step.route.defined], me.get(y)


@on_nodes(*USUAL, netns=False)
def test_exact_gives_the_bits_of_one_node(me):
    experts, options = 4 * me.size, {"reduction": "exact", "window_bytes": me.window(MIB)}
    together = me.communicator(experts, node_id="all", **options)
    assert together.nodes == (0,) * me.size
    apart = me.communicator(experts, "mixed", **options)
    for dtype, tokens, layout in zip(
        FLOATS, ((8, 0, 5), (300, 2, 40), 20), ("expert", "expert", "masked"), strict=True
    ):
        step = Step(
            me, apart, tokens=tokens, topk=8, hidden=136, sum_dtype=dtype, layout=layout, biases=1
        )
        results = [through(me, ep, step) for ep in (apart, together)]
        for what, got, want in zip(("x", "the sum"), *results, strict=True):
            assert_same(got, want, what)
        step.verify_combine(me.put(results[0][1]))


@on_nodes(*USUAL)
def test_fast_gives_the_references_bits_on_every_schedule(me):
    """The batch is small for the first, takes one chunk in the second, and rounds in the others."""
    tiny = me.window(MIB // 8)
    eps = [
        me.communicator(2 * me.size, **options)
        for options in (
            {},
            {"path": "direct", "num_sms": 2},
            {"path": "staged", "window_bytes": tiny, "num_sms": 3},
            {"path": "mixed", "window_bytes": tiny, "max_in_flight": 1},
        )
    ]
    for layout in ("expert", "rank"):
        step = Step(me, eps[0], tokens=(100, 7, 0, 60), hidden=264, topk=8, layout=layout, biases=1)
        sums = [through(me, ep, step)[1] for ep in eps]
        step.verify_combine(me.put(sums[0]))
        for y in sums[1:]:
            assert_same(y, sums[0], "the sum")

        # These inputs can tell the orders apart, unless each node's sum is one rank's.
        flat = reference.combine(step.expert_rows, step.routes, me.rank, bias=step.biases)
        differs = any(me.gather(not np.array_equal(flat, sums[0])))
        assert differs == (len(set(me.nodes)) < me.size)


@on_nodes("2x2")
def test_the_order_of_fast_by_hand(me):
    """In bf16 256 + 1 is a tie, which goes to 256, and 258 is exact."""
    ep = me.communicator(4)
    ids = np.int32([[0, 1, 2], [0, 2, 3], [2, 3, 0], [2, 0, 1]])
    terms = np.float32(4 * [[256, 1, 1]])
    got = ep.dispatch(me.put(np.ones((4, 8), "bfloat16")), me.put(ids), me.put(terms))
    want = np.array([256, 258, 256, 258], "bfloat16")[:, None].repeat(8, axis=1)
    assert_same(me.get(ep.combine(got.x, got.plan)), want, "the sum")
