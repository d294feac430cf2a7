"""Modules and transformers' models get the fused layer wherever it covers their experts."""

import copy

import ferry_ep.torch as moe
import pytest
import torch
from small_models import needs_transformers, prompts, small_model
from support.layers import fusing
from support.worlds import TORCH, on_ranks
from torch import nn

WIDTHS = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}


def assert_both_forms_agree(ep, layer, x, *routing):
    """Gives how the layer ran when it was left to choose."""

    def run():
        y = layer(x, *routing)
        y = y[0] if isinstance(y, tuple) else y
        return y, *torch.autograd.grad(y.float().square().sum(), [x, *layer.parameters()])

    got, ran = run(), ep.info.layer
    ep._why_composed = "the test asks for it"
    for fused, composed in zip(got, run(), strict=True):
        assert (fused - composed).float().norm() <= 0.02 * composed.float().norm()
    ep._why_composed = ""
    return ran


@on_ranks(2, worlds=TORCH)
def test_moe_is_fused_for_the_activations_that_have_kernels(me):
    ep = fusing(me, me.communicator(4))
    torch.manual_seed(0)
    x = torch.randn(20 + me.rank, 64, device=me.device, requires_grad=True)
    for activation in (nn.functional.silu, nn.SiLU(), nn.functional.gelu, nn.GELU("tanh")):
        layer = moe.MoE(ep, 64, 128, 2, activation=activation, fold_weights=True)
        assert "bfloat16" in assert_both_forms_agree(ep, layer, x)
        with torch.autocast(x.device.type, torch.bfloat16):
            assert assert_both_forms_agree(ep, layer, x) == "fused"
    x = x.detach().bfloat16().requires_grad_()
    for inner, activation, words in ((64, nn.ReLU(), "activation"), (96, nn.SiLU(), "multiples")):
        layer = moe.MoE(ep, 64, inner, 2, activation=activation, dtype=x.dtype)
        assert words in assert_both_forms_agree(ep, layer, x)


@pytest.mark.one_node("the compiler sees the same operators across nodes")
@on_ranks(2, worlds=TORCH)
def test_a_compiled_module_is_fused(me):
    torch.compiler.reset()
    ep = fusing(me, me.communicator(4))
    layer = moe.MoE(ep, 64, 64, 2, activation=nn.SiLU(), dtype=torch.bfloat16, capacity=100)
    x = torch.randn(20, 64, device=me.device, dtype=torch.bfloat16, requires_grad=True)
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert ep.info.layer == "fused"
    assert y.equal(layer(x))


@needs_transformers
@pytest.mark.parametrize(
    ("kind", "fused"),
    [("qwen3_moe", True), ("gemma4_text", True), ("gpt_oss", False), ("deepseek_v4", False)],
)
@on_ranks(2, worlds=TORCH)
def test_a_sharded_model_is_fused_if_its_experts_have_the_plain_form(me, kind, fused):
    whole = small_model(kind, me.device, **WIDTHS).bfloat16()
    model = copy.deepcopy(whole)
    name, experts = next(each for each in whole.named_modules() if each[0].endswith(".experts"))
    ep = fusing(me, me.communicator(len(experts.down_proj)))
    moe.shard_experts(model, ep)
    torch.manual_seed(me.rank)
    x = torch.randn(30, 64, device=me.device, dtype=torch.bfloat16, requires_grad=True)
    weights, ids = torch.rand(30, ep.num_experts, device=me.device).topk(3)
    layer = model.get_submodule(name)
    assert (assert_both_forms_agree(ep, layer, x, ids, weights) == "fused") == fused
    wanted = experts.float()(x.float(), ids, weights)
    assert (layer(x, ids, weights) - wanted).norm() < 0.02 * wanted.norm()
    assert model(prompts(me.rank, me.device)).logits.isfinite().all()
