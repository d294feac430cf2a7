"""Moves a burst's arrays to the device, and its results back, in one copy each way.

When processes share a GPU by time slicing, each synchronization may cost a slice of every one of
them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ferry_ep.cli.stress.oracle import Arrays

Tensors = dict[str, torch.Tensor]

_ALIGNMENT = 256
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _spans(groups: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, slice]], int]:
    """The byte range of each array in one packed buffer, and that buffer's size."""
    spans: list[dict[str, slice]] = [{} for _ in groups]
    end = _ALIGNMENT
    for index, group in enumerate(groups):
        for name, item in group.items():
            spans[index][name] = slice(end, end + item.nbytes)
            end += -(-item.nbytes // _ALIGNMENT) * _ALIGNMENT
    return spans, end


def upload(groups: Sequence[Arrays], device: torch.device) -> list[Tensors]:
    spans, size = _spans(groups)
    packed = torch.empty(size, dtype=torch.uint8)
    host = packed.numpy()
    for group, where in zip(groups, spans, strict=True):
        for name, array in group.items():
            host[where[name]] = array.ravel().view(np.uint8)
    packed = packed.to(device)
    return [
        {
            name: packed[where[name]].view(getattr(torch, array.dtype.name)).view(array.shape)
            for name, array in group.items()
        }
        for group, where in zip(groups, spans, strict=True)
    ]


def download(groups: Sequence[Tensors], device: torch.device) -> list[Arrays]:
    """Copy the tensors to the host, as integer arrays with the same bits."""
    spans, size = _spans(groups)
    packed = torch.empty(size, dtype=torch.uint8, device=device)
    for group, where in zip(groups, spans, strict=True):
        for name, tensor in group.items():
            kind = _INTEGERS[tensor.itemsize]
            packed[where[name]].view(kind).view(tensor.shape).copy_(tensor.view(kind))
    host = packed.cpu().numpy()
    return [
        {
            name: host[where[name]].view(f"i{tensor.itemsize}").reshape(tensor.shape)
            for name, tensor in group.items()
        }
        for group, where in zip(groups, spans, strict=True)
    ]
