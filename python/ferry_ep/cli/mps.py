"""Finds or starts CUDA's Multi-Process Service, which lets ranks on one GPU run at once."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

CONTROL = "nvidia-cuda-mps-control"

# A shell owns the daemon, and quits it when its input closes. That happens however this process
# ends, SIGKILL included.
_SUPERVISOR = """
trap '' PIPE
if "$1" -d </dev/null >/dev/null; then
    echo started
    read -r line
    echo quit | "$1" >/dev/null
fi
rm -rf -- "$2"
"""


@dataclass(frozen=True)
class Service:
    """How ranks reach MPS, if they do."""

    kind: Literal["private", "existing"] | None
    environment: dict[str, str]
    """The whole environment of a rank."""


def absent() -> Service:
    return Service(None, dict(os.environ))


def running() -> bool:
    """Whether a daemon already serves this process's environment."""
    control = shutil.which(CONTROL)
    if control is None:
        return False
    try:
        asked = subprocess.run(
            [control], input=b"get_server_list\n", capture_output=True, timeout=10, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return asked.returncode == 0


@contextlib.contextmanager
def service(start: bool) -> Iterator[Service]:
    """Use the daemon that is running, or else run a private one for the length of the block."""
    control = shutil.which(CONTROL)
    existing = running()
    if existing or control is None or not start:
        yield Service("existing" if existing else None, dict(os.environ))
        return

    scratch = Path(tempfile.mkdtemp(prefix="ferry-mps-"))
    environment = dict(os.environ)
    for name in ("pipe", "log"):
        (scratch / name).mkdir()
        environment[f"CUDA_MPS_{name.upper()}_DIRECTORY"] = str(scratch / name)
    # Clients share the GPU's hardware queues. If each asks for many, the later ones cannot start.
    environment.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    supervisor = subprocess.Popen(
        ["/bin/sh", "-c", _SUPERVISOR, "sh", control, scratch],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,
    )
    assert supervisor.stdin is not None
    assert supervisor.stdout is not None
    try:
        if supervisor.stdout.readline():
            # The daemon has applied this list, and numbers its clients' GPUs from 0.
            environment.pop("CUDA_VISIBLE_DEVICES", None)
            yield Service("private", environment)
        else:
            yield absent()
    finally:
        supervisor.stdin.close()
        supervisor.stdout.close()
        supervisor.wait()
