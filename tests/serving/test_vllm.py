"""An unmodified `vllm serve`, with two ranks on the CPU, beside another DeepEP."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from engines import OFFLINE, needs, rival_deep_ep

pytestmark = needs("vllm")

START_SECONDS = 900
MANAGERS = {
    "deepep_low_latency": "DeepEPLLAll2AllManager",
    "deepep_high_throughput": "DeepEPHTAll2AllManager",
    "deepep_v2": "DeepEPV2All2AllManager",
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


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"Content-Type": "application/json"}
        with self._opener.open(urllib.request.Request(url, data, headers), timeout=120) as reply:
            return json.loads(reply.read() or "null")

    def is_up(self):
        with contextlib.suppress(OSError):
            self.ask("/health")
            return True
        return False

    def complete(self, prompt, count):
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "return_token_ids": True}
        return self.ask("/v1/completions", body)["choices"][0]["token_ids"]

    def buffer(self):
        return json.loads(self.ask("/collective_rpc", {"method": "describe_buffer"})["results"][0])


def variables(folder):
    metadata = folder / "vllm_on_cpu-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-on-cpu\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\non_cpu = vllm_on_cpu:platform\n"
    )
    return OFFLINE | {
        "FERRY_DEEP_EP": "1",
        "FERRY_DEVICE": "cpu",
        "PYTHONPATH": os.pathsep.join([rival_deep_ep(folder), str(Path(__file__).parent)]),
        "OMP_NUM_THREADS": "1",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }


@contextlib.contextmanager
def serve(model_folder, folder, backend, more_flags):
    server, log = Server(), folder / "log"
    flags = (
        f"--host 127.0.0.1 --port {server.port} --api-server-count 1 --data-parallel-size 2 "
        f"--enable-expert-parallel --all2all-backend {backend} --enable-sleep-mode "
        "--distributed-executor-backend uni --dtype float32 --enforce-eager --skip-tokenizer-init "
        "--max-model-len 128 --max-num-batched-tokens 32 --max-num-seqs 4 "
        f"--kv-cache-memory-bytes {64 << 20} {more_flags}"
    )
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model_folder]
    with log.open("w") as output:
        process = subprocess.Popen(
            command + flags.split(),
            env=os.environ | variables(folder),
            cwd=folder,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not server.is_up():
            assert process.poll() is None, "the server ended"
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(0.5)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text()[-20000:])


@pytest.mark.parametrize(
    ("backend", "flags"),
    [
        *(pytest.param(backend, "", id=backend) for backend in MANAGERS),
        pytest.param("deepep_v2", V2_FLAGS, id="expanded"),
    ],
)
def test_it_gives_transformers_tokens_before_and_after_sleep(model, tmp_path, backend, flags):
    folder, prompts, expected = model
    with (
        serve(folder, tmp_path, backend, flags) as server,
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
