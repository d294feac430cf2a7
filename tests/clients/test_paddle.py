"""Paddle's own CPU build drives Ferry, from a process for each rank."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def require(name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed: run make clients")


def run_ranks(script, size, folder):
    require("paddle")
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(size)]
        endpoints = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    common = os.environ | {
        "PADDLE_TRAINERS_NUM": str(size),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
        ),
    }
    logs = [folder / f"{rank}.log" for rank in range(size)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, log in enumerate(logs):
            own = {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoints[rank]}
            ranks.append(
                subprocess.Popen(
                    [sys.executable, HERE / script],
                    env=common | own,
                    cwd=folder,
                    stdout=stack.enter_context(log.open("w")),
                    stderr=subprocess.STDOUT,
                )
            )
            stack.callback(ranks[-1].kill)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in ranks:
                process.wait(60)
        statuses = [process.poll() for process in ranks]
    assert statuses == [0] * size, "\n".join(log.read_text()[-2500:] for log in logs)


def test_the_native_api_and_paddles_deep_ep(tmp_path):
    run_ranks("paddle_rank.py", 3, tmp_path)


def test_paddleformers_deepseek_v3_layer_forward_and_backward(tmp_path):
    require("paddleformers")
    run_ranks("paddleformers_rank.py", 2, tmp_path)
