"""The manual's shell commands, typed as they stand into a fresh clone of HEAD, with no GPU."""

import os
import re
import shutil
import subprocess
import venv

import numpy as np
import pytest
from support.pages import PAGES, ROOT, blocks, page_id, shell_lines

# What one machine without a GPU cannot run, and what would be this suite again.
LEFT_OUT = re.compile(
    r"host1|node1|--nnodes|\$run|scontrol|srun"
    r"|--device cuda|--require gpu|throughput\.py|link_model"
    r"|gpu_nodes\.py(?! --device cpu)"
    r"|--data-parallel-size 8|--tp-size 8"
    r"|make test|pytest|ctest"
)

# The user's own script, with one global batch however many ranks share it.
TRAIN = """
import ferry_ep, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
batch = torch.randn(64, 32), *reversed(torch.rand(64, 16).topk(4))
with ferry_ep.Communicator(dist.group.WORLD, 16, "cpu", reduction="exact") as ep:
    for step in range(3):
        got = ep.dispatch(*(part.chunk(dist.get_world_size())[ep.rank] for part in batch))
        ep.combine(got.x.relu(), got.plan)
dist.destroy_process_group()
"""


def script(page):
    lines = (line for block in blocks(page, "sh") for line in shell_lines(block))
    return "\n".join(line for line in lines if not LEFT_OUT.search(line))


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    clone = home / "ferry"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    venv.create(home / "env", with_pip=True)
    variables = {name: value for name, value in os.environ.items() if "FERRY_" not in name}
    path = [folder for folder in os.get_exec_path() if not folder.startswith(str(ROOT))]
    variables |= {
        "PATH": os.pathsep.join([str(home / "env" / "bin"), *path]),
        "PYTHONPATH": "",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if ccache := shutil.which("ccache"):
        variables |= {f"CMAKE_{name}_COMPILER_LAUNCHER": ccache for name in ("CXX", "CUDA")}

    def run(text):
        text = text.replace("$HOME", str(home))
        subprocess.run(["bash", "-euxc", text], cwd=clone, env=variables, check=True)

    run(script(PAGES[0]))
    # What the other pages say that they need, or that the user brings.
    run("pip install --quiet 'torch==2.11.*' transformers matplotlib cmake")
    run(".venv/bin/pip install --quiet matplotlib")
    (clone / "train.py").write_text(TRAIN)
    np.save(clone / "layer7.npy", np.random.default_rng(0).random((256, 128)).argsort()[:, :8])
    yield run
    shutil.rmtree(home)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(script, PAGES[1:])], ids=page_id)
def test_the_commands_succeed(shell, page):
    shell(script(page))
