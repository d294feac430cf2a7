"""Gradients of a model whose experts are sharded and whose other parameters are replicated."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ferry_ep.errors import UsageError
from ferry_ep.torch.copies import first_unequal, size_of
from ferry_ep.torch.experts import expert_layers, expert_owners

_BUCKET_BYTES = 64 << 20
_compared: WeakSet[nn.Module] = WeakSet()
"""The models whose copies on other ranks have been found equal."""


def expert_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that differ from rank to rank."""
    return [model.get_parameter(name) for name in expert_owners(model)]


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters of which every rank has a copy: routers and shared experts too."""
    sharded = set(expert_parameters(model))
    return [parameter for parameter in model.parameters() if parameter not in sharded]


@torch.no_grad()
def reduce_gradients(
    model: nn.Module,
    group: dist.ProcessGroup | None = None,
    *,
    replicas: dist.ProcessGroup | None = None,
    dense: bool = True,
) -> None:
    """Turn the gradients into those of the mean of the ranks' losses. Call it once before a step.

    An expert's gradient has already been summed over its communicator's ranks by backward, so it
    is only scaled. A trainable parameter with no gradient counts as having one of zero. The first
    call checks that the ranks hold the same values of each parameter that it sums over them.

    Args:
        model: The model, or this rank's pipeline stage.
        group: All the ranks that hold these layers. By default torch's default group.
        replicas: The ranks that hold the same experts as this one, if ``group`` is larger than the
            communicator.
        dense: False if something else, such as DDP, averages the dense gradients.
    """
    ranks = size_of("reduce_gradients", group)
    copies = 1 if replicas is None else size_of("reduce_gradients", replicas)
    for layer in expert_layers(model).values():
        if layer.ep.world_size * copies != ranks:
            raise UsageError(
                f"reduce_gradients: group has {ranks} ranks, but the experts are on "
                f"{layer.ep.world_size} ranks with {copies} of each. Pass the ranks that hold "
                "these layers as group, and those that hold the same experts as replicas"
            )
    if model not in _compared:
        _require_copies(model, group, replicas, dense)
        _compared.add(model)
    for parameters, among, size in (
        (dense_parameters(model) if dense else [], group, ranks),
        (expert_parameters(model), replicas, copies),
    ):
        gradients = [_gradient(parameter) for parameter in parameters if parameter.requires_grad]
        # Dividing first keeps an fp16 sum from overflowing.
        for gradient in gradients:
            gradient.div_(ranks)
        if size > 1:
            _sum(gradients, among)


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module,
    max_norm: float,
    group: dist.ProcessGroup | None = None,
    *,
    stages: dist.ProcessGroup | None = None,
) -> Tensor:
    """Clip by the 2-norm of the whole model's gradient, and return it. After ``reduce_gradients``.

    torch's own function would give each rank a different norm, and the dense copies would drift.

    Args:
        model, group: As for ``reduce_gradients``.
        max_norm: The largest norm that is left as it is.
        stages: One rank of each pipeline stage, this one among them.
    """
    if not max_norm > 0:
        raise UsageError(f"clip_grad_norm_: max_norm is {max_norm!r}, but must be positive")
    ranks = size_of("clip_grad_norm_", group)
    for layer in expert_layers(model).values():
        if ranks % layer.ep.world_size != 0:
            raise UsageError(
                f"clip_grad_norm_: group has {ranks} ranks, but the experts are on "
                f"{layer.ep.world_size}. Pass the ranks that hold these layers as group"
            )
    # Each square is shared out among the ranks that hold a copy of its parameter.
    copies = {
        model.get_parameter(name): ranks / layer.ep.world_size
        for name, layer in expert_owners(model).items()
    }
    gradients = []
    total = torch.zeros((), dtype=torch.float32, device=next(model.parameters()).device)
    for parameter in model.parameters():
        if parameter.grad is not None:
            gradients.append(parameter.grad)
            norm = torch.linalg.vector_norm(parameter.grad, dtype=torch.float32)
            total += norm.square() / copies.get(parameter, ranks)
    if ranks > 1:
        _add_up(total, group)
    if stages is not None:
        _add_up(total, stages)
    total.sqrt_()
    scale = (max_norm / (total + 1e-6)).clamp_(max=1)
    for gradient in gradients:
        gradient.mul_(scale)
    return total


def _require_copies(
    model: nn.Module,
    group: dist.ProcessGroup | None,
    replicas: dist.ProcessGroup | None,
    dense: bool,
) -> None:
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    sharded = {name: trained.pop(name) for name in expert_owners(model) if name in trained}
    if dense and (unequal := first_unequal(trained, group)):
        raise UsageError(
            f"reduce_gradients: {unequal}. Start every rank from the same seed or checkpoint, and "
            "pass the ranks that hold these layers as group"
        )
    if replicas is not None and (unequal := first_unequal(sharded, replicas)):
        raise UsageError(
            f"reduce_gradients: in replicas, {unequal}. Pass the ranks that hold the same experts"
        )


def _gradient(parameter: nn.Parameter) -> Tensor:
    """Every rank must bring the same tensors to the sum, whichever parameters its tokens used."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _add_up(tensor: Tensor, group: dist.ProcessGroup | None) -> None:
    # Given as a keyword, the group is looked up in torch's registry when the call fails.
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
    """Runs of one dtype, large enough to hide a collective's latency."""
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
