"""Finds this machine's cores, GPUs and memory, without running anything on a GPU."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import platform
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import ferry_ep
from ferry_ep.cli.errors import CommandError

_DEVICES = Path("/dev")


@dataclass(frozen=True)
class Machine:
    """The devices that a run may use."""

    cores: int
    gpus: int
    """0 when the run is on the CPU."""
    memory_bytes: int
    """All of the smallest GPU's memory, or the host memory that is available."""

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise CommandError("this command needs PyTorch. Install it with: pip install torch")


def probe(device: str) -> Machine:
    """Find what a run on ``device`` may use. ``auto`` means the GPUs if any are usable."""
    if device != "cpu":
        memories, reason = _gpu_memories()
        if memories:
            return Machine(cores(), len(memories), min(memories))
        if device == "cuda":
            raise CommandError(f"--device cuda: {reason}. Use --device cpu to run without a GPU")
    return Machine(cores(), 0, _available_memory())


def probe_for_test(device: str) -> Machine:
    """Like ``probe``, but raise if a GPU is broken, so that a test does not pass on the CPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_gpu = not hidden and any(_DEVICES.glob("nvidia[0-9]*"))
    if device == "auto" and has_gpu and (reason := _gpu_memories()[1]):
        raise CommandError(
            f"this machine's GPU cannot be tested: {reason}. Use --device cpu to test without it"
        )
    return probe(device)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def identity() -> str:
    """A name for this machine, which is the same in all its containers and namespaces."""
    return _read("/proc/sys/kernel/random/boot_id") or platform.node()


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", _read("/proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else platform.machine()


def _gpu_memories() -> tuple[list[int], str]:
    """The memory of each usable GPU, and what to say if there is none."""
    if not ferry_ep.has_cuda():
        return [], "this build of Ferry has no CUDA back end; reinstall it with nvcc on the PATH"
    import torch

    if torch.version.cuda is None:
        return [], f"torch {torch.__version__} was built without CUDA"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        return [], "torch finds no GPU, or no driver that it can use"
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    if oldest := next((gpu for gpu in gpus if gpu.major < 8), None):
        return [], f"{oldest.name} is sm_{oldest.major}{oldest.minor}, and Ferry needs sm_80"
    return [gpu.total_memory for gpu in gpus], ""


def _available_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if found := re.search(r"^MemAvailable:\s*(\d+) kB", _read("/proc/meminfo"), re.MULTILINE):
        limits.append(int(found[1]) * 1024)
    if (container := _read("/sys/fs/cgroup/memory.max").strip()).isdigit():
        limits.append(int(container))
    return min(limits)


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""
