"""transformers' Trainer and TRL's: a sharded model against the unsharded one under DDP."""

import copy
from pathlib import Path

import ferry_ep.torch as moe
import pytest
import torch
from jobs import (
    arguments,
    assert_same_run,
    job,
    model_of,
    sequences,
    sharded,
    train,
    trainer_of,
    whole_state,
)
from lora_targets import TARGETS, adapted
from small_models import VOCABULARY, needs
from support.failures import raises
from support.worlds import ONE_CUDA, TORCH, on_ranks
from torch.testing import assert_close

pytestmark = needs("trl")
CPU = ("cpu",)


@pytest.mark.parametrize("targets", [None, *TARGETS])
@on_ranks(2, worlds=TORCH)
def test_trainer_matches_ddp(me, targets):
    with job(me):
        wanted = train(trainer_of(me, adapted(model_of(me), targets)))
        got = train(trainer_of(me, adapted(sharded(me, model_of(me)), targets)))
    assert_same_run(got, wanted, f"Trainer, LoRA on {targets}")


@on_ranks(4, worlds=TORCH)
def test_trainer_finds_the_replicas_of_a_smaller_expert_group(me):
    with job(me) as dist:
        pair, _ = dist.new_subgroups(2)
        options = {"gradient_checkpointing": True}
        wanted = train(trainer_of(me, model_of(me, "gpt_oss"), **options))
        got = train(trainer_of(me, sharded(me, model_of(me, "gpt_oss"), pair), **options))
    assert_same_run(got, wanted, "Trainer, EP 2 of 4 ranks")


@on_ranks(2, worlds=ONE_CUDA)
def test_trainer_in_fp16_skips_the_same_steps_on_every_rank(me):
    with job(me):
        model = sharded(me, model_of(me))
        trainer = trainer_of(me, model, fp16=True)
        weight = moe.expert_parameters(model)[0]
        overflows = iter([me.rank == 1])
        weight.register_hook(lambda each: each + torch.inf if next(overflows, False) else each)
        run = train(trainer)
    assert not torch.tensor(run.norms[0]).isfinite()
    assert len(set(me.gather(trainer.accelerator.scaler.get_scale()))) == 1
    assert len(set(me.gather(model.lm_head.weight.sum().item()))) == 1
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def tokenizer():
    import tokenizers
    import transformers

    words = {"<pad>": 0, "<end>": 1} | {f"w{number}": number for number in range(2, VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>"
    )


def texts(seed):
    """Their lengths differ, and so do the ranks' numbers of tokens."""
    rows = enumerate(sequences(80, seed).tolist())
    return ["".join(f" w{word}" for word in row[: 4 + number % 7]) for number, row in rows]


@pytest.mark.parametrize("lora", [False, True])
@on_ranks(2, worlds=TORCH)
def test_trl_sft_matches_ddp(me, lora):
    import datasets
    import peft
    import trl

    def run(model):
        torch.manual_seed(1)
        return train(
            trl.SFTTrainer(
                model,
                arguments(me, "sft", trl.SFTConfig),
                train_dataset=datasets.Dataset.from_dict({"text": texts(0)}),
                processing_class=tokenizer(),
                peft_config=peft.LoraConfig(r=2, **TARGETS["all-linear"]) if lora else None,
            )
        )

    with job(me):
        wanted, got = run(model_of(me)), run(sharded(me, model_of(me)))
    assert_same_run(got, wanted, f"TRL's SFT, LoRA {lora}")


@pytest.mark.parametrize("reference", ["copy", "precomputed", "lora"])
@on_ranks(2, worlds=TORCH)
def test_trl_dpo_matches_ddp(me, reference):
    import datasets
    import peft
    import trl

    def run(model, name):
        columns = {"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)}
        # The log-probabilities are cached beside the data, where every rank must find them.
        if me.rank == 0:
            datasets.Dataset.from_dict(columns).save_to_disk(Path(me.folder, name))
        me.barrier()
        torch.manual_seed(1)
        lora = peft.LoraConfig(r=2, **TARGETS["all-linear"])
        return train(
            trl.DPOTrainer(
                model,
                copy.deepcopy(model) if reference == "copy" else None,
                arguments(
                    me, "dpo", trl.DPOConfig, precompute_ref_log_probs=reference == "precomputed"
                ),
                train_dataset=datasets.load_from_disk(Path(me.folder, name)),
                processing_class=tokenizer(),
                peft_config=lora if reference == "lora" else None,
            )
        )

    with job(me):
        wanted, got = run(model_of(me), "whole"), run(sharded(me, model_of(me)), "sharded")
    assert_same_run(got, wanted, f"TRL's DPO, reference {reference}")


@pytest.mark.parametrize("targets", [None, "all-linear"])
@on_ranks(4, worlds=TORCH)
def test_a_resumed_run_equals_the_uninterrupted_one(me, targets):
    def run(group, name, resume=None):
        model = adapted(sharded(me, model_of(me), group), targets)
        return train(trainer_of(me, model, name, save_strategy="steps", save_steps=6), resume)

    with job(me) as dist:
        pair, _ = dist.new_subgroups(2)
        folder = str(Path(me.folder, "first", "checkpoint-6"))
        wanted = run(None, "first")
        same, smaller = run(None, "same", folder), run(pair, "smaller", folder)
    assert (same.losses, same.norms) == (wanted.losses, wanted.norms)
    assert_close(same.after, wanted.after, rtol=0, atol=0)
    if wanted.after:
        assert_same_run(smaller, wanted, f"Resumed at another EP size, LoRA on {targets}")


@on_ranks(2, worlds=CPU)
def test_an_unsharded_run_resumes_sharded(me):
    with job(me):
        wanted = train(trainer_of(me, model_of(me), save_strategy="steps", save_steps=6))
        folder = str(Path(me.folder, "run", "checkpoint-6"))
        got = train(trainer_of(me, sharded(me, model_of(me, seed=1)), "sharded"), folder)
    assert_same_run(got, wanted, "Resumed from an unsharded run")


@pytest.mark.parametrize("targets", [None, "experts"])
@on_ranks(2, worlds=CPU)
def test_the_best_model_comes_back_and_is_saved_whole(me, targets):
    import peft

    with job(me):
        model = adapted(sharded(me, model_of(me)), targets)
        every = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1}
        # The highest loss is the first step's, so the last step's weights must be replaced.
        best = {"metric_for_best_model": "loss", "greater_is_better": True}
        options = every | best | {"max_steps": 3, "save_steps": 1, "label_names": ["labels"]}
        trainer = trainer_of(me, model, load_best_model_at_end=True, **options)
        trainer.train_dataset = trainer.eval_dataset
        train(trainer)
        losses = [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each]
        assert trainer.evaluate()["eval_loss"] == losses[0] > losses[-1]
        trainer.save_model(folder := str(Path(me.folder, "final")))
        wanted = whole_state(model)
    if wanted:
        plain = model_of(me)
        got = (
            peft.PeftModel.from_pretrained(plain, folder)
            if targets
            else plain.from_pretrained(folder)
        )
        assert_close(dict(got.state_dict()), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    "case", ["experts_first", "evaluated", "sharded_late", "callback", "trial"]
)
@on_ranks(2, worlds=CPU)
def test_other_orders_of_events_match_ddp_too(me, case):
    import transformers

    class ReducingToo(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            moe.reduce_gradients(model, dense=False)

    with job(me):
        wanted = train(trainer_of(me, model_of(me)))
        model = model_of(me) if case == "sharded_late" else sharded(me, model_of(me))
        if case == "experts_first":
            for parameter in moe.dense_parameters(model):
                parameter.requires_grad_(False)
            train(trainer_of(me, model, learning_rate=0, max_steps=1))
        trainer = trainer_of(me, model.requires_grad_())
        if case == "evaluated":
            trainer.evaluate()
        elif case == "sharded_late":
            sharded(me, model)
        elif case == "callback":
            trainer.add_callback(ReducingToo)
        elif case == "trial":
            trainer.create_accelerator_and_postprocess()
        got = train(trainer)
    assert_same_run(got, wanted, f"Trainer, {case}")


@on_ranks(2, worlds=CPU)
def test_a_model_that_the_program_has_changed_resumes_with_the_same_bits(me):
    def run(name, value, resume=None):
        model = sharded(me, model_of(me).bfloat16().requires_grad_(False))
        for layer in model.model.layers:
            layer.mlp.experts.float().requires_grad_()
        model.register_buffer("added", torch.tensor([value]))
        options = {"save_strategy": "steps", "save_steps": 2, "max_steps": 3, "learning_rate": 1e-5}
        return train(trainer_of(me, model, name, **options), resume).after

    with job(me):
        wanted = run("first", 1.0)
        got = run("second", 2.0, str(Path(me.folder, "first", "checkpoint-2")))
    assert_close(got, wanted, rtol=0, atol=0)


@on_ranks(2, worlds=CPU)
def test_saving_may_call_itself_as_it_does_to_push(me):
    with job(me):
        trainer = trainer_of(me, sharded(me, model_of(me)))
        trainer.args.push_to_hub = True
        trainer.push_to_hub = lambda **_: trainer.save_model(_internal_call=True)
        trainer.save_model()
    saved = model_of(me, seed=1).from_pretrained(trainer.args.output_dir)
    assert_close(saved.state_dict(), model_of(me).state_dict(), rtol=0, atol=0)


@on_ranks(2, worlds=CPU)
def test_what_trainer_cannot_do_is_refused_at_once(me):
    from torch.distributed.fsdp import fully_shard

    with job(me):
        model = sharded(me, model_of(me))
        with raises("save_on_each_node", "shared folder"):
            trainer_of(me, model, save_on_each_node=True)
        with raises("adafactor", "AdamW"):
            trainer_of(me, model, optim="adafactor")
        with raises("fsdp", 'ep_implementation="ferry"'):
            trainer_of(me, model, fsdp=True)
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        fully_shard(model, mesh=mesh, ignored_params=set(moe.expert_parameters(model)))
        with raises("fully_shard", 'ep_implementation="ferry"'):
            trainer_of(me, model)
