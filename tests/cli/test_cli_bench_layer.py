"""``ferry-ep bench --layer`` on the CPU."""

from __future__ import annotations

import io
from types import SimpleNamespace
from typing import Any

import ferry_ep
import numpy as np
import pytest
from ferry_ep.cli.bench import display, routing, settings
from ferry_ep.cli.bench.models import Model
from ferry_ep.cli.machine import Machine
from rich.console import Console

torch = pytest.importorskip("torch")

from ferry_ep.cli.bench.layer import _mismatch  # noqa: E402
from ferry_ep.cli.bench.layer_workload import LayerWorkload  # noqa: E402
from ferry_ep.cli.bench.timer import Timer  # noqa: E402

HIDDEN, INTERMEDIATE, TOPK = 256, 96, 3
SMALL = (
    f"bench --layer --device cpu --hidden {HIDDEN} --intermediate {INTERMEDIATE} --topk {TOPK} "
    "--iterations 2"
)
ALONE: Any = SimpleNamespace(
    rank=0,
    size=1,
    device=torch.device("cpu"),
    on_gpu=False,
    barrier=lambda: None,
    all_gather=lambda value: [value],
)

# Replaces Communicator.experts, on rank 1 only.
WRAP_EXPERTS = """
import ferry_ep
real = ferry_ep.Communicator.experts
def experts(ep, *args, **options):
    y = real(ep, *args, **options)
    return {} if ep.rank == 1 else y
ferry_ep.Communicator.experts = experts
"""


def test_one_rank_by_default(command: Any) -> None:
    report = command.report(f"{SMALL} --experts 8 --tokens 1,400")
    assert (report["format"], report["version"], report["cases"]) == ("ferry-ep-bench", 1, [])
    assert (report["settings"]["layer"], report["settings"]["ranks"]) == (True, 1)
    assert report["warnings"] == []
    few, many = report["layers"]
    assert (few["capacity"], few["gemm_rows"]) == (TOPK, 8)
    rows = 400 * TOPK
    assert (many["capacity"], many["gemm_rows"], many["rows_by_rank"]) == (rows, rows, [rows])

    for name, passes in (("forward", 1), ("forward_backward", 3)):
        assert many[name]["ran"].startswith("composed: ")
        flops = passes * 2 * rows * HIDDEN * 3 * INTERMEDIATE
        for way in ("gemms", "composed", "experts"):
            figures = many[name][way]
            time = figures["median_us"]
            assert figures["tflop_per_s"] == pytest.approx(flops / time / 1e6)
            assert figures["over_gemms"] == pytest.approx(time / many[name]["gemms"]["median_us"])
            assert (figures["saved_bytes"] is None) == (name == "forward" or way == "gemms")

    # The rows and the experts' output; gate and up, which share a storage; silu(gate); and the
    # product. The plan adds less than x would.
    activations = rows * (2 * HIDDEN + 4 * INTERMEDIATE) * 2
    saved = many["forward_backward"]["composed"]["saved_bytes"]
    assert activations <= saved < activations + 400 * HIDDEN * 2

    screen = io.StringIO()
    display.show(report, Console(file=screen, width=80))
    text = screen.getvalue()
    assert f"hidden {HIDDEN}, intermediate {INTERMEDIATE}, 8 experts" in text
    assert text.count("bare GEMMs") == text.count("ran composed: ") == 4


def test_skewed_routing_across_nodes_with_a_rank_that_holds_no_expert(command: Any) -> None:
    command.environment["FERRY_TRANSPORT"] = "tcp"
    report = command.report(
        f"{SMALL} --experts 4 --tokens 200 --routing skewed --ranks 3 --nodes 2"
    )
    ids = routing.draw("skewed", Model("test", HIDDEN, 4, TOPK), ranks=3, tokens=200, seed=0)
    (layer,) = report["layers"]
    assert layer["rows_by_rank"] == [np.sum(ids // 2 == rank) for rank in range(3)]
    assert layer["capacity"] == max(layer["rows_by_rank"]) > layer["gemm_rows"]
    assert layer["network"]["nodes"] == [0, 0, 1]


def test_fp8_has_only_the_forward_pass_and_is_checked(command: Any) -> None:
    line = f"{SMALL} --intermediate 128 --experts 4 --tokens 20 --ranks 2 --dtype fp8"
    report = command.report(line)
    (layer,) = report["layers"]
    assert (layer["dtype"], layer["forward_backward"]) == ("fp8", None)
    display.show(report, Console(file=(screen := io.StringIO()), width=80))
    assert "FP8, capacity" in screen.getvalue()
    assert "backward" not in screen.getvalue()
    command.inject(WRAP_EXPERTS.format("y * 1.1 if isinstance(args[3], tuple) else y"))
    assert "and the limit is 0.05" in command.run(line, status=1)[1]


def test_a_routing_file_and_a_full_heap(command: Any) -> None:
    ids = np.random.default_rng(0).integers(-1, 8, (3000, TOPK))
    np.save(command.folder / "ids.npy", ids)
    command.environment["FERRY_HEAP_BYTES"] = "2M"
    out, _ = command.run(f"{SMALL} --experts 8 --routing ids.npy")
    assert f"capacity {np.sum(ids >= 0)}" in out
    assert "Raise FERRY_HEAP_BYTES" in out


@pytest.mark.parametrize(
    ("sabotage", "message"),
    [
        ("y * 1.05", "the output differs from the composed layer's by 0.05"),
        ("y * float('nan')", "the output differs from the composed layer's by nan"),
        ("2 * y - y.detach()", "the gradient of "),
    ],
    ids=["scaled", "NaN", "gradient"],
)
def test_a_wrong_layer_fails(command: Any, sabotage: str, message: str) -> None:
    command.inject(WRAP_EXPERTS.format(sabotage))
    out, err = command.run(f"{SMALL} --experts 8 --tokens 20 --ranks 2 --json", status=1)
    assert out == ""
    assert err.count("error: wrong result") == 1
    assert message in err


@pytest.mark.parametrize("backward", [False, True])
def test_the_bare_gemms_do_a_layers_work(backward: bool) -> None:
    from torch.utils.flop_counter import FlopCounterMode

    model = Model("test", HIDDEN, 8, TOPK, intermediate=INTERMEDIATE)
    request = settings.Request(model, layer=True, tokens=(16,))
    chosen = settings.resolve(request, Machine(1, 0, 1 << 40), False, None)
    with ferry_ep.Communicator(ferry_ep.thread_group(1)[0], 8, "cpu") as ep:
        work = LayerWorkload(ALONE, chosen, chosen.cases[0], ep)
    with FlopCounterMode(display=False) as counter:
        work.gemms(backward)
    forward = 2 * 16 * TOPK * HIDDEN * 3 * INTERMEDIATE
    assert counter.get_total_flops() == forward * (3 if backward else 1)


def test_a_lone_routing_gradient_that_cancels_is_no_wrong_result() -> None:
    model = Model("test", HIDDEN, 8, 1, intermediate=128)
    with ferry_ep.Communicator(ferry_ep.thread_group(1)[0], 8, "cpu") as ep:
        ep._why_composed = ""  # The fused layer rounds at other points than the composed one.
        for seed in range(16):
            request = settings.Request(model, layer=True, tokens=(1,), seed=seed)
            chosen = settings.resolve(request, Machine(1, 0, 1 << 40), False, None)
            work = LayerWorkload(ALONE, chosen, chosen.cases[0], ep)
            got, expected = work.run(work.experts, True), work.run(work.composed, True)
            assert _mismatch(got, expected, 0.02) is None
    got["gradient of topk_weights"] += 1
    assert "topk_weights" in str(_mismatch(got, expected, 0.02))


def test_the_calls_take_turns() -> None:
    order: list[str] = []
    calls = {name: lambda name=name: order.append(name) for name in "abc"}
    with ferry_ep.Communicator(ferry_ep.thread_group(1)[0], 8, "cpu") as ep:
        samples = Timer(ALONE, ep).time_in_turn(calls, iterations=4)
    assert "".join(order) == "abc" * 5  # The first round warms up.
    assert [len(samples[name]) for name in "abc"] == [4, 4, 4]
