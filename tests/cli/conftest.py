"""Runs the command as a user does, and fails any test that leaves a process or a file behind."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest


class Command:
    """``python -m ferry_ep``, with a temporary folder of its own that also marks its processes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.launcher: list[str] = []
        self.environment = os.environ | {"TMPDIR": str(self.scratch), "COLUMNS": "80"}
        for name in ("FERRY_LOG", "FORCE_COLOR", "GITHUB_ACTIONS", "RANK", "FERRY_NODE_ID"):
            self.environment.pop(name, None)

    def inject(self, code: str) -> None:
        """Run ``code`` at the start of the command, and of each of its ranks."""
        (self.folder / "sitecustomize.py").write_text(textwrap.dedent(code))
        paths = [str(self.folder), os.environ.get("PYTHONPATH", "")]
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def start(self, line: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*self.launcher, sys.executable, "-m", "ferry_ep", *line.split()],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, line: str, status: int = 0) -> tuple[str, str]:
        with self.start(line) as process:
            try:
                out, err = process.communicate(timeout=300)
            finally:
                process.terminate()
        assert process.returncode == status, err
        assert "Traceback" not in out + err
        return out, err

    def report(self, line: str) -> Any:
        return json.loads(self.run(f"{line} --json")[0])

    def processes(self) -> list[int]:
        mark, found = f"TMPDIR={self.scratch}".encode(), []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if mark in path.read_bytes().split(b"\0"):
                    found.append(int(path.parent.name))
        return found

    def wait_until_gone(self) -> None:
        deadline = time.monotonic() + 20
        while self.processes():
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture
def command(tmp_path: Path) -> Iterator[Command]:
    made = Command(tmp_path)
    yield made
    assert made.processes() == []
    assert list(made.scratch.glob("ferry-*")) == []


@pytest.fixture
def store(command: Command) -> Any:
    """As torchrun's agent does, the test serves the store, and the ranks are its clients."""
    torch = pytest.importorskip("torch")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        served = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
    command.environment |= {
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "FERRY_INTERFACE": "lo",
    }
    return served
