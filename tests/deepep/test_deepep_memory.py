"""What a buffer takes beyond the tensors that it returns, and what it gives back in a sleep."""

import contextlib
from unittest import mock

import ferry_ep
import numpy as np
import pytest
from ferry_ep.compat import config
from support.deepep import Members, low_latency_buffer, v1_buffer, v2_buffer
from support.deepep_v1 import LowLatency, Normal
from support.deepep_v2 import Elastic
from support.graphs import capture, needs_torchs_cache
from support.memory import addressable, in_use
from support.rank import MIB
from support.worlds import ONE_CUDA, TORCH, on_nodes, on_ranks

TOKENS, HIDDEN, TOPK, EXPERTS = 256, 7168, 8, 256
"""vLLM's default decode batch, of DeepSeek-V3."""
LIMIT = 256e6
VLLM_NVL_BYTES = 1024 * MIB


def storages(torch, value):
    """The size of each storage that the tensors in `value` use, by its address."""
    if isinstance(value, torch.Tensor):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    parts = value if type(value) in (tuple, list) else ()
    return {at: size for part in parts for at, size in storages(torch, part).items()}


class Allocations:
    """Adds up every tensor that is allocated within `counting`, whether or not it is soon freed."""

    def __init__(self, torch):
        self._torch, self.bytes = torch, 0

    @contextlib.contextmanager
    def counting(self):
        """Gives a list, for the results that are the caller's and so do not count."""
        from torch.utils._python_dispatch import TorchDispatchMode

        torch, made, results = self._torch, [], []

        class Keep(TorchDispatchMode):
            def __torch_dispatch__(self, function, _, args=(), keywords=None):
                result = function(*args, **keywords or {})
                if not storages(torch, result).keys() & storages(torch, args).keys():
                    made.append(result)
                return result

        # A GPU's usual allocator skips the dispatcher.
        with Keep(), mock.patch("ferry_ep.frameworks.for_torch._empty_on_current_gpu", None):
            yield results
        returned, every = storages(torch, results), storages(torch, made)
        assert returned.keys() & every.keys() or not returned, "allocations go unseen"
        self.bytes += sum(size for at, size in every.items() if at not in returned)


def decode_v1(me, allocations, x, ids, weights):
    """As vLLM does, with its fault tolerance."""
    from deep_ep import Buffer

    hint = Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, me.size, EXPERTS)
    with allocations.counting():
        buffer = Buffer(
            Members(me), VLLM_NVL_BYTES, hint, True, explicitly_destroy=True, device=me.device
        )
        whole = buffer.get_local_buffer_tensor(dtype=me.torch.int8, use_rdma_buffer=True).zero_()
    assert whole.shape == (hint,)
    with allocations.counting() as results:
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, TOKENS, EXPERTS, use_fp8=False, return_recv_hook=True
        )
        hook()
        sums, _, hook = buffer.low_latency_combine(
            rows, ids, weights, handle, return_recv_hook=True
        )
        hook()
        results += rows, counts, sums
    return buffer, sums, rows


def decode_v2(me, allocations, x, ids, weights):
    from deep_ep import ElasticBuffer

    shape = {"num_max_tokens_per_rank": TOKENS, "hidden": HIDDEN, "num_topk": TOPK}
    with allocations.counting() as results:
        buffer = ElasticBuffer(Members(me), **shape, explicitly_destroy=True, device=me.device)
        rows, *others, handle, _ = buffer.dispatch(
            x, ids, weights, num_experts=EXPERTS, do_expand=True, do_cpu_sync=False
        )
        sums, _, _ = buffer.combine(rows, handle)
        results += rows, others, sums
    return buffer, sums, rows


@pytest.mark.parametrize("decode", [decode_v1, decode_v2])
@pytest.mark.nodes("1")
@on_ranks(8, worlds=TORCH)
def test_vllms_default_batch_takes_at_most_256_mb(me, decode):
    torch, allocations = me.torch, Allocations(me.torch)
    x = torch.ones(TOKENS, HIDDEN, dtype=torch.bfloat16, device=me.device)
    ids = torch.rand(TOKENS, EXPERTS, device=me.device).topk(TOPK).indices
    weights = torch.ones(TOKENS, TOPK, device=me.device)
    before = addressable()
    buffer, sums, rows = decode(me, allocations, x, ids, weights)
    info = buffer.runtime.info
    assert (sums == TOPK).all()
    assert info.slow_calls == ferry_ep.SlowCalls()

    own = info.window_bytes + info.heap_committed + info.host_bytes
    assert me.cuda or addressable() - before == own
    # A CPU's large outputs lie in the heap, which spares their page faults.
    own -= rows.nbytes if buffer.runtime.in_heap(rows) else 0
    total = own + allocations.bytes
    if me.rank == 0:
        print(f"{decode.__name__}: {total / 1e6:.1f} MB, {allocations.bytes / 1e6:.1f} in tensors")
    assert total <= LIMIT
    me.synchronize()
    me.barrier()
    buffer.destroy()


@on_ranks(1, worlds=("cpu",))
def test_a_buffer_that_is_sized_for_prefill_too_keeps_its_staging(me):
    """As SGLang's one buffer for both is."""
    from deep_ep import Buffer

    nvl = Buffer.get_dispatch_config(8).get_nvl_buffer_size_hint(2 * HIDDEN, 8)
    hint = Buffer.get_low_latency_rdma_size_hint(128, HIDDEN, me.size, EXPERTS)
    both = low_latency_buffer(me, num_nvl_bytes=nvl, num_rdma_bytes=hint)
    assert both.runtime.info.window_bytes == v1_buffer(me).runtime.info.window_bytes


@pytest.mark.parametrize("ranks", [8, 16, 32, 64])
def test_a_decode_window_holds_its_batch(ranks):
    hint = config.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, ranks, EXPERTS)
    for masks, senders in ((False, min(ranks, 32)), (True, ranks)):
        settings = config.window_settings(ranks, config.declared_in_v1(0, hint), masks)
        assert settings["window_bytes"] >= ferry_ep.window_needed(senders, TOKENS, 2 * HIDDEN, 13)


@on_ranks(2, worlds=TORCH)
def test_prefill_and_zero_copy_take_a_heap_when_they_need_one(me):
    from deep_ep import Buffer

    buffer = Buffer(Members(me), 0, MIB, True, explicitly_destroy=True, device=me.device)
    ep, step = buffer.runtime, LowLatency(me)
    args = step.combine_args(step.dispatch(buffer))
    assert ep.info.heap_committed == 0

    def bytes_read(call):
        before = sum(ep.link_bytes().read)
        me.barrier()  # Like any call, that has mapped what the peers have added to their heaps.
        call()
        me.barrier()
        return sum(ep.link_bytes().read) - before

    def zero_copy():
        rows = buffer.get_next_low_latency_combine_buffer(args["handle"])
        assert ep.in_heap(rows)
        rows.copy_(args["x"])
        step.combine(buffer, args, hook=True, zero_copy=True)

    # The first call may come before the peers have mapped the new memory.
    bytes_read(zero_copy)
    assert bytes_read(zero_copy) > 0 or me.spans
    assert 0 < ep.info.heap_committed <= 2 * MIB

    prefill = Normal(me, tokens=(3000,), hidden=1024, scales=(8, "float32"))
    pulled = [bytes_read(lambda: prefill.dispatch(buffer)) for _ in range(4)]
    assert pulled[-1] == 0 or me.spans, "the rows were staged"
    assert ep.info.slow_calls.heap == 0
    me.barrier()
    buffer.destroy()


@pytest.mark.parametrize("fits", [True, False])
@on_nodes("2x2", "1+1", worlds=TORCH)
def test_a_hooked_combine_between_nodes_copies_nothing(me, fits):
    """Its input may change before the hook, even if the rows have to go in rounds."""
    options = {} if fits else {"window_bytes": MIB // 2}
    buffer, allocations = low_latency_buffer(me, options=options), Allocations(me.torch)
    steps = [LowLatency(me, 64, tokens=(64,), hidden=256, topk=7, routing="distinct") for _ in "ab"]
    inputs = [step.combine_args(step.dispatch(buffer)) for step in steps]
    missed = buffer.runtime.info.slow_calls.window

    def layer():
        rows = [args["x"].clone() for args in inputs]
        with allocations.counting() as results:
            sent = [
                buffer.low_latency_combine(**args | {"x": x}, return_recv_hook=True)
                for args, x in zip(inputs, rows, strict=True)
            ]
            results += sent
        for x, (_, _, hook) in zip(rows, sent, strict=True):
            x.zero_()
            hook()
        return [sums for sums, _, _ in sent]

    run = capture(me, layer) if me.cuda else layer
    for _ in range(3):
        for step, sums in zip(steps, run(), strict=True):
            step.check_combine(sums)
    assert allocations.bytes == 0
    assert (buffer.runtime.info.slow_calls.window == missed) == fits


@on_ranks(2, worlds=TORCH)
def test_the_local_buffer_is_allocated_when_it_is_first_used(me):
    torch, buffer = me.torch, low_latency_buffer(me)
    with mock.patch.object(buffer._framework, "zeros", side_effect=AssertionError):
        early = buffer.get_local_buffer_tensor(torch.int32, use_rdma_buffer=True).zero_()
    early[5] = 7
    later = buffer.get_local_buffer_tensor(torch.int32, use_rdma_buffer=True)
    assert (later.sum(), later[5], later.data_ptr()) == (7, 7, early.data_ptr())
    early.zero_()
    assert not later.any()


@on_ranks(2, worlds=TORCH)
def test_handles_survive_a_sleep(me):
    v1, v2, quick, elastic = low_latency_buffer(me), v2_buffer(me), LowLatency(me), Elastic(me)
    first = v1.low_latency_dispatch(**quick.dispatch_args())
    second = v2.dispatch(**elastic.dispatch_args())
    for buffer in (v1, v2):
        buffer.sleep()
        assert buffer.runtime.info.asleep
    quick.check_dispatch(first)
    for buffer in (v1, v2):
        buffer.wake()
    quick.combine(v1, quick.combine_args(first[2]), hook=True)
    elastic.check_combine(v2.combine(**elastic.combine_args(second[3])))


@needs_torchs_cache
@pytest.mark.parametrize("zero_copy", [False, True])
@on_ranks(2, worlds=ONE_CUDA)
def test_a_decode_graph_keeps_its_bits_through_100_sleeps(me, zero_copy):
    from deep_ep import Buffer

    step = LowLatency(me, TOKENS, tokens=(TOKENS,), hidden=HIDDEN, topk=TOPK, experts=16)
    routing, args, added = step.routing_args(), step.dispatch_args(), step.expert_rows()
    hint = Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, me.size, step.experts)
    buffer = Buffer(
        Members(me), VLLM_NVL_BYTES, hint, True, explicitly_destroy=True, device=me.device
    )

    def layer():
        rows, _, handle, _, _ = buffer.low_latency_dispatch(**args)
        out = buffer.get_next_low_latency_combine_buffer(handle) if zero_copy else rows
        me.torch.add(rows, added, out=out)
        sums, _, hook = buffer.low_latency_combine(
            out, handle=handle, **routing, zero_copy=zero_copy, return_recv_hook=True
        )
        hook()
        return sums

    def used():
        me.synchronize()
        me.barrier()
        seen = in_use(me)
        me.barrier()
        return seen

    replay = capture(me, layer)
    step.check_combine(replay())
    bits, info = replay().clone(), buffer.runtime.info
    assert me.torch.equal(replay(), bits)
    awake = used()
    for cycle in range(me.soak(100) if zero_copy else 100):
        buffer.sleep()
        if cycle == 0:
            freed = awake - used()
            assert np.isnan(me.get(replay()).astype("float32")).all()
        buffer.wake()
        assert me.torch.equal(replay(), bits)
    held = info.window_bytes + info.heap_committed
    sharers = -(-me.size // me.torch.cuda.device_count())
    print(f"rank {me.rank} held {held} bytes, and its GPU got {freed} back from {sharers} ranks")
    assert freed >= 0.95 * held * sharers
    assert used() - awake < 8 * MIB
    buffer.runtime.check()
    buffer.destroy()
