"""Decode: FP8 quantisation fused into dispatch, the masked layout and `exact` reduction."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import figures
import one_gpu
import peers
import torch
from ferry_ep import Communicator, reference
from figures import Figures
from one_gpu import EXPERTS, HIDDEN, RANKS, Batch, sample, to_numpy

REPEATS = 20
TRIPS = 10
HALVES = ("dispatch send", "receive", "combine send", "receive", "release")


class Step:
    """One round trip of every rank, which can run whole or by its send and receive halves."""

    def __init__(self, eps: list[Communicator], tokens: int, in_heap: bool) -> None:
        self.eps = eps
        self.batch = Batch(tokens)
        self.options: dict[str, Any] = {
            "layout": "masked",
            "capacity": RANKS * tokens,
            "quantize": "fp8",
            "scale_layout": "column",
        }
        shape = (EXPERTS // RANKS, RANKS * tokens, HIDDEN)
        self.rows = [
            ep.empty(shape, torch.bfloat16) if in_heap else self.batch.x[0].new_empty(shape)
            for ep in eps
        ]
        for rows in self.rows:
            rows.normal_()
        self.in_heap = in_heap
        self.sent: list[Any] = [None] * RANKS
        self.got: list[Any] = [None] * RANKS
        self.sums: list[Any] = [None] * RANKS

    def inputs(self, rank: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.batch.x[rank], self.batch.ids[rank], self.batch.weights[rank]

    def half(self, index: int) -> None:
        for rank, ep in enumerate(self.eps):
            if index == 0:
                self.sent[rank] = ep.dispatch_send(*self.inputs(rank), **self.options)
            elif index == 1:
                self.got[rank] = self.sent[rank].wait()
            elif index == 2:
                self.sent[rank] = ep.combine_send(self.rows[rank], self.got[rank].plan)
            elif index == 3:
                self.sums[rank] = self.sent[rank].wait(keep_input=True)
            else:
                self.sent[rank].release()

    def whole(self, rank: int) -> None:
        self.got[rank] = self.eps[rank].dispatch(*self.inputs(rank), **self.options)
        self.sums[rank] = self.eps[rank].combine(self.rows[rank], self.got[rank].plan)

    def check(self) -> None:
        routes = self.batch.routes("masked", self.options["capacity"])
        quantized = [reference.quantize(to_numpy(x)) for x in self.batch.x]
        for part, pick in enumerate((sample, lambda scales: scales)):
            arrived = [pick(got.x[part]) for got in self.got]
            one_gpu.check_dispatch(arrived, [pick(sent[part]) for sent in quantized], routes)
        sums, rows = ([sample(t) for t in each] for each in (self.sums, self.rows))
        one_gpu.check_combine(sums, rows, routes, "exact")


def capture(call: Callable[..., None], *args: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call(*args)
    return graph


def in_turns(step: Step) -> list[float]:
    """Time the ranks one after another, by events within one graph.

    Returns the microseconds per rank of a round trip, and then of each half.
    """
    events = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(len(HALVES) + 2)]

    def round_trips() -> None:
        for trip in range(TRIPS + 1):
            if trip == 1:
                events[0].record()
            for index in range(len(HALVES)):
                step.half(index)
        events[1].record()
        for index, event in enumerate(events[2:]):
            step.half(index)
            event.record()

    graph = capture(round_trips)
    runs = []
    for _ in range(REPEATS + 2):
        graph.replay()
        torch.cuda.synchronize()
        runs.append([a.elapsed_time(b) * 1000 / RANKS for a, b in itertools.pairwise(events)])
    step.check()
    trips, *halves = (statistics.median(times) for times in zip(*runs[2:], strict=True))
    return [trips / TRIPS, *halves[: 5 if step.in_heap else 4]]


def at_once(step: Step) -> float:
    """Microseconds for a round trip with all ranks at once, each replaying its own graph."""

    def trips(rank: int) -> None:
        for _ in range(TRIPS):
            step.whole(rank)

    graphs = [capture(trips, rank) for rank in range(RANKS)]
    streams = [torch.cuda.Stream() for _ in range(RANKS)]
    microseconds, _ = one_gpu.time_together(streams, lambda rank: graphs[rank].replay(), REPEATS)
    step.check()
    return microseconds / TRIPS


def host_times(step: Step) -> list[float]:
    """The median microseconds of host time for an eager dispatch, and for an eager combine."""
    streams = [torch.cuda.Stream() for _ in range(RANKS)]
    runs = []
    for _ in range(50):
        for rank, ep in enumerate(step.eps):
            inputs, rows = step.inputs(rank), step.rows[rank]
            with torch.cuda.stream(streams[rank]):
                start = time.perf_counter()
                got = ep.dispatch(*inputs, **step.options)
                middle = time.perf_counter()
                step.sums[rank] = ep.combine(rows, got.plan)
                runs.append((middle - start, time.perf_counter() - middle))
                step.got[rank] = got
        torch.cuda.synchronize()
    step.check()
    return [statistics.median(times) * 1e6 for times in zip(*runs, strict=True)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128])
    figures.add_option(parser)
    arguments = parser.parse_args()

    out = Figures(one_gpu.hardware(), arguments.json)
    every_sm = torch.cuda.get_device_properties(0).multi_processor_count
    whole_gpu = one_gpu.communicators(reduction="exact", num_sms=every_sm)
    sharing = one_gpu.communicators(reduction="exact")
    for tokens, in_heap in itertools.product(arguments.tokens, (False, True)):
        whole, *halves = in_turns(Step(whole_gpu, tokens, in_heap))
        out.add(
            "times",
            {
                "Tokens": tokens,
                "Experts' output": "Heap" if in_heap else "Ordinary",
                "Dispatch's halves": " + ".join(f"{half:.1f}" for half in halves[:2]),
                "Combine's halves, release": " + ".join(f"{half:.1f}" for half in halves[2:]),
                "In turns": whole,
                "DeepEP V1": None if in_heap else peers.V1_DECODE.get(tokens),
                "At once": at_once(Step(sharing, tokens, in_heap)),
            },
        )
    dispatch, combine = host_times(Step(sharing, 16, in_heap=False))
    out.add(
        "costs",
        {
            "Window, MB a rank": sharing[0].info.window_bytes / 1e6,
            "Host's µs for an eager dispatch": dispatch,
            "For an eager combine": combine,
        },
    )


if __name__ == "__main__":
    main()
