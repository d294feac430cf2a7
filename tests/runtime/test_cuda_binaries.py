"""What the library holds for each GPU. These need a build with CUDA, but no GPU."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ferry_ep
import pytest
from ferry_ep import _native

pytestmark = pytest.mark.skipif(not ferry_ep.has_cuda(), reason="this build has no kernels")

# Dispatch, combine and control, on one node and between nodes, each with and without masks. Then
# the two local ones, and the one that waits for signals.
KERNELS = 15


def cuobjdump(option):
    program = shutil.which("cuobjdump")
    if program is None:
        files = importlib.metadata.files("nvidia-cuda-cuobjdump")
        program = next(file.locate() for file in files if file.name == "cuobjdump")
    library = Path(_native.__file__).with_name("libferry.so")
    return subprocess.check_output([program, option, library], text=True)


def probed():
    """What the doctor is told of the build."""
    return json.loads(_native.probe("host", b"/", b"", 0, 0, b""))


def architectures_but(kind):
    entries = probed()["cuda_architectures"].split(",")
    return {entry.partition("-")[0] for entry in entries if not entry.endswith(kind)}


def test_each_architecture_has_every_kernel_and_none_calls_into_the_driver():
    symbols = {}
    for binary in cuobjdump("--dump-elf-symbols").split("Fatbin elf code:")[1:]:
        architecture = re.search(r"arch = sm_(\w+)", binary)[1]
        symbols[architecture] = symbols.get(architecture, "") + binary
    fused = symbols.pop("90a", "")
    has_wgmma = tuple(map(int, probed()["built_with_cuda"].split("."))) >= (12, 4)
    for name in ("gemm", "PulledDispatchCall", "OverlappedCombineCall", "LoneCombineCall"):
        assert (name in fused) == has_wgmma
    assert not re.findall(r"__cuda_syscall\w*", fused)
    assert set(symbols) == architectures_but("-virtual")
    for architecture, listed in symbols.items():
        kernels = set(re.findall(r" (_ZN5ferry12ferry_kernel\w+)$", listed, re.MULTILINE))
        assert len(kernels) == KERNELS, architecture
        assert not re.findall(r"__cuda_syscall\w*", listed), architecture


def test_later_gpus_have_the_ptx_that_the_doctor_counts_on():
    listed = set(re.findall(r"sm_(\w+)\.ptx", cuobjdump("--list-ptx")))
    assert listed == architectures_but("-real")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_a_default_build_has_blackwell_if_nvcc_does(tmp_path):
    project = Path(__file__).parents[2]
    cmake = [sys.executable, "-m", "cmake", "-S", project, "-B", tmp_path, "-DFERRY_CUDA=ON"]
    subprocess.run([*cmake, "-DCMAKE_CUDA_COMPILER=nvcc"], check=True, capture_output=True)
    known = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    blackwell = ", 100-real, 120-real" if {"sm_100", "sm_120"} <= set(known) else ""
    assert f"(architectures 80-real, 90{blackwell})" in (tmp_path / "back-ends.txt").read_text()
