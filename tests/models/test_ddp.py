"""DistributedDataParallel never copies or averages sharded experts, however they are wrapped."""

import ferry_ep
import ferry_ep.torch as moe
import pytest
import torch
from small_layers import alone, make_layer, tokens_of
from support.deepep import gloo
from support.worlds import on_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def checkpointed_within(layer):
    wrappers.apply_activation_checkpointing(layer, check_fn=lambda part: part is layer.experts)
    return layer


WRAPPERS = {
    "none": lambda layer: layer,
    "own": nn.Sequential,
    "checkpointed": wrappers.checkpoint_wrapper,
    "checkpointed_within": checkpointed_within,
    "compiled": lambda layer: torch.compile(layer, backend="eager"),
}


def assert_trains_as_without_ddp(me, layer, wrap):
    plain = make_layer(layer.experts.ep)
    with gloo(me):
        for model, dense in ((plain, True), (DistributedDataParallel(wrap(layer)), False)):
            model(tokens_of(me.rank, 6, me)).square().sum().backward()
            moe.reduce_gradients(model, dense=dense)
    for got, wanted in zip(layer.parameters(), plain.parameters(), strict=True):
        assert torch.equal(got, wanted)
        assert_close(got.grad, wanted.grad)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(2, worlds=("cpu",))
def test_the_experts_stay_hidden_under_a_later_wrapper(me, wrapper):
    layer = make_layer(me.communicator(8))
    moe.hide_experts_from_ddp(layer)
    assert_trains_as_without_ddp(me, layer, WRAPPERS[wrapper])


@on_ranks(2, worlds=("cpu",))
def test_torchs_own_list_hides_them_too(me):
    layer = make_layer(me.communicator(8))
    names = ["experts.gate_up_proj", "experts.down_proj"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, names)
    assert_trains_as_without_ddp(me, layer, wrappers.checkpoint_wrapper)


@on_ranks(2, worlds=("cpu",))
def test_experts_that_are_not_hidden_are_refused_and_kept(me):
    layer = make_layer(me.communicator(8))
    before = layer.experts.down_proj.clone()
    with gloo(me):
        with pytest.raises(ferry_ep.UsageError, match=r"experts.gate_up_proj differs.*hide_exp"):
            DistributedDataParallel(layer)
        moe.hide_experts_from_ddp(layer)
        with pytest.raises(ferry_ep.UsageError, match="nothing to reduce"):
            DistributedDataParallel(layer.experts)
    assert torch.equal(layer.experts.down_proj, before)


@on_ranks(2, worlds=("cpu",))
def test_experts_that_are_not_sharded_are_averaged_like_the_rest(me):
    layer, whole = (make_layer(alone(me, 8)) for _ in range(2))
    for rank in range(me.size):
        (whole(tokens_of(rank, 6, me)).square().sum() / me.size).backward()
    with gloo(me):
        wrapped = DistributedDataParallel(layer)
        wrapped(tokens_of(me.rank, 6, me)).square().sum().backward()
    assert_close(layer.experts.down_proj.grad, whole.experts.down_proj.grad)
