"""The errors that Ferry raises."""


class Error(RuntimeError):
    """The base of every Ferry error."""


class UsageError(Error):
    """Bad input, on this rank or another."""


class PeerError(Error):
    """A rank is gone, late or out of step."""


class LeftOutError(PeerError):
    """The other ranks have given this one up, and go on without it."""


class CorruptionError(Error):
    """What a peer sent cannot be right."""


class EnvironmentError(Error):  # noqa: A001 - always used as ferry_ep.EnvironmentError
    """The machine is at fault: its driver, memory or permissions."""
