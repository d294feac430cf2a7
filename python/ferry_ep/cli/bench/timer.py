"""Times a call that every rank makes at once."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ferry_ep import Communicator
from ferry_ep.cli.rank_context import RankContext

T = TypeVar("T")

# The number of timed calls between two host barriers.
_BATCH = 20
# The GPU spins for about half a millisecond before each call, so that the host has enqueued
# everything by then and its launch time is not measured.
_HEAD_START_CYCLES = 1_000_000


def _warm_up(iterations: int) -> int:
    """How many untimed calls come first. Pages are committed and kernels loaded on first use."""
    return max(min(iterations // 5, _BATCH), 1)


class Timer:
    """Aligns the ranks before each call with an empty dispatch, which waits for every peer."""

    def __init__(
        self, ctx: RankContext, ep: Communicator, head_start_cycles: int = _HEAD_START_CYCLES
    ) -> None:
        self._ctx, self._ep, self._head_start_cycles = ctx, ep, head_start_cycles
        self._no_rows = torch.empty(0, 128, dtype=torch.bfloat16, device=ctx.device)
        self._no_ids = torch.empty(0, 1, dtype=torch.int64, device=ctx.device)

    def time(self, call: Callable[[], T], iterations: int) -> tuple[NDArray[np.float64], T]:
        """The slowest rank's microseconds in each iteration, and the last result."""
        samples: list[float] = []
        results: list[T] = []
        batch = self._on_gpu if self._ctx.on_gpu else self._on_cpu
        self._ctx.barrier()
        batch(call, _warm_up(iterations), results)
        while len(samples) < iterations:
            self._ctx.barrier()
            samples += batch(call, min(_BATCH, iterations - len(samples)), results)
        return self._slowest(samples), results[0]

    def time_in_turn(
        self, calls: Mapping[str, Callable[[], object]], iterations: int
    ) -> dict[str, NDArray[np.float64]]:
        """Like ``time``, but the calls take turns, so that drifting clocks affect all alike."""
        samples: dict[str, list[float]] = {name: [] for name in calls}
        batch = self._on_gpu if self._ctx.on_gpu else self._on_cpu
        for trial in range(_warm_up(iterations) + iterations):
            if trial % _BATCH == 0:
                self._ctx.barrier()
            for name, call in calls.items():
                samples[name] += batch(call, 1, [])
        return {name: self._slowest(own[-iterations:]) for name, own in samples.items()}

    def host_time(self, call: Callable[[], object]) -> float:
        """The microseconds for which a call holds the host: the highest of the ranks' medians."""
        samples = []
        for _ in range(3):
            self._ctx.barrier()
            for _ in range(_BATCH):
                start = time.perf_counter_ns()
                result = call()
                samples.append((time.perf_counter_ns() - start) / 1e3)
                del result
        self._ep.check()
        return max(self._ctx.all_gather(float(np.median(samples))))

    def time_in_graph(
        self, call: Callable[[], T], iterations: int
    ) -> tuple[NDArray[np.float64], T]:
        """Like ``time``, but replays ``call`` from a CUDA graph. It must have run once already.

        The aligning dispatch and the events are captured too. A model's graph holds many layers, so
        the cost of launching the graph, and the ranks' skew in doing so, should not count against
        one call.
        """
        cuda: Any = torch.cuda
        start, end = (cuda.Event(enable_timing=True, external=True) for _ in range(2))
        self._ctx.barrier()
        graph = cuda.CUDAGraph()
        # What other threads do with CUDA meanwhile is no part of the capture.
        with cuda.graph(graph, capture_error_mode="thread_local"):
            self._align_ranks()
            start.record()
            result = call()
            end.record()
        samples = []
        for _ in range(_BATCH + iterations):
            graph.replay()
            cuda.synchronize()
            samples.append(start.elapsed_time(end) * 1e3)
        return self._slowest(samples[_BATCH:]), result

    def _slowest(self, samples: list[float]) -> NDArray[np.float64]:
        self._ep.check()
        slowest: NDArray[np.float64] = np.array(self._ctx.all_gather(samples), np.float64).max(
            axis=0
        )
        return slowest

    def _align_ranks(self) -> None:
        self._ep.dispatch(self._no_rows, self._no_ids, capacity=1)

    def _on_cpu(self, call: Callable[[], T], count: int, results: list[T]) -> list[float]:
        samples = []
        for _ in range(count):
            results.clear()  # Frees the last output, whose memory the next one takes.
            self._align_ranks()
            start = time.perf_counter_ns()
            results.append(call())
            samples.append((time.perf_counter_ns() - start) / 1e3)
        return samples

    def _on_gpu(self, call: Callable[[], T], count: int, results: list[T]) -> list[float]:
        cuda: Any = torch.cuda
        events = [[cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            results.clear()
            cuda._sleep(self._head_start_cycles)
            self._align_ranks()
            start.record()
            results.append(call())
            end.record()
            cuda.synchronize()  # The heap takes an output back only once the GPU has caught up.
        return [start.elapsed_time(end) * 1e3 for start, end in events]
