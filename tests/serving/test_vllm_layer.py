"""`vllm serve --moe-backend ferry`. test_vllm.py has it in float32, and its sleep."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from engines import needs
from vllm_server import serve

pytestmark = needs("vllm")
FLAGS = "--moe-backend ferry --dtype bfloat16"


@pytest.mark.parametrize(("weights", "ranks"), [("bf16", 1), ("bf16", 2), ("fp8", 2)])
def test_its_tokens_are_those_of_float32_or_near_them(tmp_path, weights, ranks):
    import small_moe

    model, prompts = small_moe.make(folder := tmp_path / "model")
    if weights == "fp8":
        model = small_moe.put_experts_in_fp8(folder)
    with (
        serve(folder, tmp_path, f"{FLAGS} --data-parallel-size {ranks}") as server,
        ThreadPoolExecutor(len(prompts)) as pool,
    ):
        answers = list(pool.map(lambda each: server.complete(each, small_moe.NEW_TOKENS), prompts))
        buffer = server.buffer()
    assert (buffer["ranks"], buffer["layer"]) == (ranks, "fused")
    near = small_moe.shortfall(model, prompts, answers)
    small_moe.lose_a_rank(model)
    # Rounding changes a few tokens' experts, so single logits can be far off.
    assert near < 0.3 < 2 < small_moe.shortfall(model, prompts, answers)


@pytest.mark.parametrize(
    ("experts", "flags", "words"),
    [
        (8, "--all2all-backend deepep_v2", "does not go with --all2all-backend"),
        (8, "--no-enable-expert-parallel", "'ferry' does not .* Use --enable-expert-parallel"),
        (7, "", "7 experts cannot be divided equally among 2 ranks"),
    ],
)
def test_what_it_cannot_do_stops_the_server(tmp_path, experts, flags, words):
    import small_moe

    small_moe.make(folder := tmp_path / "model", experts)
    with pytest.raises(RuntimeError, match=words), serve(folder, tmp_path, f"{FLAGS} {flags}"):
        pass
