"""DeepEP's interface, served by Ferry."""

from ferry_ep.compat.elastic import get_logical_domain_size, get_physical_domain_size
from ferry_ep.compat.refusals import NotOfferedError as _NotOfferedError

from deep_ep._C import Config, EventHandle, topk_idx_t
from deep_ep.buffers.elastic import ElasticBuffer, EPBuffer, EPHandle
from deep_ep.buffers.legacy import Buffer
from deep_ep.hybrid_ep_buffer import HybridEPBuffer
from deep_ep.utils import EventOverlap

__version__ = "2.1.0+ferry"

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]


def __getattr__(name: str) -> object:
    # Callers enable a back end if its class exists, so these must not.
    if name in ("BucketBuffer", "EngramBuffer", "PPBuffer"):
        raise AttributeError(str(_NotOfferedError(name)))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
