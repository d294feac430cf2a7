"""Run one function on several ranks: threads of this process, or a pool of worker processes.

The runner relays `Rank.gather` over pipes. So when one rank fails, those waiting for it are told at
once, and its closed communicators release those that are inside Ferry.
"""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import reprlib
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import ferry_ep
import pytest

from support.rank import AbandonedError, Rank, TorchRank

EVERY = ("threads", "cpu", "cuda-tma", "cuda-vector")
HOST = ("threads", "cpu")
CUDA = ("cuda-tma", "cuda-vector")
# For tests in which the kind of copy plays no part.
ONE_CUDA = ("cuda-tma",)
EACH_DEVICE = HOST + ONE_CUDA
TORCH = ("cpu", *ONE_CUDA)


def on_ranks(*sizes, worlds=EVERY, fresh=None):
    """Make a test of `body(me, ...)`, which runs on every rank of groups of these sizes.

    `fresh`, a dict of environment variables, gives the test new processes of its own.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(world, ranks, **arguments):
            world.run(body, ranks, arguments, fresh=fresh)

        names = ["world", "ranks", *list(inspect.signature(body).parameters)[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test = pytest.mark.parametrize("ranks", sizes, ids=lambda size: f"R{size}")(test)
        return pytest.mark.worlds(*worlds)(test)

    return decorate


@dataclass(frozen=True)
class Job:
    """What a rank needs to run its part. The function travels by name."""

    world: str
    size: int
    module: str
    function: str
    arguments: dict
    seed: int
    timeout: float
    folder: str
    environment: dict


@dataclass
class Outcome:
    results: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)
    """By rank, earliest first."""
    lost: bool = False
    """Whether a rank hung or died."""


def _describe(error):
    """A traceback with the test's variables, since workers lack pytest's rewritten asserts."""
    text = "".join(traceback.format_exception(error))
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 80
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name.startswith("test_"):
            with contextlib.suppress(Exception):
                plain = int | float | str | bool | tuple | set | dict
                values = {k: v for k, v in frame.f_locals.items() if isinstance(v, plain)}
                text += "".join(f"    {k} = {brief.repr(v)}\n" for k, v in values.items())
    return text


def _play(job, rank, pipe, group=None):
    """Run one rank's part, and tell the runner how it went."""
    me = None
    try:
        body = inspect.unwrap(getattr(importlib.import_module(job.module), job.function))
        me = (Rank if job.world == "threads" else TorchRank)(job, rank, pipe, group)
        result = body(me, **job.arguments)
        me.close()
        me.synchronize()
    except AbandonedError:
        pipe.send(("failing", "another rank left the test first"))
    except BaseException as error:  # pytest's own outcomes are not Exceptions.
        pipe.send(("failing", _describe(error)))
    else:
        pipe.send(("done", result))
        return
    with contextlib.suppress(Exception):
        me.close()
    pipe.send(("done", None))


def _relay(pipes, patience):
    """Serve the ranks' gathers until all are done."""
    outcome, posted = Outcome(), {}
    running = {pipe: rank for rank, pipe in enumerate(pipes)}
    deadline = time.monotonic() + patience
    while running:
        ready = wait(list(running), max(deadline - time.monotonic(), 0))
        if not ready:
            for rank in running.values():
                outcome.failures.setdefault(rank, f"still running after {patience:g} s")
            outcome.lost = True
            break
        for pipe in ready:
            rank = running[pipe]
            try:
                kind, value = pipe.recv()
            except (EOFError, OSError):
                outcome.failures.setdefault(rank, "the process died")
                outcome.lost = True
                kind, value = "done", None
            if kind == "gather":
                posted[rank] = value
            elif kind == "failing":
                outcome.failures[rank] = value
            else:
                outcome.results[running.pop(pipe)] = value
        complete = len(posted) == len(pipes)
        if complete or outcome.results or outcome.failures:
            values = [posted[rank] for rank in range(len(pipes))] if complete else None
            for rank in posted:
                pipes[rank].send(values)
            posted.clear()
    return outcome


def _in_threads(job, patience):
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(job.size)), strict=True)
    group = ferry_ep.thread_group(job.size, job.timeout)
    threads = [
        threading.Thread(target=_play, args=(job, rank, theirs[rank], group[rank]), daemon=True)
        for rank in range(job.size)
    ]
    for thread in threads:
        thread.start()
    outcome = _relay(ours, patience)
    if not outcome.lost:
        for thread in threads:
            thread.join()
    return outcome


def _serve(rank, pipe):
    import torch

    torch.set_num_threads(1)
    while (job := pipe.recv()) is not None:
        os.environ.update(job.environment)
        _play(job, rank, pipe)


class Pool:
    """Worker processes, started as they are needed and kept from test to test."""

    def __init__(self):
        # Forking from a server that has imported torch makes a new worker cheap.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "ml_dtypes", "pytest"])
        self._processes, self._pipes = [], []

    def run(self, job, patience):
        for rank in range(len(self._pipes), job.size):
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(rank, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)
        pipes = self._pipes[: job.size]
        try:
            for pipe in pipes:
                pipe.send(job)
            outcome = _relay(pipes, patience)
        except BaseException:
            self.stop()
            raise
        # A failure may have left anything behind, a broken CUDA context included.
        if outcome.failures:
            self.stop()
        return outcome

    def stop(self):
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
        deadline = time.monotonic() + 10
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(max(deadline - time.monotonic(), 0))
            if process.is_alive():
                process.kill()
                process.join()
            pipe.close()
        self._processes, self._pipes = [], []


@dataclass
class World:
    """A kind of rank. With no pool, ranks are threads of this process."""

    name: str
    pool: Pool | None
    seed: int
    timeout: float
    folder: str
    """Must outlast the test: a FileStore aborts its process if it is collected without one."""

    def run(self, body, size, arguments=None, fresh=None):
        """Call the module-level function `body(me, **arguments)` on each rank; give its results."""
        environment = dict(fresh or {})
        if self.name in CUDA:
            environment["FERRY_CUDA_COPY"] = self.name.removeprefix("cuda-")
        with contextlib.ExitStack() as stack:
            job = Job(
                world=self.name,
                size=size,
                module=body.__module__,
                function=body.__name__,
                arguments=arguments or {},
                seed=self.seed,
                timeout=self.timeout,
                folder=tempfile.mkdtemp(dir=self.folder),
                environment=environment,
            )
            if fresh is not None:
                self.pool.stop()
                stack.callback(self.pool.stop)
            outcome = (self.pool.run if self.pool else _in_threads)(job, 5 * self.timeout)
        if outcome.failures:
            reports = [f"--- rank {rank}: {text}" for rank, text in outcome.failures.items()]
            ends = [
                report if len(report) < 500 else f"{report[:11]} ...{report[-400:]}"
                for report in reports[2:]
            ]
            pytest.fail("\n".join(reports[:2] + ends), pytrace=False)
        return [outcome.results[rank] for rank in range(size)]


def gpu_generation(me):
    """The GPU's major compute capability, or 0 where Ferry has none to use."""
    if not (ferry_ep.has_cuda() and me.torch.cuda.is_available()):
        return 0
    return me.torch.cuda.get_device_capability()[0]
