"""Kill, stop or cut off a rank at a random moment.

No survivor may hang or crash, whatever a call returns must be right, and the survivors must be
able to go on. The test's name seeds the choices; timing does the rest.
"""

import itertools
import mmap
import os
import random
import resource
import signal
import tempfile
import threading
import time

import ferry_ep
import pytest
from ferry_ep import PeerError
from support.failures import assert_says, raises
from support.mishaps import (
    DEAD,
    among,
    carry_on,
    default_table,
    group_of,
    meet,
    on_layouts,
    set_link,
    without,
)
from support.rank import PATHS, path_options
from support.steps import LAYOUTS, REDUCTIONS, Step, round_trip

EXPERTS = 8
PHASES = (
    "dispatch",
    "combine",
    "dispatch_send",
    "dispatch wait",
    "combine_send",
    "combine wait",
    "check",
)
MOMENTS = ("set-up", *PHASES)


class Trial:
    def __init__(self, me, mishap, moment):
        self.me, self.mishap, self.moment = me, mishap, moment
        self.random = shared = random.Random(me.seed())
        self.victim = me.size - 1 if mishap == "cut" else shared.randrange(me.size)
        self.survivors = without(me, self.victim)
        self.path, self.reduction = shared.choice(PATHS), shared.choice(REDUCTIONS)
        self.fraction, self.turn = shared.random(), shared.randint(1, 3)
        # Only the death of a rank that has joined is noticed without a timeout.
        self.named_at_once = mishap == "kill" and moment != "set-up"
        self.timeout = me.timeout * (4 if self.named_at_once else 1 / 8)
        self.pid = me.gather(os.getpid())[self.victim]
        self.timer = None

    def arm(self, seconds):
        """On the victim, have the mishap strike at some point in the next so many seconds."""
        if self.me.rank != self.victim or self.timer:
            return
        if self.mishap == "cut":
            blow = set_link, (self.me, "down")
        else:
            self.me.expect_to_die()
            blow = os.kill, (self.pid, signal.SIGKILL if self.mishap == "kill" else signal.SIGSTOP)
        self.timer = threading.Timer(self.fraction * seconds, *blow)
        self.timer.start()

    def create(self, ranks, name, timeout, **hooks):
        options = path_options(self.path, self.me.rank) | {"reduction": self.reduction}
        group = group_of(self.me, ranks, name, timeout, **hooks)
        return ferry_ep.Communicator(
            group, EXPERTS, "cpu", timeout=timeout, **{"num_sms": 1} | options
        )

    def join(self):
        def after(gather):
            if self.moment == "set-up" and gather == (self.turn if self.me.spans else 1):
                self.arm(0.005)

        self.me.barrier()
        return self.create(range(self.me.size), "job", self.timeout, after=after)

    def work(self, ep):
        """Go round until an operation fails. Consecutive rounds carry different rows."""
        tokens = (100, 3, 60) if self.path == "small" else (300, 3, 500)
        steps = [
            Step(self.me, ep, tokens=tokens, hidden=256, layout=layout, in_heap=False)
            for layout in self.random.sample(LAYOUTS, 3)
        ]
        took = {}

        def run(phase, call, **args):
            if phase == self.moment and turn == self.turn:
                self.arm(took[phase])
            start = time.monotonic()
            result = call(**args)
            took[phase] = time.monotonic() - start
            return result

        for turn in itertools.count():
            whole, halves = steps[2 * turn % 3], steps[(2 * turn + 1) % 3]
            got = run("dispatch", ep.dispatch, **whole.dispatch_args())
            whole.verify_dispatch(got)
            whole.verify_combine(run("combine", ep.combine, plan=got.plan, **whole.combine_args()))
            pending = run("dispatch_send", ep.dispatch_send, **halves.dispatch_args())
            got = run("dispatch wait", pending.wait)
            halves.verify_dispatch(got)
            pending = run("combine_send", ep.combine_send, plan=got.plan, **halves.combine_args())
            halves.verify_combine(run("combine wait", pending.wait))
            run("check", ep.check)

    def go_on(self, ep, error):
        me, survivors = self.me, self.survivors
        if self.named_at_once:
            assert_says(error, [f"rank {self.victim} {DEAD}"])
        errors = group_of(me, survivors, "failed").all_gather(str(error).encode())
        if self.moment != "set-up":
            # If it stopped between two posts, a rank that went on may blame one that could not.
            assert_says(b" ".join(errors).decode(), [f"rank {self.victim} (is late|{DEAD})"])
        if self.moment == "set-up":  # Some may have a communicator, and others none.
            with self.create(survivors, "again", me.timeout) as smaller:
                round_trip(among(me, survivors), smaller)
            return
        # They may have stopped in different operations, and all start afresh.
        with ep.shrink(group_of(me, survivors, "").store, at=0) as smaller:
            assert list(smaller.origins) == survivors
            table = default_table(EXPERTS, me.size)[survivors]
            meet(me, survivors, "shrunk")
            carry_on(among(me, survivors), smaller, table, tokens=(150, 20))

    def run(self):
        me, ep = self.me, None
        try:
            with raises(kind=ferry_ep.Error if self.moment == "set-up" else PeerError) as caught:
                ep = self.join()
                self.work(ep)
            if me.rank != self.victim:
                self.go_on(ep, caught.value)
            else:
                assert self.timer, f"it failed before the mishap: {caught.value}"
                self.timer.join()
            me.barrier()
        finally:
            if self.mishap == "stop" and me.rank == self.survivors[0]:
                os.kill(self.pid, signal.SIGKILL)
            if self.mishap == "cut" and me.rank == self.victim:
                set_link(me, "up")
            if ep:
                ep.close()


@on_layouts(3, "1")
def test_a_kill_in_a_combine(me):
    Trial(me, "kill", "combine").run()


@on_layouts(4, "2x2")
def test_a_kill_in_a_dispatch_across_nodes(me):
    Trial(me, "kill", "dispatch").run()


@on_layouts(3, "1")
def test_a_kill_in_set_up(me):
    Trial(me, "kill", "set-up").run()


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(2))
@pytest.mark.parametrize("moment", MOMENTS)
@on_layouts(4, "1", "2x2", "1+3")
def test_kills(me, moment, attempt):
    Trial(me, "kill", moment).run()


@pytest.mark.slow
@pytest.mark.parametrize("moment", MOMENTS)
@on_layouts(4, "1", "2x2", "1+3")
def test_stops(me, moment):
    Trial(me, "stop", moment).run()


@pytest.mark.slow
@pytest.mark.parametrize("moment", MOMENTS)
@on_layouts(4, "3+1", "2+1+1", netns=True)
def test_partitions(me, moment):
    Trial(me, "cut", moment).run()


@on_layouts(2, "1")
def test_a_rank_that_dies_between_its_routes_and_its_rows(me):
    ep = me.communicator(2, "direct")
    x, ids = me.torch.ones(1, 1024), me.torch.tensor([[0]])
    if me.rank == 1:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with tempfile.TemporaryFile(dir=me.folder) as file:
            file.truncate(x.nbytes)
            x = me.torch.frombuffer(mmap.mmap(file.fileno(), x.nbytes), dtype=x.dtype).view(1, -1)
            file.truncate(0)  # Reading x now raises SIGBUS.
        me.expect_to_die()
    with raises(f"rank 1 {DEAD}", kind=PeerError):
        ep.dispatch(x, ids, layout="rank")
