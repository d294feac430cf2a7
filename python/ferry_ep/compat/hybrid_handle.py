"""What ``HybridEPBuffer`` shows of itself and of a dispatch: its configs and its handle."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from ferry_ep.compat.config import round_up
from ferry_ep.errors import UsageError
from ferry_ep.results import Tensor

Handle = tuple[Any, ...]


class TokenDataType(enum.Enum):
    """Callers look for ``UINT8`` in its text, to learn whether a dispatch was in FP8."""

    UINT8 = enum.auto()
    UINT16 = enum.auto()


@dataclass
class HybridEpConfigInstance:
    """Only describes. Ferry takes its sizes from each call's tensors."""

    hidden_dim: int = 0
    max_num_of_tokens_per_rank: int = 0
    num_of_experts_per_rank: int = 0
    token_data_type: TokenDataType = TokenDataType.UINT16
    topk: int = 0
    """Megatron passes ``topk_idx`` in place of a map only if this field exists."""


@dataclass
class Configurer:
    buffer_config: HybridEpConfigInstance


@dataclass(eq=False)
class Routed:
    """One dispatch. This is a handle's first item, since PaddleFleet rebuilds the tuple."""

    plan: Any
    ids: Tensor
    num_experts: int
    alignment: int
    counts: Tensor
    padded_counts: Tensor
    """The caller has these too, and may edit them."""
    overflow: Tensor
    _used_rows: int | None = None

    def plan_for(self, rows: int, name: str) -> Any:
        """The plan for tensors of this many rows. PaddleFleet cuts off the spare ones.

        It has read the counts in order to do so, so to read them here holds nothing up.
        """
        plan = self.plan
        if rows == plan.rows:
            return plan
        if self._used_rows is None:
            self._used_rows = sum(round_up(n, self.alignment) for n in self.counts.tolist())
        if not self._used_rows <= rows <= plan.rows:
            raise UsageError(
                f"{name} has {rows} rows, but its dispatch filled {self._used_rows} of {plan.rows}"
            )
        return plan._with_rows(rows)


def new_handle(
    routed: Routed,
    arrivals: Tensor,
    local_map: Tensor,
    config: HybridEpConfigInstance,
    of_paddle: bool,
) -> Handle:
    """Paddle's fork has 9 items and DeepEP 11. Those that no caller reads are None."""
    middle = (None,) if of_paddle else (None, None, routed.padded_counts)
    tokens = routed.plan.tokens
    return routed, None, None, arrivals, local_map, *middle, tokens, config, routed.overflow


def routed_of(handle: object) -> Routed:
    if isinstance(handle, (tuple, list)) and handle and isinstance(handle[0], Routed):
        return handle[0]
    raise UsageError("handle must come from dispatch_with_permute")
