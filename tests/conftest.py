"""One suite, run in four worlds and on any topology.

threads       NumPy arrays, ranks as threads. Never imports torch, so it suits the sanitizers.
cpu           torch CPU tensors, ranks as processes.
cuda-tma      torch CUDA tensors, ranks as processes, bulk copies.
cuda-vector   The same with vector copies.

Tests that need no ranks count as part of `threads`, and those under NEEDS_TORCH as part of `cpu`.
Both count as one node's.
"""

import collections
import contextlib
import importlib.util
import os
import re
import resource
import shutil
import subprocess
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest
from support.hosts import UnavailableError, separate_hosts
from support.runner import Pool
from support.topologies import ONE_NODE, USUAL, Topology
from support.worlds import CUDA, EVERY, HOST, World, gpu_generation

# These import torch as they are collected, and run only in the `cpu` world on one node.
NEEDS_TORCH = [
    Path(__file__).parent / name
    for name in (
        *("cli", "clients", "doctor", "examples", "models"),
        *("manual/test_new_user.py", "manual/test_pages.py"),
        *("serving/test_plugins.py", "serving/test_vllm.py"),
    )
]


class Place(NamedTuple):
    world: str
    topology: str


def pytest_addoption(parser):
    parser.addoption(
        "--world", action="append", choices=EVERY, help="run only in this world; may be repeated"
    )
    parser.addoption(
        "--nodes",
        action="append",
        metavar="TOPOLOGY",
        help="spread the ranks over nodes: 2x8 (nodes x ranks), 3+5, interleaved, rotate (one of "
        f"{', '.join(USUAL)} for each test) or 1 (the default); may be repeated",
    )
    parser.addoption(
        "--skip-across",
        action="append",
        default=[],
        metavar="TEXT",
        help="keep the tests whose names hold this on one node; may be repeated",
    )
    parser.addoption(
        "--brief",
        action="store_true",
        help="run a quarter of the longest loops, and let a test's cases take the CPU's two worlds "
        "in turn, but for the first, which takes both",
    )
    parser.addoption(
        "--netns",
        action="store_true",
        help="give each node a network namespace; runs only the tests whose nodes are processes",
    )
    parser.addoption(
        "--ucx",
        metavar="PATH",
        help="the UCX to use: libucp.so.0, its folder, 'pip' or 'system'",
    )
    parser.addoption(
        "--peer-timeout",
        type=float,
        default=20.0,
        help="seconds that a rank waits for a peer; a whole test gets five times as long",
    )


def topologies(config):
    return list(dict.fromkeys(config.getoption("--nodes") or [ONE_NODE]))


def find_ucx(name):
    if name == "pip":
        if package := importlib.util.find_spec("libucx"):
            return package.submodule_search_locations[0]
        raise pytest.UsageError("--ucx pip: there is none. Run pip install libucx-cu13")
    if name == "system":
        ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
        known = subprocess.run([ldconfig, "-p"], capture_output=True, text=True, check=True).stdout
        if found := re.search(r"\slibucp\.so\.0 .* => (.+)", known):
            return found[1]
        raise pytest.UsageError("--ucx system: there is none. On Debian, install libucx0")
    if not os.path.exists(name):
        raise pytest.UsageError(f"--ucx: {name} does not exist")
    return os.path.abspath(name)


def pytest_configure(config):
    for line in (
        "worlds(*names): the worlds that a test runs in",
        "nodes(*topologies, netns): the topologies that a test runs on, in place of --nodes",
        "or_more: the test's group grows to the size of the topology",
        "one_node(reason): what the test states is true on one node only",
    ):
        config.addinivalue_line("markers", line)
    for name in topologies(config):
        try:
            Topology.for_test(name, "")
        except ValueError as error:
            raise pytest.UsageError(f"--nodes: {error}") from None
    if ucx := config.getoption("--ucx"):
        os.environ["FERRY_UCX"] = find_ucx(ucx)
    # The clients under test send no statistics, and fetch no kernels.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", USE_HUB_KERNELS="0")
    # As threads, the ranks of a large group have thousands of sockets in one process.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def runs_rankless_tests(config):
    return ONE_NODE in topologies(config) and not config.getoption("--netns")


def pytest_ignore_collect(collection_path, config):
    wanted = "cpu" in (config.getoption("--world") or EVERY) and runs_rankless_tests(config)
    return True if collection_path in NEEDS_TORCH and not wanted else None


def pytest_generate_tests(metafunc):
    if "world" in metafunc.fixturenames:
        worlds, own = map(metafunc.definition.get_closest_marker, ("worlds", "nodes"))
        places = [
            Place(world, topology)
            for world in (worlds.args if worlds else EVERY)
            for topology in (own.args if own else topologies(metafunc.config))
        ]
        ids = ["-".join(place).removesuffix(f"-{ONE_NODE}") for place in places]
        metafunc.parametrize("world", places, ids=ids, indirect=True)


def wants_namespaces(item):
    """True or False if the test insists, else None."""
    own = item.get_closest_marker("nodes")
    return own.kwargs.get("netns") if own else None


def has_both_host_worlds(item, chosen):
    marker = item.get_closest_marker("worlds")
    both = set(HOST) <= set(chosen) & set(marker.args if marker else EVERY)
    return both and not item.config.getoption("--netns")


def spared_world(item, chosen):
    """Under `rotate`, a test that could run in both of the CPU's worlds takes one, by its name."""
    if not has_both_host_worlds(item, chosen):
        return None
    return HOST[zlib.crc32(item.originalname.encode()) % 2]


def spared_by_brief(items, chosen):
    """Every other case of a test in each of the CPU's worlds, but never its first."""
    cases = collections.defaultdict(list)
    for item in items:
        place = item.callspec.params.get("world") if hasattr(item, "callspec") else None
        on_host = isinstance(place, Place) and place.world in HOST
        if on_host and place.topology != "rotate" and has_both_host_worlds(item, chosen):
            cases[item.function, place.world].append(item)
    return [item for (_, world), own in cases.items() for item in own[1 + HOST.index(world) :: 2]]


def pytest_collection_modifyitems(config, items):
    worlds, seen = config.getoption("--world") or EVERY, set()

    def wanted(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        place = parameters.get("world")
        if not isinstance(place, Place):
            world = "cpu" if any(map(item.path.is_relative_to, NEEDS_TORCH)) else "threads"
            return world in worlds and runs_rankless_tests(config)
        if place.world not in worlds:
            return False
        if config.getoption("--netns") and (
            place.world == "threads"
            or place.topology == ONE_NODE
            or wants_namespaces(item) is False
        ):
            return False
        kept = any(text in item.originalname for text in config.getoption("--skip-across"))
        if kept and place.topology != ONE_NODE:
            return False
        if place.topology == "rotate" and place.world == spared_world(item, worlds):
            return False
        if place.topology == ONE_NODE or "ranks" not in parameters:
            return True
        # One rank cannot be spread, and on a small group several topologies give the same layout.
        topology = Topology.for_test(place.topology, item.name)
        layout = topology.layout(parameters["ranks"], bool(item.get_closest_marker("or_more")))
        others = {
            name: value for name, value in parameters.items() if name not in ("world", "ranks")
        }
        run = (item.function, place.world, layout, repr(others))
        is_new = run not in seen
        seen.add(run)
        return is_new and len(layout) > 1

    chosen = {item: wanted(item) for item in items}
    if config.getoption("--brief"):
        chosen |= dict.fromkeys(spared_by_brief(filter(chosen.get, items), worlds), False)
    config.hook.pytest_deselected(items=[item for item in items if not chosen[item]])
    items[:] = filter(chosen.get, items)


@pytest.fixture(scope="session")
def pool():
    workers = Pool()
    yield workers
    workers.stop()


@pytest.fixture(scope="session")
def gpu(pool, tmp_path_factory):
    probe = World("cpu", pool, seed=0, timeout=60, folder=str(tmp_path_factory.mktemp("gpu")))
    return probe.run(gpu_generation, 1)[0]


@pytest.fixture(scope="session")
def hosts(request):
    names = [*USUAL, *topologies(request.config)]
    count = 1 + max(max(Topology.for_test(name, "").nodes) for name in names)
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(separate_hosts(count))
        except UnavailableError as error:
            pytest.skip(f"no network namespaces: {error}")
        yield tuple(made)


@pytest.fixture
def world(request, tmp_path_factory):
    (name, topology), item = request.param, request.node
    if topology != ONE_NODE and (marker := item.get_closest_marker("one_node")):
        pytest.skip(f"on one node only: {marker.args[0]}")
    if name in CUDA:
        generation = request.getfixturevalue("gpu")
        if generation < (9 if name == "cuda-tma" else 8):
            pytest.skip(f"no GPU for {name}")
    apart = request.config.getoption("--netns") or wants_namespaces(item)
    return World(
        name,
        pool=None if name == "threads" else request.getfixturevalue("pool"),
        seed=zlib.crc32(item.name.encode()),
        timeout=request.config.getoption("--peer-timeout"),
        folder=str(tmp_path_factory.getbasetemp()),
        topology=Topology.for_test(topology, item.name),
        hosts=request.getfixturevalue("hosts") if apart else None,
        brief=request.config.getoption("--brief"),
    )
