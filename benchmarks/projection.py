"""A projection for clusters that Ferry has not run on. Nothing here is a measurement of them.

A call takes as long as the slowest of three: NVLink, the NIC, and the SMs. The bytes on each are
counted from DeepSeek-V3's routing. The links are taken to run at their full rate, and an SM at the
rate that results/ shows for it. Latency, congestion and skew are left out, so it is a lower bound.
"""

from __future__ import annotations

import argparse
import math
from dataclasses import dataclass
from typing import Any

import figures
import peers
import publish
from ferry_ep.cli.bench import routing
from ferry_ep.cli.bench.models import PRESETS
from figures import Figures
from row_counts import RowCounts

MODEL = PRESETS[0]
TOKENS, SAMPLED, NODE_SIZE = 4096, 256, 8
H800_GB_PER_S = 160
MEASURED_SMS = 4  # With so few SMs, the ranks' shared HBM was not the limit.


@dataclass(frozen=True)
class Call:
    name: str
    operation: str
    reduction: str
    row_bytes: int


CALLS = (
    Call("FP8 dispatch", "dispatch", "fast", MODEL.hidden + 4 * MODEL.hidden // 128),
    Call("fast combine", "combine", "fast", 2 * MODEL.hidden),
    Call("exact combine", "combine", "exact", 2 * MODEL.hidden),
)


def megabytes(call: Call, kind: str, ranks: int, nodes: int) -> dict[str, float]:
    """What a rank sends by each link, and what its SMs read and write."""
    ids = routing.draw(kind, MODEL, ranks, SAMPLED, seed=0)
    counts = RowCounts(ids, MODEL.experts, nodes, "expert", call.reduction)
    rows = {
        "NVLink": counts.within_nodes(call.operation),
        "NIC": counts.crossing(call.operation),
        "SMs": counts.kernel_passes(call.operation),
    }
    return {name: n / ranks * TOKENS / SAMPLED * call.row_bytes / 1e6 for name, n in rows.items()}


def sm_rate(call: Call, internode: bool) -> float:
    """The GB/s of one SM, from the eight ranks that shared an H100 as one node or as two."""

    def rows_of(name: str) -> list[dict[str, Any]]:
        tables = publish.load(name)["tables"]
        return [row for row in tables["times"] if row["Layout, call"] == f"Expert, {call.name}"]

    if internode:
        (time,) = (row["µs"] for row in rows_of("gpu_nodes") if row["SMs"] == MEASURED_SMS)
    else:
        time = rows_of("throughput")[0][f"Direct, {MEASURED_SMS} SMs"]
    moved = megabytes(call, "uniform", 8, 2 if internode else 1)["SMs"]
    return float(moved * 1e3 / time / MEASURED_SMS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--nvlink",
        type=float,
        default=H800_GB_PER_S,
        metavar="GB/S",
        help="as on an H800. An H100 has 370",
    )
    parser.add_argument("--nic", type=float, default=50, metavar="GB/S")
    parser.add_argument("--sms", type=int, default=24, help="the expert layout's default")
    figures.add_option(parser)
    options = parser.parse_args()
    if min(options.nvlink, options.nic, options.sms) <= 0:
        parser.error("every number must be above 0")

    out = Figures(
        f"a projection for nodes of {NODE_SIZE} GPUs, with NVLink at {options.nvlink:g} GB/s, "
        f"a NIC of {options.nic:g} GB/s for each GPU, and {options.sms} SMs",
        options.json,
    )
    for ranks in (8, 16, 32, 64, 256):
        for call in CALLS:
            moved = megabytes(call, "grouped", ranks, ranks // NODE_SIZE)
            each_sm = sm_rate(call, internode=ranks > NODE_SIZE)
            rates = {"NVLink": options.nvlink, "NIC": options.nic, "SMs": options.sms * each_sm}
            times = {name: moved[name] * 1e3 / rate for name, rate in rates.items()}
            limit = max(times, key=times.__getitem__)
            link = "NIC" if ranks > NODE_SIZE else "NVLink"
            comparable = call.reduction == "fast" and options.nvlink == H800_GB_PER_S
            published = peers.V1_PUBLISHED.get(ranks, {}) if comparable else {}
            out.add(
                "projection",
                {
                    "GPUs, call": f"{ranks}, {call.name}",
                    "NVLink, MB": moved["NVLink"],
                    "NIC, MB": moved["NIC"] or None,
                    "GB/s an SM": each_sm,
                    "Projected µs": times[limit],
                    "Limit": limit,
                    "SMs that fill the links": math.ceil(
                        options.sms * times["SMs"] / max(times["NVLink"], times["NIC"])
                    ),
                    "Projected GB/s": moved[link] * 1e3 / times[limit],
                    "DeepEP V1, published": published.get(call.operation),
                },
            )


if __name__ == "__main__":
    main()
