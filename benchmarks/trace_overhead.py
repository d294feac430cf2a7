"""What FERRY_TRACE adds to a round trip that has no experts in it, with and without fingerprints.

The same ranks hold an untraced communicator, a second one to show the noise, and the traced ones.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import ferry_ep
import figures
import numpy as np
import two_cores
from figures import Figures
from two_cores import in_turns

MODES = ("untraced", "again", "traced", "fingerprints")
CPU_SETS, CPU_EXPERTS, TOPK, HIDDEN = 10, 64, 8, 7168


@contextlib.contextmanager
def variables(mode: str, folder: str) -> Iterator[None]:
    values = {
        "FERRY_TRACE": folder if mode in MODES[2:] else "",
        "FERRY_TRACE_FINGERPRINTS": str(int(mode == "fingerprints")),
    }
    with mock.patch.dict(os.environ, values):
        yield


def row(tokens: int, times: dict[str, list[float]]) -> figures.Row:
    """A mode's cost is the median of its ratios to the untraced time of the same turn."""
    base, *others = (np.array(times[mode]) for mode in MODES)
    costs = (f"{np.median(other / base) - 1:+.1%}" for other in others)
    names = ("Untraced again", "Traced", "With fingerprints")
    return {
        "Tokens": tokens,
        "Untraced, µs": float(np.median(base)),
        **dict(zip(names, costs, strict=True)),
    }


def on_cpu(folder: str, arguments: argparse.Namespace, group: two_cores.PipeGroup) -> None:
    out = Figures(two_cores.hardware(), arguments.json) if group.rank == 0 else None
    for tokens in arguments.tokens:
        batch = two_cores.Batch(group.rank, tokens, HIDDEN, CPU_EXPERTS, TOPK)
        times: dict[str, list[float]] = {mode: [] for mode in MODES}
        # Where a communicator's pages happen to lie changes its time by a few percent, so several
        # sets of communicators are measured.
        for _ in range(CPU_SETS):
            with contextlib.ExitStack() as stack:
                bursts = {}
                for mode in two_cores.ORDER.sample(MODES, len(MODES)):
                    with variables(mode, folder):
                        ep = ferry_ep.Communicator(group, CPU_EXPERTS, "cpu", num_sms=1)
                    batch.check(stack.enter_context(ep))
                    bursts[mode] = functools.partial(batch.burst, ep)
                for mode, taken in in_turns(bursts, arguments.turns).items():
                    times[mode] += taken
        if out:
            out.add("overhead", row(tokens, times))


def on_gpu(folder: str, arguments: argparse.Namespace) -> None:
    import decode
    import one_gpu
    import torch

    torch.set_grad_enabled(False)
    out, groups = Figures(one_gpu.hardware(), arguments.json), {}
    for mode in MODES:
        with variables(mode, folder):
            groups[mode] = one_gpu.communicators(reduction="exact", heap_bytes=0)
    streams = [torch.cuda.Stream() for _ in range(one_gpu.RANKS)]

    def small(tokens: int) -> Callable[[Any, int], None]:
        """The round trip that decode.py times with all ranks at once."""
        step = decode.Step(groups["untraced"], tokens, in_heap=False)

        def round_trip(ep: Any, rank: int) -> None:
            ep.combine(step.rows[rank], ep.dispatch(*step.inputs(rank), **step.options).plan)

        return round_trip

    def large(tokens: int) -> Callable[[Any, int], None]:
        batch = one_gpu.Batch(tokens)
        rows = batch.x[0].new_ones(tokens * one_gpu.TOPK * 5 // 4, one_gpu.HIDDEN)

        def round_trip(ep: Any, rank: int) -> None:
            inputs = batch.x[rank], batch.ids[rank], batch.weights[rank]
            ep.combine(rows, ep.dispatch(*inputs, capacity=len(rows), quantize="fp8").plan)

        return round_trip

    def burst(eps: list[Any], round_trip: Any, trips: int) -> Callable[[], float]:
        def round_trips(rank: int) -> None:
            for _ in range(trips):
                round_trip(eps[rank], rank)

        graphs = [decode.capture(round_trips, rank) for rank in range(one_gpu.RANKS)]
        return lambda: one_gpu.time_together(streams, lambda r: graphs[r].replay(), 1)[0] / trips

    gc.freeze()  # Each capture may collect garbage first.
    for tokens in arguments.tokens:
        round_trip, trips = (small(tokens), decode.TRIPS) if tokens <= 128 else (large(tokens), 1)
        bursts = {mode: burst(eps, round_trip, trips) for mode, eps in groups.items()}
        out.add("overhead", row(tokens, in_turns(bursts, arguments.turns)))
    for eps in groups.values():
        if any(ep.info.stuck for ep in eps):
            raise SystemExit("an operation failed, so these figures are void")
        for ep in eps:
            ep.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--turns", type=int, default=30)
    figures.add_option(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.device == "cuda":
            on_gpu(folder, arguments)
        else:
            two_cores.run(functools.partial(on_cpu, folder, arguments))


if __name__ == "__main__":
    main()
