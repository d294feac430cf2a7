"""The manual's Python samples. Those of one page form one script, for two ranks of torchrun."""

import os
import re
import socket
from pathlib import Path
from unittest import mock

import ferry_ep
import pytest
from support.worlds import TORCH, on_ranks

ROOT = Path(__file__).parents[2]
TOPICS = ("usage", "decode", "errors", "cluster", "deepep", "training")
PAGES = ("README.md", *(f"docs/{topic}.md" for topic in TOPICS))
SAMPLE = re.compile(r"^(?P<cuda><!-- needs CUDA -->\n)?```python\n(?P<code>.*?)^```$", re.M | re.S)


def samples(page):
    """Each sample's code, compiled with the page's line numbers, and whether it needs CUDA."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for match in SAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, match.start("code"))
        yield compile(lines_before + match["code"], ROOT / page, "exec"), bool(match["cuda"])


def torchrun_environment(me):
    with socket.create_server((me.address, 0)) as probe:
        port = probe.getsockname()[1]
    return {
        "RANK": str(me.rank),
        "WORLD_SIZE": str(me.size),
        "MASTER_ADDR": me.gather(me.address)[0],
        "MASTER_PORT": str(me.gather(port)[0]),
        "GLOO_SOCKET_IFNAME": me.interface,
    }


@pytest.mark.parametrize("page", PAGES)
@on_ranks(2, worlds=TORCH)
def test_the_samples_run(me, page):
    script = [code for code, needs_cuda in samples(page) if me.cuda or not needs_cuda]
    assert script
    names = {}
    try:
        with mock.patch.dict(os.environ, torchrun_environment(me)):
            for code in script:
                exec(code, names)
    finally:
        # This process goes on to other tests.
        for value in names.values():
            if isinstance(value, ferry_ep.Communicator):
                value.close()
        names.clear()
    me.barrier()
    me.torch.distributed.destroy_process_group()
