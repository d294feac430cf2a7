from ferry_ep.compat.buffer import Buffer

__all__ = ["Buffer"]
