"""Chooses what carries a communicator's rows.

Besides the native module there are two routes in torch, with its interface: ``portable``, over a
process group's all-to-all, and ``alone``, for a fake group.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ferry_ep.errors import UsageError
from ferry_ep.groups import Group

Route = Literal["auto", "native", "portable"]


PORTABLE_CARD = b"ferry portable "


class Geometry(NamedTuple):
    """What settles the shapes of a communicator's outputs."""

    route: str
    rank: int
    ranks: int
    num_experts: int
    table_width: int = 0
    """Of the placement table, if there is one."""

    def places(self, num_experts: int | None) -> tuple[int, int]:
        """Experts for each rank, and for this one."""
        if self.table_width:
            return self.table_width, self.table_width
        experts = num_experts or self.num_experts
        width = -(-experts // self.ranks)
        return width, min(max(experts - self.rank * width, 0), width)


def _lacks_back_end(device: str) -> bool:
    torch = sys.modules["torch"]
    try:
        kind = torch.device(device).type
    except RuntimeError:
        return False  # The native module says what is wrong with it, on every rank.
    return bool(torch.version.hip) if kind == "cuda" else kind not in ("cpu", "meta")


def choose(members: Group, device: str, route: Any) -> tuple[str, str | None]:
    """The route, and why this rank cannot go on, if it cannot."""
    if getattr(members, "fake", False):
        return "alone", None
    refusal: str | None = getattr(members, "refusal", None)
    name = "route"
    if route == "auto":
        name, route = "FERRY_ROUTE", os.environ.get("FERRY_ROUTE") or "auto"
    if route not in ("auto", "native", "portable"):
        return "native", f"{name} is {route!r}, but must be 'auto', 'native' or 'portable'"
    if getattr(members, "process_group", None) is None:
        needs = f"{name} is 'portable', which needs a torch process group"
        return "native", needs if route == "portable" else refusal
    portable = route == "portable" or (route == "auto" and _lacks_back_end(device))
    return "portable" if portable else "native", refusal


def cards(members: Group, mine: bytes) -> Sequence[bytes]:
    """Every route begins with this exchange, so that a mixture of them ends in an error."""
    everyone = members.all_gather(mine)
    portable = [bytes(card).startswith(PORTABLE_CARD) for card in everyone]
    if any(portable) and not all(portable):
        raise UsageError(
            f"create: rank {portable.index(True)} takes the portable route, but rank "
            f"{portable.index(False)} does not. Give every rank the same route and kind of device"
        )
    return everyone


def start(route: str, members: Group, settings: dict[str, Any]) -> Any:
    if route == "alone":
        from ferry_ep.engines.fake import Alone

        return Alone(members, settings)
    from ferry_ep.engines.portable import Portable

    return Portable(members, settings)
