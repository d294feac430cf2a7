"""A communicator with masks goes on without ranks that die, stop or are cut off."""

import contextlib
import itertools
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ferry_ep
import numpy as np
import pytest
from ferry_ep import LeftOutError, PeerError, UsageError
from support.failures import raises
from support.graphs import capture, needs_torchs_cache
from support.mishaps import group_of, meet, on_layouts, set_link, stopped, without
from support.worlds import TORCH, on_ranks

TOKENS, HIDDEN = 8, 256
EVERYWHERE = ("cpu", "cuda-tma")


class Decode:
    """A layer whose sums show which ranks took part, and whose rows show where they came from.

    Every token goes to every rank's one expert, and expert r multiplies by 2 ** r.
    """

    def __init__(self, me, halves=False, layout="masked", **settings):
        torch, self.me, self.halves, self.layout = me.torch, me, halves, layout
        self.ep = me.communicator(me.size, **{"masks": True, "reduction": "exact"} | settings)
        self.x = me.put(np.ones((TOKENS, HIDDEN), np.float32))
        self.ids = me.put(np.tile(np.arange(me.size), (TOKENS, 1)))
        self.weights = torch.ones_like(self.ids, dtype=torch.float32)
        self.run = self.layer

    def dispatch(self, **options):
        options = {"layout": self.layout, "capacity": TOKENS * self.me.size} | options
        if self.halves:
            return self.ep.dispatch_send(self.x, self.ids, self.weights, **options).wait()
        return self.ep.dispatch(self.x, self.ids, self.weights, **options)

    def layer(self):
        ep, got = self.ep, self.dispatch()
        output = got.x * 2**self.me.rank
        y = (
            ep.combine_send(output, got.plan).wait()
            if self.halves
            else ep.combine(output, got.plan)
        )
        return got.x, got.counts, y, ep.masked_ranks()

    def step(self, number=0):
        """Runs the layer, checks it, and gives the ranks that it finds masked."""
        me = self.me
        self.x.fill_(1 + me.rank + me.size * (number % 1000))
        rows, counts, y, mask = (me.get(tensor) for tensor in self.run())
        masked = set(np.flatnonzero(mask).tolist())
        if me.rank in masked:
            raise LeftOutError("this rank's results are void")
        values = rows.reshape(-1, HIDDEN)[: counts[0]] - 1 - me.size * (number % 1000)
        sources = values[::TOKENS, 0].astype(int)
        assert np.array_equal(values, np.repeat(sources, TOKENS * HIDDEN).reshape(-1, HIDDEN))
        assert sources.tolist() == sorted(set(sources.tolist()))
        experts = y / me.get(self.x)
        assert (experts == int(experts[0, 0])).all()
        added = {rank for rank in range(me.size) if int(experts[0, 0]) >> rank & 1}
        # A rank may be lost between the two operations, or after both.
        assert set(without(me, *masked)) <= added <= set(sources.tolist()) <= set(range(me.size))
        self.added = added
        return masked

    def expect(self, *masked):
        assert self.step() == set(masked)
        assert self.added == set(without(self.me, *masked))


def decode_through_a_kill(me, victim, decode):
    """Gives the longest step's seconds."""
    decode.expect()
    me.barrier()
    if me.rank == victim:
        me.expect_to_die()
        delay = random.Random(me.seed()).uniform(0.01, 0.03)
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    longest = 0
    for number in itertools.count():
        start = time.monotonic()
        masked = decode.step(number)
        longest = max(longest, time.monotonic() - start)
        if masked:
            break
    # The others may have learned of the loss a step earlier or later.
    survivors = without(me, victim)
    last = number + 3 - number % 3 + 3
    store = group_of(me, survivors, "last").store
    last = int(store.compare_set("last step", b"", str(last).encode()))
    for later in range(number + 1, last):
        assert decode.step(later) == {victim}
    decode.expect(victim)
    meet(me, survivors, "done")
    return longest


@pytest.mark.parametrize(("victim", "halves"), [(0, True), (2, False)])
@on_layouts(3, "1", "2+1")
def test_survivors_go_on_with_right_sums_when_a_rank_is_killed(me, victim, halves):
    decode_through_a_kill(me, victim, Decode(me, halves))


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(6))
@pytest.mark.parametrize(("layout", "reduction"), [("masked", "exact"), ("expert", "fast")])
@on_layouts(4, "1", "2x2")
def test_kills_at_any_moment(me, layout, reduction, attempt):
    decode = Decode(me, attempt % 2 == 0, layout, reduction=reduction)
    decode_through_a_kill(me, attempt % me.size, decode)


@needs_torchs_cache
@pytest.mark.parametrize("victim", [0, 2])
@on_layouts(3, "1", "2+1", worlds=["cuda-tma"])
def test_old_graphs_go_on_when_a_rank_is_killed(me, victim):
    decode = Decode(me, halves=True)
    decode.run = capture(me, decode.layer)
    longest = decode_through_a_kill(me, victim, decode)
    print(f"rank {me.rank}: the longest step took {longest:.3f} s")


@needs_torchs_cache
@on_layouts(3, "1", "2+1", worlds=["cuda-tma"], harms=False)
def test_old_graphs_follow_a_rank_out_and_back(me):
    decode = Decode(me, halves=True)
    decode.run = capture(me, decode.layer)
    for absent in (0, 2):
        decode.expect()
        me.barrier()
        if me.rank != absent:
            decode.ep.mask(absent)
            for _ in range(5):
                decode.expect(absent)
        me.barrier()
        if me.rank == absent:
            _, counts, y, mask = (me.get(tensor) for tensor in decode.run())
            assert (counts.sum(), np.isnan(y).all(), mask.all()) == (0, True, True)
        decode.ep.unmask(absent)
    decode.expect()
    me.barrier()


@pytest.mark.parametrize(("layout", "reduction"), [("masked", "exact"), ("expert", "fast")])
@on_layouts(4, "1", "2x2", worlds=EVERYWHERE, harms=False)
def test_two_ranks_come_back_together(me, layout, reduction):
    decode = Decode(me, layout=layout, reduction=reduction)
    for absent in ((0, 3), (1, 2), (0, 1)):
        decode.expect()
        me.barrier()
        if me.rank not in absent:
            for rank in absent:
                decode.ep.mask(rank)
            for _ in range(3):  # Each buffer is used without them.
                decode.expect(*absent)
        me.barrier()
        decode.ep.unmask(*absent)
    decode.expect()
    decode.ep.check()


@on_layouts(3, "1", "2+1")
def test_a_stopped_rank_is_masked_and_can_come_back(me):
    decode = Decode(me, timeout=1.0)
    decode.expect()
    with stopped(me, 0):
        if me.rank != 0:
            decode.expect(0)
            decode.expect(0)
    me.barrier()
    if me.rank == 0:
        with raises("rank 0 has been masked by the others", kind=LeftOutError):
            for _ in range(2):  # Between nodes, it may yet receive the call that the others began.
                decode.dispatch()
    decode.ep.unmask(0)
    decode.expect()
    me.barrier()


@pytest.mark.slow
@on_layouts(2, "1")
def test_a_rank_that_stops_within_a_call_is_not_passed_over(me):
    """It could still write to the cells that later operations use."""
    decode = Decode(me, timeout=1.0)
    pid = me.gather(os.getpid())[1]
    if me.rank == 1:
        with raises(kind=PeerError):
            decode.dispatch()
    else:
        time.sleep(0.2)
        os.kill(pid, signal.SIGSTOP)
        try:
            with raises("rank 1", "stopped in the middle of a call", kind=PeerError):
                decode.ep.mask(1)
                decode.dispatch()
        finally:
            os.kill(pid, signal.SIGCONT)
    me.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("cut", [0, 2])
@on_layouts(3, "1+1+1", netns=True)
def test_only_the_majority_goes_on_when_the_network_splits(me, cut):
    decode = Decode(me, timeout=1.0)
    decode.expect()
    meet(me, range(me.size), "whole")
    if me.rank != cut:
        meet(me, range(me.size), "cut")
        decode.expect(cut)
        meet(me, range(me.size), "over")
        return
    set_link(me, "down")
    try:
        meet(me, range(me.size), "cut")
        with raises("no majority", kind=LeftOutError):
            decode.step()
        meet(me, range(me.size), "over")
    finally:
        set_link(me, "up")


def tcp_sockets():
    """This process's connected TCP sockets, by descriptor."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_INET, 0) as each:
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                found.add((fd, each.getpeername()))
    return found


@on_layouts(4, "2x2", netns=False)
def test_a_rank_whose_connections_are_reset_takes_no_other_with_it(me):
    """To each side it looks as if the other had died."""
    others = tcp_sockets()
    decode = Decode(me)
    decode.expect()
    me.barrier()
    for fd, _ in tcp_sockets() - others if me.rank == 0 else ():
        with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_INET, 0) as each:
            each.shutdown(socket.SHUT_RDWR)
    me.barrier()
    for number in range(4 * (me.rank != 0)):
        time.sleep(0.05 * (number == me.rank))  # Each is waited for in turn.
        decode.expect(0)
    me.barrier()


@on_layouts(4, "1", harms=False)
def test_a_rank_that_leaves_while_another_comes_back(me):
    decode = Decode(me)
    if me.rank == 0:
        decode.ep.mask(3)
    me.barrier()
    if me.rank == 1:
        decode.ep.close()
    else:
        time.sleep(0.3 * (me.rank == 2))  # Rank 0 has accused rank 1 before this one unmasks.
        decode.ep.unmask(3)
        decode.expect(1)
    me.barrier()


@pytest.mark.parametrize(("accuser", "masked", "times"), [(0, [2], 1), (0, [2], 2), (2, [0, 1], 1)])
@on_layouts(4, "1", "2+2")
def test_a_rank_that_missed_an_accusation_joins_the_welcome(me, accuser, masked, times):
    """Rank 3 stands still until the masked ranks are waiting to return."""
    decode, others = Decode(me), without(me, 3)
    with ThreadPoolExecutor(1) as pool, stopped(me, 3):
        if me.rank == 3:
            time.sleep(0.2)  # For the news to cross between nodes.
            decode.ep.unmask(*masked)
        else:
            for turn in range(times):
                for rank in masked if me.rank == accuser else ():
                    decode.ep.mask(rank)
                meet(me, others, f"masked {turn}")
                decode.ep.unmask(*masked)
                meet(me, others, f"unmasked {turn}")
        step = pool.submit(decode.expect)
        time.sleep(0.2)
    step.result()


@pytest.mark.slow
@on_layouts(2, "1+1", netns=True)
def test_a_split_just_after_a_welcome_leaves_one_group(me):
    decode, went_on = Decode(me, timeout=1.0), False
    if me.rank == 1:
        decode.ep.mask(0)
    meet(me, range(2), "masked")
    decode.ep.unmask(0)
    time.sleep(0.3)
    if me.rank == 0:
        set_link(me, "down")
    meet(me, range(2), "cut")
    with contextlib.suppress(LeftOutError):
        decode.expect(1 - me.rank)
        went_on = True
    outcomes = group_of(me, range(2), "over").all_gather(bytes([went_on]))
    if me.rank == 0:
        set_link(me, "up")
    assert outcomes.count(b"\1") == 1


@on_ranks(3, worlds=TORCH)
def test_the_others_sleep_and_wake_without_a_masked_rank(me):
    decode = Decode(me)
    if me.rank != 1:
        decode.ep.mask(1)
        decode.ep.sleep()
        decode.ep.wake()
        decode.ep.unmask(1)  # It has missed the new memory, so it stays out.
        decode.expect(1)
    me.barrier()


@on_layouts(3, "1", "2+1")
def test_a_rank_that_sent_and_died_before_a_sleep_is_masked_after_it(me):
    decode = Decode(me)
    decode.expect()
    me.barrier()
    if me.rank == 0:
        options = {"layout": "masked", "capacity": TOKENS * me.size}
        _pending = decode.ep.dispatch_send(decode.x, decode.ids, decode.weights, **options)
        time.sleep(0.1)  # For its proxy.
        me.die()
    decode.ep.sleep()
    decode.ep.wake()
    decode.expect(0)
    meet(me, without(me, 0), "done")


@on_ranks(3, worlds=TORCH)
def test_a_rank_may_be_masked_during_a_sleep_but_not_unmasked(me):
    decode = Decode(me)
    decode.ep.sleep()
    with raises("asleep"):
        decode.ep.unmask(1)
    if me.rank != 1:
        decode.ep.mask(1)
        decode.ep.wake()
        decode.expect(1)
    me.barrier()
    if me.rank == 1:
        with raises(kind=LeftOutError):
            decode.ep.wake()
            decode.ep.check()  # The news of its mask may come only now.
    me.barrier()


@pytest.mark.parametrize("call", ["large", "rank layout", "plan"])
@on_ranks(3, worlds=TORCH)
def test_a_call_that_needs_every_rank_raises_and_the_rest_recover(me, call):
    decode = Decode(me, small_batch=TOKENS)
    ep, plan = decode.ep, decode.dispatch().plan
    me.synchronize()
    me.barrier()
    if me.rank != 1:
        ep.mask(1)
        with raises("rank 1 is masked, and this call needs every rank", kind=PeerError):
            if call == "large":
                ep.dispatch(decode.x.repeat(2, 1), decode.ids.repeat(2, 1))
            elif call == "plan":
                ep.dispatch(decode.x, plan=plan)
            else:
                decode.dispatch(layout="rank")
            me.synchronize()
            decode.dispatch()
        assert me.get(ep.masked_ranks()).all()
        assert ep.recover(at=me.rank) == 0
        decode.expect(1)
    me.barrier()
    ep.unmask(1)
    decode.expect()
    assert ep.dispatch(decode.x.repeat(2, 1), decode.ids.repeat(2, 1)).counts[0] == 6 * TOKENS
    ep.check()


@pytest.mark.parametrize("call", ["dispatch", "combine"])
@on_ranks(2, worlds=["cpu"])
def test_a_plan_from_before_a_return_is_refused(me, call):
    decode = Decode(me)
    got = decode.dispatch()
    me.barrier()
    if me.rank == 0:
        decode.ep.mask(1)
    me.barrier()
    decode.ep.unmask(1)
    with raises("rank 1 passed a plan from before it was unmasked", kind=UsageError):
        getattr(decode.ep, call)(decode.x if call == "dispatch" else got.x, plan=got.plan)


@on_ranks(2, worlds=["cpu"])
def test_bad_mask_calls_name_their_cause(me):
    with raises("masks is", "the same on every rank", kind=UsageError):
        me.communicator(2, masks=me.rank == 0)
    plain, ep = me.communicator(2), me.communicator(2, masks=True)
    for call, cause in (
        (lambda: plain.mask(0), "masks=True"),
        (plain.masked_ranks, "masks=True"),
        (lambda: ep.mask(me.rank), "cannot mask itself"),
        (lambda: ep.mask(2), "rank is 2"),
        (lambda: ep.unmask(0, "1"), "rank is '1'"),
        (lambda: ep.masked_ranks(me.torch.zeros(3, dtype=me.torch.int32)), r"int32 \[2\]"),
    ):
        with raises(cause, kind=ferry_ep.UsageError):
            call()
    ep.check()
