"""An unmodified `vllm serve` on the CPU, beside another DeepEP."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from engines import OFFLINE, rival_deep_ep

START_SECONDS = 900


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
def serve(model_folder, folder, more_flags):
    """`more_flags` win over the defaults. Raises a `RuntimeError` with the log if vLLM stops."""
    server, log = Server(), folder / "log"
    flags = (
        f"--host 127.0.0.1 --port {server.port} --api-server-count 1 --data-parallel-size 2 "
        "--enable-expert-parallel --enable-sleep-mode "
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
            if process.poll() is not None:
                raise RuntimeError(log.read_text())
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(0.5)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text()[-20000:])
