"""What the adapters raise."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar

from ferry_ep.errors import UsageError

Class = TypeVar("Class", bound=type)


class NotOfferedError(UsageError, NotImplementedError):
    """A part of DeepEP that Ferry does not have."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"Ferry's deep_ep does not offer {feature}")


def without(*methods: str, prefix: str = "") -> Callable[[Class], Class]:
    """Give a class these methods, each of which says that it is not offered."""

    def missing(name: str) -> Any:
        def method(*_: object, **__: object) -> NoReturn:
            raise NotOfferedError(prefix + name)

        return staticmethod(method)

    def decorate(cls: Class) -> Class:
        for name in methods:
            setattr(cls, name, missing(name))
        return cls

    return decorate


def refuse_side_branch(
    given: dict[str, Any], switches: Collection[str], tuning: Collection[str] = ()
) -> None:
    """Callers pass the keywords of DeepEP's side branches even when they are switched off."""
    for name, value in given.items():
        if name in switches:
            if value is not None and not (isinstance(value, int) and value == 0):
                raise NotOfferedError(f"{name}, which belongs to a side branch of DeepEP")
        elif name not in tuning:
            raise TypeError(f"unexpected keyword argument {name!r}")


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UsageError(reason)
