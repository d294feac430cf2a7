"""One rank's view of a test: its place in the group, its communicators and its tensors."""

import contextlib
import datetime
import os
import signal

import ferry_ep
import ml_dtypes
import numpy as np

from support import topologies
from support.hosts import INTERFACE
from support.process import variables

MIB = 1 << 20

PATHS = ("small", "direct", "staged", "mixed")


def path_options(path, rank):
    """Communicator arguments that send the suite's usual batches down one path."""
    return {
        "small": {},
        "direct": {"small_batch": 0},
        "staged": {"small_batch": 0, "heap_bytes": 0, "window_bytes": MIB},
        "mixed": {
            "small_batch": 8,
            "heap_bytes": 0 if rank % 2 else 256 * MIB,
            "window_bytes": MIB,
            "num_sms": 1 + (rank + 1) % 3,
        },
    }[path]


class AbandonedError(Exception):
    """Another rank has left the test, so this one cannot go on."""


class Rank:
    """A rank whose tensors are NumPy arrays."""

    cuda = False

    def __init__(self, job, rank, pipe, group):
        self.rank = rank
        self.size = job.size
        self.nodes = job.nodes
        self.node = job.nodes[rank]
        self.spans = any(job.nodes)
        self.in_namespace = bool(job.hosts)
        self.interface = INTERFACE if job.hosts else "lo"
        self.address = job.hosts[self.node].address if job.hosts else "127.0.0.1"
        self.timeout = job.timeout
        self.folder = job.folder
        self.group = group
        self.shares_process = group is not None
        self.device = "cpu"
        self._pipe = pipe
        self._seed = job.seed
        self._brief = job.brief
        self._open = contextlib.ExitStack()

    def gather(self, value):
        """Every rank's value, by way of the test runner and not of Ferry."""
        self._pipe.send(("gather", value))
        values = self._pipe.recv()
        if values is None:
            raise AbandonedError
        return values

    def barrier(self):
        self.gather(None)

    def seed(self):
        """A number that is new at every call, differs between tests and is common to all ranks."""
        self._seed += 1
        return self._seed

    def rounds(self, wanted):
        """How many rounds of a long loop this world can afford."""
        return wanted

    def soak(self, wanted):
        """As `rounds`, for a loop whose length only raises the odds. `--brief` cuts it short."""
        return self.rounds(wanted // 4 if self._brief else wanted)

    def window(self, on_one_node):
        """A `window_bytes` that takes tokens as wide as this one does on one node."""
        return on_one_node * topologies.rings(self.nodes)

    def wide_window(self, path):
        """The argument that widens a path's window in that way, if the path sets one."""
        options = path_options(path, self.rank)
        return {name: self.window(size) for name, size in options.items() if name == "window_bytes"}

    def die(self):
        """End this rank's process as a crash does. The others' gathers get None in its place."""
        self.expect_to_die()
        os.kill(os.getpid(), signal.SIGKILL)

    def expect_to_die(self):
        """Leave the runner's gathers, ahead of a death that may come at any moment."""
        assert not self.shares_process
        self._pipe.send(("dying", None))

    def communicator(self, num_experts=16, path="small", *, managed=True, **options):
        """Make a communicator. A managed one is closed when the test ends."""
        defaults = {"device": self.device, "timeout": self.timeout, **self._defaults()}
        as_laid_out = not {"group", "node_id"} & set(options)
        options = defaults | path_options(path, self.rank) | options
        self.barrier()
        ep = ferry_ep.Communicator(options.pop("group"), num_experts, **options)
        if as_laid_out:
            nodes = tuple(range(self.size)) if self.spans and ep.settings["masks"] else self.nodes
            assert ep.nodes == nodes, f"the nodes are {ep.nodes}, not {nodes}"
        return self._open.enter_context(ep) if managed else ep

    def _defaults(self):
        node = {"node_id": f"node{self.node}"} if self.spans and self.shares_process else {}
        return {"group": self.group, "num_sms": None if self.cuda else 1} | node

    @contextlib.contextmanager
    def environment(self, name, value):
        """Set a variable, at a moment when no other rank of this process can be reading it."""
        writes = self.rank == 0 or not self.shares_process
        self.barrier()
        with variables({name: value} if writes else {}):
            self.barrier()
            yield
            self.barrier()

    def keep(self, value):
        """Hold a reference until the test has returned."""
        self._open.callback(id, value)

    def close(self):
        self._open.close()

    def dtype(self, dtype):
        return np.dtype(dtype)

    def put(self, array):
        """A new contiguous tensor on this rank's device."""
        return np.array(array, order="C")

    def get(self, tensor):
        """A NumPy copy of a tensor, which must be of this rank's kind."""
        assert isinstance(tensor, np.ndarray), f"{type(tensor)} is not an array"
        return tensor.copy()

    def write(self, tensor, array):
        tensor[...] = array

    def strides(self, tensor):
        return tuple(stride // tensor.itemsize for stride in tensor.strides)

    def synchronize(self):
        pass


class TorchRank(Rank):
    """A rank whose tensors are torch's, on the CPU or a GPU."""

    def __init__(self, job, rank, pipe, group):
        import torch

        super().__init__(job, rank, pipe, group)
        self.torch = torch
        self.cuda = job.world.startswith("cuda")
        if self.cuda:
            self.device = f"cuda:{rank % torch.cuda.device_count()}"
            torch.cuda.set_device(self.device)
        if group is None:
            self.group = torch.distributed.FileStore(os.path.join(job.folder, "store"), -1)
            self.group.set_timeout(datetime.timedelta(seconds=job.timeout))

    def rounds(self, wanted):
        # Without MPS, processes take turns on a GPU, and every wait costs milliseconds.
        shared = self.cuda and self.torch.cuda.device_count() < self.size
        if shared and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
            return max(wanted // 10, 2)
        return wanted

    def _defaults(self):
        heap = {"heap_bytes": 256 * MIB} if self.cuda else {}
        return super()._defaults() | heap | {"rank": self.rank, "world_size": self.size}

    def dtype(self, dtype):
        return getattr(self.torch, np.dtype(dtype).name)

    def put(self, array):
        array = np.array(array, order="C")
        dtype = self.dtype(array.dtype)
        if hasattr(ml_dtypes, array.dtype.name):
            array = array.view(f"i{array.itemsize}")
        self._spare_the_proxy()
        return self.torch.from_numpy(array).to(self.device).view(dtype)

    def get(self, tensor):
        assert isinstance(tensor, self.torch.Tensor), f"{type(tensor)} is not a tensor"
        assert str(tensor.device) == self.device, f"the tensor is on {tensor.device}"
        tensor = tensor.detach()
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        if hasattr(ml_dtypes, dtype.name):
            tensor = tensor.view(self.dtype(f"i{dtype.itemsize}"))
        self._spare_the_proxy()
        return tensor.cpu().numpy().copy().view(dtype)

    def _spare_the_proxy(self):
        """A pageable copy that waits for an operation would block the proxy's own CUDA calls."""
        if os.environ.get("FERRY_GPUDIRECT") == "1":
            self.synchronize()

    def write(self, tensor, array):
        tensor.copy_(self.put(array))

    def strides(self, tensor):
        return tuple(tensor.stride())

    def synchronize(self):
        if self.cuda:
            self.torch.cuda.synchronize()
