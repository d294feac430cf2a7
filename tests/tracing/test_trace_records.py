"""What FERRY_TRACE records, checked against the reference and the communicator's own counters."""

import resource
import subprocess
import time

import ferry_ep
import numpy as np
import pytest
from ferry_ep.cli.trace.folder import open_folder
from ferry_ep.cli.trace.operations import CAPTURED, Cause
from support import tracing
from support.failures import raises, sticks
from support.folders import eventually
from support.graphs import Layer, capture
from support.process import mapped_files, standard_error
from support.steps import Step, round_trip
from support.tracing import finish, folder_of, only_group, traced, within_and_across
from support.worlds import ONE_CUDA, on_nodes, on_ranks

ONE_HOST_AND_CUDA = ("threads", *ONE_CUDA)


def own_trace(me, name="trace"):
    return only_group(folder_of(me, name)).ranks[me.rank]


def assert_load(me, ep, operation, step):
    first = me.rank * -(-ep.num_experts // me.size)
    assert operation.load == list(enumerate(step.route.counts.tolist(), first))


@pytest.mark.parametrize("path", ["small", "mixed"])
@within_and_across("2+1", worlds=ONE_HOST_AND_CUDA)
def test_shapes_bytes_and_load(me, path):
    ep = traced(me, path=path, prints=path == "mixed", **me.wide_window(path))
    first = Step(me, ep, hidden=256, topk=3)
    got = first.dispatch()
    sent = ep.link_bytes().written
    first.combine(got.plan)
    ep.check()
    second = Step(me, ep, hidden=128, layout="masked", capacity="loose", quantize="fp8")
    pending = ep.dispatch_send(**second.dispatch_args())
    Step(me, ep, like=first, dtype="float32", hidden=5).dispatch(got.plan)
    second.verify_dispatch(pending.wait())
    me.barrier()  # So the proxy has sent it all.
    totals = ep.link_bytes()
    finish(me, ep)

    trace = own_trace(me)
    assert trace.closed
    assert not trace.flaws
    done = list(trace.operations.values())
    assert [(one.sequence, one.name, one.succeeded) for one in done] == [
        (1, "dispatch", True),
        (2, "combine", True),
        (3, "check", True),
        (4, "dispatch", True),
        (5, "dispatch with a plan", True),
    ]
    shapes = [(one.shape.tokens, one.shape.rows, one.shape.row_bytes) for one in done]
    assert shapes[0] == shapes[1] == (first.tokens, "256 bfloat16", 512)
    assert shapes[3:] == [
        (second.tokens, "128 bfloat16 to fp8", 132),
        (first.tokens, "5 float32", 20),
    ]
    assert (done[0].shape.topk, done[3].shape.layout) == (3, "masked")
    for operation, step in ((done[0], first), (done[3], second), (done[4], first)):
        assert_load(me, ep, operation, step)

    for peer in set(range(me.size)) - {me.rank}:
        written = sum(one.written[peer] for one in done)
        if me.nodes[peer] == me.node:
            assert done[0].written[peer] == sent[peer]
            assert written == totals.written[peer]
            assert sum(one.read[peer] for one in done) == totals.read[peer]
        else:  # The communicator counts the protocol's messages too.
            assert written <= totals.written[peer]
    if me.spans:
        far = [rank for rank in range(me.size) if me.nodes[rank] != me.node]
        crossing = np.isin(first.ids[me.rank] // (ep.num_experts // me.size), far).any(axis=1).sum()
        assert 512 * crossing <= sum(done[0].written[rank] for rank in far) <= 640 * crossing


@within_and_across("1+1+1", worlds=ONE_HOST_AND_CUDA)
def test_a_wait_is_laid_to_the_late_rank(me):
    ep = traced(me)
    round_trip(me, ep)
    step, waited = Step(me, ep), me.put(np.zeros(me.size, np.int64))
    arguments = step.dispatch_args()
    me.barrier()
    time.sleep(0.4 if me.rank == 1 else 0)
    ep.dispatch(**arguments, waited=waited)
    finish(me, ep)
    operation = own_trace(me).operations[3]
    if me.rank == 1:
        assert operation.away >= 0.4e9
        return
    assert 0.2e9 < operation.waited[1] <= 1.01 * operation.inside
    assert operation.waited[1] > 2 * operation.waited[2 - me.rank]
    if not me.spans:  # The caller's own account is kept too.
        assert me.get(waited)[1] == pytest.approx(operation.waited[1], rel=1e-3)


@on_ranks(2, worlds=ONE_HOST_AND_CUDA)
def test_load_follows_the_placement(me):
    ep = traced(me, experts=4)
    table = np.array([[3, 0, -1], [1, 2, 3]], np.int32)
    ep.set_placement(table)
    counts = me.get(round_trip(me, ep, placement=table).counts).tolist()
    finish(me, ep)
    held = [pair for pair in zip(table[me.rank].tolist(), counts, strict=True) if pair[0] >= 0]
    assert own_trace(me).operations[1].load == held


@on_ranks(2, worlds=ONE_HOST_AND_CUDA)
def test_an_error_is_recorded_and_the_trace_goes_on(me):
    ep = traced(me, prints=True)
    arguments = Step(me, ep, capacity="loose").dispatch_args()
    if me.rank == 1:
        arguments["topk_idx"][0, 0] = 99
    with sticks(me, ep, "expert id 99"):
        ep.dispatch(**arguments)
    round_trip(me, ep)
    finish(me, ep)
    trace = own_trace(me)
    assert [one.succeeded for one in trace.operations.values() if one.kind != "check"] == [
        False,
        True,
        True,
    ]
    fault = trace.faults[-1]
    assert (fault.cause, fault.culprit, fault.sequence) == (Cause.BAD_INPUT, 1, 1)
    assert "expert id 99" in fault.message


@pytest.mark.parametrize("prints", [False, True])
@within_and_across("1+1", worlds=ONE_CUDA)
def test_each_replay_of_a_graph_is_recorded(me, prints):
    ep = traced(me, prints=prints)
    layer = Layer(me, ep, tokens=16, layout="masked", halves=prints)
    steps = [layer.verify() for _ in range(3)]
    finish(me, ep)
    layer.replay()  # What it writes to outlives the communicator.
    me.synchronize()
    done = list(own_trace(me).operations.values())
    assert [one.kind for one in done] == ["dispatch", "combine"] * 4
    assert [bool(one.flags & CAPTURED) for one in done] == [False] * 2 + [True] * 6
    assert all(one.succeeded for one in done)
    for operation, step in zip(done[2::2], steps, strict=True):
        assert_load(me, ep, operation, step)
    assert len({one.fingerprints for one in done}) == (8 if prints else 1)


@on_ranks(1, worlds=ONE_CUDA)
def test_the_ring_keeps_up_with_replays_for_several_laps(me):
    ep = traced(me, experts=2048, variables={"FERRY_TRACE_MB": "64"})
    step = Step(me, ep, capacity="loose")
    arguments = step.dispatch_args()
    replay = capture(me, lambda: [ep.dispatch(**arguments) for _ in range(100)])
    for _ in range(12):
        replay()
        me.synchronize()
        time.sleep(0.02)
    finish(me, ep)
    trace = own_trace(me)
    assert (len(trace.operations), trace.flaws) == (1300, set())
    assert_load(me, ep, trace.latest, step)


@on_ranks(2, worlds=("threads",))
def test_a_full_trace_keeps_its_start_and_its_end(me):
    ep = traced(me, experts=2048, variables={"FERRY_TRACE_MB": "1"})
    arguments = Step(me, ep).dispatch_args()
    for _ in range(500):
        ep.dispatch(**arguments)
    if not finish(me, ep):
        return
    assert all(900_000 < one.stat().st_size <= 1 << 20 for one in folder_of(me).iterdir())
    trace = own_trace(me)
    assert trace.flaws == {"overwritten"}
    kept = list(trace.operations)
    after_gap = kept[trace.whole_until]
    assert kept == [*range(1, trace.whole_until + 1), *range(after_gap, 501)]
    assert 1 < trace.whole_until < after_gap - 100 < 300
    assert "overwritten" in " ".join(tracing.report(folder_of(me))["notes"])
    latest = tracing.report(folder_of(me), "--last", 10)
    assert 10 <= latest["operations"] < 60


@on_ranks(2, worlds=("threads",))
def test_communicators_share_a_folder(me):
    eps = [traced(me), traced(me)]
    for count, ep in enumerate(eps, 1):
        tracing.train(me, ep, count)
    identities = [f"{ep.info.identity:016x}" for ep in eps]
    if finish(me, *eps):
        groups = open_folder(folder_of(me)).groups
        assert [files[0].description.group for files in groups] == identities
        counts = [tracing.report(folder_of(me), "--group", one)["operations"] for one in identities]
        assert counts == [2, 4]


@pytest.mark.parametrize(
    ("variables", "kind", "words"),
    [
        ({"FERRY_TRACE": "/dev/null/x"}, ferry_ep.EnvironmentError, "FERRY_TRACE.*Not a directory"),
        ({"FERRY_TRACE": "/proc"}, ferry_ep.EnvironmentError, "no trace can be written"),
        ({"FERRY_TRACE_MB": "1.5"}, ferry_ep.UsageError, "FERRY_TRACE_MB is '1.5'"),
        ({"FERRY_TRACE_FINGERPRINTS": "yes"}, ferry_ep.UsageError, "must be 0 or 1"),
    ],
)
@on_ranks(2, worlds=("threads",))
def test_a_bad_setting_is_refused(me, variables, kind, words):
    with raises(words, "rank 0", kind=kind):
        traced(me, variables=variables)


@on_ranks(1, worlds=("cpu",))
def test_the_job_outlives_a_full_disk(me):
    ep = traced(me, experts=2048)
    arguments = Step(me, ep).dispatch_args()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with standard_error() as log:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            for _ in range(30):
                ep.dispatch(**arguments)
            ep.close()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert log.getvalue().count("cannot write the trace") == 1
    assert own_trace(me).flaws == {"truncated"}
    assert 5 < len(own_trace(me).operations) < 30


@on_nodes("1+1", worlds=("cpu",), netns=True)
def test_a_file_system_that_is_not_mapped(me):
    """As NFS is not. A rank in a namespace has mounts of its own, and ramfs stands in."""
    folder = folder_of(me)
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "ramfs", "ramfs", folder], check=True)
    try:
        ep = traced(me, experts=2048)
        assert mapped_files(".trace") == []
        arguments = Step(me, ep).dispatch_args()
        for _ in range(50):
            ep.dispatch(**arguments)
        assert eventually(lambda: len(own_trace(me).operations) == 50, me.timeout)
        finish(me, ep)
        assert (own_trace(me).closed, own_trace(me).flaws) == (True, set())
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
