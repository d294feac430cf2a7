"""The names of DeepEP's native module."""

import torch
from ferry_ep.compat.config import Config, get_low_latency_rdma_size_hint, is_sm90_compiled
from ferry_ep.compat.events import EventHandle

topk_idx_t = torch.int64

__all__ = [
    "Config",
    "EventHandle",
    "get_low_latency_rdma_size_hint",
    "is_sm90_compiled",
    "topk_idx_t",
]
