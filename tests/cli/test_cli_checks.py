"""The benchmark's checks can fail, and its narrow rows stand for real ones."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import ferry_ep
import ml_dtypes
import numpy as np
import pytest
from ferry_ep import reference
from ferry_ep.cli.bench import settings
from ferry_ep.cli.bench.models import Model
from ferry_ep.cli.machine import Machine

torch = pytest.importorskip("torch")

from ferry_ep.cli.bench import measure, rows  # noqa: E402
from ferry_ep.cli.bench.torch_exchange import TorchExchange  # noqa: E402
from ferry_ep.cli.bench.workload import Workload  # noqa: E402

CPU = torch.device("cpu")


def workload(**options: Any) -> Workload:
    request = settings.Request(Model("test", 400, 8, 3), ranks=1, tokens=(30,), **options)
    chosen = settings.resolve(request, Machine(1, 0, 1 << 40), False, None)
    alone: Any = SimpleNamespace(rank=0, size=1, device=CPU)
    return Workload(alone, chosen, chosen.cases[0])


@pytest.mark.parametrize("hidden", [1, 128, 200, 2880])
def test_quantising_commutes_with_widening(hidden: int) -> None:
    narrow = rows.narrow_rows((0,), np.arange(50), hidden)
    shuffle = rows.Shuffle.draw((1,), hidden, CPU)
    wide = rows.widen(rows.to_bits(narrow, CPU), shuffle.columns).numpy().view(ml_dtypes.bfloat16)
    assert wide.shape == (50, hidden)
    for whole, part, columns in zip(
        reference.quantize(wide),
        reference.quantize(narrow),
        (shuffle.columns, shuffle.groups),
        strict=True,
    ):
        assert torch.equal(rows.to_bits(whole, CPU), rows.widen(rows.to_bits(part, CPU), columns))


def test_rows_are_unique() -> None:
    drawn = [rows.narrow_rows((0, rank), np.arange(5000), 128) for rank in range(2)]
    assert len({row.tobytes() for row in np.concatenate(drawn)}) == 10000


@pytest.mark.parametrize("part", ["rows", "scales", "counts", "weights", "expert ids"])
def test_one_wrong_bit_in_dispatch_is_found(part: str) -> None:
    work = workload(layouts=("rank",), dtypes=("fp8",))
    with ferry_ep.Communicator(ferry_ep.thread_group(1)[0], 8, "cpu") as ep:
        got = ep.dispatch(work.x, work.topk_idx, work.topk_weights, layout="rank", capacity=30)
    assert work.dispatch_mismatch(got) is None
    tensor = {
        "rows": got.x[0],
        "scales": got.x[1],
        "counts": got.counts,
        "weights": got.weights,
        "expert ids": got.topk_idx,
    }[part]
    rows.as_bits(tensor)[(-1,) * tensor.dim()] ^= 1
    assert f"dispatch's {part}, row {len(tensor) - 1}," in str(work.dispatch_mismatch(got))


@pytest.mark.parametrize("by_rank", [False, True])
@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_the_baseline_is_checked(monkeypatch: Any, by_rank: bool, dtype: str) -> None:
    work = workload(dtypes=(dtype,))
    work.topk_idx[::4, 1] = work.topk_idx[5] = -1
    inputs = (work.x if dtype == "fp8" else (work.x,), work.topk_idx, work.topk_weights)
    exchange = TorchExchange(None, ranks=3, experts=8, by_rank=by_rank)
    assert exchange.mismatch(*inputs) is None
    right = exchange.combine
    monkeypatch.setattr(exchange, "combine", lambda x, plan: right(x.roll(1, 0), plan))
    assert exchange.mismatch(*inputs) is not None


@pytest.mark.parametrize("ranks", [72, 73, 1024])
def test_a_group_may_be_larger_than_a_node(ranks: int) -> None:
    request = settings.Request(Model("test", 128, 1024, 2), ranks=ranks, tokens=(1, 129))
    chosen = settings.resolve(request, Machine(1, 0, 1 << 40), False, 8)
    assert [measure._is_low_latency(chosen, case) for case in chosen.cases] == [True, False]
