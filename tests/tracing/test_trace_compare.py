"""``ferry-ep compare``, on real runs."""

import json
import shutil

import numpy as np
import pytest
from ferry_ep.cli.errors import InputError
from ferry_ep.cli.trace.difference import group_fingerprint
from support import tracing
from support.failures import raises
from support.steps import Step
from support.tracing import STORED, compare, finish, folder_of, only_group, traced, train
from support.worlds import ONE_CUDA, on_ranks

WORLDS = ("threads", *ONE_CUDA)


def record(me, name, steps=12, reduction="exact", path="small", table=None, **changes):
    """Gives the folder of a run with fingerprints."""
    ep = traced(me, name, prints=True, reduction=reduction, path=path, **me.wide_window(path))
    if table is not None:
        ep.set_placement(table)
    train(me, ep, steps, **changes)
    finish(me, ep)
    return folder_of(me, name)


def partial(a, b):
    """The last group's result, of a comparison that finds no difference but leaves things out."""
    return json.loads(tracing.run("compare", a, b, "--json", status=3))["groups"][-1]


def first(a, b):
    found = compare(a, b, differ=True)["difference"]
    return found["side"], found["kind"], found["ordinal"], found["ranks"]


@on_ranks(3, worlds=WORLDS)
def test_one_flipped_bit_in_an_experts_output_at_step_10(me):
    def flip(step, rows):
        if step == 9 and me.rank == 1:
            rows.view(np.uint16)[5, 17] ^= 1

    a, b = record(me, "a"), record(me, "b", experts=flip)
    if me.rank == 0:
        assert first(a, b) == ("input", "combine", 10, [1])
        said = " ".join(tracing.run("compare", a, b, status=1).split())
        assert "operation 20, combine number 10" in said
        assert "the experts' output, on rank 1. The cause lies in the model" in said
        assert first(STORED, b) == ("input", "combine", 10, [])


@pytest.mark.parametrize(
    ("path", "layout"),
    [
        ("small", {}),
        ("mixed", {"alignment": 8, "capacity": 300}),
        ("direct", {"layout": "masked", "capacity": 48}),
    ],
)
@on_ranks(1, 3, 5, worlds=WORLDS)
def test_any_group_and_device_match_the_stored_run_of_four(me, path, layout):
    """So the fingerprints mean what they did, and leave out gaps and spare rows."""
    own = record(me, "own", path=path, **layout)
    if me.rank == 0:
        result = compare(STORED, own, differ=False)
        assert (result["matched"], result["partial"]) == (24, [])


@pytest.mark.parametrize("change", ["swapped rows", "swapped across ranks", "weight", "id"])
@on_ranks(3, worlds=("threads",))
def test_a_change_in_the_batch(me, change):
    def before(step, x, ids, weights):
        token, slot = np.argwhere(ids >= 0)[40]
        if step != 2:
            return
        if change == "weight":
            weights.view(np.uint32)[token, slot] ^= 1
        elif change == "id":
            ids[token, slot] = (ids[token, slot] + 1) % tracing.EXPERTS
        else:  # Sixteen apart, they have the same number on their ranks.
            other = 5 if change == "swapped rows" else 20
            x[[4, other]] = x[[other, 4]]

    own = record(me, "own", 4, before=before)
    if me.rank == 0:
        assert first(STORED, own)[:3] == ("input", "dispatch", 3)
        evidence = compare(STORED, own, differ=True)["difference"]["evidence"]
        assert evidence.endswith("differed: x." if "swapped" in change else "topk_weights.")


@on_ranks(2, worlds=("threads",))
def test_experts_rows_that_swap_places(me):
    def swap(step, rows):
        if me.rank == 1:
            rows[[0, 3]] = rows[[3, 0]]

    own = record(me, "own", 1, experts=swap)
    if me.rank == 0:
        assert first(STORED, own)[:3] == ("input", "combine", 1)


@on_ranks(4, worlds=("threads",))
def test_another_order_of_sums_differs_only_in_the_output(me):
    own = record(me, "own", 2, reduction="fast")
    if me.rank == 0:
        assert first(STORED, own)[:3] == ("output", "combine", 1)
        advice = compare(STORED, own, differ=True)["difference"]["advice"]
        assert "lies in communication" in advice
        assert "B by the fast" in advice


@on_ranks(2, worlds=("threads",))
def test_another_placement_is_no_fault_of_communication(me):
    def flip(step, rows):
        rows.view(np.uint16)[0, 0] ^= me.rank == 1

    table = np.arange(tracing.EXPERTS, dtype=np.int32).reshape(-1, 2).T.copy()
    plain, moved = record(me, "plain", 1), record(me, "moved", 1, table=table)
    flipped = record(me, "flipped", 1, table=table, experts=flip)
    by_rank = record(me, "a", 1, layout="rank"), record(me, "b", 1, table=table, layout="rank")
    if me.rank == 0:
        assert first(*by_rank)[:3] == ("unknown", "combine", 1)
        assert first(plain, flipped) == ("input", "combine", 1, [])
        next(moved.glob("*-rank0.trace")).unlink()
        assert partial(plain, moved)["matched"] == 2
        assert "1-2: the ranks that have no record" in partial(plain, moved)["partial"][-1]


@on_ranks(2, worlds=("threads",))
def test_another_quantisation_is_another_call(me):
    modes = "fp8", "fp8_pow2"
    eps = [traced(me, mode, prints=True) for mode in modes]
    x, ids, _ = map(me.put, tracing.global_batch(0, hidden=128))
    for ep, mode in zip(eps, modes, strict=True):
        ep.dispatch(x, ids, quantize=mode)
    if finish(me, *eps):
        found = compare(*(folder_of(me, mode) for mode in modes), differ=True)["difference"]
        assert found["side"] == "call"
        assert "to fp8_pow2" in found["evidence"]


@on_ranks(2, worlds=WORLDS)
def test_another_global_scale_is_another_input(me):
    names = "1", "3"
    eps = [traced(me, name, prints=True) for name in names]
    x, ids, _ = map(me.put, tracing.global_batch(0, hidden=128))
    for ep, name in zip(eps, names, strict=True):
        ep.dispatch(x, ids, quantize="nvfp4", global_scale=me.put(np.float32([name])))
    if finish(me, *eps):
        assert first(*(folder_of(me, name) for name in names))[:2] == ("input", "dispatch")


@pytest.mark.parametrize(
    "case",
    [
        {"quantize": "fp8", "hidden": 256, "scale_layout": "column"},
        {"quantize": "nvfp4", "hidden": 160, "scale_layout": "swizzled"},
        {"scales": (3, "uint8"), "dtype": "uint8", "hidden": 33, "view": "offset"},
        {"layout": "rank", "biases": 2, "out": True, "capacity": "loose"},
    ],
)
@on_ranks(2, worlds=WORLDS)
def test_fingerprints_follow_the_contents_on_any_path(me, case):
    names, eps = ("small", "staged", "other"), []
    for name in names:
        path = "staged" if name == "staged" else "small"
        eps.append(traced(me, name, prints=True, path=path, **me.wide_window(path)))
    step = Step(me, eps[0], **case)
    for ep in eps:
        step = Step(me, ep, like=step, **case) if ep is eps[2] else step
        step.ep = ep
        step.combine(step.dispatch().plan)
    if not finish(me, *eps):
        return
    small, staged, other = (folder_of(me, name) for name in names)
    assert compare(small, staged, differ=False)["matched"] == 2
    for a, b in zip(*(only_group(one).collectives.values() for one in (small, other)), strict=True):
        biased = a[0].kind == "combine" and "biases" in case
        differing = [
            part
            for part in a[0].fingerprints._fields
            if group_fingerprint(a, part) != group_fingerprint(b, part)
        ]
        assert differing == ["rows", *["bias"] * biased, "output"]


@on_ranks(4, worlds=("threads",))
def test_a_missing_rank_leaves_the_others_to_compare(me):
    def flip(step, rows):
        rows.view(np.uint16)[0, 0] ^= step == 1 and me.rank == 3

    own = record(me, "own", 2, experts=flip)
    if me.rank == 0:
        next(own.glob("*-rank0.trace")).unlink()
        assert first(STORED, own) == ("input", "combine", 2, [3])
        assert compare(STORED, own, differ=True)["partial"] == [
            "Run B: The trace of rank 0 is missing."
        ]


@on_ranks(2, worlds=("threads",))
def test_runs_that_cannot_be_compared(me):
    plain = traced(me, "plain")
    train(me, plain, 1)
    wide = traced(me, "wide", prints=True)
    Step(me, wide).dispatch()
    fewer = record(me, "fewer", 1)
    if not finish(me, plain, wide):
        return
    assert first(STORED, folder_of(me, "wide"))[:3] == ("call", "dispatch", 1)
    assert partial(STORED, fewer)["partial"] == [
        "Run A has 24 operations, and B 2.",
        "Run A: Not compared: operations 3-24.",
    ]
    with pytest.raises(InputError, match="FERRY_TRACE_FINGERPRINTS=1"):
        tracing.run("compare", STORED, folder_of(me, "plain"))
    next(fewer.glob("*-rank1.trace")).unlink()
    with pytest.raises(InputError, match=r"no operation .* rank 1 is missing"):
        tracing.run("compare", STORED, fewer)
    shutil.copytree(STORED, fewer, dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"has 1 group .* has 2 .* --group-b"):
        tracing.run("compare", STORED, fewer)
    tracing.run("compare", STORED, fewer, "--group-b", only_group(STORED).about.group[:6])


@on_ranks(1, worlds=("threads",))
def test_a_difference_in_the_overwritten_middle_is_no_success(me):
    x, ids = np.ones((2, 4), "float32"), np.zeros((2, 1), int)
    for name, odd_step in (("a", None), ("middle", 4000), ("end", 11999)):
        ep = traced(me, name, prints=True, variables={"FERRY_TRACE_MB": "1"})
        for step in range(12000):
            got = ep.dispatch(x, ids)
            ep.combine(got.x * (1 + (step == odd_step)), got.plan, weighted=False)
        finish(me, ep)
    a, middle, end = (folder_of(me, name) for name in ("a", "middle", "end"))
    said = " ".join(tracing.run("compare", a, middle, status=3).split())
    assert "Raise FERRY_TRACE_MB" in said
    assert "but the rest may differ" in said
    (note,) = (n for n in partial(a, middle)["partial"] if n.startswith("Run B: Not compared"))
    start, stop = map(int, note.split()[-1].rstrip(".").split("-"))
    assert start < 2 * 4000 < stop
    assert first(a, end)[:2] == ("input", "combine")
    assert "No finding in the part that was read." in tracing.run("report", a, "--markdown")


@on_ranks(2, worlds=WORLDS)
def test_checks_and_refused_calls_leave_a_comparison_whole(me):
    ep = traced(me, "own", prints=True, reduction="exact")
    ep.check()
    for _ in range(2):
        with raises("on purpose"):
            ep.refuse("dispatch", "on purpose", host_waits=True)
        x, ids, _ = map(me.put, tracing.global_batch(0))
        with raises("rank 1"):
            ep.dispatch(x, ids + 99 * me.rank)
    train(me, ep, 12)
    ep.check()
    if finish(me, ep):
        assert compare(STORED, folder_of(me, "own"), differ=False)["matched"] == 24


@pytest.mark.parametrize(
    ("loss", "note"),
    [
        ("cut", "rank 1 is truncated"),
        ("renamed", "rank 1 is missing"),
        ("stray", "other.trace is not a Ferry trace"),
    ],
)
def test_a_lost_file_makes_a_comparison_partial(tmp_path, loss, note):
    copy = shutil.copytree(STORED, tmp_path / "copy")
    file = next(copy.glob("*-rank1.trace"))
    if loss == "cut":
        file.write_bytes(file.read_bytes()[:-200])
    elif loss == "renamed":
        file.rename(file.with_suffix(".trace.1"))
    else:
        (copy / "other.trace").write_text("something else\n")
    assert note in " ".join(partial(STORED, copy)["partial"])


@on_ranks(2, worlds=("threads",))
def test_whole_files_that_do_not_show_everything(me):
    table = np.arange(tracing.EXPERTS, dtype=np.int32).reshape(-1, 2).T.copy()
    record(me, "a", 1)
    still_open = traced(me, "open", prints=True, reduction="exact")
    train(me, still_open, 1)
    for name, placement in (("by rank", None), ("moved", table)):
        ep = traced(me, name, prints=True)
        ep.set_placement(placement)
        ep.dispatch(*tracing.global_batch(0), layout="rank")
        finish(me, ep)
    record(me, "mixed", 1)
    bare = traced(me, "mixed")
    train(me, bare, 1)
    if finish(me, bare):
        a, mixed = folder_of(me, "a"), folder_of(me, "mixed")
        assert "was not closed" in partial(a, folder_of(me, "open"))["partial"][0]
        by_rank = partial(folder_of(me, "by rank"), folder_of(me, "moved"))
        assert "operations 1: the experts' rows" in by_rank["partial"][0]
        copy = shutil.copytree(mixed, folder_of(me, "copy"))
        assert "no fingerprints" in partial(mixed, copy)["partial"][0]
    me.barrier()


@on_ranks(1, worlds=("threads",))
def test_two_runs_in_one_folder_are_not_each_compared_with_itself(me):
    record(me, "both", 1)
    both = record(me, "both", 1, experts=lambda _, rows: rows.fill(0))
    with pytest.raises(InputError, match=r"compared with itself.* --group-a"):
        tracing.run("compare", both, both / ".." / "both")
    a, b = (path.name[:16] for path in both.iterdir())
    tracing.run("compare", both, both, "--group-a", a, "--group-b", b, status=1)


@pytest.mark.parametrize("replicas", [True, False])
@on_ranks(1, worlds=("threads",))
def test_only_groups_of_different_processes_may_begin_in_another_order(me, replicas):
    """The first step is the same in each, as a warm-up is."""
    for name, values in (("a", (1, 2)), ("b", (2, 1))):
        for value in values:
            record(me, name, 2, before=lambda step, x, *_, value=value: x.fill(step * value))
        for path in folder_of(me, name).iterdir() if replicas else ():
            host = f'"host": "{path.name}", "was":'.encode()
            path.write_bytes(path.read_bytes().replace(b'"host":', host, 1))
    tracing.run("compare", folder_of(me, "a"), folder_of(me, "b"), status=int(not replicas))


@on_ranks(2, worlds=("threads",))
def test_an_overflow_is_no_fault_of_communication(me):
    roomy, tight = (
        record(me, f"{rows}", 1, capacity=rows, overflow=np.zeros(1, np.int32)) for rows in (200, 8)
    )
    if me.rank == 0:
        found = compare(roomy, tight, differ=True)["difference"]
        assert (found["side"], found["operation"]) == ("call", 1), found
        assert "capacity" in found["evidence"]
