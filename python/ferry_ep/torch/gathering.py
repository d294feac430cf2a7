"""Gathers the unsharded model's state dict on rank 0, for tools that cannot take a sharded one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ferry_ep.errors import UsageError
from ferry_ep.torch.experts import Experts, refuse_fp8, require_default_placement
from ferry_ep.torch.sharded import Part, parts_of
from ferry_ep.torch.shards import is_dtensor

_ROW = 8192


def gather_state_dict(model: nn.Module, *, adapters_only: bool = False) -> dict[str, Tensor]:
    """The unsharded model's state, in host memory, on rank 0. Every rank must call it.

    The other ranks of the communicator get an empty dict. ``adapters_only`` leaves out the
    experts' frozen weights, which PEFT's ``save_pretrained`` does not need.
    """
    # The key is the parameter itself, since a wrapper may give it another name in the state dict.
    parts: dict[Tensor, Part] = {part.parameter: part for part in parts_of(model).values()}
    if not parts:
        raise UsageError(f"gather_state_dict: {type(model).__name__} has no sharded experts")
    if not adapters_only:
        refuse_fp8("gather_state_dict", model)
    for part in parts.values():
        require_default_placement("gather_state_dict", part.holder.ep)
    is_first = next(iter(parts.values())).holder.ep.rank == 0
    # Tied parameters must stay one tensor, or transformers would save both.
    gathered: dict[int, Tensor] = {}
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    whole = {}
    for name, value in state.items():
        if not isinstance(value, Tensor):
            whole[name] = value
            continue
        found = parts.get(value)
        if (
            adapters_only
            and found
            and isinstance(found.holder, Experts)
            and not value.requires_grad
        ):
            continue
        if id(value) not in gathered:
            tensor = _on_first_rank(found) if found else value.detach()
            tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
            gathered[id(value)] = tensor.to("cpu", copy=not found) if is_first else value
        whole[name] = gathered[id(value)]
    return whole if is_first else {}


def _on_first_rank(part: Part) -> Tensor:
    """Gather a sharded parameter on rank 0, by dispatching its data as tokens for expert 0.

    Rows arrive ordered by source rank, which is also the order of the experts.
    """
    stacked = part.split.by_expert(part.parameter.detach())
    size = stacked.shape[1:].numel()
    width = min(size, _ROW)
    rows = nn.functional.pad(stacked.reshape(len(stacked), size), (0, -size % width))
    tokens = rows.view(-1, width)
    first = torch.zeros(len(tokens), 1, dtype=torch.int32, device=rows.device)
    arrived: Any = part.holder.ep.dispatch(tokens, first, heap=False).x
    each = arrived.cpu().view(-1, rows.shape[1])[:, :size]
    return part.split.from_experts(each.reshape(-1, *stacked.shape[1:])).contiguous()
