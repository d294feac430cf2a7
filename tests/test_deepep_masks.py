"""`deep_ep.Buffer` with `enable_shrink`: ranks that are masked, late or dead."""

import ferry_ep
import numpy as np
import pytest
from support.deepep import low_latency_buffer, rejected, same
from support.deepep_v1 import LowLatency
from support.failures import raises
from support.mishaps import on_layouts
from support.worlds import TORCH, on_ranks


def assert_masked(me, buffer, ranks):
    status = me.put(np.full(me.size, 7, np.int32))
    me.synchronize()
    buffer.low_latency_query_mask_buffer(status)
    same(me, status, np.isin(np.arange(me.size), ranks).astype(np.int32), "the mask")


@on_ranks(3, worlds=TORCH)
def test_a_masked_rank_sits_out_and_rejoins(me):
    buffer = low_latency_buffer(me, enable_shrink=True)
    assert buffer.enable_shrink
    assert_masked(me, buffer, [])
    for absent in (1, 0):
        step = LowLatency(me, masked=[absent], hidden=128)
        if me.rank != absent:
            buffer.low_latency_update_mask_buffer(absent, True)
            step.round_trip(buffer)
            buffer.clean_low_latency_buffer(step.most, step.hidden, step.experts)
            step.round_trip(buffer, hook=True, use_fp8=True)
        assert_masked(me, buffer, [] if me.rank == absent else [absent])
        me.barrier()

        if absent:
            buffer.low_latency_update_mask_buffer(absent)
        else:
            buffer.get_local_buffer_tensor(me.torch.uint8, use_rdma_buffer=True).zero_()
            buffer.low_latency_clean_mask_buffer()
        assert_masked(me, buffer, [])
        LowLatency(me).round_trip(buffer)


@on_ranks(3, worlds=TORCH)
def test_a_mask_set_between_a_dispatch_and_its_combine(me):
    buffer, step = low_latency_buffer(me, enable_shrink=True), LowLatency(me, topk=5)
    args = step.combine_args(step.dispatch(buffer))
    step.masked = [1]
    if me.rank != 1:
        buffer.low_latency_update_mask_buffer(rank_to_mask=1, mask=True)
        step.combine(buffer, args)
        step.round_trip(buffer)
    me.barrier()


@on_layouts(5, "1", "2x2")
def test_ranks_that_die_are_masked_by_the_call_that_misses_them(me):
    buffer = low_latency_buffer(me, enable_shrink=True)
    step = LowLatency(me, topk=6, masked=[])

    def lose(rank):
        me.barrier()
        if me.rank == rank:
            me.die()
        step.masked.append(rank)

    step.round_trip(buffer)
    lose(1)
    args = step.combine_args(step.dispatch(buffer, hook=True))
    assert_masked(me, buffer, [1])
    lose(4)
    step.combine(buffer, args)
    assert_masked(me, buffer, [1, 4])
    lose(0)
    buffer.clean_low_latency_buffer(step.most, step.hidden, step.experts)
    assert_masked(me, buffer, [0, 1, 4])
    step.round_trip(buffer)


@pytest.mark.parametrize("call", ["dispatch", "combine"])
@on_layouts(3, "1", worlds=TORCH, harms=False)
def test_a_rank_that_times_out_is_masked(me, call):
    """On CUDA no host waits, so the call that loses the rank is void and the next one works."""
    buffer = low_latency_buffer(me, options={"timeout": 1.0}, enable_shrink=True)
    step = LowLatency(me, topk=5)
    me.barrier()
    sums = step.combine_args(step.dispatch(buffer))
    me.barrier()
    step.combine(buffer, sums)
    me.barrier()
    step.masked = [2]
    if me.rank != 2:
        if not me.cuda:
            step.dispatch(buffer) if call == "dispatch" else step.combine(buffer, sums)
        elif call == "dispatch":
            assert not me.get(buffer.low_latency_dispatch(**step.dispatch_args())[1]).any()
        else:
            assert np.isnan(me.get(buffer.low_latency_combine(**sums)[0])).all()
        assert_masked(me, buffer, [2])
        step.round_trip(buffer)
    me.barrier()


@on_layouts(2, "1")
def test_without_shrink_there_is_no_mask_and_a_lost_rank_is_an_error(me):
    buffer, step = low_latency_buffer(me), LowLatency(me)
    status = me.put(np.zeros(me.size, np.int32))
    for call in (
        lambda: buffer.low_latency_update_mask_buffer(1, True),
        lambda: buffer.low_latency_query_mask_buffer(status),
        buffer.low_latency_clean_mask_buffer,
    ):
        with rejected(buffer, "enable_shrink"):
            call()
    step.round_trip(buffer)
    me.barrier()
    if me.rank == 1:
        me.die()
    with raises("rank 1", kind=ferry_ep.PeerError):
        step.dispatch(buffer)
