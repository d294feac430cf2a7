"""Run one function on several ranks: threads of this process, or a pool of worker processes.

The runner relays `Rank.gather` over pipes. So when one rank fails, those waiting for it are told at
once, and its closed communicators release those that are inside Ferry.
"""

import contextlib
import importlib
import inspect
import multiprocessing
import reprlib
import threading
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import ferry_ep
import pytest

from support.process import variables
from support.rank import AbandonedError, Rank, TorchRank


@dataclass(frozen=True)
class Job:
    """What a rank needs to run its part. The function travels by name."""

    world: str
    nodes: tuple
    hosts: tuple | None
    """Each node's network namespace. Without them, only a name tells the nodes apart."""
    module: str
    function: str
    arguments: dict
    seed: int
    timeout: float
    folder: str
    environment: dict
    brief: bool

    @property
    def size(self):
        return len(self.nodes)


@dataclass
class Outcome:
    results: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)
    """By rank, earliest first."""
    lost: bool = False
    """Whether a rank hung or died."""
    killed: set = field(default_factory=set)
    """The ranks that died on purpose."""


class Skip(str):
    """The result of a rank that called `pytest.skip`, as all must if one does."""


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
    except pytest.skip.Exception as skipped:
        me.close()
        pipe.send(("done", Skip(skipped.msg)))
        return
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
            elif kind == "dying":
                outcome.killed.add(running.pop(pipe))
            else:
                outcome.results[running.pop(pipe)] = value
        complete = len(posted) + len(outcome.killed) == len(pipes)
        if complete or outcome.results or outcome.failures:
            values = [posted.get(rank) for rank in range(len(pipes))] if complete else None
            for rank in posted:
                pipes[rank].send(values)
            posted.clear()
    return outcome


def in_threads(job, patience):
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(job.size)), strict=True)
    group = ferry_ep.thread_group(job.size, job.timeout)
    threads = [
        threading.Thread(target=_play, args=(job, rank, theirs[rank], group[rank]), daemon=True)
        for rank in range(job.size)
    ]
    with variables(job.environment):
        for thread in threads:
            thread.start()
        outcome = _relay(ours, patience)
        if not outcome.lost:
            for thread in threads:
                thread.join()
    return outcome


def _serve(host, pipe):
    import torch

    if host:
        host.enter()
    torch.set_num_threads(1)
    while (task := pipe.recv()) is not None:
        job, rank = task
        named = any(job.nodes) and not job.hosts
        node = {"FERRY_NODE_ID": f"node{job.nodes[rank]}"} if named else {}
        with variables(job.environment | node):
            _play(job, rank, pipe)


class Pool:
    """Worker processes, started as they are needed and kept from test to test."""

    def __init__(self):
        # Forking from a server that has imported torch makes a new worker cheap.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "ml_dtypes", "pytest"])
        self._workers = {}

    def _pipe_to(self, host, index):
        """A worker never changes its namespace, since UCX remembers the interfaces that it saw."""
        if (host, index) not in self._workers:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(host, theirs), daemon=True)
            process.start()
            theirs.close()
            self._workers[host, index] = process, ours
        return self._workers[host, index][1]

    def run(self, job, patience):
        hosts = [job.hosts and job.hosts[node] for node in job.nodes]
        try:
            pipes = [self._pipe_to(host, hosts[:i].count(host)) for i, host in enumerate(hosts)]
            for rank, pipe in enumerate(pipes):
                pipe.send((job, rank))
            outcome = _relay(pipes, patience)
        except BaseException:
            self.stop()
            raise
        # A failure may have left anything behind, a broken CUDA context included.
        if outcome.failures or outcome.killed:
            self.stop()
        return outcome

    def stop(self):
        for _, pipe in self._workers.values():
            with contextlib.suppress(OSError):
                pipe.send(None)
        deadline = time.monotonic() + 10
        for process, pipe in self._workers.values():
            process.join(max(deadline - time.monotonic(), 0))
            if process.is_alive():
                process.kill()
                process.join()
            pipe.close()
        self._workers = {}
