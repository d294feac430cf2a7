"""What the drop-in launches, on how many SMs, and in which memory."""

import copy
import gc
from unittest import mock

import ferry_ep
import pytest
from ferry_ep.compat import handle_tables
from support.deepep import Members, low_latency_buffer, rejected, same, v1_buffer, v2_buffer, waited
from support.deepep_v1 import LowLatency, Normal
from support.deepep_v2 import Elastic
from support.failures import raises
from support.graphs import capture
from support.rank import MIB
from support.worlds import ONE_CUDA, TORCH, on_nodes, on_ranks

LAUNCH_NOTHING = ("device_index", "allocate", "in_heap", "dispatch_reserve", "info", "close")


class Spy:
    """Notes the calls that reach a buffer's engine, and passes them on."""

    def __init__(self, buffer):
        self._engine, self._calls = buffer.runtime.engine, []
        buffer.runtime.engine = self

    def __getattr__(self, name):
        member = getattr(self._engine, name)
        if name in LAUNCH_NOTHING:
            return member

        def call(*args):
            self._calls.append((name, args))
            return member(*args)

        return call

    def launches(self):
        """Those since the last question."""
        calls, self._calls = self._calls, []
        return [name for name, _ in calls]

    def budgets(self):
        calls, self._calls = self._calls, []
        return [arg.num_sms for _, args in calls for arg in args if hasattr(arg, "num_sms")]


def hooked(results):
    results[-1]()
    return results


@on_ranks(2, worlds=TORCH)
def test_normal_calls_launch_only_themselves_until_a_table_is_read(me):
    buffer, step = v1_buffer(me), Normal(me)
    spy = Spy(buffer)
    results = buffer.dispatch(**step.dispatch_args())
    handle = results[4]
    assert (isinstance(handle, tuple), len(handle), handle[5], handle[-4]) == (True, 6, None, None)
    assert "Tables" in repr(handle)
    same(me, handle[4], step.masks[me.rank], "handle[4]")
    step.combine(buffer, handle, weights=True)
    step.cached(buffer, handle)
    assert spy.launches() == ["dispatch", "combine", "dispatch"]

    step.check_dispatch(results)
    assert spy.launches() == ["describe_plan"]
    assert type(Normal(me).dispatch(buffer)) is tuple
    assert spy.launches() == ["dispatch", "describe_plan"]


@pytest.mark.parametrize("expand", [False, True])
@on_ranks(2, worlds=TORCH)
def test_v2_fills_its_tables_when_they_are_read(me, expand):
    buffer, step = v2_buffer(me), Elastic(me, expand=expand, alignment=4)
    spy = Spy(buffer)
    results = buffer.dispatch(**step.dispatch_args())
    step.check_combine(buffer.combine(**step.combine_args(results[3])))
    assert spy.launches() == ["dispatch", "keep_own_slots", "combine"]
    assert not hasattr(results[3], "no_such_table")
    step.check_dispatch((*results[:3], copy.copy(results[3]), None))
    step.check_dispatch(results)
    assert spy.launches() == ["describe_plan"]


@on_ranks(2, worlds=TORCH)
def test_hooked_calls_launch_only_their_halves(me):
    buffer, step = low_latency_buffer(me), LowLatency(me)
    args = step.combine_args(step.dispatch(low_latency_buffer(me)))
    spy = Spy(buffer)
    results = hooked(buffer.low_latency_dispatch(**step.dispatch_args(return_recv_hook=True)))
    assert results[2][2:] == (step.most, step.hidden, step.experts)
    args["handle"] = results[2]
    sums, _, hook = buffer.low_latency_combine(**args, return_recv_hook=True)
    args["x"].zero_()
    hook()
    hook()
    step.check_combine(sums)
    assert spy.launches() == [
        "dispatch_send",
        "dispatch_receive",
        "combine_send",
        "combine_receive",
    ]
    assert buffer.runtime.info.slow_calls == ferry_ep.SlowCalls()


REBUILT = {
    "tuple": tuple,
    "unpacked": lambda handle: (*handle,),
    "sliced": lambda handle: handle[:1] + handle[1:],
    "added": lambda handle: handle + (),  # noqa: RUF005
    "added to": lambda handle: () + handle,  # noqa: RUF005
    "reversed": lambda handle: tuple(reversed(handle))[::-1],
    "copied": copy.copy,
    "own type": lambda handle: type(handle)(list(handle)),
}


@pytest.mark.parametrize("before_hook", [False, True])
@on_ranks(2, worlds=TORCH)
def test_a_handle_is_a_tuple_of_its_tables(me, before_hook):
    buffer = low_latency_buffer(me)
    # No table is read until all the handles are made, but for the last, whose hook has yet to run.
    steps = [(LowLatency(me), Normal(me)) for _ in REBUILT]
    made = []
    for quick, normal in steps:
        if made:
            made[-1][0][-1]()
        got = buffer.dispatch(**normal.dispatch_args())
        made.append(
            (buffer.low_latency_dispatch(**quick.dispatch_args(return_recv_hook=True)), got)
        )
    last = made[-1][0]
    early = tuple(last[2]) if before_hook else None
    last[-1]()
    if before_hook:
        steps[-1][0].check_dispatch((*last[:2], early, None, None))
    for rebuild, (quick, normal), (rows, got) in zip(REBUILT.values(), steps, made, strict=True):
        handle = rebuild(rows[2])
        quick.check_dispatch((*rows[:2], handle, None, None))
        quick.combine(buffer, quick.combine_args(handle))
        handle = rebuild(got[4])
        normal.check_handle(handle)
        normal.combine(buffer, handle)


@on_ranks(2, worlds=TORCH)
def test_tables_outlive_a_destroyed_buffer(me):
    v1, v2, quick, elastic = low_latency_buffer(me), v2_buffer(me), LowLatency(me), Elastic(me)
    first = v1.low_latency_dispatch(**quick.dispatch_args())
    second = v2.dispatch(**elastic.dispatch_args())
    v1.destroy()
    v2.destroy()
    quick.check_dispatch(first)
    elastic.check_dispatch(second)


@on_ranks(2, worlds=TORCH)
def test_a_collected_buffers_tables_come_from_its_successor(me):
    from deep_ep import Buffer

    def make():
        return Buffer(Members(me), device=me.device, options={"heap_bytes": 0})

    buffer, step = make(), Normal(me)
    results = buffer.dispatch(**step.dispatch_args())
    me.synchronize()
    me.barrier()
    del buffer
    gc.collect()
    with raises("its buffer has gone"):
        results[4][0]
    buffer = make()
    step.check_dispatch(results)
    buffer.runtime.close()


@on_ranks(1, worlds=("cpu",))
def test_tables_of_a_plan_that_no_kernel_has_written(me):
    """A graph's plan holds garbage until its first replay. Its tables must stay within bounds."""
    torch, buffer = me.torch, low_latency_buffer(me)
    x, ids = torch.ones(4, 128, dtype=torch.bfloat16), torch.arange(16).view(4, 4) % 8
    torch.manual_seed(me.seed())
    for turn in range(300):
        buffer._table_source.fills_at_once = False
        handle = buffer.low_latency_dispatch(x, ids, 8, 8)[2]
        words = handle_tables.stored(handle, 0)._plan.parts()[1].view(torch.int32)
        garbage = torch.randint_like(words, -(2**31), 2**31 - 1) >> torch.randint_like(words, 31)
        words.copy_(garbage.where(torch.rand(words.shape) < (turn % 10 + 1) / 10, words))
        assert handle[0].shape == (8, 8)
    LowLatency(me).round_trip(buffer)


@on_ranks(2, worlds=TORCH)
def test_check_leaves_a_hook_to_its_caller(me):
    buffer, step = low_latency_buffer(me), LowLatency(me)
    results = buffer.low_latency_dispatch(**step.dispatch_args(return_recv_hook=True))
    buffer.runtime.check()
    step.check_dispatch(hooked(results))


@on_ranks(2, worlds=ONE_CUDA)
def test_a_late_table_is_right_on_any_stream(me):
    """It is taken on a stream that is slow, and used on one that waits only for the dispatch."""
    cuda = me.torch.cuda
    Normal(me).round_trip(v1_buffer(me))  # Loading a kernel would wait for the GPU.
    buffer, step = v1_buffer(me), Normal(me)
    results = buffer.dispatch(**step.dispatch_args(), async_finish=True)
    with cuda.stream(cuda.Stream()):
        cuda._sleep(50_000_000)
        handle = tuple(results[4])
    waited(results)
    step.check_handle(handle)


@pytest.mark.parametrize("read", ["in the capture", "after it"])
@on_ranks(2, worlds=ONE_CUDA)
def test_a_late_table_follows_every_replay(me, read):
    buffer, step = low_latency_buffer(me), LowLatency(me)
    args = step.dispatch_args(return_recv_hook=True)

    def layer():
        results = hooked(buffer.low_latency_dispatch(**args))
        inside = read == "in the capture" and me.torch.cuda.is_current_stream_capturing()
        return results, [table.clone() for table in results[2][:2]] if inside else None

    replay = capture(me, layer)
    results, copies = replay()
    tokens, runs, *sizes = results[2]
    views = tokens[:], runs.view(-1).view(runs.shape)
    for _ in range(3):
        fresh = LowLatency(me)
        args["x"].copy_(fresh.mine(fresh.x))
        args["topk_idx"].copy_(fresh.mine(fresh.ids))
        replay()
        for tables in (views, (tokens, runs), copies or views):
            fresh.check_dispatch((*results[:2], (*tables, *sizes), None, None))
    me.synchronize()
    me.barrier()
    buffer.destroy()
    with raises("its buffer has gone"):
        tokens.sum()


@on_ranks(2, worlds=ONE_CUDA)
def test_calls_on_different_streams_keep_the_buffers_order(me):
    """DeepEP runs them all on one stream, so a dispatch needs no event from its layout."""
    cuda = me.torch.cuda
    for delay in (1, 30_000_000):
        for first, second in ((False, False), (False, True), (True, False)):
            buffer, step = v1_buffer(me), Normal(me)
            routing, args = step.layout_args(), step.dispatch_args()
            me.synchronize()
            flags = {"async_finish": True, "previous_event": buffer.capture()} if second else {}
            with cuda.stream(cuda.Stream()):
                cuda._sleep(delay)
                layout = buffer.get_dispatch_layout(**routing, async_finish=first)
            args |= {"num_tokens_per_expert": layout[2], "is_token_in_rank": layout[3]}
            step.check_dispatch(waited(buffer.dispatch(**args, **flags)))
            me.synchronize()
            me.barrier()
            buffer.destroy()


@on_ranks(1, worlds=ONE_CUDA)
def test_a_synchronous_call_stays_on_the_current_stream_until_the_other_is_public(me):
    cuda, buffer, step, streams = me.torch.cuda, v1_buffer(me), Normal(me), []
    engine = mock.Mock(wraps=buffer.runtime.engine)

    def note(*_):
        streams.append(cuda.current_stream())
        return mock.DEFAULT

    engine.dispatch.side_effect = note
    buffer.runtime.engine = engine
    step.dispatch(buffer)
    public = buffer.get_comm_stream()
    step.dispatch(buffer)
    assert streams == [cuda.current_stream(), public]


def zero_copy_send(buffer, args):
    rows = buffer.get_next_low_latency_combine_buffer(args["handle"])
    rows.copy_(args["x"])
    sums, _, hook = buffer.low_latency_combine(**args, zero_copy=True, return_recv_hook=True)
    return rows, sums, hook


@on_ranks(2, worlds=TORCH)
def test_a_buffer_that_no_zero_copy_combine_took_stays_the_callers(me):
    buffer, step = low_latency_buffer(me), LowLatency(me)
    args = step.combine_args(step.dispatch(buffer))
    kept, other = [], step.dispatch(buffer)
    for between in (
        lambda: buffer.low_latency_combine(**args | {"x": kept[-1]}),
        lambda: step.dispatch(buffer),
        lambda: args.update(handle=other),
        lambda: None,
    ):
        kept.append(buffer.get_next_low_latency_combine_buffer(args["handle"]))
        between()
    assert len({rows.data_ptr() for rows in kept}) == len(kept)


@on_ranks(2, worlds=TORCH)
def test_asking_again_for_a_zero_copy_buffer_gives_the_same_memory(me):
    buffer, step = low_latency_buffer(me), LowLatency(me)
    args = step.combine_args(step.dispatch(buffer))
    for expert, rows in enumerate(args["x"]):
        buffer.get_next_low_latency_combine_buffer(args["handle"])[expert] = rows
    step.combine(buffer, args, zero_copy=True)


@on_ranks(2, worlds=("cpu",))
def test_a_zero_copy_combine_does_not_read_a_later_handles_buffer(me):
    buffer, steps = low_latency_buffer(me), [LowLatency(me), LowLatency(me)]
    inputs = [step.combine_args(step.dispatch(buffer)) for step in steps]
    for args in inputs:
        buffer.get_next_low_latency_combine_buffer(args["handle"]).copy_(args["x"])
    with raises("another handle has taken one"):
        buffer.low_latency_combine(**inputs[0], zero_copy=True)
    # A handle gives the buffer only its shape.
    buffer.get_next_low_latency_combine_buffer(inputs[1]["handle"]).copy_(inputs[0]["x"])
    steps[0].combine(buffer, inputs[0], zero_copy=True)


@on_ranks(2, worlds=TORCH)
def test_two_micro_batches_share_two_zero_copy_buffers(me):
    buffer, steps = low_latency_buffer(me), [LowLatency(me), LowLatency(me)]
    inputs = [step.combine_args(step.dispatch(buffer)) for step in steps]

    def model():
        """Each layer sends before the other micro-batch's hook has run."""
        sent = []
        for layer in range(60):
            sent.append(zero_copy_send(buffer, inputs[layer % 2]))
            if layer > 0:
                sent[-2][2]()
        sent[-1][2]()
        return sent

    # Two graphs, as for two batch sizes.
    for run in [capture(me, model), capture(me, model)] if me.cuda else [model]:
        sent = run()
        assert all(buffer.runtime.in_heap(rows) for rows, _, _ in sent)
        assert len({rows.data_ptr() for rows, _, _ in sent}) == 2
        for layer in (0, 1, 58, 59):
            steps[layer % 2].check_combine(sent[layer][1])

    # An eager combine in flight shares no buffer with a graph.
    rows, sums, hook = zero_copy_send(buffer, inputs[0])
    assert (rows.data_ptr() in {each.data_ptr() for each, _, _ in sent}) != me.cuda
    hook()
    steps[0].check_combine(sums)


@on_ranks(2, worlds=TORCH)
def test_zero_copy_without_a_heap(me):
    buffer, step = low_latency_buffer(me, options={"heap_bytes": 0}), LowLatency(me)
    rows, sums, hook = zero_copy_send(buffer, step.combine_args(step.dispatch(buffer)))
    hook()
    assert not buffer.runtime.in_heap(rows)
    step.check_combine(sums)


@on_ranks(2, worlds=TORCH)
def test_v1_follows_the_sms_of_each_call(me):
    """vLLM calls set_num_sms around each forward pass, long after it has made its buffer."""
    from deep_ep import Buffer, Config

    buffer = low_latency_buffer(me, "direct", {"num_sms": 4})
    spy, step = Spy(buffer), Normal(me)

    def budgets(**config):
        handle = step.dispatch(buffer, **config)
        step.cached(buffer, handle, **config)
        step.combine(buffer, handle, **config)
        return spy.budgets()

    with mock.patch.object(Buffer, "num_sms", Buffer.num_sms):
        unchosen = Buffer.get_dispatch_config(me.size)
        for config in (None, unchosen, Config(), Config(Buffer.num_sms, 8, 512)):
            assert budgets(config=config) == [None] * 3
        for sms in (2, 20, 6):
            Buffer.set_num_sms(sms)
            assert budgets() == budgets(config=Buffer.get_combine_config(me.size)) == [sms] * 3
        assert budgets(config=unchosen) == [None] * 3
        assert budgets(config=Config(8 + 2 * me.rank)) == [8 + 2 * me.rank] * 3
        with mock.patch.object(Buffer, "get_combine_config", staticmethod(lambda _: Config(2))):
            assert budgets() == [6, 6, 2]
        LowLatency(me).round_trip(buffer, hook=True)
        assert spy.budgets() == [None] * 2

    for config, words in ((Config(-2), "num_sms is -2"), (14, "must be a Config")):
        with rejected(buffer, words):
            buffer.dispatch(**step.dispatch_args(), config=config if me.rank else None)


@on_ranks(2, worlds=TORCH)
def test_v2_follows_the_sms_of_each_call(me):
    buffer, step = v2_buffer(me, "direct"), Elastic(me)
    spy, default = Spy(buffer), buffer.get_theoretical_num_sms(step.experts, step.topk)
    assert default == max(4, -(-buffer.runtime.info.num_sms // 2) * 2)
    for first, second, wanted in ((0, 0, [None, None]), (6, 0, [6, 6]), (2, 8, [2, 8])):
        results = buffer.dispatch(**step.dispatch_args(), num_sms=first)
        step.check_dispatch(results)
        assert results[3].num_sms == (first or default)
        step.check_combine(buffer.combine(**step.combine_args(results[3]), num_sms=second))
        assert spy.budgets() == wanted


@on_nodes("1", worlds=TORCH)
def test_the_hints_grow_with_a_decode_batch_only(me):
    from deep_ep import Buffer, ElasticBuffer

    for ranks in (2, 8, 32, 64):
        for tokens in (1, 128, 256, 1024):
            hint = Buffer.get_low_latency_rdma_size_hint(tokens, 7168, ranks, 256)
            assert ferry_ep.window_needed(ranks, tokens, 2 * 7168, 8) <= hint
    hint = ElasticBuffer.get_buffer_size_hint
    assert hint(Members(me), 1024, 7168) > hint(Members(me), 4096, 7168) > hint(Members(me), 1, 8)


@on_ranks(2, worlds=TORCH)
def test_a_declared_decode_batch_stays_on_the_fast_path(me):
    from deep_ep import Buffer

    torch, most, hidden, topk = me.torch, 600, 7168, 2
    x = torch.ones(most, hidden, dtype=torch.bfloat16, device=me.device)
    ids = torch.arange(topk, device=me.device).repeat(most, 1)
    weights = torch.ones(most, topk, device=me.device)
    hint = Buffer.get_low_latency_rdma_size_hint(most, hidden, me.size, 2)

    # The ranks need not offer the same number of bytes.
    buffer = low_latency_buffer(me, num_rdma_bytes=hint if me.rank else MIB)
    assert buffer.runtime.settings["window_bytes"] == hint
    rows, _, handle, *_ = hooked(
        buffer.low_latency_dispatch(x, ids, most, 2, use_fp8=False, return_recv_hook=True)
    )
    sums, *_ = hooked(buffer.low_latency_combine(rows, ids, weights, handle, return_recv_hook=True))
    assert (sums == topk).all()
    assert me.spans or buffer.runtime.info.slow_calls == ferry_ep.SlowCalls()

    shape = {"num_max_tokens_per_rank": most, "hidden": hidden}
    for arguments in (shape, {"num_bytes": hint, "num_max_tokens_per_rank": 0, "hidden": 0}):
        assert v2_buffer(me, **arguments).runtime.settings["window_bytes"] == hint


@on_ranks(1, worlds=("cpu",))
def test_a_buffers_window_is_bounded(me):
    from deep_ep import Buffer

    def window(buffer):
        return buffer.runtime.settings["window_bytes"]

    largest = Buffer.get_low_latency_rdma_size_hint(1024, 8192, 1, 8)
    assert window(low_latency_buffer(me, num_rdma_bytes=1e12)) == largest
    assert window(low_latency_buffer(me, num_rdma_bytes=1)) is None
    assert window(low_latency_buffer(me, num_rdma_bytes=80 * MIB)) == 80 * MIB
    assert window(v1_buffer(me, num_rdma_bytes=largest)) is None
    assert window(low_latency_buffer(me, "staged", num_rdma_bytes=largest)) == MIB


@on_ranks(1, worlds=("cpu",))
def test_a_late_tensor_catches_up_before_each_use(me):
    """Only a GPU's tables are of this kind. Here each catch-up adds one."""
    from ferry_ep.compat.late_tensor import late_tensor

    torch = me.torch
    values = torch.zeros(2, 2)
    late = late_tensor(values, lambda: values.add_(1))
    assert (late.shape, late.dtype, late.dim(), values.sum()) == ((2, 2), torch.float32, 2, 0)
    row, copied = late[0], late.clone()
    assert (row.tolist(), type(copied), copied.max()) == ([3, 3], torch.Tensor, 2)
    assert torch.cat([row, row]).max() == 4
    assert type(copy.deepcopy(late)) is torch.Tensor
    doubled = torch.compile(lambda table: table * 2, backend="eager")
    for _ in range(2):
        before = values.max().item()
        assert doubled(late).max() == 2 * values.max() > 2 * before
