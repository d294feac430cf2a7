"""Checks and times ``ep.experts`` on one case, beside the bare GEMMs and the composed layer."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ferry_ep import Communicator
from ferry_ep.cli.bench import network
from ferry_ep.cli.bench.compare import require_no_mismatch
from ferry_ep.cli.bench.layer_workload import LayerWorkload, Results
from ferry_ep.cli.bench.measure import communicator, summarise
from ferry_ep.cli.bench.settings import Case, Settings
from ferry_ep.cli.bench.timer import Timer
from ferry_ep.cli.rank_context import RankContext

# Two right layers that round to bf16 at different points differ by about 0.005, and by about 0.02
# if that changes some of their roundings to FP8.
_TOLERANCES = {"bf16": 0.02, "fp8": 0.05}
# About 2 ms. A layer and its backward pass take the host far longer to enqueue than a dispatch.
_HEAD_START_CYCLES = 4_000_000


def measure_layer(ctx: RankContext, settings: Settings, case: Case) -> dict[str, Any]:
    """The case's entry under the report's ``layers``."""
    with communicator(ctx, settings) as ep:
        work = LayerWorkload(ctx, settings, case, ep)
        ctx.barrier()
        measure = partial(_measure_pass, ctx, settings, ep, work)
        passes = {
            "forward": measure(backward=False),
            "forward_backward": measure(backward=True) if case.dtype == "bf16" else None,
        }
        return {
            "tokens": case.tokens,
            "dtype": case.dtype,
            "local_experts": ep.local_experts,
            "capacity": work.capacity,
            "rows_by_rank": work.rows_by_rank,
            "gemm_rows": work.gemm_rows,
            "network": network.describe(ctx, ep),
            **passes,
        }


def _measure_pass(
    ctx: RankContext, settings: Settings, ep: Communicator, work: LayerWorkload, backward: bool
) -> dict[str, Any]:
    layers = {"composed": work.composed, "experts": work.experts}
    got = work.run(work.experts, backward)
    ep.check()
    ran = "; ".join(sorted(set(ctx.all_gather(ep.info.layer))))
    expected = work.run(work.composed, backward)
    ep.check()
    context = f"ep.experts, {'with gradients' if backward else 'under no_grad'}, {ran}"
    require_no_mismatch(ctx, _mismatch(got, expected, _TOLERANCES[work.dtype]), context)
    del got, expected

    saved = {}
    if backward:
        saved = {name: max(ctx.all_gather(work.saved_bytes(each))) for name, each in layers.items()}

    calls = {"gemms": partial(work.gemms, backward)} | {
        name: partial(work.run, each, backward) for name, each in layers.items()
    }
    staged_before = ep.info.slow_calls.heap
    samples = Timer(ctx, ep, _HEAD_START_CYCLES).time_in_turn(calls, settings.iterations)
    heap_was_full = any(ctx.all_gather(ep.info.slow_calls.heap > staged_before))
    times = {name: summarise(each) for name, each in samples.items()}

    flops_per_row = (18 if backward else 6) * settings.model.hidden * settings.model.intermediate
    entry: dict[str, Any] = {"ran": ran, "heap_was_full": heap_was_full}
    for name, own in times.items():
        rows = work.gemm_rows if name == "gemms" else sum(work.rows_by_rank) / ctx.size
        entry[name] = own | {
            "over_gemms": own["median_us"] / times["gemms"]["median_us"],
            "tflop_per_s": rows * flops_per_row / own["median_us"] / 1e6,
            "saved_bytes": saved.get(name),
        }
    return entry


def _mismatch(got: Results, expected: Results, tolerance: float) -> str | None:
    for name, wanted in expected.items():
        error = torch.linalg.vector_norm(got[name] - wanted, dtype=torch.float32)
        size = torch.linalg.vector_norm(wanted, dtype=torch.float32)
        if name == "gradient of topk_weights":
            # Each value is a dot product of about this size. One may cancel to nearly zero, but
            # its rounding error does not, which matters where a rank has only a few.
            size = size.clamp(min=expected["output"].shape[1] ** 0.5)
        if not error <= tolerance * size:  # NaN fails too.
            return (
                f"the {name} differs from the composed layer's by {float(error / size):.3g} of "
                f"its norm, and the limit is {tolerance}"
            )
    return None
