"""`deep_ep.Buffer` with `enable_shrink`: ranks that are masked, late or dead."""

import contextlib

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
    buffer.low_latency_query_mask_buffer(status)
    same(me, status, np.isin(np.arange(me.size), ranks).astype(np.int32), "the mask")


@on_ranks(3, worlds=TORCH)
def test_a_masked_rank_sits_out_and_rejoins(me):
    buffer = low_latency_buffer(me, enable_shrink=True)
    assert buffer.enable_shrink
    assert_masked(me, buffer, [])
    for absent in (1, 0):
        step = LowLatency(me, masked=[absent], hidden=128)
        me.barrier()
        if me.rank != absent:
            buffer.low_latency_update_mask_buffer(absent, True)
            step.round_trip(buffer)
            buffer.clean_low_latency_buffer(step.most, step.hidden, step.experts)
            step.round_trip(buffer, hook=True, use_fp8=True)
            assert_masked(me, buffer, [absent])
        me.barrier()

        if absent:
            buffer.low_latency_update_mask_buffer(absent)
        else:
            buffer.get_local_buffer_tensor(me.torch.uint8, use_rdma_buffer=True).zero_()
            buffer.low_latency_clean_mask_buffer()
        LowLatency(me).round_trip(buffer)
        assert_masked(me, buffer, [])


@on_ranks(3, worlds=TORCH)
def test_a_mask_set_between_a_dispatch_and_its_combine(me):
    buffer, step = low_latency_buffer(me, enable_shrink=True), LowLatency(me, topk=5)
    args = step.combine_args(step.dispatch(buffer))
    me.barrier()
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
@on_layouts(3, "1", "2+1", worlds=TORCH, harms=False)
def test_a_rank_that_times_out_is_masked(me, call):
    buffer = low_latency_buffer(me, options={"timeout": 1.0}, enable_shrink=True)
    step = LowLatency(me, topk=5)
    me.barrier()
    sums = step.combine_args(step.dispatch(buffer))
    me.barrier()
    step.combine(buffer, sums)
    me.barrier()
    step.masked = [2]
    if me.rank != 2:
        step.dispatch(buffer) if call == "dispatch" else step.combine(buffer, sums)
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


@on_layouts(4, "1")
def test_a_loss_after_a_rejoin_that_one_rank_masks_first_leaves_one_group(me):
    buffer = low_latency_buffer(me, enable_shrink=True)
    whole, without_1, without_3 = (LowLatency(me, masked=ranks) for ranks in ([], [1], [3]))
    whole.round_trip(buffer)
    me.barrier()
    if me.rank != 1:
        buffer.low_latency_update_mask_buffer(1, True)
        without_1.round_trip(buffer)
    me.barrier()
    buffer.low_latency_clean_mask_buffer()
    whole.round_trip(buffer)
    me.barrier()
    if me.rank == 3:
        me.die()
    if me.rank == 0:
        buffer.low_latency_update_mask_buffer(3, True)
    without_3.round_trip(buffer)
    assert_masked(me, buffer, [3])
    me.barrier()


@on_layouts(3, "1", harms=False)
def test_a_rank_that_one_masks_and_another_waits_for_is_masked_by_both(me):
    buffer = low_latency_buffer(me, options={"timeout": 1.0}, enable_shrink=True)
    step = LowLatency(me, masked=[2])
    me.barrier()
    if me.rank == 0:
        buffer.low_latency_update_mask_buffer(2, True)
    if me.rank != 2:
        step.round_trip(buffer)
        assert_masked(me, buffer, [2])
    me.barrier()


@on_ranks(3, worlds=TORCH)
def test_masks_with_experts_that_the_ranks_do_not_divide(me):
    buffer, step = low_latency_buffer(me, enable_shrink=True), LowLatency(me, experts=5, masked=[0])
    if me.rank != 0:
        buffer.low_latency_update_mask_buffer(np.int64(0), True)
        step.round_trip(buffer)
    me.barrier()


@on_layouts(3, "1", "2+1", harms=False)
def test_a_rank_that_unmasks_too_early_is_not_lost(me):
    buffer = low_latency_buffer(me, options={"timeout": 1.0}, enable_shrink=True)
    step = LowLatency(me, masked=[2])
    me.barrier()
    if me.rank != 2:
        buffer.low_latency_update_mask_buffer(2, True)
        step.round_trip(buffer)
        if me.rank == 0:
            buffer.low_latency_clean_mask_buffer()
        step.round_trip(buffer)
        assert_masked(me, buffer, [2])
    me.barrier()


@pytest.mark.parametrize("operations", [False, True])
@on_layouts(3, "1", "2+1", harms=False)
def test_a_rejoin_takes_no_rows_from_a_call_that_was_given_up(me, operations):
    buffer, apart = low_latency_buffer(me, enable_shrink=True), LowLatency(me, masked=[2])
    if me.rank == 2:
        hook = buffer.low_latency_dispatch(**apart.dispatch_args(), return_recv_hook=True)[-1]
    me.barrier()
    if me.rank != 2:
        buffer.low_latency_update_mask_buffer(2, True)
        if operations:
            apart.round_trip(buffer)
    me.barrier()
    if me.rank == 2:
        with raises("rank 2 has been masked by the others", kind=ferry_ep.LeftOutError):
            hook()
    buffer.low_latency_clean_mask_buffer()
    LowLatency(me).round_trip(buffer)


@on_layouts(3, "1", "2+1", worlds=TORCH, harms=False)
def test_a_rank_that_wakes_to_find_itself_masked_raises_until_all_take_it_back(me):
    buffer = low_latency_buffer(me, options={"timeout": 1.0}, enable_shrink=True)
    whole, rest = LowLatency(me), LowLatency(me, masked=[2])

    def call():
        buffer.low_latency_dispatch(**whole.dispatch_args())
        me.synchronize()

    whole.round_trip(buffer)
    buffer.low_latency_clean_mask_buffer()  # This is no request to come back.
    me.barrier()
    if me.rank != 2:
        call()
        assert_masked(me, buffer, [2])
        rest.round_trip(buffer)
    me.barrier()
    for _ in range(2 * (me.rank == 2)):
        with raises("masked by the others", kind=ferry_ep.LeftOutError):
            call()
            call()  # On a GPU, only this one finds the error.
        assert_masked(me, buffer, [0, 1, 2])
    me.barrier()
    buffer.low_latency_clean_mask_buffer()
    whole.round_trip(buffer)


@on_layouts(2, "1", "1+1", harms=False)
def test_of_two_ranks_that_mask_each_other_only_one_goes_on(me):
    buffer = low_latency_buffer(me, enable_shrink=True)
    step, went_on = LowLatency(me, masked=[1 - me.rank]), False
    with contextlib.suppress(ferry_ep.LeftOutError):
        buffer.low_latency_update_mask_buffer(1 - me.rank, True)
        step.round_trip(buffer)
        went_on = True
    assert sum(me.gather(went_on)) == 1


@on_layouts(2, "1")
def test_a_rank_that_was_taken_back_can_outlive_the_others(me):
    buffer = low_latency_buffer(me, enable_shrink=True)
    apart, whole, alone = (LowLatency(me, masked=ranks) for ranks in ([1], [], [0]))
    if me.rank == 0:
        buffer.low_latency_update_mask_buffer(1, True)
        apart.round_trip(buffer)
    me.barrier()
    buffer.low_latency_clean_mask_buffer()
    whole.round_trip(buffer)
    me.barrier()
    if me.rank == 0:
        me.die()
    alone.round_trip(buffer)


@on_layouts(3, "1", harms=False)
def test_a_bad_handle_raises_at_once_on_all_that_are_not_masked(me):
    buffer, step = low_latency_buffer(me, enable_shrink=True), LowLatency(me, masked=[2])
    if me.rank != 2:
        buffer.low_latency_update_mask_buffer(2, True)
        args = step.combine_args(step.dispatch(buffer))
        with raises("rank 1", "handle"):
            buffer.low_latency_combine(**args | ({"handle": None} if me.rank else {}))
        step.combine(buffer, args)
    me.barrier()


@on_ranks(2, worlds=TORCH)
def test_a_variable_that_ferry_does_not_read_changes_no_setting(me):
    with me.environment("FERRY_MASKS", "1"):
        buffer = low_latency_buffer(me, enable_shrink=True)
    assert buffer.runtime.masked_ranks().tolist() == [0] * me.size


@on_ranks(3, worlds=TORCH)
def test_the_rank_to_mask_may_be_a_tensor(me):
    buffer = low_latency_buffer(me, enable_shrink=True)
    buffer.low_latency_update_mask_buffer(me.torch.tensor(2), True)
    if me.rank != 2:
        LowLatency(me, masked=(2,)).round_trip(buffer)
    me.barrier()
