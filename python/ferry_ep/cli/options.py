"""Declares and checks the options that several commands have in common."""

from __future__ import annotations

from enum import Enum
from typing import Any

import typer

from ferry_ep.cli.errors import InputError
from ferry_ep.cli.launch import Seat


class Device(str, Enum):
    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"


def option(panel: str, text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **details)


def count(panel: str, text: str, least: int = 1, most: int | None = None) -> Any:
    return option(panel, text, metavar="N", min=least, max=most)


def check_ranks(ranks: int | None, seat: Seat | None) -> None:
    if seat and ranks not in (None, seat.size):
        raise InputError(f"--ranks is {ranks}, but the launcher started {seat.size}. Leave it out")


def check_nodes(nodes: int | None, ranks: int | None) -> None:
    if ranks and nodes and nodes > ranks:
        raise InputError(
            f"--nodes is {nodes}, but each node needs a rank and the run has {ranks}. "
            "Lower --nodes, or start more ranks"
        )


def node_id(rank: int, ranks: int, nodes: int | None) -> str | None:
    """Under ``--nodes``, consecutive ranks share a node, and sizes differ by one at most."""
    return None if nodes is None else str(rank * nodes // ranks)
