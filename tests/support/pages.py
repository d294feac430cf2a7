"""The manual's pages, and the code in them. Importing this does not import torch."""

import re
import socket
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
    ROOT / "benchmarks/README.md",
]
# The samples of the released manual. Never edit them: users' programs were written from them.
RELEASED = ROOT / "tests/manual/released"
FENCED = re.compile(
    r"^(?P<cuda><!-- needs CUDA -->\n)?```(?P<language>\w+)\n(?P<code>.*?)^```$", re.M | re.S
)


class Sample(NamedTuple):
    code: str
    lines_before: int
    needs_cuda: bool


def page_id(page):
    """The page's name in a test's id. Two pages are called README.md."""
    return page.name if page.parent == ROOT / "docs" else str(page.relative_to(ROOT))


def samples(page, language):
    text = page.read_text("utf-8")
    return [
        Sample(found["code"], text.count("\n", 0, found.start("code")), bool(found["cuda"]))
        for found in FENCED.finditer(text)
        if found["language"] == language
    ]


def blocks(page, language):
    return [sample.code for sample in samples(page, language)]


def python_script(page, cuda):
    """The Python samples that can run, compiled so that a traceback has the page's line numbers."""
    return [
        compile("\n" * sample.lines_before + sample.code, page, "exec")
        for sample in samples(page, "python")
        if cuda or not sample.needs_cuda
    ]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def shell_lines(block):
    """Each command on one line, without comments."""
    lines = (
        re.sub("(^| )#.*", "", line).strip() for line in block.replace("\\\n", " ").split("\n")
    )
    return [line for line in lines if line]


def torchrun_environment(me):
    """The variables that torchrun would give this rank. Every rank must call it."""
    with socket.create_server((me.address, 0)) as probe:
        port = probe.getsockname()[1]
    return {
        "RANK": str(me.rank),
        "WORLD_SIZE": str(me.size),
        "MASTER_ADDR": me.gather(me.address)[0],
        "MASTER_PORT": str(me.gather(port)[0]),
        "GLOO_SOCKET_IFNAME": me.interface,
    }
