"""vLLM's own MoE layer on `--moe-backend ferry`, with the options that its models pass.

vLLM picks its platform once, as it is imported. So each test has new processes, and tries several
things in them.
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from engines import needs
from support.failures import raises
from support.worlds import on_ranks
from vllm_server import variables

pytestmark = needs("vllm")


def load(me: Any) -> Any:
    folder = tempfile.mkdtemp(dir=me.folder)
    os.environ.update(variables(Path(folder)))
    sys.path.append(folder)  # It has the platform's entry point.

    from vllm.plugins import load_general_plugins

    load_general_plugins()

    import vllm_rank

    return vllm_rank


def check_forms(me: Any, rank: Any) -> None:
    for options in (
        {"dtype": me.torch.float16},
        {"activation": "gelu"},
        {"activation": "gelu_tanh"},
        {"hidden_size": 200, "intermediate_size": 72},
        {"top_k": 1, "apply_router_weight_on_input": True},
        {"has_bias": True},
        {"has_bias": True, "fp8": True},
    ):
        layer = rank.Layer(**options)
        if "has_bias" in options:
            layer.draw_biases()
        layer.check(layer.draw(5 + 9 * me.rank, me.rank))


def check_routings(me: Any, rank: Any) -> None:
    layer = rank.Layer(top_k=4)
    layer.check(layer.draw(5 * me.rank, me.rank))

    # Padding has no experts, and any values. Rank 0's is an idle rank's dummy batch.
    x, padding = layer.draw(9, me.rank), slice(4 * me.rank, None)
    layer.ids[padding] = -1
    x[padding] = layer.weights[padding] = float("nan")
    layer.check(x)

    # vLLM turns the slots of zero experts into expert 0, with no weight.
    x = layer.draw(9, me.rank)
    layer.ids[:, 1:] = layer.weights[:, 1:] = 0
    layer.check(x)


@on_ranks(1, 2, worlds=("cpu",), fresh={})
def test_it_matches_a_dense_layer(me: Any) -> None:
    rank = load(me)
    with rank.engine(me):
        check_forms(me, rank)
        check_routings(me, rank)


@on_ranks(1, 2, worlds=("cpu",), fresh={})
def test_a_model_may_reduce_the_output_itself(me: Any) -> None:
    """DeepSeek-V3.2 asks vLLM for that, which grants it on a single rank. Inkling insists."""
    rank = load(me)
    with rank.engine(me):
        for options in ({"reduce_results": False}, {"skip_final_all_reduce": True}):
            layer = rank.Layer(shared_experts=rank.Gain(1), **options)
            x = layer.draw(7, me.rank)
            layer.check(x, layer.expected(x) + x)


@on_ranks(2, worlds=("cpu",), fresh={})
def test_experts_can_move_after_a_reload(me: Any) -> None:
    rank = load(me)
    with rank.engine(me):
        for fp8 in (False, True):
            layer = rank.Layer(fp8=fp8)
            x = layer.draw(7, me.rank)
            layer.check(x)
            layer.reload()
            layer.check(x, expected := layer.expected(x))
            layer.ids = layer.reverse_experts()[layer.ids]
            layer.check(x, expected)


@on_ranks(4, worlds=("cpu",), fresh={})
def test_tensor_parallelism_with_data_parallelism(me: Any) -> None:
    rank = load(me)
    with rank.engine(me, tensor_parallel=2):
        # Both ranks of a pair have the same tokens, and half of the shared expert.
        layer = rank.Layer(shared_experts=rank.Gain(0.5))
        x = layer.draw(9, me.rank // 2)
        layer.check(x, layer.expected(x) + x)

        layer = rank.Layer(shared_experts=rank.Gain(1), is_sequence_parallel=True)
        x = layer.draw(9, me.rank)
        layer.check(x, layer.expected(x) + x)

        with raises("would add them up again", kind=ValueError):
            rank.Layer(skip_final_all_reduce=True)
        with raises("over 2 of 4 ranks", kind=ValueError):
            rank.Layer(tp_size=1)


@on_ranks(2, worlds=("cpu",), fresh={})
def test_a_refusal_names_its_cause(me: Any) -> None:
    rank = load(me)
    with rank.engine(me):
        with raises("need --dtype bfloat16", kind=ValueError):
            rank.Layer(me.torch.float16, fp8=True)
        with raises("this model's are 64 x 64"):
            rank.Layer(quant_config=rank.compressed_tensors_fp8(64))
        layer = rank.Layer(swiglu_limit=7.0)
        with raises("lacks the clamp"):
            layer(layer.draw(3, me.rank))
    for expert_parallel, words in (
        (True, "the same tokens. Use --data-parallel-size"),
        (False, "Use --enable-expert-parallel, and --data-parallel-size"),
    ):
        with rank.engine(me, 2, expert_parallel), raises(words, kind=ValueError):
            rank.Layer()
