"""One rank's inputs for ``--layer``, and the three ways to compute with them that it times."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferry_ep import Communicator
from ferry_ep.cli.bench.settings import Case, Settings
from ferry_ep.cli.rank_context import RankContext
from ferry_ep.operators.block_scaled import EDGE
from ferry_ep.operators.experts import as_mlps

Layer = Callable[[], Tensor]
Results = dict[str, Tensor]


def _in_fp8(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's largest magnitude becomes FP8's."""
    held, rows, columns = matrices.shape
    blocks = matrices.view(held, rows // EDGE, EDGE, columns // EDGE, EDGE)
    scales = blocks.abs().amax((2, 4), keepdim=True) / 448
    data = (blocks / scales).clamp_(-448, 448).to(torch.float8_e4m3fn)
    return data.view_as(matrices), scales.squeeze((2, 4)).float()


class LayerWorkload:
    """The data is random, since a GPU multiplies zeros with less power and so at higher clocks."""

    def __init__(self, ctx: RankContext, settings: Settings, case: Case, ep: Communicator) -> None:
        model, held = settings.model, ep.local_experts
        hidden, intermediate = model.hidden, model.intermediate
        self._ep, self.dtype, tokens = ep, case.dtype, case.tokens

        ids = settings.topk_idx(tokens)
        owners = ids[ids >= 0] // -(-model.experts // ctx.size)
        self.rows_by_rank: list[int] = np.bincount(owners, minlength=ctx.size).tolist()
        self.capacity = max(1, *self.rows_by_rank)

        seed = int(np.random.default_rng((settings.seed, ctx.rank)).integers(1 << 62))
        generator = torch.Generator(ctx.device).manual_seed(seed)

        def normal(*shape: int, std: float = 1.0) -> Tensor:
            tensor = torch.empty(shape, dtype=torch.bfloat16, device=ctx.device)
            return tensor.normal_(std=std, generator=generator)

        self._topk_idx = torch.from_numpy(ids[ctx.rank]).to(ctx.device)
        self._x = normal(tokens, hidden)
        self._topk_weights = normal(tokens, model.topk).float().softmax(1)
        self._gate_up = normal(held, 2 * intermediate, hidden, std=hidden**-0.5)
        self._down = normal(held, hidden, intermediate, std=intermediate**-0.5)
        self._of_y = normal(tokens, hidden)
        self._leaves = {
            "x": self._x.requires_grad_(),
            "topk_weights": self._topk_weights.requires_grad_(),
            "gate_up": self._gate_up.requires_grad_(),
            "down": self._down.requires_grad_(),
        }

        self._matrices: list[Any] = [self._gate_up, self._down]
        if case.dtype == "fp8":
            self._matrices = [_in_fp8(each.detach()) for each in self._matrices]
        self._mlps = as_mlps(self._matrices[0], self._matrices[1], "swiglu", None, None)
        self._tokens = self._x, self._topk_idx, self._topk_weights

        group = max(-(-len(owners) // model.experts), 1)
        self.gemm_rows = held * group
        """This rank's rows if every expert had the mean load, rounded up."""
        gate_up, down = self._gate_up.detach(), self._down.detach()
        rows, inner = normal(held, group, hidden), normal(held, group, intermediate)
        both, out = rows.new_empty(held, group, 2 * intermediate), torch.empty_like(rows)
        # Each is (left, right, output). The forward pass's outputs stand in for their gradients.
        self._forward_gemms = [(rows, gate_up.mT, both), (inner, down.mT, out)]
        self._backward_gemms = [
            (out, down, torch.empty_like(inner)),
            (out.mT, inner, torch.empty_like(down)),
            (both, gate_up, torch.empty_like(rows)),
            (both.mT, rows, torch.empty_like(gate_up)),
        ]

    def gemms(self, backward: bool) -> None:
        for left, right, output in self._forward_gemms + (self._backward_gemms if backward else []):
            torch.bmm(left, right, out=output)

    def composed(self) -> Tensor:
        y: Tensor = self._ep.composed_experts(*self._tokens, self._mlps, capacity=self.capacity)
        return y

    def experts(self) -> Tensor:
        y: Tensor = self._ep.experts(*self._tokens, *self._matrices, capacity=self.capacity)
        return y

    def run(self, layer: Layer, backward: bool) -> Results:
        """Run ``composed`` or ``experts``, and give its output and any gradients by name."""
        with torch.set_grad_enabled(backward):
            y = layer()
        results = {"output": y.detach()}
        if backward:
            gradients = torch.autograd.grad(y, list(self._leaves.values()), self._of_y)
            names = (f"gradient of {name}" for name in self._leaves)
            results.update(zip(names, gradients, strict=True))
        return results

    def saved_bytes(self, layer: Layer) -> int:
        """The size of the distinct storages that autograd saves, apart from the caller's own."""
        # Holding each storage keeps a later one from taking its address.
        saved: dict[int, torch.UntypedStorage] = {}

        def pack(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = storage
            return tensor.detach()  # A saved output would otherwise keep its own graph alive.

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            layer()
        for own in (self._topk_idx, *self._leaves.values()):
            saved.pop(own.untyped_storage().data_ptr(), None)
        return sum(storage.nbytes() for storage in saved.values())
