"""Ferry's own cost between nodes: all the nodes' ranks are processes that share one GPU under MPS.

The environment chooses the link. The one in card_link/ is a copy within the card, which leaves the
kernels and the proxy as the limit. This says nothing about a real NIC.
"""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import figures
import processes
from ferry_ep.cli import launch, machine
from ferry_ep.cli.bench.models import preset
from ferry_ep.cli.bench.settings import Case, Request, Settings, resolve
from ferry_ep.cli.errors import CommandError
from figures import Figures
from row_counts import RowCounts

if TYPE_CHECKING:
    from ferry_ep.cli.rank_context import RankContext
    from ferry_ep.communicator import Reduction
    from ferry_ep.options import Layout


@dataclass(frozen=True)
class Row:
    layout: Layout
    dtype: str
    reduction: Reduction
    operation: str


ROWS = {
    "rank-fp8": Row("rank", "fp8", "fast", "dispatch"),
    "rank-bf16": Row("rank", "bf16", "fast", "dispatch"),
    "rank-combine": Row("rank", "bf16", "fast", "combine"),
    "expert-fp8": Row("expert", "fp8", "fast", "dispatch"),
    "expert-bf16": Row("expert", "bf16", "fast", "dispatch"),
    "fast-combine": Row("expert", "bf16", "fast", "combine"),
    "exact-combine": Row("expert", "bf16", "exact", "combine"),
}


def _cases(options: argparse.Namespace) -> dict[Case, dict[str, str]]:
    """For each case, the operations to time and the names of their rows."""
    cases: dict[Case, dict[str, str]] = {}
    for tokens in options.tokens:
        for sms in options.sms:
            for name in options.only or ROWS:
                row = ROWS[name]
                case = Case(tokens, row.layout, row.dtype, row.reduction, sms)
                cases.setdefault(case, {})[row.operation] = name
    return cases


def run(ctx: RankContext, job: tuple[Settings, argparse.Namespace]) -> dict[str, Any]:
    """What each rank runs."""
    import torch
    from ferry_ep.cli.bench import baselines, measure

    settings, options = job
    # The copy is timed as one node, since ranks that align over a network would not start together.
    copy = baselines.copy_speed(ctx, replace(settings, nodes=1))["gb_per_s"] * ctx.size / 500

    entries: list[dict[str, Any]] = []
    rows: list[figures.Row] = []
    for case, names in (cases := _cases(options)).items():
        ctx.progress(", ".join(names.values()), len(entries) / len(cases))
        chosen = replace(settings, iterations=options.iterations)
        entry, _ = measure.measure(ctx, chosen, case, only=names)
        entries.append(entry)
        if ctx.rank != 0:
            continue
        counts = RowCounts.of(settings, case)
        for operation in entry["operations"]:
            row_bytes = operation["bytes"] * ctx.size / sum(entry["rows_by_rank"])
            moved = counts.memory_passes(operation["name"]) * row_bytes
            operation["memory_tb_per_s"] = moved / operation["median_us"] / 1e6
            rows.append(_row(entry, operation, copy))
    name = torch.cuda.get_device_name(ctx.device) if ctx.on_gpu else machine.cpu_name()
    return {"copy_tb_per_s": copy, "cases": entries, "rows": rows, "device": name}


def _link(entry: dict[str, Any]) -> str:
    link = entry["network"]
    return (
        f"Link: {', '.join(link['transports'])} ({link['library']}), with "
        f"{link['memory_bytes'] / 1e6:.1f} MB of {' and '.join(link['memory'])} memory a rank; "
        f"window {entry['memory']['window_bytes'] / 1e6:.1f} MB; copies by {entry['copy_engine']}"
    )


def _row(entry: dict[str, Any], operation: dict[str, Any], copy: float) -> figures.Row:
    traffic, chunks = operation["network"], operation["network"]["chunks_sent"]
    memory, call = operation["memory_tb_per_s"], operation["name"].replace("_", " ")
    if call == "dispatch":
        call = f"{entry['dtype'].upper()} {call}"
    elif entry["layout"] != "rank":
        call = f"{entry['reduction']} {call}"
    if operation["expert_output"] != "ordinary" and not operation["in_heap"]:
        call += " (not in the heap)"
    return {
        "Layout, call": f"{entry['layout'].title()}, {call}",
        "SMs": entry["num_sms"],
        "µs": operation["median_us"],
        "GB/s that a rank sends": traffic["gb_per_s"],
        "Memory, % of a copy's rate": 100 * memory / copy,
        "Proxy's µs a chunk": traffic["proxy_us"] / chunks if chunks else None,
    }


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--nodes", type=int, default=2)
    add("--ranks-per-node", type=int, default=4)
    add("--sms", type=int, nargs="+", help="default: 14, or one thread on the CPU")
    add("--tokens", type=int, nargs="+", default=[4096], help="decode_nodes.py times decode")
    add("--only", nargs="+", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    add("--window-bytes", type=int)
    add("--iterations", type=int, default=5)
    add("--timeout", type=float, default=15, help="seconds to wait for a rank")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries out this script")
    figures.add_option(parser)
    options = parser.parse_args()
    options.sms = options.sms or [14 if options.device == "cuda" else 1]
    if options.nodes < 2:
        parser.error("--nodes must be at least 2. throughput.py measures one node")
    given = [options.window_bytes, options.iterations, options.timeout, options.ranks_per_node]
    if any(count is not None and count <= 0 for count in given + options.sms + options.tokens):
        parser.error("every number must be above 0")
    return options


def main() -> None:
    options = _options()
    ranks = options.nodes * options.ranks_per_node
    found = machine.probe(options.device)
    if found.gpus > 1:
        raise CommandError(f"{found.gpus} GPUs are visible. Pick one with CUDA_VISIBLE_DEVICES")
    request = Request(
        preset("DeepSeek-V3"),
        ranks=ranks,
        nodes=options.nodes,
        window_bytes=options.window_bytes,
        tokens=tuple(options.tokens),
        baseline=False,
        timeout=options.timeout,
    )
    settings = resolve(request, found, mps=True, local_ranks=None)

    job = launch.Job("gpu_nodes:run", (settings, options), ranks, found.device, options.timeout)
    result = processes.run(job, share_a_gpu=found.gpus > 0)

    names = ("UCX_TLS", "FERRY_GPUDIRECT", "LD_PRELOAD")
    variables = " ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
    out = Figures(f"one {result.pop('device')}", options.json, variables)
    print(_link(result["cases"][0]))
    for row in result.pop("rows"):
        out.add("times", row)
    out.save(**result)


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(f"error: {error}")
