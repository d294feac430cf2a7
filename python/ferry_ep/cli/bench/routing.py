"""Which experts each token goes to: drawn from a seed, or read from the user's file."""

from __future__ import annotations

import io
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ferry_ep.cli.bench.models import Model
from ferry_ep.cli.errors import InputError

KINDS = ("uniform", "grouped", "skewed")
# More than the longest header that NumPy reads.
_HEAD_BYTES = 1 << 16


def draw(kind: str, model: Model, ranks: int, tokens: int, seed: int) -> NDArray[np.int64]:
    """``[ranks, tokens, topk]`` of expert ids, distinct within a token."""
    random = np.random.default_rng(seed)
    popularity = np.ones(model.experts, np.float32)
    if kind == "skewed":
        popularity /= random.permutation(model.experts) + 1

    def one_rank() -> NDArray[np.int64]:
        # Each expert draws an exponential time at the rate of its popularity. Taking the K earliest
        # samples by popularity without replacement.
        times = random.standard_exponential((tokens, model.experts), np.float32) / popularity
        if kind == "grouped":
            by_group = times.reshape(tokens, model.groups, -1)
            losers = by_group.min(axis=2).argsort(axis=1)[:, model.topk_groups :]
            by_group[np.arange(tokens)[:, None], losers] = np.inf
        winners = times.argpartition(model.topk - 1, axis=1)[:, : model.topk]
        order = np.take_along_axis(times, winners, axis=1).argsort(axis=1)
        return np.take_along_axis(winners, order, axis=1)

    return np.stack([one_rank() for _ in range(ranks)])


@dataclass(frozen=True, eq=False)
class RoutingFile:
    """A ``.npy`` file of expert ids: ``[tokens, topk]`` or ``[ranks, tokens, topk]``."""

    name: str
    ids: NDArray[np.integer[Any]]

    @property
    def ranks(self) -> int | None:
        return len(self.ids) if self.ids.ndim == 3 else None

    @property
    def tokens(self) -> int:
        return int(self.ids.shape[-2])

    @property
    def topk(self) -> int:
        return int(self.ids.shape[-1])

    def error(self, problem: str) -> InputError:
        """An error for a size that does not fit the run, most likely from misordered axes."""
        axes = "[ranks, tokens, topk]" if self.ranks else "[tokens, topk]"
        return InputError(
            f"{self.name} has shape {list(self.ids.shape)}, which is read as {axes}. {problem}. "
            "If its axes are others, save it as [tokens, topk] or [ranks, tokens, topk]: of "
            "[tokens, layers, topk], take one layer with ids[:, layer]"
        )

    def check_ids(self, experts: int) -> None:
        wrong = np.argwhere((self.ids < -1) | (self.ids >= experts))
        if len(wrong) == 0:
            return
        axes = ("rank", "token", "slot")[-self.ids.ndim :]
        where = ", ".join(f"{axis} {index}" for axis, index in zip(axes, wrong[0], strict=True))
        value = int(self.ids[tuple(wrong[0])])
        advice = "Set --experts or --preset to the model's"
        if value < 0 or (self.ids.dtype.kind == "u" and value == np.iinfo(self.ids.dtype).max):
            advice = "An unused slot is -1, in a signed type"
        raise InputError(
            f"{self.name}: {where} has expert {value}, but ids run from 0 to {experts - 1}. "
            + advice
        )

    def first(self, ranks: int, tokens: int) -> NDArray[np.int64]:
        """The first ``tokens`` of each rank, as a contiguous ``[ranks, tokens, topk]`` array."""
        ids = np.broadcast_to(self.ids[..., :tokens, :], (ranks, tokens, self.topk))
        return np.array(ids, dtype=np.int64, order="C")


def load(name: str) -> RoutingFile:
    """Read a routing file, or say what is wrong with it. Nothing is ever unpickled."""
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:
            ids = _parse(file)
    except FileNotFoundError:
        raise InputError(
            f"--routing is {name!r}, which is neither a file nor one of {', '.join(KINDS)}"
        ) from None
    except OSError as error:
        raise InputError(f"{name}: cannot read it: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return RoutingFile(name, ids)


def _parse(file: BinaryIO) -> NDArray[np.integer[Any]]:
    data = file.read(_HEAD_BYTES)
    save = "Save one integer array with numpy.save"
    if not data:
        raise InputError(f"the file is empty. {save}")
    if data.startswith(b"PK"):
        raise InputError(f"this is a zip archive, as numpy.savez and torch.save write. {save}")
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        raise InputError(f"this is not a .npy file. {save}")

    # The header comes first, so that a wrong one is refused before the rest is read.
    stream = io.BytesIO(data)
    try:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shape, fortran_order, dtype = read(stream)
    except Exception:  # NumPy passes on whatever Python's parser raises.
        raise InputError(f"the .npy header is damaged or cut short. {save}") from None

    if dtype.hasobject:
        raise InputError(
            "it holds pickled Python objects, which are never loaded. Pad ragged routing with -1 "
            "and save it as integers"
        )
    if dtype.kind not in "iu":
        raise InputError(
            f"it holds {dtype.name}, but expert ids must be integers. Save the top-k indices, not "
            "scores or a mask, or convert with .astype('int64')"
        )
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise InputError(
            f"its shape is {list(shape)}, but must be [tokens, topk] or [ranks, tokens, topk], "
            "with no size 0"
        )
    body = data[stream.tell() :] + file.read()
    needed = int(np.prod(shape, dtype=object)) * dtype.itemsize
    if len(body) != needed:
        problem = "is cut short" if len(body) < needed else "has more after its first array"
        raise InputError(
            f"the file {problem}: {dtype.name} {list(shape)} takes {needed} bytes, and it has "
            f"{len(body)}"
        )
    return np.frombuffer(body, dtype).reshape(shape, order="F" if fortran_order else "C")
