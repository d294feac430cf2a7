"""DeepEP's tuning and size hints, from which a buffer learns its SM budget and its decode batch."""

from __future__ import annotations

from ferry_ep._native import MAX_DECODE_TOKENS
from ferry_ep.errors import UsageError
from ferry_ep.sizes import memory_needed, window_needed

BLOCK = 8
"""DeepEP's V1 takes each run of this many ranks to be a node, and rounds their partial sum."""

_WIDEST_HIDDEN = 8192
_USUAL_TOPK = 8
_SPARE_ROW_BYTES = 128
"""Where a size hint is not told the top-k, this leaves room for the routes of 16 slots."""
_SIZE_UNIT = 2 << 20
_NOMINAL_BYTES = 64 << 20
"""The hint where the size plays no part. It is less than the default window, which is then used."""


class _Unchosen(int):
    """A default that reads as DeepEP's, but can be told from a number that a caller chose."""


DEFAULT_SMS: int = _Unchosen(20)
"""Leaves the choice to Ferry."""
DEFAULT_CPU_TIMEOUT: int = _Unchosen(300)
DEFAULT_GPU_TIMEOUT: int = _Unchosen(100)


def chosen_timeout(cpu_seconds: float, gpu_seconds: float) -> dict[str, float]:
    """V2's timeouts as a setting, if the caller gave one.

    Ferry waits for a peer in its kernels, which is what DeepEP's GPU timeout bounds.
    """
    given = [value for value in (gpu_seconds, cpu_seconds) if not isinstance(value, _Unchosen)]
    return {"timeout": given[0]} if given else {}


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def decode_size_hint(num_ranks: int, tokens: int, hidden: int, topk: int = 0) -> int:
    """The size of a window that holds this batch whole, unless it is too large to be decode's."""
    if not 0 < tokens <= MAX_DECODE_TOKENS:
        return _NOMINAL_BYTES
    row_bytes = 2 * hidden + (0 if topk else _SPARE_ROW_BYTES)
    needed = window_needed(num_ranks, tokens, row_bytes, topk or _USUAL_TOPK)
    return max(_NOMINAL_BYTES, round_up(needed, _SIZE_UNIT))


def window_for(num_ranks: int, offered_bytes: int) -> int | None:
    """The ``window_bytes`` of a buffer that may take this many. None is the default."""
    if offered_bytes <= _NOMINAL_BYTES:
        return None
    window = min(offered_bytes, decode_size_hint(num_ranks, MAX_DECODE_TOKENS, _WIDEST_HIDDEN))
    asked, default = (
        memory_needed(num_ranks, window_bytes=size, nodes=num_ranks) for size in (window, None)
    )
    return None if asked.window_bytes < default.window_bytes else window


def get_low_latency_rdma_size_hint(
    num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
) -> int:
    return decode_size_hint(num_ranks, num_max_dispatch_tokens_per_rank, hidden)


def is_sm90_compiled() -> bool:
    """Callers ask in order to know whether FP8 works. It does, on every device."""
    return True


class Config:
    """DeepEP's tuning parameters. Ferry follows ``num_sms``, and ignores the others."""

    def __init__(
        self,
        num_sms: int = DEFAULT_SMS,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        self._num_sms = None if num_sms is DEFAULT_SMS else num_sms or None

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return _NOMINAL_BYTES

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0 if num_ranks <= 8 else _NOMINAL_BYTES


def num_sms_of(config: Config) -> int | None:
    """The ``num_sms`` of a native call."""
    if not isinstance(config, Config):
        raise UsageError(f"config is a {type(config).__name__}, but must be a Config")
    return config._num_sms
