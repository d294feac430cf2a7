"""Where a test runs: on which kind of rank, how many of them, and on which nodes."""

import contextlib
import functools
import inspect
import os
import tempfile
from dataclasses import dataclass, field

import ferry_ep
import pytest

from support.runner import Job, Pool, Skip, in_threads
from support.topologies import ONE_NODE, Topology

EVERY = ("threads", "cpu", "cuda-tma", "cuda-vector")
HOST = ("threads", "cpu")
CUDA = ("cuda-tma", "cuda-vector")
# For tests in which the kind of copy plays no part.
ONE_CUDA = ("cuda-tma",)
EACH_DEVICE = HOST + ONE_CUDA
TORCH = ("cpu", *ONE_CUDA)


def _as_test(body, test, fixtures, worlds):
    """Give `test` the name and the parameters of `body`, with `fixtures` in place of `me`."""
    functools.update_wrapper(test, body)
    names = [*fixtures, *list(inspect.signature(body).parameters)[1:]]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return pytest.mark.worlds(*worlds)(test)


def on_ranks(*sizes, worlds=EVERY, fresh=None, or_more=False):
    """Make a test of `body(me, ...)`, which runs on every rank of groups of these sizes.

    `--nodes` spreads the ranks over nodes. With `or_more`, the group then grows to the topology's
    own size. `fresh`, a dict of environment variables, gives the test new processes of its own.
    """

    def decorate(body):
        def test(world, ranks, **arguments):
            size = len(world.topology.layout(ranks, or_more))
            world.run(body, size, arguments, fresh=fresh)

        test = _as_test(body, test, ["world", "ranks"], worlds)
        test = pytest.mark.parametrize("ranks", sizes, ids=lambda size: f"R{size}")(test)
        return pytest.mark.or_more(test) if or_more else test

    return decorate


def on_nodes(*topologies, worlds=EACH_DEVICE, fresh=None, netns=None):
    """As `on_ranks`, for a test that names its topologies, whatever `--nodes` says.

    `netns` is True for one that needs network namespaces, and False for one that they rule out.
    """

    def decorate(body):
        def test(world, **arguments):
            world.run(body, len(world.topology.nodes), arguments, fresh=fresh)

        test = _as_test(body, test, ["world"], worlds)
        return pytest.mark.nodes(*topologies, netns=netns)(test)

    return decorate


@dataclass
class World:
    """A kind of rank. With no pool, ranks are threads of this process."""

    name: str
    pool: Pool | None
    seed: int
    timeout: float
    folder: str
    """Must outlast the test: a FileStore aborts its process if it is collected without one."""
    topology: Topology = field(default_factory=lambda: Topology.parse(ONE_NODE))
    hosts: tuple | None = None
    """A network namespace for each node."""
    brief: bool = False

    def run(self, body, size, arguments=None, fresh=None):
        """Call the module-level function `body(me, **arguments)` on each rank; give its results."""
        # Asking for TCP keeps the fallback's warning out of the output.
        environment = {"FERRY_TRANSPORT": os.environ.get("FERRY_TRANSPORT", "tcp")} | (fresh or {})
        if self.name in CUDA:
            environment["FERRY_CUDA_COPY"] = self.name.removeprefix("cuda-")
        with contextlib.ExitStack() as stack:
            job = Job(
                world=self.name,
                nodes=self.topology.layout(size),
                hosts=self.hosts,
                module=body.__module__,
                function=body.__name__,
                arguments=arguments or {},
                seed=self.seed,
                timeout=self.timeout,
                folder=tempfile.mkdtemp(dir=self.folder),
                environment=environment,
                brief=self.brief,
            )
            pool = self.pool
            if fresh is not None:
                pool = Pool()
                stack.callback(pool.stop)
            outcome = (pool.run if pool else in_threads)(job, 5 * self.timeout)
        if outcome.failures:
            reports = [f"--- rank {rank}: {text}" for rank, text in outcome.failures.items()]
            ends = [
                report if len(report) < 500 else f"{report[:11]} ...{report[-400:]}"
                for report in reports[2:]
            ]
            layout = [f"The ranks' nodes are {job.nodes}"] if any(job.nodes) else []
            pytest.fail("\n".join(layout + reports[:2] + ends), pytrace=False)
        if isinstance(outcome.results.get(0), Skip):
            pytest.skip(outcome.results[0])
        return [outcome.results.get(rank) for rank in range(size)]


def gpu_generation(me):
    """The GPU's major compute capability, or 0 where Ferry has none to use."""
    if not (ferry_ep.has_cuda() and me.torch.cuda.is_available()):
        return 0
    return me.torch.cuda.get_device_capability()[0]
