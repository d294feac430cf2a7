"""How a rank's memory, messages and planning time grow with the group, in nodes of eight.

Every size is computed. Those that fit are also run, as threads of this process on loopback.
"""

from __future__ import annotations

import argparse
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ferry_ep
import figures
import numpy as np
from ferry_ep import reference
from ferry_ep.cli import machine
from figures import Figures
from numpy.typing import NDArray

NODE_SIZE, TOPK, HIDDEN = 8, 8, 16
WINDOW_BYTES = 1 << 20
DECODE_TOKENS = 128
# Allowances for what UCX and the node's shared memory take. A connection is one more descriptor.
BYTES_PER_RANK, DESCRIPTORS_PER_RANK = 16 << 20, 16


@dataclass(frozen=True)
class Cost:
    """The mean over the ranks. Times are microseconds of CPU for one dispatch."""

    bytes_sent: float
    caller_us: float
    link_us: float


def _reason_to_skip(ranks: int) -> str | None:
    """Why this process cannot hold that many ranks, if it cannot."""
    connections = ranks // NODE_SIZE - 1
    needed = ranks * (DESCRIPTORS_PER_RANK + connections)
    if needed > (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]):
        return f"needs about {needed} descriptors, of {limit}"
    if (needed := ranks * BYTES_PER_RANK) > (limit := machine.probe("cpu").memory_bytes):
        return f"needs about {needed / 1e9:.0f} GB, of {limit / 1e9:.0f}"
    return None


def _batch(ranks: int, tokens: int) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """Each rank's rows, of small integers, and its ids."""
    random = np.random.default_rng(ranks)
    ids = random.random((ranks, tokens, max(ranks, 256))).argsort()[..., :TOPK].copy()
    return list(random.integers(-7, 8, (ranks, tokens, HIDDEN)).astype(np.float32)), list(ids)


def _network(ep: ferry_ep.Communicator) -> ferry_ep.Network:
    link = ep.network()
    assert link is not None
    return link


def _mean_over_ranks(
    barrier: threading.Barrier,
    window_bytes: int,
    work: Callable[[ferry_ep.Communicator], tuple[float, ...]],
) -> list[float]:
    """Run ``work`` on as many ranks as the barrier takes."""
    ranks = barrier.parties

    def rank(member: ferry_ep.Group) -> tuple[float, ...]:
        try:
            with ferry_ep.Communicator(
                member,
                max(ranks, 256),
                "cpu",
                num_sms=1,
                heap_bytes=0,
                window_bytes=window_bytes,
                timeout=120,
                node_id=str(member.rank // NODE_SIZE),
            ) as ep:
                result = work(ep)
                barrier.wait()  # A rank that closes sends messages.
                return result
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as threads:
        futures = [threads.submit(rank, member) for member in ferry_ep.thread_group(ranks, 120)]
    for future in futures:
        if (error := future.exception()) and not isinstance(error, threading.BrokenBarrierError):
            raise error
    return list(np.mean([future.result() for future in futures], axis=0))


def measure(ranks: int, calls: int) -> Cost:
    """Dispatch one narrow token from each rank, so that nearly all the work is planning."""
    x, ids = _batch(ranks, 1)
    process_times: list[float] = []
    barrier = threading.Barrier(ranks, lambda: process_times.append(time.process_time()))

    def work(ep: ferry_ep.Communicator) -> tuple[float, ...]:
        def totals() -> tuple[float, ...]:
            barrier.wait()
            return _network(ep).bytes_sent, time.thread_time()

        got = ep.dispatch(x[ep.rank], ids[ep.rank])
        before = totals()
        for _ in range(calls):
            got = ep.dispatch(x[ep.rank], ids[ep.rank])
        each_call = np.subtract(totals(), before) / calls
        route = reference.route(ids, ep.num_experts, ep.rank)
        if not np.array_equal(got.x, reference.dispatch(x, route)):
            raise SystemExit(f"rank {ep.rank}'s dispatch differs from the reference")
        return tuple(each_call)

    sent, caller = _mean_over_ranks(barrier, WINDOW_BYTES, work)
    # The proxy's own count is of elapsed time, which with this many threads is mostly waiting.
    whole = (process_times[1] - process_times[0]) / ranks / calls
    return Cost(sent, caller * 1e6, (whole - caller) * 1e6)


def decode_messages(ranks: int, calls: int) -> figures.Row:
    """What a rank sends for a decode batch of narrow rows, with a window that holds it."""
    x, ids = _batch(ranks, DECODE_TOKENS)
    barrier = threading.Barrier(ranks)

    def work(ep: ferry_ep.Communicator) -> tuple[float, ...]:
        def sent() -> int:
            barrier.wait()
            count = _network(ep).messages_sent
            barrier.wait()
            return count

        counts = [sent()]
        for _ in range(calls):
            got = ep.dispatch(x[ep.rank], ids[ep.rank])
            counts.append(sent())
            sums = ep.combine(got.x, got.plan, weighted=False)
            counts.append(sent())
            if not np.array_equal(sums, TOPK * x[ep.rank]):
                raise SystemExit(f"rank {ep.rank}'s sum is wrong")
        return _network(ep).connections, *np.diff(counts).reshape(calls, 2).mean(0)

    window = ferry_ep.window_needed(ranks, DECODE_TOKENS, 4 * HIDDEN, TOPK)
    connections, dispatch, combine = _mean_over_ranks(barrier, window, work)
    return {
        "Ranks": ranks,
        "Neighbours": round(connections),
        "Dispatch": dispatch,
        "Combine": combine,
    }


def _row(ranks: int, calls: int) -> figures.Row:
    nodes = ranks // NODE_SIZE
    fast, exact = (
        ferry_ep.memory_needed(ranks, nodes=nodes, reduction=r) for r in ("fast", "exact")
    )
    if reason := _reason_to_skip(ranks):
        print(f"{ranks} ranks are not run: that {reason}", file=sys.stderr)
    cost = None if reason else measure(ranks, calls)
    return {
        "Ranks": ranks,
        "Window, MB": fast.window_bytes / 1e6,
        "Link's MB under fast": fast.link_bytes / 1e6,
        "Under exact": exact.link_bytes / 1e6,
        "Bytes": cost and round(cost.bytes_sent),
        "Caller, µs": cost and cost.caller_us,
        "Link, µs": cost and cost.link_us,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 32, 64, 128, 256, 512, 1024])
    parser.add_argument("--calls", type=int, default=20)
    figures.add_option(parser)
    options = parser.parse_args()
    if any(ranks % NODE_SIZE or not 16 <= ranks <= 1024 for ranks in options.ranks):
        parser.error(f"--ranks takes multiples of {NODE_SIZE} from 16 to 1024")
    if options.calls < 1:
        parser.error("--calls must be at least 1")
    os.environ.update(FERRY_TRANSPORT="tcp", FERRY_INTERFACE="lo")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    out = Figures(f"{machine.cores()} cores of an {machine.cpu_name()}", options.json)
    for ranks in options.ranks:
        out.add("growth", _row(ranks, options.calls))
    for ranks in options.ranks:
        if not _reason_to_skip(ranks):
            out.add("messages", decode_messages(ranks, options.calls))


if __name__ == "__main__":
    try:
        main()
    except ferry_ep.Error as error:
        sys.exit(f"error: {error}")
