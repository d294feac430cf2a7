"""Ferry on the CPU beside torch's all-to-all on gloo, and MPI's Alltoallv with packing.

Start it with mpirun. DeepSeek-V3's shape, BF16, the expert layout and `fast`, on a thread a rank.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import ferry_ep
import figures
import torch
import torch.distributed as dist
from ferry_ep.cli import machine
from ferry_ep.cli.bench import routing
from ferry_ep.cli.bench.models import PRESETS
from ferry_ep.cli.bench.torch_exchange import TorchExchange
from figures import Figures
from mpi4py import MPI
from torch import Tensor

MODEL = PRESETS[0]
WORLD = MPI.COMM_WORLD
ROW_BYTES = 2 * MODEL.hidden


class MpiExchange:
    """Dispatch and combine by Alltoallv. It reuses its buffers, so no call takes a page fault."""

    def __init__(self, most_rows: int) -> None:
        shape = (most_rows, MODEL.hidden)
        self._packed, self._arrived, self._rows = torch.zeros(3, *shape, dtype=torch.bfloat16)
        self._row = MPI.BYTE.Create_contiguous(ROW_BYTES).Commit()

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out, into = (t.view(torch.uint8).numpy() for t in (rows, self._arrived))
        WORLD.Alltoallv([out, sent, self._row], [into, received, self._row])
        return self._arrived[: sum(received)]

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Any]:
        slots = ids.flatten().argsort(stable=True)
        sending = torch.bincount(ids.flatten(), minlength=MODEL.experts)
        arriving = torch.empty_like(sending)
        WORLD.Alltoall(sending.numpy(), arriving.numpy())
        sent, received = torch.stack([sending, arriving]).view(2, WORLD.size, -1).sum(2).tolist()
        local = torch.arange(MODEL.experts // WORLD.size).repeat(WORLD.size)
        regroup = local.repeat_interleave(arriving).argsort(stable=True)
        packed = torch.index_select(x, 0, slots // MODEL.topk, out=self._packed[: len(slots)])
        arrived = self._all_to_all(packed, sent, received)
        rows = torch.index_select(arrived, 0, regroup, out=self._rows[: len(regroup)])
        return rows, (slots, regroup, sent, received, weights)

    def combine(self, rows: Tensor, plan: Any) -> Tensor:
        slots, regroup, sent, received, weights = plan
        packed = torch.index_select(rows, 0, regroup.argsort(), out=self._packed[: len(rows)])
        return torch.nn.functional.embedding_bag(
            slots.argsort().view(weights.shape),
            self._all_to_all(packed, received, sent),
            mode="sum",
            per_sample_weights=weights.to(rows.dtype),
        )


def milliseconds(call: Callable[[], object], repeats: int) -> float:
    """The median of the slowest rank's times."""
    times = []
    for _ in range(repeats + 1):
        WORLD.Barrier()
        start = time.perf_counter()
        call()
        times.append(WORLD.allreduce(time.perf_counter() - start, MPI.MAX) * 1e3)
    return float(statistics.median(times[1:]))


def measure(ep: ferry_ep.Communicator, tokens: int, repeats: int) -> dict[str, dict[str, float]]:
    torch.manual_seed(WORLD.rank)
    ids = torch.from_numpy(routing.draw("uniform", MODEL, WORLD.size, tokens, 0)[WORLD.rank])
    x, weights = torch.randn(tokens, MODEL.hidden).bfloat16(), torch.rand(ids.shape)
    gloo = TorchExchange(dist.group.WORLD, WORLD.size, MODEL.experts, by_rank=False)
    first = ep.dispatch(x, ids, weights)
    wanted = x.float() * weights.sum(1, keepdim=True)
    mpi = MpiExchange(max(len(first.x), ids.numel()))

    def by_ferry() -> tuple[Any, Any]:
        got = ep.dispatch(x, ids, weights)
        return got.x, got.plan

    def by_gloo() -> tuple[Tensor, Any]:
        (rows,), plan = gloo.dispatch([x], ids, weights)
        return rows, plan

    ways: dict[str, tuple[Callable[[], Any], Callable[[Any, Any], Tensor]]] = {
        "Ferry": (by_ferry, ep.combine),
        "MPI": (lambda: mpi.dispatch(x, ids, weights), mpi.combine),
        "torch": (by_gloo, gloo.combine),
    }

    def time_way(name: str) -> dict[str, float]:
        dispatch, combine = ways[name]
        rows, plan = dispatch()
        close = torch.allclose(combine(rows, plan).float(), wanted, rtol=2**-5, atol=0)
        if not WORLD.allreduce(close and torch.equal(rows, first.x), MPI.LAND):
            raise SystemExit(f"{name}'s result is wrong")
        return {
            "Dispatch": milliseconds(dispatch, repeats),
            "Combine": milliseconds(lambda: combine(rows, plan), repeats),
            "Round trip": milliseconds(lambda: combine(*dispatch()), repeats),
        }

    return {name: time_way(name) for name in ways}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--iterations", type=int, default=9)
    figures.add_option(parser)
    options = parser.parse_args()
    if min(options.tokens, options.iterations) < 1 or MODEL.experts % WORLD.size:
        parser.error(f"every number must be at least 1, and the ranks must divide {MODEL.experts}")

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = f"file://{WORLD.bcast(folder)}/store"
        dist.init_process_group("gloo", rendezvous, rank=WORLD.rank, world_size=WORLD.size)
        with ferry_ep.Communicator(WORLD, MODEL.experts, "cpu", num_sms=1) as ep:
            times = measure(ep, options.tokens, options.iterations)
        dist.destroy_process_group()
        WORLD.Barrier()
    if WORLD.rank != 0:
        return
    library = MPI.Get_library_version().partition(",")[0]
    hardware = f"{machine.cpu_name()}, {library}, torch {torch.__version__.partition('+')[0]}"
    out = Figures(hardware, options.json, f"mpirun -n {WORLD.size}")
    for call, own in times["Ferry"].items():
        row: figures.Row = {"Call": call, "Ferry, ms": own}
        for peer in ("MPI", "torch"):
            row |= {f"{peer}, ms": times[peer][call], f"Times {peer}": times[peer][call] / own}
        out.add("times", row)


if __name__ == "__main__":
    main()
