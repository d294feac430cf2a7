"""Whole-call times of 4096-token batches, with all eight ranks running at once."""

from __future__ import annotations

import argparse
import functools
from typing import Any

import one_gpu
import torch
from ferry_ep import Communicator, Dispatched
from one_gpu import HIDDEN, RANKS, Batch, sample, time_together, to_numpy

CAPACITY = {"rank": 22_500, "expert": 34_000}
REPEATS = 5


class Bench:
    def __init__(self) -> None:
        self.batch = Batch(4096)
        self.streams = [torch.cuda.Stream() for _ in range(RANKS)]
        self.routes = {name: self.batch.routes(name, rows) for name, rows in CAPACITY.items()}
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
            capacity = CAPACITY[layout]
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
            times[f"{layout}, FP8 dispatch"] = self.dispatch(eps, layout, fp8=True)[0]
            times[f"{layout}, BF16 dispatch"], got = self.dispatch(eps, layout, fp8=False)
            times[f"{layout}, {combine}"] = self.combine(eps, got)
            del got
        eps = make(reduction="exact")
        times["expert, exact combine"] = self.combine(eps, self.dispatch(eps, "expert", False)[1])
        return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--direct", type=int, nargs="*", default=[4, 8], metavar="SMS")
    parser.add_argument("--staged", type=int, nargs="*", default=[14], metavar="SMS")
    arguments = parser.parse_args()

    bench = Bench()
    columns = {f"direct {sms}": bench.run(num_sms=sms) for sms in arguments.direct}
    columns |= {f"staged {sms}": bench.run(num_sms=sms, heap_bytes=0) for sms in arguments.staged}
    print(f"{torch.cuda.get_device_name()}: microseconds, by path and SMs a rank")
    print(" " * 24 + "".join(f"{name:>11}" for name in columns))
    for row in next(iter(columns.values())):
        print(f"{row:24}" + "".join(f"{times[row]:11.0f}" for times in columns.values()))


if __name__ == "__main__":
    main()
