"""Dispatch and combine in plain torch: sort, all-to-all, regroup, and the same in reverse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ferry_ep.cli.bench.rows import as_bits, chunks

Tensor = torch.Tensor


@dataclass(frozen=True)
class TorchPlan:
    """What combine needs from dispatch."""

    bins: Tensor
    """``[tokens, slots]``: the expert or rank of each slot, or -1."""
    weights: Tensor | None
    slots: Tensor
    """The flat slot of each row sent."""
    sent: list[int]
    received: list[int]
    regroup: Tensor | None
    counts: Tensor


class TorchExchange:
    """Gives the rows of Ferry's expert layout, or of its rank layout.

    With no ``group``, a copy on the device stands in for each all-to-all: a rank gets back what it
    sent, and does all the work of a real exchange except the communication.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, ranks: int, experts: int, by_rank: bool
    ) -> None:
        self._group, self._ranks, self._by_rank = group, ranks, by_rank
        self._local_experts = -(-experts // ranks)

    def dispatch(
        self, parts: Sequence[Tensor], topk_idx: Tensor, topk_weights: Tensor
    ) -> tuple[list[Tensor], TorchPlan]:
        bins, width = topk_idx, self._local_experts
        if self._by_rank:
            ranks = torch.arange(self._ranks, device=topk_idx.device)
            hit = ((topk_idx // width)[:, :, None] == ranks).any(dim=1)
            bins, width = torch.where(hit, ranks, -1), 1

        # Unused slots sort first, and are counted in bin 0.
        order = bins.flatten().argsort(stable=True)
        sending = torch.bincount(bins.flatten() + 1, minlength=self._ranks * width + 1)[1:]
        arriving = self._all_to_all(sending, [width] * self._ranks, [width] * self._ranks)
        sent, received = torch.stack([sending, arriving]).view(2, -1, width).sum(dim=2).tolist()
        slots = order[len(order) - sum(sent) :]

        regroup = None
        if width > 1:
            local = torch.arange(width, device=bins.device).repeat(self._ranks)
            regroup = local.repeat_interleave(arriving, output_size=sum(received)).argsort(
                stable=True
            )

        tokens = slots // bins.shape[1]
        outputs = []
        for part in parts:
            rows = self._all_to_all(as_bits(part).index_select(0, tokens), sent, received)
            outputs.append(
                (rows if regroup is None else rows.index_select(0, regroup)).view(part.dtype)
            )
        weights = None if self._by_rank else topk_weights
        counts = arriving.view(-1, width).sum(dim=0)
        return outputs, TorchPlan(bins, weights, slots, sent, received, regroup, counts)

    def combine(self, rows: Tensor, plan: TorchPlan) -> Tensor:
        if plan.regroup is not None:
            rows = rows.index_select(0, plan.regroup.argsort())
        rows = self._all_to_all(rows, plan.received, plan.sent)
        slots, by_token = plan.slots.sort()
        terms = (plan.bins >= 0).sum(dim=1)
        weights = None if plan.weights is None else plan.weights.flatten()[slots].to(rows.dtype)
        # This gathers, weights and sums in one pass, with no temporary.
        return torch.nn.functional.embedding_bag(
            by_token, rows, terms.cumsum(0) - terms, mode="sum", per_sample_weights=weights
        )

    def mismatch(
        self, parts: Sequence[Tensor], topk_idx: Tensor, topk_weights: Tensor
    ) -> str | None:
        """Check a round trip, and describe the error if the result is wrong.

        Each expert scales its rows by its own factor, so a row that reaches the wrong one shows.
        """
        arrived, plan = self.dispatch(parts, topk_idx, topk_weights)
        local = torch.arange(len(plan.counts), device=topk_idx.device)
        factors = _factor(local.repeat_interleave(plan.counts))
        rows = torch.empty(arrived[0].shape, dtype=torch.bfloat16, device=topk_idx.device)
        for chunk in chunks(len(rows), rows.shape[1], rows.device):
            rows[chunk] = _values([part[chunk] for part in arrived]) * factors[chunk, None]
        del arrived
        got = self.combine(rows, plan).float()

        gains = _factor(plan.bins % len(local)) * (plan.bins >= 0)
        gains = gains if plan.weights is None else gains * plan.weights
        wanted = _values(parts) * gains.sum(dim=1, keepdim=True)
        # The rows, the weights and the sum are each rounded to bf16.
        if torch.allclose(got, wanted, rtol=2**-5, atol=0):
            return None
        return f"it is off by up to {float((got - wanted).abs().max()):g}"

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self._group is None:
            return rows.clone()
        result = rows.new_empty(sum(received), *rows.shape[1:])
        if rows.dim() == 1:
            dist.all_to_all_single(result, rows, received, sent, self._group)
        else:
            # The rows travel as bytes, since not every back end supports every dtype.
            bytes_out, bytes_in = result.view(torch.uint8), rows.view(torch.uint8)
            dist.all_to_all_single(bytes_out, bytes_in, received, sent, self._group)
        return result


def _factor(local_expert: Tensor) -> Tensor:
    return (1 + local_expert % 7).float()


def _values(parts: Sequence[Tensor]) -> Tensor:
    """Rows in fp32, dequantised if they come with scales."""
    values = parts[0].float()
    if len(parts) == 2:
        values *= parts[1].repeat_interleave(128, dim=1)[:, : values.shape[1]]
    return values
