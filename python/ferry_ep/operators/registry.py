"""An operator finds its engine by a name, which is the operators' argument ``ep``."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from ferry_ep.engines.geometry import Geometry
from ferry_ep.engines.interface import Engine
from ferry_ep.errors import UsageError
from ferry_ep.operators.encoding import decode, encode

_engines: WeakValueDictionary[int, Engine] = WeakValueDictionary()
_numbers = itertools.count()
last_layers: WeakKeyDictionary[Engine, str] = WeakKeyDictionary()
"""Each engine's ``Info.layer``."""


class _Name(NamedTuple):
    number: int
    geometry: tuple[Any, ...]


def register(engine: Engine) -> int:
    """Gives the engine a number, without keeping it alive."""
    number = next(_numbers)
    _engines[number] = engine
    return number


def name_of(number: int, geometry: Geometry) -> str:
    """The name holds the geometry, so code is compiled again when a placement changes it."""
    return encode(_Name(number, tuple(geometry)))


def engine_of(name: str) -> Engine:
    engine = _engines.get(decode(_Name, name).number)
    if engine is None:
        raise UsageError("the communicator that this graph was traced with no longer exists")
    return engine


def geometry_of(name: str) -> Geometry:
    return Geometry(*decode(_Name, name).geometry)
