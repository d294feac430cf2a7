"""torch.compile, and CUDA graphs of both passes."""

import functools

import pytest
from support.deepep import v1_buffer
from support.failures import raises
from support.gradients import ROUTES, Model, on_route
from support.graphs import capture
from support.steps import LAYOUTS, Step
from support.worlds import ONE_CUDA, TORCH, on_ranks

pytestmark = pytest.mark.one_node("the compiler sees the same operators across nodes")


def compiled(me, function, **options):
    """Inductor takes long to build its first kernels, so most tests stop before it."""
    me.torch.compiler.reset()
    return me.torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


@pytest.mark.parametrize("capacity", [None, 400])
@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2, worlds=TORCH)
def test_one_graph_serves_any_number_of_tokens(me, route, capacity):
    from torch._dynamo.testing import CompileCounterWithBackend

    with on_route(me, route) as communicator:
        model = Model(me, communicator(4, timeout=120))
        counter = CompileCounterWithBackend("aot_eager")
        layer = compiled(
            me, functools.partial(model, capacity=capacity), backend=counter, dynamic=True
        )
        for tokens in (9, 17, 5, 40):
            model.verify(layer, tokens + me.rank)
        assert counter.frame_count == 1
        model.verify(layer, 6 * me.rank)


@pytest.mark.parametrize("capacity", [None, 200])
@on_ranks(2, worlds=TORCH)
def test_checkpointing_within_a_compiled_graph(me, capacity):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    model = Model(me, me.communicator(4, timeout=120))
    layer = functools.partial(model, capacity=capacity)
    selective = functools.partial(
        create_selective_checkpoint_contexts, [me.torch.ops.aten.mm.default]
    )
    for options in ({}, {"context_fn": selective}):
        wrapped = functools.partial(checkpoint, layer, use_reentrant=False, **options)
        model.verify(wrapped, 10)
        model.verify(compiled(me, lambda *args, wrapped=wrapped: wrapped(*args)), 10)


@on_ranks(2, worlds=("cpu",))
def test_an_eager_checkpoints_policy_decides_on_the_operators(me):
    from torch.utils import checkpoint

    model, asked = Model(me, me.communicator(4)), set()

    def policy(context, operator, *args, **options):
        asked.add(str(operator))
        return checkpoint.CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    options = {"use_reentrant": False, "context_fn": contexts}
    model.verify(functools.partial(checkpoint.checkpoint, model, **options), 10)
    assert {"ferry.dispatch.default", "ferry.combine.default"} <= asked


def two_batches(model, capacity):
    """Two layers that share no tensor, which a compiler could reorder but for their effect."""

    def layer(x, ids, weights):
        parts = [
            model(x[s], ids[s], weights[s], capacity=capacity) for s in (slice(4), slice(4, None))
        ]
        return model.me.torch.cat(parts)

    return layer


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [None, 200])
@on_ranks(2, worlds=TORCH)
def test_inductor(me, capacity):
    from torch.utils.checkpoint import checkpoint

    model = Model(me, me.communicator(4, timeout=300))
    both = two_batches(model, capacity)
    layer = compiled(
        me, lambda *a: checkpoint(both, *a, use_reentrant=False), backend="inductor", dynamic=True
    )
    for tokens in (9, 30, 14):
        model.verify(layer, tokens + me.rank)


@on_ranks(2, worlds=TORCH)
def test_a_dispatch_whose_result_is_unused_is_kept(me):
    """Its peers may be using theirs."""
    ep = me.communicator(4, timeout=120)
    step = Step(me, ep, capacity="worst")
    args = step.dispatch_args()

    def wasteful(x):
        ep.dispatch(**args | {"x": x})
        return x

    if me.rank == 0:
        compiled(me, wasteful)(args["x"])
    else:
        step.dispatch()


@on_ranks(2, worlds=("cpu",), fresh={})
def test_a_torch_that_cannot_order_operators_runs_them_outside_the_graph(me):
    from torch._dynamo.testing import EagerAndRecordGraphs
    from torch._higher_order_ops import effects

    model, recorder = Model(me, me.communicator(4, timeout=120)), EagerAndRecordGraphs()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(effects, "_register_effectful_op")
        with pytest.warns(UserWarning, match="breaks the graph"):
            model.verify(model, 10)
    model.verify(compiled(me, two_batches(model, 200), backend=recorder, fullgraph=False), 10)
    assert recorder.graphs
    assert not any("ops.ferry" in graph.code for graph in recorder.graphs)
    with raises("keep collectives in order", kind=me.torch._dynamo.exc.Unsupported):
        model.verify(compiled(me, model), 10)


@on_ranks(2, worlds=TORCH)
def test_the_fake_kernels_give_what_the_real_ones_do(me):
    from torch._subclasses import FakeTensorMode
    from torch.utils._pytree import tree_map_only

    def outline(got):
        parts = (got.x, got.counts, got.weights, got.topk_idx, got.plan.tables)
        return tree_map_only(
            torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype, t.device), parts
        )

    torch, ep = me.torch, me.communicator(5)
    formats = [{}, {"quantize": "fp8_ue8m0"}, {"quantize": "fp8"}, {"scales": (3, "uint8")}]
    formats += [{"quantize": "nvfp4"}, {"quantize": "mxfp8"}]
    scale_layouts = ("row", "column", "swizzled")
    for layout in LAYOUTS:
        for index, case in enumerate(formats):
            case = case | {"scale_layout": scale_layouts[index // 2], "index": "int32"}
            args = Step(me, ep, layout=layout, capacity="loose", hidden=640, **case).dispatch_args()
            args["topk_weights"].requires_grad_()
            with FakeTensorMode() as mode:
                fake = ep.dispatch(**tree_map_only(torch.Tensor, mode.from_tensor, args))
            assert outline(fake) == outline(ep.dispatch(**args))


@pytest.mark.parametrize(("quantize", "scale_layout"), [("fp8", "row"), ("nvfp4", "swizzled")])
@on_ranks(2, worlds=TORCH)
def test_compiled_inference_with_quantised_rows(me, quantize, scale_layout):
    ep = me.communicator(4, timeout=120)
    form = {"quantize": quantize, "scale_layout": scale_layout}
    step = Step(me, ep, layout="masked", capacity=64, hidden=256, out=True, **form)

    def layer(sending, summing):
        got = ep.dispatch(**sending)
        return got, ep.combine(plan=got.plan, **summing)

    with me.torch.no_grad():
        got, y = compiled(me, layer)(step.dispatch_args(), step.combine_args())
    step.verify_dispatch(got)
    step.verify_combine(y)
    step.combine(got.plan)


@pytest.mark.parametrize("tokens", [8, 4096])
@pytest.mark.parametrize("compiles", [False, True])
@on_ranks(2, worlds=ONE_CUDA)
def test_a_graph_of_both_passes_replays_with_new_routing(me, tokens, compiles):
    torch, model = me.torch, Model(me, me.communicator(4, timeout=120))
    layer = functools.partial(model, capacity=me.size * tokens * model.topk)
    layer = compiled(me, layer) if compiles else layer
    x, ids, weights, of_y = inputs = model.batch(tokens)

    def step():
        y = layer(x, ids, weights)
        return y.detach(), torch.autograd.grad(y, (x, weights), of_y)

    replay = capture(me, step)
    for _ in range(3):
        batch = model.batch(tokens)
        for static, new in zip(inputs, batch, strict=True):
            static.detach().copy_(new.detach())
        model.compare(*replay(), batch)


@pytest.mark.parametrize("fullgraph", [False, True])
@on_ranks(2, worlds=TORCH)
def test_compiled_code_can_split_by_the_host_counts(me, fullgraph):
    ep = me.communicator(4, timeout=120)
    args = Step(me, ep).dispatch_args()

    def layer():
        got = ep.dispatch(**args)
        first, second = got.x.split(got.host_counts)
        return ep.combine(me.torch.cat([first, -second]), got.plan), got

    (y, got), (want, eager) = compiled(me, layer, fullgraph=fullgraph)(), layer()
    assert me.torch.equal(y, want)
    assert (got.host_counts, got.plan.arrivals) == (eager.host_counts, eager.plan.arrivals)


@on_ranks(2, worlds=TORCH)
def test_what_no_operator_takes_runs_outside_the_graph(me):
    ep, buffer = me.communicator(4, timeout=120), v1_buffer(me, options={"timeout": 120})
    step = Step(me, ep)
    sending, summing = step.dispatch_args(), step.combine_args()
    x, ids = sending["x"], sending["topk_idx"]

    def halves():
        got = ep.dispatch_send(**sending).wait()
        return ep.combine(plan=got.plan, **summing)

    def counts():
        per_rank, _, per_expert, to_ranks, _ = buffer.get_dispatch_layout(ids, 4)
        return buffer.dispatch(x, None, per_rank, None, to_ranks, per_expert)[3]

    step.verify_combine(compiled(me, halves, fullgraph=False)())
    assert compiled(me, counts, fullgraph=False)() == step.route.counts.tolist()
    with raises("rank 1", "dimensions"):
        compiled(me, lambda: ep.dispatch(x, ids[:, 0] if me.rank else ids), fullgraph=False)()


@on_ranks(2, worlds=("cpu",))
def test_compiled_code_can_call_the_other_methods(me):
    ep = me.communicator(4, timeout=120)

    def inquire(x):
        ep.check()
        return x + 1, ep.in_heap(x), ep.info.identity

    x = me.torch.ones(3)
    assert compiled(me, inquire, fullgraph=False)(x)[1:] == (False, ep.info.identity)


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(2, worlds=("cpu",))
def test_the_halves_break_the_graph_on_every_route(me, route):
    with on_route(me, route) as communicator:
        step = Step(me, ep := communicator(4, timeout=120))
        sending, summing = step.dispatch_args(), step.combine_args()

        def halves():
            got = ep.dispatch_send(**sending).wait()
            return ep.combine_send(plan=got.plan, **summing).wait()

        step.verify_combine(compiled(me, halves, fullgraph=False)())
