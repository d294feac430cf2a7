"""The fused layer on FP8 weights. test_fp8_experts.py has the composed one, and the arguments."""

import ferry_ep
import pytest
from support.fp8_layers import Fp8Case
from support.graphs import capture
from support.layers import CLAMPED, Case, communicator, composed, fusing
from support.worlds import ONE_CUDA, TORCH, on_nodes, on_ranks

# Wide enough for two slices, of which the last ends with half a tile.
WIDE = {"hidden": 2176, "inner": 128}


@on_ranks(1, 4, worlds=TORCH)
def test_it_follows_its_arithmetic_on_any_routing(me):
    """Of four ranks, the last has no experts."""
    ep = communicator(me)

    def verify(tokens, activation="swiglu", capacity=None, **shape):
        Fp8Case(me, ep, tokens[: me.size], **shape).verify(activation=activation, capacity=capacity)
        assert ep.info.layer == "fused"

    for activation in ("swiglu", "geglu", "geglu_tanh", CLAMPED):
        verify((17, 9, 10, 9), activation)
    verify((20, 9, 12, 9), **WIDE)
    for routing in ("first", "unused", "skewed"):
        verify((140, 9, 12, 20), hidden=128, inner=128, routing=routing)
    for tokens in ((0, 0, 0, 0), (1, 0, 0, 0), (3, 8, 1, 5), (30, 0, 2, 25)):
        verify(tokens, inner=128)
        verify(tokens, inner=128, capacity=200)


@on_nodes("2x2", worlds=TORCH)
def test_it_runs_across_nodes(me):
    case = Fp8Case(me, communicator(me, 8), (30, 5, 21, 10), inner=128)
    case.verify()
    assert case.ep.info.layer == "fused"


@on_ranks(2, worlds=TORCH)
def test_a_token_has_the_same_bits_in_decode_as_in_prefill(me):
    tokens = 3000 if me.cuda else 90
    case = Fp8Case(me, communicator(me), (tokens, tokens), inner=256)
    whole, start = case.verify(), case.own.start
    for first, count in ((5, 1), (0, 8), (7, 17), (20, tokens // 2)):
        case.own = slice(start + first, start + first + count)
        assert case.ep.experts(**case.arguments()).equal(whole[first : first + count])


@on_ranks(2, 4, worlds=TORCH)
def test_under_exact_the_bits_do_not_depend_on_the_ranks(me):
    each, seed = 600 if me.cuda else 12, me.seed()
    (member,) = ferry_ep.thread_group(1)
    with ferry_ep.Communicator(member, 8, me.device, reduction="exact", heap_bytes=0) as alone:
        case = Fp8Case(me, fusing(me, alone), (each * me.size,), seed=seed)
        whole = alone.experts(**case.arguments())
    case = Fp8Case(me, communicator(me, 8, reduction="exact"), (each,) * me.size, seed=seed)
    assert case.ep.experts(**case.arguments()).equal(whole[case.own])


@pytest.mark.one_node("only there do the ranks pull their rows")
@on_ranks(3, worlds=TORCH)
def test_a_token_is_pulled_once_in_fp8_and_any_rank_may_decline_to_overlap(me):
    seed, tokens, hidden = me.seed(), (20, 11, 14), WIDE["hidden"]
    case = Fp8Case(me, ep := communicator(me), tokens, seed=seed, **WIDE)
    y = ep.experts(**case.arguments())
    # A result that is its token's only one on a rank is read in place too, in bf16.
    arrivals = [int(each.sum()) for each in (case.ids // 2 == me.rank).any(1).split(tokens)]
    returns = [int(((case.ids[case.own] // 2 == p).sum(1) == 1).sum()) for p in range(3)]
    wanted = [arrivals[p] * (hidden + hidden // 32) + returns[p] * 2 * hidden for p in range(3)]
    wanted[me.rank] = 0
    assert list(ep.link_bytes().read) == wanted

    without_heap = communicator(me, **({"heap_bytes": 0} if me.rank == 1 else {}))
    assert without_heap.experts(**case.arguments()).equal(y)
    mixed = (composed(ep) if me.rank == 2 else ep.experts)(**case.arguments())
    assert (mixed - y).float().norm() < 0.03 * y.float().norm()


@pytest.mark.one_node("the compiler sees the same operators across nodes")
@on_ranks(2, worlds=TORCH)
def test_it_compiles_and_takes_other_forms_of_the_same_weights(me):
    me.torch.compiler.reset()
    case = Fp8Case(me, ep := communicator(me), (17, 12))
    y, args = case.verify(), case.arguments()
    assert me.torch.compile(ep.experts, fullgraph=True, backend="aot_eager")(**args).equal(y)
    for name in case.pairs:
        data, scales = args[name]
        args[name] = data.mT.contiguous().mT, scales.mT.contiguous().mT.bfloat16()
    assert ep.experts(**args).equal(y)
    assert ep.info.layer == "fused"


@on_ranks(2, worlds=TORCH)
def test_a_token_that_is_not_finite_spoils_only_its_own_sum(me):
    case = Fp8Case(me, ep := communicator(me), (12, 12), routing="distinct")
    args = case.arguments()
    y = ep.experts(**args)
    args["x"][3, 200], args["x"][7, 5] = float("nan"), float("inf")
    spoilt = ep.experts(**args)
    others = [token for token in range(12) if token not in (3, 7)]
    assert spoilt[[3, 7]].isnan().all()
    assert spoilt[others].equal(y[others])


@pytest.mark.one_node("it has one rank")
@on_ranks(1, worlds=ONE_CUDA)
def test_large_shapes(me):
    for experts, tokens, hidden, inner, routing in (
        (16, 20000, 256, 128, "distinct"),
        (6, 3000, 2944, 1408, "skewed"),
        (70, 900, 7168, 128, "any"),
    ):
        ep = fusing(me, me.communicator(experts))
        Fp8Case(me, ep, (tokens,), hidden, inner, topk=4, routing=routing).verify()


@pytest.mark.parametrize("kind", [Fp8Case, Case])
@on_ranks(1, 2, worlds=ONE_CUDA)
def test_replays_of_small_batches_give_the_same_bits(me, kind):
    """Two cases take turns in one graph's memory, so that a launch which read its rows before the
    one beside it had written them would get the other's."""
    ep = fusing(me, me.communicator(40))
    cases = [kind(me, ep, (70, 3)[: me.size], 1024, 384, topk=8) for _ in range(2)]
    with me.torch.no_grad():
        arguments = [case.arguments() for case in cases]
        wanted = [ep.experts(**each) for each in arguments]
        wrong = me.torch.zeros((), dtype=me.torch.int64, device=me.device)

        def layers():
            for i in range(10):
                wrong.add_((ep.experts(**arguments[i % 2], capacity=600) != wanted[i % 2]).sum())

        replay = capture(me, layers)
        for _ in range(me.soak(200)):
            replay()
    ep.check()
    assert int(wrong) == 0
