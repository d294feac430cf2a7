"""Checkpoints that do not depend on how the experts were sharded.

The format is torch.distributed.checkpoint's. Each rank writes its experts as one chunk of the whole
tensor, under the name and shape that the unsharded model gives it.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ferry_ep.errors import EnvironmentError, UsageError  # noqa: A004
from ferry_ep.groups import meet
from ferry_ep.torch.copies import first_unequal, size_of
from ferry_ep.torch.experts import Experts, expert_owners, require_default_placement
from ferry_ep.torch.initialization import compute_unsaved_buffers

# torch leaves these wrappers out of a checkpoint's names.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: dict[str, Any] | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Write a checkpoint that loads at any EP size. Every rank of ``group`` must call it.

    Args:
        folder: Every rank must reach the same one.
        model: Sharded or not. Pipeline stages must keep the whole model's parameter names.
        optimizer: Its state is saved too.
        extra: Whatever else is the same on every rank, such as the step.
        group: Ranks that together hold the whole model. By default torch's default group.
    """
    # This takes seconds to import, which only those who use it should pay.
    from torch.distributed.checkpoint.state_dict_saver import save

    ranks = size_of("save_checkpoint", group)
    if group is not None and group not in dist.distributed_c10d._world.pg_map:
        raise UsageError(
            "save_checkpoint: torch.distributed.checkpoint needs a group that torch has "
            "registered, as by new_group. Pass one, or save what gather_state_dict gives"
        )
    for layer in expert_owners(model).values():
        if layer.ep.world_size > ranks:
            raise UsageError(
                f"save_checkpoint: the experts are on {layer.ep.world_size} ranks, but the torch "
                f"process group has {ranks}; pass a group that has them all"
            )
    state = _state(model, optimizer, extra)
    # torch writes one of the chunks that have the same name and place, and drops the others.
    chunks = {
        f"{name}[{layer.held.start}:{layer.held.stop}]": state["model"][name]
        for name, layer in _saved_names(model)
    }
    if unequal := first_unequal(chunks, group):
        raise UsageError(
            f"save_checkpoint: {unequal}, and only one would be saved. Pipeline stages must keep "
            "the whole model's parameter names"
        )
    with _reporting("save_checkpoint", folder):
        save(_chunked(state, model), checkpoint_id=folder, process_group=group)
    _require_one_folder(folder, group)


def _require_one_folder(folder: str | os.PathLike[str], group: dist.ProcessGroup | None) -> None:
    """Rank 0 has written the index, so the files that it names must be beside it."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    members, absent = meet(group), []
    if members.rank == 0:
        index = FileSystemReader(folder).read_metadata().storage_data
        absent = sorted({each.relative_path for each in index.values()} - set(os.listdir(folder)))
    if name := members.all_gather("".join(absent[:1]).encode())[0].decode():
        raise UsageError(
            f"save_checkpoint: the checkpoint is incomplete: rank 0 does not find {name} in its "
            "folder. Give every rank the same one, on a file system that they share"
        )


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: dict[str, Any] | None = None,
) -> None:
    """Read this rank's share of a checkpoint into ``model``, ``optimizer`` and ``extra``.

    It waits for no other rank. ``extra`` must have the keys that are wanted, and gets their values.
    The format holds pickles, so load only what you trust.
    """
    from torch.distributed.checkpoint import state_dict as states
    from torch.distributed.checkpoint.state_dict_loader import load

    if not Path(folder, ".metadata").is_file():
        raise UsageError(f"load_checkpoint: {folder} holds no complete checkpoint: no .metadata")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UsageError("load_checkpoint: the model is on the meta device; call to_empty first")
    if optimizer is not None:
        # While there are gradients, torch makes no state to load into, and so would load none.
        optimizer.zero_grad()
    state = _state(model, optimizer, extra)
    chunked = _chunked(state, model)
    with _reporting("load_checkpoint", folder):
        load(chunked, checkpoint_id=folder, no_dist=True)
    if optimizer is not None:
        # Tensors were filled in place, but plain values, such as the learning rate, were replaced.
        plain = {k: v for k, v in chunked["optimizer"].items() if not isinstance(v, Tensor)}
        options = states.StateDictOptions(flatten_optimizer_state_dict=True)
        states.set_optimizer_state_dict(
            model, optimizer, state["optimizer"] | plain, options=options
        )
    states.set_model_state_dict(model, state["model"])
    compute_unsaved_buffers(model)


def gather_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The unsharded model's state, in host memory, on rank 0. Every rank must call it.

    The other ranks of the communicator get an empty dict.
    """
    # By the parameter itself, since a wrapper may leave its own name out of the state's.
    owners = {model.get_parameter(name): layer for name, layer in expert_owners(model).items()}
    if not owners:
        raise UsageError(f"gather_state_dict: {type(model).__name__} has no sharded experts")
    for layer in owners.values():
        require_default_placement("gather_state_dict", layer.ep)
    is_first = next(iter(owners.values())).ep.rank == 0
    # Tied parameters must stay one tensor, or transformers would save both.
    copies: dict[Tensor, Tensor] = {}
    whole = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor in owners:
            whole[name] = _on_first_rank(tensor.detach(), owners[tensor])
        elif is_first:
            whole[name] = copies.setdefault(tensor, tensor.detach().to("cpu", copy=True))
    return whole if is_first else {}


def _on_first_rank(matrices: Tensor, layer: Experts) -> Tensor:
    """Send the matrices' rows as tokens to expert 0. They arrive by source rank, so by expert."""
    rows = matrices.flatten(0, 1)
    first = torch.zeros(len(rows), 1, dtype=torch.int32, device=rows.device)
    arrived: Any = layer.ep.dispatch(rows, first, heap=False).x
    whole: Tensor = arrived.cpu().view(-1, *matrices.shape[1:])
    return whole


def _state(
    model: nn.Module, optimizer: Optimizer | None, extra: dict[str, Any] | None
) -> dict[str, Any]:
    from torch.distributed.checkpoint import state_dict as states

    state: dict[str, Any] = {"model": states.get_model_state_dict(model)}
    if optimizer is not None:
        # Flat, with every entry under its parameter's name, so that pipeline stages do not collide.
        options = states.StateDictOptions(flatten_optimizer_state_dict=True)
        state["optimizer"] = states.get_optimizer_state_dict(model, optimizer, options=options)
    if extra is not None:
        state["extra"] = extra
    return state


def _saved_names(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Experts]]:
    """Each sharded parameter's name in a checkpoint, and its layer. A layer used twice has two."""
    if isinstance(module, Experts):
        yield from ((prefix + name, module) for name, _ in module.named_parameters(recurse=False))
    for name, child in module._modules.items():
        if child is not None:
            wraps = name in _WRAPPERS or isinstance(module, nn.parallel.DistributedDataParallel)
            yield from _saved_names(child, prefix if wraps else f"{prefix}{name}.")


def _chunked(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """The same state, with each tensor of the experts marked as a chunk of a larger one."""
    from ferry_ep.torch.chunk import Chunk

    owners = dict(_saved_names(model))

    def marked(key: str, parameter: str, value: Any) -> Any:
        layer = owners.get(parameter)
        if layer is None or not isinstance(value, Tensor) or value.ndim == 0:
            return value
        if value.ndim < 2 or len(value) != len(layer.held):
            raise UsageError(
                f"checkpoint: {key} is {list(value.shape)}, and cannot be resharded, since it does "
                f"not have a part for each of this rank's {len(layer.held)} experts"
            )
        return Chunk(value, layer.held.start, layer.num_experts)

    chunked = state | {"model": {k: marked(k, k, v) for k, v in state["model"].items()}}
    if "optimizer" in state:
        chunked["optimizer"] = {
            key: marked(key, key.removeprefix("state.").rpartition(".")[0], value)
            for key, value in state["optimizer"].items()
        }
    return chunked


@contextmanager
def _reporting(operation: str, folder: object) -> Iterator[None]:
    """torch's own error is no ``Exception``, and buries its cause under every rank's traceback."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if not isinstance(cause, Exception):
            raise cause from None
        kind = EnvironmentError if isinstance(cause, OSError) else UsageError
        raise kind(f"{operation}: {folder}: {cause}") from error
