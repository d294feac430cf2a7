"""One rank's inputs for ``--layer``, and the three ways to compute with them that it times."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from ferry_ep import Communicator
from ferry_ep.cli.bench.settings import Settings
from ferry_ep.cli.rank_context import RankContext
from ferry_ep.operators.grouped import grouped_linear

Layer = Callable[[], Tensor]
Results = dict[str, Tensor]


class LayerWorkload:
    """The data is random, since a GPU multiplies zeros with less power and so at higher clocks."""

    def __init__(self, ctx: RankContext, settings: Settings, tokens: int, ep: Communicator) -> None:
        model, held = settings.model, ep.local_experts
        hidden, intermediate = model.hidden, model.intermediate
        self._ep = ep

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
        got = self._ep.dispatch(self._x, self._topk_idx, self._topk_weights, capacity=self.capacity)
        assert isinstance(got.x, Tensor)
        gate, up = grouped_linear(got.x, self._gate_up, got.counts).chunk(2, dim=1)
        out = grouped_linear(silu(gate) * up, self._down, got.counts)
        y: Tensor = self._ep.combine(out, got.plan)
        return y

    def experts(self) -> Tensor:
        tokens = (self._x, self._topk_idx, self._topk_weights)
        y: Tensor = self._ep.experts(*tokens, self._gate_up, self._down, capacity=self.capacity)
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
