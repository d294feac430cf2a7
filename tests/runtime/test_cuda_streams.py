"""Work is ordered on the caller's streams, with no host wait."""

import dataclasses

import pytest
from support.steps import Step
from support.worlds import ONE_CUDA, on_ranks

both_schedules = pytest.mark.parametrize("path", ["small", "direct"])


def stall(me, milliseconds=30):
    """Keep the current stream busy, so that anything not ordered after it runs too soon."""
    me.torch.cuda._sleep(int(milliseconds * 1.5e6))


def prepared(me, ep, count=1, **case):
    """Steps with their arguments. A first one has run, so no kernel's loading can hide a race."""
    steps = [Step(me, ep, **{"capacity": "worst"} | case) for _ in range(count + 1)]
    got = steps[0].dispatch()
    steps[0].combine(got.plan)
    got.x.clone().fill_(0)
    stall(me, 0.001)
    ready = [(step, step.dispatch_args(), step.combine_args()) for step in steps[1:]]
    me.synchronize()
    me.barrier()
    return ready


def produce_late(me, tensor):
    """`tensor` is NaN until a stalled stream puts its values back."""
    values = tensor.clone()
    tensor.fill_(float("nan"))
    stall(me)
    tensor.copy_(values)


@both_schedules
@on_ranks(2, worlds=ONE_CUDA)
def test_no_host_waits_with_a_capacity_or_a_plan(me, path):
    ep = me.communicator(4, path)
    [(step, routing, sums)] = prepared(me, ep)
    # Rank 0 gets through all its calls before rank 1 makes its first.
    if me.rank == 1:
        me.barrier()
    got = ep.dispatch(**routing)
    y = ep.combine(plan=got.plan, **sums)
    again = ep.dispatch(routing["x"], plan=got.plan)
    if me.rank == 0:
        me.barrier()
    step.verify_dispatch(got)
    step.verify_dispatch(again)
    step.verify_combine(y)


@pytest.mark.parametrize("path", ["small", "direct", "staged"])
@on_ranks(2, worlds=ONE_CUDA)
def test_slow_producer_on_a_side_stream(me, path):
    ep = me.communicator(4, path)
    [(step, routing, sums)] = prepared(me, ep, in_heap=True)
    with me.torch.cuda.stream(me.torch.cuda.Stream()):
        if me.rank == 0:
            produce_late(me, routing["x"])
        got = ep.dispatch(**routing)
        routing["x"].fill_(0)
        if me.rank == 1:
            produce_late(me, sums["x"])
        y = ep.combine(plan=got.plan, **sums)
        sums["x"].fill_(0)
        step.verify_dispatch(got)
        step.verify_combine(y)


@both_schedules
@on_ranks(2, worlds=ONE_CUDA)
def test_consecutive_calls_on_different_streams(me, path):
    ep = me.communicator(4, path)
    ready, results = prepared(me, ep, count=6), []
    streams = [me.torch.cuda.Stream() for _ in range(2)]
    for turn, (_, routing, sums) in enumerate(ready):
        with me.torch.cuda.stream(streams[turn % 2]):
            if turn % 3 == me.rank:
                stall(me, 10)
            got = ep.dispatch(**routing)
            results.append((got, ep.combine(plan=got.plan, **sums)))
    me.synchronize()
    for (step, _, _), (got, y) in zip(ready, results, strict=True):
        step.verify_dispatch(got)
        step.verify_combine(y)


@both_schedules
@on_ranks(2, worlds=ONE_CUDA)
def test_communication_stream_follows_producers_and_leads_consumers(me, path):
    ep = me.communicator(4, path)
    [(step, routing, sums)] = prepared(me, ep, in_heap=False)
    if me.rank == 0:
        produce_late(me, routing["x"])
    got = ep.dispatch_async(**routing).wait()
    seen = dataclasses.replace(got, x=got.x.clone())

    produced = me.torch.cuda.Event()
    with me.torch.cuda.stream(me.torch.cuda.Stream()):
        if me.rank == 1:
            produce_late(me, sums["x"])
        produced.record()
    y = ep.combine_async(plan=got.plan, after=produced, **sums).wait().clone()
    step.verify_dispatch(seen)
    step.verify_combine(y)


@on_ranks(2, worlds=ONE_CUDA)
def test_async_inputs_may_be_dropped_at_once(me):
    ep = me.communicator(4, "direct")
    [(step, routing, _)] = prepared(me, ep)
    if me.rank == 1:
        stall(me)
    shape = routing["x"].shape
    pending = ep.dispatch_async(**routing)
    routing.clear()
    # These would get the input's memory if torch thought that it was free.
    _ = [me.torch.zeros(shape, dtype=me.torch.bfloat16, device=me.device) for _ in range(8)]
    step.verify_dispatch(pending.wait())


@pytest.mark.parametrize("reader", ["same stream", "recorded stream", "any stream"])
@on_ranks(2, worlds=ONE_CUDA)
def test_peers_do_not_overwrite_a_freed_block_under_a_slow_reader(me, reader):
    cuda = me.torch.cuda
    ep = me.communicator(4, "direct")
    (first, routing, _), (second, next_routing, _) = prepared(me, ep, count=2)
    got = ep.dispatch(**routing)
    assert ep.in_heap(got.x)

    stream = cuda.current_stream() if reader == "same stream" else cuda.Stream()
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        if me.rank == 0:
            stall(me)
        copy = got.x.clone()
    if reader == "recorded stream":  # C++ code that tells torch's allocator is like "any stream".
        got.x.record_stream(stream)
    got.x = copy  # Frees the block.
    later = ep.dispatch(**next_routing)
    me.synchronize()
    first.verify_dispatch(got)
    second.verify_dispatch(later)


@on_ranks(1, worlds=ONE_CUDA)
def test_a_busy_stream_keeps_freed_memory_out_of_use_and_holds_up_nothing(me):
    torch, ep = me.torch, me.communicator(4, heap_bytes=2 << 20)
    block, other = ep.empty(2 << 20, torch.uint8).fill_(1), torch.cuda.Stream()
    stall(me, 0.001)
    me.synchronize()
    with torch.cuda.stream(other):
        stall(me, 500)
    del block
    assert not ep.in_heap(ep.empty(1, torch.uint8))
    torch.cuda.current_stream().synchronize()
    assert not other.query()
    other.synchronize()
    assert ep.in_heap(ep.empty(2 << 20, torch.uint8))


@on_ranks(2, worlds=ONE_CUDA)
def test_a_dispatch_that_waits_for_its_counts_gets_the_last_ones_memory(me):
    ep = me.communicator(4, "direct", heap_bytes=2 << 20)
    args = Step(me, ep, tokens=100, hidden=2048, routing="distinct").dispatch_args()
    for _ in range(5):
        stall(me, 5)
        assert ep.in_heap(ep.dispatch(**args).x)


@on_ranks(1, worlds=ONE_CUDA)
def test_a_block_freed_on_one_stream_and_taken_on_another(me):
    torch, ep = me.torch, me.communicator(4)
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            block = ep.empty(1 << 20, torch.int32).fill_(1)
            stall(me)
            copy = block.clone()
            del block
        with torch.cuda.stream(torch.cuda.Stream()):
            other = ep.empty(1 << 20, torch.int32).fill_(2)
        me.synchronize()
        assert (copy == 1).all()
        assert (other == 2).all()


@on_ranks(2, worlds=ONE_CUDA)
def test_deterministic_mode_fills_no_output_late(me):
    """In this mode torch fills new tensors with NaN, on the stream that allocates them."""
    ep = me.communicator(4, "mixed")
    [(step, routing, sums)] = prepared(me, ep)
    # The public switch also imports the compiler, which takes seconds.
    me.torch._C._set_deterministic_algorithms(True)
    try:
        results = []
        for _ in range(me.rounds(50)):
            stall(me, 2)
            got = ep.dispatch_async(**routing).wait()
            stall(me, 2)
            results.append((got, ep.combine_async(plan=got.plan, **sums).wait()))
    finally:
        me.torch._C._set_deterministic_algorithms(False)
    for got, y in results:
        step.verify_dispatch(got)
        step.verify_combine(y)
