"""How the survivors of a group agree on who they are, and make a new communicator.

They go through numbered attempts in a store. Each attempt settles two keys, and for each the first
rank to write it decides for all:

    survivors   Who takes part, and the state of each. Only a member of the latest group to be
                formed may write it, so a rank that was left out cannot start a group of its own.
    outcome     Whether they go on together. A rank may say so only when all have their new
                communicator, and any rank that gives up waiting aborts the attempt.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ferry_ep.errors import Error, LeftOutError, PeerError, UsageError
from ferry_ep.groups import AbortableGroup, Store

if TYPE_CHECKING:
    from ferry_ep.communicator import Communicator

_POLL_SECONDS = 0.005
# A minority waits this long before it goes on alone. A rank that is cut off takes everyone else for
# lost, and may still reach the store.
_MINORITY_DELAY_SECONDS = 5.0
# Allocating and connecting, or undoing that, may take longer than the caller's timeout.
_LEAST_SETUP_SECONDS = 30.0
# The time for every live rank to see that an attempt is aborted. It decides only which ranks an
# error names.
_ROLL_CALL_SECONDS = 2.0
# Closing a communicator waits for a silent node for up to 10 s.
_CLOSING_SECONDS = 15.0
_FORMED = b"formed"


def time_to_notice(timeout: float, nodes: Sequence[int]) -> float:
    """How long after one rank has given up waiting another may still be in the same wait."""
    return 2 * timeout + 2 if any(nodes) else timeout


class Membership:
    """One rank's view of a group's attempts. Ranks keep the numbers that they had in that group."""

    def __init__(
        self, store: Store, name: str, rank: int, size: int, lost: Callable[[], Collection[int]]
    ) -> None:
        self.store, self.rank, self.size, self.lost = store, rank, size, lost
        self._name, self._attempt = name, 1
        self._aborted = False
        self.members = set(range(size))
        """The ranks of the latest group to be formed, less those that a later attempt left out."""
        self.has_formed = False
        """Whether any attempt has succeeded."""

    def _key(self, name: str) -> str:
        return f"{self._name}/{self._attempt}/{name}"

    def catch_up(self) -> None:
        """Read the attempts that have ended."""
        store = self.store
        while True:
            if not store.check([self._key("outcome")]):
                return
            ranks = {rank for rank, _ in json.loads(store.get(self._key("survivors")))}
            self._aborted = store.get(self._key("outcome")) != _FORMED
            self.members = self.members & ranks if self._aborted else ranks
            self.has_formed = self.has_formed or not self._aborted
            self._attempt += 1

    def agree(self, wanted: Collection[int], state: Any, timeout: float) -> Survivors:
        """Settle who takes part in the attempt that is open: those of ``wanted`` that come in time.

        ``state`` is what this rank tells the others, as JSON.
        """
        store, verdict = self.store, self._key("survivors")
        if self._aborted:
            timeout = max(timeout, _LEAST_SETUP_SECONDS)
        own = json.dumps(state).encode()
        store.set(self._key(f"here/{self.rank}"), own)
        start, absent = time.monotonic(), set(wanted)
        while not store.check([verdict]):
            waited = time.monotonic() - start
            absent = {peer for peer in absent if not store.check([self._key(f"here/{peer}")])}
            lost = set(self.lost())
            present = sorted(set(wanted) - absent - lost)
            delay = _MINORITY_DELAY_SECONDS if 2 * len(present) < len(wanted) else 0.0
            if self.rank not in self.members:
                if waited >= timeout:
                    raise self.left_out()
            elif waited >= delay + (0.0 if absent <= lost else timeout):
                states = [[p, json.loads(store.get(self._key(f"here/{p}")))] for p in present]
                store.compare_set(verdict, b"", json.dumps(states).encode())
                break
            time.sleep(_POLL_SECONDS)
        agreed = dict(json.loads(store.get(verdict)))
        if self.rank not in agreed:
            raise self.left_out()
        survivors = Survivors(self, self._key(""), agreed, timeout)
        if agreed[self.rank] == json.loads(own):
            return survivors
        # This rank came before, was interrupted, and has moved on since.
        survivors.abort(f"rank {self.rank} has come again")
        self.catch_up()
        return self.agree(set(wanted) & set(agreed), state, timeout)

    def left_out(self) -> LeftOutError:
        return LeftOutError(
            f"shrink: rank {self.rank} was given up for lost, and the others go on without it. "
            "It can join a new communicator"
        )


class Survivors(AbortableGroup):
    """The ranks of one attempt, as a ``Group``."""

    of_paddle = False

    def __init__(
        self, membership: Membership, prefix: str, states: dict[int, Any], timeout: float
    ) -> None:
        self.store, self._lost, self._prefix = membership.store, membership.lost, prefix
        self._timeout = max(timeout, _LEAST_SETUP_SECONDS)
        self._rounds, self._next_poll = 0, 0.0
        self.states = states
        self.ranks = list(states)
        """The survivors' numbers in the old group, in order."""
        self.rank, self.size = self.ranks.index(membership.rank), len(states)

    def form(self, build: Callable[[], Communicator]) -> Communicator:
        """The communicator that ``build`` makes of these ranks. All of them get it, or none."""
        made = None
        try:
            made = build()
            self.all_gather(b"")
            if self._settle(_FORMED) == _FORMED:
                return made
            raise self._give_up("another rank gave up")
        except BaseException as error:
            formed = self.abort(f"on rank {self.ranks[self.rank]}, {error}") == _FORMED
            if made is not None and formed and isinstance(error, Error):
                return made  # The last rank came just as this one gave up on it.
            failure = self._explain(error) if isinstance(error, Error) else error
            if made is not None:
                made.close()
            raise failure from None

    def wait_for_closes(self, formed: Communicator) -> None:
        """Wait for the others to close the old communicator, or they would be late in the new."""
        keys = [f"{self._prefix}closed/{rank}" for rank in self.ranks]
        self.store.set(keys[self.rank], b"1")
        deadline = time.monotonic() + _CLOSING_SECONDS
        while not (self.store.check(keys) or formed.lost_ranks() or time.monotonic() > deadline):
            time.sleep(_POLL_SECONDS)

    def abort(self, reason: str) -> bytes:
        """Try to abort the attempt. Gives its outcome, which another rank may have settled."""
        outcome = self._settle(reason.encode(errors="replace"))
        self.store.set(f"{self._prefix}left/{self.ranks[self.rank]}", b"1")
        return outcome

    def _settle(self, outcome: bytes) -> bytes:
        return bytes(self.store.compare_set(f"{self._prefix}outcome", b"", outcome))

    def _give_up(self, reason: str) -> PeerError:
        return PeerError(self.abort(reason).decode())

    def _explain(self, error: Error) -> Error:
        """Name the dead or stalled ranks by their old numbers. ``error`` has their new ones."""
        store, key = self.store, f"{self._prefix}missing"
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while not store.check([key]):
            silent = [p for p in self.ranks if not store.check([f"{self._prefix}left/{p}"])]
            dead = sorted(set(silent) & set(self._lost()))
            if dead or not silent or time.monotonic() > deadline:
                store.compare_set(key, b"", json.dumps(dead or silent).encode())
            time.sleep(_POLL_SECONDS)
        again = "Call shrink() again on every survivor"
        if missing := json.loads(store.get(key)):
            names = " and ".join(f"rank {rank}" for rank in missing)
            return PeerError(
                f"shrink: {names} {'were' if missing[1:] else 'was'} lost too. {again}"
            )
        return type(error)(
            f"shrink: ranks {self.ranks}, numbered anew from 0, could not connect: {error}. {again}"
        )

    def poll(self) -> None:
        """Ends any wait of a communicator's construction, once it cannot succeed."""
        if time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + 4 * _POLL_SECONDS
        if self.store.check([f"{self._prefix}outcome"]) or set(self._lost()) & set(self.ranks):
            raise self._give_up("a rank was lost")

    def all_gather(self, data: bytes, /) -> Sequence[bytes]:
        self._rounds += 1
        keys = [f"{self._prefix}{self._rounds}/{peer}" for peer in self.ranks]
        self.store.set(keys[self.rank], data)
        deadline = time.monotonic() + self._timeout
        while not self.store.check(keys):
            self.poll()
            if time.monotonic() > deadline:
                raise self._give_up(f"a rank took more than {self._timeout:g} s")
            time.sleep(_POLL_SECONDS)
        return [bytes(self.store.get(key)) for key in keys]


class StopPoint(NamedTuple):
    """Where a survivor had stopped when it called ``shrink``."""

    position: int
    """Ferry's own count: see ``Info.position``."""
    at: int | None


def agree_on_survivors(
    membership: Membership, stop: StopPoint, timeout: float
) -> tuple[Survivors, int | None]:
    """The ranks that can go on together, and the step to resume from if they gave theirs."""
    membership.catch_up()
    if membership.has_formed or membership.rank not in membership.members:
        raise membership.left_out()
    survivors = membership.agree(membership.members, stop, timeout)
    stops = {rank: StopPoint(*state) for rank, state in survivors.states.items()}
    steps = [each.at for each in stops.values() if each.at is not None]
    if len(steps) == survivors.size:
        return survivors, min(steps)
    first = survivors.ranks[0]
    apart = [rank for rank, each in stops.items() if each.position != stops[first].position]
    if not (steps or apart):
        return survivors, None
    reason = (
        "only some of the ranks gave at="
        if steps
        else f"ranks {first} and {apart[0]} stopped in different operations, so repeating those "
        "would pair one layer's rows with another's"
    )
    survivors.abort(reason)
    raise UsageError(
        f"shrink: {reason}. Call shrink(at=step) on every survivor, and resume from its resume_at"
    )
