"""transformers' real architectures at small sizes. It is imported by the ranks that need it."""

import importlib.util

import pytest
import torch
from torch.testing import assert_close


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


needs_transformers = needs("transformers")

VOCABULARY = 96
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "bos_token_id": None,
    "eos_token_id": None,
    # At the usual 0.02, the experts of so small a model would hardly reach the logits.
    "initializer_range": 0.2,
}
_GROUPED = {
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
_LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
ARCHITECTURES = {
    "deepseek_v3": _GROUPED | _LATENT,
    "glm4_moe": _GROUPED | {"head_dim": 16, "use_qk_norm": True},
    "qwen3_moe": {"moe_intermediate_size": 16, "num_experts": 8, "norm_topk_prob": True},
    # On three ranks, four experts leave the last with none.
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 8, "tie_word_embeddings": True},
}
_FOUR = {"head_dim": 16, "moe_intermediate_size": 16, "num_hidden_layers": 2}
# Experts of other forms. On three ranks, the last holds none.
FORMS = {
    # Biases, an interleaved gate, and transposed matrices.
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4},
    # Gates of their own.
    "deepseek_v4": _FOUR
    | {"n_routed_experts": 4, "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2}
    | {"index_n_heads": 2, "index_head_dim": 16, "mlp_layer_types": ["moe", "moe"]},
    "minimax_m3_vl_text": {"head_dim": 16, "num_local_experts": 4, "rotary_dim": 8}
    | {"dense_intermediate_size": 16, "shared_intermediate_size": 16},
    # The routing weights scale the input.
    "llama4_text": {"head_dim": 16, "num_local_experts": 4, "intermediate_size_mlp": 16},
    # No gate, and rows narrower than the model.
    "nemotron_h": _FOUR
    | {"n_routed_experts": 4, "layers_block_type": ["attention", "moe"], "moe_latent_size": 24}
    | {"moe_shared_expert_intermediate_size": 16},
    # No gate, and a norm for each expert.
    "ergo": _FOUR | {"num_experts": 4},
    # No top-k where the others have it.
    "gemma4_text": _FOUR
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 3, "global_head_dim": 16}
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
}


def small_model(kind, device="cpu", seed=0, **changes):
    """The same on every rank. Its experts are transformers' plain loop."""
    import transformers

    settings = _COMMON | (ARCHITECTURES | FORMS).get(kind, {}) | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="eager", attn_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        # At zero or one, another expert's would pass for the right one.
        if ".experts." in name and parameter.ndim == 2:
            parameter.detach().normal_()
    return model.to(device)


def prompts(rank, device):
    """Each rank's differ in their number and length."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(VOCABULARY, (1 + rank % 2, 5 + rank), generator=generator).to(device)


def my_part(whole, name, ep):
    """What this rank should hold of a tensor of the unsharded model."""
    each = -(-len(whole) // ep.world_size)
    return whole[ep.rank * each :][:each] if "experts" in name.split(".") else whole


def assert_near(got, wanted, what, tolerance=2e-5):
    """Within fp32's rounding, at the scale of the whole tensor."""
    scale = float(wanted.detach().abs().max()) if wanted.numel() else 0
    assert_close(got, wanted, rtol=0, atol=tolerance * scale, msg=lambda text: f"{what}: {text}")
