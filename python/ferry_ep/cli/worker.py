"""One rank of a job: a child of ``launch``, or a process that torchrun or mpirun started."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import pkgutil
import sys
import threading
from pathlib import Path
from typing import Any

import ferry_ep
from ferry_ep.cli.errors import CommandError, InputError, describe
from ferry_ep.cli.launch import Job, Seat
from ferry_ep.cli.progress import Progress, stdout_to

# The rank, the size, the local rank and the local size, as Open MPI and MPICH give them.
_MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


def _seat(*names: str) -> Seat:
    for name in names:
        if not os.environ[name].strip().isdecimal():
            raise InputError(f"{name} is {os.environ[name]!r}, but must be a whole number")
    rank, size, local_rank, local_size = (int(os.environ[name]) for name in names)
    if rank >= size:
        raise InputError(f"{names[0]} is {rank}, but must be below {names[1]}, which is {size}")
    return Seat(rank, size, local_rank, local_size)


def launcher_seat() -> Seat | None:
    """This process's rank and job size, if torchrun, mpirun or a similar launcher started it."""
    variables = os.environ
    if all(name in variables for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")):
        local_size = "LOCAL_WORLD_SIZE" if "LOCAL_WORLD_SIZE" in variables else "WORLD_SIZE"
        return _seat("RANK", "WORLD_SIZE", "LOCAL_RANK", local_size)
    for names in _MPI_VARIABLES:
        if not all(name in variables for name in names):
            continue
        if not (variables.get("MASTER_ADDR") and variables.get("MASTER_PORT")):
            raise InputError(
                "mpirun started this rank, but did not say where the ranks meet. Give them all "
                "MASTER_ADDR, the host of rank 0, and MASTER_PORT, a free port there: with Open "
                "MPI, mpirun -x MASTER_ADDR=host -x MASTER_PORT=29500"
            )
        return _seat(*names)
    return None


def run_here(job: Job, seat: Seat, progress: Progress) -> Any:
    """Run ``job`` in this process, as one of the ranks that torchrun or mpirun started."""
    try:
        with stdout_to(2):
            return _call(job, seat, progress, threading.Event(), close=True)
    except Exception as error:
        raise CommandError(describe(error, seat.rank)) from None


def _call(
    job: Job, seat: Seat, progress: Progress, stop: threading.Event, close: bool = False
) -> Any:
    from ferry_ep.cli.rank_context import RankContext

    ctx = RankContext(seat, job, progress, stop)
    result = pkgutil.resolve_name(job.function)(ctx, job.argument)
    ctx.barrier()
    if close:
        ctx.close()
    return result


def _using_gpu() -> bool:
    # torch may be half imported.
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())


def _stop_when_stdin_closes(stop: threading.Event, under_mps: bool) -> None:
    """Exit once the parent closes standard input. An MPS client first lets its kernels finish."""
    os.read(0, 1)
    stop.set()
    if not (under_mps and _using_gpu()):
        os._exit(1)


def main() -> None:
    """The entry point of a rank that ``launch`` started."""
    scratch, index, pipe = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    under_mps = sys.argv[4] == "mps"
    stop = threading.Event()
    threading.Thread(target=_stop_when_stdin_closes, args=(stop, under_mps), daemon=True).start()
    os.set_inheritable(pipe, False)

    def send(**message: Any) -> None:
        data = json.dumps(message).encode() + b"\n"
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[os.write(pipe, data) :]

    job, seats = pickle.loads(Path(scratch, "job").read_bytes())
    seat = seats[index]
    try:
        send(result=_call(job, seat, lambda step, done: send(step=step, done=done), stop))
    except Exception as error:
        send(error=describe(error, seat.rank), echo=isinstance(error, ferry_ep.PeerError))
    if _using_gpu():
        with contextlib.suppress(RuntimeError):
            sys.modules["torch.cuda"].synchronize()
    # Tearing the process group down can hang, above all after a failure.
    sys.stdout.flush()
    os._exit(0)
