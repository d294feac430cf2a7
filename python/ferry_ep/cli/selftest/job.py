"""One rank's part of the self-test."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

import ferry_ep
from ferry_ep.cli.selftest import golden
from ferry_ep.reference import Array

if TYPE_CHECKING:
    from ferry_ep.cli.rank_context import RankContext

_MIB = 1 << 20
_PATHS: dict[str, dict[str, int]] = {
    "small": {"heap_bytes": 64 * _MIB},
    "direct": {"small_batch": 0, "heap_bytes": 64 * _MIB},
    "staged": {"small_batch": 0, "heap_bytes": 0, "window_bytes": _MIB},
}


@dataclass(frozen=True)
class _BackEnd:
    name: str
    variables: dict[str, str]
    group: Any = None
    """The torch process group of the portable route, or None for a native back end."""


def _back_ends(ctx: RankContext, device: torch.device, route: str) -> Iterator[_BackEnd]:
    if route != "portable":
        variable, engines = "FERRY_CPU_ISA", ["avx512", "avx2", "portable"]
        if device.type == "cuda":
            variable, engines = "FERRY_CUDA_COPY", ["tma", "vector"]
        for engine in engines:
            yield _BackEnd(f"{device.type}, {engine}", {variable: engine})
    if route != "native":
        backend = dist.Backend.default_device_backend_map[device.type]
        # NCCL refuses two ranks of one host on one GPU.
        if len(set(ctx.all_gather(device))) < ctx.size:
            os.environ.update(NCCL_HOSTID=f"ferry-{ctx.rank}", NCCL_IB_DISABLE="1")
        native_only = {"FERRY_VERIFY": "0", "FERRY_TRACE": ""}
        name = f"{device.type}, all-to-all on {backend}"
        yield _BackEnd(name, native_only, dist.new_group(backend=backend))


def _to_device(array: Array, device: torch.device) -> torch.Tensor:
    bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    return bits.view(getattr(torch, array.dtype.name)).to(device)


def _to_host(tensor: torch.Tensor | None) -> Array | None:
    if tensor is None:
        return None
    return np.asarray(tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.element_size()}")))


def _run_case(ep: ferry_ep.Communicator, case: golden.Case, device: torch.device) -> golden.Parts:
    rank = ep.rank
    ids, weights = (_to_device(each[rank], device) for each in case.routing)
    x = _to_device(case.by_token("x", rank), device)
    if case.quantize:
        how: dict[str, Any] = {"quantize": case.quantize, "scale_layout": case.scale_layout}
        if case.global_scale is not None:
            how["global_scale"] = _to_device(case.global_scale, device)
        pair = ep.dispatch(x, ids, **how, **case.options).x
        return {"dispatch": [_to_host(part) for part in pair]}

    given = _to_device(case.by_row("output", rank), device)
    output = ep.empty(given.shape, given.dtype).copy_(given).requires_grad_()
    got = ep.dispatch(x.requires_grad_(), ids, weights.requires_grad_(), **case.options)
    y = ep.combine(output, got.plan, bias=x.detach())
    rows: Any = got.x
    of_sums, of_rows = (
        _to_device(case.by_token("sums", rank), device),
        _to_device(case.by_row("rows", rank), device),
    )
    torch.autograd.backward([y, rows], [of_sums, of_rows])
    parts = {
        "dispatch": [rows, got.counts, got.weights, got.topk_idx],
        "combine": [y],
        "gradient of the experts' output": [output.grad],
        "gradient of the tokens": [x.grad],
        "gradient of the weights": [None if case.layout == "rank" else weights.grad],
    }
    return {name: [_to_host(each) for each in tensors] for name, tensors in parts.items()}


def _check_back_end(
    ctx: RankContext, back_end: _BackEnd, device: torch.device, timeout: float
) -> dict[str, Any]:
    wanted = golden.committed()
    os.environ.update(back_end.variables)
    portable = back_end.group is not None
    entry: dict[str, Any] = {"name": back_end.name, "route": "portable" if portable else "native"}
    entry |= {"matched": 0, "differences": [], "not_run": [], "complete": True}
    for nodes, reduction in sorted({(case.nodes, case.reduction) for case in golden.CASES}):
        cases = [
            case for case in golden.CASES if (case.nodes, case.reduction) == (nodes, reduction)
        ]
        for path in ["direct"] if portable or nodes > 1 else _PATHS:
            options: dict[str, Any] = _PATHS[path] | {
                "reduction": reduction,
                "node_id": str(cases[0].node_of(ctx.rank)),
                "route": entry["route"],
                "timeout": timeout,
            }
            try:
                ep = ferry_ep.Communicator(back_end.group, golden.EXPERTS, device, **options)
            except (ferry_ep.EnvironmentError, ferry_ep.UsageError) as error:
                # A copy engine or instruction set that the hardware lacks does not make the test
                # incomplete, since no job here can use it.
                lacked = any(f"{name} is " in str(error) for name in back_end.variables)
                entry["complete"] = lacked
                # The advice to unset a variable is for those who set it themselves.
                reason = str(error).removesuffix("; unset it") if lacked else str(error)
                entry["not_run"].append(("across nodes: " if nodes > 1 else "") + reason)
                return entry
            with ep:
                own = [golden.digests(_run_case(ep, case, device)) for case in cases]
                everyone = ctx.all_gather(own)
            for index, case in enumerate(cases):
                for part, found in golden.fingerprints(
                    [theirs[index] for theirs in everyone]
                ).items():
                    expected = wanted[case.name][part]
                    if found == expected:
                        entry["matched"] += 1
                    else:
                        where = {
                            "case": case.name,
                            "path": None if portable else path,
                            "part": part,
                        }
                        entry["differences"].append(where | {"found": found, "expected": expected})
    return entry


def run(ctx: RankContext, settings: tuple[str, str, float]) -> dict[str, Any]:
    kind, route, timeout = settings
    os.environ.setdefault("FERRY_TRANSPORT", "tcp")  # Both nodes are this machine.
    device = torch.device("cpu")
    if kind != "cpu":
        module = torch.get_device_module(kind)
        device = torch.device(kind, ctx.rank % max(module.device_count(), 1))
        module.set_device(device)
    entries: list[dict[str, Any]] = []
    for back_end in _back_ends(ctx, device, route):
        ctx.progress(back_end.name, len(entries) / 4)
        entries.append(_check_back_end(ctx, back_end, device, timeout))
    return {"torch": torch.__version__, "back_ends": entries}
