"""Eight ranks of DeepSeek-V3's shape in one process on one GPU, for timing the kernels.

HBM stands in for the link. That shows passes over memory and work for each SM, and says nothing
about NVLink.
"""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

# Ranks wait for each other, so each stream needs a hardware queue of its own.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

import ferry_ep
import ml_dtypes
import torch
from ferry_ep import reference
from numpy.typing import NDArray

RANKS, EXPERTS, TOPK, HIDDEN = 8, 256, 8, 7168
T = TypeVar("T")


def hardware() -> str:
    return f"one {torch.cuda.get_device_name()}"


def communicators(
    ranks: int = RANKS, experts: int = EXPERTS, **options: Any
) -> list[ferry_ep.Communicator]:
    def make(member: ferry_ep.Group) -> ferry_ep.Communicator:
        return ferry_ep.Communicator(member, experts, "cuda", timeout=5, **options)

    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(make, ferry_ep.thread_group(ranks)))


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    name = str(tensor.dtype).removeprefix("torch.")
    raw = tensor.contiguous().cpu().view(torch.uint8).numpy()
    return raw.view(getattr(ml_dtypes, name, name))


def require_same(name: str, got: NDArray[Any], expected: NDArray[Any]) -> None:
    if got.tobytes() != expected.tobytes():
        raise SystemExit(f"{name} differs from the reference")


class Batch:
    """Random rows with uniform routing, for every rank."""

    def __init__(self, tokens: int) -> None:
        torch.manual_seed(tokens)
        self.x = list(torch.randn(RANKS, tokens, HIDDEN, device="cuda", dtype=torch.bfloat16))
        self.ids = list(torch.rand(RANKS, tokens, EXPERTS, device="cuda").topk(TOPK).indices)
        self.weights = list(torch.rand(RANKS, tokens, TOPK, device="cuda"))

    def routes(self, layout: str, capacity: int) -> list[reference.Route]:
        ids, weights = ([to_numpy(t) for t in part] for part in (self.ids, self.weights))
        return [
            reference.route(ids, EXPERTS, rank, layout=layout, capacity=capacity, weights=weights)
            for rank in range(RANKS)
        ]


def check_dispatch(
    got: Sequence[torch.Tensor], sent: Sequence[NDArray[Any]], routes: Sequence[reference.Route]
) -> None:
    for rank, route in enumerate(routes):
        used = route.source >= 0
        rows = to_numpy(got[rank][torch.from_numpy(used).cuda()])
        require_same(f"rank {rank}'s dispatch", rows, reference.dispatch(sent, route)[used])


def check_combine(
    got: Sequence[torch.Tensor],
    rows: Sequence[torch.Tensor],
    routes: Sequence[reference.Route],
    reduction: str,
) -> None:
    outputs = [to_numpy(part) for part in rows]
    for rank in range(RANKS):
        expected = reference.combine(outputs, routes, rank, reduction=reduction)
        require_same(f"rank {rank}'s combine", to_numpy(got[rank]), expected)


def sample(rows: torch.Tensor) -> torch.Tensor:
    """Columns from every part of a row, few enough for the reference to be quick."""
    return rows[..., 2::255]


def event() -> torch.cuda.Event:
    recorded = torch.cuda.Event(enable_timing=True)
    recorded.record()
    return recorded


def let_the_host_run_ahead() -> None:
    torch.cuda._sleep(6_000_000)


def time_together(
    streams: Sequence[torch.cuda.Stream], call: Callable[[int], T], repeats: int, lead: int = 1
) -> tuple[float, list[T]]:
    """Median microseconds until the last rank is done, after two runs that are not counted.

    The host has `lead` times 3 ms in which to enqueue the calls.
    """
    times = []
    results: list[T] = []
    for _ in range(repeats + 2):
        results.clear()
        for _ in range(lead):
            let_the_host_run_ahead()
        start = event()
        ends = []
        for rank, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                stream.wait_event(start)
                results.append(call(rank))
                ends.append(event())
        torch.cuda.synchronize()
        times.append(max(start.elapsed_time(end) for end in ends) * 1000)
    return statistics.median(times[2:]), results
