"""The handle of DeepEP's V2."""

from __future__ import annotations

from ferry_ep.compat.adapter import round_up
from ferry_ep.compat.refusals import require
from ferry_ep.plans import Plan
from ferry_ep.results import Dispatched, Tensor


class EPHandle:
    """A dispatch's routing, for a combine or for another dispatch, on any buffer of the group."""

    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    num_unaligned_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    recv_src_metadata: Tensor
    dst_buffer_slot_idx: Tensor
    token_metadata_at_forward = None
    channel_linked_list = None

    plan: Plan
    """This and ``local_ids`` are Ferry's additions to DeepEP's handle."""
    local_ids: Tensor | None
    """A copy of ``recv_topk_idx``, which its caller may change."""

    def __init__(
        self,
        topk_idx: Tensor,
        do_expand: bool,
        num_experts: int,
        expert_alignment: int,
        num_max_tokens_per_rank: int,
        num_sms: int,
    ) -> None:
        tokens = topk_idx.shape[0]
        require(
            tokens <= num_max_tokens_per_rank,
            f"there are {tokens} tokens, but num_max_tokens_per_rank is {num_max_tokens_per_rank}",
        )
        require(expert_alignment >= 1, f"expert_alignment is {expert_alignment}")
        self.topk_idx = topk_idx
        self.do_expand = do_expand
        self.num_experts = num_experts
        self.expert_alignment = expert_alignment
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_sms = num_sms

    def set_worst_case_sizes(self, ranks: int) -> None:
        """Set the sizes that hold whatever may arrive."""
        experts, alignment = -(-self.num_experts // ranks), self.expert_alignment
        self.num_recv_tokens = ranks * self.num_max_tokens_per_rank
        rows = self.num_recv_tokens * min(self.topk_idx.shape[1], experts)
        self.num_expanded_tokens = round_up(rows + (alignment - 1) * experts, alignment)
        self.num_recv_tokens_per_expert_list = []

    def fill_from(self, got: Dispatched, *, copy: bool) -> None:
        self.plan = got.plan
        self.local_ids = None if got.topk_idx is None else got.topk_idx.clone()
        self.num_unaligned_recv_tokens_per_expert = got.counts
        if copy:
            self.topk_idx = self.topk_idx.clone()
        if got.host_counts is not None:
            counts = [round_up(count, self.expert_alignment) for count in got.host_counts]
            self.num_recv_tokens_per_expert_list = counts
            self.num_recv_tokens, self.num_expanded_tokens = got.plan.arrivals, sum(counts)

    def require_same(self, experts: int | None, alignment: int | None, tokens: int | None) -> None:
        given = {
            "num_experts": experts,
            "expert_alignment": alignment,
            "num_max_tokens_per_rank": tokens,
        }
        for name, value in given.items():
            own = getattr(self, name)
            require(value is None or value == own, f"{name} is {value}, but the handle's is {own}")
