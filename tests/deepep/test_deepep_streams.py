"""The drop-in's events, and the order of its work on CUDA streams."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
from support.deepep import low_latency_buffer, rejected, v1_buffer, v2_buffer, waited
from support.deepep_v1 import LowLatency, Normal
from support.deepep_v2 import Elastic
from support.worlds import ONE_CUDA, TORCH, on_ranks

both_versions = pytest.mark.parametrize("version", ["v1", "v2"])
ASYNC = {"v1": "async_finish", "v2": "async_with_compute_stream"}
# The first pass loads every kernel, which would otherwise wait for the GPU and hide a race.
WARM_THEN_SLOW = (0, 20)


def stall(me, milliseconds):
    """Keep the current stream busy, so that anything not ordered after it runs too soon."""
    if me.cuda:
        me.torch.cuda._sleep(int(milliseconds * 1.5e6) + 1)


def line_up(me):
    me.synchronize()
    me.barrier()


def tensors(me, args):
    return [value for value in args.values() if isinstance(value, me.torch.Tensor)]


def copies(me, results):
    """What a consumer on the current stream sees."""
    return tuple(part.clone() if isinstance(part, me.torch.Tensor) else part for part in results)


def hide(me, args):
    """Zero the inputs. Gives a function that puts them back after a stall."""
    pairs = [(tensor, tensor.clone()) for tensor in tensors(me, args)]
    for tensor, _ in pairs:
        tensor.zero_()

    def produce(milliseconds):
        stall(me, milliseconds)
        for tensor, values in pairs:
            tensor.copy_(values)

    return produce


class Call(NamedTuple):
    function: Callable
    args: dict
    check: Callable
    host_waits: bool = False


def make(me, version):
    # A short timeout, since a host that waits where it must not is found by one.
    options = {"timeout": me.timeout / 4} if me.cuda else {}
    return (v1_buffer if version == "v1" else v2_buffer)(me, "mixed", options)


def calls(me, buffer, version):
    """Each kind of call that takes the stream flags, with new inputs."""
    if version == "v1":
        step, fixed = Normal(me), Normal(me, worst=32)
        found = [Call(buffer.get_dispatch_layout, step.layout_args(), step.check_layout)]
    else:
        step, fixed, found = Elastic(me), Elastic(me, expand=True, sync=False), []
    handle = step.dispatch(buffer)
    return [
        *found,
        Call(buffer.dispatch, step.dispatch_args(), step.check_dispatch, host_waits=True),
        Call(buffer.dispatch, fixed.dispatch_args(), fixed.check_dispatch),
        Call(buffer.dispatch, step.cached_args(handle), step.check_cached),
        Call(
            buffer.combine,
            step.combine_args(handle, biases=1),
            lambda results: step.check_combine(results, biases=1),
        ),
    ]


def after(event, version):
    return {"previous_event": event, "allocate_on_comm_stream": 1, ASYNC[version]: 1}


@on_ranks(1, worlds=TORCH)
def test_event_objects(me):
    from deep_ep import Buffer, ElasticBuffer, EventHandle, EventOverlap

    assert isinstance(Buffer.capture(), EventOverlap)
    assert isinstance(Buffer.capture().event, EventHandle)
    assert isinstance(ElasticBuffer.capture(), EventHandle)
    with EventOverlap() as empty:
        assert (empty.event, empty.extra_tensors) == (None, None)
    with pytest.raises((AssertionError, RuntimeError)):
        empty.current_stream_wait()

    handle, extra, ran = EventHandle(), (me.torch.ones(1),), []
    handle.current_stream_wait()
    event = EventOverlap(handle, extra)
    assert event.extra_tensors is extra
    event.register_hook_after_wait(lambda: ran.append("first"))
    for _ in range(2):
        event.current_stream_wait()
        assert (ran, event.event) == (["first"], handle)
    event.current_stream_wait(release_handle=True)
    assert event.event is None

    event = EventOverlap(handle)
    event.register_hook_after_wait(lambda: ran.append("second"))
    assert event(release_handle=True) is event
    with event:
        assert ran == ["first"]
    assert (ran, event.event) == (["first", "second"], None)


@on_ranks(1, worlds=ONE_CUDA)
def test_events_record_on_one_stream_and_hold_another(me):
    from deep_ep import Buffer, EventHandle

    cuda, args = me.torch.cuda, {"x": me.torch.ones(64, device=me.device)}
    for delay in WARM_THEN_SLOW:
        for record in (EventHandle, Buffer.capture):
            produce = hide(me, args)
            me.synchronize()
            with cuda.stream(cuda.Stream()):
                produce(delay)
                event = record()
            event.current_stream_wait()
            assert me.get(args["x"]).all()


@both_versions
@on_ranks(2, worlds=TORCH)
def test_the_flags_and_the_events_that_they_give(me, version):
    from deep_ep import EventHandle, EventOverlap

    buffer, flag = make(me, version), ASYNC[version]
    for function, args, check, _ in calls(me, buffer, version):
        previous, allocate = {"previous_event": buffer.capture()}, {"allocate_on_comm_stream": 1}
        allowed = [{}, {flag: 1}, previous | allocate | {flag: 1}]
        if version == "v1":
            allowed += [previous, previous | {flag: 1}]
            refused = [allocate | previous, allocate | {flag: 1}]
        else:
            allowed += [allocate, allocate | previous, allocate | {flag: 1}]
            refused = [previous, previous | {flag: 1}]
        for flags in allowed:
            results = function(**args, **flags)
            assert isinstance(results[-1], EventOverlap)
            assert isinstance(results[-1].event, EventHandle if flag in flags else type(None))
            check(waited(results))
        for flags in refused:
            with rejected(buffer, "allocate_on_comm_stream"):
                function(**args, **flags)


@both_versions
@on_ranks(2, worlds=ONE_CUDA)
def test_a_slow_producer_and_a_quick_consumer(me, version):
    """Rank 0's inputs come late. So do rank 1's outputs, which it reads at once."""
    cuda, buffer = me.torch.cuda, make(me, version)
    main, side = cuda.Stream(), cuda.Stream()
    for delay in WARM_THEN_SLOW:
        for mode in ("blocking", "async", "after an event"):
            for function, args, check, _ in calls(me, buffer, version):
                produce = hide(me, args)
                line_up(me)
                with cuda.stream(side if mode == "after an event" else main):
                    produce(delay if me.rank == 0 else 0)
                    event = buffer.capture()
                flags = {"blocking": {}, "async": {ASYNC[version]: 1}}.get(mode)
                with cuda.stream(main):
                    flags = after(event, version) if flags is None else flags
                    seen = copies(me, waited(function(**args, **flags)))
                    for tensor in tensors(me, args):
                        tensor.zero_()
                me.synchronize()
                # V1's handle holds the mask that it was given.
                produce(0)
                check(seen)


@both_versions
@on_ranks(2, worlds=ONE_CUDA)
def test_a_previous_event_replaces_the_current_stream(me, version):
    cuda, buffer = me.torch.cuda, make(me, version)
    stream, found = cuda.Stream(), calls(me, buffer, version)
    for function, args, check, _ in found:
        overtook = []
        for delay in (0, 40, 40):
            line_up(me)
            with cuda.stream(stream):
                event = buffer.capture()
                stall(me, delay)
                results = function(**args, **after(event, version))
                buffer.get_comm_stream().synchronize()
                overtook.append(not stream.query())
                check(waited(results))
        assert any(me.gather(any(overtook[1:]))), f"{function.__name__} waited for the stream"


@both_versions
@on_ranks(2, worlds=ONE_CUDA)
def test_memory_is_not_reused_under_an_asynchronous_call(me, version):
    torch, buffer = me.torch, make(me, version)
    cuda, flag = torch.cuda, {ASYNC[version]: 1}

    def fill_the_freed(likes):
        """These would get the memory, if torch thought that it was free."""
        return [torch.full(s, 1, dtype=d, device=me.device) for s, d in likes for _ in range(4)]

    def shapes(values):
        return [(v.shape, v.dtype) for v in values if isinstance(v, torch.Tensor)]

    for delay in WARM_THEN_SLOW:
        for call, other in zip(*(calls(me, buffer, version) for _ in range(2)), strict=True):
            line_up(me)
            with cuda.stream(buffer.get_comm_stream()):
                stall(me, delay)
            likes = shapes(call.args.values())
            results = call.function(**call.args, **flag)
            call.args.clear()
            fillers = fill_the_freed(likes)
            # Outputs that nobody wants, too.
            fillers += fill_the_freed(shapes(other.function(**other.args, **flag)))
            call.check(waited(results))
            me.synchronize()
            assert all((me.get(filler) == 1).all() for filler in fillers)

        # A slow reader still has the outputs when the next call, which does not wait for it, runs.
        for call, other in zip(*(calls(me, buffer, version) for _ in range(2)), strict=True):
            line_up(me)
            flags = after(buffer.capture(), version)
            results = waited(call.function(**call.args, **flags))
            stall(me, delay)
            results = copies(me, results)
            other.check(waited(other.function(**other.args, **flags)))
            call.check(results)


@both_versions
@on_ranks(2, worlds=ONE_CUDA)
def test_no_host_waits_where_the_rows_are_known(me, version):
    buffer = make(me, version)
    for in_turn in (False, True):
        for function, args, check, host_waits in calls(me, buffer, version):
            if host_waits:
                continue
            line_up(me)
            if in_turn and me.rank == 1:
                me.barrier()
            results = function(**args)
            if in_turn and me.rank == 0:
                me.barrier()
            check(results)

    args = calls(me, buffer, version)[-1].args
    address = waited(buffer.combine(**args, **after(buffer.capture(), version)))[0].data_ptr()
    for segment in me.torch.cuda.memory_snapshot():
        if 0 <= address - segment["address"] < segment["total_size"]:
            assert segment["stream"] == buffer.get_comm_stream().cuda_stream


@on_ranks(2, worlds=ONE_CUDA)
def test_an_event_before_the_epilogue(me):
    cuda, buffer, step = me.torch.cuda, make(me, "v2"), Elastic(me)
    side = cuda.Stream()
    for delay in WARM_THEN_SLOW:
        args = step.dispatch_args()
        with cuda.stream(side):
            stall(me, delay)
            stalled, event = side.record_event(), buffer.capture()
        results = buffer.dispatch(**args, previous_event_before_epilogue=event)
        cuda.current_stream().synchronize()
        assert stalled.query()
        step.check_dispatch(results)

        args = step.combine_args(results[3], biases=1)
        produce = hide(me, {"bias": args["bias"]})
        line_up(me)
        with cuda.stream(side):
            produce(delay)
            event = buffer.capture()
        step.check_combine(buffer.combine(**args, previous_event_before_epilogue=event), biases=1)


@on_ranks(2, worlds=ONE_CUDA)
def test_low_latency_calls_follow_the_current_stream_and_hold_no_host(me):
    cuda, buffer = me.torch.cuda, low_latency_buffer(me, options={"timeout": me.timeout / 4})
    stream = cuda.Stream()
    for delay in WARM_THEN_SLOW:
        for flags in ({}, {"async_finish": True}, {"return_recv_hook": True}):
            step = LowLatency(me)
            args, routing, added = step.dispatch_args(), step.routing_args(), step.expert_rows()
            produce = hide(me, args | {"weights": routing["topk_weights"]})

            def finished(results, flags=flags):
                assert (results[-2].event is not None) == ("async_finish" in flags)
                with results[-2]:
                    if results[-1]:
                        results[-1]()
                return copies(me, results)

            line_up(me)
            # Rank 0's host gets through all its calls before rank 1 makes its first.
            if delay and me.rank == 1:
                me.barrier()
            with cuda.stream(stream):
                produce(delay if me.rank == 0 else 0)
                got = finished(buffer.low_latency_dispatch(**args, **flags))
                stall(me, delay if me.rank == 1 else 0)
                output = got[0] + added
                sums = finished(
                    buffer.low_latency_combine(output, **routing, handle=got[2], **flags)
                )
                output.zero_()
            if delay and me.rank == 0:
                me.barrier()
            me.synchronize()
            step.check_dispatch(got)
            step.check_combine(sums[0])
