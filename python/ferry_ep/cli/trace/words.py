"""Formats numbers and text for the trace reports."""

from __future__ import annotations

_SIZED = ("int", "uint", "float", "opaque", "bfloat", "complex", "bool")
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")


def printable(text: str) -> str:
    """One line, in which nothing can move a terminal's cursor or reorder what follows."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


def _scaled(value: float, units: tuple[str, ...]) -> str:
    step = 0
    while value >= 999.5 and step + 1 < len(units):
        value, step = value / 1000, step + 1
    return f"{value:.0f} {units[step]}" if value >= 999.5 else f"{value:.3g} {units[step]}"


def duration(nanoseconds: float) -> str:
    return _scaled(nanoseconds, ("ns", "µs", "ms", "s")) if nanoseconds >= 1 else "0"


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB")) if count >= 1 else "0"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def dtype_name(dtype: int) -> str:
    """The name of a FERRY_DTYPE value, which holds DLPack's type code and the number of bits."""
    code, bits = dtype >> 16, dtype & 0xFFFF
    if code < len(_SIZED):
        return f"{_SIZED[code]}{bits}"
    if code < len(_SIZED) + len(_FLOAT8):
        return f"float8_{_FLOAT8[code - len(_SIZED)]}"
    return f"type {code} of {bits} bits"
