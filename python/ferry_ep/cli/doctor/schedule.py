"""Schedules the pairs of ranks as a round robin, and divides a shared GPU's SMs among them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ferry_ep.cli.doctor.examination import Facts

Round = list[tuple[int, int]]


def rounds(size: int) -> Iterator[Round]:
    """Every pair once, with each rank in at most one pair of a round."""
    padded = size + size % 2
    last = padded - 1
    for turn in range(last):
        facing = [((turn + step) % last, (turn - step) % last) for step in range(1, padded // 2)]
        if pairs := [(min(p), max(p)) for p in [(turn, last), *facing] if max(p) < size]:
            yield pairs


def share_of_sms(everyone: Sequence[Facts], rank: int, sms: int) -> int | None:
    """A rank's ``num_sms``, where the default would not let all the kernels on its GPU run at once.

    A communicator knows only its own ranks, and gives each up to half of a GPU. Under MPS, ranks of
    two pairs could then fill it with kernels that wait for peers which have no room to start.
    """
    gpus = [(facts.host.get("boot_id"), facts.paths[0]["bus_id"]) for facts in everyone]
    sharers = gpus.count(gpus[rank])
    return max(sms // sharers, 1) if sharers > 2 else None
