"""The drop-in in CUDA graphs, and in torch's deterministic mode."""

import pytest
from support.deepep import Members, low_latency_buffer, v1_buffer, v2_buffer, waited
from support.deepep_v1 import LowLatency, Normal
from support.deepep_v2 import Elastic
from support.graphs import capture
from support.worlds import ONE_CUDA, TORCH, on_ranks


def load(me, static, fresh):
    """Put new values into a graph's inputs."""
    for name, tensor in static.items():
        if isinstance(tensor, me.torch.Tensor):
            tensor.copy_(fresh[name])


@on_ranks(3, worlds=ONE_CUDA)
def test_a_graph_with_num_worst_tokens(me):
    buffer = v1_buffer(me, "mixed", {"timeout": me.timeout / 4})
    step = Normal(me, worst=40)
    routing, sums = step.dispatch_args(), step.combine_args(None, biases=1)
    for asynchronous in (False, True):

        def layer(flag=asynchronous):
            layout = waited(
                buffer.get_dispatch_layout(routing["topk_idx"], step.experts, None, flag)
            )
            counted = {"num_tokens_per_rank": layout[0], "num_tokens_per_expert": layout[2]}
            counted |= {"is_token_in_rank": layout[3], "async_finish": flag}
            got = waited(buffer.dispatch(**routing | counted))
            return got, waited(buffer.combine(**sums | {"handle": got[4]}, async_finish=flag))

        replay = capture(me, layer)
        for _ in range(3):
            fresh = Normal(me, worst=40)
            load(me, routing, fresh.dispatch_args())
            load(me, sums, fresh.combine_args(None, biases=1))
            me.barrier()
            got, combined = replay()
            fresh.check_dispatch(got)
            fresh.check_combine(combined, biases=1)
            Normal(me).round_trip(buffer)
    buffer.runtime.check()


@on_ranks(3, worlds=ONE_CUDA)
def test_a_graph_of_low_latency_calls(me):
    buffer = low_latency_buffer(me, options={"timeout": me.timeout / 4})

    def inputs(step):
        return step.routing_args() | {"x": step.mine(step.x), "added": step.expert_rows()}

    step = LowLatency(me, hidden=512)
    static, formats = inputs(step), {"use_fp8": True, "round_scale": True, "use_ue8m0": True}
    sent = static["x"], static["topk_idx"], step.most, step.experts
    routing = static["topk_idx"], static["topk_weights"]

    def layer():
        quantized = buffer.low_latency_dispatch(*sent, **formats, return_recv_hook=True)
        quantized[4]()
        got = buffer.low_latency_dispatch(*sent, use_fp8=False)
        output = got[0] + static["added"]
        plain = buffer.low_latency_combine(output, *routing, got[2])[0]
        buffer.get_next_low_latency_combine_buffer(got[2]).copy_(output)
        in_place, _, hook = buffer.low_latency_combine(
            output, *routing, got[2], zero_copy=True, return_recv_hook=True
        )
        hook()
        return quantized, got, plain, in_place

    replay = capture(me, layer)
    for _ in range(3):
        fresh = LowLatency(me, hidden=512)
        load(me, static, inputs(fresh))
        me.barrier()
        quantized, got, *sums = replay()
        fresh.check_dispatch(quantized, **formats)
        fresh.check_dispatch(got)
        for combined in sums:
            fresh.check_combine(combined)
        LowLatency(me).round_trip(buffer)
    buffer.runtime.check()


@pytest.mark.parametrize("expand", [False, True])
@on_ranks(3, worlds=ONE_CUDA)
def test_a_graph_of_v2_calls_without_host_sync(me, expand):
    buffer = v2_buffer(me, options={"timeout": me.timeout / 4})
    case = {"expand": expand, "sync": False, "alignment": 4}
    step = Elastic(me, **case)
    routing, sums = step.dispatch_args(), step.combine_args(None, biases=1)

    def layer():
        got = buffer.dispatch(**routing)
        combined = buffer.combine(**sums | {"handle": got[3]}, async_with_compute_stream=True)
        return got, waited(combined)

    replay = capture(me, layer)
    for _ in range(3):
        fresh = Elastic(me, **case)
        load(me, routing, fresh.dispatch_args())
        load(me, sums, fresh.combine_args(None, biases=1))
        me.barrier()
        got, combined = replay()
        fresh.check_dispatch(got)
        fresh.check_combine(combined, biases=1)
    buffer.runtime.check()


@on_ranks(2, worlds=TORCH)
def test_deterministic_mode_fills_no_output_late(me):
    """In this mode torch fills new tensors with NaN, on the stream that allocates them."""
    torch, v1, v2 = me.torch, low_latency_buffer(me, "mixed"), v2_buffer(me, "mixed")

    def run(buffer, call, args, flag):
        """The call's own stream starts at once, and the current one is late."""
        flags = {"previous_event": buffer.capture(), flag: True}
        if me.cuda:
            torch.cuda._sleep(5_000_000)
        return waited(call(**args, **flags, allocate_on_comm_stream=buffer is v2))

    # The public switch also imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    try:
        assert torch.empty(1, device=me.device).isnan().all()
        for fixed in (False, True, False, True):
            normal = Normal(me, worst=32 * fixed)
            normal.check_layout(
                run(v1, v1.get_dispatch_layout, normal.layout_args(), "async_finish")
            )
            for buffer, step, flag in (
                (v1, normal, "async_finish"),
                (v2, Elastic(me, expand=fixed, sync=not fixed), "async_with_compute_stream"),
            ):
                got = run(buffer, buffer.dispatch, step.dispatch_args(), flag)
                step.check_dispatch(got)
                step.check_cached(run(buffer, buffer.dispatch, step.cached_args(got[-2]), flag))
                step.check_combine(run(buffer, buffer.combine, step.combine_args(got[-2]), flag))
                step.round_trip(buffer)
            LowLatency(me, hidden=128).round_trip(v1, fixed, not fixed, use_fp8=True)
    finally:
        torch._C._set_deterministic_algorithms(False)


@on_ranks(2, worlds=TORCH)
def test_an_output_can_be_freed_by_resizing_its_storage(me):
    """As Megatron's overlapped schedule does."""
    import deep_ep

    shape = {"tokens": (1100,), "hidden": 1024}
    steps = Normal(me, **shape), Elastic(me, most=2000, **shape)
    for kind, step in zip((deep_ep.Buffer, deep_ep.ElasticBuffer), steps, strict=True):
        buffer = kind(Members(me), explicitly_destroy=True, device=me.device)
        rows, *rest = buffer.dispatch(**step.dispatch_args())
        total = buffer.combine(rows, rest[-2])[0]
        for storage in (rows.untyped_storage(), total.untyped_storage()):
            assert storage.size() > 0
            assert storage.resize_(0).size() == 0
        pair = step.dispatch_args()
        pair["x"] = pair["x"], pair["topk_weights"]
        assert buffer.runtime.in_heap(buffer.dispatch(**pair)[0][0])
        buffer.destroy()


@on_ranks(2, worlds=ONE_CUDA)
def test_a_graphs_layers_share_their_memory(me):
    buffer = low_latency_buffer(me, options={"timeout": me.timeout / 4})
    step = LowLatency(me, hidden=4096)
    args = step.dispatch_args(async_finish=True)

    def reserved_for(layers):
        def model():
            for _ in range(layers):
                buffer.low_latency_dispatch(**args)[3].current_stream_wait()

        replay = capture(me, model)
        pools = [s for s in me.torch.cuda.memory_snapshot() if any(s["segment_pool_id"])]
        del replay
        return sum(segment["total_size"] for segment in pools)

    assert reserved_for(2) * 3 >= reserved_for(100) > 0


@on_ranks(2, worlds=TORCH)
def test_compiled_code_may_call_a_buffer_and_read_its_handles(me):
    torch, buffer = me.torch, low_latency_buffer(me)

    @torch.compile(backend="eager")
    def layer(quick, routing, normal):
        rows, _, handle, _, hook = buffer.low_latency_dispatch(**quick, return_recv_hook=True)
        hook()
        sums = buffer.low_latency_combine(rows + routing[0], *routing[1:], handle)[0]
        got = buffer.dispatch(**normal)
        return sums, got, got[4][3] + 0

    for _ in range(2):
        quick, normal = LowLatency(me), Normal(me)
        routing = quick.expert_rows(), *quick.routing_args().values()
        sums, got, tokens = layer(quick.dispatch_args(), routing, normal.dispatch_args())
        quick.check_combine(sums)
        normal.check_dispatch(got)
        assert torch.equal(tokens, got[4][3])

    @torch.compile(backend="eager")
    def read(first, second):
        tokens, _, most, *_ = first
        return tokens + most, first[1] + 0, second.psum_num_recv_tokens_per_expert + 0

    for _ in range(3):
        first = low_latency_buffer(me).low_latency_dispatch(**LowLatency(me).dispatch_args())[2]
        second = v2_buffer(me).dispatch(**Elastic(me).dispatch_args())[3]
        seen = read(first, second)
        wanted = first[0] + first[2], first[1], second.psum_num_recv_tokens_per_expert
        assert all(map(torch.equal, seen, wanted))
