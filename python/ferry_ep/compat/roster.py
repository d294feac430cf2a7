"""The masks of DeepEP's low-latency mode.

A Ferry operation involves every rank of its communicator. So when ranks are masked, the others meet
through the group's store and make a communicator of their own, in which each keeps its experts.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TypeVar

from ferry_ep.communicator import Communicator
from ferry_ep.errors import PeerError, UsageError
from ferry_ep.recovery import Survivors

T = TypeVar("T")


class Roster:
    """``adopt`` is told when a new communicator of the whole group replaces the first."""

    def __init__(self, whole: Communicator, adopt: Callable[[Communicator], None]) -> None:
        if whole._store is None:
            raise UsageError("enable_shrink needs a group that has a store, as torch's have")
        self.masked: set[int] = set()
        self._store = whole._store
        self._name = f"ferry/masks/{whole.info.identity:x}"
        self._whole = self._live = whole  # The whole one stays open: it knows who has died.
        self._adopt = adopt
        self._calls = 0  # Finished on the live one.

    def run(self, num_experts: int, call: Callable[[Communicator], T]) -> T:
        """Make the call among the ranks that are not masked. Any that fails it becomes masked."""
        while True:
            self._follow_mask(num_experts)
            try:
                result = call(self._live)
            except PeerError:
                if not self._regroup(num_experts, failed=True):
                    raise  # The fault would only recur.
            else:
                self._calls += 1
                return result

    def refresh(self) -> None:
        """Find out who is missing, if an operation has failed since its call returned."""
        if self._live.info.stuck and set(self._live.origins) == self._wanted():
            self._regroup(self._live.num_experts, failed=True)

    def close(self) -> None:
        self._live.close()

    def _wanted(self) -> set[int]:
        return set(range(self._whole.world_size)) - self.masked

    def _follow_mask(self, num_experts: int) -> None:
        live = self._live
        if set(live.origins) == self._wanted() and (
            live is self._whole or live.num_experts == num_experts
        ):
            return
        if self.masked or self._whole.info.stuck:
            self._regroup(num_experts, failed=False)
        else:
            self._switch(self._whole)

    def _switch(self, live: Communicator) -> None:
        old, self._live, self._calls = self._live, live, 0
        if old is not self._whole:
            old.close()

    def _meet(self) -> Survivors:
        """Only ranks with the same mask meet. One that comes too late finds the next meeting."""
        whole = self._whole
        mask = sum(1 << rank for rank in self.masked)
        names = (f"{self._name}/{mask:x}/{number}/1" for number in itertools.count())
        return Survivors(
            self._store,
            next(name for name in names if not self._store.check([f"{name}/survivors"])),
            whole.rank,
            whole.world_size,
            lambda: self.masked | set(whole.lost_ranks()),
            whole._settings["timeout"],
            quorum=len(self._wanted()),
        )

    def _regroup(self, num_experts: int, *, failed: bool) -> bool:
        """Gives whether any rank has gone, or has come from another communicator."""
        before, left = self._wanted(), self._meet()
        where = f"{self._live.info.identity:16x}{self._calls:16x}" if failed else " " * 32
        places = set(left.all_gather(where.encode()))
        origins = {place[:16] for place in places}
        live = self._whole._among(left, num_experts)
        live._store = self._store
        self.masked = set(range(self._whole.world_size)) - set(left.ranks)
        self._switch(live)
        if not self.masked:
            live.set_placement(None)
            old, self._whole = self._whole, live
            self._adopt(live)
            old.close()
        # Going on would pair one rank's call with a different call of another.
        if len(places) > len(origins):
            raise PeerError(
                f"the ranks were in different calls when one failed. Ranks {sorted(self.masked)} "
                "are now masked; resume from the same call on all the others"
            )
        return self._wanted() != before or len(origins) > 1
