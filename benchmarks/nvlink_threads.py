"""The combines of nvlink.py's slices, with the ranks as threads. No NVLink is involved.

Processes on one GPU each run their own copy of the kernels, which slows the long loops of a sum.
Threads share one copy, as the SMs of a rank that has its own GPU do. A figure is for a single call.
"""

from __future__ import annotations

import argparse
import os

import figures
import nvlink
import one_gpu
import torch
from figures import Figures
from nvlink import Link
from throughput import Bench


def filled(link: Link, layout: str, in_heap: bool) -> float:
    _, fraction, options = link.share(layout, sliced=True)
    bench = Bench(fraction)
    eps = one_gpu.communicators(**options | ({} if in_heap else {"heap_bytes": 0}))
    microseconds = bench.combine(eps, bench.dispatch(eps, layout, fp8=False)[1])
    rows = nvlink.busiest(nvlink.slots_of(torch.stack(bench.batch.ids)).clamp(max=1))
    return 100 * rows * nvlink.BF16_BYTES / (1000 * microseconds) / (link.gb_per_s * fraction)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    figures.add_option(parser)
    arguments = parser.parse_args()
    nvlink.require_model()

    hardware = f"a model of NVLink on {one_gpu.hardware()}"
    out = Figures(hardware, arguments.json, f"LD_PRELOAD={os.environ['LD_PRELOAD']}")
    links = Link(160, 2000), Link(370, 2000)
    for layout in ("rank", "expert"):
        for in_heap in (False, True):
            name = f"{layout.title()}, combine{' from the heap' if in_heap else ''}"
            shares = {str(link): filled(link, layout, in_heap) for link in links}
            out.add("filled", {"Call, % of the link": name, **shares})


if __name__ == "__main__":
    main()
