"""A stranger on the socket by which ranks share their memory is refused, and disturbs nothing.

The strangers are the test's own processes, and call only on its own communicator.
"""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import time

import pytest
from support.mishaps import group_of, on_layouts
from support.steps import round_trip

NOBODY = 65534


def own_courier():
    """The name of this process's one listening socket of Ferry's."""
    names = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            borrowed = socket.socket(fileno=descriptor)
            try:
                name = borrowed.getsockname()
            finally:
                borrowed.detach()
            if isinstance(name, bytes) and name.startswith(b"\0ferry-"):
                names.append(name)
    [name] = names
    return name


def label(group, rank):
    """What a rank sends with its descriptors. A group goes by the name of its rank 0's socket."""
    return struct.pack("QQq120x", *(int(word, 16) for word in group.split(b"-")[1:]), rank)


def call(name):
    stranger = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    stranger.connect(name)
    return stranger


def assert_got_nothing(stranger):
    with stranger, contextlib.suppress(ConnectionResetError):
        stranger.settimeout(20)
        assert socket.recv_fds(stranger, 4096, 8)[:2] == (b"", [])


def visited(me, visit, **options):
    """A communicator whose rank 0 ran `visit(its socket's name)` before any peer called on it."""

    def before(gather):
        if (me.rank, gather) == (0, 1):
            visit(own_courier())

    group = group_of(me, range(me.size), "job", before=before)
    return me.communicator(2 * me.size, group=group, rank=None, world_size=None, **options)


@on_layouts(3, "1", "2+1", harms=False)
def test_another_job_is_refused_and_counted(me):
    strangers, (reader, writer) = [], os.pipe2(os.O_NONBLOCK)

    def visit(name):
        other_job = label(b"ferry-123-456", 1)
        for message in (other_job, b"hello", other_job + bytes(1000)):
            strangers.append(call(name))
            socket.send_fds(strangers[-1], [message], 3 * [writer])
        call(name).close()

    ep = visited(me, visit)
    os.close(writer)
    assert ep.info.refused == (4 if me.rank == 0 else 0)
    for stranger in strangers:
        assert_got_nothing(stranger)
    with open(reader, "rb", buffering=0) as pipe:
        assert pipe.read() == b"", "a stranger's descriptor was kept"
    round_trip(me, ep, tokens=200)


@on_layouts(3, "1", harms=False)
def test_silent_strangers_delay_nothing(me):
    strangers, start = [], time.monotonic()
    ep = visited(me, lambda name: strangers.extend(call(name) for _ in range(50)), timeout=600)
    assert time.monotonic() - start < me.timeout
    for stranger in strangers:
        assert_got_nothing(stranger)
    round_trip(me, ep)


ANOTHER_USER = f"""
import array, os, socket, sys

os.setgid({NOBODY})
os.setuid({NOBODY})
name, label = map(bytes.fromhex, sys.argv[1:])
stranger = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
stranger.connect(name)
socket.send_fds(stranger, [label], 3 * [os.memfd_create("decoy")])
print("called", flush=True)
try:
    print("got", len(socket.recv_fds(stranger, 4096, 8)[1]))
except ConnectionResetError:
    print("got 0")
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
@on_layouts(2, "1", harms=False)
def test_another_user_is_refused_even_with_the_right_label(me):
    strangers = []

    def visit(name):
        command = [sys.executable, "-IS", "-c", ANOTHER_USER, name.hex(), label(name, 1).hex()]
        strangers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        assert strangers[0].stdout.readline() == "called\n"

    ep = visited(me, visit)
    assert ep.info.refused == (me.rank == 0)
    for stranger in strangers:
        assert stranger.communicate(timeout=me.timeout)[0] == "got 0\n"
    round_trip(me, ep, tokens=200)


@on_layouts(2, "1", harms=False)
def test_no_socket_is_open_once_the_ranks_have_met(me):
    names = []
    visited(me, names.append)
    for name in names:
        with pytest.raises(ConnectionRefusedError):
            call(name)
