"""The compiled operators of vLLM's CPU runner that greedy decoding needs, in torch."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops


def operator(function):
    setattr(_cpu_ops, function.__name__, function)


def spans(values, starts):
    """Each request's place in the batch, its value, and the slice of its tokens."""
    starts = starts.tolist()
    return [(i, v, slice(starts[i], starts[i + 1])) for i, v in enumerate(values.tolist())]


@operator
def gather_block_table_cpu(table, out, requests, blocks, rows):
    for i, request in enumerate(requests.tolist()):
        out[i, : blocks[request]] = table[request, : blocks[request]]


@operator
def compute_slot_mapping_cpu(table, out, requests, starts, positions, size, enabled, padding):
    out.fill_(padding)
    for _, request, span in spans(requests, starts) if enabled else ():
        out[span] = table[request, positions[span] // size] * size + positions[span] % size


@operator
def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prompt_lengths, done):
    for _, request, span in spans(requests, starts):
        if done[request] < prompt_lengths[request]:
            ids[span] = tokens[request, done[request] :][: span.stop - span.start]


@operator
def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
    lengths.zero_()
    for i, request, span in spans(requests, starts):
        positions[span] = done[request] + torch.arange(span.stop - span.start)
        lengths[i] = done[request] + span.stop - span.start


@operator
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prompt_lengths, *_):
    for i, request, span in spans(requests, starts):
        if lengths[i] > prompt_lengths[request]:
            ids[span.stop - 1] = last[request].item()
    return starts[1 : len(requests) + 1].long() - 1


@operator
def post_update_cpu(requests, done, last, bins, sampled, counts, rejected, starts, tokens, total):
    for i, request, span in spans(requests, starts):
        if request < 0:
            continue
        if counts[i]:
            last[request] = tokens[request, total[request]] = sampled[i, 0].item()
            total[request] += 1
        done[request] += span.stop - span.start - rejected[i]


@operator
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@operator
def cpu_attn_get_scheduler_metadata(**_):
    return None


@operator
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    (real,) = (slots >= 0).nonzero(as_tuple=True)
    block, offset = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
    key_cache[block, :, offset], value_cache[block, :, offset] = key[real], value[real]


@operator
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    size = key_cache.shape[2]
    for i, length, span in spans(seq_lens, query_start_loc):
        positions = torch.arange(length)
        place = block_table[i, positions // size].long(), slice(None), positions % size
        heads = (
            each.transpose(0, 1) for each in (query[span], key_cache[place], value_cache[place])
        )
        causal = positions <= positions[span.start - span.stop :, None]
        y = scaled_dot_product_attention(*heads, causal, scale=scale, enable_gqa=True)
        output[span] = y.transpose(0, 1).reshape(output[span].shape)
