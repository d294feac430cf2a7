"""A model and an optimizer whose state after some steps is the same at any EP size."""

import ferry_ep.torch as moe
import torch

EXPERTS = 5


def training(ep, seed, steps, lr):
    """Each expert's gradients are its own weights, so its history is the same at any EP size."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(moe.MoE(ep, 8, 4, 2), moe.MoE(ep, 8, 4, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    for _ in range(steps):
        advance(model, optimizer)
    return model, optimizer


def advance(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
