"""ep_implementation="ferry", against the unsharded model."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from jobs import assert_same_run, job, model_of, train, trainer_of
from lora_targets import adapted
from small_models import FORMS, assert_near, needs, prompts, small_model
from support.failures import raises
from support.layers import fusing
from support.worlds import ONE_CUDA, on_ranks

pytestmark = needs("accelerate")
# transformers takes the GPU if there is one.
BEST = ONE_CUDA if torch.cuda.is_available() else ("cpu",)


def distributed(me, whole, **sizes):
    """The model, loaded by transformers, and a function that gives the rows that Ferry carried."""
    import transformers
    from ferry_ep.torch.plugin import _communicators

    folder = Path(me.folder, "model")
    whole.save_pretrained(folder)
    me.barrier()
    config = transformers.DistributedConfig(ep_implementation="ferry", **sizes)
    model = type(whole).from_pretrained(
        folder, distributed_config=config, attn_implementation="eager"
    )

    def carried():
        with _communicators.pop(model._mesh_manager.get_mesh("ep").get_group()) as ep:
            return ep.expert_load().sum()

    return model, carried


def test_its_name_is_all_that_a_program_needs():
    program = """
import sys
from transformers.distributed.expert_parallel import EPImplementationInterface
assert "ferry" in EPImplementationInterface()
assert "ferry_ep" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("sizes", [(2, 2), (4, 2)], ids=str)
@on_ranks(4, worlds=BEST)
def test_trainer_matches_ddp(me, sizes):
    fsdp, ep = sizes
    with job(me):
        wanted = train(trainer_of(me, model_of(me)))
        model, carried = distributed(
            me, model_of(me), fsdp_size=fsdp, dp_replicate_size=4 // fsdp, ep_size=ep
        )
        got = train(trainer_of(me, model))
        assert carried() > 0
    assert_same_run(got, wanted, f"The plug-in, FSDP {fsdp} and EP {ep}")


def assert_matches(me, whole, sizes, batches):
    with job(me):
        model, carried = distributed(me, whole, **sizes)
        for batch in batches:
            (whole(batch, labels=batch, use_cache=False).loss / len(batches)).backward()
        mine = batches[me.rank * len(batches) // me.size]
        output = model.train()(mine, labels=mine, use_cache=False)
        output.loss.backward()
        assert_near(output.logits, whole(mine, use_cache=False).logits, "logits")
        for name, parameter in whole.named_parameters():
            if parameter.grad is not None:
                got = model.get_parameter(name).grad
                got = got.full_tensor() if hasattr(got, "full_tensor") else got
                assert_near(got, parameter.grad, name)
        return carried()


# transformers has no expert parallelism for Llama 4.
@pytest.mark.parametrize("kind", [kind for kind in FORMS if kind != "llama4_text"])
@on_ranks(2, worlds=BEST)
def test_every_form_of_expert(me, kind):
    # transformers itself fails to load these two under FSDP.
    shared = kind in ("ergo", "gemma4_text")
    batches = [prompts(rank, me.device) for rank in range(1 if shared else 2)]
    sizes = {"ep_size": 2} | ({"tp_size": 2, "tp_plan": {}} if shared else {"fsdp_size": 2})
    assert assert_matches(me, small_model(kind, me.device), sizes, batches) > 0


@pytest.mark.parametrize("fsdp", [1, 2])
@on_ranks(4, worlds=BEST)
def test_with_tensor_parallelism_each_token_travels_once(me, fsdp):
    whole = model_of(me, num_attention_heads=4, num_key_value_heads=4)
    batches = [prompts(2 * rank, me.device) for rank in range(fsdp)]
    sizes = {"fsdp_size": fsdp, "tp_size": 4 // fsdp, "ep_size": 4}
    slots = whole.config.num_hidden_layers * whole.config.num_experts_per_tok
    assert assert_matches(me, whole, sizes, batches) == slots * sum(map(torch.numel, batches))


@on_ranks(4, worlds=BEST)
def test_ranks_that_send_or_receive_nothing_keep_in_step(me):
    """Two tokens leave two ranks with none to send, and six of the experts with no row."""
    whole = model_of(me, num_attention_heads=4, num_key_value_heads=4, num_experts_per_tok=1)
    batches = [prompts(0, me.device)[:, :2]]
    assert assert_matches(me, whole, {"tp_size": 4, "ep_size": 4}, batches) == 4


@needs("peft")
@on_ranks(2, worlds=BEST)
def test_lora_on_its_experts_is_refused_with_the_remedy(me):
    with job(me):
        model, _ = distributed(me, model_of(me), fsdp_size=2, ep_size=2)
        with raises("ferry_ep.torch.from_pretrained"):
            adapted(model, "all-linear")


@on_ranks(2, worlds=BEST)
def test_bf16_experts_of_the_plain_form_are_fused(me):
    from ferry_ep.torch.plugin import _communicators

    whole = small_model(
        "qwen3_moe", me.device, num_hidden_layers=1, hidden_size=64, moe_intermediate_size=64
    ).bfloat16()
    with job(me):
        model, carried = distributed(me, whole, fsdp_size=2, ep_size=2)
        tokens, results = prompts(me.rank, me.device), []
        model(tokens)
        ep = fusing(me, _communicators[model._mesh_manager.get_mesh("ep").get_group()])
        for ep._why_composed in ("the test asks for it", ""):
            model.train().zero_grad()
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            results.append(model.model.layers[0].mlp.experts.down_proj.grad.to_local().float())
        assert ep.info.layer == "fused"
        assert carried() > 0
    composed, fused = results
    assert (fused - composed).norm() < 0.03 * composed.norm()
