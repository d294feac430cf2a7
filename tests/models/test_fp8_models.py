"""from_pretrained with keep_fp8."""

import copy
from unittest.mock import patch

import ferry_ep
import ferry_ep.torch as moe
import pytest
import torch
from jobs import model_of
from published import own_folder, quantised, rewrite
from small_models import my_part, needs, prompts
from support.failures import raises
from support.worlds import TORCH, on_ranks

pytestmark = needs("accelerate")
CPU = ("cpu",)
SIZES = {"hidden_size": 256, "initializer_range": 0.05}
WIDTHS = {
    "deepseek_v3": {"moe_intermediate_size": 128},
    "qwen3_moe": {"moe_intermediate_size": 256},
    "mixtral": {"intermediate_size": 128},
}


def fp8_checkpoint(me, kind="deepseek_v3", style="blocks", block=(128, 128), **changes):
    """Gives the folder, and the model that it stands for, in float32."""
    whole = model_of(me, kind, **SIZES | WIDTHS.get(kind, {}) | changes).cpu()
    folder, tensors = own_folder(me, whole, save_original_format=style != "fused")
    stored, meant = dict(tensors), dict(tensors)
    for key in [key for key in tensors if "_proj" in key or ".experts." in key]:
        stored[key], stored[f"{key}_scale_inv"], meant[key] = quantised(tensors[key], style, block)
    rewrite(folder, meant)
    whole = whole.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    rewrite(folder, stored, {"quant_method": "fp8", "weight_block_size": list(block)})
    return folder, copy.deepcopy(whole).to(me.device)


def last_experts(model):
    return model.model.layers[-1].mlp.experts


def generated(me, model):
    return model.generate(prompts(me.rank, me.device), max_new_tokens=2 + me.rank, do_sample=False)


@pytest.mark.parametrize(
    ("kind", "style", "block"),
    [
        ("deepseek_v3", "blocks", (128, 128)),
        ("qwen3_moe", "exponents", (128, 256)),
        ("qwen3_moe", "fused", (128, 128)),
        ("mixtral", "blocks", (128, 128)),  # The last rank has no experts.
    ],
)
@pytest.mark.one_node("the weights do not travel")
@on_ranks(3, worlds=TORCH)
def test_the_experts_stay_as_they_are_stored_and_generate(me, kind, style, block):
    folder, whole = fp8_checkpoint(me, kind, style, block)
    wanted = last_experts(whole)
    ep = me.communicator(len(wanted.down_proj), reduction="exact")
    model, _ = moe.from_pretrained(folder, ep, keep_fp8=True, dtype=torch.bfloat16)
    layer = last_experts(model)
    for name in ("gate_up_proj", "down_proj"):
        data, scales = getattr(layer, name), getattr(layer, f"{name}_scale_inv")
        assert (data.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
        values = data.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        assert values.equal(my_part(getattr(wanted, name), "experts", ep))
    assert model.model.layers[0].self_attn.o_proj.weight.dtype == torch.bfloat16

    torch.manual_seed(me.rank)
    x, routing = torch.randn(9, 256).bfloat16(), torch.rand(9, ep.num_experts).topk(3)
    batch = [each.to(me.device) for each in (x.float(), routing.indices, routing.values)]
    y = wanted(*batch)
    assert (layer(*batch) - y).norm() < 0.06 * y.norm()

    with ferry_ep.Communicator(
        None, ep.num_experts, ep.device, rank=0, world_size=1, reduction="exact"
    ) as alone:
        unsharded, _ = moe.from_pretrained(folder, alone, keep_fp8=True, dtype=torch.bfloat16)
        assert generated(me, model).equal(generated(me, unsharded))


@pytest.mark.one_node("the weights do not travel")
@on_ranks(2, worlds=TORCH)
def test_nothing_parts_the_weights_from_their_scales(me):
    folder, whole = fp8_checkpoint(me)
    model, ep = moe.from_pretrained(folder, me.communicator(8), keep_fp8=True, dtype=torch.float32)
    tokens = prompts(me.rank, me.device)
    logits = model(tokens).logits
    assert not logits.requires_grad

    layer, before = last_experts(model), copy.deepcopy(last_experts(model))
    layer.half().to(me.device, torch.float32)
    for name, parameter in before.named_parameters():
        assert layer.get_parameter(name).view(torch.uint8).equal(parameter.view(torch.uint8))
    for call in (
        lambda: moe.save_checkpoint(folder / "saved", model),
        lambda: moe.gather_state_dict(model),
        layer.reset_parameters,
    ):
        with raises("in FP8, for inference", "without keep_fp8"):
            call()
    with raises("down_proj is torch.float32, but the layer's is torch.float8_e4m3fn"):
        layer.load_state_dict(last_experts(whole).state_dict(), strict=False)
    moe.shard_experts(whole, ep)
    with raises("down_proj is torch.float8_e4m3fn, but the layer's is torch.float32"):
        last_experts(whole).load_state_dict(layer.state_dict(), strict=False)
    model.load_state_dict(model.state_dict())
    assert model(tokens).logits.equal(logits)

    with raises("no backward pass"):
        model.requires_grad_()(tokens)


@needs("peft")
@on_ranks(1, worlds=CPU)
def test_the_experts_take_no_adapters(me):
    import peft

    model, _ = moe.from_pretrained(fp8_checkpoint(me)[0], me.communicator(8), keep_fp8=True)
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with raises("LoRA: the experts are in FP8"):
        peft.get_peft_model(model, config)


@on_ranks(1, worlds=CPU)
def test_a_checkpoint_that_cannot_stay_in_fp8_is_refused(me):
    ep = me.communicator(8)
    for options, words in (
        ({"block": (1, 256)}, r"in blocks of \[1, 256\], but keep_fp8 needs"),
        ({"moe_intermediate_size": 64}, r"layers.1.mlp.experts has matrices of \[256, 64\]"),
    ):
        with raises(words):
            moe.from_pretrained(fp8_checkpoint(me, **options)[0], ep, keep_fp8=True)
    folder, tensors = own_folder(me, model_of(me, **SIZES | WIDTHS["qwen3_moe"]))
    rewrite(folder, tensors, {"quant_method": "fp8"})
    with raises(r"does not have all of model.layers.0.mlp.experts.gate_up_proj in FP8"):
        moe.from_pretrained(folder, ep, keep_fp8=True)
    folder, tensors = own_folder(me, model_of(me, "gpt_oss"))
    with raises("is not in FP8"):
        moe.from_pretrained(folder, ep, keep_fp8=True)
    rewrite(folder, tensors, {"quant_method": "fp8"})
    with raises("has a gate, a norm or a layout of its own"):
        moe.from_pretrained(folder, ep, keep_fp8=True)


@on_ranks(1, worlds=CPU)
def test_matrices_whose_rows_are_interleaved_on_disk_are_refused(me):
    """As Inkling's are. No order of their scales would be right."""
    from transformers import conversion_mapping, core_model_loading

    folder, _ = fp8_checkpoint(me, "qwen3_moe", "fused")
    interleave = core_model_loading.Interleave(dim=1)
    converter = core_model_loading.WeightConverter("gate_up_proj", "gate_up_proj", [interleave])
    with (
        patch.object(conversion_mapping, "get_model_conversion_mapping", lambda _: [converter]),
        raises("applies Interleave to .*gate_up_proj", "leave out keep_fp8"),
    ):
        moe.from_pretrained(folder, me.communicator(8), keep_fp8=True)
