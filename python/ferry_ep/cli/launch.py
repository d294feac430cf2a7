"""Starts a job's ranks as child processes, and sees that none outlives the command.

Each rank runs ``worker``. It sends JSON lines up a pipe, and stops when its standard input closes.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ferry_ep.cli.errors import CommandError
from ferry_ep.cli.mps import Service
from ferry_ep.cli.progress import Progress

# One failure makes the other ranks fail too, and their messages may arrive first.
_SECONDS_TO_HEAR_THE_CAUSE = 1.0


@dataclass(frozen=True)
class Job:
    """A call of ``function(team, argument)`` on every rank. Rank 0's result is the job's."""

    function: str
    """``module:name``, so that the launcher need not import it."""
    argument: Any
    ranks: int
    device: str
    timeout: float


@dataclass
class _Rank:
    number: int
    process: subprocess.Popen[bytes]
    pipe: int
    unread: bytes = b""
    outcome: dict[str, Any] = field(default_factory=dict)
    """The last message: a ``result``, or an ``error`` and whether it is a peer's ``echo``."""


def run(job: Job, mps: Service, progress: Progress, prefixes: Sequence[list[str]] = ()) -> Any:
    """Run ``job`` to its end, or raise the error that is likeliest to be the cause.

    ``prefixes`` holds, for each rank, the start of a command line that executes the rest.
    """
    ranks: list[_Rank] = []
    with tempfile.TemporaryDirectory(prefix="ferry-") as scratch:
        Path(scratch, "job").write_bytes(pickle.dumps(job))
        try:
            for number in range(job.ranks):
                ranks.append(_start(number, scratch, mps, prefixes[number] if prefixes else []))
            _listen(ranks, progress)
        finally:
            with _uninterrupted():
                progress("stopping the ranks", 1.0)
                _stop(ranks, may_kill=mps.kind is None)
    return ranks[0].outcome["result"]


def _start(number: int, scratch: str, mps: Service, prefix: list[str]) -> _Rank:
    ours, theirs = os.pipe()
    arguments = [scratch, str(number), str(theirs), "mps" if mps.kind else "plain"]
    environment = mps.environment | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "FERRY_INTERFACE": mps.environment.get("FERRY_INTERFACE", "lo"),
        # A rank imports what the launcher does, whatever lies in the current folder.
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONSAFEPATH": "1",
    }
    process = subprocess.Popen(
        [*prefix, sys.executable, "-c", "from ferry_ep.cli.worker import main; main()", *arguments],
        stdin=subprocess.PIPE,
        stdout=2,  # The command's standard output is for the report alone.
        pass_fds=[theirs],
        env=environment,
        start_new_session=True,  # Ctrl-C reaches the launcher only.
    )
    os.close(theirs)
    return _Rank(number, process, ours)


def _listen(ranks: list[_Rank], progress: Progress) -> None:
    failed: list[_Rank] = []
    deadline = None
    with selectors.DefaultSelector() as selector:
        for rank in ranks:
            selector.register(rank.pipe, selectors.EVENT_READ, rank)
        while selector.get_map() and (deadline is None or time.monotonic() < deadline):
            for key, _ in selector.select(timeout=0.2):
                _receive(key.data, progress)
                if key.data.outcome:
                    selector.unregister(key.fd)
                if "error" in key.data.outcome:
                    failed.append(key.data)
                    deadline = deadline or time.monotonic() + _SECONDS_TO_HEAR_THE_CAUSE
    if failed:
        cause = min(failed, key=lambda rank: (rank.outcome["echo"], "died" not in rank.outcome))
        raise CommandError(cause.outcome["error"])


def _receive(rank: _Rank, progress: Progress) -> None:
    data = os.read(rank.pipe, 1 << 16)
    if not data:
        error = f"rank {rank.number} {_fate(rank.process.wait())}"
        rank.outcome = {"error": error, "echo": False, "died": True}
        return
    *lines, rank.unread = (rank.unread + data).split(b"\n")
    for message in map(json.loads, lines):
        if "step" in message:
            progress(message["step"], message["done"])
        else:
            rank.outcome = message


def _fate(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL); if memory ran out, lower --tokens or --ranks"
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status} before it had finished"


def _stop(ranks: list[_Rank], may_kill: bool) -> None:
    """Under MPS, killing a client can hang the GPU for the others: there, only ask and wait."""
    for rank in ranks:
        assert rank.process.stdin is not None
        rank.process.stdin.close()
        os.close(rank.pipe)
    deadline = time.monotonic() + 5
    for rank in ranks:
        try:
            rank.process.wait(max(deadline - time.monotonic(), 0) if may_kill else None)
        except subprocess.TimeoutExpired:
            rank.process.kill()
            rank.process.wait()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
