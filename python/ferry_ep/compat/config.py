"""DeepEP's tuning and size hints. Ferry's memory does not depend on a call's shape."""

from __future__ import annotations

from ferry_ep.sizes import memory_needed


def size_hint(num_ranks: int) -> int:
    """The window's size, in whole 2 MiB. It never grows, so callers never replace their buffer."""
    return memory_needed(num_ranks, nodes=num_ranks).window_bytes


def get_low_latency_rdma_size_hint(
    num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
) -> int:
    return size_hint(num_ranks)


def is_sm90_compiled() -> bool:
    """Callers ask in order to know whether FP8 works. It does, on every device."""
    return True


class Config:
    """DeepEP's tuning parameters. Ferry accepts them, and ignores them."""

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        pass

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return size_hint(num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0 if num_ranks <= 8 else size_hint(num_ranks)
