"""Runs two CPU ranks on a core each, and times their communicators in alternation.

Each gets a short turn, so that whatever else the machine does affects all of them alike.
"""

from __future__ import annotations

import multiprocessing
import os
import random
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import ferry_ep
import ml_dtypes
import numpy as np
from ferry_ep.cli import machine

ORDER = random.Random(0)  # Both ranks must draw the same order.


def hardware() -> str:
    return f"2 cores of an {machine.cpu_name()}"


class PipeGroup:
    def __init__(self, rank: int, pipe: Connection) -> None:
        self.rank, self.size, self._pipe = rank, 2, pipe

    def all_gather(self, data: bytes) -> list[bytes]:
        self._pipe.send_bytes(data)
        both = [data, self._pipe.recv_bytes()]
        return both[::-1] if self.rank else both


def _on_a_core(body: Callable[[PipeGroup], None], group: PipeGroup) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[group.rank % len(cores)]})
    body(group)


def run(body: Callable[[PipeGroup], None]) -> None:
    first, second = map(PipeGroup, (0, 1), multiprocessing.Pipe())
    other = multiprocessing.Process(target=_on_a_core, args=(body, second), daemon=True)
    other.start()
    _on_a_core(body, first)
    other.join()
    if other.exitcode != 0:
        raise SystemExit("rank 1 failed, so these figures are void")


def in_turns(bursts: dict[str, Callable[[], float]], turns: int) -> dict[str, list[float]]:
    """Run the bursts in random order ``turns`` times after a warm-up, and return their results."""
    times: dict[str, list[float]] = {name: [] for name in bursts}
    for _ in range(turns + 1):
        for name in ORDER.sample(sorted(bursts), len(bursts)):
            times[name].append(bursts[name]())
    return {name: taken[1:] for name, taken in times.items()}


class Batch:
    """BF16 rows with uniform routing. The values are small integers, so the sums are exact."""

    def __init__(self, rank: int, tokens: int, hidden: int, experts: int, topk: int) -> None:
        rng = np.random.default_rng(rank)
        self.x = rng.integers(-7, 8, (tokens, hidden), np.int8).astype(ml_dtypes.bfloat16)
        self.ids = np.ascontiguousarray(rng.random((tokens, experts)).argsort()[:, :topk])
        self.weights = rng.integers(1, 3, (tokens, topk)).astype(np.float32)

    def round_trip(self, ep: ferry_ep.Communicator) -> np.ndarray:
        got = ep.dispatch(self.x, self.ids, self.weights)
        y: np.ndarray = ep.combine(got.x, got.plan)
        return y

    def check(self, ep: ferry_ep.Communicator) -> None:
        factors = self.weights.sum(1, keepdims=True).astype(self.x.dtype)
        if not np.array_equal(self.round_trip(ep), self.x * factors):
            raise SystemExit(f"{len(self.x)} tokens: rank {ep.rank}'s sum is wrong")

    def burst(self, ep: ferry_ep.Communicator) -> float:
        """Microseconds for a round trip, after one that is not counted."""
        trips = max(16 // len(self.x), 1)
        self.round_trip(ep)
        start = time.perf_counter()
        for _ in range(trips):
            self.round_trip(ep)
        return (time.perf_counter() - start) * 1e6 / trips
