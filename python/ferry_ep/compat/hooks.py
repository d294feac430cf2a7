"""The receive half of a low-latency call, which DeepEP's callers run as a hook."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from ferry_ep.communicator import Communicator
from ferry_ep.compat.adapter import opaque
from ferry_ep.compat.handle_tables import HandleTables
from ferry_ep.compat.rank_mask import RankMask
from ferry_ep.engines.interface import Engine, Ticket
from ferry_ep.errors import Error, PeerError
from ferry_ep.results import Tensor

Hook = Callable[[], None]


def nothing_to_receive() -> None:
    """The hook of a call that has run whole."""


class ReceiveHook(ABC):
    """Runs once, on the stream of the send half."""

    then: tuple[Callable[[], object], ...] = ()
    """What else has to follow a receive half that succeeds."""

    def __init__(self, ep: Communicator, ticket: Ticket, mask: RankMask | None) -> None:
        self._ep, self.ticket, self._mask = ep, ticket, mask
        self._framework = ep.frameworks.stream_owner
        self._stream = self._framework.current_stream()
        ep.hold(self)

    @abstractmethod
    def _receive(self, engine: Engine, ticket: Ticket) -> None: ...

    @abstractmethod
    def _void(self) -> None:
        """Mark the outputs of an operation that has lost a rank."""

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
        try:
            self._receive(self._ep.engine, ticket)
        except Error as error:
            # Where masking a rank will mend the failure, the next call forms a new group.
            mask = self._mask
            if mask is None or (mask.uses(self._ep) and not isinstance(error, PeerError)):
                raise
            self._void()
        else:
            for step in self.then:
                step()


class DispatchHook(ReceiveHook):
    counts: Tensor
    tables: HandleTables

    def _receive(self, engine: Engine, ticket: Ticket) -> None:
        engine.dispatch_receive(ticket)
        self.tables.note_received(engine)

    def _void(self) -> None:
        _, runs = self.tables.tensors()
        self.counts.zero_()
        runs.zero_()


class CombineHook(ReceiveHook):
    out: Tensor

    def _receive(self, engine: Engine, ticket: Ticket) -> None:
        engine.combine_receive(ticket, False)

    def _void(self) -> None:
        self.out.fill_(math.nan)
