"""FSDP2 for the dense part, beside Ferry's experts, on a mesh of 2 x 2."""

from pathlib import Path

import ferry_ep
import ferry_ep.torch as moe
import pytest
import torch
from jobs import (
    EPSILON,
    MAX_NORM,
    STEPS,
    Run,
    assert_same_run,
    job,
    model_of,
    sequences,
    sharded,
    whole_state,
)
from lora_targets import adapted
from small_models import needs, prompts
from support.failures import raises
from support.worlds import TORCH, on_ranks
from torch.testing import assert_close

pytestmark = needs("peft")


def mesh_of(me, *shape):
    kind = torch.device(me.device).type
    names = ("replica", "ep")[-len(shape) :]
    return torch.distributed.init_device_mesh(kind, shape, mesh_dim_names=names)


def under_fsdp(me, shape, dense=(4,), targets=None):
    from torch.distributed.fsdp import fully_shard

    model = sharded(me, model_of(me), mesh_of(me, *shape))
    layers, mesh = model.model.layers, mesh_of(me, *dense)
    model = adapted(model, targets)
    for part in (*layers, model):
        fully_shard(part, mesh=mesh, ignored_params=set(moe.expert_parameters(model)))
    return model


def optimizer_of(model):
    """torch's fused and foreach kernels take DTensors or others, but not both at once."""
    groups = [{"params": each(model)} for each in (moe.dense_parameters, moe.expert_parameters)]
    return torch.optim.AdamW(groups, lr=1e-3, eps=EPSILON, foreach=True)


def train(me, model, optimizer, steps=range(STEPS), scaler=None):
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    ours = bool(moe.expert_parameters(model))
    call = model if ours else torch.nn.parallel.DistributedDataParallel(model)
    run = Run([], [], whole_state(model), {})
    for step in steps:
        for tokens in sequences(4, seed=100 * step + me.rank).to(me.device).chunk(2):
            loss = call(tokens, labels=tokens).loss
            scaler.scale(loss / 2).backward()
        if ours:
            moe.reduce_gradients(model)
        scaler.unscale_(optimizer)
        clip = moe.clip_grad_norm_ if ours else torch.nn.utils.clip_grad_norm_
        run.norms.append(clip(model if ours else model.parameters(), MAX_NORM).item())
        run.losses.append(loss.item())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    run.after = whole_state(model)
    return run


@pytest.mark.parametrize(
    ("dense", "targets"), [((4,), None), ((2, 2), None), ((4,), "all-linear")], ids=str
)
@on_ranks(4, worlds=TORCH)
def test_it_matches_ddp(me, dense, targets):
    with job(me):
        whole, model = adapted(model_of(me), targets), under_fsdp(me, (2, 2), dense, targets)
        wanted = train(me, whole, optimizer_of(whole))
        scaler = torch.amp.GradScaler(torch.device(me.device).type)
        got = train(me, model, optimizer_of(model), scaler=scaler)
    assert_same_run(got, wanted, f"FSDP2 on {dense} with EP at 2 x 2, LoRA on {targets}")


@on_ranks(4, worlds=TORCH)
def test_a_resumed_run_equals_the_uninterrupted_one(me):
    def finish(model):
        optimizer = optimizer_of(model)
        moe.load_checkpoint(folder, model, optimizer)
        run = train(me, model, optimizer, range(6, STEPS))
        return Run(first.losses + run.losses, first.norms + run.norms, first.before, run.after)

    folder = Path(me.folder, "checkpoint")
    with job(me):
        model, other = (under_fsdp(me, (2, 2)) for _ in range(2))
        wanted = train(me, other, optimizer_of(other))
        first = train(me, model, optimizer := optimizer_of(model), range(6))
        moe.save_checkpoint(folder, model, optimizer)
        same, wider = finish(under_fsdp(me, (2, 2))), finish(under_fsdp(me, (4,)))
        plain = finish(model_of(me))
    assert (same.losses, same.norms) == (wanted.losses, wanted.norms)
    assert_close(same.after, wanted.after, rtol=0, atol=0)
    if me.rank == 0:
        assert_same_run(wider, wanted, "FSDP2, resumed at another EP size")
        assert_same_run(plain, wanted, "FSDP2, resumed unsharded")


@pytest.mark.parametrize("where", ["experts", "dense"])
@on_ranks(4, worlds=TORCH)
def test_one_ranks_overflow_skips_the_step_on_all(me, where):
    with job(me):
        model = under_fsdp(me, (2, 2))
        weight = moe.expert_parameters(model)[0] if where == "experts" else model.lm_head.weight

        def overflow(parameter):
            local = parameter.grad if where == "experts" else parameter.grad.to_local()
            local[0, 0] = torch.inf

        if me.rank == 3:
            weight.register_post_accumulate_grad_hook(overflow)
        scaler = torch.amp.GradScaler(torch.device(me.device).type, init_scale=8)
        run = train(me, model, optimizer_of(model), range(1), scaler)
    assert scaler.get_scale() == 4
    assert_close(run.after, run.before, rtol=0, atol=0)


@on_ranks(2, worlds=("cpu",))
def test_the_norm_has_the_weights_that_fsdp_has_left_gathered(me):
    tokens = prompts(me.rank, me.device)
    with job(me):
        model = under_fsdp(me, (2,), (2,))
        model(tokens, labels=tokens).loss.backward()
        moe.reduce_gradients(model)
        wanted = moe.clip_grad_norm_(model, torch.inf)
        with torch.no_grad():
            model(tokens)
        assert moe.clip_grad_norm_(model, torch.inf) == wanted


@on_ranks(2, worlds=("cpu",))
def test_generation_keeps_the_ranks_in_step(me):
    tokens, options = prompts(me.rank, me.device), {"max_new_tokens": 2 + 3 * me.rank}
    with job(me):
        model = under_fsdp(me, (2,), (2,)).eval()
        wanted = model_of(me).eval().generate(tokens, **options)
        assert torch.equal(model.generate(tokens, **options), wanted)
        with raises("under FSDP"), moe.uneven_steps(model):
            pass


@on_ranks(2, worlds=("cpu",))
def test_mistakes_are_refused_with_the_remedy(me):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    tokens = prompts(me.rank, me.device)
    with job(me) as dist:
        with raises("Name the one", '"ep"'):
            ferry_ep.Communicator(dist.init_device_mesh("cpu", (1, 2)), 8, "cpu")

        model = sharded(me, model_of(me))
        before = [weight.clone() for weight in moe.expert_parameters(model)]
        with raises("Use fully_shard"):
            FullyShardedDataParallel(sharded(me, model_of(me)), device_id=torch.device("cpu"))
        with raises("ignored_params"):
            fully_shard(model, mesh=mesh_of(me, 2))
        assert_close(moe.expert_parameters(model), before, rtol=0, atol=0)
        with raises("before fully_shard"):
            moe.shard_experts(fully_shard(model_of(me), mesh=mesh_of(me, 2)))

        model = under_fsdp(me, (2,), (2,))
        model(tokens, labels=tokens).loss.backward()
        with raises("still sums over 2 ranks", "reduce_gradients"):
            torch.optim.SGD(moe.expert_parameters(model)).step()
        moe.reduce_gradients(model)
        with raises("ferry_ep.torch.clip_grad_norm_"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9, foreach=False)
