"""How a rank's memory, connections and planning time grow with the group, in nodes of eight.

Every size is computed. Those that fit are also run, as threads of this process on loopback.
"""

from __future__ import annotations

import argparse
import os
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import ferry_ep
import numpy as np
from ferry_ep import reference
from ferry_ep.cli import machine

NODE_SIZE, TOPK, HIDDEN = 8, 8, 16
WINDOW_BYTES = 1 << 20
# Allowances for what UCX and the node's shared memory take. A connection is one more descriptor.
BYTES_A_RANK, DESCRIPTORS_A_RANK = 16 << 20, 16


@dataclass(frozen=True)
class Cost:
    """A rank's mean, with times in microseconds of CPU for one dispatch."""

    connections: float
    messages: float
    bytes_sent: float
    caller_us: float
    link_us: float


def _obstacle(ranks: int) -> str | None:
    """Why this process cannot hold that many ranks, if it cannot."""
    connections = ranks // NODE_SIZE - 1
    needed = ranks * (DESCRIPTORS_A_RANK + connections)
    if needed > (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]):
        return f"needs about {needed} descriptors, of {limit}"
    if (needed := ranks * BYTES_A_RANK) > (limit := machine.probe("cpu").memory_bytes):
        return f"needs about {needed / 1e9:.0f} GB, of {limit / 1e9:.0f}"
    return None


def measure(ranks: int, calls: int) -> Cost:
    """Dispatch one narrow token from each rank, so that nearly all the work is planning."""
    experts = max(ranks, 256)
    random = np.random.default_rng(ranks)
    ids = list(random.random((ranks, 1, experts)).argsort()[..., :TOPK].copy())
    x = list(random.random((ranks, 1, HIDDEN), np.float32))
    process_times: list[float] = []
    together = threading.Barrier(ranks, lambda: process_times.append(time.process_time()))

    def work(ep: ferry_ep.Communicator) -> tuple[float, ...]:
        def totals() -> tuple[float, ...]:
            together.wait()
            link = ep.network()
            assert link is not None
            return link.connections, link.messages_sent, link.bytes_sent, time.thread_time()

        got = ep.dispatch(x[ep.rank], ids[ep.rank])
        before = totals()
        for _ in range(calls):
            got = ep.dispatch(x[ep.rank], ids[ep.rank])
        each_call = np.subtract(totals(), before)[1:] / calls
        together.wait()  # A rank that closes sends messages.
        if not np.array_equal(got.x, reference.dispatch(x, reference.route(ids, experts, ep.rank))):
            raise SystemExit(f"rank {ep.rank}'s dispatch differs from the reference")
        return before[0], *each_call

    def rank(member: ferry_ep.Group) -> tuple[float, ...]:
        try:
            with ferry_ep.Communicator(
                member,
                experts,
                "cpu",
                num_sms=1,
                heap_bytes=0,
                window_bytes=WINDOW_BYTES,
                timeout=120,
                node_id=str(member.rank // NODE_SIZE),
            ) as ep:
                return work(ep)
        except BaseException:
            together.abort()
            raise

    with ThreadPoolExecutor(ranks) as threads:
        futures = [threads.submit(rank, member) for member in ferry_ep.thread_group(ranks, 120)]
    for future in futures:
        if (error := future.exception()) and not isinstance(error, threading.BrokenBarrierError):
            raise error
    connections, messages, sent, caller = np.mean([future.result() for future in futures], axis=0)
    # The proxy's own count is of elapsed time, which with this many threads is mostly waiting.
    whole = (process_times[1] - process_times[0]) / ranks / calls
    return Cost(connections, messages, sent, caller * 1e6, (whole - caller) * 1e6)


def _print_computed(sizes: list[int]) -> None:
    print("Computed: a rank's MB on a GPU with the default window, not counting the heap or UCX")
    print(f"{'ranks':>6}{'nodes':>7}{'window':>9}{'link':>9}{'host':>9}{'connections':>13}")
    for ranks in sizes:
        nodes = ranks // NODE_SIZE
        memory = ferry_ep.memory_needed(ranks, nodes=nodes)
        parts = (memory.window_bytes, memory.link_bytes, memory.host_bytes)
        print(f"{ranks:6}{nodes:7}{''.join(f'{part / 1e6:9.2f}' for part in parts)}{nodes - 1:13}")


def _print_measured(sizes: list[int], calls: int) -> None:
    print(
        f"\nMeasured on {machine.cores()} cores, at a load of {os.getloadavg()[0]:.1f}: a rank's "
        "mean for a dispatch of one token, with CPU time in microseconds"
    )
    print(f"{'ranks':>6}{'connections':>13}{'messages':>10}{'bytes':>10}{'caller':>9}{'link':>9}")
    for ranks in sizes:
        if obstacle := _obstacle(ranks):
            print(f"{ranks:6}  not run: {obstacle}")
            continue
        cost = measure(ranks, calls)
        print(
            f"{ranks:6}{cost.connections:13.0f}{cost.messages:10.1f}{cost.bytes_sent:10.0f}"
            f"{cost.caller_us:9.0f}{cost.link_us:9.0f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 32, 64, 128, 256, 512, 1024])
    parser.add_argument("--calls", type=int, default=20)
    options = parser.parse_args()
    if any(ranks % NODE_SIZE or not 16 <= ranks <= 1024 for ranks in options.ranks):
        parser.error(f"--ranks takes multiples of {NODE_SIZE} from 16 to 1024")
    if options.calls < 1:
        parser.error("--calls must be at least 1")
    os.environ.update(FERRY_TRANSPORT="tcp", FERRY_INTERFACE="lo")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _print_computed(options.ranks)
    _print_measured(options.ranks, options.calls)


if __name__ == "__main__":
    try:
        main()
    except ferry_ep.Error as error:
        sys.exit(f"error: {error}")
