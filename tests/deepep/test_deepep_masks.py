"""`deep_ep.Buffer` with `enable_shrink`: ranks that are masked, late or dead."""

import contextlib
from pathlib import Path

import ferry_ep
import numpy as np
import pytest
from support.deepep import Members, low_latency_buffer, rejected, same
from support.deepep_v1 import LowLatency
from support.failures import raises
from support.folders import FolderStore, eventually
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


def leave(me, buffer, rank):
    """Whether this is the rank that now closes its buffer."""
    me.barrier()
    if me.rank == rank:
        buffer.destroy()
    me.barrier()
    return me.rank == rank


@on_layouts(4, "1")
def test_a_loss_after_a_rejoin_that_one_rank_masks_first_leaves_one_group(me):
    buffer = low_latency_buffer(me, enable_shrink=True)
    whole, without_1, without_3 = (LowLatency(me, masked=ranks) for ranks in ([], [1], [3]))
    whole.round_trip(buffer)
    if me.rank != 1:
        buffer.low_latency_update_mask_buffer(1, True)
        without_1.round_trip(buffer)
    buffer.low_latency_clean_mask_buffer()
    whole.round_trip(buffer)
    me.barrier()
    if me.rank == 3:
        me.die()
    if me.rank == 0:
        buffer.low_latency_update_mask_buffer(3, True)
    without_3.round_trip(buffer)
    assert_masked(me, buffer, [3])


@on_layouts(3, "1", harms=False)
def test_a_rank_that_one_masks_and_another_waits_for_is_masked_by_both(me):
    buffer = low_latency_buffer(me, options={"timeout": 1.5}, enable_shrink=True)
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


@on_ranks(3, worlds=["cpu"])
def test_a_query_and_a_call_find_the_same_loss(me):
    """As on a GPU, the failure has come before either."""
    buffer, step = low_latency_buffer(me, enable_shrink=True), LowLatency(me)
    step.round_trip(buffer)
    if leave(me, buffer, 2):
        return
    with raises(kind=ferry_ep.PeerError):
        buffer.runtime.dispatch(me.put(np.zeros((0, 1))), me.put(np.zeros((0, 1), np.int64)))
    if me.rank == 0:
        assert_masked(me, buffer, [2])
    step.masked = [2]
    step.round_trip(buffer)


class CrashError(Exception):
    pass


def meeting_in_folder(me, crashes=lambda key: False, **options):
    """A buffer whose meetings the test can see, and in which this rank may crash at a key."""

    class Store(FolderStore):
        def set(self, key, value):
            if crashes(key):
                super().set(f"crashed/{key}", value)
                raise CrashError
            super().set(key, value)

    group = Members(me)
    group.store = Store(me.folder)
    return low_latency_buffer(me, options=options, group=group, enable_shrink=True)


def wait_until_the_others_give_up(me):
    folder = Path(me.folder)
    assert eventually(lambda: len(list(folder.glob("*.here.*"))) == me.size - 1, me.timeout)


@on_layouts(4, "1", harms=False)
def test_a_rank_that_is_lost_while_the_others_regroup_is_masked_too(me):
    """Rank 2 comes to the meeting, and is lost before its first all-gather."""
    buffer = meeting_in_folder(me, lambda key: key.endswith("/1/2"))
    step = LowLatency(me, masked=[2, 3])
    if leave(me, buffer, 3):
        return
    if me.rank == 2:
        with pytest.raises(CrashError):
            step.dispatch(buffer)
    else:
        step.round_trip(buffer)
        assert_masked(me, buffer, [2, 3])


@pytest.mark.parametrize("small_batch", [128, 0])
@on_layouts(3, "1", harms=False)
def test_a_late_rank_that_reaches_the_meeting_is_kept(me, small_batch):
    """A small batch has all come, so the late rank ends its call and is one ahead of the others."""
    buffer, step = meeting_in_folder(me, timeout=1.5, small_batch=small_batch), LowLatency(me)
    me.barrier()
    if me.rank == 2:
        wait_until_the_others_give_up(me)
    if small_batch:
        with raises("different calls", kind=ferry_ep.PeerError):
            step.round_trip(buffer)
    step.round_trip(buffer)
    assert_masked(me, buffer, [])
    me.barrier()


@on_layouts(3, "1", harms=False)
def test_a_call_that_brings_a_new_mask_is_not_paired_with_an_earlier_one(me):
    buffer = meeting_in_folder(me, lambda key: me.rank == 2 and "/here/" in key, timeout=1.5)
    first, second = LowLatency(me), LowLatency(me)
    me.barrier()
    if me.rank == 2:
        with pytest.raises(CrashError):
            first.dispatch(buffer)
        return
    if me.rank == 1:
        wait_until_the_others_give_up(me)
        first.dispatch(buffer)
        buffer.low_latency_update_mask_buffer(2, True)
    with raises("different calls", kind=ferry_ep.PeerError):
        buffer.low_latency_dispatch(**(second if me.rank else first).dispatch_args())
    LowLatency(me, masked=[2]).round_trip(buffer)


@on_layouts(3, "1", harms=False)
def test_a_rank_that_unmasks_too_early_is_not_lost(me):
    buffer = low_latency_buffer(me, options={"timeout": 1.5}, enable_shrink=True)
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


@on_layouts(3, "1", harms=False)
def test_a_rejoin_takes_no_rows_from_a_call_that_was_given_up(me):
    buffer, apart = meeting_in_folder(me, timeout=1.5), LowLatency(me, masked=[2])
    if me.rank == 2:
        with raises("rank 2 has been masked by the others", kind=ferry_ep.LeftOutError):
            apart.dispatch(buffer)
    else:
        buffer.low_latency_update_mask_buffer(2, True)
        apart.round_trip(buffer)
    me.barrier()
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
            for _ in range(3):  # The first may find the rows of the call that the others gave up.
                call()
    me.barrier()
    buffer.low_latency_clean_mask_buffer()
    whole.round_trip(buffer)


@on_layouts(2, "1", harms=False)
def test_of_two_ranks_that_mask_each_other_only_one_goes_on(me):
    buffer = low_latency_buffer(me, enable_shrink=True)
    step, went_on = LowLatency(me, masked=[1 - me.rank]), False
    buffer.low_latency_update_mask_buffer(1 - me.rank, True)
    with contextlib.suppress(ferry_ep.LeftOutError):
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


@on_layouts(3, "1", worlds=["cuda-tma"], harms=False)
def test_all_that_follows_from_a_void_dispatch_is_void(me):
    buffer = low_latency_buffer(me, options={"timeout": 1.0}, enable_shrink=True)
    step = LowLatency(me, topk=5)
    me.barrier()
    sums = step.combine_args(step.dispatch(buffer))
    me.barrier()
    if me.rank != 2:
        _, counts, handle, _, hook = buffer.low_latency_dispatch(
            **step.dispatch_args(), return_recv_hook=True
        )
        hook()
        assert not me.get(counts).any()
        total = me.get(buffer.low_latency_combine(**sums | {"handle": handle})[0])
        ids = step.ids[me.rank]
        reached = ((ids >= 0) & (ids < 2 * step.share)).any(axis=1)
        assert reached.any()
        assert np.isnan(total[reached]).all()
    me.barrier()
