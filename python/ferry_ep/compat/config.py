"""DeepEP's tuning and size hints, from which a buffer learns its SM budget and its decode batch."""

from __future__ import annotations

from typing import NamedTuple

from ferry_ep._native import MAX_DECODE_TOKENS
from ferry_ep.errors import UsageError
from ferry_ep.sizes import memory_needed, window_needed

BLOCK = 8
"""DeepEP's V1 takes each run of this many ranks to be a node, and rounds their partial sum."""

_WIDEST_HIDDEN = 8192
_USUAL_TOPK = 8
_HIGH_TOPK = 16
_SPARE_ROW_BYTES = 128
"""Where a size hint is not told the top-k, this leaves room for the routes of 16 slots."""
_ROOMY_BYTES = 192 << 20
"""Such a hint leaves room for the rows of a high top-k too, as far as they fit in this."""
_DECODE_STAGING_BYTES = 32 << 20
"""A buffer for decode alone goes in rounds only for a batch that does not fit."""
_MOST_RANKS_ON_A_NODE = 32
_SIZE_UNIT = 2 << 20
_NOMINAL_BYTES = 64 << 20
"""The hint where the size plays no part. No hint for a decode batch equals it."""
_LEAST_DECODE_BYTES = 32 << 20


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
    if not topk:
        roomy = window_needed(num_ranks, tokens, row_bytes, _HIGH_TOPK)
        needed = max(needed, min(roomy, _ROOMY_BYTES))
    hint = round_up(max(needed, _LEAST_DECODE_BYTES), _SIZE_UNIT)
    return hint + _SIZE_UNIT if hint == _NOMINAL_BYTES else hint


class Declared(NamedTuple):
    """What the sizes that a caller gives a buffer say of its batches."""

    decode_bytes: int = 0
    """What it has set aside for decode batches."""
    prefills: bool = True
    """Whether it has also sized the buffer for large ones."""


def declared_in_v1(num_nvl_bytes: int, num_rdma_bytes: int) -> Declared:
    """A caller that prefills takes ``num_nvl_bytes`` from a ``Config``. vLLM passes a constant."""
    return Declared(num_rdma_bytes, prefills=num_nvl_bytes == _NOMINAL_BYTES)


def declared_in_v2(hint: int) -> Declared:
    """The hint is for the largest batch that the buffer will see."""
    return Declared(hint, prefills=False) if hint != _NOMINAL_BYTES else Declared()


def window_settings(num_ranks: int, declared: Declared, masks: bool = False) -> dict[str, int]:
    """The ``Communicator``'s settings for these batches, where they differ from its defaults."""
    if declared.decode_bytes < _LEAST_DECODE_BYTES or declared.decode_bytes == _NOMINAL_BYTES:
        return {}
    largest = decode_size_hint(num_ranks, MAX_DECODE_TOKENS, _WIDEST_HIDDEN)
    window = min(declared.decode_bytes, largest)
    if declared.prefills:
        asked, default = (
            memory_needed(num_ranks, window_bytes=size, nodes=num_ranks) for size in (window, None)
        )
        return {} if asked.window_bytes < default.window_bytes else {"window_bytes": window}
    if _MOST_RANKS_ON_A_NODE < num_ranks <= _MOST_RANKS_ON_A_NODE * BLOCK and not masks:
        # A hint allows for all the ranks being on one node, where each has a part of the window.
        # Under masks each has one wherever it is.
        spread = decode_size_hint(_MOST_RANKS_ON_A_NODE, MAX_DECODE_TOKENS, _WIDEST_HIDDEN)
        window = round_up(window * spread // largest, _SIZE_UNIT)
    return {"window_bytes": window, "staging_bytes": _DECODE_STAGING_BYTES}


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
