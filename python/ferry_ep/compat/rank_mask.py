"""The masks of DeepEP's low-latency mode.

A Ferry operation involves every rank of its communicator. So when ranks are masked, the others meet
through the group's store and make a communicator of their own, in which each keeps its experts.
Only one such group goes on: a rank that it has left out raises.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ferry_ep.communicator import Communicator
from ferry_ep.errors import EnvironmentError, LeftOutError, PeerError, UsageError  # noqa: A004
from ferry_ep.recovery import Lineage, Survivors, time_to_notice

T = TypeVar("T")


class _Stand(NamedTuple):
    """What a rank brings to a meeting."""

    masked: list[int]
    origin: int
    """The identity of the communicator that it comes from."""
    calls: int
    """That it has made there."""
    failed: bool
    """Whether a failure there brought it, and not a change of its own."""
    in_call: bool


class Roster:
    """``adopt`` is told when a new communicator of the whole group replaces the first."""

    def __init__(self, whole: Communicator, adopt: Callable[[Communicator], None]) -> None:
        if whole._store is None:
            raise UsageError("enable_shrink needs a group that has a store, as torch's have")
        self.masked: set[int] = set()
        self._store = whole._store
        self._name = f"ferry/masks/{whole.info.identity:x}"
        self._whole = self._live = whole  # The whole one stays open: it knows who has died.
        self._lineage = Lineage(
            self._store, self._name, whole.rank, whole.world_size, whole.lost_ranks
        )
        self._adopt = adopt
        self._calls: Counter[Communicator] = Counter()
        self._num_experts = whole.num_experts  # Of the latest call.
        # A GPU's host runs ahead of a failure, and does not see a graph's calls.
        self._calls_are_exact = whole.device == "cpu"
        self._rejoining = False

    def unmask(self, *ranks: int) -> None:
        """If this rank has been left out itself, its next call waits to be taken back."""
        self.masked.difference_update(ranks)
        if self._live.route != "alone":
            self._live.lost_ranks()  # This raises in a forked child, which must not use the store.
            self._lineage.catch_up()
            self._rejoining = self._whole.rank not in self._lineage.members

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
                    # Everyone is here. One was late, unless the fault recurs.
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
        """Is set once a rank has given up a call on the whole group's communicator.

        The rows that it sent are still there, and the others' next call would take them.
        """
        return f"{self._name}/failed/{self._whole.info.identity:x}"

    def _follow_mask(self) -> None:
        live = self._live
        if live.route == "alone":  # A fake group has nobody to meet.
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
            self._lineage.reopen()

    def _switch(self, live: Communicator) -> None:
        old, self._live = self._live, live
        if old is not self._whole:
            self._retire(old)

    def _retire(self, old: Communicator) -> None:
        del self._calls[old]
        old.close()

    def _refused_by_others(self, stands: dict[int, _Stand]) -> set[int]:
        """Those of a meeting that another there has masked. Of two that mask each other, one."""
        refused: set[int] = set()
        for rank, stand in stands.items():
            if rank not in refused:
                refused |= set(stand.masked) & set(stands)
        return refused

    def _meet(self, *, failed: bool, in_call: bool) -> tuple[Communicator, Survivors]:
        """Find ranks that can go on together, and make their communicator.

        Masks only grow here, and the same ranks get only two tries, so this ends.
        """
        whole, lineage = self._whole, self._lineage
        place = self._live.info.identity, self._calls[self._live], failed, in_call
        # A failure brings every rank of its communicator as its own wait ends. Any other comes only
        # when a call has timed out, as does one that has gone back to the whole group by itself.
        patience = time_to_notice(whole._timeout, whole.nodes)
        if failed and self._live is whole:
            self._store.set(self._failure_key(), b"1")
        else:
            patience += whole._timeout + 2
        tried: list[list[int]] = []
        while True:
            lineage.catch_up()
            if whole.rank not in lineage.members and not self._rejoining:
                raise lineage.left_out()
            left = lineage.agree(self._wanted(), [sorted(self.masked), *place], patience)
            stands = {rank: _Stand(*stand) for rank, stand in left.stands.items()}
            refused = self._refused_by_others(stands)
            if refused:
                left.call_off("a rank is masked by another")
            if whole.rank in refused:
                raise lineage.left_out()
            self.masked = set(range(whole.world_size)) - set(stands) | refused
            if refused:
                continue
            try:
                return left.form(functools.partial(whole._among, left, self._num_experts)), left
            except (PeerError, EnvironmentError):
                if left.ranks in tried:
                    raise
                tried.append(left.ranks)

    def _regroup(self, *, failed: bool, in_call: bool) -> bool:
        """Gives whether any rank has gone, or has come from another communicator."""
        before = self._wanted()
        try:
            live, left = self._meet(failed=failed, in_call=in_call)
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
            self._lineage.lost = live.lost_ranks
            self._adopt(live)
            self._retire(old)
        left.line_up(live)

        # Going on would pair one rank's call with a different call of another. Calls can be
        # compared only on the same communicator.
        stands = [_Stand(*stand) for stand in left.stands.values()]
        failures = [stand for stand in stands if stand.failed]
        unequal = any(a.origin == b.origin and a.calls != b.calls for a in failures for b in stands)
        mixed = len({stand.origin if stand.failed else None for stand in stands}) > 1
        ran_ahead = not self._calls_are_exact and any(stand.in_call for stand in failures)
        nobody_gone = all(set(stand.masked) == self.masked for stand in stands)
        if unequal or (ran_ahead and (mixed or nobody_gone)):
            raise PeerError(
                f"the ranks were in different calls when one failed. Ranks {sorted(self.masked)} "
                "are now masked; resume from the same call on all the others"
            )
        return self._wanted() != before or mixed
