"""The masks of DeepEP's low-latency mode.

A Ferry operation involves every rank of its communicator. So when ranks are masked, the others
agree through the group's store and make a communicator of their own, in which each keeps its
experts. Only one such group goes on: a rank that it has left out raises.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ferry_ep.communicator import Communicator
from ferry_ep.errors import EnvironmentError, LeftOutError, PeerError, UsageError  # noqa: A004
from ferry_ep.recovery import Membership, Survivors, time_to_notice

T = TypeVar("T")


class _RankState(NamedTuple):
    """What a rank tells the others when they form a new group."""

    masked: list[int]
    origin: int
    """The identity of the communicator that the rank was using."""
    calls: int
    """How many calls it has made on that communicator."""
    failed: bool
    """Whether it came because a call failed there, and not because its own mask changed."""
    in_call: bool
    """Whether it came from within a dispatch or combine, and not from a query of the mask."""


class RankMask:
    """One buffer's masked ranks, and the communicator of the others.

    ``adopt`` is called when a new communicator of the whole group replaces the first.
    """

    def __init__(self, whole: Communicator, adopt: Callable[[Communicator], None]) -> None:
        if whole.store is None:
            raise UsageError("enable_shrink needs a group that has a store, as torch's have")
        self.masked: set[int] = set()
        self._store = whole.store
        self._name = f"ferry/masks/{whole.info.identity:x}"
        self._whole = self._live = whole  # The whole one stays open: it knows who has died.
        self._membership = Membership(
            self._store, self._name, whole.rank, whole.world_size, whole.lost_ranks
        )
        self._adopt = adopt
        self._calls: Counter[Communicator] = Counter()
        self._num_experts = whole.num_experts  # This follows the latest call's.
        # On a GPU the count of calls is not exact: the host runs ahead of a failure, and does not
        # see a graph's replays.
        self._calls_are_exact = whole.device == "cpu"
        self._rejoining = False

    def unmask(self, *ranks: int) -> None:
        """If this rank has been left out itself, its next call waits to be taken back."""
        self.masked.difference_update(ranks)
        if self._live.route != "alone":
            self._live.lost_ranks()  # This raises in a forked child, which must not use the store.
            self._membership.catch_up()
            self._rejoining = self._whole.rank not in self._membership.members

    def run(self, num_experts: int | None, call: Callable[[Communicator], T]) -> T:
        """Make the call among the ranks that are not masked. Any that fails it becomes masked.

        ``num_experts`` is ``None`` if the call's arguments are too bad to tell.
        """
        if num_experts is not None:
            self._num_experts = num_experts
        may_repeat = self._calls_are_exact
        while True:
            self._follow_mask()
            try:
                result = call(self._live)
            except PeerError:
                if not self._regroup(failed=True, in_call=True):
                    # No rank has gone, so one was only late. Repeat the call, but only once.
                    if not may_repeat:
                        raise
                    may_repeat = False
            else:
                self._calls[self._live] += 1
                self._rejoining = False
                return result

    def refresh(self) -> None:
        """Find out who is missing, if an operation has failed since its call returned."""
        if self._live.info.stuck and set(self._live.origins) == self._wanted():
            self._regroup(failed=True, in_call=False)

    def uses(self, ep: Communicator) -> bool:
        return ep is self._live

    def close(self) -> None:
        self._live.close()

    def _wanted(self) -> set[int]:
        return set(range(self._whole.world_size)) - self.masked

    def _failure_key(self) -> str:
        """The store key that is set once a rank has given up a call on the whole group.

        The rows that it sent are still there, and the others' next call would take them.
        """
        return f"{self._name}/failed/{self._whole.info.identity:x}"

    def _follow_mask(self) -> None:
        live = self._live
        if live.route == "alone":  # A fake group has no peers to agree with.
            return
        if live is self._whole:
            if not (self.masked or self._rejoining):
                return
        elif live.num_experts == self._num_experts and set(live.origins) == self._wanted():
            return
        if self.masked or self._whole.info.stuck or self._store.check([self._failure_key()]):
            self._regroup(failed=False, in_call=True)
        elif live is not self._whole:
            self._switch(self._whole)
            self._membership.reopen()

    def _switch(self, live: Communicator) -> None:
        old, self._live = self._live, live
        if old is not self._whole:
            self._retire(old)

    def _retire(self, old: Communicator) -> None:
        del self._calls[old]
        old.close()

    def _refused_by_others(self, states: dict[int, _RankState]) -> set[int]:
        """The ranks present that another of them has masked. If two mask each other, only one."""
        refused: set[int] = set()
        for rank, state in states.items():
            if rank not in refused:
                refused |= set(state.masked) & set(states)
        return refused

    def _form_group(self, *, failed: bool, in_call: bool) -> tuple[Communicator, Survivors]:
        """Find ranks that can go on together, and make their communicator.

        Masks only grow here, and the same ranks get only two tries, so this ends.
        """
        whole, membership = self._whole, self._membership
        progress = self._live.info.identity, self._calls[self._live], failed, in_call
        # After a failure on the whole group, each rank comes as soon as its own wait ends.
        # Otherwise a rank may come only once its next call has timed out, one timeout later.
        timeout = time_to_notice(whole.timeout, whole.nodes)
        if failed and self._live is whole:
            self._store.set(self._failure_key(), b"1")
        else:
            timeout += whole.timeout + 2
        tried: list[list[int]] = []
        while True:
            membership.catch_up()
            if whole.rank not in membership.members and not self._rejoining:
                raise membership.left_out()
            survivors = membership.agree(self._wanted(), [sorted(self.masked), *progress], timeout)
            states = {rank: _RankState(*state) for rank, state in survivors.states.items()}
            refused = self._refused_by_others(states)
            if refused:
                survivors.abort("a rank is masked by another")
            if whole.rank in refused:
                raise membership.left_out()
            self.masked = set(range(whole.world_size)) - set(states) | refused
            if refused:
                continue
            build = functools.partial(whole.for_survivors, survivors, self._num_experts)
            try:
                return survivors.form(build), survivors
            except (PeerError, EnvironmentError):
                if survivors.ranks in tried:
                    raise
                tried.append(survivors.ranks)

    def _regroup(self, *, failed: bool, in_call: bool) -> bool:
        """Form a new group. Gives whether a rank has gone, or come from another communicator."""
        before = self._wanted()
        try:
            live, survivors = self._form_group(failed=failed, in_call=in_call)
        except LeftOutError:
            raise LeftOutError(
                f"rank {self._whole.rank} has been masked by the others, which go on without it. "
                "To bring it back, call low_latency_clean_mask_buffer() on every rank, this one "
                "too, before the same call"
            ) from None
        except BaseException:
            self._calls[self._live] += in_call  # The caller's next call will not be this one.
            raise
        self._switch(live)
        if not self.masked:
            live.set_placement(None)
            old, self._whole = self._whole, live
            self._membership.lost = live.lost_ranks
            self._adopt(live)
            self._retire(old)
        survivors.wait_for_closes(live)

        # Going on would pair one rank's call with a different call of another. Calls can be
        # compared only on the same communicator.
        states = [_RankState(*state) for state in survivors.states.values()]
        failures = [state for state in states if state.failed]
        unequal = any(a.origin == b.origin and a.calls != b.calls for a in failures for b in states)
        mixed = len({state.origin if state.failed else None for state in states}) > 1
        ran_ahead = not self._calls_are_exact and any(state.in_call for state in failures)
        nobody_gone = all(set(state.masked) == self.masked for state in states)
        if unequal or (ran_ahead and (mixed or nobody_gone)):
            raise PeerError(
                f"the ranks were in different calls when one failed. Ranks {sorted(self.masked)} "
                "are now masked; resume from the same call on all the others"
            )
        return self._wanted() != before or mixed
