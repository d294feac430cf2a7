"""The receive half of a low-latency call, which DeepEP's callers run as a hook."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from ferry_ep.communicator import Communicator
from ferry_ep.compat.adapter import opaque
from ferry_ep.compat.handle_tables import HandleTables
from ferry_ep.engines.interface import Engine, Ticket

Hook = Callable[[], None]


class ReceiveHook(ABC):
    """Runs once, on the stream of the send half."""

    then: tuple[Callable[[], object], ...] = ()
    """What else has to follow a receive half that succeeds."""

    def __init__(self, ep: Communicator, ticket: Ticket) -> None:
        self._ep, self.ticket = ep, ticket
        self._framework = ep.frameworks.stream_owner
        self._stream = self._framework.current_stream()
        ep.hold(self)

    @abstractmethod
    def _receive(self, engine: Engine, ticket: Ticket) -> None: ...

    @opaque
    def __call__(self) -> None:
        if self._framework.current_stream() is self._stream:
            self._finish()
        else:
            with self._framework.using(self._stream):
                self._finish()

    def _finish(self) -> None:
        ticket, self.ticket = self.ticket, None
        if ticket is None:
            return
        self._receive(self._ep.engine, ticket)
        for step in self.then:
            step()


class DispatchHook(ReceiveHook):
    tables: HandleTables

    def _receive(self, engine: Engine, ticket: Ticket) -> None:
        engine.dispatch_receive(ticket)
        self.tables.note_received(engine)


class CombineHook(ReceiveHook):
    def _receive(self, engine: Engine, ticket: Ticket) -> None:
        engine.combine_receive(ticket, False)
