"""vLLM serves a small model with two ranks, on each back end that reaches Ferry."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from engines import needs
from vllm_server import serve

pytestmark = needs("vllm")

MANAGERS = {
    "deepep_low_latency": "DeepEPLLAll2AllManager",
    "deepep_high_throughput": "DeepEPHTAll2AllManager",
    "deepep_v2": "DeepEPV2All2AllManager",
    "ferry": "PassThroughAll2AllManager",
}
V2_FLAGS = (
    "--kernel-config.deepep_v2_do_expand=true --kernel-config.deepep_v2_do_cpu_sync=true "
    "--all2all-timeout-seconds 77"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    import small_moe

    folder = tmp_path_factory.mktemp("model")
    return folder, *small_moe.save(folder)


@pytest.mark.parametrize(
    ("backend", "flags"),
    [
        *(pytest.param(backend, "", id=backend) for backend in MANAGERS),
        pytest.param("deepep_v2", V2_FLAGS, id="expanded"),
    ],
)
def test_it_gives_transformers_tokens_before_and_after_sleep(model, tmp_path, backend, flags):
    folder, prompts, expected = model
    choice = "--moe-backend" if backend == "ferry" else "--all2all-backend"
    with (
        serve(folder, tmp_path, f"{choice} {backend} {flags}") as server,
        ThreadPoolExecutor(len(prompts)) as pool,
    ):

        def complete_all():
            return list(pool.map(server.complete, prompts, map(len, expected)))

        buffer = server.buffer()
        assert (buffer["manager"], buffer["ranks"]) == (MANAGERS[backend], 2)
        assert buffer["module"].startswith("ferry_ep.")
        assert (buffer["timeout"] == 77) == bool(flags)
        assert complete_all() == expected
        # One rank has no request now, and runs dummy batches.
        assert server.complete(prompts[0], len(expected[0])) == expected[0]

        for step, asleep in (
            ("/sleep?level=1", True),
            ("/wake_up?tags=weights", True),
            ("/wake_up?tags=kv_cache", False),
        ):
            server.ask(step, {})
            assert server.buffer()["asleep"] == asleep, step
        assert complete_all() == expected
