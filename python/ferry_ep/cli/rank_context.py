"""What a command's rank needs besides Ferry: its device, and collectives over its job's ranks.

The collectives use gloo, which never touches a GPU.
"""

from __future__ import annotations

import gc
import os
import threading
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

import ferry_ep
from ferry_ep.cli import machine
from ferry_ep.cli.progress import Progress, stdout_to

if TYPE_CHECKING:
    from ferry_ep.cli.launch import Job, Seat

T = TypeVar("T")

# This is about 23 days, in seconds. A far longer timeout overflows in gloo, whose waits then end at
# once.
_LONGEST_WAIT = 2_000_000


class RankContext:
    """Joins the job's process group and takes this rank's device."""

    def __init__(self, seat: Seat, job: Job, progress: Progress, stop: threading.Event) -> None:
        self.seat, self.rank, self.size = seat, seat.rank, seat.size
        self._progress, self._stop = progress, stop
        torch.set_num_threads(max(machine.cores() // seat.local_size, 1))

        # This is longer than Ferry's timeout, so that Ferry's error comes first and names the late
        # rank.
        timeout = timedelta(seconds=min(job.timeout + 120, _LONGEST_WAIT))
        self._store = _shared_store(seat, timeout)
        store = None if self._store is None else _prefixed(f"job-{seat.job}", self._store)
        # Some versions of gloo announce each connection.
        with open(os.devnull, "wb") as nowhere, stdout_to(nowhere.fileno()):
            dist.init_process_group(
                "gloo", store=store, rank=seat.rank, world_size=seat.size, timeout=timeout
            )

        self.device = torch.device("cpu")
        self.gpus = 0
        self._nccl: Any = None
        if job.device == "cuda":
            self.device = torch.device("cuda", seat.local_rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
            uuid = str(torch.cuda.get_device_properties(self.device).uuid)
            self.gpus = len(set(self.all_gather(uuid)))

    @property
    def on_gpu(self) -> bool:
        return self.gpus > 0

    def nccl(self) -> Any:
        """An NCCL group of all the ranks. The first call is collective."""
        if self._nccl is None:
            self._nccl = dist.new_group(backend="nccl")
        return self._nccl

    def progress(self, step: str, done: float) -> None:
        if self.rank == 0:
            self._progress(step, done)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's ``value``. A request to stop takes effect here, on all ranks together."""
        everyone: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(everyone, (value, self._stop.is_set()))
        except RuntimeError as error:
            raise ferry_ep.PeerError("another rank has failed, or has stopped answering") from error
        if any(stop for _, stop in everyone):
            raise ferry_ep.PeerError("the run was stopped")
        return [theirs for theirs, _ in everyone]

    def barrier(self) -> None:
        """Wait until every rank has called this, and its device is idle."""
        if self.on_gpu:
            torch.cuda.synchronize()
        self.all_gather(None)

    def wait_for_other_jobs(self) -> None:
        """Wait until every rank of every job is here."""
        self.barrier()
        if self.rank == 0 and self.seat.jobs > 1:
            self._store.set(f"ready-{self.seat.job}", "")
            self._store.wait([f"ready-{job}" for job in range(self.seat.jobs)])
        self.barrier()

    def close(self) -> None:
        """Free the groups now: a gloo thread that outlives the interpreter aborts the process."""
        self._nccl = None
        # gloo's threads need the GIL to free the last call's tensors, and torch 2.4 holds the GIL
        # while it joins them. A barrier has no tensors, and lets them finish first.
        dist.barrier()
        dist.destroy_process_group()
        gc.collect()


def _shared_store(seat: Seat, timeout: timedelta) -> Any:
    """The store that the ranks of all jobs share, or None if torch is to make its own."""
    store: Any
    if seat.store_path:
        store = dist.FileStore(seat.store_path, seat.size * seat.jobs)  # type: ignore[attr-defined]
        store.set_timeout(timeout)
        return store
    if seat.store_prefix:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(host, port, timeout=timeout)  # type: ignore[attr-defined]
        return _prefixed(seat.store_prefix, store)
    return None


def _prefixed(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
