"""A small random Qwen3-MoE, and the tokens that transformers gives for it in float32."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

NEW_TOKENS = 8


def make(folder, experts=8):
    """Gives the model in float32, and prompts. The weights are exact in bfloat16."""
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=2048,  # The least that vLLM's low-latency back end takes.
        moe_intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=experts,
        num_experts_per_tok=2,
        max_position_embeddings=256,
        norm_topk_prob=True,
        initializer_range=0.05,
    )
    model = Qwen3MoeForCausalLM(config).to(torch.bfloat16).eval()
    model.save_pretrained(folder)
    return model.float(), [torch.randint(256, (length,)).tolist() for length in (5, 40, 17, 3)]


def put_experts_in_fp8(folder):
    """As Qwen3's checkpoints have them. Gives the model that they then stand for."""
    file = folder / "model.safetensors"
    stored = {key: value.clone() for key, value in load_file(file).items()}
    meant = dict(stored)
    for key in [key for key in stored if ".experts." in key]:
        rows, columns = stored[key].shape
        scales = 2.0 ** torch.randint(-10, -6, (rows // 128, columns // 128))
        each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        stored[key] = (stored[key] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"], meant[key] = scales, stored[key].float() * each
    save_file(stored, file)
    config = json.loads((folder / "config.json").read_text())
    dense = [key.removesuffix(".weight") for key in meant if ".experts." not in key]
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    quantization |= {"weight_block_size": [128, 128], "modules_to_not_convert": dense}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return Qwen3MoeForCausalLM.from_pretrained(
        None, config=Qwen3MoeConfig(**config), state_dict=meant, dtype=torch.float32
    )


def lose_a_rank(model):
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data[4:] = 0


def generate(model, prompt):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


def shortfall(model, prompts, answers):
    """How far the answers' logits are below the model's highest, on average."""
    gaps = []
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].detach()
        gaps.append(logits.max(1).values - logits[range(len(answer)), answer])
    return float(torch.cat(gaps).mean())


def save(folder):
    """Gives prompts, and the tokens that follow each."""
    model, prompts = make(folder)
    expected = [generate(model, prompt) for prompt in prompts]
    lose_a_rank(model)
    assert all(generate(model, p) != e for p, e in zip(prompts, expected, strict=True)), (
        "the tokens would not show that one rank's experts are lost"
    )
    return prompts, expected
