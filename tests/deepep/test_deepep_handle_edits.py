"""What a caller edits in a handle takes effect, as in DeepEP, or raises."""

import copy
from unittest import mock

import numpy as np
import pytest
from support.deepep import low_latency_buffer, rejected, same, v1_buffer, v2_buffer, waited
from support.deepep_v1 import LowLatency, Normal
from support.deepep_v2 import Elastic
from support.graphs import capture
from support.worlds import ONE_CUDA, TORCH, on_ranks


def replaced(handle, place, item):
    return (*handle[:place], item, *handle[place + 1 :])


@on_ranks(2, worlds=TORCH)
def test_v1_takes_copies_of_its_tables_and_refuses_other_values(me):
    buffer, step = v1_buffer(me), Normal(me)
    handle, other = step.dispatch(buffer), Normal(me, tokens=(3, 2)).dispatch(buffer)
    offloaded = [
        each.cpu().to(me.device, copy=True) if hasattr(each, "cpu") else each for each in handle
    ]
    step.combine(buffer, offloaded)
    step.cached(buffer, offloaded)

    for edited, words in (
        (replaced(handle, 0, handle[0] + 1), r"handle\[0\] has been replaced with other values"),
        (replaced(handle, 3, handle[3][:-1]), r"handle\[3\] .* another shape"),
        (replaced(handle, 3, None), r"handle\[3\] has been replaced with a NoneType"),
        (replaced(handle, 5, handle[3]), r"handle\[5\] has been given a value"),
        (replaced(other, 1, handle[1]), r"handle\[0\] has been replaced"),
        (handle[:5], "has 5 items"),
    ):
        with rejected(buffer, words):
            buffer.combine(**step.combine_args(handle) | {"handle": edited})
        with rejected(buffer, words):
            buffer.dispatch(**step.cached_args(handle) | {"handle": edited})

    with rejected(buffer, "is_token_in_rank has been replaced with other values"):
        buffer.dispatch(**step.cached_args(replaced(handle, 4, ~handle[4])))
    handle[3].add_(1)
    with rejected(buffer, r"handle\[3\] has been changed in place"):
        buffer.combine(**step.combine_args(handle))


@on_ranks(2, worlds=TORCH)
def test_v1_notices_a_reused_mask_only_where_deepep_reads_it(me):
    buffer, step = v1_buffer(me), Normal(me)
    args = step.dispatch_args()
    args["is_token_in_rank"] = args["is_token_in_rank"].clone()
    handle = buffer.dispatch(**args)[4]
    args["is_token_in_rank"].zero_()
    step.combine(buffer, handle)
    with rejected(buffer, "is_token_in_rank has been changed in place"):
        buffer.dispatch(**step.cached_args(handle))


@on_ranks(2, worlds=TORCH)
def test_a_low_latency_handle_takes_only_another_hidden_size(me):
    buffer, step = low_latency_buffer(me), LowLatency(me)
    args = step.dispatch_args()
    narrow = args | {"x": args["x"][:, :16].contiguous(), "use_fp8": False}
    handle = replaced(buffer.low_latency_dispatch(**narrow)[2], 3, step.hidden)
    args = step.combine_args(replaced(handle, 1, handle[1].clone()))
    buffer.get_next_low_latency_combine_buffer(handle).copy_(args["x"])
    step.check_combine(buffer.low_latency_combine(**args, zero_copy=True)[0])

    for edited, words in (
        (replaced(handle, 0, handle[0].clone()), "must come from low_latency_dispatch"),
        (replaced(handle, 1, handle[1] + 1), r"handle\[1\] has been replaced with other values"),
        (replaced(handle, 2, step.most + 1), "max tokens, experts"),
        (replaced(handle, 3, "wide"), "hidden size is 'wide'"),
        (replaced(handle, 4, step.experts + 2), "max tokens, experts"),
    ):
        with rejected(buffer, words):
            buffer.low_latency_combine(**args | {"handle": edited})
    handle[0].zero_()
    with rejected(buffer, "changed in place"):
        buffer.low_latency_combine(**args)


def summed_by_token(torch, rows, metadata):
    """As LightLLM does: one row for each arrival, which the first slot of the metadata lists."""
    listed = metadata[:, 2:].long()
    valid = (listed >= 0) & (listed < len(rows))  # Entries past the last arrival hold anything.
    terms = rows[listed.where(valid, 0)].float().where(valid[..., None], 0)
    sums = sum(terms.unbind(1)).to(rows.dtype)
    compact = torch.full_like(metadata, -1)
    compact[:, :2], compact[:, 2] = metadata[:, :2], torch.arange(len(sums), device=sums.device)
    return sums, compact


@pytest.mark.parametrize("sync", [True, False])
@on_ranks(3, worlds=TORCH)
def test_v2_combines_the_rows_that_its_metadata_lists(me, sync):
    buffer = v2_buffer(me, "mixed")
    for how in ("assigned", "by a kernel"):
        step = Elastic(me, expand=True, sync=sync, alignment=4)
        handle = buffer.dispatch(**step.dispatch_args())[3]
        args = step.combine_args(handle, weights=False)
        if me.rank > 0:  # The ranks need not agree.
            args["x"], compact = summed_by_token(me.torch, args["x"], handle.recv_src_metadata)
            if how == "assigned":
                handle.recv_src_metadata = compact
            else:
                handle.recv_src_metadata.data.copy_(compact)  # This changes no version.
        results = waited(buffer.combine(**args, async_with_compute_stream=how == "assigned"))
        step.check_combine(results, weights=False)


@on_ranks(2, worlds=TORCH)
def test_v2_takes_weights_from_where_the_rows_went(me):
    buffer, step = v2_buffer(me), Elastic(me, expand=True)
    handle = step.dispatch(buffer)
    args, listed = step.combine_args(handle), handle.recv_src_metadata[:, 2:]
    listed.copy_(listed.where(listed < 0, len(args["x"]) - 1 - listed))
    args["x"], args["topk_weights"] = args["x"].flip(0), args["topk_weights"].flip(0)
    step.check_combine(buffer.combine(**args))
    with rejected(buffer, "recv_src_metadata has been changed in place"):
        buffer.dispatch(**step.cached_args(handle))

    handle.recv_src_metadata = handle.recv_src_metadata + 1000
    sums = me.get(buffer.combine(**args)[0]).astype(np.float32)
    assert np.isnan(sums).all(1).tolist() == (step.ids[me.rank] >= 0).any(1).tolist()
    handle.recv_src_metadata = listed
    with rejected(buffer, "recv_src_metadata must be int32"):
        buffer.combine(**args)


@on_ranks(2, worlds=ONE_CUDA)
def test_a_graph_follows_edited_metadata(me):
    buffer, step = v2_buffer(me), Elastic(me, expand=True, sync=False)
    args, rows = step.dispatch_args(), step.combine_args(None, weights=False)["x"]

    def layer():
        handle = buffer.dispatch(**args)[3]
        sums, handle.recv_src_metadata = summed_by_token(me.torch, rows, handle.recv_src_metadata)
        return buffer.combine(sums, handle)

    step.check_combine(layer(), weights=False)
    step.check_combine(capture(me, layer)(), weights=False)


@on_ranks(2, worlds=TORCH)
def test_v2_refuses_the_edits_that_it_cannot_follow(me):
    buffer, step = v2_buffer(me), Elastic(me)
    handle = step.dispatch(buffer)
    for name, value, matters_to_combine in (
        ("do_expand", True, True),
        ("num_experts", 2 * step.experts, True),
        ("num_max_tokens_per_rank", 99, True),
        ("topk_idx", handle.topk_idx - 1, True),
        ("recv_src_metadata", handle.recv_src_metadata.flip(0), True),
        ("psum_num_recv_tokens_per_scaleup_rank", None, True),
        ("psum_num_recv_tokens_per_expert", handle.psum_num_recv_tokens_per_expert + 1, False),
        ("num_recv_tokens", 1, False),
        ("expert_alignment", 8, False),
    ):
        edited = copy.copy(handle)
        setattr(edited, name, value)
        with rejected(buffer, f"handle.{name} has been"):
            buffer.dispatch(**step.cached_args(edited))
        if matters_to_combine:
            with rejected(buffer, f"handle.{name} has been"):
                buffer.combine(**step.combine_args(edited))
        else:
            step.combine(buffer, edited)

    args = step.dispatch_args()
    ids = args["topk_idx"] = args["topk_idx"].clone()
    handle = buffer.dispatch(**args, do_handle_copy=False)[3]
    same(me, handle.topk_idx, step.ids[me.rank], "handle.topk_idx")
    ids.fill_(-1)
    with rejected(buffer, "handle.topk_idx has been changed in place"):
        buffer.combine(**step.combine_args(handle))


@on_ranks(1, worlds=("cpu",))
def test_v2_follows_the_sms_of_a_handle(me):
    buffer, step = v2_buffer(me), Elastic(me)
    handle = step.dispatch(buffer)
    handle.num_sms = 6
    with mock.patch.object(buffer.runtime, "engine", wraps=buffer.runtime.engine) as engine:
        step.combine(buffer, handle)
    assert (handle.num_sms, engine.combine.call_args.args[-1].num_sms) == (6, 6)


@on_ranks(1, worlds=("cpu",))
def test_a_late_tables_version_is_its_own_and_costs_no_fill(me):
    """Only a GPU makes late tables. A fill would change the version that is being asked for."""
    from ferry_ep.compat.late_tensor import late_tensor

    framework, table, fill = v1_buffer(me)._framework, me.torch.zeros(3), mock.Mock()
    late = late_tensor(table, fill)
    before = framework.version(late)
    fill.assert_not_called()
    late[1:].add_(1)
    assert before != framework.version(late) == framework.version(table)
    assert framework.describe(late) == framework.describe(table)
