"""The name of HybridEP's native module, in which Megatron looks for what it supports."""

from ferry_ep.compat.hybrid import HybridEpConfigInstance

__all__ = ["HybridEpConfigInstance"]
