"""The first all-gather of a new communicator, which the native and portable engines both make."""

from __future__ import annotations

from collections.abc import Sequence

from ferry_ep.errors import UsageError
from ferry_ep.groups import Group

PORTABLE_PREFIX = b"ferry portable "
"""The portable engine's data begins with this."""


def gather_rank_info(members: Group, mine: bytes) -> Sequence[bytes]:
    """Raises on every rank if only some took the portable route."""
    everyone = members.all_gather(mine)
    portable = [bytes(theirs).startswith(PORTABLE_PREFIX) for theirs in everyone]
    if any(portable) and not all(portable):
        raise UsageError(
            f"create: rank {portable.index(True)} takes the portable route, but rank "
            f"{portable.index(False)} does not. Give every rank the same route and kind of device"
        )
    return everyone
