"""What the adapters raise."""

from __future__ import annotations

from collections.abc import Callable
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


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UsageError(reason)
