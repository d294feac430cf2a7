"""One mixture-of-experts layer, checked against the same layer computed on a single rank.

Run it with: torchrun --standalone --nproc-per-node 2 examples/moe_layer.py
"""

import os

import ferry_ep
import torch
import torch.distributed as dist

TOKENS, HIDDEN, TOPK, EXPERTS_PER_RANK = 256, 64, 2, 4

dist.init_process_group("gloo")  # Ferry uses the group only to meet, so any backend will do.
rank, ranks = dist.get_rank(), dist.get_world_size()
device = "cpu"
if ferry_ep.has_cuda() and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = f"cuda:{os.environ['LOCAL_RANK']}"
    torch.cuda.set_device(device)

torch.manual_seed(0)
experts = torch.randn(ranks * EXPERTS_PER_RANK, HIDDEN, HIDDEN, device=device) / HIDDEN**0.5
local_experts = experts.split(EXPERTS_PER_RANK)[rank]

torch.manual_seed(1 + rank)
x = torch.randn(TOKENS, HIDDEN, device=device)
topk_weights, topk_idx = torch.randn(TOKENS, len(experts), device=device).softmax(1).topk(TOPK)

with ferry_ep.Communicator(dist.group.WORLD, num_experts=len(experts), device=device) as ep:
    got = ep.dispatch(x, topk_idx, topk_weights)  # The rows arrive grouped by expert.
    groups = got.x.split(got.counts.tolist())
    results = torch.cat([rows @ w for rows, w in zip(groups, local_experts, strict=True)])
    y = ep.combine(results, got.plan)  # Applies the weights, and adds each token's rows.

expected = torch.einsum("th,tkho,tk->to", x, experts[topk_idx], topk_weights)
torch.testing.assert_close(y, expected)
print(f"rank {rank} on {device}: its experts took {len(results)} rows, and its sums are right")
dist.destroy_process_group()
