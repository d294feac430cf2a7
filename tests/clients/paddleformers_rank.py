"""One rank of test_paddle.py: the MoE layer of PaddleFormers' DeepSeek-V3 pre-training.

PaddleFormers' files are untouched. Each check says which kernel Paddle's CPU build lacks for it.
"""

import importlib.util
import logging
import os
import sys
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from ferry_ep.compat.paddle import install
from paddle.distributed import fleet
from paddle_rank import leave

PACKAGE = "paddleformers.cli.train.deepseek_v3_pretrain"
UNUSED = (
    *("requests", "requests.exceptions", "requests.adapters", "omegaconf"),
    *("aistudio_sdk", "aistudio_sdk.file_download", "aistudio_sdk.hub"),
)
HIDDEN, INNER, EXPERTS, TOPK = 32, 16, 8, 3


def load_modeling():
    """It is installed without its dependencies, which download, parse arguments and colour logs."""
    os.environ.update(PF_HOME=os.getcwd(), HF_HUB_OFFLINE="1")
    sys.modules.update({name: mock.MagicMock(__spec__=mock.Mock()) for name in UNUSED})
    sys.modules["colorlog"] = mock.Mock(ColoredFormatter=lambda *_, **__: logging.Formatter())
    sys.modules.setdefault("six", mock.Mock(add_metaclass=lambda _: lambda cls: cls))
    vars(importlib.import_module("huggingface_hub")).setdefault("repo_type_and_id_from_hf_id", None)
    # The package's `__init__` would import the whole trainer.
    sys.modules[PACKAGE] = importlib.util.module_from_spec(importlib.util.find_spec(PACKAGE))
    return importlib.import_module(f"{PACKAGE}.modeling")


def random(seed, *shape):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) / shape[-1] ** 0.5
    return paddle.to_tensor(values, stop_gradient=False)


def all_weights():
    experts = [
        (random(e, HIDDEN, 2 * INNER), random(e + EXPERTS, INNER, HIDDEN)) for e in range(EXPERTS)
    ]
    return random(99, HIDDEN, EXPERTS), experts


def make_layer(modeling):
    config = modeling.DeepseekV2FastConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=INNER,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=TOPK,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        using_flex_token=True,
        token_drop_steps=0,
        router_aux_loss_coef=0.0,
        dsv3_use_fp8_gemm=False,
        offline_quant_expert_weight=False,
    )
    modeling.set_global_step(0)
    layer, (gate, experts) = modeling.DeepseekV2MoE(config), all_weights()
    layer.gate.weight.set_value(gate)
    for expert, (up, down) in zip(layer.experts, experts, strict=True):
        if expert is not None:
            expert.gate_up_fused_proj.weight.set_value(up)
            expert.down_proj.weight.set_value(down)
    return layer


def dense(x, gate, experts):
    """Every expert on every token, weighted by the normalised top-k of the scores."""
    scores = F.sigmoid(x @ gate)
    kept = scores * (scores >= scores.topk(TOPK)[0][..., -1:]).astype("float32")
    probs = 2.5 * kept / kept.sum(-1, keepdim=True)
    return sum(
        probs[..., e : e + 1] * (F.swiglu(x @ up) @ down) for e, (up, down) in enumerate(experts)
    )


def assert_close(got, want):
    want = want.numpy()
    np.testing.assert_allclose(got.numpy(), want, rtol=1e-4, atol=1e-5 * np.abs(want).max())


def check_layer(layer, group):
    def inputs():
        return [random(50 + rank, 2, 9 + rank, HIDDEN) for rank in range(group.world_size)]

    x = inputs()[group.rank]
    with pytest.raises(RuntimeError, match="`restrict_nonzero` is not registered"):
        layer(x)
    with mock.patch.object(paddle.tensor.search, "_restrict_nonzero", nonzero):
        y = layer(x)
    (y * y).sum().backward()

    plain_x, (gate, experts) = inputs(), all_weights()
    gates = [gate.detach().clone() for _ in plain_x]  # Each rank's gradient is its own tokens'.
    for each in gates:
        each.stop_gradient = False
    plain = [dense(*own, experts) for own in zip(plain_x, gates, strict=True)]
    sum((each * each).sum() for each in plain).backward()
    assert_close(y, plain[group.rank])
    assert_close(x.grad, plain_x[group.rank].grad)
    assert_close(layer.gate.weight.grad, gates[group.rank].grad)
    held = [
        (own, want) for own, want in zip(layer.experts, experts, strict=True) if own is not None
    ]
    assert len(held) == EXPERTS // group.world_size
    for expert, (up, down) in held:
        assert_close(expert.gate_up_fused_proj.weight.grad, up.grad)
        assert_close(expert.down_proj.weight.grad, down.grad)


def nonzero(mask, count):
    """For the kernel that takes the count from the host, which here is Ferry's."""
    found = paddle.nonzero(mask)
    assert found.shape[0] == count
    return found


def check_overlapped_fp8_nodes(layer, group):
    """The schedule's communication, around the quantiser and GEMMs that need a GPU."""
    from paddlefleet_ops import deep_ep

    nodes, dispatcher = sys.modules[f"{PACKAGE}.moe_layer"], layer.token_dispatcher
    x, probs = random(group.rank, 12, 128), F.softmax(random(7 + group.rank, 12, EXPERTS))
    with pytest.raises(RuntimeError, match="`fp8_quant_blockwise` is not registered"):
        nodes.Fp8DispatchQuantNode(dispatcher, True).forward(x, probs, probs)

    def overlapped():
        event = deep_ep.get_event_from_calc_stream(group.id)
        return {"previous_event": event, "async_finish": True, "allocate_on_comm_stream": True}

    def widened(pair):
        return pair[0].astype("float32") * pair[1]

    pair = x.astype("float8_e4m3fn"), paddle.full([12, 1], 2.0**group.rank)
    weights, ids = probs.topk(TOPK)
    owners = ids.numpy() // (EXPERTS // group.world_size)
    want = widened(pair) * paddle.to_tensor([[float(len(set(each)))] for each in owners])
    dispatch, combine = nodes.Fp8DispatchNode(dispatcher), nodes.Fp8CombineNode(dispatcher)
    rows, _, own_weights = dispatch.forward(pair, ids, weights, **overlapped())
    assert_close(combine.forward(widened(rows), **overlapped()), want)
    again = combine.backward(pair, **overlapped())
    total, returned = dispatch.backward(widened(again), own_weights, **overlapped())
    assert_close(total, want)
    assert_close(returned, weights)

    # It asks the runtime for the group's stream, to quantise there. The CPU build has no streams.
    quantize = nodes.Fp8CombineQuantNode(dispatcher, True, group)
    with (
        mock.patch.object(paddle.device, "Stream", side_effect=NotImplementedError) as stream,
        pytest.raises(NotImplementedError),
    ):
        quantize.backward(x, deep_ep.get_event_from_calc_stream(group.id))
    stream.assert_called_once_with(stream_base=None)


def main():
    install()
    modeling = load_modeling()
    ranks, strategy = paddle.distributed.get_world_size(), fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": 1,
        "sharding_degree": ranks,
        "ep_degree": ranks,
        "order": ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"],
    }
    fleet.init(is_collective=True, strategy=strategy)
    groups = fleet.get_hybrid_communicate_group()
    groups.expert_parallel_group = groups.get_expert_parallel_group()  # As its trainer does.
    layer = make_layer(modeling)
    check_layer(layer, layer.moe_group)
    check_overlapped_fp8_nodes(layer, layer.moe_group)


if __name__ == "__main__":
    main()
    leave()
