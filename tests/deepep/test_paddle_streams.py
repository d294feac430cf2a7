"""Paddle's variant is ordered on its group's stream. torch stands in, with a stream of its own."""

from types import SimpleNamespace

import numpy as np
from ferry_ep import reference
from support.data import assert_same
from support.steps import Step
from support.worlds import ONE_CUDA, on_ranks

PAUSE = 100_000_000  # Cycles.


@on_ranks(2, worlds=ONE_CUDA)
def test_it_runs_on_the_stream_that_it_is_given(me):
    from ferry_ep.compat import paddle as deep_ep

    torch = me.torch
    stream = torch.cuda.Stream()
    group = SimpleNamespace(rank=me.rank, size=me.size, all_gather=me.gather, id=7)
    options = {"heap_bytes": 0, "timeout": me.timeout}
    buffer = deep_ep.Buffer(group, device=me.device, options=options, stream=stream)
    assert buffer.get_comm_stream() is stream

    # The first round loads every kernel. Then the producer is slow, and then the group's stream.
    for slow in (None, torch.cuda.current_stream(), stream):
        step = Step(me, buffer.runtime, layout="rank", experts=8, tokens=(200, 30))
        source, ids, weights = (me.put(part[me.rank]) for part in (step.x, step.ids, step.weights))
        per_rank, _, per_expert, to_ranks, _ = buffer.get_dispatch_layout(ids, 8)
        rows, *_, handle, _ = buffer.dispatch(
            source, None, per_rank, None, to_ranks, per_expert, ids, weights
        )
        late = torch.zeros_like(rows)
        me.synchronize()
        with torch.cuda.stream(slow):
            torch.cuda._sleep(PAUSE if slow else 1)
            late.copy_(rows)
        ready = deep_ep.get_event_from_calc_stream(7)
        total, _, _ = buffer.combine(late, handle, None, None, ready, True, True)
        # As PaddleFleet does: it ignores the call's own event.
        deep_ep.get_event_from_comm_stream(7).calc_stream_wait(7)
        seen = total.clone()
        arrived = [reference.dispatch(step.x, route) for route in step.routes]
        want = reference.combine(arrived, step.routes, me.rank)
        assert_same(me.get(seen), want, "the sums")

        mark = me.put(np.zeros(1, np.int32))
        other = torch.cuda.Stream()
        me.synchronize()
        with torch.cuda.stream(other):
            torch.cuda._sleep(PAUSE)
            mark.fill_(1)
        deep_ep.get_event_from_custom_stream(other).comm_stream_wait(7)
        with torch.cuda.stream(stream):
            assert mark.item() == 1
    buffer.runtime.close()
