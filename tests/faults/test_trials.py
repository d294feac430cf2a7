"""Kill or pause one or two ranks at random, in a loop of layers whose results differ by layer.

No sum may be wrong, one group must go on, and it must have every rank that nothing happened to. The
test's name seeds the choices; timing does the rest.
"""

import os
import random
import signal
import threading
import time
from typing import NamedTuple

import ferry_ep
import numpy as np
import pytest
from ferry_ep import LeftOutError, PeerError, UsageError
from support.folders import FolderGroup

RANKS, HIDDEN, TIMEOUT = 4, 128, 1.0
STEP_HIGH, STEP_LOW, OVER, WHO, VALUE = range(
    5
)  # A row's columns. All its numbers are exact in bf16.


class Mishap(NamedTuple):
    victim: int
    delay: float
    pause: float | None
    """None for a kill."""


def draw(shared, spans, pauses):
    """A pause may end before anyone gives up, while the others agree, or after they have."""
    longest = TIMEOUT * (8 if spans else 4)
    first, second = shared.sample(range(RANKS), 2)
    mishaps = [Mishap(first, shared.uniform(0, 0.1), None)]
    if shared.random() < 0.6:
        moment = shared.choice([0, 0, TIMEOUT, longest / 2]) if pauses else 0
        mishaps.append(Mishap(second, mishaps[0].delay + moment + shared.uniform(0, 0.25), None))
    return [
        each._replace(pause=shared.uniform(0.5, longest))
        if pauses and shared.random() < 0.5
        else each
        for each in mishaps
    ]


def strike(mishaps, pids, store):
    def one(mishap):
        time.sleep(mishap.delay)
        os.kill(pids[mishap.victim], signal.SIGKILL if mishap.pause is None else signal.SIGSTOP)
        if mishap.pause is not None:
            time.sleep(mishap.pause)
            os.kill(pids[mishap.victim], signal.SIGCONT)
        time.sleep(0.3)  # If it was masked just as it woke, it finds that out in this time.
        store.set(f"over/{mishap.victim}", b"")

    for mishap in mishaps:
        threading.Thread(target=one, args=(mishap,), daemon=True).start()


class Loop:
    """Every token goes to every rank's one expert, so each rank sees every other's step."""

    def __init__(self, me, tokens, is_over):
        self.me, self.tokens, self.is_over, self.step = me, tokens, is_over, 0

    def inputs(self):
        x = np.zeros((self.tokens, HIDDEN), np.float32)
        x[:, :WHO] = *divmod(self.step, 128), self.is_over()
        x[:, VALUE:] = self.step % 16
        ids = np.tile(np.arange(RANKS), (self.tokens, 1))
        return x, ids, np.ones(ids.shape, np.float32)

    def added(self, rank):
        return self.step % 16 * (rank + 1)

    def verify(self, arrived, sums, members):
        """Gives whether every rank has seen the last mishap end."""
        steps = set((arrived[:, STEP_HIGH] * 128 + arrived[:, STEP_LOW]).tolist())
        assert steps == {self.step}, f"step {self.step} got rows of the steps {steps}"
        want = sum(self.step % 16 + self.added(rank) for rank in members)
        assert (sums[:, VALUE:] == want).all(), f"step {self.step} of {members} gave {sums[0, -1]}"
        return arrived[:, OVER].all()

    def run(self):
        """Gives the ranks that it ended with, or None if it was left out."""
        try:
            while True:
                try:
                    arrived, sums, members = self.layer()
                except LeftOutError:
                    raise
                except PeerError:
                    self.resume()
                    continue
                if self.verify(arrived, sums, members):
                    return members
                self.step += 1
        except LeftOutError:
            return None
        finally:
            self.close()


class Native(Loop):
    def open(self, group, shared):
        self.ep = ferry_ep.Communicator(group, RANKS, "cpu", timeout=TIMEOUT, num_sms=1)
        self.halves, self.gives_step = shared.random() < 0.5, shared.random() < 0.5

    def layer(self):
        ep = self.ep
        got = (
            ep.dispatch_send(*self.inputs()).wait() if self.halves else ep.dispatch(*self.inputs())
        )
        rows = np.add(got.x, self.added(self.me.rank), out=ep.empty(got.x.shape, np.float32))
        sums = ep.combine_send(rows, got.plan).wait() if self.halves else ep.combine(rows, got.plan)
        return got.x, sums, ep.origins

    def resume(self):
        """Without `at`, each rank repeats its own layer, unless `shrink` refuses that."""
        at = self.step if self.gives_step else None
        while True:
            try:
                self.ep = self.ep.shrink(at=at)
            except LeftOutError:
                raise
            except PeerError:
                continue
            except UsageError:
                assert at is None
                at = self.step
                continue
            self.step = self.step if at is None else self.ep.resume_at
            return

    def close(self):
        self.ep.close()


class Masks(Loop):
    def open(self, group, _):
        import deep_ep

        self.buffer = deep_ep.Buffer(
            group,
            low_latency_mode=True,
            enable_shrink=True,
            explicitly_destroy=True,
            device="cpu",
            options={"timeout": TIMEOUT, "num_sms": 1},
        )

    def dispatch(self):
        x, *routing = map(self.me.put, self.inputs())
        rows, counts, handle, _, _ = self.buffer.low_latency_dispatch(
            x.bfloat16(), routing[0], self.tokens, RANKS, use_fp8=False
        )
        return rows, rows[0, : counts[0]].float().numpy(), (*routing, handle)

    def layer(self):
        rows, arrived, routing = self.dispatch()
        rows = rows + self.added(self.me.rank)
        rows[..., WHO] = 1 << self.me.rank
        sums = self.buffer.low_latency_combine(rows, *routing)[0].float().numpy()
        members = tuple(rank for rank in range(RANKS) if int(sums[0, WHO]) >> rank & 1)
        mask = self.me.put(np.zeros(RANKS, np.int32))
        self.buffer.low_latency_query_mask_buffer(mask)
        assert all(mask[rank] for rank in range(RANKS) if rank not in members)
        return arrived, sums, members

    def resume(self):
        pytest.fail("under masks, no call raises on a rank that goes on")

    def close(self):
        self.buffer.destroy()


def play(me, kind, pauses):
    shared = random.Random(me.seed())
    mishaps, pids = draw(shared, me.spans, pauses), me.gather(os.getpid())
    group = FolderGroup(me.folder, "job", me.rank, me.size, me.timeout)
    keys = [f"over/{mishap.victim}" for mishap in mishaps]
    loop = {"native": Native, "masks": Masks}[kind](
        me, shared.choice([4, 200]), lambda: group.store.check(keys)
    )
    loop.open(group, shared)
    me.barrier()
    if any(mishap.victim == me.rank and mishap.pause is None for mishap in mishaps):
        me.expect_to_die()
    healthy = sorted(set(range(me.size)) - {mishap.victim for mishap in mishaps})
    group.all_gather(b"")
    if me.rank == healthy[0]:
        strike(mishaps, pids, group.store)
    return mishaps, healthy, loop.run()


def trial(world, kind, pauses):
    results = world.run(play, RANKS, {"kind": kind, "pauses": pauses}, fresh={})
    mishaps, healthy, _ = next(filter(None, results))
    ends = {rank: result[2] for rank, result in enumerate(results) if result and result[2]}
    assert set(ends.values()) == {tuple(ends)}, f"after {mishaps}, the groups are {ends}"
    assert set(healthy) <= set(ends), f"after {mishaps}, only {list(ends)} went on"


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("kind", ["native", "masks"])
@pytest.mark.nodes("1", "2x2", netns=False)
@pytest.mark.worlds("cpu")
def test_a_few_trials(world, kind, pauses):
    trial(world, kind, pauses)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(250))
@pytest.mark.parametrize("kind", ["native", "masks"])
@pytest.mark.nodes("1", "2x2", netns=False)
@pytest.mark.worlds("cpu")
def test_a_thousand_trials(world, kind, seed):
    trial(world, kind, pauses=True)
