"""Easy mistakes with a sharded model either work or raise."""

from pathlib import Path

import ferry_ep.torch as moe
import pytest
import torch
from small_layers import alone
from small_models import my_part, needs_transformers, prompts, small_model
from support.deepep import gloo
from support.failures import raises
from support.torch_groups import default_group_of_one, unregistered
from support.worlds import on_ranks
from torch import nn
from torch.testing import assert_close

CPU = ("cpu",)


def layers(ep, seed=0, count=1):
    torch.manual_seed(seed)
    return nn.Sequential(*(moe.MoE(ep, 8, 4, 2) for _ in range(count)))


def on_meta(kind, ep):
    with torch.device("meta"):
        model = small_model(kind, "meta")
    moe.shard_experts(model, ep)
    return model.to_empty(device="cpu")


@needs_transformers
@on_ranks(2, worlds=CPU)
def test_init_weights_draws_the_experts_after_to_empty(me):
    ep = me.communicator(4)
    model, whole = on_meta("mixtral", ep), on_meta("mixtral", alone(me, 4))
    for each in (model, whole):
        torch.manual_seed(1)
        each.init_weights()
    wanted = {name: my_part(tensor, name, ep) for name, tensor in whole.state_dict().items()}
    assert_close(moe.local_state(model.state_dict()), wanted, rtol=0, atol=0)
    for weight in moe.expert_parameters(model):
        assert weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
    assert model(prompts(me.rank, "cpu")).logits.isfinite().all()

    drawn = small_model("mixtral")
    moe.shard_experts(drawn, ep)
    before = [weight.clone() for weight in moe.expert_parameters(drawn)]
    drawn.init_weights()
    assert_close(moe.expert_parameters(drawn), before, rtol=0, atol=0)


@needs_transformers
@on_ranks(2, worlds=CPU)
def test_reset_parameters_follows_the_config(me):
    model = on_meta("gpt_oss", me.communicator(4))
    layer = model.model.layers[0].mlp.experts
    assert isinstance(layer, moe.Experts)
    layer.reset_parameters()
    assert layer.down_proj.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
    assert not layer.down_proj_bias.any()


@needs_transformers
@on_ranks(3, worlds=CPU)
def test_ranks_that_were_seeded_apart_are_refused_and_left_whole(me):
    model = small_model("mixtral", seed=me.rank // 2)
    with raises("ranks 0 and 2", "same seed"):
        moe.shard_experts(model, me.communicator(4))
    with gloo(me), raises("ranks 0 and 2", "same seed"):
        moe.shard_experts(model)
    assert len(model.model.layers[0].mlp.experts.down_proj) == 4


@needs_transformers
@on_ranks(1, worlds=CPU)
def test_a_checkpoint_is_enough_after_to_empty(me):
    ep, folder = me.communicator(4), Path(me.folder, "checkpoint")
    saved, loaded = small_model("mixtral"), on_meta("mixtral", ep)
    moe.shard_experts(saved, ep)
    moe.save_checkpoint(folder, saved)
    loaded.model.rotary_emb.inv_freq.zero_()
    moe.load_checkpoint(folder, loaded)
    assert torch.equal(loaded(prompts(0, "cpu")).logits, saved(prompts(0, "cpu")).logits)


@on_ranks(3, worlds=CPU)
def test_experts_that_were_left_empty_raise_on_every_rank(me):
    """The last rank has none."""
    with torch.device("meta"):
        layer = moe.Experts(me.communicator(4), 8, 4, 1)
    layer.to_empty(device="cpu")
    batch = torch.ones(4, 8), torch.arange(4)[:, None], torch.ones(4, 1)
    with raises("to_empty", "reset_parameters"):
        layer(*batch)
    layer.reset_parameters()
    assert layer(*batch).isfinite().all()


@needs_transformers
@on_ranks(2, worlds=CPU)
def test_an_optimizer_that_was_made_before_sharding_trains_the_experts(me):
    model, tokens = small_model("mixtral"), prompts(me.rank, "cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    earlier = model(tokens, labels=tokens).loss
    earlier.backward(retain_graph=True)
    ep = me.communicator(4)
    moe.shard_experts(model, ep, device="cpu", reduction="fast", world_size=2)
    before = [weight.clone() for weight in moe.expert_parameters(model)]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    assert not any(map(torch.equal, before, moe.expert_parameters(model)))

    served = small_model("mixtral")
    with torch.inference_mode():
        moe.shard_experts(served, ep)
        assert_close(served(tokens).logits, small_model("mixtral")(tokens).logits)


@needs_transformers
@on_ranks(1, worlds=CPU)
def test_settings_are_checked_against_a_communicator(me):
    ep, model = me.communicator(4), small_model("mixtral")
    model.save_pretrained(me.folder)
    for name, value in {"device": "cuda", "world_size": 2, "route": "portable", "sms": 1}.items():
        with raises(name):
            moe.shard_experts(model, ep, **{name: value})
        with raises(name):
            moe.from_pretrained(me.folder, ep, **{name: value})


@on_ranks(2, worlds=CPU)
def test_gradients_are_reduced_over_a_group_that_torch_has_not_registered(me):
    group = unregistered(me)
    model = layers(me.communicator(4, group=group))
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 4.0 * me.rank)
    moe.reduce_gradients(model, group)
    (router,) = moe.dense_parameters(model)
    assert (router.grad == 2).all()
    values = router.numel() + sum(each.numel() for each in moe.expert_parameters(model))
    assert moe.clip_grad_norm_(model, 1, group).item() == pytest.approx(2 * values**0.5)
    with raises("registered"):
        moe.save_checkpoint(me.folder, model, group=group)
    with default_group_of_one(me), raises("registered"):
        moe.save_checkpoint(me.folder, model, group=group)


@on_ranks(4, worlds=CPU)
def test_gradients_are_not_averaged_over_different_weights(me):
    with gloo(me) as dist:
        with raises(r"router\.scores\.weight differs", "ranks 0 and 3"):
            moe.reduce_gradients(layers(me.communicator(4), seed=me.rank // 3))
        pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        model = layers(me.communicator(4, group=pair, rank=None, world_size=None))
        with raises("replicas", "gate_up_proj differs"):
            moe.reduce_gradients(model, replicas=pair)


@on_ranks(2, worlds=CPU)
def test_a_checkpoint_that_would_lose_weights_is_refused(me):
    ep = me.communicator(4)
    with gloo(me):
        stage = layers(alone(me, 4), seed=me.rank)
        with raises("only one would be saved", "Pipeline stages"):
            moe.save_checkpoint(Path(me.folder, "stages"), stage)
        with raises("incomplete", "file system that they share"):
            moe.save_checkpoint(Path(me.folder, f"disk of {me.rank}"), layers(ep))
    ep.set_placement([[2, 3], [0, 1]])
    with raises("placement table"):
        moe.gather_state_dict(layers(ep))


@on_ranks(2, worlds=CPU)
def test_layers_out_of_order_are_not_served_by_the_wrong_experts(me):
    model, x = layers(me.communicator(4), count=2), torch.ones(3, 8)
    model.forward = lambda x: model[0](model[1](x))
    wanted = model(x)
    with moe.uneven_steps(model):
        assert torch.equal(model(x), wanted)
    with raises("order of model.modules"), moe.uneven_steps(model):
        if me.rank == 0:
            model(x)
