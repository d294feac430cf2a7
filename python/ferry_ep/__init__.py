"""Expert-parallel dispatch and combine for mixture-of-experts models."""

from ferry_ep._native import __version__, has_cuda
from ferry_ep.activations import ClampedSwiglu
from ferry_ep.communicator import Communicator
from ferry_ep.errors import (
    CorruptionError,
    EnvironmentError,  # noqa: A004
    Error,
    LeftOutError,
    PeerError,
    UsageError,
)
from ferry_ep.groups import Group, thread_group
from ferry_ep.pending import Pending
from ferry_ep.placement import balance
from ferry_ep.plans import Plan
from ferry_ep.results import Dispatched, Info, LinkBytes, Network, Path, SlowCalls
from ferry_ep.rules import Rules
from ferry_ep.signals import Signals
from ferry_ep.sizes import Memory, memory_needed, window_needed

__all__ = [
    "ClampedSwiglu",
    "Communicator",
    "CorruptionError",
    "Dispatched",
    "EnvironmentError",
    "Error",
    "Group",
    "Info",
    "LeftOutError",
    "LinkBytes",
    "Memory",
    "Network",
    "Path",
    "PeerError",
    "Pending",
    "Plan",
    "Rules",
    "Signals",
    "SlowCalls",
    "UsageError",
    "__version__",
    "balance",
    "has_cuda",
    "memory_needed",
    "thread_group",
    "window_needed",
]
