"""Neither a thousand communicators nor a kill -9 of every rank leaves anything behind."""

import ctypes
import dataclasses
import json
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from support.folders import eventually
from support.mishaps import group_of
from support.process import held
from support.rank import MIB
from support.steps import round_trip
from support.worlds import TORCH

SANITIZED = "LD_PRELOAD" in os.environ


class _Mallinfo(ctypes.Structure):
    _fields_ = [("words", 10 * ctypes.c_size_t)]


def memory(me):
    """Bytes in use from malloc, mappings of any kind, and bytes in use on the GPU."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    words = mallinfo().words
    free, total = me.torch.cuda.mem_get_info() if me.cuda else (0, 0)
    mappings = len(Path("/proc/self/maps").read_text().splitlines())
    return np.array([words[4] + words[7], mappings, total - free])


def create_and_close(me, cycles):
    x, ids = me.put(np.ones((200, 64), "float32")), me.put(np.arange(200)[:, None] % me.size)
    options = {"heap_bytes": 4 * MIB, "window_bytes": MIB, "managed": False}

    def cycle(count):
        for _ in range(count):
            if not me.shares_process:  # A FileStore keeps all that it has seen in memory.
                group = group_of(me, range(me.size), me.seed())
                options.update(group=group, rank=None, world_size=None)
            with me.communicator(me.size, "direct", **options) as ep:
                got = ep.dispatch(x, ids)
                assert me.get(ep.combine(got.x, got.plan, weighted=False)).sum() == 200 * 64

    cycle(5)
    before, used = held(me), memory(me)
    me.barrier()
    cycle(cycles)
    # A thread that has been joined stays in /proc for a moment.
    for _ in range(100):
        after = held(me)
        if all(me.gather(all(after[name] <= before[name] for name in before))):
            break
    assert all(after[name] <= before[name] for name in before)
    allocated, mappings, on_gpu = (memory(me) - used).tolist()
    me.barrier()
    if not SANITIZED:  # A sanitizer holds freed memory back.
        # Caches of stacks and arenas grow a little, whatever the number of cycles.
        assert allocated < 256 * 1024 + 256 * cycles, f"{allocated} more bytes are allocated"
        assert mappings < 40, f"there are {mappings} more mappings"
        assert on_gpu < 64 * MIB, f"{on_gpu} more bytes of the GPU are in use"


def run_cycles(world, cycles):
    patient = dataclasses.replace(world, timeout=max(world.timeout, cycles / 4))
    patient.run(create_and_close, 2, {"cycles": cycles})


@pytest.mark.nodes("1")
@pytest.mark.worlds("threads")
def test_1000_communicators(world):
    run_cycles(world, 20 if SANITIZED else 1000)


@pytest.mark.parametrize("cycles", [10, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.nodes("1+1")
@pytest.mark.worlds("threads")
def test_communicators_across_nodes(world, cycles):
    run_cycles(world, cycles)


@pytest.mark.slow
@pytest.mark.nodes("1", "1+1")
@pytest.mark.worlds(*TORCH)
def test_1000_communicators_in_processes(world):
    run_cycles(world, 1000)


def belongings():
    """The targets of this process's descriptors and of its shared mappings."""
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        if link.is_symlink():
            found.add(os.readlink(link))
    for line in Path("/proc/self/maps").read_text().splitlines():
        fields = line.split(maxsplit=5)
        if fields[1].endswith("s") and len(fields) == 6:
            found.add(fields[5])
    return found


def die_in_use(me, record, moment):
    before = belongings()

    def note_and_die():
        children = [
            (Path("/proc/self/task") / task / "children") for task in os.listdir("/proc/self/task")
        ]
        note = {
            "pid": os.getpid(),
            "new": sorted(belongings() - before),
            "children": "".join(path.read_text() for path in children if path.exists()),
        }
        Path(record, f"{me.rank}.json").write_text(json.dumps(note))
        me.barrier()
        me.expect_to_die()
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGKILL)).start()

    if moment == "set-up":

        def stall(_):
            note_and_die()
            threading.Event().wait()

        group = group_of(me, range(me.size), "job", after=stall)
        me.communicator(8, group=group, rank=None, world_size=None)
    ep = me.communicator(8, "direct")
    round_trip(me, ep, tokens=200)
    note_and_die()
    try:
        while True:
            round_trip(me, ep, tokens=200)
    finally:  # A rank that outlives another by a moment must not get as far as cleaning up.
        threading.Event().wait()


def inodes(table, column):
    rows = Path("/proc/net", table).read_text().splitlines()[1:]
    return {f"socket:[{row.split()[column]}]" for row in rows}


@pytest.mark.parametrize("moment", [pytest.param("set-up", marks=pytest.mark.slow), "operations"])
@pytest.mark.nodes("2+1", netns=False)
@pytest.mark.worlds("cpu")
def test_a_kill_of_every_rank(world, tmp_path, moment):
    """Other programs use /tmp and /dev/shm too, so this follows what the ranks themselves held."""
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    arguments = {"record": str(tmp_path), "moment": moment}
    world.run(die_in_use, 3, arguments, fresh={"TMPDIR": str(temporary)})

    assert not list(temporary.iterdir())
    for rank in range(3):
        note = json.loads((tmp_path / f"{rank}.json").read_text())
        assert eventually(lambda note=note: not os.path.exists(f"/proc/{note['pid']}"), 20)
        assert not note["children"]
        assert any("memfd:" in name for name in note["new"])
        assert any(name.startswith("socket:") for name in note["new"])
        files = [name for name in note["new"] if name.startswith("/") and os.path.isfile(name)]
        assert not [name for name in files if name.startswith(("/dev/shm/", "/tmp/", "/run/"))]
        assert not set(note["new"]) & (inodes("unix", 6) | inodes("tcp", 9))
        segments = Path("/proc/sysvipc/shm").read_text().splitlines()[1:]
        assert note["pid"] not in [int(row.split()[4]) for row in segments]
