"""Separate hosts on one machine: network namespaces, each joined to one bridge by a veth pair.

The namespaces have no names. Each lives while its maker holds its descriptor or a process is inside
it, so none is left behind however the maker ends. The machine's own network is never touched.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

INTERFACE = "veth0"

_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000
_libc = ctypes.CDLL(None, use_errno=True)


class UnavailableError(RuntimeError):
    """This user or this machine cannot make the namespaces."""


@dataclass(frozen=True)
class Host:
    """One namespace, with loopback and ``INTERFACE`` up. It can be pickled."""

    path: str
    address: str

    def enter(self) -> None:
        """Move the calling thread here, with the threads and processes that it starts later."""
        with open(self.path, "rb") as namespace:
            _check("setns", _libc.setns(namespace.fileno(), _CLONE_NEWNET))
        # UCX lists interfaces from /sys, which shows those of the namespace that mounted it.
        _check("unshare", _libc.unshare(_CLONE_NEWNS))
        _check("mount", _libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None))
        status = _libc.mount(b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None)
        if ctypes.get_errno() != errno.EBUSY:  # EBUSY means that the thread was here already.
            _check("mount", status)

    def command(self, *words: str) -> list[str]:
        """A command line that becomes ``words`` in here, keeping its process id."""
        return [sys.executable, "-S", __file__, self.path, *words]

    def run(self, line: str) -> str:
        """Run a command in here to its end, and return its output."""

        def inside() -> subprocess.CompletedProcess[str]:
            self.enter()
            return subprocess.run(line.split(), capture_output=True, text=True, check=False)

        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(inside).result()
        if done.returncode:
            raise UnavailableError(f"`{line}` failed: {(done.stderr or done.stdout).strip()}")
        return done.stdout

    def limit(self, mbit_per_s: float | None) -> None:
        """Limit what this host sends to the others, or lift the limit."""
        queue = "noqueue"
        if mbit_per_s:
            # The bucket holds 2 ms, and at least two of the kernel's 64 KB segments.
            burst = max(int(mbit_per_s * 250), 140_000)
            queue = f"tbf rate {mbit_per_s:f}mbit burst {burst} latency 100ms"
        self.run(f"tc qdisc replace dev {INTERFACE} root {queue}")


@contextlib.contextmanager
def hosts(count: int, mbit_per_s: float | None = None) -> Iterator[list[Host]]:
    """``count`` hosts that reach only each other. ``mbit_per_s`` limits what each one sends."""
    if not 1 <= count <= 254:
        raise ValueError(f"count is {count}, but must be from 1 to 254")
    if not (shutil.which("ip") and shutil.which("tc")):
        raise UnavailableError("ip and tc are not on the PATH. Install iproute2")
    with contextlib.ExitStack() as stack:
        switch = Host(_make(stack), "")
        switch.run("ip link add name switch up type bridge")
        made = [Host(_make(stack), f"10.77.0.{number + 1}") for number in range(count)]
        for number, host in enumerate(made):
            switch.run(
                f"ip link add name port{number} master switch up "
                f"type veth peer name {INTERFACE} netns {host.path}"
            )
            host.run(f"ip address add {host.address}/24 dev {INTERFACE}")
            host.run(f"ip link set {INTERFACE} up")
            host.run("ip link set lo up")
            if mbit_per_s:
                host.limit(mbit_per_s)
        yield made


def _make(stack: contextlib.ExitStack) -> str:
    def in_a_new_namespace() -> int:
        _check("unshare", _libc.unshare(_CLONE_NEWNET))
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    with ThreadPoolExecutor(1) as thread:
        descriptor = thread.submit(in_a_new_namespace).result()
    stack.callback(os.close, descriptor)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _check(call: str, status: int) -> None:
    if status:
        raise UnavailableError(
            f"{call}: {os.strerror(ctypes.get_errno())}. Network namespaces need root, and in a "
            "container CAP_SYS_ADMIN and CAP_NET_ADMIN"
        )


if __name__ == "__main__":
    Host(sys.argv[1], "").enter()
    os.execvp(sys.argv[2], sys.argv[2:])
