"""Options, routing and defaults, with no rank started."""

from __future__ import annotations

import io
import re
import tracemalloc
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from ferry_ep.cli import app
from ferry_ep.cli.bench import routing, settings
from ferry_ep.cli.bench.models import preset
from ferry_ep.cli.bench.settings import GIB, Request
from ferry_ep.cli.errors import CommandError, InputError
from ferry_ep.cli.machine import Machine, probe_for_test
from ferry_ep.cli.worker import launcher_seat
from typer.testing import CliRunner

DEEPSEEK = preset("deepseek")
IDS = np.array([[0, 5, -1], [7, 7, 2]])


def saved(array: Any, save: Any = np.save) -> bytes:
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


def refusal(line: str) -> str:
    error = CliRunner().invoke(app, ["bench", "--device", "cpu", *line.split()]).exception
    assert isinstance(error, InputError)
    return str(error)


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i4", ">i8", "u1", ">u8"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_integer_file_reads_alike(
    tmp_path: Path, dtype: str, order: Any, version: Any
) -> None:
    ids = np.abs(IDS) if "u" in dtype else IDS
    with (tmp_path / "ids.npy").open("wb") as file:
        np.lib.format.write_array(file, ids.astype(dtype, order=order), version)
    loaded = routing.load(file.name)
    loaded.check_ids(experts=256)
    assert loaded.first(ranks=2, tokens=2).tolist() == [ids.tolist()] * 2
    assert loaded.first(ranks=1, tokens=1).tolist() == [ids[:1].tolist()]


BAD_FILES = {
    "the file is empty": b"",
    "not a .npy file": b"0,1,2\n3,4,5\n",
    "zip archive": saved(IDS, np.savez),
    "header is damaged": saved(IDS)[:30],
    "is cut short: int64 [2, 3] takes 48 bytes, and it has 47": saved(IDS)[:-1],
    "more after its first array": saved(IDS) * 2,
    "pickled Python objects": saved(IDS.astype(object)),
    "holds float64": saved(IDS * 1.0),
    "holds bool": saved(IDS > 0),
    "shape is [6]": saved(IDS.ravel()),
    "shape is [0, 3]": saved(IDS[:0]),
    "token 0, slot 1 has expert 500, but ids run from 0 to 255": saved(IDS.clip(0) * 100),
    "rank 0, token 0, slot 2 has expert -2": saved(IDS[None] * 2),
    "expert 65535, but ids run from 0 to 255. An unused slot is -1": saved(IDS.astype("u2")),
}


@pytest.mark.parametrize("cause", ["zip archive", "holds float64"])
def test_a_large_wrong_file_is_refused_by_its_start(tmp_path: Path, cause: str) -> None:
    with (tmp_path / "ids.npy").open("wb") as file:
        file.write(BAD_FILES[cause])
        file.truncate(1 << 26)
    tracemalloc.start()
    try:
        assert cause in refusal(f"--routing {file.name}")
        assert tracemalloc.get_traced_memory()[1] < 1 << 25
    finally:
        tracemalloc.stop()


def test_a_long_file_is_read_whole(tmp_path: Path) -> None:
    ids = np.arange(100_000).reshape(-1, 8)
    np.save(tmp_path / "ids.npy", ids)
    assert np.array_equal(routing.load(str(tmp_path / "ids.npy")).ids, ids)


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(tmp_path: Path, cause: str) -> None:
    (tmp_path / "ids.npy").write_bytes(BAD_FILES[cause])
    message = refusal(f"--routing {tmp_path}/ids.npy")
    assert "ids.npy: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--routing zipf", "neither a file nor one of uniform, grouped, skewed"),
        ("--routing ~no-such-user/ids.npy", "neither a file nor one of"),
        ("--routing .", "Is a directory"),
        ("--routing ids.npy --ranks 2", "is for 3 ranks, but the run has 2"),
        ("--routing ids.npy --topk 8", "top-k is 3, but --topk is 8"),
        ("--routing ids.npy --tokens 5", "has 2 tokens, but --tokens is 5"),
        ("--routing ids.npy --nodes 4", "for 3 ranks, but --nodes is 4"),
        ("--ranks 3 --nodes 4", "each node needs a rank and the run has 3"),
        ("--ranks 73", "73 ranks are too many"),
        ("--preset g", "must be one of DeepSeek-V3, "),
        ("--experts 4", "top-k is 8, but there are only 4 experts"),
        ("--preset mixtral --routing grouped", "Mixtral has no expert groups"),
        ("--experts 100 --routing grouped", "100 experts do not divide into 8 groups"),
        ("--experts 8 --routing grouped", "4 groups hold only 4 experts"),
        ("--layout rank --reduction exact", "no --reduction exact"),
        ("--layout flat", "'flat', but takes expert or rank or masked"),
        ("--intermediate 64", "only with --layer"),
        ("--layer --decode --staged --no-baseline", "Leave out --decode, --staged, --no-baseline"),
        ("--layer --layout rank", "Leave out --layout"),
        ("--layer --dtype fp8 --intermediate 192", "192, but a layer in FP8 needs multiples"),
        ("--layer --reduction exact --num-sms 4", "Leave out --reduction, --num-sms"),
        ("--layer --window-bytes 9 --balance 0", "Leave out --window-bytes, --balance"),
        ("--layer --intermediate 999999999", "lower --experts or --intermediate"),
        ("--tokens 4,0", "'0', but takes whole numbers"),
        ("--tokens 4,096", "'096', but takes whole numbers"),
    ],
)
def test_bad_options(tmp_path: Path, monkeypatch: Any, line: str, cause: str) -> None:
    monkeypatch.chdir(tmp_path)
    np.save("ids.npy", np.stack([IDS] * 3))
    assert cause in refusal(line)


@pytest.mark.parametrize("kind", routing.KINDS)
def test_drawn_routing(kind: str) -> None:
    ids = routing.draw(kind, DEEPSEEK, ranks=2, tokens=2000, seed=1)
    assert np.array_equal(ids, routing.draw(kind, DEEPSEEK, 2, 2000, seed=1))
    assert not np.array_equal(ids[0], ids[1])
    assert (np.diff(np.sort(ids), axis=2) > 0).all()
    assert (max(len(set(token // 32)) for token in ids[0]) <= 4) == (kind == "grouped")
    load = np.sort(np.bincount(ids.ravel(), minlength=256))[::-1]
    if kind == "skewed":
        assert load[15:25].sum() / load[55:65].sum() == pytest.approx(3, rel=0.2)
    else:
        assert load[0] < 2 * load[-1]


@pytest.mark.parametrize(
    ("machine", "mps", "ranks", "tokens"),
    [
        (Machine(cores=2, gpus=0, memory_bytes=16 * GIB), False, 2, 1024),
        (Machine(cores=4, gpus=0, memory_bytes=2 * GIB), False, 2, 512),
        (Machine(cores=16, gpus=1, memory_bytes=79 * GIB), True, 8, 4096),
        (Machine(cores=16, gpus=1, memory_bytes=79 * GIB), False, 2, 4096),
        (Machine(cores=8, gpus=1, memory_bytes=6 * GIB), True, 2, 2048),
        (Machine(cores=64, gpus=4, memory_bytes=79 * GIB), False, 4, 4096),
    ],
)
def test_defaults_fit_the_machine(machine: Machine, mps: bool, ranks: int, tokens: int) -> None:
    chosen = settings.resolve(Request(DEEPSEEK), machine, mps, local_ranks=None)
    assert (chosen.ranks, [case.tokens for case in chosen.cases]) == (ranks, [tokens])


@pytest.mark.parametrize(("gpus", "experts"), [(1, 32), (8, 256)])
def test_a_layer_has_one_rank_for_each_gpu(gpus: int, experts: int) -> None:
    request = Request(replace(DEEPSEEK, experts=experts), layer=True)
    chosen = settings.resolve(request, Machine(16, gpus, 79 * GIB), True, local_ranks=None)
    assert (chosen.ranks, [case.tokens for case in chosen.cases]) == (gpus, [4096])


@pytest.mark.parametrize(("rank", "cause"), [("one", "RANK is 'one'"), ("2", "below WORLD_SIZE")])
def test_a_launchers_bad_variable_is_named(monkeypatch: Any, rank: str, cause: str) -> None:
    seat = {"RANK": rank, "WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    for name, value in seat.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=cause):
        launcher_seat()


def test_mpirun_must_say_where_ranks_meet(monkeypatch: Any) -> None:
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in {"RANK": 0, "SIZE": 2, "LOCAL_RANK": 0, "LOCAL_SIZE": 1}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))
    assert "mpirun -x MASTER_ADDR=host -x MASTER_PORT=" in refusal("")


@pytest.mark.parametrize(
    ("ranks", "nodes", "ids"), [(None, 2, "01"), (None, 3, "012"), (8, 3, "00011122")]
)
def test_ranks_are_split_into_nodes(ranks: int | None, nodes: int, ids: str) -> None:
    request = Request(DEEPSEEK, ranks=ranks, nodes=nodes)
    chosen = settings.resolve(request, Machine(2, 0, 64 * GIB), False, None)
    assert [chosen.node_id(rank) for rank in range(chosen.ranks)] == list(ids)


def test_a_batch_that_cannot_fit_is_refused() -> None:
    with pytest.raises(InputError, match=re.escape("available 4.0 GiB. Lower --tokens")):
        settings.resolve(Request(DEEPSEEK, tokens=(65536,)), Machine(2, 0, 4 * GIB), False, None)


@pytest.mark.parametrize(
    ("shape", "options", "axes"),
    [
        ((1024, 3, 2), "", "[ranks, tokens, topk]"),
        ((1024, 3, 2), "--ranks 2", "[ranks, tokens, topk]"),
        ((2, 3, 2), "--tokens 1024", "[ranks, tokens, topk]"),
        ((8, 1024), "", "[tokens, topk]"),
    ],
)
def test_a_file_with_other_axes_is_told_which_are_read(
    tmp_path: Path, shape: tuple[int, ...], options: str, axes: str
) -> None:
    np.save(tmp_path / "ids.npy", np.zeros(shape, int))
    message = refusal(f"--routing {tmp_path}/ids.npy {options}")
    assert f"{list(shape)}, which is read as {axes}" in message
    assert "ids[:, layer]" in message
    assert "--ranks" not in message


@pytest.mark.parametrize(
    ("by_file", "local_ranks", "advice"),
    [(False, None, "Lower --ranks"), (True, None, "Save the routing"), (False, 64, "Have the")],
)
def test_ranks_that_cannot_fit_are_lowered_where_they_were_set(
    by_file: bool, local_ranks: int | None, advice: str
) -> None:
    file = routing.RoutingFile("ids.npy", np.zeros((64, 3, 2), int)) if by_file else None
    request = Request(DEEPSEEK, file=file, ranks=64)
    with pytest.raises(InputError, match=f"GiB. {advice}") as caught:
        settings.resolve(request, Machine(2, 0, 4 * GIB), False, local_ranks)
    assert set(re.findall(r"--\w+", str(caught.value))) <= set(advice.split())


def test_a_broken_gpu_does_not_pass_on_the_cpus_results(tmp_path: Path, monkeypatch: Any) -> None:
    monkeypatch.setattr("ferry_ep.cli.machine._DEVICES", tmp_path)
    monkeypatch.setattr("ferry_ep.cli.machine._gpu_memories", lambda: ([], "no driver"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert probe_for_test("auto").device == "cpu"
    (tmp_path / "nvidia0").touch()
    for name in ("stress", "selftest"):
        error = CliRunner().invoke(app, [name]).exception
        assert isinstance(error, CommandError)
        assert "GPU cannot be tested: no driver" in str(error)
    assert probe_for_test("cpu").device == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert probe_for_test("auto").device == "cpu"
