"""How much of a modelled NVLink large batches fill, on the default SMs. No NVLink is involved.

The ranks are processes that share one GPU under MPS, and run the kernels of link_model/. Eight
whole ranks would need more than its SMs and its memory, so there are two ways to make room:

slices    Eight ranks with their true routing. Each has the same fraction of a GPU's default SMs,
          and of its link, its tokens and its window, so an SM has the work it would have there.
whole     Two or four ranks with all of those. A token goes to every other rank, and there are as
          many more tokens as keep the link's bytes those of one rank of eight.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ferry_ep
import figures
import processes
import torch
import torch.distributed as dist
from ferry_ep.cli import launch
from ferry_ep.cli.errors import CommandError
from figures import Figures

if TYPE_CHECKING:
    from ferry_ep.cli.rank_context import RankContext

TOKENS, HIDDEN, TOPK, EXPERTS_A_RANK = 4096, 7168, 8, 32
FP8_BYTES, BF16_BYTES = HIDDEN + HIDDEN // 32, 2 * HIDDEN
RANKS_A_TOKEN = 5.29
"""The mean among eight, under uniform routing."""
STAGING_BYTES = 128 << 20
"""What the default window gives large batches. A smaller window gives them its own size."""
TIMEOUT = 10.0


@dataclass(frozen=True)
class Link:
    gb_per_s: int
    latency_ns: int

    def set(self, fraction: float = 1) -> None:
        rate = ctypes.c_double(self.gb_per_s * fraction)
        ctypes.CDLL(None).ferry_set_link(self.gb_per_s, rate, self.latency_ns)
        torch.cuda.synchronize()

    def prove(self) -> figures.Row:
        self.set()
        results = (ctypes.c_double * 3)()
        ctypes.CDLL(None).ferry_measure_link(results)
        return {
            "Set to": str(self),
            "A copy from a peer, GB/s": results[0],
            "To a peer": results[1],
            "A dependent read, µs": results[2] / 1000,
        }

    def share(self, layout: str, sliced: bool) -> tuple[int, float, dict[str, Any]]:
        """Sets a rank's link. Gives the default SMs, its fraction of a GPU, and its options."""
        self.set()
        (alone,) = ferry_ep.thread_group(1)
        with ferry_ep.Communicator(alone, 1, "cuda", heap_bytes=0) as ep:
            default_sms = ep.info.rank_layout_sms if layout == "rank" else ep.info.num_sms
        sms = 2 * max(default_sms // 12, 1) if sliced else default_sms
        fraction = sms / default_sms
        self.set(fraction)
        options = {
            "num_sms": sms,
            "window_bytes": int(STAGING_BYTES * fraction),
            "small_batch": 0,
            "heap_bytes": (2 if sliced else 8) << 30,
        }
        return default_sms, fraction, options

    def __str__(self) -> str:
        return f"{self.gb_per_s} GB/s, {self.latency_ns / 1000:g} µs"


def routing(ranks: int, tokens: int, rank: int) -> torch.Tensor:
    generator = torch.Generator("cuda").manual_seed(rank)

    def uniform(*shape: int) -> torch.Tensor:
        return torch.rand(*shape, generator=generator, device="cuda")

    if ranks == 8:
        return uniform(tokens, ranks * EXPERTS_A_RANK).topk(TOPK).indices
    # Two slots for each rank, used so that a rank has as many rows for each that crosses.
    ids = uniform(tokens, ranks, EXPERTS_A_RANK).topk(2).indices
    ids += EXPERTS_A_RANK * torch.arange(ranks, device="cuda")[:, None]
    ids[..., 1][uniform(tokens, ranks) > TOPK / RANKS_A_TOKEN - 1] = -1
    ids[:, rank][uniform(tokens) > (ranks - 1) / 7] = -1
    return torch.nn.functional.pad(ids.flatten(1), (0, TOPK - 2 * ranks), value=-1)


def slots_of(ids: torch.Tensor) -> torch.Tensor:
    """From all ranks' ids, the slots by source, token and destination."""
    return (ids[..., None] // EXPERTS_A_RANK == torch.arange(len(ids), device="cuda")).sum(2)


def busiest(rows: torch.Tensor) -> int:
    """The most that any link carries one way, of rows by source, token and destination."""
    pairs = rows.sum(1).fill_diagonal_(0)
    return int(max(pairs.sum(0).max(), pairs.sum(1).max()))


def require_model() -> None:
    if not hasattr(ctypes.CDLL(None), "ferry_set_link"):
        sys.exit("error: put the library of the target ferry_link_model in LD_PRELOAD")


class Case:
    """One layout on one link. The rows are small integers, so every sum is known exactly."""

    def __init__(self, ctx: RankContext, link: Link, layout: str) -> None:
        self.ctx, self.link, self.layout = ctx, link, layout
        sliced = ctx.size == 8
        self.default_sms, self.fraction, options = link.share(layout, sliced)
        self.options = options | {"timeout": TIMEOUT}
        tokens = round(
            TOKENS * (self.fraction if sliced else RANKS_A_TOKEN * 7 / 8 / (ctx.size - 1))
        )
        everyone = torch.stack([routing(ctx.size, tokens, rank) for rank in range(ctx.size)])
        self.slots = slots_of(everyone)
        self.ids = everyone[ctx.rank]
        self.weights = torch.ones(tokens, TOPK, device="cuda")
        self.x = torch.randint(-7, 8, (tokens, HIDDEN), device="cuda", dtype=torch.bfloat16)
        self.fp8 = self.x.to(torch.float8_e4m3fn), torch.rand(tokens, HIDDEN // 128, device="cuda")
        rows = self.slots.clamp(max=1) if layout == "rank" else self.slots
        self.capacity = int(rows[:, :, ctx.rank].sum())
        self.sums = self.x * rows[ctx.rank].sum(1, keepdim=True)
        self.experts = ctx.size * EXPERTS_A_RANK

    def time(self, call: Callable[[], Any], row_bytes: int, every_slot: bool = False) -> float:
        """The percentage of the link that calls back to back take, where it is busiest."""
        calls, samples = 8 if self.ctx.size == 8 else 4, []
        for _ in range(4):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self.ctx.barrier()
            kept = [call()]  # This one lines the ranks up.
            start.record()
            kept += [call() for _ in range(calls)]
            end.record()
            del kept
            torch.cuda.synchronize()
            samples.append(max(self.ctx.all_gather(start.elapsed_time(end))) * 1e6 / calls)
        rows = self.slots if every_slot else self.slots.clamp(max=1)
        most = busiest(rows) * row_bytes
        return 100 * most / statistics.median(samples[1:]) / (self.link.gb_per_s * self.fraction)

    def check(self, name: str, sums: torch.Tensor) -> None:
        if not all(self.ctx.all_gather(torch.equal(sums, self.sums))):
            raise CommandError(f"the result of {name} is wrong")

    def round_trips(
        self, name: str, dispatch: Callable[[Any], Any], combine: Callable[[Any, Any], Any]
    ) -> Iterator[tuple[str, float]]:
        """``dispatch(x)`` gives the rows and a plan for ``combine(rows, plan)``."""
        yield f"{name}, FP8 dispatch", self.time(lambda: dispatch(self.fp8), FP8_BYTES)
        (rows, _), plan = dispatch(self.fp8)
        self.check(f"{name}'s FP8 dispatch", combine(rows.bfloat16(), plan))
        yield f"{name}, BF16 dispatch", self.time(lambda: dispatch(self.x), BF16_BYTES)
        rows, plan = dispatch(self.x)
        ordinary = rows.clone()
        self.check(f"{name}'s combine", combine(ordinary, plan))
        yield f"{name}, combine", self.time(lambda: combine(ordinary, plan), BF16_BYTES)

    def native(self, reduction: Any) -> Iterator[tuple[str, float]]:
        name = self.layout.title()
        options = self.options | {"reduction": reduction}
        with ferry_ep.Communicator(dist.group.WORLD, self.experts, "cuda", **options) as ep:

            def dispatch(x: Any) -> tuple[Any, Any]:
                layout: Any = self.layout
                got = ep.dispatch(x, self.ids, self.weights, layout=layout, capacity=self.capacity)
                return got.x, got.plan

            exact = reduction == "exact"
            if not exact:
                yield from self.round_trips(name, dispatch, ep.combine)
            rows, plan = dispatch(self.x)
            name += ", exact combine from the heap" if exact else ", combine from the heap"
            self.check(name, ep.combine(rows, plan))
            yield name, self.time(lambda: ep.combine(rows, plan), BF16_BYTES, every_slot=exact)

    def drop_in(self) -> Iterator[tuple[str, float]]:
        import deep_ep

        # A heap that the caller has asked for would take the BF16 outputs too.
        options = {name: value for name, value in self.options.items() if name != "heap_bytes"}
        group, ids, weights = dist.group.WORLD, self.ids, self.weights
        if self.layout == "rank":
            buffer = deep_ep.Buffer(group, explicitly_destroy=True, options=options)
            *layout, _ = buffer.get_dispatch_layout(ids, self.experts)
            per_rank, per_block, per_expert, mask = layout

            def dispatch(x: Any) -> tuple[Any, Any]:
                got = buffer.dispatch(x, None, per_rank, per_block, mask, per_expert, ids, weights)
                return got[0], got[4]

        else:
            buffer = deep_ep.ElasticBuffer(
                group, num_max_tokens_per_rank=1 << 15, explicitly_destroy=True, options=options
            )

            def dispatch(x: Any) -> tuple[Any, Any]:
                got = buffer.dispatch(x, ids, weights, num_experts=self.experts, do_expand=True)
                return got[0], got[3]

        name = "`deep_ep` V1" if self.layout == "rank" else "`deep_ep` V2, expanded"
        yield from self.round_trips(name, dispatch, lambda *args: buffer.combine(*args)[0])
        buffer.destroy()


@torch.no_grad()
def run(ctx: RankContext, options: argparse.Namespace) -> dict[str, Any]:
    links = [Link(rate, latency) for rate in options.gb_per_s for latency in options.latency_ns]
    proofs = [link.prove() for link in links] if (ctx.rank, ctx.size) == (0, 8) else []
    ctx.barrier()
    table: dict[str, figures.Row] = {}
    for index, link in enumerate(links):
        ctx.progress(str(link), index / len(links))
        for layout in ("rank", "expert"):
            case = Case(ctx, link, layout)
            rows = [(f"{layout.title()} layout's default SMs", case.default_sms)]
            rows += [*case.native("fast"), *(case.native("exact") if layout == "expert" else ())]
            for name, value in (*rows, *case.drop_in()):
                table.setdefault(name, {"Call, % of the link": name})[str(link)] = value
    return {"device": torch.cuda.get_device_name(), "proof": proofs, "filled": list(table.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "--ranks",
        type=int,
        choices=(2, 4, 8),
        default=8,
        help="8 takes slices, and proves the model",
    )
    parser.add_argument("--gb-per-s", type=int, nargs="+", default=[160, 370])
    parser.add_argument("--latency-ns", type=int, nargs="+", default=[2000, 3000])
    figures.add_option(parser)
    options = parser.parse_args()
    if min(options.gb_per_s) <= 0 or min(options.latency_ns) < 0:
        parser.error("a rate must be above 0, and a latency 0 or more")
    require_model()

    processes.offer_drop_in()
    job = launch.Job("nvlink:run", options, options.ranks, "cuda", TIMEOUT)
    report = processes.run(job, share_a_gpu=True)
    hardware = f"a model of NVLink on one {report.pop('device')}"
    out = Figures(hardware, options.json, f"LD_PRELOAD={os.environ['LD_PRELOAD']}")
    for name, rows in report.items():
        for row in rows:
            out.add(name, row)


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(f"error: {error}")
