"""A whole mixture-of-experts layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ferry_ep.communicator import Communicator
from ferry_ep.errors import UsageError
from ferry_ep.torch.experts import Experts


class Router(nn.Module):
    """Picks each token's ``top_k`` experts by a linear score, and weighs them by a softmax."""

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        top_k: int,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise UsageError(
                f"Router: top_k is {top_k}, but must be from 1 to the {num_experts} experts"
            )
        self.top_k = top_k
        self.scores = nn.Linear(hidden, num_experts, bias=False, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give ``topk_idx`` and float32 ``topk_weights``."""
        weights, chosen = self.scores(x).float().softmax(-1).topk(self.top_k)
        # Normalizing a single weight would always give 1, and the router would get no gradient.
        return chosen, weights / weights.sum(-1, keepdim=True) if self.top_k > 1 else weights


class MoE(nn.Module):
    """A router and a shared expert on every rank, and routed experts spread over the ranks.

    Args:
        ep, hidden, intermediate, top_k, options: As for ``Experts``.
        router: Any module from ``[tokens, hidden]`` to ``(topk_idx, topk_weights)``. By default a
            ``Router``.
        shared: A module that every token passes through, and whose output is added.
    """

    def __init__(
        self,
        ep: Communicator,
        hidden: int,
        intermediate: int,
        top_k: int,
        *,
        router: nn.Module | None = None,
        shared: nn.Module | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.experts = Experts(ep, hidden, intermediate, top_k, **options)
        if router is None:
            like = self.experts.down_proj
            router = Router(hidden, ep.num_experts, top_k, device=like.device, dtype=like.dtype)
        self.router = router
        self.shared = shared

    def forward(self, x: Tensor) -> Tensor:
        """From ``[..., hidden]`` to the same shape. Every rank must call it."""
        tokens = x.reshape(-1, x.shape[-1])
        topk_idx, topk_weights = self.router(tokens)
        bias = None if self.shared is None else self.shared(tokens)
        y: Tensor = self.experts(tokens, topk_idx, topk_weights, bias)
        return y.view(x.shape)
