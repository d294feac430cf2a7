"""The stress command's check can fail, agrees with the reference, and is given varied work."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pytest
from ferry_ep import reference
from ferry_ep.cli.stress import workload
from ferry_ep.cli.stress.oracle import Oracle
from ferry_ep.cli.stress.rows import DATA, Rows
from ferry_ep.cli.stress.settings import Settings

SETTINGS = Settings(
    seed=7,
    jobs=2,
    ranks=4,
    nodes=2,
    device="cpu",
    operations=None,
    seconds=None,
    start=0,
    tokens=64,
    hidden=160,
    delay=10,
    timeout=60,
)
ORACLE = Oracle(seed=7, job=0, rank=1, nodes=(0, 0, 1, 1), reduction="fast")


def steps(count, rank=1, segment=0):
    bursts = workload.Workload(SETTINGS, 0, segment, rank).bursts(range(count))
    return [step for burst in bursts for step in burst]


def operations(count, rank=1):
    return [step.operation for step in steps(count, rank) if step.call != "wait"]


def first(wanted):
    return next(each for each in operations(200)[1:] if wanted(each, each.routing.route))


@pytest.fixture(scope="module")
def dispatch():
    """Its rows 0 and 1 are different tokens."""
    return first(
        lambda operation, route: (
            (operation.kind, route.layout, operation.quantize) == ("dispatch", "rank", None)
            and (route.source >= 0).sum() > 2
        )
    )


@pytest.fixture(scope="module")
def combine():
    return first(
        lambda operation, route: (
            operation.kind == "combine" and len(route.sent_to) > 2 and route.sent_to.min() >= 0
        )
    )


def spoil(operation, name, how):
    results = ORACLE.expected(operation)
    assert ORACLE.mismatch(operation, results) is None
    rows = results[name]
    if how == "stale":
        rows[1] = ORACLE.expected(replace(operation, number=operation.number - 1))[name][1]
    elif how == "other job":
        rows[1] = replace(ORACLE, job=1).expected(operation)[name][1]
    elif how == "other run":
        rows[1] = replace(ORACLE, seed=8).expected(operation)[name][1]
    elif how == "swapped":
        rows[[1, 2]] = rows[[2, 1]]
    else:
        rows.view(f"u{rows.itemsize}")[1, -1] ^= 1
    return ORACLE.mismatch(operation, results)


FAULTS = ["stale", "other job", "other run", "swapped", "one bit"]


@pytest.mark.parametrize("how", FAULTS)
def test_a_wrong_row_is_named_and_traced(dispatch, how):
    source, token = dispatch.routing.route.source, dispatch.routing.route.token
    mismatch = spoil(dispatch, "rows", how)
    assert mismatch.startswith(
        f"wrong rows on rank 1, seed 7, operation {dispatch.number} (dispatch"
    )
    assert f"row 1, from source {source[1]}, token {token[1]}:" in mismatch
    assert f"{2 if how == 'swapped' else 1} of " in mismatch
    traced = {
        "stale": (0, dispatch.number - 1, source[1], token[1]),
        "other job": (1, dispatch.number, source[1], token[1]),
        "swapped": (0, dispatch.number, source[2], token[2]),
    }
    if how in traced:
        assert mismatch.endswith("job {}, operation {}, source {}, token {}".format(*traced[how]))
    else:
        assert "begins as" not in mismatch


@pytest.mark.parametrize("how", FAULTS)
def test_a_wrong_sum_is_named(combine, how):
    mismatch = spoil(combine, "sums", how)
    assert mismatch.startswith(f"wrong sums on rank 1, seed 7, operation {combine.number} (combine")
    assert (
        f"token 1, the sum from sources {sorted(set(combine.routing.route.sent_to[1].tolist()))}"
        in mismatch
    )


def test_every_part_of_every_result_is_checked():
    checked = set()
    for operation in operations(60):
        right, defined = ORACLE.expected(operation), operation.routing.route.defined
        for name, values in right.items():
            assert f"wrong {name}" in ORACLE.mismatch(operation, right | {name: None})
            by_route = name not in ("counts", "sums")
            if not values.size or (by_route and not defined.any()):
                continue
            wrong = values.copy()
            last = tuple(np.argwhere(defined)[-1]) if by_route else (-1,)
            swizzled = (name, operation.scale_layout) == ("scales", "swizzled")
            wrong = reference.unswizzle(wrong, defined.shape[-1]) if swizzled else wrong
            wrong.view(f"u{wrong.itemsize}")[last] ^= 1
            wrong = reference.swizzle(wrong) if swizzled else wrong
            assert f"wrong {name}" in ORACLE.mismatch(operation, right | {name: wrong})
            checked.add(name)
    assert checked == {"rows", "scales", "counts", "weights", "expert ids", "sums"}


@pytest.mark.parametrize("nodes", [(0, 0, 0, 0), (0, 0, 1, 1), (0, 1, 0, 2)], ids=str)
@pytest.mark.parametrize("reduction", ["fast", "exact"])
def test_a_rank_alone_expects_what_the_reference_makes_of_all_inputs(nodes, reduction):
    oracles = [Oracle(7, 0, rank, nodes, reduction) for rank in range(4)]
    for views in zip(*(operations(40, rank) for rank in range(4)), strict=True):
        inputs = [oracle.inputs(view) for oracle, view in zip(oracles, views, strict=True)]
        x, routes = [each["rows"] for each in inputs], [view.routing.route for view in views]
        mine = views[1]
        if mine.kind == "combine":
            bias = [inputs[1]["bias"]] if mine.bias else []
            how = {"reduction": reduction, "weighted": mine.weighted, "nodes": nodes}
            name, wanted = "sums", reference.combine(x, routes, 1, bias=bias, **how)
        else:
            if mine.quantize:
                x = [reference.quantize(each, mine.quantize, mine.global_scale)[0] for each in x]
            name, wanted = "rows", reference.dispatch(x, routes[1])
        assert oracles[1].expected(mine)[name].tobytes() == wanted.tobytes(), str(mine)


def test_no_two_words_of_any_rows_are_alike():
    ranks, tokens = np.repeat([0, 1, 1023], 3), np.tile([0, 1, 65535], 3)
    words = [
        Rows(7, job, operation).bits(ranks, tokens, DATA + part, 64, "uint64")
        for job in (0, 1, 63)
        for operation in (0, 1, 2**32 - 1)
        for part in range(3)
    ]
    assert np.unique(words).size == np.size(words)


def test_the_work_is_varied():
    calls = steps(400)
    drawn = [step.operation for step in calls]
    tokens = {len(each.routing.topk_idx) for each in drawn}
    assert {0, 1} <= tokens
    assert max(tokens) > 24
    assert {each.kind for each in drawn} == {"dispatch", "replay", "combine"}
    assert {each.routing.layout for each in drawn} == {"expert", "rank", "masked"}
    assert len({each.dtype for each in drawn}) == 5
    assert {each.in_heap for each in drawn} == {False, True}
    assert 0 < max(step.delay for step in calls) <= 0.01

    options = [workload.Workload(SETTINGS, 0, segment, 1).options for segment in range(6)]
    assert {each["reduction"] for each in options[:2]} == {"fast", "exact"}
    change = {"send": 1, "whole": 0, "wait": -1}
    for segment, each in enumerate(options):
        in_flight = np.cumsum([change[step.call] for step in steps(100, segment=segment)])
        assert min(each["max_in_flight"], 2) <= in_flight.max() <= each["max_in_flight"]


def test_a_shorter_or_later_run_repeats_the_same_work():
    def described(count):
        return [
            (s.call, str(s.operation), s.delay) for s in steps(count) if s.operation.number < 33
        ]

    assert described(33) == described(100)
    whole = workload.segments(0)
    assert next(workload.segments(5000)) == next(each for each in whole if 5000 in each[1])
