"""`deep_ep.ElasticBuffer` and `deep_ep.EPBuffer`."""

import itertools
import time
from pathlib import Path

import numpy as np
import pytest
from support.data import put_as
from support.deepep import each, rejected, same, v2_buffer
from support.deepep_oracle import round_up
from support.deepep_v2 import Elastic
from support.failures import raises, sticks
from support.worlds import TORCH, on_nodes, on_ranks

CULPRIT = 1
MODES = [{"expand": e, "sync": s} for e, s in itertools.product((False, True), (True, False))]


@pytest.mark.parametrize("path", ["small", "mixed"])
@on_ranks(3, worlds=TORCH)
def test_round_trips(me, path):
    buffer = v2_buffer(me, path, deterministic=path == "small")
    cases = (
        {},
        {"tokens": (140, 0, 31), "most": 140, "topk": 6, "alignment": 8},
        {"tokens": (0, 5, 0), "most": 5, "hidden": 37, "experts": 7, "alignment": 3},
        {"tokens": (0,)},
        {"topk": 2, "experts": 2},
        {"routing": "last", "topk": 1, "tokens": (16,)},
        {"hidden": 256, "scales": (2, "float32"), "alignment": 4},
    )
    for turn, (case, mode) in enumerate(itertools.product(cases, MODES)):
        Elastic(me, **case, **mode).round_trip(buffer, biases=turn % 3)
    Elastic(me, tokens=(3,), topk=33, experts=2100, expand=True).round_trip(buffer)


@on_ranks(1, worlds=TORCH)
def test_one_rank_and_the_tuning_calls(me):
    buffer = v2_buffer(me)
    sms = buffer.get_theoretical_num_sms(256, 8)
    most = me.torch.cuda.get_device_properties(me.device).multi_processor_count if me.cuda else sms
    assert sms % 2 == 0
    assert 4 <= sms <= most
    for mode in MODES:
        step = Elastic(me, **mode)
        tuning = {"num_sms": sms, "num_qps": buffer.get_theoretical_num_qps(sms)}
        handle = step.dispatch(buffer, **tuning)
        assert handle.num_sms == sms
        step.combine(buffer, handle, **tuning)
        step.cached(buffer, handle, num_sms=sms)
        step.cached(buffer, handle, num_experts=step.experts)


@on_ranks(3, worlds=TORCH)
def test_defaults_statistics_and_handles(me):
    from deep_ep import EPHandle

    buffer, step = v2_buffer(me), Elastic(me)
    x, ids = step.mine(step.x), step.mine(step.ids)
    results = buffer.dispatch(x, ids, num_experts=step.experts)
    step.check_dispatch(results, weights=False)
    assert isinstance(results[3], EPHandle)
    assert results[3].num_sms > 0
    assert results[3].topk_idx.data_ptr() != ids.data_ptr()
    shared = buffer.dispatch(x, ids, num_experts=step.experts, do_handle_copy=0)[3]
    assert shared.topk_idx.data_ptr() == ids.data_ptr()
    ids.fill_(-1)
    step.combine(buffer, results[3])

    for mode in MODES:
        step = Elastic(me, alignment=4, **mode)
        stats = me.put(np.full(step.local, 5, np.int32))
        handle = step.dispatch(buffer, weights=False, cumulative_local_expert_recv_stats=stats)
        same(me, stats, 5 + step.counts(), "the statistics")
        handle.recv_src_metadata = handle.recv_src_metadata[: step.arrivals().sum()].clone()
        Elastic(me, most=20).round_trip(buffer)
        for weights in (True, False):
            step.cached(buffer, handle, weights)
            step.combine(buffer, handle, weights)


@on_ranks(2, worlds=TORCH)
def test_a_cached_dispatch_does_not_inherit_expansion(me):
    buffer, step = v2_buffer(me), Elastic(me, expand=True, alignment=4)
    handle = step.dispatch(buffer)
    step.expand = False
    step.cached(buffer, handle)


@on_ranks(3, worlds=TORCH)
def test_zero_padding_and_the_layouts_of_scales(me):
    buffer = v2_buffer(me, "mixed")
    for mode, columns in itertools.product(MODES, (0, 1)):
        scales = 3, "int32" if columns else "float32"
        step = Elastic(me, hidden=48, scales=scales, alignment=5, **mode)
        flags = {"use_tma_aligned_col_major_sf": columns, "do_zero_padding": int(step.expand)}
        args = step.dispatch_args()
        args["x"] = args["x"][0], put_as(me, step.x[me.rank][1], "transposed")
        first = buffer.dispatch(**args, **flags)
        step.check_dispatch(first)
        again = {name: args[name] for name in ("x", "topk_weights", "do_expand")}
        for results in (first, buffer.dispatch(**again, handle=first[3], **flags)):
            step.check_rows(results, step.x, step.weights)
            strides = (1, round_up(step.height(), 4)) if columns else (3, 1)
            assert results[0][1].stride() == strides
            if step.expand:
                gaps = np.setdiff1d(np.arange(step.aligned().sum()), step.used()[0])
                for part in (*each(me.get, results[0]), me.get(results[2])):
                    assert not part[gaps].view(np.uint8).any()


def check_sums(me, settings):
    for hybrid, multiple, path in settings:
        allowed = {"allow_hybrid_mode": hybrid, "allow_multiple_reduction": multiple}
        buffer = v2_buffer(me, path, {"window_bytes": 16 << 20}, **allowed)
        for expand in (False, True):
            step = Elastic(me, expand=expand, hybrid=hybrid, multiple=multiple, topk=8, hidden=72)
            handle = step.dispatch(buffer)
            for biases in range(3):
                step.combine(buffer, handle, multiple or not expand, biases)
        if not multiple:
            args = step.combine_args(handle)
            with rejected(buffer):
                buffer.combine(**args)


@pytest.mark.nodes("1")
@on_ranks(4, worlds=TORCH)
def test_partial_sums_go_by_their_highest_slot(me):
    check_sums(me, [(True, True, "small"), (True, True, "direct"), (True, False, "staged")])


@on_nodes("2x2", worlds=TORCH)
def test_scale_up_domains_are_a_stage_of_the_sum(me):
    check_sums(me, [(True, True, "small"), (False, True, "direct"), (True, False, "mixed")])


@on_nodes("3x3", "interleaved", worlds=("cpu",))
def test_sums_on_more_nodes(me):
    check_sums(me, [(True, True, "mixed")])


@on_ranks(2, worlds=TORCH)
def test_a_barrier_waits_for_every_rank(me):
    buffer = v2_buffer(me)
    for turn, flags in enumerate([(), (False, False, False), (1, 1, 0)]):
        mark = Path(me.folder, f"mark-{turn}")
        if me.rank == turn % 2:
            time.sleep(0.05)
            mark.touch()
        buffer.barrier(*flags)
        if me.cuda and turn < 2:
            me.torch.cuda.current_stream().synchronize()
        assert mark.exists()


@on_ranks(3, worlds=TORCH)
def test_deferred_epilogues(me):
    from deep_ep import EventOverlap

    buffer = v2_buffer(me, kind="EPBuffer")
    Elastic(me).round_trip(buffer)
    deferred = {"defer_epilogue": True, "async_with_compute_stream": True}

    def finish(event, method):
        assert isinstance(event, EventOverlap)
        results = getattr(event, method)()
        assert (event.wait(), event.current_stream_wait()) == (None, None)
        return results

    for mode, method in itertools.product(MODES, ("wait", "current_stream_wait")):
        step = Elastic(me, **mode)
        results = finish(buffer.dispatch(**step.dispatch_args(), **deferred), method)
        assert len(results) == 4
        step.check_dispatch(results)
        step.check_cached(
            finish(buffer.dispatch(**step.cached_args(results[3]), **deferred), method)
        )

        args = step.combine_args(results[3], biases=1)
        bias, args["bias"] = args["bias"], me.torch.zeros_like(args["bias"])
        event = buffer.combine(**args, **deferred)
        me.synchronize()
        args["bias"].copy_(bias)
        results = finish(event, method)
        assert len(results) == 2
        step.check_combine(results, biases=1)


@on_ranks(3, worlds=TORCH)
def test_one_ranks_bad_input_raises_on_all(me):
    torch, buffer, step = me.torch, v2_buffer(me), Elastic(me)
    handle = step.dispatch(buffer)
    ids = step.ids[me.rank].copy()
    ids[0, 0] = step.experts

    def spoiled(args, change):
        return args | (change if me.rank == CULPRIT else {})

    args = step.dispatch_args()
    for change in (
        {"x": args["x"][:-1]},
        {"topk_idx": None},
        {"topk_idx": me.put(ids)},
        {"topk_weights": args["topk_weights"].double()},
        {"num_experts": 2 * step.experts},
        {"num_max_tokens_per_rank": 2},
        {"do_zero_padding": True},
        {"cumulative_local_expert_recv_stats": torch.zeros(1, device=me.device)},
    ):
        with raises():
            buffer.dispatch(**spoiled(args, change))

    for change in ({"topk_idx": args["topk_idx"]}, {"do_cpu_sync": True}, {"x": args["x"][:-1]}):
        cached = spoiled(step.cached_args(handle), change)
        with sticks(me, buffer.runtime, f"rank {CULPRIT}"):
            buffer.dispatch(**cached)

    args = step.combine_args(handle, biases=1)
    for change in (
        {"x": args["x"][:-1]},
        {"handle": None},
        {"bias": args["bias"][:-1]},
        {"topk_weights": args["topk_weights"][:-1]},
    ):
        with sticks(me, buffer.runtime, f"rank {CULPRIT}", scattered=True):  # It is two combines.
            buffer.combine(**spoiled(args, change))
    step.round_trip(buffer)
