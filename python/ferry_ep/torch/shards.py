"""Describes a tensor that is one rank's part of a larger one: ``Split`` and ``Shard``.

A sharded parameter is an ordinary ``nn.Parameter``, so that any optimizer takes it. The module that
holds it is a ``Sharded``, which knows how it is split. A state dict has no modules, so there the
tensor is wrapped in a ``Shard``.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ferry_ep.errors import UsageError

_aten = torch.ops.aten
# These operators, like the pointwise ones, need no data from other ranks.
_PART_BY_PART = {
    _aten._to_copy,
    _aten.alias,
    _aten.clone,
    _aten.copy_,
    _aten.detach,
    _aten.empty_like,
    _aten.equal,
    _aten.fill_,
    _aten.zero_,
    _aten.zeros_like,
}


@dataclass(frozen=True)
class Split:
    """Where a rank's experts lie in a tensor, whose axis ``dim`` is ``[runs, experts, width]``."""

    held: range
    experts: int
    dim: int = 0
    runs: int = 1
    width: int = 1

    def fits(self, tensor: Tensor, experts: int) -> bool:
        return tensor.ndim > self.dim and tensor.size(self.dim) == self.runs * experts * self.width

    def whole_shape(self, part: Tensor) -> torch.Size:
        shape = list(part.shape)
        shape[self.dim] = self.runs * self.experts * self.width
        return torch.Size(shape)

    def by_expert(self, tensor: Tensor) -> Tensor:
        """A view of a part, or of the whole, with the experts along a new first axis."""
        count = tensor.size(self.dim) // (self.runs * self.width)
        spread = torch.unflatten(tensor, self.dim, (self.runs, count, self.width))
        return spread.movedim(self.dim + 1, 0)

    def from_experts(self, stacked: Tensor) -> Tensor:
        """The inverse of ``by_expert``."""
        return stacked.movedim(0, self.dim + 1).flatten(self.dim, self.dim + 2)

    def part_of(self, whole: Tensor) -> Tensor:
        return self.from_experts(self.by_expert(whole)[self.held.start : self.held.stop])

    def blocks(self, part: Tensor) -> Iterator[tuple[torch.Size, Tensor]]:
        """The contiguous blocks of the whole tensor that a part covers, each with its offsets."""
        length = len(self.held) * self.width
        for run in range(self.runs if self.held else 0):
            offsets = [0] * part.ndim
            offsets[self.dim] = (run * self.experts + self.held.start) * self.width
            yield torch.Size(offsets), part.narrow(self.dim, run * length, length)


class Shard(Tensor):
    """A state dict's entry for sharded experts: the whole tensor's shape, and this rank's data.

    ``torch.distributed.checkpoint`` saves and loads it. It can be copied, converted and used in
    pointwise arithmetic. Whatever needs the other ranks' experts, or would write this rank's as if
    they were all, raises. A DTensor would need a device mesh, which a communicator need not have,
    and ``torch.save`` would write its local part without complaint.
    """

    _part: Tensor
    _split: Split
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, part: Tensor, split: Split) -> Shard:
        shard = Tensor._make_wrapper_subclass(
            cls, split.whole_shape(part), dtype=part.dtype, device=part.device
        )
        shard._part, shard._split = part, split
        return shard

    def to_local(self) -> Tensor:
        """This rank's part, as an ordinary tensor that shares its memory."""
        return self._part

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        held = self._split.held
        raise UsageError(
            f"this state has only {len(held)} of the {self._split.experts} experts, since they are "
            "sharded. On every rank, call ferry_ep.torch.save_checkpoint, or gather_state_dict and "
            "save what it gives rank 0. For a file of each rank's own, save local_state(state)"
        )

    # Every serializer reads a tensor's bytes through one of these.
    __reduce_ex__ = storage = untyped_storage = numpy = tolist = _refuse

    def __deepcopy__(self, memo: dict[int, Any]) -> Shard:
        return Shard(self._part.clone(), self._split)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Shard({self._split.held} of {self._split.experts} experts, {self._part!r})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, Shard))
        if function is _aten.new_empty.default and tuple(args[1]) == first.shape:
            # An asynchronous save allocates its copy in host memory this way.
            return Shard(function(first._part, first._part.shape, **kwargs), first._split)
        if (
            function.overloadpacket not in _PART_BY_PART
            and torch.Tag.pointwise not in function.tags
        ):
            first._refuse()
        written = kwargs.get("out", args[0]) if function._schema.is_mutable else None
        if written is not None and not isinstance(written, Shard) and written.shape == first.shape:
            first._refuse()
        args, kwargs = tree_map_only(
            Tensor, lambda each: own_part(each, first._part, first._split), (args, kwargs)
        )
        result = function(*args, **kwargs)
        if written is not None:
            return written
        return tree_map_only(Tensor, lambda each: Shard(each, first._split), result)

    # The next three methods are torch.distributed.checkpoint's protocol. That package takes seconds
    # to import, so they import it themselves.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        blocks = self._split.blocks(self._part)
        return [ChunkStorageMetadata(offsets, block.shape) for offsets, block in blocks]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self._part)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return dict(self._split.blocks(self._part))[index.offset]


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def own_part(value: Tensor, like: Tensor, split: Split, name: str = "a tensor") -> Tensor:
    """This rank's part of ``value``, if that is a ``Shard`` or has the unsharded shape of ``like``.

    Any other tensor is returned as it is.
    """
    if isinstance(value, Shard):
        if value._split != split:
            theirs, ours = value._split, split
            raise UsageError(
                f"{name} has the experts {theirs.held} of {theirs.experts}, but this rank holds "
                f"{ours.held} of {ours.experts}. Go through save_checkpoint or gather_state_dict"
            )
        return value._part
    return split.part_of(value) if value.shape == split.whole_shape(like) else value


def local_state(state: Any) -> Any:
    """A model's or an optimizer's state dict, with this rank's part in place of each ``Shard``."""
    return tree_map_only(Shard, Shard.to_local, state)
