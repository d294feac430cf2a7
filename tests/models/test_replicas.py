"""A loop or a tool that takes the experts for replicas is stopped. A loop that knows goes on."""

import copy
import io

import ferry_ep
import ferry_ep.torch as moe
import pytest
import torch
from jobs import job
from small_layers import make_layer, tokens_of
from small_models import needs
from support.deepep import gloo
from support.failures import assert_says, raises
from support.worlds import TORCH, on_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

CPU = ("cpu",)


def backward(me, model):
    model(tokens_of(me.rank, 6, me)).square().sum().backward()


def under_ddp(layer):
    moe.hide_experts_from_ddp(layer)
    return DistributedDataParallel(layer)


@pytest.mark.parametrize(
    "way", ["eager", "compiled", "copied", "converted", "scaled", "closure", "watched"]
)
@on_ranks(2, worlds=CPU)
def test_ddp_without_reduce_gradients_does_not_step(me, way):
    layer = make_layer(me.communicator(8))
    layer = copy.deepcopy(layer) if way == "copied" else layer
    if way == "converted":
        state = layer.state_dict()
        layer.to("meta").to_empty(device="cpu").load_state_dict(state)
    before = [parameter.clone() for parameter in layer.parameters()]
    scaler = torch.amp.GradScaler("cpu", init_scale=2, enabled=way == "scaled")
    with gloo(me):
        model = under_ddp(layer)
        model = model if way == "eager" else torch.compile(model, backend="eager")
        optimizer = torch.optim.AdamW(layer.parameters())
        if way == "compiled":
            optimizer.step = torch.compile(optimizer.step, backend="eager")
        for parameter in layer.parameters() if way == "watched" else ():
            parameter.register_hook(lambda _: None)

        def closure():
            scaler.scale(model(tokens_of(me.rank, 6, me)).square().sum()).backward()

        options = {"closure": closure} if way == "closure" else closure() or {}
        with raises("still sums over 2 ranks", r"reduce_gradients\(model, dense=False\)"):
            scaler.step(optimizer, **options)
    assert_close(list(layer.parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["in_place", "data", "assigned", "hook"])
@on_ranks(2, worlds=TORCH)
def test_a_reduction_and_a_norm_of_ones_own_still_work(me, way):
    ep = me.communicator(8)
    layer, wanted = make_layer(ep), make_layer(ep)
    experts = moe.expert_parameters(layer)
    with gloo(me) as dist:
        backward(me, wanted)
        moe.reduce_gradients(wanted)
        norm = moe.clip_grad_norm_(wanted, 0.5)

        for weight in experts if way == "hook" else ():
            weight.register_hook(lambda gradient: gradient / 2)
        backward(me, model := under_ddp(layer))
        for weight in experts:
            if way == "in_place":
                weight.grad /= 2
            elif way == "data":
                weight.grad.data.mul_(0.5)
            elif way == "assigned":
                weight.grad = weight.grad / 2
        squares = torch.nn.utils.get_total_norm([weight.grad for weight in experts]) ** 2
        dist.all_reduce(squares.view(1))
        total = (squares + sum(p.grad.norm() ** 2 for p in moe.dense_parameters(layer))).sqrt()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.5, total)
    assert_close(total, norm)
    assert f"{total:.2f}" == f"{norm:.2f}"
    torch.save([experts[0].grad, total], file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), [experts[0].grad, total])
    for each in (layer, wanted):
        torch.optim.SGD(each.parameters(), lr=1).step()
    assert_close(list(layer.parameters()), list(wanted.parameters()))


@pytest.mark.parametrize("foreach", [False, True])
@on_ranks(2, worlds=TORCH)
def test_torchs_clipping_is_refused_even_where_it_would_not_yet_clip(me, foreach):
    layer = make_layer(me.communicator(8))
    backward(me, layer)
    with gloo(me):
        moe.reduce_gradients(layer)
    for parameters in (layer.parameters(), moe.expert_parameters(layer)):
        with raises("only this rank's experts", r"ferry_ep\.torch\.clip_grad_norm_"):
            torch.nn.utils.clip_grad_norm_(parameters, 1e9, foreach=foreach)


@on_ranks(2, worlds=CPU)
def test_a_clipping_that_cannot_be_seen_is_found_by_the_drift(me):
    layer = make_layer(me.communicator(8))
    optimizer = torch.optim.SGD(layer.parameters())
    with gloo(me):
        backward(me, layer)
        moe.reduce_gradients(layer)
        norm = sum(parameter.grad.norm().item() ** 2 for parameter in layer.parameters()) ** 0.5
        for parameter in layer.parameters():
            parameter.grad /= norm
        optimizer.step()
        with raises("started alike", "clip_grad_norm_"):
            moe.reduce_gradients(layer)


@on_ranks(2, worlds=CPU)
def test_a_run_that_is_nan_is_not_blamed_on_a_tool(me):
    layer = make_layer(me.communicator(8))
    (layer(tokens_of(me.rank, 32, me)) * torch.nan).sum().backward()
    torch.optim.SGD(layer.parameters()).step()
    me.barrier()
    assert layer.experts(torch.ones(1, 64), torch.tensor([[0, 7]]), torch.ones(1, 2)).isnan().all()


@on_ranks(2, worlds=CPU)
def test_a_functional_call_takes_other_weights(me):
    layer, x = make_layer(me.communicator(8)), tokens_of(me.rank, 6, me)
    weights = {name: parameter * 1 for name, parameter in layer.named_parameters()}
    assert torch.equal(torch.func.functional_call(layer, weights, x), layer(x))


@needs("accelerate")
@on_ranks(2, worlds=CPU)
def test_a_loop_on_accelerate_is_told_the_two_calls_that_it_lacks(me):
    import accelerate

    ep = me.communicator(8)
    layer, wanted = make_layer(ep), make_layer(ep)
    moe.hide_experts_from_ddp(layer)
    with job(me):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = accelerate.Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=1))
        backward(me, model)
        with raises("clip_grad_norm_"):
            accelerator.clip_grad_norm_(model.parameters(), 1)
        with raises("reduce_gradients"):
            optimizer.step()
        with raises("save_checkpoint"):
            accelerator.save_state(me.folder)
        backward(me, wanted)
        for each, stepper in (
            (model, optimizer),
            (wanted, torch.optim.SGD(wanted.parameters(), 1)),
        ):
            moe.reduce_gradients(each, dense=each is wanted)
            moe.clip_grad_norm_(each, 1)
            stepper.step()
    assert_close(list(layer.parameters()), list(wanted.parameters()))


@on_ranks(2, worlds=CPU)
def test_gradients_that_were_averaged_over_other_experts_stop_the_job(me):
    layer, error = make_layer(me.communicator(8)), None
    backward(me, layer)
    with gloo(me) as dist:
        for parameter in layer.parameters():
            dist.all_reduce(parameter.grad)
    for turn in range(me.size):
        me.barrier()
        try:
            if turn == me.rank:
                torch.optim.SGD(layer.parameters()).step()
        except ferry_ep.UsageError as caught:
            error = str(caught)
    assert_says(me.gather(error)[1], ["equal those of rank 0", "dense_parameters"])


@pytest.mark.parametrize("experts", [2, 8])
@on_ranks(2, worlds=TORCH)
def test_a_broadcast_of_every_parameter_is_found_at_the_first_pass(me, experts):
    """DeepSpeed, Horovod and loops written by hand begin so."""
    layer = make_layer(me.communicator(experts))
    with torch.no_grad():
        layer(tokens_of(me.rank, 6, me))
    with gloo(me) as dist:
        for parameter in layer.parameters():
            dist.broadcast(parameter.data, 0)
    with raises("have the same experts", "out of broadcasts"):
        backward(me, layer)


@pytest.mark.parametrize("experts", [2, 8])
@on_ranks(2, worlds=CPU)
def test_experts_that_start_equal_by_design_are_trained(me, experts):
    layer = make_layer(me.communicator(experts))
    torch.manual_seed(1)
    upcycled = {
        key: torch.randn(value.shape[1:]).expand(value.shape) / 8
        for key, value in layer.experts.state_dict().items()
    }
    layer.experts.load_state_dict(upcycled)
    optimizer = torch.optim.SGD(layer.bfloat16().float().parameters(), lr=0.1)
    with gloo(me):
        for _ in range(2):
            optimizer.zero_grad()
            backward(me, layer)
            moe.reduce_gradients(layer)
            optimizer.step()
    assert len(set(me.gather(layer.experts.down_proj.sum().item()))) == 2


@on_ranks(2, worlds=CPU)
def test_an_optimizer_that_shares_out_its_parameters_is_refused(me):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    layer = make_layer(me.communicator(8))
    backward(me, layer)
    with gloo(me):
        moe.reduce_gradients(layer)
        with raises("ZeroRedundancyOptimizer", "dense_parameters"):
            ZeroRedundancyOptimizer(layer.parameters(), torch.optim.SGD).step()


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(3, worlds=TORCH)
def test_one_ranks_overflow_skips_the_step_on_all(me, fused):
    """The last rank holds no expert."""
    layer = make_layer(me.communicator(4))
    optimizer = torch.optim.AdamW(layer.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(torch.device(me.device).type, init_scale=8)
    with gloo(me):
        for overflows in (True, False):
            before = layer.shared.weight.clone()
            optimizer.zero_grad()
            scaler.scale(layer(tokens_of(me.rank, 6, me)).square().sum()).backward()
            if overflows and me.rank == 1:
                layer.experts.down_proj.grad[0, 0, 0] = torch.inf
            moe.reduce_gradients(layer)
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(layer.shared.weight, before) == overflows
            assert scaler.get_scale() == 4


@on_ranks(2, worlds=CPU)
def test_gradients_are_not_reduced_twice(me):
    layer = make_layer(me.communicator(8))
    with gloo(me):
        for _ in range(2):
            layer.zero_grad(set_to_none=False)
            backward(me, layer)
            moe.reduce_gradients(layer)
        once = [parameter.grad.clone() for parameter in layer.parameters()]
        moe.reduce_gradients(layer)
        assert_close([parameter.grad for parameter in layer.parameters()], once)
        for parameter in moe.expert_parameters(layer):
            parameter.grad.data = torch.full_like(parameter, 2)
        moe.reduce_gradients(layer)
        assert (layer.experts.down_proj.grad == 1).all()
        backward(me, layer)
        with raises("already reduced", "after the last backward"):
            moe.reduce_gradients(layer)


@on_ranks(2, worlds=CPU)
def test_a_compiled_optimizer_steps(me):
    ep = me.communicator(8)
    layer, wanted = make_layer(ep), make_layer(ep)
    compiled = torch.compile(torch.optim.AdamW(layer.parameters()).step, backend="eager")
    with gloo(me):
        for model, step in (
            (layer, compiled),
            (wanted, torch.optim.AdamW(wanted.parameters()).step),
        ):
            for _ in range(2):
                model.zero_grad(set_to_none=False)
                backward(me, model)
                moe.reduce_gradients(model)
                step()
    assert_close(list(layer.parameters()), list(wanted.parameters()))
