"""One rank's share of a layer's experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from ferry_ep.communicator import Communicator
from ferry_ep.errors import UsageError
from ferry_ep.torch.grouped import grouped_linear


class Experts(nn.Module):
    """Gated MLPs spread over a communicator's ranks: dispatch, two grouped GEMMs, and combine.

    The parameters are ``gate_up_proj``, ``[held, 2 * intermediate, hidden]`` with the gate first,
    and ``down_proj``, ``[held, hidden, intermediate]``. Any number of layers may share ``ep``.

    Args:
        ep: Its ``num_experts`` are this layer's. It must keep the default placement.
        hidden: The width of a token.
        intermediate: The width inside an expert.
        top_k: Slots for each token.
        activation: Is applied to the gate.
        capacity: Fixes the rows that this rank takes, so that the host never waits.
        fold_weights: Applies the routing weights ahead of the second GEMM, so that its output is
            not saved for backward. Their gradient is then torch's sum, and not Ferry's.
        device: By default the communicator's, unless torch's default device is ``meta``.
        dtype: Of the parameters.
    """

    def __init__(
        self,
        ep: Communicator,
        hidden: int,
        intermediate: int,
        top_k: int,
        *,
        activation: Callable[[Tensor], Tensor] = nn.functional.silu,
        capacity: int | None = None,
        fold_weights: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(ep, Communicator):
            raise UsageError(f"Experts: ep is {ep!r}, but must be a ferry_ep.Communicator")
        for name, size in (("hidden", hidden), ("intermediate", intermediate), ("top_k", top_k)):
            if not isinstance(size, int) or size < 1:
                raise UsageError(f"Experts: {name} is {size!r}, but must be a positive integer")
        self.ep = ep
        self.num_experts = ep.num_experts
        self.held = held_by(ep)
        """The ids of this rank's experts. The last ranks may have fewer than the rest, or none."""
        self.hidden, self.intermediate, self.top_k = hidden, intermediate, top_k
        self.activation = activation
        self.capacity = capacity
        self.fold_weights = fold_weights
        self._hidden_from_ddp = False
        self._may_be_empty = False
        if device is None:
            device = "meta" if torch.get_default_device().type == "meta" else ep.device

        def matrices(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(len(self.held), *shape, device=device, dtype=dtype))

        self.gate_up_proj = matrices(2 * intermediate, hidden)
        self.down_proj = matrices(hidden, intermediate)
        self.reset_parameters()

    def reset_parameters(self, *, std: float | None = None) -> None:
        """Draw the weights as ``nn.Linear`` does, or else from a normal distribution of ``std``.

        A seed gives the same experts at any EP size.
        """
        if self.down_proj.is_meta or is_fake(self.down_proj):
            return
        # One draw, however many experts are here, keeps the ranks' default generators in step.
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        generator = torch.Generator(self.down_proj.device)
        for place, expert in enumerate(self.held):
            generator.manual_seed(seed + expert)
            for weight in (self.gate_up_proj, self.down_proj):
                matrix, bound = weight.detach()[place], weight.shape[2] ** -0.5
                if std is None:
                    matrix.uniform_(-bound, bound, generator=generator)
                else:
                    matrix.normal_(0, std, generator=generator)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Experts:
        """Mark the memory that ``to_empty`` gives with NaN, which any way of loading replaces."""
        was_meta = self.down_proj.is_meta
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if was_meta and not (self.down_proj.is_meta or is_fake(self.down_proj)):
            for weight in (self.gate_up_proj, self.down_proj):
                weight.detach().fill_(torch.nan)
            self._may_be_empty = True
        return self

    def _require_weights(self) -> None:
        # A fake group's job is only being sized, and needs no values.
        if self.ep.route != "alone" and any(
            weight.detach()[:, 0, 0].isnan().any() for weight in (self.gate_up_proj, self.down_proj)
        ):
            reason = (
                "the experts have had no weights since to_empty. Load a checkpoint, or call the "
                "model's init_weights() or each Experts' reset_parameters()"
            )
            self.ep.refuse("dispatch", reason, host_waits=self.capacity is None)
        self._may_be_empty = False

    def forward(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """Give each token's weighted sum over its experts. Every rank must call it.

        Args:
            x: ``[tokens, hidden]``. A rank may have no tokens.
            topk_idx: ``[tokens, top_k]``, where -1 is an unused slot.
            topk_weights: ``[tokens, top_k]``, of any floating dtype.
            bias: ``[tokens, hidden]``, such as a shared expert's output. It joins the fp32 sum.
        """
        require_default_placement("Experts", self.ep)
        if not torch.compiler.is_compiling() and self._may_be_empty:
            self._require_weights()
        dtype = self._dtype()
        # Dispatch does the checking, so that one rank's bad input raises on every rank.
        got = self.ep.dispatch(x.to(dtype), topk_idx, topk_weights.float(), capacity=self.capacity)
        assert isinstance(got.x, Tensor)
        assert got.weights is not None
        gate, up = grouped_linear(got.x, self.gate_up_proj.to(dtype), got.counts).chunk(2, dim=1)
        inner = self.activation(gate) * up
        if self.fold_weights:
            inner = inner * got.weights.unsqueeze(1)
        rows = grouped_linear(inner.to(dtype), self.down_proj.to(dtype), got.counts)
        bias = None if bias is None else bias.to(dtype)
        y: Tensor = self.ep.combine(rows, got.plan, weighted=not self.fold_weights, bias=bias)
        return y.to(x.dtype)

    def serve(self) -> None:
        """Take part in one forward pass of the other ranks, with no tokens of this rank's own."""
        slots = self.down_proj.new_empty(0, self.top_k)
        self.forward(self.down_proj.new_empty(0, self.hidden), slots.long(), slots)

    def _dtype(self) -> torch.dtype:
        """What the GEMMs compute in, and so what the rows travel in."""
        kind = self.down_proj.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
        return self.down_proj.dtype

    def extra_repr(self) -> str:
        return (
            f"held={self.held}, num_experts={self.num_experts}, hidden={self.hidden}, "
            f"intermediate={self.intermediate}, top_k={self.top_k}, capacity={self.capacity}"
        )


def require_default_placement(operation: str, ep: Communicator) -> None:
    if ep._table is not None:
        raise UsageError(
            f"{operation}: the communicator has a placement table, but the weights lie in the "
            "default order; call set_placement(None)"
        )


def held_by(ep: Communicator) -> range:
    """The experts of this rank under the default placement."""
    each = -(-ep.num_experts // ep.world_size)
    return range(min(ep.rank * each, ep.num_experts), min((ep.rank + 1) * each, ep.num_experts))


def expert_layers(model: nn.Module) -> dict[str, Experts]:
    """By their names in the model, in the order in which they were registered."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Experts)}


def expert_owners(model: nn.Module) -> dict[str, Experts]:
    """The layer of each parameter that is sharded, by the parameter's name."""
    return {
        name: layer
        for prefix, layer in expert_layers(model).items()
        for name, _ in layer.named_parameters(prefix, recurse=False)
    }
