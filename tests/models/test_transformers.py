"""Sharded transformers models against their unsharded selves."""

import copy
from pathlib import Path
from unittest.mock import patch

import ferry_ep
import ferry_ep.torch as moe
import pytest
import torch
from ferry_ep.operators import grouped
from small_models import (
    ARCHITECTURES,
    FORMS,
    assert_near,
    my_part,
    needs_transformers,
    prompts,
    small_model,
)
from support.deepep import gloo
from support.worlds import TORCH, on_ranks
from torch.testing import assert_close

pytestmark = needs_transformers


def pair(me, kind, **options):
    """The whole model, a sharded copy, and its communicator."""
    whole = small_model(kind, me.device)
    model = copy.deepcopy(whole)
    stacked = next(p for name, p in whole.named_parameters() if name.endswith("experts.down_proj"))
    ep = me.communicator(len(stacked))
    assert moe.shard_experts(model, ep, **options) is ep
    return whole, model, ep


def backward_of_every_rank(whole, me):
    for rank in range(me.size):
        tokens = prompts(rank, me.device)
        (whole(tokens, labels=tokens).loss / me.size).backward()


def assert_same_gradients(model, whole, ep):
    for name, parameter in whole.named_parameters():
        # So short a prompt leaves part of DeepSeek-V4's attention unused.
        if "compressor" in name:
            continue
        assert parameter.grad.any(), name
        assert_near(model.get_parameter(name).grad, my_part(parameter.grad, name, ep), name)


@pytest.mark.parametrize("kind", ARCHITECTURES | FORMS)
@on_ranks(3, worlds=TORCH)
def test_logits_and_gradients_match(me, kind):
    whole, model, ep = pair(me, kind)
    assert list(model.state_dict()) == list(whole.state_dict())
    tokens = prompts(me.rank, me.device)
    backward_of_every_rank(whole, me)
    with gloo(me):
        for recomputed in (False, True):
            if recomputed:
                model.zero_grad()
                model.gradient_checkpointing_enable()
            output = model(tokens, labels=tokens, use_cache=False)
            assert_near(output.logits, whole(tokens).logits, "logits")
            output.loss.backward()
            moe.reduce_gradients(model)
            assert_same_gradients(model, whole, ep)


@pytest.mark.parametrize("kind", ARCHITECTURES | FORMS)
@on_ranks(3, worlds=TORCH)
def test_generation_matches_though_ranks_finish_at_different_steps(me, kind):
    whole, model, _ = pair(me, kind)
    tokens = prompts(me.rank, me.device)
    for beams in (1, 2):
        options = {"max_new_tokens": 2 + 3 * me.rank, "do_sample": False, "num_beams": beams}
        wanted = whole.eval().generate(tokens, **options)
        assert wanted.shape[1] == tokens.shape[1] + options["max_new_tokens"]
        assert torch.equal(model.eval().generate(tokens, **options), wanted)


@on_ranks(2, worlds=TORCH)
def test_a_rank_that_has_finished_serves_under_the_models_own_autocast(me):
    """accelerate puts it there."""
    _, model, _ = pair(me, "mixtral")
    model.forward = torch.autocast(torch.device(me.device).type, torch.bfloat16)(model.forward)
    tokens, options = prompts(me.rank, me.device), {"do_sample": False}
    wanted = model.eval().generate(tokens, max_new_tokens=5, **options)
    got = model.generate(tokens, max_new_tokens=2 + 3 * me.rank, **options)
    assert torch.equal(got, wanted[:, : tokens.shape[1] + 2 + 3 * me.rank])


@on_ranks(3, worlds=TORCH)
def test_ranks_with_no_request_or_a_bad_one_still_serve(me):
    whole, model, _ = pair(me, "qwen3_moe")
    tokens, options = prompts(0, me.device), {"max_new_tokens": 3, "do_sample": False}
    if me.rank == 0:
        assert torch.equal(model.generate(tokens, **options), whole.generate(tokens, **options))
    elif me.rank == 1:
        with pytest.raises(ValueError, match="no_such_option"):
            model.generate(tokens, no_such_option=1, **options)
    else:
        with moe.uneven_steps(model):
            pass
    with moe.uneven_steps(model):
        for _ in range(me.rank):
            model.generate(tokens, **options)
    assert_near(model(tokens).logits, whole(tokens).logits, "logits")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*ARCHITECTURES, "gpt_oss", "llama4_text"])
@on_ranks(2, worlds=TORCH)
def test_a_whole_model_traces_as_one_graph(me, kind):
    whole, model, ep = pair(me, kind)
    backward_of_every_rank(whole, me)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    tokens = prompts(me.rank, me.device)
    logits = compiled(tokens, use_cache=False).logits
    model.loss_function(logits, tokens, logits.shape[2]).backward()
    with gloo(me):
        moe.reduce_gradients(compiled)
    assert_same_gradients(model, whole, ep)


@pytest.mark.parametrize("options", [{"capacity": 160}, {"fold_weights": True}], ids=str)
@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "nemotron_h", "ergo"])
@on_ranks(3, worlds=TORCH)
def test_every_form_takes_the_layers_options(me, kind, options):
    whole, model, ep = pair(me, kind, **options)
    tokens = prompts(me.rank, me.device)
    backward_of_every_rank(whole, me)
    model(tokens, labels=tokens).loss.backward()
    with gloo(me):
        moe.reduce_gradients(model)
    assert_same_gradients(model, whole, ep)


@pytest.mark.parametrize("kind", ["llama4_text", "nemotron_h"])
@pytest.mark.one_node("it has one rank")
@on_ranks(1, worlds=TORCH)
def test_spare_rows_reach_no_gradient_of_a_learnt_activation(me, kind):
    """A GPU's grouped GEMM leaves those rows unwritten. Here they are NaN on any device."""
    model, product = small_model(kind, me.device), grouped._product
    moe.shard_experts(model, me.communicator(4))
    layer = next(each for each in model.modules() if isinstance(each, moe.Experts))
    layer.act_fn = torch.nn.PReLU(device=me.device)

    def spoiling(rows, weight, ends, transpose):
        result = product(rows, weight, ends, transpose)
        result.data[int(ends[-1]) :] = torch.nan
        return result

    def gradient():
        logits = model(prompts(0, me.device), use_cache=False).logits
        return torch.autograd.grad(logits.sum(), layer.act_fn.weight)

    wanted, layer.capacity = gradient(), 200
    with patch.object(grouped, "_product", spoiling):
        assert_close(gradient(), wanted, rtol=1e-4, atol=1e-4)


@on_ranks(2, worlds=("cpu",))
def test_layers_may_have_their_experts_tied(me):
    whole, tokens = small_model("mixtral"), prompts(me.rank, "cpu")
    first, second, _ = (layer.mlp.experts for layer in whole.model.layers)
    second.down_proj, second.gate_up_proj = first.down_proj, first.gate_up_proj
    ep = moe.shard_experts(model := copy.deepcopy(whole), me.communicator(4))
    backward_of_every_rank(whole, me)
    model(tokens, labels=tokens).loss.backward()
    with gloo(me):
        moe.reduce_gradients(model)
    assert_same_gradients(model, whole, ep)


@on_ranks(2, worlds=TORCH)
def test_a_deep_copy_is_a_model_of_its_own(me):
    whole, model, ep = pair(me, "gpt_oss")
    tokens, options = prompts(me.rank, me.device), {"max_new_tokens": 2 + me.rank}
    reference = copy.deepcopy(model.eval())
    averaged = torch.optim.swa_utils.AveragedModel(model)
    for factor in (3, -1 / 3):
        for parameter in model.parameters():
            parameter.detach().mul_(factor)
        averaged.update_parameters(model)
    wanted = whole.eval().generate(tokens, **options)
    assert not torch.equal(model.generate(tokens, **options), wanted)
    assert torch.equal(reference.generate(tokens, **options), wanted)
    assert_near(averaged(tokens).logits, whole(tokens).logits, "the mean of 3 and -1 times", 1e-4)

    backward_of_every_rank(whole, me)
    reference(tokens, labels=tokens).loss.backward()
    with gloo(me):
        moe.reduce_gradients(reference)
    assert_same_gradients(reference, whole, ep)
    assert all(parameter.grad is None for parameter in model.parameters())


@on_ranks(3, worlds=TORCH)
def test_ddp_leaves_the_experts_alone(me):
    whole = small_model("deepseek_v3", me.device)
    model = small_model("deepseek_v3")
    backward_of_every_rank(whole, me)
    tokens = prompts(me.rank, me.device)
    with gloo(me), moe.shard_experts(model, device=me.device, timeout=me.timeout) as ep:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        wrapped(tokens, labels=tokens).loss.backward()
        moe.reduce_gradients(wrapped, dense=False)
        assert_same_gradients(model, whole, ep)


@pytest.mark.parametrize("kind", ARCHITECTURES | FORMS)
@on_ranks(3, worlds=TORCH)
def test_transformers_own_checkpoints_go_out_and_come_in(me, kind):
    whole, model, ep = pair(me, kind)
    folder = Path(me.folder, "model")
    with pytest.raises(ferry_ep.UsageError, match="gather_state_dict"):
        model.save_pretrained(folder)
    state = moe.gather_state_dict(model)
    assert bool(state) == (me.rank == 0)
    if state:
        model.generation_config.max_new_tokens = 7
        model.save_pretrained(folder, state_dict=state, max_shard_size="50KB")
        plain = type(whole).from_pretrained(folder).to(me.device)
        assert_close(plain.state_dict(), whole.state_dict(), rtol=0, atol=0)
    me.barrier()

    loaded, _ = moe.from_pretrained(folder, ep)
    assert type(loaded) is type(whole)
    assert loaded.generation_config.max_new_tokens == 7
    assert_close(*(moe.local_state(each.state_dict()) for each in (loaded, model)), rtol=0, atol=0)
    tokens = prompts(me.rank, me.device)
    assert_near(loaded(tokens).logits, whole(tokens).logits, "logits")


@on_ranks(1, worlds=("cpu",))
def test_what_cannot_be_sharded_is_refused_and_left_whole(me):
    def refused(model, reason, group=None, **options):
        before = list(model.modules())
        with pytest.raises(ferry_ep.UsageError, match=reason):
            moe.shard_experts(model, group, **options)
        assert list(model.modules()) == before

    refused(small_model("llama"), "LlamaForCausalLM has no module named experts")
    refused(small_model("jetmoe", num_local_experts=4, kv_channels=8), "does not state its form")
    refused(small_model("mixtral").double(), "float64")
    refused(small_model("mixtral", "meta"), "meta device; pass device=")
    refused(small_model("mixtral"), "has 16 experts, but the model has 4", me.communicator(16))
    ep = me.communicator(4)
    refused(small_model("mixtral"), "reduction cannot be set", ep, reduction="exact")

    model = small_model("mixtral")
    model.model.layers[2].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(1, 1)])
    refused(model, r"layers\.2\.mlp\.experts .* transformers 4")
    model = small_model("mixtral")
    model.model.layers[1].mlp.experts.register_buffer("temperature", torch.ones(4))
    refused(model, "has the tensors down_proj, gate_up_proj, temperature")
    model.model.layers[1].mlp.experts.register_buffer("down_proj_scale_inv", torch.ones(4))
    refused(model, "is quantised. Load the checkpoint with ferry_ep.torch.from_pretrained")

    model = small_model("mixtral")
    model.config.save_pretrained(me.folder)
    with pytest.raises(ferry_ep.UsageError, match=r"has no model\.safetensors"):
        moe.from_pretrained(me.folder, ep)
    state = {key: value for key, value in model.state_dict().items() if key != "model.norm.weight"}
    model.save_pretrained(me.folder, state_dict=state)
    with pytest.raises(ferry_ep.UsageError, match=r"lacks 1 tensors.*model\.norm\.weight"):
        moe.from_pretrained(me.folder, ep)
    moe.shard_experts(model, ep)
    refused(model, "already sharded")
