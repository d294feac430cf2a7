"""A small random Qwen3-MoE, and the tokens that transformers gives for it in float32."""

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

NEW_TOKENS = 8


def save(folder):
    """Gives prompts, and the tokens that follow each. The weights are exact in bfloat16."""
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=2048,  # The least that vLLM's low-latency back end takes.
        moe_intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=8,
        num_experts_per_tok=2,
        max_position_embeddings=256,
        norm_topk_prob=True,
        initializer_range=0.05,
    )
    model = Qwen3MoeForCausalLM(config).to(torch.bfloat16).eval()
    model.save_pretrained(folder)
    model.float()
    prompts = [torch.randint(256, (length,)).tolist() for length in (5, 40, 17, 3)]

    def generate(prompt):
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
        return tokens[0, len(prompt) :].tolist()

    expected = [generate(prompt) for prompt in prompts]
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data[4:] = 0
    assert all(generate(p) != e for p, e in zip(prompts, expected, strict=True)), (
        "the tokens would not show that one rank's experts are lost"
    )
    return prompts, expected
