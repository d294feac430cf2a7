"""Expect an error on every rank, in the way that the device reports it."""

import contextlib
import re

import ferry_ep
import pytest


def assert_says(error, patterns):
    for pattern in patterns:
        found = re.search(rf"(?<![\w-])(?:{pattern})(?!\d)", str(error))
        assert found, f"{pattern!r} is not in the message: {error}"


@contextlib.contextmanager
def raises(*patterns, kind=ferry_ep.UsageError):
    """The block must raise, with a message that holds every pattern."""
    with pytest.raises(kind) as caught:
        yield caught
    assert_says(caught.value, patterns)


@contextlib.contextmanager
def sticks(me, ep, *patterns, kind=ferry_ep.UsageError, scattered=False):
    """For a call in which a CUDA host does not wait: it may raise, and `check` must.

    On the CPU the call itself must raise, and nothing is left to check. A `scattered` error may
    stop the hosts in different operations, which takes a `recover`.
    """
    if not me.cuda:
        with raises(*patterns, kind=kind):
            yield
        return
    try:
        yield
    except kind as error:
        assert_says(error, patterns)
    with raises(*patterns, kind=kind):
        ep.check()
    if scattered:
        ep.recover(at=0)
