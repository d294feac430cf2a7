"""Checks and times Ferry on one case."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ferry_ep import Communicator, Dispatched, memory_needed, window_needed
from ferry_ep.cli.bench import network
from ferry_ep.cli.bench.compare import require_no_mismatch
from ferry_ep.cli.bench.settings import Case, Settings
from ferry_ep.cli.bench.timer import Timer
from ferry_ep.cli.bench.workload import Workload
from ferry_ep.cli.rank_context import RankContext

SMALL_BATCH = 128
RANKS_PER_NODE = 72
HEAP_SLACK = 32 << 20
OPERATIONS = ("dispatch", "combine", "round_trip")

Results = tuple[Dispatched | None, torch.Tensor | None]


@dataclass(frozen=True)
class _Operation:
    name: str
    expert_output: str | None
    row_bytes: int
    call: Callable[[], Results]


@contextlib.contextmanager
def communicator(ctx: RankContext, settings: Settings, **options: Any) -> Iterator[Communicator]:
    """A communicator of its own for each measurement, made once the last one's memory is free."""
    gc.collect()
    ctx.barrier()
    if ctx.on_gpu:
        torch.cuda.empty_cache()
    with Communicator(
        dist.group.WORLD,
        settings.model.experts,
        ctx.device,
        small_batch=None if settings.layer else SMALL_BATCH,
        timeout=settings.timeout,
        window_bytes=settings.window_bytes,
        node_id=settings.node_id(ctx.rank),
        **options,
    ) as ep:
        yield ep
        ctx.barrier()


def summarise(samples: NDArray[np.float64]) -> dict[str, float]:
    return {
        "median_us": float(np.median(samples)),
        "p99_us": float(np.percentile(samples, 99)),
        "min_us": float(samples.min()),
    }


@torch.no_grad()
def measure(
    ctx: RankContext,
    settings: Settings,
    case: Case,
    placement: NDArray[np.int32] | None = None,
    only: Collection[str] = OPERATIONS,
) -> tuple[dict[str, Any], NDArray[np.int64]]:
    """The case's entry in the report, and the load on each expert."""
    work = Workload(ctx, settings, case, placement)
    # The heap needs room for this many dispatch outputs. The low-latency schedule writes to
    # ordinary memory. A CUDA graph keeps the output that it captured, and decode captures three.
    outputs = 0 if _is_low_latency(settings, case) else 5 if settings.decode else 2
    heap_bytes = work.most_rows * (outputs * work.row_bytes + 2 * work.hidden) + HEAP_SLACK
    with communicator(
        ctx,
        settings,
        reduction=case.reduction,
        num_sms=case.num_sms,
        heap_bytes=0 if settings.staged else -(-heap_bytes // HEAP_SLACK) * HEAP_SLACK,
    ) as ep:
        if placement is not None:
            ep.set_placement(placement)
        return _Measurement(ctx, settings, case, work, ep).run(only)


def _is_low_latency(settings: Settings, case: Case, internode: bool = False) -> bool:
    """Whether the case takes the low-latency schedule. On one node it must also fit the window."""
    model, ranks = settings.model, settings.ranks
    needed = window_needed(ranks, case.tokens, 2 * model.hidden, model.topk)
    fewest_nodes = -(-ranks // RANKS_PER_NODE)
    window = settings.window_bytes or memory_needed(ranks, nodes=fewest_nodes).window_bytes
    return case.tokens <= SMALL_BATCH and (internode or needed <= window)


class _Measurement:
    def __init__(
        self, ctx: RankContext, settings: Settings, case: Case, work: Workload, ep: Communicator
    ) -> None:
        self._ctx, self._settings, self._case = ctx, settings, case
        self._work, self._ep, self._timer = work, ep, Timer(ctx, ep)
        self._low_latency = _is_low_latency(settings, case, internode=ep.network() is not None)
        self._sms = ep.info.small_batch_sms if self._low_latency else ep.info.num_sms
        self._graphs = settings.decode and ctx.on_gpu
        self._expert_outputs: dict[str, torch.Tensor] = {}
        shape, dtype = work.output_shape, torch.bfloat16
        if settings.decode or settings.staged:
            self._expert_outputs["ordinary"] = torch.empty(shape, dtype=dtype, device=ctx.device)
        if not settings.staged:
            self._expert_outputs["heap"] = ep.empty(shape, dtype)
        self._refill()

    def run(self, only: Collection[str]) -> tuple[dict[str, Any], NDArray[np.int64]]:
        ctx, work, ep = self._ctx, self._work, self._ep
        ctx.barrier()
        first = self._dispatch()
        ep.check()
        load, info, plan = ep.expert_load(), ep.info, first.plan
        del first

        dispatch_bytes, combine_bytes = work.row_bytes, 2 * work.hidden

        def combine(where: str) -> _Operation:
            x = self._expert_outputs[where]
            return _Operation("combine", where, combine_bytes, lambda: (None, ep.combine(x, plan)))

        def round_trip(where: str) -> _Operation:
            def call() -> Results:
                got = self._dispatch()
                return got, ep.combine(self._expert_outputs[where], got.plan)

            return _Operation("round_trip", where, dispatch_bytes + combine_bytes, call)

        operations = [
            _Operation("dispatch", None, dispatch_bytes, lambda: (self._dispatch(), None)),
            *map(combine, self._expert_outputs),
            *map(round_trip, self._expert_outputs),
        ]
        entry = asdict(self._case) | {
            "num_sms": self._sms,
            "capacity": work.capacity,
            "rows_by_rank": work.rows_by_rank,
            "copy_engine": info.copy_engine,
            "memory": {
                "window_bytes": info.window_bytes,
                "heap_bytes": info.heap_bytes,
                "heap_used_bytes": max(ctx.all_gather(info.heap_used)),
                "host_bytes": info.host_bytes,
            },
            "network": network.describe(ctx, ep),
            "operations": [self._measure(each) for each in operations if each.name in only],
        }
        return entry, load

    def _measure(self, operation: _Operation) -> dict[str, Any]:
        links = self._first_call(operation)
        time = self._timer.time_in_graph if self._graphs else self._timer.time
        self._refill()
        samples, results = time(operation.call, self._settings.iterations)
        self._check(operation, results, "last graph replay" if self._graphs else "last timed call")
        in_heap = all(self._ctx.all_gather(self._in_heap(operation, results)))
        del results

        times = summarise(samples)
        moved = operation.row_bytes * float(np.mean(self._work.rows_by_rank))
        return {
            "name": operation.name,
            "expert_output": operation.expert_output,
            "in_heap": in_heap,
            **times,
            "host_us": self._timer.host_time(operation.call) if self._graphs else None,
            "bytes": round(moved),
            "gb_per_s": moved / times["median_us"] / 1e3,
            "sm_us": self._sms * times["median_us"],
            "link_bytes": links,
            "network": network.traffic(self._ctx, self._ep, operation.call, times["median_us"]),
        }

    def _first_call(self, operation: _Operation) -> Any:
        """Check one eager call, and count the bytes that it moves ``[from][to]``."""
        before = self._link_totals()
        results = operation.call()
        self._ep.check()
        links = self._link_totals() - before
        self._check(operation, results, "first call")
        return links.tolist()

    def _link_totals(self) -> NDArray[np.int64]:
        # Bytes sent to another node are counted asynchronously, so wait until every peer is done.
        self._ctx.barrier()
        everyone = self._ctx.all_gather(self._ep.link_bytes())
        written = np.array([counted.written for counted in everyone], np.int64)
        return written + np.array([counted.read for counted in everyone], np.int64).T

    def _dispatch(self) -> Dispatched:
        work = self._work
        return self._ep.dispatch(
            work.x,
            work.topk_idx,
            work.topk_weights,
            layout=self._case.layout,
            capacity=work.capacity,
            quantize="fp8" if work.quantize else None,
        )

    def _refill(self) -> None:
        self._work.refill(list(self._expert_outputs.values()))

    def _check(self, operation: _Operation, results: Results, when: str) -> None:
        got, y = results
        mismatch = None if got is None else self._work.dispatch_mismatch(got)
        if mismatch is None and y is not None:
            mismatch = self._work.combine_mismatch(y, self._ep.nodes)
        name = operation.name.replace("_", " ")
        if operation.expert_output:
            name += f" from {operation.expert_output} memory"
        require_no_mismatch(self._ctx, mismatch, f"{self._case}; {name}, {when}")

    def _in_heap(self, operation: _Operation, results: Results) -> bool:
        """Whether the tensors that belong in the heap really were there."""
        tensors = []
        if (got := results[0]) is not None and not self._low_latency:
            tensors.append(got.x[0] if isinstance(got.x, tuple) else got.x)
        if operation.expert_output:
            tensors.append(self._expert_outputs[operation.expert_output])
        return all(self._ep.in_heap(tensor) for tensor in tensors if tensor.numel())
