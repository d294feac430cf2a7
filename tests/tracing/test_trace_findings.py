"""Each planted cause is found, and none is taken for another."""

import dataclasses
import os
import time
from collections import Counter

import ferry_ep
import pytest
from ferry_ep.cli.trace.slowness import find_slow_ranks
from support import tracing
from support.failures import raises, sticks
from support.folders import eventually
from support.hosts import Host
from support.steps import Step
from support.tracing import causes, finish, folder_of, only_group, serve, traced, within_and_across
from support.worlds import EACH_DEVICE, ONE_CUDA, TORCH, on_nodes, on_ranks

STEPS = 40


def has_steady_timing(me):
    """Processes that take turns on a GPU do not."""
    return me.rounds(STEPS) == STEPS


@within_and_across("2+2", worlds=TORCH)
def test_a_healthy_run_has_no_finding(me):
    ep = traced(me)
    serve(me, ep, STEPS, hidden=1024)
    if finish(me, ep) and has_steady_timing(me):
        found = tracing.report(folder_of(me))
        assert (found["findings"], found["partial"], found["notes"]) == ([], [], [])
        assert found["operations"] == 2 * STEPS


@pytest.mark.parametrize("call", ["dispatch", "combine"])
@within_and_across("2+2", worlds=TORCH)
def test_a_rank_that_is_2_ms_late(me, call):
    ep = traced(me)
    delay = 0.002 if me.rank == 2 else 0
    serve(me, ep, STEPS, hidden=1024, delays=(delay, 0) if call == "dispatch" else (0, delay))
    if finish(me, ep) and has_steady_timing(me):
        (finding,) = tracing.report(folder_of(me))["findings"]
        assert (finding["cause"], finding["ranks"]) == ("slow rank", [2])
        assert f"late to {call}" in finding["evidence"]


@pytest.mark.parametrize(
    ("late", "wait", "found"),
    [
        ({1: range(0, 200, 4)}, 2e6, [[1]]),
        ({1: range(0, 200, 4)}, 0, []),
        ({1: range(0, 200, 4), 3: range(1, 200, 20)}, 2e6, []),
        ({0: range(200), 3: range(200)}, 2e6, [[0], [3]]),
    ],
    ids=["in one layer of four", "behind other work", "on a noisy host", "two ranks"],
)
def test_which_lateness_is_a_slow_rank(late, wait, found):
    group = only_group(tracing.STORED)
    for rank, trace in group.ranks.items():
        model = trace.operations[3]
        trace.operations = {
            number: dataclasses.replace(
                model,
                away=2_050_000 if number in late.get(rank, ()) else 50_000,
                waited=Counter({peer: wait for peer in late if peer != rank}),
            )
            for number in range(200)
        }
    assert [finding.ranks for finding in find_slow_ranks(group)] == found


@on_ranks(4, worlds=("cpu",))
def test_a_hot_expert_is_no_slow_rank(me):
    """Every rank's experts take time by their rows, so the others do wait for the hot one's."""
    ep = traced(me)
    serve(me, ep, 15, hot=7, delays=(0, 0.005 if me.rank == 2 else 0.001))
    if finish(me, ep):
        (finding,) = tracing.report(folder_of(me))["findings"]
        assert (finding["cause"], finding["subject"]) == ("skewed routing", "expert 7, on rank 2")


@on_nodes("1+1+1", "2+2", worlds=("cpu",), netns=True)
def test_a_shaped_link(me):
    ep = traced(me)
    host = Host(f"/proc/{os.getpid()}/ns/net", me.address)
    if me.rank == me.size - 1:
        host.limit(40)
    try:
        serve(me, ep, 8, tokens=48, hidden=1024)
    finally:
        if me.rank == me.size - 1:
            host.limit(None)
    if finish(me, ep):
        (finding,) = tracing.report(folder_of(me))["findings"]
        assert finding["cause"] == "slow link"
        assert me.size - 1 in finding["ranks"]
        worst = int(finding["subject"].split()[2])
        assert me.nodes[worst] == me.nodes[-1]


@on_nodes("2+1", worlds=TORCH)
def test_a_killed_rank(me):
    ep, done = traced(me), traced(me, "done")
    tracing.train(me, done, 1)
    tracing.train(me, ep, 3)
    me.barrier()
    if me.rank == 1:
        time.sleep(0.2 if me.cuda else 0)
        me.die()
    with raises("rank 1", kind=ferry_ep.PeerError):
        tracing.train(me, ep, 1)
    assert eventually(done.lost_ranks, me.timeout)
    if finish(me, ep, done):
        assert causes(folder_of(me)) == [("dead rank", [1])]
        assert causes(folder_of(me, "done")) == [], "its work there was over"
        dead = only_group(folder_of(me)).ranks[1]
        assert (list(dead.operations), dead.ends_abruptly) == ([1, 2, 3, 4, 5, 6], True)
        assert dead.operations[5 if me.cuda else 6].succeeded


@on_ranks(3, worlds=("threads",))
def test_a_hang_shows_while_it_lasts(me):
    ep = traced(me)
    tracing.train(me, ep, 1)
    if me.rank == 1:
        assert eventually(
            lambda: len(only_group(folder_of(me)).collectives.get(3, ())) == 2, me.timeout
        )
        time.sleep(0.15)
        for path in folder_of(me).iterdir():
            os.utime(path, (0, time.time() - 60))
        assert causes(folder_of(me)) == [("dead rank", [1])]
    tracing.train(me, ep, 1)
    if finish(me, ep):
        assert causes(folder_of(me)) == []


@on_ranks(2, worlds=("threads",))
def test_a_timeout_is_a_slow_rank(me):
    ep = traced(me, timeout=0.5 if me.rank == 0 else me.timeout)
    if me.rank == 0:
        with raises("rank 1 is late", kind=ferry_ep.PeerError):
            tracing.train(me, ep, 1)
    if finish(me, ep):
        assert causes(folder_of(me)) == [("slow rank", [1])]


@on_ranks(2, worlds=("threads",))
def test_a_late_rank_is_no_witness_of_its_own_timeout(me):
    ep = traced(me, timeout=0.3 if me.rank == 0 else me.timeout)
    for turn in range(2):
        if me.rank == turn:
            with raises("rank 1 is late", kind=ferry_ep.PeerError):
                tracing.train(me, ep, 1)
        me.barrier()
    if finish(me, ep):
        (finding,) = tracing.report(folder_of(me))["findings"]
        assert finding["evidence"] == "Rank 0 timed out on it in operation 1."


@on_ranks(3, worlds=("threads", *ONE_CUDA))
def test_a_rank_that_skips_a_combine(me):
    ep = traced(me)
    step = Step(me, ep)
    got = step.dispatch()
    with sticks(me, ep, "rank 1 is out of step", kind=ferry_ep.PeerError):
        if me.rank == 1:
            ep.dispatch(**step.dispatch_args())
        else:
            ep.combine(plan=got.plan, **step.combine_args())
    if finish(me, ep):
        (finding,) = tracing.report(folder_of(me))["findings"]
        assert (finding["cause"], finding["ranks"]) == ("ranks out of step", [1])
        assert (
            "operation 2, ranks 0, 2 called combine, and rank 1 called dispatch"
            in finding["evidence"]
        )


@on_ranks(3, worlds=("threads",))
def test_a_rank_that_leaves_early(me):
    ep = traced(me)
    tracing.train(me, ep, 1)
    if me.rank == 2:
        ep.close()
    else:
        with raises("rank 2 has closed", kind=ferry_ep.PeerError):
            tracing.train(me, ep, 1)
    if finish(me, ep):
        assert causes(folder_of(me)) == [("ranks out of step", [2])]


@pytest.mark.parametrize(
    ("path", "options", "case"),
    [
        ("window", {"window_bytes": 1 << 20}, {"tokens": 128, "hidden": 4096}),
        ("schedule", {}, {"hidden": 68, "capacity": "tight"}),
        ("heap", {"small_batch": 0, "heap_bytes": 2 << 20}, {"tokens": 300, "hidden": 2048}),
    ],
)
@pytest.mark.one_node("the sizes are those of one node's window")
@on_ranks(2, worlds=EACH_DEVICE)
def test_calls_that_fall_off_a_fast_path(me, path, options, case):
    ep = traced(me, **options)
    for _ in range(3):
        Step(me, ep, **case, routing="distinct").dispatch()
    me.synchronize()
    assert ep.info.slow_calls == ferry_ep.SlowCalls(**{path: 3})
    if finish(me, ep):
        findings = tracing.report(folder_of(me))["findings"]
        (found,) = (each for each in findings if each["cause"] == "off a fast path")
        assert found["ranks"] == [0, 1]
        assert "up to 3 calls" in found["evidence"]
        assert path in found["evidence"]


@on_nodes("1+1", worlds=("threads",))
def test_the_fallback_to_tcp(me):
    ep = traced(me, variables={"FERRY_TRANSPORT": "auto"})
    tracing.train(me, ep, 1)
    why, rdma = ep.network().fallback, ep.paths()[1 - me.rank].rdma
    if finish(me, ep):
        assert causes(folder_of(me)) == ([] if rdma else [("fallback to TCP", [0, 1])])
        if not rdma:
            assert why.rstrip(".") in tracing.report(folder_of(me))["findings"][0]["evidence"]
