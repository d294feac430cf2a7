"""What every run of an engine needs."""

import importlib.util
import os

import pytest

# By default both engines probe an outside address for their own, and send statistics.
OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def needs(engine):
    missing = importlib.util.find_spec(engine) is None
    return pytest.mark.skipif(missing, reason=f"{engine} is not installed: run make test-serving")


def rival_deep_ep(folder):
    """Write another DeepEP, which cannot be used. Gives a PYTHONPATH on which it comes first."""
    for name in ("deep_ep", "deep_ep_cpp"):
        (folder / name).mkdir()
        (folder / name / "__init__.py").write_text("__version__ = 'rival'\n")
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
