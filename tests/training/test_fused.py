"""The fused layer. On the CPU it has the same host code, dispatch, tiles and epilogues."""

import functools
from concurrent.futures import ThreadPoolExecutor

import ferry_ep
import pytest
from support import tracing
from support.failures import raises, sticks
from support.graphs import capture
from support.layers import CLAMPED, Case, assert_same_bits, communicator, composed, fusing
from support.mishaps import DEAD, on_layouts
from support.worlds import ONE_CUDA, TORCH, on_nodes, on_ranks

EVERY_COPY = (*TORCH, "cuda-vector")
# Wide enough for two slices, of which the last ends with half a tile.
WIDE = 2112


def assert_no_further_off(case, **options):
    expected = case.expected(options.get("activation", "swiglu"))
    fused = case.errors(case.run(**options), expected)
    assert case.ep.info.layer == "fused"
    others = case.errors(case.run(composed(case.ep), **options), expected)
    # The two round alike in places, and then differ by chance alone.
    assert all(fused[name] <= 1.05 * others[name] for name in fused), (fused, others)


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "geglu_tanh", CLAMPED], ids=str)
@on_ranks(2, worlds=TORCH)
def test_it_is_no_further_from_float64_than_the_composed_layer(me, activation):
    case = Case(me, communicator(me), (140, 91), hidden=128, inner=192)
    assert_no_further_off(case, activation=activation)


@pytest.mark.parametrize("reduction", ["fast", "exact"])
@on_ranks(4, worlds=EVERY_COPY)
def test_any_routing_gives_the_right_sums_and_gradients(me, reduction):
    """The last rank has no experts."""
    ep = communicator(me, reduction=reduction)
    Case(me, ep, (140, 9, 70, 33), hidden=WIDE).verify()
    Case(me, ep, (10, 15, 10, 9), hidden=2 * WIDE, biases=False).verify(capacity=150)
    for routing in ("first", "unused", "skewed"):
        Case(me, ep, (70, 9, 12, 20), inner=128, routing=routing).verify()
    for tokens in ((0, 0, 0, 0), (0, 1, 0, 0), (3, 8, 1, 5), (30, 0, 2, 25)):
        Case(me, ep, tokens, hidden=320).verify()
        Case(me, ep, tokens, hidden=320).verify(capacity=200)
    assert ep.info.layer == "fused"
    ep.set_placement([[5, 0], [2, 1], [-1, 4], [3, -1]])
    case = Case(me, ep, (12, 20, 9, 30))
    found, expected = case.run(frozen=("gate_up_bias", "down_bias")), case.expected()
    for name in ("gate_up", "down"):
        expected[name] = me.torch.cat([expected[name], 0 * expected[name][:1]])
    assert max(case.errors(found, expected).values()) < 0.01


@pytest.mark.one_node("it has one rank")
@on_ranks(1, worlds=ONE_CUDA)
def test_large_shapes(me):
    ep = fusing(me, me.communicator(16))
    for tokens, hidden, inner, routing in (
        (65536, 256, 128, "distinct"),
        (3000, 2880, 1472, "skewed"),
        (1500, 7168, 256, "first"),
    ):
        assert_no_further_off(Case(me, ep, (tokens,), hidden, inner, 4, routing))


@pytest.mark.one_node("it has one rank")
@on_ranks(1, worlds=ONE_CUDA)
def test_a_lone_rank_needs_no_sm_that_another_kernel_holds(me):
    """The other kernel is a dispatch whose peer comes only after the layer."""
    ep = fusing(me, me.communicator(8))
    args = Case(me, ep, (900,), hidden=2048, topk=8).arguments()
    wanted, side = ep.experts(**args), [me.torch.cuda.Stream() for _ in range(2)]
    batch = args["x"].detach()[:4], args["topk_idx"][:4]
    with ThreadPoolExecutor(2) as threads:
        make = functools.partial(ferry_ep.Communicator, num_experts=8, device="cuda", heap_bytes=0)
        pair = list(threads.map(make, ferry_ep.thread_group(2)))

    def dispatch(rank):
        with me.torch.cuda.stream(side[rank]):
            return pair[rank].dispatch(*batch, capacity=64).counts

    first = dispatch(0)
    got = ep.experts(**args)
    ep.check()
    second = dispatch(1)
    me.torch.cuda.synchronize()
    assert got.equal(wanted)
    assert int(first.sum() + second.sum()) == 2 * int((batch[1] >= 0).sum())
    for each in pair:
        each.close()


@pytest.mark.parametrize("tokens", [2, 300])
@on_ranks(1, worlds=TORCH)
def test_a_rank_may_have_more_experts_than_a_warp_has_lanes(me, tokens):
    Case(me, communicator(me, 100), (tokens,), routing="skewed").verify()


@on_ranks(2, worlds=TORCH)
def test_frozen_arguments_change_no_other_gradient(me):
    case = Case(me, communicator(me), (20, 13))
    whole = case.verify()
    for frozen in (
        {"x"},
        {"topk_weights", "gate_up"},
        {"gate_up", "down", "gate_up_bias", "down_bias"},
        {"x", "topk_weights"},
        set(case.whole) - {"bias"},
        set(case.whole) - {"down_bias"},
    ):
        wanted = {name: value for name, value in whole.items() if name not in frozen}
        assert_same_bits(me, case.run(frozen=frozen), wanted)


@on_ranks(2, worlds=TORCH)
def test_a_tokens_bits_do_not_depend_on_the_batch(me):
    tokens = 3000 if me.cuda else 90
    case = Case(me, communicator(me), (tokens, tokens), hidden=WIDE if me.cuda else 320)
    by_token = ("y", "x", "topk_weights")
    whole, start = case.verify(), case.own.start
    assert_same_bits(me, case.run(), whole)
    for first, count in ((5, 1), (0, 8), (7, 17), (20, tokens // 2)):
        case.own = slice(start + first, start + first + count)
        found = case.run()
        wanted = {name: whole[name][first : first + count] for name in by_token}
        assert_same_bits(me, {name: found[name] for name in by_token}, wanted)
        with me.torch.no_grad():
            assert case.ep.experts(**case.arguments()).equal(wanted["y"])


@on_ranks(2, 4, 8, worlds=TORCH)
def test_under_exact_the_bits_do_not_depend_on_the_ranks(me):
    each, seed = 600 if me.cuda else 12, me.seed()
    (member,) = ferry_ep.thread_group(1)
    with ferry_ep.Communicator(member, 8, me.device, reduction="exact", heap_bytes=0) as alone:
        whole = Case(me, fusing(me, alone), (each * me.size,), hidden=320, seed=seed).run()
    ep = communicator(me, 8, reduction="exact")
    case = Case(me, ep, (each,) * me.size, hidden=320, seed=seed)
    assert_same_bits(me, case.run(), {name: case.part(name, whole[name]) for name in whole})


@on_nodes("2x2", worlds=TORCH)
def test_it_runs_across_nodes(me):
    assert_no_further_off(Case(me, communicator(me, 8), (60, 5, 41, 30), hidden=128))


@pytest.mark.one_node("only there do the ranks pull their rows")
@on_ranks(3, worlds=EVERY_COPY)
def test_a_token_crosses_once_to_each_rank_and_any_rank_may_decline_to_overlap(me):
    seed, tokens = me.seed(), (50, 21, 34)

    def run(ep, call=None):
        case = Case(me, ep, tokens, hidden=WIDE, seed=seed)
        with me.torch.no_grad():
            return case, (call or ep.experts)(**case.arguments())

    ep = communicator(me)
    case, y = run(ep)
    # A result that is its token's only one on a rank is read in place too.
    arrives = (case.ids // 2 == me.rank).any(1).split(tokens)
    returns = [int(((case.ids[case.own] // 2 == p).sum(1) == 1).sum()) for p in range(3)]
    rows = [0 if p == me.rank else int(arrives[p].sum()) + returns[p] for p in range(3)]
    assert list(ep.link_bytes().read) == [2 * WIDE * count for count in rows]
    whole = case.run()

    without_heap = communicator(me, **({"heap_bytes": 0} if me.rank == 1 else {}))
    assert run(without_heap)[1].equal(y)
    assert_same_bits(me, run(without_heap)[0].run(), whole)
    held = ep.dispatch_send(case.of_y[case.own], case.ids[case.own], capacity=400)
    assert run(ep)[1].equal(y)
    held.wait()
    case.verify(composed(ep) if me.rank == 2 else None)


@pytest.mark.one_node("it has one rank")
@on_ranks(1, worlds=TORCH)
def test_it_saves_the_rows_and_their_gates_and_ups_alone(me):
    case, saved = Case(me, communicator(me), (64,), 128, 192, routing="distinct"), []

    def saved_bytes(**options):
        args = case.arguments(**options)
        saved.clear()
        with me.torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            case.ep.experts(**args)
        given = {value.data_ptr() for value in args.values()}
        return sum(t.nbytes for t in saved if t.is_floating_point() and t.data_ptr() not in given)

    assert saved_bytes() == 64 * 3 * (128 + 2 * 192) * 2
    assert saved_bytes(frozen={"gate_up"}) == 64 * 3 * 2 * 192 * 2


@pytest.mark.one_node("the compiler sees the same operators across nodes")
@on_ranks(2, worlds=TORCH)
def test_it_compiles_and_checkpoints_with_the_same_bits(me):
    from torch.utils.checkpoint import checkpoint

    me.torch.compiler.reset()
    ep = communicator(me)
    checkpointed = functools.partial(checkpoint, ep.experts, use_reentrant=False)
    for call in (ep.experts, lambda **args: checkpointed(**args)):
        compiled = me.torch.compile(call, fullgraph=True, backend="aot_eager")
        for tokens, options in (((17, 12), {"capacity": 90}), ((5, 30), {"activation": CLAMPED})):
            case = Case(me, ep, tokens)
            whole = case.verify(**options)
            assert_same_bits(me, case.run(compiled, **options), whole)
            assert_same_bits(me, case.run(checkpointed, **options), whole)
    assert ep.info.layer == "fused"


@on_ranks(2, worlds=TORCH)
def test_views_of_the_weights_and_tokens_are_taken(me):
    case = Case(me, communicator(me), (12, 20))
    args = {name: value.detach() for name, value in case.arguments().items()}
    y = case.ep.experts(**args)
    for name in ("x", "gate_up", "down", "down_bias", "bias"):
        value = args[name]
        shifted = me.torch.cat([value.new_zeros(1), value.flatten()])[1:].view_as(value)
        for view in (shifted, value.mT.contiguous().mT):
            assert case.ep.experts(**args | {name: view}).equal(y), name


@on_ranks(2, worlds=ONE_CUDA)
def test_a_graph_replays_both_passes_on_new_routing(me):
    ep = communicator(me)
    for tokens in ((300, 200), (4, 8), (300, 3)):
        first, second = (Case(me, ep, tokens, hidden=WIDE) for _ in range(2))
        args, of_y = first.arguments(), first.of_y[first.own].bfloat16()

        def step(args=args, of_y=of_y, names=tuple(first.whole)):
            y = ep.experts(**args, capacity=1500)
            gradients = me.torch.autograd.grad(y, [args[name] for name in names], of_y)
            return {"y": y.detach()} | dict(zip(names, gradients, strict=True))

        replay = capture(me, step)
        for case in (second, first):
            with me.torch.no_grad():
                for name, value in case.arguments().items():
                    args[name].copy_(value)
                of_y.copy_(case.of_y[case.own])
            assert_same_bits(me, replay(), case.verify())


@pytest.mark.one_node("only there does the combine go in slices")
@on_ranks(2, worlds=ONE_CUDA)
def test_a_replay_between_the_halves_of_an_eager_call(me):
    ep = communicator(me)
    case = Case(me, ep, (40, 30), hidden=2 * WIDE)
    args = {name: value.detach() for name, value in case.arguments().items()}
    replay, y = capture(me, lambda: ep.experts(**args, capacity=300)), ep.experts(**args)
    held = ep.dispatch_send(args["x"], args["topk_idx"], capacity=300)
    replayed = replay()
    held.wait()
    ep.check()
    assert replayed.equal(y)


@pytest.mark.one_node("only there does the combine go in slices")
@on_ranks(8, worlds=ONE_CUDA)
def test_ranks_without_rows_leave_a_shared_gpu_to_the_one_that_has_them(me):
    case = Case(me, communicator(me, 8), (300,) * 8, hidden=WIDE, routing="first")
    for _ in range(me.rounds(20)):
        case.verify()


@pytest.mark.one_node("only there does the combine go in slices")
@on_ranks(2, worlds=TORCH)
def test_a_trace_has_the_slices_that_ran(me):
    ep = fusing(me, tracing.traced(me, experts=4, small_batch=8))
    for tokens in ((20, 30), (20, 3)):
        Case(me, ep, tokens, hidden=WIDE).run()
    ep.check()
    if not tracing.finish(me, ep):
        return
    backward = [("dispatch with a plan", WIDE), ("combine", WIDE), ("combine", 3)]
    sliced = [("dispatch", WIDE), ("combine", 1280), ("combine", WIDE - 1280)]
    whole = [("dispatch", WIDE), ("combine", WIDE)]
    for trace in tracing.only_group(tracing.folder_of(me)).ranks.values():
        found = [(op.name, op.shape.hidden) for op in trace.operations.values() if op.succeeded]
        assert found[:11] == sliced + backward + whole + backward
    assert "combine" in tracing.run("report", tracing.folder_of(me))


@pytest.mark.parametrize("tokens", [4, 40])
@on_ranks(2, worlds=TORCH)
def test_a_bad_id_or_an_overflow_raises_on_every_rank(me, tokens):
    ep = communicator(me)
    case = Case(me, ep, (tokens, tokens), hidden=WIDE, routing="first")
    bad = case.arguments()
    bad["topk_idx"][2, 1] = 6 * me.rank
    with raises("rank 1", "token 2"):
        ep.experts(**bad)
    with sticks(me, ep, "rank 1", "token 2", scattered=True):
        assert ep.experts(**bad, capacity=6 * tokens).isnan().all()
    with sticks(me, ep, "rank 0", "capacity", scattered=True):
        assert ep.experts(**case.arguments(), capacity=6 * tokens - 1).isnan().all()
    case.verify(capacity=6 * tokens)


@pytest.mark.one_node("it has one rank")
@pytest.mark.parametrize("reduction", ["fast", "exact"])
@on_ranks(1, worlds=TORCH)
def test_a_lone_ranks_small_layers_keep_in_step_with_its_other_calls(me, reduction):
    """Their combines take a short cut, which must leave the rank as the long way does."""
    ep = communicator(me, reduction=reduction, small_batch=128)
    case = Case(me, ep, (90,), routing="distinct")
    with me.torch.no_grad():
        args = case.arguments()
        whole = ep.experts(**args)
        for tokens in (1, 2, 7, 40, 0, 3, 89):
            case.own = slice(tokens)
            assert ep.experts(**case.arguments(), capacity=270).equal(whole[:tokens])
            pending = ep.dispatch_send(args["x"], args["topk_idx"], args["topk_weights"])
            assert ep.experts(**case.arguments()).equal(whole[:tokens])
            assert pending.wait().counts.sum() == 270
        with sticks(me, ep, "rank 0", "capacity", scattered=True):
            assert ep.experts(**args, capacity=269).isnan().all()
        assert ep.experts(**args, capacity=270).equal(whole)
    ep.check()


@pytest.mark.one_node("it has one rank")
@on_ranks(1, worlds=ONE_CUDA)
def test_a_lone_ranks_backward_pass_behind_a_failure_gives_nan(me):
    """Its plan is alive, though the dispatch that reuses it has failed."""
    case = Case(me, ep := communicator(me), (5,), routing="distinct")
    args = case.arguments()

    def gradients():
        y = ep.experts(**args, capacity=15)
        with me.torch.no_grad():
            ep.experts(**args | {"topk_idx": ids}, capacity=15)
        return me.torch.autograd.grad(y.sum(), (args["x"], args["topk_weights"]))

    ids = args["topk_idx"].clone()
    replay = capture(me, gradients)
    assert all(each.isfinite().all() for each in replay())
    ids[2, 1] = 6
    with sticks(me, ep, "rank 0", "token 2", scattered=True):
        assert all(each.isnan().all() for each in replay())


@on_ranks(2, worlds=TORCH)
def test_a_late_rank_is_named(me):
    ep = communicator(me, timeout=1)
    case = Case(me, ep, (30, 30), hidden=WIDE)
    args = case.arguments()
    me.barrier()
    if me.rank == 0:
        with raises("rank 1", "alive", kind=ferry_ep.PeerError):
            assert ep.experts(**args, capacity=200).isnan().all()
            ep.experts(**args, capacity=200)
    me.barrier()
    ep.recover(at=0)
    case.verify()


@on_layouts(3, "1", worlds=TORCH)
def test_a_rank_that_dies_between_the_passes_is_named(me):
    ep = communicator(me)
    args = Case(me, ep, (30, 30, 30), hidden=WIDE).arguments()
    y = ep.experts(**args, capacity=300)
    me.synchronize()
    me.barrier()
    if me.rank == 2:
        me.die()
    with raises(f"rank 2 {DEAD}", kind=ferry_ep.PeerError):
        y.sum().backward()
        assert args["x"].grad.isnan().all()
        ep.check()


@on_ranks(2, worlds=ONE_CUDA)
def test_many_layers_in_a_row_give_the_same_bits(me):
    """Two cases take turns, so that a tile which read its rows too early would get the other's."""
    ep = communicator(me, 8)
    cases = [Case(me, ep, (1500, 1100), hidden=WIDE, inner=128, topk=4) for _ in range(2)]
    wanted = [case.verify() for case in cases]
    wrong = me.torch.zeros((), dtype=me.torch.int64, device=me.device)
    for layer in range(me.soak(400)):
        for name, got in cases[layer % 2].run(capacity=8000).items():
            wrong += (got != wanted[layer % 2][name]).sum()
    assert int(wrong) == 0
