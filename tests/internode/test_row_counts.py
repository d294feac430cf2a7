"""The projection counts rows from the routing alone. The engine's own counters must agree."""

import numpy as np
import pytest
from row_counts import RowCounts
from support.worlds import on_nodes

EXPERTS, TOKENS, HIDDEN = 12, 200, 1024


@pytest.mark.parametrize("reduction", ["fast", "exact"])
@on_nodes("2x2", worlds=("threads",))
def test_counted_rows_are_those_that_the_engine_moves(me, reduction):
    ids = np.random.default_rng(0).random((me.size, TOKENS, EXPERTS)).argsort()[..., :4]
    ep = me.communicator(EXPERTS, reduction=reduction)
    near = np.equal(ep.nodes, ep.nodes[me.rank])

    def rows_so_far():
        ep.check()
        counted = ep.link_bytes()
        moved = np.add(counted.written, counted.read) / (4 * HIDDEN)
        return np.sum(me.gather([moved[near].sum(), moved[~near].sum()]), axis=0)

    got = ep.dispatch(np.ones((TOKENS, HIDDEN), np.float32), ids[me.rank])
    dispatched = rows_so_far()
    ep.combine(got.x, got.plan, weighted=False)
    counts = RowCounts(ids, EXPERTS, 2, "expert", reduction)
    for operation, moved in (("dispatch", dispatched), ("combine", rows_so_far() - dispatched)):
        assert moved[0] == counts.within_nodes(operation)
        assert moved[1] == pytest.approx(counts.crossing(operation), rel=0.05)  # With headers.
