"""One suite, run in four worlds.

threads       NumPy arrays, ranks as threads. Never imports torch, so it suits the sanitizers.
cpu           torch CPU tensors, ranks as processes.
cuda-tma      torch CUDA tensors, ranks as processes, bulk copies.
cuda-vector   The same with vector copies.

Tests that need no ranks count as part of `threads`, and those in subfolders as part of `cpu`.
"""

import zlib
from pathlib import Path

import pytest
from support.worlds import CUDA, EVERY, Pool, World, gpu_generation


def pytest_addoption(parser):
    parser.addoption(
        "--world", action="append", choices=EVERY, help="run only in this world; may be repeated"
    )
    parser.addoption(
        "--peer-timeout",
        type=float,
        default=20.0,
        help="seconds that a rank waits for a peer; a whole test gets five times as long",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "worlds(*names): the worlds that a test runs in")


def pytest_ignore_collect(collection_path, config):
    # Merely collecting the subfolders would import torch.
    subfolder = collection_path.is_dir() and collection_path.parent == Path(__file__).parent
    return True if subfolder and "cpu" not in (config.getoption("--world") or EVERY) else None


def pytest_generate_tests(metafunc):
    if "world" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("worlds")
        metafunc.parametrize("world", marker.args if marker else EVERY, indirect=True)


def pytest_collection_modifyitems(config, items):
    def world_of(item):
        if item.path.parent != Path(__file__).parent:
            return "cpu"
        spec = getattr(item, "callspec", None)
        return spec.params.get("world", "threads") if spec else "threads"

    wanted = config.getoption("--world") or EVERY
    config.hook.pytest_deselected(items=[item for item in items if world_of(item) not in wanted])
    items[:] = [item for item in items if world_of(item) in wanted]


@pytest.fixture(scope="session")
def pool():
    workers = Pool()
    yield workers
    workers.stop()


@pytest.fixture(scope="session")
def gpu(pool, tmp_path_factory):
    probe = World("cpu", pool, seed=0, timeout=60, folder=str(tmp_path_factory.mktemp("gpu")))
    return probe.run(gpu_generation, 1)[0]


@pytest.fixture
def world(request, tmp_path_factory):
    name = request.param
    if name in CUDA:
        generation = request.getfixturevalue("gpu")
        if generation < (9 if name == "cuda-tma" else 8):
            pytest.skip(f"no GPU for {name}")
    return World(
        name,
        pool=None if name == "threads" else request.getfixturevalue("pool"),
        seed=zlib.crc32(request.node.name.encode()),
        timeout=request.config.getoption("--peer-timeout"),
        folder=str(tmp_path_factory.getbasetemp()),
    )
