"""Ferry's own MoE layer at a small size, with a communicator and tokens for it."""

import ferry_ep
import ferry_ep.torch as moe
import torch
from torch import nn

HIDDEN, INNER, TOPK = 64, 32, 2


def make_layer(ep, top_k=TOPK, **options):
    torch.manual_seed(0)
    shared = nn.Linear(HIDDEN, HIDDEN, device=ep.device, dtype=options.get("dtype"))
    return moe.MoE(ep, HIDDEN, INNER, top_k, shared=shared, **options)


def alone(me, experts, **settings):
    """A communicator of this rank only."""
    group = ferry_ep.thread_group(1)[0]
    return me.communicator(experts, group=group, rank=None, world_size=None, **settings)


def tokens_of(rank, count, me, dtype=torch.float32):
    generator = torch.Generator().manual_seed(100 + rank)
    return torch.randn(count, HIDDEN, generator=generator).to(me.device, dtype).requires_grad_()
