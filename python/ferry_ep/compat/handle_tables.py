"""The tables in DeepEP's handles. Most callers read none, so a dispatch does not fill them.

The first table that a caller reads is filled then, from the plan. From that moment its buffer fills
the tables of every dispatch at once, in the dispatch's stream and graph, as DeepEP does.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ferry_ep.communicator import Communicator
from ferry_ep.compat.handle_edits import refuse_edit, require_copy
from ferry_ep.engines.interface import Engine
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.compiler import inside_compiler, outside_graph
from ferry_ep.frameworks.streams import Event, GpuFramework
from ferry_ep.results import Dispatched, Tensor

if TYPE_CHECKING:
    from ferry_ep.compat.adapter import Adapter

_sources: weakref.WeakSet[TableSource] = weakref.WeakSet()


class TableSource:
    """What a handle keeps of its buffer, which it must not keep open."""

    def __init__(self, buffer: Adapter, ep: Communicator) -> None:
        self.framework = ep.frameworks.stream_owner
        self.rank, self.ranks = ep.rank, ep.world_size
        self.has_values = ep.route != "alone"
        # On a GPU, a late table has to be a subclass of torch's tensor. Under a fake group, it
        # could be made on another device than its dispatch's.
        self.fills_at_once = ep.route != "native" or (
            ep.frameworks.paddle_group and ep.engine.device_index >= 0
        )
        self._buffer = weakref.ref(buffer)
        self._seat = ep.rank, ep.nodes, ep.device, ep.route
        self._deferred: set[weakref.ref[HandleTables]] = set()
        _sources.add(self)

    def defer(self, tables: HandleTables) -> None:
        """Note tables that their dispatch has left unfilled."""
        self._deferred.add(weakref.ref(tables, self._deferred.discard))

    def fill_deferred(self) -> None:
        """Handles outlive their buffer, which therefore fills their tables as it ends."""
        for each in self._deferred.copy():
            if (tables := each()) is not None:
                tables.fill_for_good()

    def engine(self) -> Engine:
        """This buffer's engine or, if that has gone, one that can read the same plans."""
        for source in (self, *_sources):
            buffer = source._buffer()
            if source._seat == self._seat and buffer is not None and buffer.runtime is not None:
                return buffer.runtime.engine
        raise UsageError(
            "the handle's tables are filled when they are read, but its buffer has gone. Read "
            "them before that"
        )


class HandleTables(ABC):
    """The tables of one dispatch. Make this on the dispatch's stream."""

    # These defaults spare the constructor, which every dispatch runs.
    _tensors: tuple[Tensor, ...] | None = None
    _versions: list[object]
    """Those of ``_tensors`` when Ferry last wrote them."""
    _filled = False
    """Whether the tables hold their values for whoever has waited for the dispatch."""
    _filled_late: Event | None = None
    """On a GPU, the end of a fill that came after the dispatch, for which nobody has waited."""

    def __init__(self, source: TableSource, got: Dispatched, received: bool = True) -> None:
        self._source, self._plan, self._counts = source, got.plan, got.counts
        self._received = received
        framework = source.framework
        self._stream = stream = framework.current_stream()
        self.in_graph = stream is not None and got.host_counts is None and framework.capturing()

    @abstractmethod
    def _allocate(self, framework: GpuFramework) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def _describe(self, engine: Engine, *tensors: Tensor) -> None:
        """Launch the kernel that fills what ``_allocate`` gave."""

    def tensors(self) -> tuple[Tensor, ...]:
        """The tables, which may not be filled yet."""
        if self._tensors is None:
            self._tensors = self._allocate(self._source.framework)
            self._note_versions(self._tensors)
        return self._tensors

    def _note_versions(self, tensors: tuple[Tensor, ...]) -> None:
        self._versions = list(map(self._source.framework.version, tensors))

    @property
    def handed_out(self) -> bool:
        """False if no caller can have seen or changed a table."""
        return self._tensors is not None

    def require_unedited(self, index: int, name: str, given: Any, may_be_cut: bool = False) -> None:
        """``given`` is what a handle has in the place of that table, which may be this object."""
        framework, own = self._source.framework, self.tensors()[index]
        if framework.version(own) != self._versions[index]:
            refuse_edit(name, "has been changed in place")
        if given is not own and given is not self and self._source.has_values:
            require_copy(framework, name, given, self.read()[index], may_be_cut)

    def fill(self, engine: Engine) -> tuple[Tensor, ...]:
        """Fill the tables now, behind the dispatch on its stream."""
        tensors = self.tensors()
        self._describe(engine, *tensors)
        self._note_versions(tensors)
        self._filled = True
        return tensors

    def note_received(self, engine: Engine) -> None:
        """Is called after a receive half, and fills any tables that were handed out before it."""
        self._received = True
        if self._tensors is not None:
            self.fill(engine)

    def fill_for_good(self) -> None:
        """Make later reads need no engine. Those of a graph's tables always do."""
        if self._received and not self.in_graph:
            self.read()

    def read(self) -> tuple[Tensor, ...]:
        """The tables, for the caller."""
        source = self._source
        source.fills_at_once = True
        if self._filled:
            return self.tensors()
        if self._stream is None:
            return self.fill(source.engine()) if self._received else self.tensors()
        if not self._received:
            with source.framework.using(self._stream):
                return self.tensors()
        from ferry_ep.compat.late_tensor import late_tensor

        self._catch_up()
        return tuple(late_tensor(each, self._catch_up) for each in self.tensors())

    def _catch_up(self) -> None:
        """Make the tables right for the work that comes next on the current stream."""
        framework = self._source.framework
        current: Any = framework.current_stream()
        capturing = framework.capturing()
        if self._filled_late is not None:
            # A capture can wait for no event from outside, and torch synchronises before it.
            if not capturing:
                current.wait_event(self._filled_late)
                framework.share_all(self._tensors)
            return
        engine = self._source.engine()
        if not (capturing or self.in_graph):
            current.wait_stream(self._stream)
        tensors = self.tensors()
        if list(map(framework.version, tensors)) != self._versions:
            raise UsageError(
                "a table of this handle has been changed in place, but is filled again for each "
                "use. Read a table of an earlier handle before capturing a graph that edits one"
            )
        self._describe(engine, *tensors)
        self._note_versions(tensors)
        # The host sees no replay. So once a graph writes the plan or holds the tables, they are
        # filled again for every use.
        self.in_graph = self.in_graph or capturing
        if not capturing:
            framework.share_all((self._tensors, self._counts))
        if not self.in_graph:
            self._filled_late = current.record_event()


class LazyHandle(tuple[Any, ...]):
    """A tuple that stores a ``HandleTables`` in the place of each of its tables, in their order.

    Whoever reads such a place gets the table.
    """

    __slots__ = ()

    def _whole(self) -> tuple[Any, ...]:
        return outside_graph(_with_tables, self)

    def __getitem__(self, index: Any) -> Any:
        return outside_graph(_item, self, index)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._whole())

    def __add__(self, other: Any) -> Any:
        return self._whole() + other

    def __radd__(self, other: Any) -> Any:
        return other + self._whole()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._whole(),)


stored = tuple.__getitem__
"""What a ``LazyHandle`` stores at an index or a slice. This fills no table."""


def _with_tables(handle: LazyHandle) -> tuple[Any, ...]:
    items = stored(handle, slice(None))
    tables = next((iter(each.read()) for each in items if isinstance(each, HandleTables)), iter(()))
    return tuple(next(tables) if isinstance(each, HandleTables) else each for each in items)


def _item(handle: LazyHandle, index: Any) -> Any:
    found = stored(handle, index)
    items = found if isinstance(index, slice) else (found,)
    unread = any(isinstance(each, HandleTables) for each in items)
    # The compiler takes a tuple's items from its storage, and then checks them by indexing it.
    return _with_tables(handle)[index] if unread and not inside_compiler() else found
