"""Whole-call times of 4096-token batches, with all eight ranks running at once."""

from __future__ import annotations

import argparse
import functools
import os
from typing import Any

import figures
import one_gpu
import peers
import torch
from ferry_ep import Communicator, Dispatched
from figures import Figures
from one_gpu import HIDDEN, RANKS, Batch, sample, time_together, to_numpy

CAPACITY = {"rank": 22_500, "expert": 34_000}
REPEATS = 5


class Bench:
    def __init__(self, fraction: float = 1) -> None:
        self.batch = Batch(round(4096 * fraction))
        self.capacity = {name: round(rows * fraction) for name, rows in CAPACITY.items()}
        self.streams = [torch.cuda.Stream() for _ in range(RANKS)]
        self.routes = {name: self.batch.routes(name, rows) for name, rows in self.capacity.items()}
        self.fp8 = [
            (x.to(torch.float8_e4m3fn), torch.rand(len(x), HIDDEN // 128, device="cuda"))
            for x in self.batch.x
        ]

    def dispatch(
        self, eps: list[Communicator], layout: Any, fp8: bool
    ) -> tuple[float, list[Dispatched]]:
        batch = self.batch
        inputs: Any = self.fp8 if fp8 else batch.x

        def call(rank: int) -> Dispatched:
            routing = batch.ids[rank], batch.weights[rank]
            capacity = self.capacity[layout]
            return eps[rank].dispatch(inputs[rank], *routing, layout=layout, capacity=capacity)

        time, got = time_together(self.streams, call, REPEATS)
        for part in (0, 1) if fp8 else (...,):
            arrived = [sample(each.x[part]) for each in got]
            sent = [to_numpy(sample(each[part])) for each in inputs]
            one_gpu.check_dispatch(arrived, sent, self.routes[layout])
        return time, got

    def combine(self, eps: list[Communicator], got: list[Dispatched]) -> float:
        rows: list[Any] = [each.x for each in got]
        for part in rows:
            part.normal_()
        time, sums = time_together(
            self.streams, lambda rank: eps[rank].combine(rows[rank], got[rank].plan), REPEATS
        )
        one_gpu.check_combine(
            [sample(y) for y in sums],
            [sample(part) for part in rows],
            self.routes[got[0].plan.layout],
            eps[0].reduction,
        )
        return time

    def run(self, **options: Any) -> dict[str, float]:
        make = functools.partial(one_gpu.communicators, **options)
        times = {}
        eps = make()
        for layout, combine in (("rank", "combine"), ("expert", "fast combine")):
            times[f"{layout.title()}, FP8 dispatch"] = self.dispatch(eps, layout, fp8=True)[0]
            times[f"{layout.title()}, BF16 dispatch"], got = self.dispatch(eps, layout, fp8=False)
            times[f"{layout.title()}, {combine}"] = self.combine(eps, got)
            del got
        eps = make(reduction="exact")
        times["Expert, exact combine"] = self.combine(eps, self.dispatch(eps, "expert", False)[1])
        return times


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--direct", type=int, nargs="*", default=[4, 8], metavar="SMS")
    parser.add_argument("--staged", type=int, nargs="*", default=[14], metavar="SMS")
    figures.add_option(parser)
    arguments = parser.parse_args()

    verified = os.environ.get("FERRY_VERIFY") == "1"
    out = Figures(one_gpu.hardware(), arguments.json, "FERRY_VERIFY=1" if verified else "")
    bench = Bench()
    columns: dict[str, Any] = {f"Direct, {n} SMs": bench.run(num_sms=n) for n in arguments.direct}
    columns |= {f"Staged, {n} SMs": bench.run(num_sms=n, heap_bytes=0) for n in arguments.staged}
    beside = {} if verified else {"DeepEP V1": peers.V1, "DeepEP V2": peers.V2}
    for call in next(iter(columns.values()), ()):
        times = {name: column.get(call) for name, column in (columns | beside).items()}
        out.add("times", {"Layout, call": call, **times})


if __name__ == "__main__":
    main()
