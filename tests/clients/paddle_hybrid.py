"""PaddleFleet's calls to `HybridEPBuffer`, for a rank of test_paddle.py."""

import numpy as np
import paddle

HIDDEN, LOCAL, TOKENS, PAD = 128, 2, 10, 4


def check_hybrid(group):
    from paddlefleet_ops import hybrid_ep

    ranks, rank = group.world_size, group.rank
    rng = np.random.default_rng(5)
    x = rng.integers(0, 8, (ranks, TOKENS, HIDDEN)).astype(np.float32)
    routes = rng.random((ranks, TOKENS, ranks * LOCAL)) < 0.4
    probs = rng.random(routes.shape, np.float32)
    here = routes.reshape(ranks * TOKENS, ranks, LOCAL)[:, rank]
    padded = -(-here.sum(0) // PAD) * PAD
    used = int(padded.sum())

    buffer = hybrid_ep.HybridEPBuffer(
        group=group,
        hidden_dim=HIDDEN,
        max_num_of_tokens_per_rank=TOKENS,
        num_local_experts=LOCAL,
        use_fp8=False,
        num_sms_dispatch_api=None,
        load_cached_kernels=True,
    )
    assert buffer.group is group
    assert (buffer.config.hidden_dim, buffer.config.num_of_experts_per_rank) == (HIDDEN, LOCAL)
    hidden = paddle.to_tensor(x[rank]).astype("bfloat16")
    routing = {
        "routing_map": paddle.to_tensor(routes[rank]),
        "probs": paddle.to_tensor(probs[rank]),
        "pad_multiple": PAD,
    }
    waited = buffer.dispatch_with_permute(hidden=hidden, **routing)
    assert waited[3].tolist() == padded.tolist()

    rows, weights, scales, counts, handle = buffer.dispatch_with_permute(
        hidden=hidden.astype("float8_e4m3fn"),
        use_fp8=True,
        scaling_factor=paddle.ones([TOKENS, 1]),
        num_permuted_tokens=used + 30,
        non_blocking=True,
        **routing,
    )
    assert (rows.dtype, scales.shape) == (paddle.float8_e4m3fn, [used + 30, 1])
    assert counts.tolist() == padded.tolist()
    assert len(handle) == 9
    assert handle[4][: handle[3].item()].astype("int64").sum(0).tolist() == here.sum(0).tolist()
    assert "UINT8" in str(handle[7].token_data_type)

    # It cuts off the spare rows, and for the backward pass puts another config into the handle.
    rows, weights = rows.astype("bfloat16")[:used], weights[:used]
    sums, dense = buffer.combine_with_unpermute(hidden=rows, probs=weights, handle=handle)
    assert np.array_equal(sums.astype("float32").numpy(), x[rank] * routes[rank].sum(1)[:, None])
    assert np.array_equal(dense.numpy(), probs[rank] * routes[rank])
    config = buffer.update_template_config(
        hidden_dim=HIDDEN,
        num_of_tokens_per_rank=handle[6],
        num_local_experts=handle[7].num_of_experts_per_rank,
        use_fp8=False,
    )
    assert "UINT8" not in str(config.token_data_type)
    again, *_ = buffer.dispatch_with_permute(
        hidden=hidden,
        handle=(*handle[:7], config, handle[8]),
        num_permuted_tokens=used,
        pad_multiple=PAD,
    )
    assert np.array_equal(again.numpy(), waited[0].numpy())
    assert handle[-1].item() == 0
    buffer.destroy()
