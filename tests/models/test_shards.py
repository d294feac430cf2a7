"""A state dict says which of its tensors are shards, so no tool takes one for the whole."""

import copy
import io
from pathlib import Path

import ferry_ep.torch as moe
import pytest
import torch
from small_layers import alone
from small_models import needs
from support.deepep import gloo
from support.failures import raises
from support.worlds import TORCH, on_ranks
from torch.testing import assert_close
from trained_states import EXPERTS, advance, training

CPU = ("cpu",)


def assert_same(got, wanted):
    assert_close(list(got.parameters()), list(wanted.parameters()), rtol=0, atol=0)


@needs("safetensors")
@on_ranks(2, worlds=CPU)
def test_no_writer_takes_one_ranks_part_for_the_whole(me):
    import numpy as np
    import safetensors.torch

    model, optimizer = training(me.communicator(EXPERTS), seed=0, steps=1, lr=0.1)
    on_host = {key: value.detach().cpu().half() for key, value in model.state_dict().items()}
    for write in (
        lambda: torch.save(model.state_dict(), io.BytesIO()),
        lambda: torch.save(optimizer.state_dict(), io.BytesIO()),
        lambda: torch.save(copy.deepcopy(on_host), io.BytesIO()),
        lambda: safetensors.torch.save(on_host),
        lambda: np.savez(io.BytesIO(), **on_host),
        lambda: on_host["0.experts.down_proj"].sum(),
        lambda: on_host["0.experts.down_proj"][0],
        lambda: torch.zeros(EXPERTS, 8, 4).copy_(on_host["0.experts.down_proj"]),
    ):
        with raises("of the 5 experts", "save_checkpoint", "gather_state_dict"):
            write()


@pytest.mark.parametrize("way", ["save", "async_save"])
@on_ranks(3, worlds=TORCH)
def test_torchs_own_distributed_checkpoint_keeps_every_expert(me, way):
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    ep, folder = me.communicator(EXPERTS), Path(me.folder, "checkpoint")
    with gloo(me):
        pending = getattr(dcp, way)(state_of(training(ep, 1, 2, 0.1)), checkpoint_id=folder)
        if way == "async_save":
            pending.result()
    for other in (ep, alone(me, EXPERTS)):
        wanted, got = training(other, 1, 2, 0.1), training(other, 2, 0, 0.5)
        dcp.load(state := state_of(got), checkpoint_id=folder, no_dist=True)
        set_state_dict(*got, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        advance(*got)
        advance(*wanted)
        assert_close(list(got[0].parameters()), list(wanted[0].parameters()))


@pytest.mark.parametrize("source", ["whole", "own", "own_file"])
@on_ranks(2, worlds=CPU)
def test_load_state_dict_takes_the_whole_state_or_this_ranks(me, source):
    ep = me.communicator(EXPERTS)
    wanted, got = training(ep, 1, 2, 0.1), training(ep, 2, 0, 0.5)
    saved = training(alone(me, EXPERTS) if source == "whole" else ep, 1, 2, 0.1)
    for target, origin in zip(got, saved, strict=True):
        state = origin.state_dict()
        if source == "own_file":
            torch.save(moe.local_state(state), file := io.BytesIO())
            state = torch.load(io.BytesIO(file.getvalue()))
        target.load_state_dict(state)
    if source == "own_file":
        assert isinstance(got[1].state_dict()["state"][0]["exp_avg"], moe.Shard)
    advance(*got)
    advance(*wanted)
    assert_close(list(got[0].parameters()), list(wanted[0].parameters()))


@on_ranks(2, worlds=CPU)
def test_rank_0s_own_state_does_not_pass_on_every_rank(me):
    model, _ = training(me.communicator(4), seed=0, steps=0, lr=0.1)
    model(x := torch.ones(3, 8))
    own = {key: value.numpy() for key, value in moe.local_state(model.state_dict()).items()}
    model.load_state_dict({key: torch.tensor(value) for key, value in me.gather(own)[0].items()})
    with raises("have the same experts", "load_checkpoint"):
        model(x)

    whole, _ = training(alone(me, 4), seed=0, steps=0, lr=0.1)
    with raises("this rank holds range"):
        whole.load_state_dict(model.state_dict())


@on_ranks(2, worlds=CPU)
def test_state_dicts_can_be_averaged(me):
    ep = me.communicator(EXPERTS)
    mean, other, wanted = (training(ep, seed, 0, 0.1)[0] for seed in (0, 1, 0))
    for ours, theirs in zip(wanted.parameters(), other.parameters(), strict=True):
        ours.detach().mul_(0.5).add_(theirs.detach() / 2)
    halves = {key: value / 2 for key, value in other.state_dict().items()}
    for key, value in mean.state_dict().items():
        value.mul_(0.5).add_(halves[key])
    assert_same(mean, wanted)
