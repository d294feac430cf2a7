from ferry_ep.compat.events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
