"""Starts the ranks of jobs as child processes, and sees that none outlives the command.

Each rank runs ``worker``. It reports through a pipe in JSON lines, and stops when its standard
input closes.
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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ferry_ep.cli.errors import LESS_MEMORY, CommandError, SecondaryError
from ferry_ep.cli.mps import Service
from ferry_ep.cli.progress import Progress

# One failure makes the other ranks fail too, and their messages may arrive first.
_SECONDS_TO_AWAIT_ROOT_CAUSE = 1.0


@dataclass(frozen=True)
class Job:
    """A call of ``function(ctx, argument)`` on every rank, where ``ctx`` is a ``RankContext``.

    Rank 0's result is the job's.
    """

    function: str
    """``module:name``, so that the launcher need not import it."""
    argument: Any
    ranks: int
    device: str
    timeout: float


@dataclass(frozen=True)
class Seat:
    """A process's rank and local rank, the size of its job, and where that job's store is."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    store_path: str | None = None
    """The file of the ranks' store. Under a launcher, the store is at ``MASTER_ADDR``."""
    store_prefix: str | None = None
    """For the child of a launcher's rank, the prefix of its keys in the launcher's store."""
    job: int = 0
    jobs: int = 1
    """How many jobs run at once."""


@dataclass
class _Rank:
    seat: Seat
    process: subprocess.Popen[bytes]
    pipe: int
    unread: bytes = b""
    outcome: dict[str, Any] = field(default_factory=dict)
    """The last message: a ``result``, or an ``error``, with ``echo`` set if a peer caused it."""


def run(job: Job, mps: Service, progress: Progress, prefixes: Sequence[list[str]] = ()) -> Any:
    """Run ``job`` to its end, or raise the error that is likeliest to be the cause.

    ``prefixes`` holds, for each rank, the start of a command line that executes the rest.
    """
    return run_copies(job, 1, mps, progress, prefixes=prefixes)[0]


def run_copies(
    job: Job,
    copies: int,
    mps: Service,
    progress: Progress,
    parent: Seat | None = None,
    prefixes: Sequence[list[str]] = (),
) -> list[Any]:
    """Run ``job`` several times at once, and give each copy's result. One failure ends them all.

    With ``parent``, this process is a launcher's rank, and starts only that rank of each copy.
    """
    ranks: list[_Rank] = []
    with tempfile.TemporaryDirectory(prefix="ferry-") as scratch:
        store, size = str(Path(scratch, "store")), job.ranks
        one_copy = [parent] if parent else [Seat(n, size, n, size, store) for n in range(size)]
        seats = [
            replace(seat, job=copy, jobs=copies) for copy in range(copies) for seat in one_copy
        ]
        Path(scratch, "job").write_bytes(pickle.dumps((job, seats)))
        try:
            for index, seat in enumerate(seats):
                prefix = prefixes[seat.rank] if prefixes else []
                try:
                    ranks.append(_start(seat, index, scratch, mps, prefix))
                except OSError as error:
                    raise CommandError(
                        f"cannot start process {index + 1} of {len(seats)}: {error}. "
                        "Check ulimit -n and -u, or run fewer ranks"
                    ) from None
            _collect_outcomes(ranks, progress)
        finally:
            with _uninterrupted():
                progress("stopping the ranks", 1.0)
                _stop(ranks, may_kill=mps.kind is None)
    return [rank.outcome["result"] for rank in ranks[:: len(one_copy)]]


def _start(seat: Seat, index: int, scratch: str, mps: Service, prefix: list[str]) -> _Rank:
    environment = mps.environment | {
        # A rank imports what the launcher does, whatever lies in the current folder.
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONSAFEPATH": "1",
    }
    if seat.store_path:  # All ranks are on this machine.
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        environment.setdefault("FERRY_INTERFACE", "lo")
    command = [*prefix, sys.executable, "-c", "from ferry_ep.cli.worker import main; main()"]
    ours, theirs = os.pipe()
    try:
        process = subprocess.Popen(
            [*command, scratch, str(index), str(theirs), "mps" if mps.kind else "plain"],
            stdin=subprocess.PIPE,
            stdout=2,  # The command's standard output is for the report alone.
            pass_fds=[theirs],
            env=environment,
            start_new_session=True,  # Ctrl-C reaches the launcher only.
        )
    except OSError:
        os.close(ours)
        raise
    finally:
        os.close(theirs)
    return _Rank(seat, process, ours)


def _collect_outcomes(ranks: list[_Rank], progress: Progress) -> None:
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
                    deadline = deadline or time.monotonic() + _SECONDS_TO_AWAIT_ROOT_CAUSE
    if failed:
        cause = min(failed, key=lambda rank: (rank.outcome["echo"], "died" not in rank.outcome))
        job = f"job {cause.seat.job}: " if cause.seat.jobs > 1 else ""
        raise (SecondaryError if cause.outcome["echo"] else CommandError)(
            job + cause.outcome["error"]
        )


def _receive(rank: _Rank, progress: Progress) -> None:
    data = os.read(rank.pipe, 1 << 16)
    if not data:
        error = f"rank {rank.seat.rank} {_describe_exit(rank.process.wait())}"
        rank.outcome = {"error": error, "echo": False, "died": True}
        return
    *lines, rank.unread = (rank.unread + data).split(b"\n")
    for message in map(json.loads, lines):
        if "step" in message:
            progress(message["step"], message["done"])
        else:
            rank.outcome = message


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return f"was killed (SIGKILL), perhaps for lack of memory. {LESS_MEMORY}"
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status} before it had finished"


def _stop(ranks: list[_Rank], may_kill: bool) -> None:
    """Stop the ranks. Under MPS they are only asked, since killing a client can hang the GPU."""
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
