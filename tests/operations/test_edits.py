"""An edit in place gives the result that the calls' order implies, or an error."""

import contextlib

import numpy as np
import pytest
from ferry_ep import UsageError
from support.failures import raises, sticks
from support.gradients import ROUTES, on_route
from support.steps import Step, round_trip
from support.worlds import EACH_DEVICE, ONE_CUDA, TORCH, on_ranks

CHANGED = "changed in place"
either_schedule = pytest.mark.parametrize("tokens", [128, 129])


def wipe(*tensors):
    for tensor in tensors:
        tensor[...] = 0


def as_view(me, tensor):
    """The same values, in the first half of a larger tensor."""
    return me.torch.cat([tensor, tensor])[: len(tensor)]


def uncounted(me, kind):
    """A context, and a function that gives a tensor whose own edits nobody counts."""
    if kind == "inference":
        return me.torch.inference_mode(), lambda tensor: tensor.clone()
    if kind == "view":
        return contextlib.nullcontext(), lambda tensor: as_view(me, tensor)
    return contextlib.nullcontext(), lambda array: array


def edit_what_nobody_counts(me, kind, tokens, begin):
    ep = me.communicator(4, reduction="exact")
    for layout in ("expert", "masked"):
        step = Step(me, ep, tokens=tokens, layout=layout, scales=(2, "float32"))
        mode, make = uncounted(me, kind)
        with mode:
            routing = step.dispatch_args()
            routing["x"] = tuple(map(make, routing["x"]))
            pending = getattr(ep, f"dispatch_{begin}")(**routing)
            wipe(*routing["x"])
            got = pending.wait()
            step.verify_dispatch(got)

            sums = step.combine_args()
            sums |= {name: routing[name] for name in ("topk_idx", "topk_weights")}
            inputs = {name: make(sums[name]) for name in ("x", "topk_idx", "topk_weights")}
            pending = getattr(ep, f"combine_{begin}")(plan=got.plan, **sums | inputs)
            wipe(*inputs.values())
            step.verify_combine(pending.wait())


@either_schedule
@on_ranks(2, worlds=("threads",))
def test_an_array_may_change_between_the_halves(me, tokens):
    edit_what_nobody_counts(me, "array", tokens, "send")


@either_schedule
@pytest.mark.parametrize("kind", ["inference", "view"])
@on_ranks(2, worlds=TORCH)
def test_so_may_a_tensor_whose_edits_torch_does_not_count(me, kind, tokens):
    edit_what_nobody_counts(me, kind, tokens, "send")


@pytest.mark.parametrize("kind", ["inference", "view"])
@on_ranks(2, worlds=ONE_CUDA)
def test_and_it_may_beside_the_communication_stream(me, kind):
    with me.torch.cuda.stream(me.torch.cuda.Stream()):
        edit_what_nobody_counts(me, kind, 200, "async")


def fails_everywhere(me, ep, finish):
    """Rank 1 has made the edit. Its peers may have finished, and then hear of it in `check`."""
    with raises("rank 1", CHANGED) if me.rank == 1 else contextlib.suppress(UsageError):
        finish()
    with raises("rank 1", CHANGED):
        ep.check()
    round_trip(me, ep)


@either_schedule
@on_ranks(2, worlds=TORCH)
def test_a_dispatchs_inputs_may_change_in_any_way(me, tokens):
    ep = me.communicator(4)
    step = Step(me, ep, tokens=tokens)
    args = step.dispatch_args()
    args["x"] = args["x"].clone()  # A storage from NumPy cannot be resized.
    pending = ep.dispatch_send(**args)
    wipe(args["x"].data, args["topk_idx"], args["topk_weights"])
    args["x"].untyped_storage().resize_(0)
    got = pending.wait()
    step.verify_dispatch(got)
    step.combine(got.plan)


@either_schedule
@on_ranks(2, worlds=TORCH)
def test_a_counted_edit_between_a_combines_halves_is_an_error(me, tokens):
    ep = me.communicator(4)
    step = Step(me, ep, tokens=tokens, in_heap=False, out=True, biases=1)
    plan = step.dispatch().plan
    for edit in (
        lambda args: args["x"].zero_(),
        lambda args: args["x"].untyped_storage().resize_(0),
        lambda args: args["out"].resize_(100_000),
        lambda args: args["bias"].set_(args["bias"].clone()),
    ):
        args = step.combine_args()
        args |= {name: args[name].clone() for name in ("x", "out")}
        pending = ep.combine_send(plan=plan, **args)
        if me.rank == 1:
            edit(args)
        fails_everywhere(me, ep, pending.wait)


@on_ranks(2, worlds=TORCH)
def test_a_lent_input_is_watched_until_its_release_even_in_inference_mode(me):
    ep = me.communicator(4)
    with me.torch.inference_mode():
        step = Step(me, ep, in_heap=True)
        plan, sums = step.dispatch().plan, step.combine_args()
        used = ep.info.heap_used
        pending = ep.combine_send(plan=plan, **sums)
        assert ep.info.heap_used == used, "the input was copied"
        pending.wait(keep_input=True)
        me.barrier()
        if me.rank == 1:
            sums["x"].zero_()
        fails_everywhere(me, ep, pending.release)


@on_ranks(2, worlds=ONE_CUDA)
def test_a_counted_edit_beside_the_communication_stream_is_an_error(me):
    ep = me.communicator(4)
    args = Step(me, ep, capacity="worst").dispatch_args()
    pending = ep.dispatch_async(**args)
    if me.rank == 1:
        args["topk_weights"].mul_(2)
    fails_everywhere(me, ep, pending.wait)


@on_ranks(2, worlds=TORCH)
def test_the_rest_of_a_buffer_may_change_and_the_guard_may_be_waived(me):
    ep = me.communicator(4)
    step = Step(me, ep, tokens=200, in_heap=False)
    plan, args = step.dispatch().plan, step.combine_args()
    buffer = me.torch.stack([args["x"], args["x"]])
    pending = ep.combine_send(buffer[0], plan)
    buffer[1].zero_()
    step.verify_combine(pending.wait())
    pending = ep.combine_send(args["x"], plan, guard=False)
    args["x"].mul_(1)
    step.verify_combine(pending.wait())


def edit_the_weights(me, ep, make=lambda args: args):
    step = Step(me, ep, capacity="loose", in_heap=False)
    for which in range(3):
        first = ep.dispatch(**make(step.dispatch_args()))
        again = [ep.dispatch(step.dispatch_args()["x"], plan=first.plan) for _ in range(2)]
        step.combine(first.plan)
        if me.rank == 1:
            [first, *again][which].weights[...] *= 2
        with sticks(me, ep, "rank 1", "weights", CHANGED, "weighted=False"):
            ep.combine(plan=first.plan, **step.combine_args())
        Step(me, ep, like=step, weighted=False, in_heap=False).combine(first.plan)


@on_ranks(2, worlds=EACH_DEVICE)
def test_combine_refuses_to_ignore_an_edit_to_the_weights(me):
    edit_the_weights(me, me.communicator(4))


@pytest.mark.parametrize("mode", ["inference", "gradients"])
@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2, worlds=("cpu",))
def test_that_holds_in_every_mode(me, route, mode):
    def learning(args):
        return args | {"topk_weights": args["topk_weights"].requires_grad_(mode == "gradients")}

    with on_route(me, route) as communicator, me.torch.inference_mode(mode == "inference"):
        edit_the_weights(me, communicator(4), learning)


@pytest.mark.one_node("the compiler sees the same operators across nodes")
@pytest.mark.parametrize("graph_break", [None, "before", "after"])
@on_ranks(1, worlds=("cpu",))
def test_and_in_compiled_code(me, graph_break):
    torch, ep = me.torch, me.communicator(4, timeout=120)
    args = Step(me, ep, capacity="worst").dispatch_args()

    def layer(edits):
        got = ep.dispatch(**args)
        if graph_break == "before":
            torch._dynamo.graph_break()
        if edits:
            got.weights.mul_(2)
        if graph_break == "after":
            torch._dynamo.graph_break()
        return ep.combine(got.x, got.plan)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager")
    assert torch.equal(compiled(False), layer(False))
    with raises(CHANGED, kind=RuntimeError):
        compiled(True)
    if graph_break is None:  # A GPU with a capacity compares no values, so the trace must see it.
        torch.compiler.reset()
        with raises(CHANGED, kind=RuntimeError):
            torch.compile(layer, backend=lambda *_: pytest.fail("the trace has ended"))(True)
    with torch.inference_mode():
        got = torch.compile(lambda: ep.dispatch(**args), backend="aot_eager")()
        ep.combine(got.x, got.plan)
        got.weights.mul_(2)
        with raises(CHANGED):
            ep.combine(got.x, got.plan)


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2, worlds=TORCH)
def test_autograd_sees_that_out_has_been_overwritten(me, route, halves):
    with on_route(me, route) as communicator:
        ep = communicator(4)
        step = Step(me, ep, out=True, in_heap=False)
        plan, sums = step.dispatch().plan, step.combine_args()
        pending = ep.combine_send(plan=plan, **sums) if halves else None
        loss = (me.torch.ones_like(sums["out"], requires_grad=True) * sums["out"]).sum()
        step.verify_combine(pending.wait() if halves else ep.combine(plan=plan, **sums))
        with raises("modified by an inplace operation", kind=RuntimeError):
            loss.backward()


@on_ranks(2, worlds=("threads",))
def test_a_masked_array_is_refused(me):
    ep = me.communicator(4)
    args = Step(me, ep).dispatch_args()
    with raises("masked array"):
        ep.dispatch(**args | {"topk_idx": np.ma.masked_equal(args["topk_idx"], 1)})
