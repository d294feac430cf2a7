"""Making a communicator that spans nodes: what it finds, says, loads and leaves behind."""

import os
import re
import time
from pathlib import Path

import ferry_ep
import pytest
from support import topologies
from support.failures import raises, sticks
from support.process import held, mapped_files, standard_error
from support.rank import MIB
from support.steps import Step, round_trip
from support.worlds import EACH_DEVICE, TORCH, on_nodes

WARNING = re.compile(r"ferry: warning: rank (\d+) uses TCP between nodes: (.*)")

without_rdma = pytest.mark.skipif(
    any(Path("/sys/class/infiniband").glob("*")), reason="this machine has an RDMA device"
)


@on_nodes("2x2", "3+5", "interleaved")
def test_nodes_paths_and_network(me):
    with me.environment("FERRY_TRANSPORT", "tcp"):
        ep = me.communicator(2 * me.size)
    assert ep.nodes == me.nodes
    assert len(ep.paths()) == me.size
    for peer, path in enumerate(ep.paths()):
        if me.nodes[peer] == me.node:
            assert path == ferry_ep.Path(
                "self" if peer == me.rank else "shared memory", peer, False
            )
        else:
            relay = topologies.relay(me.nodes, me.rank, me.nodes[peer])
            assert (path.via, path.rdma) == (relay, False)
            assert f"tcp/{me.interface}" in path.transport.split(",")

    before = ep.network()
    assert re.fullmatch(r"UCX 1\.\d+\.\d+", before.library)
    assert before.fallback == ""
    assert before.memory in (("pinned", "gpu") if me.cuda else ("host",))
    assert before.connections == len(topologies.neighbours(me.nodes, me.rank))

    round_trip(me, ep, tokens=200, routing="distinct")
    ep.check()
    me.barrier()
    after = ep.network()
    for name in ("bytes_sent", "messages_sent", "chunks_sent", "chunks_received", "proxy_seconds"):
        assert getattr(after, name) > getattr(before, name), name
    everyone = me.gather(after)
    assert sum(n.chunks_sent for n in everyone) == sum(n.chunks_received for n in everyone)


@on_nodes("2x2", netns=False)
def test_node_id_overrides_the_variable(me):
    with me.environment("FERRY_NODE_ID", "ignored"):
        ep = me.communicator(8, node_id="zyyz"[me.rank])
    assert ep.nodes == (0, 1, 1, 0)
    round_trip(me, ep)
    with raises("rank 1", "node_id"):
        me.communicator(8, node_id=7 if me.rank == 1 else "a")


@on_nodes("2x2", worlds=["cpu"], netns=True)
def test_network_namespaces_are_nodes(me):
    with me.environment("FERRY_TRANSPORT", "tcp"):
        ep = me.communicator(8, node_id="the same everywhere")
    assert ep.nodes == (0, 0, 1, 1)
    assert f"tcp/{me.interface}" in ep.paths()[me.rank ^ 2].transport.split(",")
    round_trip(me, ep)


@on_nodes("2x2", "4x2")
def test_size_query_is_exact(me):
    for options in (
        {"heap_bytes": 0},
        {"heap_bytes": 0, "reduction": "exact"},
        {"heap_bytes": 5 * MIB + 3, "window_bytes": 7 * MIB + 1, "max_in_flight": 7},
    ):
        needed = ferry_ep.memory_needed(me.size, me.device, nodes=max(me.nodes) + 1, **options)
        with me.communicator(**options) as ep:
            info, network = ep.info, ep.network()
        assert (needed.window_bytes, needed.heap_bytes) == (info.window_bytes, info.heap_bytes)
        assert (needed.host_bytes, needed.link_bytes) == (info.host_bytes, network.memory_bytes)
        assert needed.link_bytes > 0


def test_size_query_without_a_link_or_with_bad_nodes():
    assert ferry_ep.memory_needed(8).link_bytes == 0
    for ranks, nodes in ((8, -1), (8, 9), (1024, 2)):
        with raises("nodes", str(nodes)):
            ferry_ep.memory_needed(ranks, nodes=nodes)


@pytest.mark.parametrize("reduction", ["fast", "exact"])
@on_nodes("4x2")
def test_the_window_that_an_error_asks_for_is_enough(me, reduction):
    """Dispatch may fit where combine does not, so it can take two errors to get there."""
    case, window = {"tokens": (3, 0, 1), "hidden": 4096, "topk": 4, "in_heap": False}, MIB // 8
    for attempt in range(3):
        ep = me.communicator(8, "staged", reduction=reduction, window_bytes=window)
        step = Step(me, ep, **case)
        try:
            got = ep.dispatch(**step.dispatch_args())
            y = ep.combine(plan=got.plan, **step.combine_args())
            ep.check()
        except ferry_ep.UsageError as error:
            window = max(me.gather(int(re.search(r"must be at least (\d+)", str(error))[1])))
        else:
            assert attempt > 0, "the first window should be too small"
            step.verify_combine(y)
            return
    pytest.fail(f"a window of {window} bytes was asked for after two that were too")


@on_nodes("2x2", netns=False)
def test_a_plan_from_several_nodes_is_refused_on_one(me):
    apart, together = me.communicator(8), me.communicator(8, node_id="all")
    step = Step(me, apart, in_heap=False)
    plan = step.dispatch().plan
    with sticks(me, together, "plan"):
        together.combine(plan=plan, **step.combine_args())
    step.combine(plan)
    round_trip(me, together)


@on_nodes("2x2", worlds=TORCH, fresh={}, netns=False)
def test_ucx_is_loaded_only_for_a_group_that_spans_nodes(me):
    ep = me.communicator(8, node_id="all")
    round_trip(me, ep)
    assert ep.network() is None
    assert {path.transport for path in ep.paths()} == {"self", "shared memory"}
    assert not mapped_files("libuc")

    me.communicator(8)
    [library] = set(mapped_files("libucp"))
    if chosen := os.environ.get("FERRY_UCX"):
        chosen = Path(chosen).resolve()
        assert Path(library).is_relative_to(chosen)


@pytest.mark.parametrize("lacking", [(2,), (0, 1, 2, 3)], ids=["one", "all"])
@on_nodes("2x2", worlds=["cpu"], fresh={})
def test_a_missing_ucx_is_an_error_on_every_rank(me, lacking):
    value = me.folder if me.rank in lacking else os.environ.get("FERRY_UCX")
    says = raises(f"rank {lacking[0]}", "FERRY_UCX", "libucp", kind=ferry_ep.EnvironmentError)
    with me.environment("FERRY_UCX", value), says:
        me.communicator()
    round_trip(me, me.communicator())


@on_nodes("2x2", worlds=TORCH)
def test_one_ranks_bad_variable_raises_on_all(me):
    for name, value in (
        ("FERRY_TRANSPORT", "pigeon"),
        ("FERRY_NIC", "absent_0:1"),
        ("FERRY_INTERFACE", "absent0"),
        ("FERRY_SERVICE_LEVEL", "16"),
        ("FERRY_GPUDIRECT", "perhaps"),
    ):
        mine = value if me.rank == 3 else os.environ.get(name)
        with me.environment(name, mine), raises("rank 3", name, value):
            me.communicator()
    round_trip(me, me.communicator())


@without_rdma
@on_nodes("2x2", worlds=["cpu"])
def test_rdma_that_is_required_and_absent_fails_promptly_on_every_rank(me):
    for demanding in ((0, 1, 2, 3), (3,)):
        start = time.monotonic()
        says = raises(f"rank {demanding[0]}", "no RDMA device", kind=ferry_ep.EnvironmentError)
        with me.environment("FERRY_TRANSPORT", "rdma" if me.rank in demanding else "tcp"), says:
            me.communicator()
        assert time.monotonic() - start < me.timeout / 2


def output_of_a_communicator(me):
    with standard_error() as text, me.communicator(managed=False) as ep:
        round_trip(me, ep)
        paths, network = ep.paths(), ep.network()
    return text.getvalue(), paths, network


@without_rdma
@on_nodes("2x2", worlds=["cpu"], fresh={"FERRY_TRANSPORT": "tcp", "FERRY_LOG": None})
def test_the_fallback_is_announced_once_unless_tcp_was_asked_for(me):
    assert output_of_a_communicator(me)[0] == ""
    with me.environment("FERRY_TRANSPORT", None):
        text, _, network = output_of_a_communicator(me)
        assert "no RDMA device" in network.fallback
        assert WARNING.findall(text) == ([("0", network.fallback)] if me.rank == 0 else [])
        assert len(text.splitlines()) == (me.rank == 0)

        text, _, again = output_of_a_communicator(me)
        assert (text, again.fallback) == ("", network.fallback)


@on_nodes("2+3", worlds=["cpu"], fresh={"FERRY_LOG": "info"})
def test_the_log_gives_the_path_to_each_peer(me):
    text, paths, _ = output_of_a_communicator(me)
    for peer, path in enumerate(paths):
        if peer != me.rank:
            wanted = rf"rank {me.rank}\b.*\b{peer}\b.*{re.escape(path.transport)}"
            assert re.search(wanted, text), f"{wanted} is not in {text}"


@on_nodes("2x2", "1+3", worlds=EACH_DEVICE)
def test_nothing_is_left_behind(me):
    def cycle():
        with me.communicator(8, "mixed", managed=False) as ep:
            round_trip(me, ep, tokens=200, hidden=256)
        with raises("rank 1", "num_experts"):
            me.communicator(8 + (me.rank == 1))

    cycle()
    before = held(me)
    for _ in range(4):
        cycle()
    after = held(me)
    assert all(after[name] <= before[name] for name in before)
