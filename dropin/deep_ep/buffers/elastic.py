from ferry_ep.compat.elastic import ElasticBuffer, EPBuffer
from ferry_ep.compat.ep_handle import EPHandle

__all__ = ["EPBuffer", "EPHandle", "ElasticBuffer"]
