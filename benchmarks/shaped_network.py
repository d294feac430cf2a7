"""Two nodes of CPU ranks on a link slow enough to be the limit, beside iperf3 and plain torch.

The nodes are network namespaces, so this needs root, iproute2 and iperf3.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import figures
import namespaces
from ferry_ep.cli import launch, machine, mps
from ferry_ep.cli.bench.models import preset
from ferry_ep.cli.bench.settings import Request, Settings, resolve
from ferry_ep.cli.errors import CommandError
from ferry_ep.cli.progress import showing_progress
from figures import Figures
from namespaces import INTERFACE, Host
from row_counts import RowCounts

if TYPE_CHECKING:
    from ferry_ep.cli.rank_context import RankContext

Entry = dict[str, Any]

NODES = 2
IPERF_SECONDS = 3


def iperf(hosts: list[Host], streams: int) -> float:
    """The bytes a second that each host delivers while both send at once."""
    client, server = hosts
    # Should this process be killed, the server ends by itself.
    serve = f"iperf3 --server --one-off --idle-timeout 10 --forceflush --bind {server.address}"
    with subprocess.Popen(server.command(*serve.split()), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            if not any(b"listening" in line for line in process.stdout):
                raise CommandError("iperf3's server did not start. Install version 3.10 or later")
            printed = client.run(
                f"iperf3 --client {server.address} --bidir --parallel {streams} --omit 1 "
                f"--time {IPERF_SECONDS} --json"
            )
        finally:
            process.kill()
    totals = json.loads(printed)["end"]
    ways = ("sum_received", "sum_received_bidir_reverse")
    return float(sum(totals[way]["bits_per_second"] for way in ways)) / 2 / 8


def run(ctx: RankContext, job: tuple[Settings, list[Host]]) -> Entry:
    """What each rank runs: everything on the shaped link, and then again with no limit."""
    settings, hosts = job
    shaped = _measure(ctx, settings, "shaped", 0.0)
    if ctx.rank == 0:
        for host in hosts:
            host.limit(None)
    return {"shaped": shaped, "unshaped": _measure(ctx, settings, "unshaped", 0.6)}


def _measure(ctx: RankContext, settings: Settings, link: str, done: float) -> Entry:
    from ferry_ep.cli.bench import baselines, measure

    fast, exact = settings.cases
    ctx.progress(f"{link}: fast", done)
    fast_entry, _ = measure.measure(ctx, settings, fast)
    ctx.progress(f"{link}: exact", done + 0.1)
    exact_entry, _ = measure.measure(ctx, settings, exact, only=("combine", "round_trip"))
    ctx.progress(f"{link}: plain torch", done + 0.2)
    baseline = baselines.torch_baseline(ctx, settings, fast, fast_entry["num_sms"])
    return {"fast": fast_entry, "exact": exact_entry, "torch": baseline}


def _rows(settings: Settings, measured: Entry, ceiling: float) -> list[Entry]:
    """Rates are what one node sends, as a mean of the two."""
    shaped, unshaped = measured["shaped"], measured["unshaped"]
    rows = []
    for case in settings.cases:
        counts = RowCounts.of(settings, case)
        runs = (link[case.reduction]["operations"] for link in (shaped, unshaped))
        for operation, unlimited in zip(*runs, strict=True):
            name, microseconds = operation["name"], operation["median_us"]
            useful = counts.crossing(name) * 2 * settings.model.hidden / NODES
            wire = sum(operation["network"]["bytes_sent"]) / NODES
            rows.append(
                {
                    "name": name if name == "dispatch" else f"{case.reduction} {name}",
                    "median_us": microseconds,
                    "unshaped_us": unlimited["median_us"],
                    "useful_bytes": useful,
                    "wire_bytes": wire,
                    "useful_share": useful / microseconds * 1e6 / ceiling,
                    "wire_share": wire / microseconds * 1e6 / ceiling,
                    "torch_us": shaped["torch"][name]["median_us"],
                    "torch_unshaped_us": unshaped["torch"][name]["median_us"],
                }
            )
    return rows


def _show(report: Entry, path: Path | None) -> None:
    link = report["measured"]["shaped"]["fast"]["network"]
    out = Figures(
        f"{report['cores']} cores of an {machine.cpu_name()}, with {link['library']}, where iperf3 "
        f"delivered {report['iperf3_bytes_per_s'] / 1e6:.1f} MB/s each way",
        path,
    )
    for row in report["rows"]:
        out.add(
            "times",
            {
                "Call": row["name"].replace("_", " "),
                "Ferry, ms": row["median_us"] / 1e3,
                "Rows, % of iperf3": 100 * row["useful_share"],
                "Bytes beyond the rows, %": 100 * (row["wire_bytes"] / row["useful_bytes"] - 1),
                "torch, ms": row["torch_us"] / 1e3,
                "Speed-up": row["torch_us"] / row["median_us"],
                "Ferry unshaped, ms": row["unshaped_us"] / 1e3,
            },
        )
    out.save(**report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--mbit-per-s", type=int, default=1000, help="the limit on each direction")
    add("--ranks-per-node", type=int, default=4)
    add("--tokens", type=int, default=1024)
    add("--iterations", type=int, default=5)
    figures.add_option(parser)
    options = parser.parse_args()
    size = options.ranks_per_node
    if min(options.mbit_per_s, size, options.tokens, options.iterations) < 1:
        parser.error("every number must be at least 1")
    if not shutil.which("iperf3"):
        raise CommandError("iperf3 is not on the PATH. Install it")

    request = Request(
        preset("DeepSeek-V3"),
        ranks=NODES * size,
        tokens=(options.tokens,),
        reductions=("fast", "exact"),
        iterations=options.iterations,
    )
    settings = resolve(request, machine.probe("cpu"), mps=False, local_ranks=None)
    load = os.getloadavg()[0]
    variables = (f"GLOO_SOCKET_IFNAME={INTERFACE}", f"FERRY_INTERFACE={INTERFACE}")
    with namespaces.hosts(NODES, options.mbit_per_s) as hosts, showing_progress() as progress:
        progress("iperf3", 0.0)
        ceiling = iperf(hosts, streams=size)
        prefixes = [host.command("env", "FERRY_TRANSPORT=tcp", *variables) for host in hosts]
        job = launch.Job(
            "shaped_network:run", (settings, hosts), settings.ranks, "cpu", settings.timeout
        )
        by_rank = [prefixes[rank // size] for rank in range(settings.ranks)]
        measured = launch.run(job, mps.absent(), progress, by_rank)

    report = {
        "mbit_per_s": options.mbit_per_s,
        "ranks_per_node": size,
        "tokens": options.tokens,
        "cores": machine.cores(),
        "load": load,
        "iperf3_bytes_per_s": ceiling,
        "rows": _rows(replace(settings, nodes=NODES), measured, ceiling),
        "measured": measured,
    }
    _show(report, options.json)


if __name__ == "__main__":
    try:
        main()
    except (CommandError, namespaces.UnavailableError) as error:
        sys.exit(f"error: {error}")
