"""Graphs beside things that their capture never saw."""

import ferry_ep
import pytest
from ferry_ep.frameworks import deferred_free
from support.failures import raises, sticks
from support.graphs import Layer
from support.steps import Step, round_trip
from support.worlds import ONE_CUDA, on_ranks


@pytest.mark.parametrize("halves", [False, True])
@on_ranks(2, worlds=ONE_CUDA)
def test_a_replay_between_the_halves_of_an_eager_call(me, halves):
    ep = me.communicator(4)
    layer = Layer(me, ep, halves=halves)
    for _ in range(3):  # The eager call takes each ticket in turn.
        step = Step(me, ep, capacity="worst")
        pending = ep.dispatch_send(**step.dispatch_args())
        layer.verify()
        step.verify_dispatch(pending.wait())
    ep.check()


@on_ranks(2, worlds=ONE_CUDA)
def test_a_replay_follows_a_call_on_the_communication_stream(me):
    torch = me.torch
    ep = me.communicator(4)
    layer = Layer(me, ep)
    step = Step(me, ep, tokens=400, capacity="worst")
    args = step.dispatch_args()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000 * me.rank)  # Unordered, only rank 1 would replay first.
        late = torch.cuda.current_stream().record_event()
    pending = ep.dispatch_async(**args, after=late)
    layer.verify()
    step.verify_dispatch(pending.wait())
    ep.check()


@on_ranks(2, worlds=ONE_CUDA)
def test_a_receive_half_replayed_without_its_send_is_an_error(me):
    torch = me.torch
    ep = me.communicator(4)
    step = Step(me, ep, capacity="worst")
    args = step.dispatch_args()
    send, receive = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(send):
        pending = ep.dispatch_send(**args)
    with torch.cuda.graph(receive):
        got = pending.wait()
    send.replay()
    receive.replay()
    step.verify_dispatch(got)
    receive.replay()
    assert not got.counts.any()
    with raises("send half"):
        ep.check()

    # Nor does a send half from before a recovery count.
    send.replay()
    with sticks(me, ep, "x"):
        ep.dispatch(**args | {"x": None})
    for _ in range(4):
        ep.dispatch(**args)
    receive.replay()
    assert not got.counts.any()
    with raises("send half"):
        ep.check()
    round_trip(me, ep)


@pytest.mark.parametrize(
    ("experts", "captured", "replayed"),
    [
        (6, [[0, 1, 2], [3, 4, 0], [5, 0, -1]], None),
        (7, None, [[0, 1, 2], [3, 4, 0], [5, 6, 1]]),  # The last rank held one expert, not three.
    ],
)
@on_ranks(3, worlds=ONE_CUDA)
def test_a_placement_that_changes_a_graphs_shapes_is_an_error(me, experts, captured, replayed):
    ep = me.communicator(experts)
    ep.set_placement(captured)
    layer = Layer(me, ep, placement=captured)
    ep.set_placement(replayed)
    got, y = layer.replay()
    assert not got.counts.any()
    assert y.isnan().all()
    with raises("Capture the graph again"):
        ep.check()
    round_trip(me, ep, placement=replayed)


@pytest.mark.parametrize("routing", ["any", "distinct"])
@on_ranks(2, worlds=ONE_CUDA)
def test_a_graph_of_a_partial_placement_has_no_bins_for_the_other_experts(me, routing):
    ep = me.communicator(4096)
    table = [[0, 1], [2, 3]]
    ep.set_placement(table, partial=True)
    layer = Layer(me, ep, placement=table, routing=routing)
    ep.set_placement(None)
    got, _ = layer.replay()
    assert not got.counts.any()
    with raises("Capture the graph again"):
        ep.check()


@pytest.mark.parametrize("routing", ["any", "distinct"])
@on_ranks(2, worlds=ONE_CUDA)
def test_a_graph_that_cannot_flag_a_dropped_slot_drops_none(me, routing):
    ep = me.communicator(4)
    layer = Layer(me, ep, routing=routing)
    ep.set_placement([[0, 1], [2, -1]], partial=True)
    assert layer.replay()[1].isnan().all()
    with raises("expert 3 now has no place", "Capture the graph again"):
        ep.check()


@on_ranks(2, worlds=ONE_CUDA)
def test_a_replay_after_close_gives_nothing_and_harms_nothing(me):
    ep = me.communicator(4)
    layer = Layer(me, ep)
    layer.verify()
    ep.close()
    other = me.communicator(4)
    got, y = layer.replay()
    assert not got.counts.any()
    assert y.isnan().all()
    round_trip(me, other)
    with pytest.raises(ferry_ep.UsageError, match="closed"):
        ep.check()


@pytest.mark.parametrize("closed", [False, True])
@on_ranks(1, worlds=ONE_CUDA)
def test_what_is_collected_during_a_capture_does_not_spoil_it(me, closed):
    torch = me.torch
    ep = ferry_ep.Communicator(ferry_ep.thread_group(1)[0], 4, heap_bytes=1 << 20)
    rows, count = ep.empty((4, 4), torch.float32), torch.zeros(1, device="cuda")
    if closed:
        ep.close()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del ep, rows
        count += 1
    graph.replay()
    assert count.item() == 1
    assert deferred_free._kept
    ferry_ep.Communicator(ferry_ep.thread_group(1)[0], 4, heap_bytes=0).close()
    assert not deferred_free._kept
