"""Gradients of a model whose experts are sharded and whose other parameters are replicated."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import is_capturing
from ferry_ep.torch.gradient_tracking import history_of
from ferry_ep.torch.meshes import Ranks, group_of, replicas_of
from ferry_ep.torch.replica_checks import first_mismatch
from ferry_ep.torch.sharded import Part, parts_of
from ferry_ep.torch.shards import is_dtensor

_BUCKET_BYTES = 64 << 20
_calls: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()
"""The number of ``reduce_gradients`` calls for each model.

Infinity turns the replica checks off.
"""


def expert_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that differ from rank to rank: the experts, and any adapters on them."""
    return [part.parameter for part in parts_of(model).values()]


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The other parameters: routers and shared experts too."""
    sharded = set(expert_parameters(model))
    return [parameter for parameter in model.parameters() if parameter not in sharded]


@torch.no_grad()
def reduce_gradients(
    model: nn.Module, group: Ranks = None, *, replicas: Ranks = None, dense: bool = True
) -> None:
    """Turn the gradients into those of the mean of the ranks' losses. Call it once before a step.

    An expert's gradient has already been summed over its communicator's ranks by backward, so it
    is only scaled. A trainable parameter with no gradient counts as having one of zero. Calls
    1, 2, 4, 8 and so on check that the ranks' copies of each parameter are the same.

    Args:
        model: The model, or this rank's pipeline stage.
        group: All the ranks that hold these layers. By default torch's default group.
        replicas: The ranks that hold the same experts as this one, if ``group`` is larger than the
            communicator. They are found for you if ``group`` is the whole job.
        dense: False if DDP averages the dense gradients. What FSDP2 manages is left alone anyway.
    """
    _reshard(model)
    peers, ranks = group_of("reduce_gradients", group)
    parts = parts_of(model)
    alike, copies = _replicas(parts, replicas, ranks)
    sharded = {name: part.parameter for name, part in parts.items() if part.parameter.requires_grad}
    replicated = _replicated(model, parts, ranks if dense else None)
    if _is_due(model):
        if copies > 1:
            _require_replicas(sharded, alike)
        _require_copies(model, replicated, peers, dense)
    histories = [
        history_of(part.holder.ep, _gradient(part.parameter))
        for name, part in parts.items()
        if name in sharded and part.holder.ep.world_size > 1
    ]
    if any(history.added_to for history in histories):
        raise UsageError(
            "reduce_gradients: backward has added to gradients that were already reduced, so the "
            "experts' would be scaled twice. Call it once, after the last backward of a step"
        )
    # The experts' gradients are already reduced if a program calls this under Trainer, which calls
    # it too.
    if histories and all(history.reduced and not history.captured for history in histories):
        sharded = {}
    work = (replicated if dense else {}, peers, ranks), (sharded, alike, copies)
    with torch._C.DisableTorchFunctionSubclass():
        for parameters, among, size in work:
            gradients = [_gradient(parameter) for parameter in parameters.values()]
            # Dividing first keeps an fp16 sum from overflowing.
            for gradient in gradients:
                gradient.div_(ranks)
            if size > 1:
                _sum(gradients, among)
    for history in histories:
        history.reduced = True


def _replicas(
    parts: dict[str, Part], given: Ranks, ranks: int
) -> tuple[dist.ProcessGroup | None, int]:
    """The group of ranks that hold the same experts as this one, and its size."""
    communicators = list(dict.fromkeys(part.holder.ep for part in parts.values()))
    if given is None and communicators and dist.is_initialized():
        size = communicators[0].world_size
        if size < ranks == dist.get_world_size() and ranks % size == 0:
            given = replicas_of(communicators[0])
    replicas, copies = (None, 1) if given is None else group_of("reduce_gradients", given)
    for ep in communicators:
        if ep.world_size * copies != ranks:
            raise UsageError(
                f"reduce_gradients: group has {ranks} ranks, but the experts are on "
                f"{ep.world_size} ranks with {copies} of each. Pass the ranks that hold these "
                "layers as group, and those that hold the same experts as replicas"
            )
    return replicas, copies


def _replicated(
    model: nn.Module, parts: dict[str, Part], ranks: int | None
) -> dict[str, nn.Parameter]:
    """The trainable dense parameters that FSDP2 does not manage.

    If ``ranks`` is given, the mesh of those that it does manage must be of that size.
    """
    sharded = {part.parameter for part in parts.values()}
    found = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad or parameter in sharded:
            continue
        if not is_dtensor(parameter):
            found[name] = parameter
        elif ranks not in (None, size := cast("Any", parameter).device_mesh.size()):
            raise UsageError(
                f"reduce_gradients: {name} is sharded over {size} ranks, but group has {ranks}. "
                "Give fully_shard a mesh of all the ranks that hold these layers"
            )
    return found


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, group: Ranks = None, *, stages: Ranks = None
) -> Tensor:
    """Clip by the 2-norm of the whole model's gradient, and return it. After ``reduce_gradients``.

    torch's own function would give each rank a different norm, and so raises.

    Args:
        model, group: As for ``reduce_gradients``.
        max_norm: The largest norm that is left as it is.
        stages: One rank of each pipeline stage, this one among them.
    """
    if not max_norm > 0:
        raise UsageError(f"clip_grad_norm_: max_norm is {max_norm!r}, but must be positive")
    _reshard(model)
    peers, ranks = group_of("clip_grad_norm_", group)
    pieces: dict[Tensor, int] = {
        part.parameter: part.holder.ep.world_size for part in parts_of(model).values()
    }
    for size in set(pieces.values()):
        if ranks % size != 0:
            raise UsageError(
                f"clip_grad_norm_: group has {ranks} ranks, but the experts are on {size}. Pass "
                "the ranks that hold these layers as group"
            )
    gradients = []
    device = next(iter(pieces), next(model.parameters())).device
    total = torch.zeros((), dtype=torch.float32, device=device)
    with torch._C.DisableTorchFunctionSubclass():
        for parameter in model.parameters():
            if parameter.grad is not None:
                gradient, count = _piece_of(parameter)
                gradients.append(gradient)
                norm = torch.linalg.vector_norm(gradient, dtype=torch.float32)
                # Dividing by the number of ranks that hold this piece makes the sum count it once.
                total += norm.square() / (ranks / pieces.get(parameter, count))
        if ranks > 1:
            _add_up(total, peers)
        if stages is not None:
            _add_up(total, group_of("clip_grad_norm_", stages)[0])
        total.sqrt_()
        if max_norm < math.inf:
            scale = (max_norm / (total + 1e-6)).clamp_(max=1)
            for gradient in gradients:
                gradient.mul_(scale.to(gradient.device))
    return total


def _reshard(model: nn.Module) -> None:
    """Make FSDP2 put its sharded parameters back, since the gathered ones have no gradients."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules():
        if fsdp and isinstance(module, fsdp.FSDPModule):
            module.reshard()


def _piece_of(parameter: Any) -> tuple[Tensor, int]:
    """This rank's piece of a gradient, and the number of pieces into which FSDP2 has cut it."""
    if not is_dtensor(parameter.grad):
        return parameter.grad, 1
    # Under tensor parallelism, a gradient may still be a partial sum.
    parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    count = math.prod(size for size, placement in sizes if not placement.is_replicate())
    return parameter.grad.to_local(), count


def _is_due(model: nn.Module) -> bool:
    """Whether this call compares the replicas. That synchronizes, so only calls 1, 2, 4, ... do."""
    if is_capturing(torch.device("cuda")):
        return False
    calls = _calls[model] = _calls.get(model, 0) + 1
    return math.log2(calls).is_integer()


def _require_copies(
    model: nn.Module, weights: dict[str, nn.Parameter], group: dist.ProcessGroup | None, ours: bool
) -> None:
    """Check that the dense weights are equal on all ranks.

    ``ours`` says that Ferry reduces them.
    """
    mismatch = first_mismatch(weights, group)
    if mismatch and _calls[model] > 1:
        raise UsageError(
            f"reduce_gradients: {mismatch}, though they started alike, so the ranks have taken "
            "different steps. Clip with ferry_ep.torch.clip_grad_norm_, and step alike on all"
        )
    if mismatch and ours:
        del _calls[model]
        raise UsageError(
            f"reduce_gradients: {mismatch}. Start every rank from the same seed or checkpoint, and "
            "pass the ranks that hold these layers as group"
        )
    if mismatch:  # Another library has sharded them in its own way, so stop comparing.
        _calls[model] = math.inf


def _require_replicas(weights: dict[str, nn.Parameter], replicas: dist.ProcessGroup | None) -> None:
    if mismatch := first_mismatch(weights, replicas):
        raise UsageError(
            f"reduce_gradients: in replicas, {mismatch}. Start every rank from the same seed or "
            "checkpoint, and pass the ranks that hold the same experts"
        )


def _gradient(parameter: nn.Parameter) -> Tensor:
    """The gradient, or zeros if there is none, since all ranks must reduce the same tensors."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _add_up(tensor: Tensor, group: dist.ProcessGroup | None) -> None:
    # The group is positional, since torch's error handler looks up a keyword one in its registry,
    # where it may be missing.
    dist.all_reduce(tensor, dist.ReduceOp.SUM, group)


def _sum(tensors: list[Tensor], group: dist.ProcessGroup | None) -> None:
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        _add_up(flat, group)
        for tensor, summed in zip(
            bucket, flat.split_with_sizes([tensor.numel() for tensor in bucket]), strict=True
        ):
            tensor.copy_(summed.view_as(tensor))


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group the tensors by dtype, into buckets large enough to amortize a collective's latency."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in sorted(tensors, key=lambda tensor: str(tensor.dtype)):
        if bucket and (tensor.dtype != bucket[0].dtype or size + tensor.nbytes > _BUCKET_BYTES):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
