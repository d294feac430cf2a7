"""What each rank of a stress job runs: bursts of random operations, whose results it checks."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

import ferry_ep
from ferry_ep.cli import options
from ferry_ep.cli.errors import CommandError
from ferry_ep.cli.rank_context import RankContext
from ferry_ep.cli.stress import transfer, workload
from ferry_ep.cli.stress.oracle import Oracle
from ferry_ep.cli.stress.settings import Settings
from ferry_ep.cli.stress.transfer import Tensors
from ferry_ep.cli.stress.workload import Operation, Step, Workload

_BURSTS_BETWEEN_TIME_CHECKS = 10
_SECONDS_BETWEEN_REPORTS = 5


@dataclass
class _Tally:
    """One rank's totals."""

    sums: Counter[str] = field(default_factory=Counter)
    transports: set[str] = field(default_factory=set)

    def add_link(self, ep: ferry_ep.Communicator) -> None:
        self.transports |= {path.transport for path in ep.paths()} - {"self"}
        if link := ep.network():
            self.sums.update(bytes_sent=link.bytes_sent, messages_refused=link.messages_refused)


class _Deadline:
    """Reports progress, and says when the time is up. Rank 0's clock decides for every rank."""

    def __init__(self, ctx: RankContext, settings: Settings, operations: int | None) -> None:
        self._ctx, self._seconds, self._operations = ctx, settings.seconds, operations
        self.began = self._next_report = time.monotonic()

    def is_up(self, operations: int) -> bool:
        now = time.monotonic()
        of_time = (now - self.began) / self._seconds if self._seconds else 0.0
        if now >= self._next_report:
            self._next_report = now + _SECONDS_BETWEEN_REPORTS
            done = max(of_time, operations / self._operations if self._operations else 0.0)
            step = f"job {self._ctx.seat.job}: {operations:,} operations checked"
            self._ctx.progress(step, min(done, 1.0))
        return self._ctx.all_gather(of_time >= 1)[0]


def run(ctx: RankContext, settings: Settings) -> dict[str, Any]:
    """The job's entry in the report."""
    torch.set_num_threads(1)
    first = next(workload.segments(settings.start))[1].start
    end = None if settings.operations is None else settings.start + settings.operations
    ctx.wait_for_other_jobs()
    deadline = _Deadline(ctx, settings, None if end is None else end - first)
    tally, done, communicators, time_is_up = _Tally(), 0, 0, False

    for segment, numbers in workload.segments(settings.start):
        if end is not None:
            numbers = range(numbers.start, min(numbers.stop, end))
        if time_is_up or not numbers:
            break
        runner = _Runner(ctx, settings, Workload(settings, ctx.seat.job, segment, ctx.rank))
        for count, steps in enumerate(runner.work.bursts(numbers), 1):
            tally.sums["rows_checked"] += runner.burst(steps)
            done += sum(step.call != "wait" for step in steps)
            if count % _BURSTS_BETWEEN_TIME_CHECKS == 0 and (time_is_up := deadline.is_up(done)):
                break
        ctx.barrier()
        tally.add_link(runner.ep)
        nodes, communicators = runner.ep.nodes, communicators + 1
        # This is not in a ``finally``, since closing would wait for the operations in flight.
        runner.ep.close()
        del runner

    tallies = ctx.all_gather(tally)
    sums = ("rows_checked", "bytes_sent", "messages_refused")
    return {
        "operations": done,
        **{name: sum(each.sums[name] for each in tallies) for name in sums},
        "communicators": communicators,
        "nodes": list(nodes),
        "transports": sorted({name for each in tallies for name in each.transports}),
        "began": deadline.began,
        "ended": time.monotonic(),
    }


class _Runner:
    """Makes one segment's communicator, and runs bursts on it."""

    def __init__(self, ctx: RankContext, settings: Settings, work: Workload) -> None:
        self.work, self._device = work, ctx.device
        self.ep = ferry_ep.Communicator(
            dist.group.WORLD,
            workload.EXPERTS_PER_RANK * ctx.size,
            ctx.device,
            timeout=settings.timeout,
            node_id=options.node_id(ctx.rank, ctx.size, settings.nodes),
            **work.options,
        )
        self._oracle = Oracle(
            settings.seed, ctx.seat.job, ctx.rank, self.ep.nodes, self.ep.reduction
        )
        self._plans: dict[int, ferry_ep.Plan] = {}

    def burst(self, steps: list[Step]) -> int:
        """Make the calls, check all their results, and say how many rows those had."""
        operations = [step.operation for step in steps if step.call != "wait"]
        uploaded = transfer.upload(list(map(self._oracle.inputs, operations)), self._device)
        inputs = dict(zip(operations, uploaded, strict=True))
        for operation, tensors in inputs.items():
            if operation.in_heap:
                rows = tensors["rows"]
                tensors["rows"] = self.ep.empty(rows.shape, rows.dtype)
                tensors["rows"].view(torch.uint8).copy_(rows.view(torch.uint8))

        outputs = self._make_calls(steps, inputs)
        results = transfer.download([outputs[each] for each in operations], self._device)
        for operation, arrays in zip(operations, results, strict=True):
            if mismatch := self._oracle.mismatch(operation, arrays):
                chosen = ", ".join(f"{name}={value}" for name, value in self.work.options.items())
                raise CommandError(f"{mismatch}.\nThe communicator has {chosen}")

        kept = {routing.made_by for routing in self.work.kept}
        self._plans = {number: plan for number, plan in self._plans.items() if number in kept}
        return sum(
            len(route.sent_to) if operation.kind == "combine" else int((route.source >= 0).sum())
            for operation in operations
            for route in [operation.routing.route]
        )

    def _make_calls(
        self, steps: list[Step], inputs: dict[Operation, Tensors]
    ) -> dict[Operation, Tensors]:
        pending: dict[Operation, ferry_ep.Pending[Any]] = {}
        outputs: dict[Operation, Tensors] = {}
        current: Operation | None = None
        try:
            for step in steps:
                current = step.operation
                if step.delay:
                    time.sleep(step.delay)
                if step.call == "send":
                    pending[current] = self._begin(current, inputs[current], half=True)
                elif step.call == "wait":
                    outputs[current] = self._take(current, pending.pop(current).wait())
                else:
                    result = self._begin(current, inputs[current], half=False)
                    outputs[current] = self._take(current, result)
            current = None
            # A GPU reports errors asynchronously, and one must not be mistaken for a wrong result.
            self.ep.check()
        except ferry_ep.Error as error:
            numbers = [operation.number for operation in inputs]
            where = current or f"operations {numbers[0]} to {numbers[-1]}"
            raise type(error)(f"seed {self._oracle.seed}, {where}: {error}") from error
        return outputs

    def _begin(self, operation: Operation, tensors: Tensors, half: bool) -> Any:
        ep, routing, rows = self.ep, operation.routing, tensors["rows"]
        if operation.kind == "combine":
            combine = ep.combine_send if half else ep.combine
            plan = self._plans[routing.made_by]
            return combine(rows, plan, weighted=operation.weighted, bias=tensors.get("bias"))
        dispatch = ep.dispatch_send if half else ep.dispatch
        x = (rows, tensors["scales"]) if operation.scales else rows
        form: dict[str, Any] = {
            "quantize": operation.quantize,
            "global_scale": tensors.get("global scale"),
            "scale_layout": operation.scale_layout,
        }
        if operation.kind == "replay":
            return dispatch(x, plan=self._plans[routing.made_by], **form)
        return dispatch(
            x,
            tensors["expert ids"],
            tensors["weights"],
            layout=routing.layout,
            alignment=routing.alignment,
            capacity=routing.capacity,
            num_experts=routing.experts,
            **form,
        )

    def _take(self, operation: Operation, result: Any) -> Tensors:
        """Name the parts of a result as the oracle does, and keep a new plan."""
        if operation.kind == "combine":
            return {"sums": result}
        if operation.kind == "dispatch":
            self._plans[operation.number] = result.plan
        rows, scales = result.x if isinstance(result.x, tuple) else (result.x, None)
        parts = {
            "counts": result.counts,
            "rows": rows,
            "scales": scales,
            "weights": result.weights,
            "expert ids": result.topk_idx,
        }
        return {name: part for name, part in parts.items() if part is not None}
