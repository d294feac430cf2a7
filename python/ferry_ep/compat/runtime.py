"""``buffer.runtime``: the buffer's communicator, which also answers as DeepEP's native object."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

from ferry_ep.communicator import Communicator
from ferry_ep.compat.config import BLOCK, DEFAULT_SMS
from ferry_ep.compat.refusals import without
from ferry_ep.errors import UsageError
from ferry_ep.results import Info, Tensor

_SAME_ON_THE_BUFFER = frozenset(
    (
        *("destroy", "barrier", "barrier_all", "clean_low_latency_buffer"),
        *("get_physical_domain_size", "get_logical_domain_size"),
        *(f"low_latency_{verb}_mask_buffer" for verb in ("update", "query", "clean")),
    )
)
"""Each kind of buffer has only some of these, and its runtime then has the same."""


@without(
    # DeepEP's constructor connects the ranks with these. Ferry's has done so already.
    *("get_local_ipc_handle", "get_local_nvshmem_unique_id", "sync"),
    # These take the internal tables of DeepEP's kernels.
    *("intranode_dispatch", "intranode_combine", "internode_dispatch", "internode_combine"),
    *("low_latency_dispatch", "low_latency_combine"),
    prefix="runtime.",
)
class Runtime(Communicator):
    """Like V1's layout and handles, its queries take each 8 consecutive ranks to be a node."""

    owner: weakref.ref[Any]
    """The buffer. A cycle would keep its memory until the collector ran."""

    @property
    def _buffer(self) -> Any:
        if (buffer := self.owner()) is None:
            raise UsageError("this runtime's buffer has been collected")
        return buffer

    def __getattr__(self, name: str) -> Any:
        if name not in _SAME_ON_THE_BUFFER:
            raise AttributeError(f"'Runtime' object has no attribute {name!r}")
        return getattr(self._buffer, name)

    def is_available(self) -> bool:
        return getattr(self.owner(), "runtime", None) is self

    def is_internode_available(self) -> bool:
        return self.is_available() and self.world_size > BLOCK

    def get_num_rdma_ranks(self) -> int:
        return -(-self.world_size // BLOCK)

    def get_rdma_rank(self) -> int:
        return self.rank // BLOCK

    def get_root_rdma_rank(self, global_rank: bool) -> int:
        """The first of the ranks with this one's place in their node: in the group, or in those."""
        return self.rank % BLOCK if global_rank else 0

    def get_local_device_id(self) -> int:
        """Gives -1 on the CPU."""
        return self.engine.device_index

    def get_comm_stream(self) -> Any:
        """Gives ``None`` on the CPU. Paddle's callers expect the stream's ``stream_base``."""
        stream = self._buffer.get_comm_stream()
        return stream.stream_base if stream is not None and self.frameworks.paddle_group else stream

    def get_local_buffer_tensor(self, dtype: Any, offset: int, use_rdma_buffer: bool) -> Tensor:
        return self._buffer.get_local_buffer_tensor(dtype, None, offset, use_rdma_buffer)

    @property
    def info(self) -> Info:
        """After V1's ``set_num_sms``, its budgets for a large batch are the number that was set."""
        info = super().info
        owner = vars(self).get("owner")  # The constructor asks before there is one.
        sms = getattr(owner and owner(), "num_sms", DEFAULT_SMS)
        if sms is DEFAULT_SMS or not sms:
            return info
        return dataclasses.replace(info, num_sms=sms, rank_layout_sms=sms)
