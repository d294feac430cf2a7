"""Checkpoints that do not depend on how the experts were sharded.

The format is torch.distributed.checkpoint's, with the unsharded model's names and shapes. That
package takes seconds to import, so each function here imports what it needs.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, KeysView
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ferry_ep.errors import EnvironmentError, UsageError  # noqa: A004
from ferry_ep.torch.experts import refuse_fp8
from ferry_ep.torch.initialization import compute_unsaved_buffers
from ferry_ep.torch.meshes import Ranks, group_of
from ferry_ep.torch.optimizers import as_shard, parameters_of
from ferry_ep.torch.replica_checks import first_mismatch
from ferry_ep.torch.sharded import parts_of
from ferry_ep.torch.shards import Shard, is_dtensor, local_state

Folder = str | os.PathLike[str]


def save_checkpoint(
    folder: Folder,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: dict[str, Any] | None = None,
    group: Ranks = None,
) -> None:
    """Write a checkpoint that loads at any EP size. Every rank of ``group`` must call it.

    Args:
        folder: Every rank must reach the same one. A checkpoint that is there already is replaced
            only once the new one is whole.
        model: Sharded or not. Pipeline stages must keep the whole model's parameter names.
        optimizer: Its state is saved too.
        extra: Whatever else is the same on every rank, such as the step.
        group: Ranks that together hold the whole model. By default torch's default group.
    """
    state = {"model": _model_state(model)}
    if optimizer is not None:
        state["optimizer"] = _optimizer_state(model, optimizer, state["model"])
    if extra is not None:
        state["extra"] = extra
    _write(folder, state, model, group)


def save_optimizer(folder: Folder, model: nn.Module, optimizer: Optimizer) -> None:
    """Write a checkpoint of the optimizer alone, for Trainer, which saves the weights itself."""
    _write(folder, {"optimizer": _optimizer_state(model, optimizer, _model_state(model))}, model)


def _write(folder: Folder, state: dict[str, Any], model: nn.Module, among: Ranks = None) -> None:
    from torch.distributed.checkpoint.state_dict_saver import save

    from ferry_ep.torch.checkpoint_files import ReplacingWriter

    group, ranks = group_of("save_checkpoint", among)
    if group is not None and group not in dist.distributed_c10d._world.pg_map:
        raise UsageError(
            "save_checkpoint: torch.distributed.checkpoint needs a group that torch has "
            "registered, as by new_group. Pass one, or save what gather_state_dict gives"
        )
    parts = parts_of(model).values()
    for part in parts:
        if part.holder.ep.world_size > ranks:
            raise UsageError(
                f"save_checkpoint: the experts are on {part.holder.ep.world_size} ranks, but the "
                f"torch process group has {ranks}; pass a group that has them all"
            )
    # Of the ranks' chunks that have the same name and offsets, torch writes one and drops the
    # others, so they must be equal.
    held_by_address = {
        part.parameter.data_ptr(): part.split.held for part in parts if part.split.held
    }
    chunks = {
        f"{name}[{held.start}:{held.stop}]": value
        for name, value in local_state(state.get("model", {})).items()
        if isinstance(value, Tensor) and not is_dtensor(value)
        if (held := held_by_address.get(value.data_ptr()))
    }
    if mismatch := first_mismatch(chunks, group):
        raise UsageError(
            f"save_checkpoint: {mismatch}, and only one would be saved. Pipeline stages must keep "
            "the whole model's parameter names"
        )
    writer = ReplacingWriter(folder)
    try:
        with _reporting("save_checkpoint", folder):
            save(state, storage_writer=writer, process_group=group)
    except BaseException:
        writer.discard()
        raise


def load_checkpoint(
    folder: Folder,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: dict[str, Any] | None = None,
) -> None:
    """Read this rank's share of a checkpoint into ``model``, ``optimizer`` and ``extra``.

    It waits for no other rank. ``extra`` must have the keys that are wanted, and gets their values.
    The format holds pickles, so load only what you trust.
    """
    from torch.distributed.checkpoint.state_dict import set_model_state_dict

    if any(parameter.is_meta for parameter in model.parameters()):
        raise UsageError("load_checkpoint: the model is on the meta device; call to_empty first")
    saved = _saved_keys(folder)
    state = {"model": _model_state(model)}
    if extra is not None:
        state["extra"] = extra
    if optimizer is None:
        _read(folder, state)
    else:
        _read_with_optimizer(folder, saved, state, model, optimizer, state["model"])
    set_model_state_dict(model, state["model"])
    compute_unsaved_buffers(model)


def load_optimizer(folder: Folder, model: nn.Module, optimizer: Optimizer) -> None:
    _read_with_optimizer(folder, _saved_keys(folder), {}, model, optimizer, _model_state(model))


def _saved_keys(folder: Folder) -> Iterable[str]:
    from ferry_ep.torch.checkpoint_files import checked_index

    return checked_index(folder).state_dict_metadata


def _read(folder: Folder, state: dict[str, Any]) -> None:
    from torch.distributed.checkpoint.state_dict_loader import load

    with _reporting("load_checkpoint", folder):
        load(state, checkpoint_id=folder, no_dist=True)


def _read_with_optimizer(
    folder: Folder,
    saved_keys: Iterable[str],
    state: dict[str, Any],
    model: nn.Module,
    optimizer: Optimizer,
    weights: dict[str, Any],
) -> None:
    """Load ``state`` and the optimizer in one read, so that a bad checkpoint changes neither."""
    from torch.distributed.checkpoint import state_dict as states

    # torch creates the optimizer's state to load into only if no parameter has a gradient.
    optimizer.zero_grad()
    wanted = _optimizer_state(model, optimizer, weights)
    saved = [key.removeprefix("optimizer.") for key in saved_keys]
    # A parameter that had never had a gradient is in its group, but has no state.
    unused = _owners(saved, "param_groups.") - _owners(saved, "state.")
    state["optimizer"] = {
        key: value for key, value in wanted.items() if not _owners([key], "state.") & unused
    }
    _read(folder, state)
    loaded = local_state(state["optimizer"])
    # torch fails unless it is given every entry that the optimizer has now, so the entries that the
    # checkpoint lacks are removed from the optimizer.
    names = _owners(wanted, "param_groups.")
    for parameter, name in zip(parameters_of(optimizer), names, strict=True):
        if name in unused:
            optimizer.state[parameter].clear()
    with _without_empty_groups(optimizer):
        options = states.StateDictOptions(flatten_optimizer_state_dict=True)
        states.set_optimizer_state_dict(model, optimizer, loaded, options=options)


def _owners(keys: Iterable[str], section: str) -> KeysView[str]:
    """The parameters that have an entry in a section of a flat optimizer state, in its order."""
    within = (key.removeprefix(section) for key in keys if key.startswith(section))
    return dict.fromkeys(key.rpartition(".")[0] for key in within).keys()


@contextmanager
def _without_empty_groups(optimizer: Optimizer) -> Iterator[None]:
    """Hide the optimizer's empty parameter groups, which a flat state dict cannot represent.

    Trainer makes such a group if no trained weight is a bias.
    """
    empty = [(at, group) for at, group in enumerate(optimizer.param_groups) if not group["params"]]
    optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
    try:
        yield
    finally:
        for at, group in empty:
            optimizer.param_groups.insert(at, group)


def _model_state(model: nn.Module) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    refuse_fp8("checkpoint", model)
    return get_model_state_dict(model)


def _optimizer_state(
    model: nn.Module, optimizer: Optimizer, weights: dict[str, Any]
) -> dict[str, Any]:
    """The optimizer's state, keyed by parameter name so that pipeline stages do not collide."""
    from torch.distributed.checkpoint import state_dict as states

    options = states.StateDictOptions(flatten_optimizer_state_dict=True)
    state: dict[str, Any] = states.get_optimizer_state_dict(model, optimizer, options=options)
    for key, value in state.items():
        weight = weights.get(key.removeprefix("state.").rpartition(".")[0])
        if isinstance(weight, Shard) and isinstance(value, Tensor) and value.ndim > 0:
            state[key] = as_shard(value, weight._split)
            if not isinstance(state[key], Shard):
                raise UsageError(
                    f"checkpoint: {key} is {list(value.shape)}, and cannot be resharded, since it "
                    "does not have a part for each of this rank's experts"
                )
    return state


@contextmanager
def _reporting(operation: str, folder: object) -> Iterator[None]:
    """Turn torch's ``CheckpointException`` into one of Ferry's errors.

    torch's is not an ``Exception``, and buries its cause under every rank's traceback.
    """
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            warnings.filterwarnings("ignore", "Detected an existing checkpoint")
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if not isinstance(cause, Exception):
            raise cause from None
        kind = EnvironmentError if isinstance(cause, OSError) else UsageError
        raise kind(f"{operation}: {folder}: {str(cause) or repr(cause)}") from error
