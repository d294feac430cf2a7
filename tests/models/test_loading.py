"""from_pretrained on checkpoints as they are published: quantised, or with a vision tower."""

import codecs
import json
from pathlib import Path

import ferry_ep
import ferry_ep.torch as moe
import pytest
import torch
from jobs import model_of
from published import own_folder, quantised, rewrite
from small_models import VOCABULARY, assert_near, my_part, needs, prompts
from support.failures import raises
from support.worlds import TORCH, on_ranks
from torch.testing import assert_close

pytestmark = needs("accelerate")
CPU = ("cpu",)
# Neither side of a matrix is a whole number of blocks, though two blocks would divide 32 rows.
BLOCK = [20, 12]
STYLES = {
    "blocks": ("_scale_inv", {"quant_method": "fp8", "weight_block_size": BLOCK}),
    "exponents": ("_scale_inv", {"quant_method": "fp8", "weight_block_size": BLOCK}),
    "fused": ("_scale_inv", {"quant_method": "fp8", "weight_block_size": BLOCK}),
    "rows": ("_scale", {"quant_method": "compressed-tensors", "config_groups": {}}),
}


def assert_holds_its_part(model, whole, ep):
    wanted = {name: my_part(tensor, name, ep) for name, tensor in whole.state_dict().items()}
    assert_close(moe.local_state(model.state_dict()), wanted, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("style", STYLES)
@on_ranks(3, worlds=TORCH)
def test_fp8_weights_are_converted_as_they_are_read(me, style):
    whole, (suffix, quantization) = model_of(me, "deepseek_v3").cpu(), STYLES[style]
    folder, tensors = own_folder(me, whole, save_original_format=style != "fused")
    stored, meant = dict(tensors), dict(tensors)
    for key in [key for key in tensors if "_proj" in key]:
        stored[key], stored[key + suffix], meant[key] = quantised(tensors[key], style, BLOCK)
    rewrite(folder, meant)
    whole = whole.from_pretrained(folder, dtype=torch.bfloat16)
    rewrite(folder, stored, quantization)
    model, ep = moe.from_pretrained(folder, me.communicator(8), dtype=torch.bfloat16)
    assert_holds_its_part(model, whole, ep)
    assert not hasattr(model.config, "quantization_config")
    assert model(prompts(me.rank, me.device)).logits.isfinite().all()

    rewrite(folder, stored, None)
    with raises("is torch.float8_e4m3fn, but config.json has no quantization_config"):
        moe.from_pretrained(folder, ep)
    del stored["model.layers.0.self_attn.o_proj.weight" + suffix]
    rewrite(folder, stored, quantization)
    with raises(r"o_proj\.weight of", "with its scales"):
        moe.from_pretrained(folder, ep)
    rewrite(folder, stored, {"quant_method": "gptq"})
    with raises("quantised by gptq"):
        moe.from_pretrained(folder, ep)


def in_fp8(folder, whole, tensors, quantise):
    """Gives the tensors with their experts quantised, and the model that those stand for."""
    stored, meant = dict(tensors), dict(tensors)
    for key in [key for key in tensors if ".experts." in key]:
        stored[key], stored[f"{key}_scale_inv"], meant[key] = quantise(tensors[key])
    rewrite(folder, meant)
    return stored, whole.from_pretrained(folder, dtype=torch.bfloat16)


def in_usual_blocks(weight):
    return quantised(weight, "blocks", (128, 128))


def for_each_expert(weight):
    data, scales, meant = quantised(weight, "blocks", weight.shape[1:])
    return data, scales.flatten(), meant


@pytest.mark.parametrize("quantise", [in_usual_blocks, for_each_expert])
@on_ranks(2, worlds=CPU)
def test_a_config_need_not_give_the_blocks_size(me, quantise):
    """Two blocks of 128 cover 192 columns, and so would two of 96."""
    whole = model_of(me, hidden_size=192)
    folder, tensors = own_folder(me, whole, save_original_format=False)
    stored, whole = in_fp8(folder, whole, tensors, quantise)
    rewrite(folder, stored, {"quant_method": "fp8"})
    model, ep = moe.from_pretrained(folder, me.communicator(8), dtype=torch.bfloat16)
    assert_holds_its_part(model, whole, ep)


@on_ranks(1, worlds=CPU)
def test_only_rotations_that_are_merged_into_the_weights_are_accepted(me):
    def declare(*places):
        group = {"apply": [{"targets": ["Linear"], "location": place} for place in places]}
        transforms = {"transform_config": {"config_groups": {"v": group}}}
        rewrite(folder, tensors, {"quant_method": "compressed-tensors", **transforms})

    whole, ep = model_of(me), me.communicator(8)
    folder, tensors = own_folder(me, whole)
    declare("weight_input", "weight_output")
    assert_holds_its_part(moe.from_pretrained(folder, ep)[0], whole, ep)
    declare("weight_input", "input")
    with raises("transform_config", "input as they run"):
        moe.from_pretrained(folder, ep)


@on_ranks(1, worlds=CPU)
def test_a_damaged_file_is_named(me):
    whole, ep, folder = model_of(me), me.communicator(8), Path(me.folder)
    whole.save_pretrained(folder, max_shard_size="40KB")
    shard, index = max(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 40000\n"
    for path, content in (
        (shard, shard.read_bytes()[:-1]),
        (shard, pointer),
        (shard, b""),
        (index, index.read_bytes()[:50]),
        (index, b"{}"),
        (folder / "generation_config.json", b'{"eos_token_id": 5,}'),
    ):
        clean = path.read_bytes()
        path.write_bytes(content)
        with pytest.raises((ferry_ep.UsageError, OSError), match=path.name):
            moe.from_pretrained(folder, ep)
        path.write_bytes(clean)
    index.write_bytes(codecs.BOM_UTF8 + index.read_bytes())
    assert_holds_its_part(moe.from_pretrained(folder, ep)[0], whole, ep)


@pytest.mark.parametrize("stale", ["model-0.safetensors", "model-z.safetensors"])
@on_ranks(1, worlds=CPU)
def test_the_index_decides_between_two_copies_of_a_tensor(me, stale):
    from safetensors.torch import save_file

    whole, ep = model_of(me), me.communicator(8)
    folder, tensors = own_folder(me, whole)
    (folder / "model.safetensors").rename(folder / "model-m.safetensors")
    only = "model.norm.weight"
    save_file({key: value * (key == only) for key, value in tensors.items()}, folder / stale)
    files = dict.fromkeys(tensors, "model-m.safetensors") | {only: stale}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_holds_its_part(moe.from_pretrained(folder, ep)[0], whole, ep)


@on_ranks(2, worlds=CPU)
def test_the_language_models_own_config_may_declare_fp8(me):
    whole = seeing_model("qwen3_vl_moe")
    folder, tensors = own_folder(me, whole)
    stored, whole = in_fp8(folder, whole, tensors, in_usual_blocks)
    rewrite(folder, stored)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["quantization_config"] = {"quant_method": "fp8"}
    (folder / "config.json").write_text(json.dumps(config))
    model, ep = moe.from_pretrained(folder, me.communicator(4), dtype=torch.bfloat16)
    assert_holds_its_part(model, whole, ep)


@on_ranks(2, worlds=TORCH)
def test_gpt_oss_loads_from_mxfp4(me):
    import transformers

    whole = model_of(me, "gpt_oss", intermediate_size=32).cpu().bfloat16()
    folder, tensors = own_folder(me, whole)
    for key in [key for key, value in tensors.items() if value.ndim == 3]:
        experts, inputs, outputs = tensors.pop(key).shape
        groups = experts, outputs, inputs // 32
        tensors[f"{key}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 125, groups, dtype=torch.uint8)
    rewrite(folder, tensors, {"quant_method": "mxfp4"})
    unpacked = transformers.Mxfp4Config(dequantize=True)
    whole = whole.from_pretrained(folder, quantization_config=unpacked)
    model, ep = moe.from_pretrained(folder, me.communicator(4))
    assert_holds_its_part(model, whole, ep)


def seeing_model(kind):
    import transformers

    text = {"vocab_size": VOCABULARY, "hidden_size": 32, "moe_intermediate_size": 24}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    text |= {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2}
    if kind == "qwen3_5_moe":
        text |= {"shared_expert_intermediate_size": 8, "layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text | {"initializer_range": 0.2}, vision_config=vision, image_token_id=0
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "qwen3_5_moe"])
@on_ranks(2, worlds=TORCH)
def test_vision_language_models(me, kind):
    import transformers

    whole, ep = seeing_model(kind).to(me.device).eval(), me.communicator(4)
    folder, _ = own_folder(me, whole)
    tokens = prompts(me.rank, me.device)[:1].clamp(min=1)
    inputs = {"input_ids": tokens}
    if me.rank == 0:
        tokens[0, 1] = 0
        inputs |= {
            "pixel_values": torch.randn(4, 3 * 2 * 2 * 2, device=me.device),
            "image_grid_thw": torch.tensor([[1, 2, 2]], device=me.device),
            "mm_token_type_ids": (tokens == 0).int(),
        }
    wanted = whole(**inputs).logits
    loaded, _ = moe.from_pretrained(
        folder, ep, model_class=transformers.AutoModelForImageTextToText
    )
    assert_near(loaded(**inputs).logits, wanted, "the loaded model's logits")

    usual, _ = moe.from_pretrained(folder, ep)
    assert type(usual).__name__.endswith("CausalLM") == (kind == "qwen3_5_moe")
    text = tokens.clamp(min=1)
    assert_near(usual(text).logits, whole(text).logits, "the logits of text")
    moe.shard_experts(whole, ep)
    assert_near(whole(**inputs).logits, wanted, "the sharded model's logits")


@on_ranks(2, worlds=CPU)
def test_keywords_go_to_the_config_or_the_communicator(me):
    folder, _ = own_folder(me, model_of(me))
    place = {"rank": me.rank, "world_size": me.size, "device": "cpu", "local_files_only": True}
    model, ep = moe.from_pretrained(
        folder, me.group, output_router_logits=True, reduction="exact", **place
    )
    with ep:
        assert ep.reduction == "exact"
        assert len(model(prompts(me.rank, "cpu")).router_logits) == 2
        with raises("router_logit is neither", "Qwen3MoeConfig"):
            moe.from_pretrained(folder, ep, router_logit=True)
