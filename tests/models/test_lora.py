"""PEFT's LoRA on sharded experts, against LoRA on the unsharded model."""

import copy
from pathlib import Path

import ferry_ep.torch as moe
import pytest
import torch
from jobs import job, model_of
from lora_targets import TARGETS
from small_models import assert_near, needs, prompts
from support.failures import raises
from support.worlds import TORCH, on_ranks
from torch.testing import assert_close

pytestmark = needs("peft")


def config(**changes):
    """Neither factor starts at zero, so that both show in the logits."""
    import peft

    return peft.LoraConfig(r=3, init_lora_weights=False, **TARGETS["experts"] | changes)


def adapt(model):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, config()).eval()


@pytest.mark.parametrize("first", ["lora", "sharding"])
@pytest.mark.parametrize(("kind", "experts"), [("qwen3_moe", 8), ("gpt_oss", 3)])
@on_ranks(3, worlds=TORCH)
def test_it_computes_exports_and_merges_as_the_unsharded_model(me, kind, experts, first):
    """The ranks hold 3, 3 and 2 experts, or one each."""
    import peft

    def base():
        count = "num_experts" if kind == "qwen3_moe" else "num_local_experts"
        return model_of(me, kind, **{count: experts, "num_experts_per_tok": 2})

    ep, tokens, folder = me.communicator(experts), prompts(me.rank, me.device), me.folder
    whole, model = adapt(base()), adapt(base()) if first == "lora" else base()
    moe.shard_experts(model, ep)
    model = model if first == "lora" else adapt(model)
    wanted = whole(tokens).logits
    assert (wanted - base()(tokens).logits).abs().max() > 0.01
    assert_near(model(tokens).logits, wanted, "logits")
    assert_near(copy.deepcopy(model)(tokens).logits, wanted, "a copy's logits")
    # A rank that has finished still applies its adapters to the others' tokens.
    options = {
        "max_new_tokens": 1 + 5 * me.rank,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours, theirs = (each.generate(tokens, **options).logits[-1] for each in (model, whole))
    assert_near(ours, theirs, "the last generated logits")

    with raises("gather_state_dict"):
        model.save_pretrained(Path(folder, f"refused{me.rank}"))
    if state := moe.gather_state_dict(model, adapters_only=True):
        assert not [key for key in state if key.endswith("base_layer.down_proj")]
        model.save_pretrained(folder, state_dict=state)
    me.barrier()
    plain, again = base(), base()
    moe.shard_experts(again, ep)
    for each in (plain, again):
        loaded = peft.PeftModel.from_pretrained(each, folder, torch_device=me.device)
        assert_near(loaded(tokens).logits, wanted, "the logits with the exported adapter")
    assert_near(model.merge_and_unload()(tokens).logits, wanted, "the merged model's logits")


@on_ranks(4, worlds=("cpu",))
def test_a_checkpoint_with_two_adapters_loads_at_another_size(me):
    def made(group, seed):
        model = model_of(me)
        if group is not None:
            me._open.enter_context(moe.shard_experts(model, group))
        model = adapt(model)
        torch.manual_seed(seed)
        model.add_adapter("second", config(lora_alpha=2))
        return model

    folder = Path(me.folder, "checkpoint")
    with job(me) as dist:
        pair, _ = dist.new_subgroups(2)
        moe.save_checkpoint(folder, made(dist.group.WORLD, 2))
        smaller, plain, wanted = made(pair, 3), made(None, 3), dict(made(None, 2).state_dict())
        for each in (smaller, plain):
            moe.load_checkpoint(folder, each)
        state = moe.gather_state_dict(smaller)
    assert_close(dict(plain.state_dict()), wanted, rtol=0, atol=0)
    assert_close(state, {} if me.rank % 2 else wanted, rtol=0, atol=0)
    smaller.delete_adapter("second")
    assert len(moe.expert_parameters(smaller)) == 2 * 2 * 3


@pytest.mark.parametrize("route", ["native", "portable"])
@on_ranks(2, worlds=TORCH)
def test_no_token_meets_another_ranks_choice_of_adapter(me, route):
    model, tokens = model_of(me), prompts(me.rank, me.device)
    with job(me), moe.shard_experts(model, route=route):
        model = adapt(model)
        model.add_adapter("second", config())
        with raises("different adapters"), moe.uneven_steps(model), model.disable_adapter():
            for _ in range(me.rank):
                model(tokens)
        assert_near(model(tokens).logits, adapt(model_of(me))(tokens).logits, "logits")
        model.set_adapter(["default", "second"][me.rank])
        with raises("different adapters"):
            model(tokens)


@pytest.mark.parametrize("copied", [False, True])
@on_ranks(2, worlds=("cpu",))
def test_it_generates_within_uneven_steps(me, copied):
    import peft

    def made(model):
        torch.manual_seed(1)
        saved = {
            "target_modules": ["q_proj"],
            "target_parameters": None,
            "modules_to_save": ["experts"],
        }
        return peft.get_peft_model(model, config(**saved if copied else {})).eval()

    model, tokens = model_of(me), prompts(me.rank, me.device)
    moe.shard_experts(model, me.communicator(8))
    model, whole = made(model), made(model_of(me))
    with moe.uneven_steps(model):
        for _ in range(1 + me.rank):
            got, logits = model.generate(tokens, max_new_tokens=3), model(tokens).logits
    assert torch.equal(got, whole.generate(tokens, max_new_tokens=3))
    assert_near(logits, whole(tokens).logits, "logits")


@on_ranks(3, worlds=("cpu",))
def test_adapters_that_cannot_be_split_are_refused(me):
    ep, model = me.communicator(4), model_of(me, "mixtral")
    with raises("an expert on every rank"):
        moe.shard_experts(adapt(model_of(me, "mixtral")), ep)
    moe.shard_experts(model, ep)
    with raises("an expert on every rank"):
        adapt(model)

    layer = moe.Experts(ep, 8, 4, 2)
    torch.nn.utils.parametrize.register_parametrization(layer, "down_proj", torch.nn.PReLU())
    with raises("how the parametrization", "target_parameters"):
        moe.expert_parameters(layer)
    assert not torch.optim.SGD(torch.nn.PReLU().parameters()).state_dict()["state"]
