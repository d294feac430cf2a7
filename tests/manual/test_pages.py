"""The manual's links, commands, C++ and figures. tests/manual/test_docs.py runs its Python."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import publish
import pytest
import typer
from ferry_ep.cli import app
from support.pages import PAGES, RELEASED, ROOT, blocks, page_id, prose, shell_lines

every_page = pytest.mark.parametrize("page", PAGES, ids=page_id)


def commands(page):
    return shell_lines("".join(blocks(page, "sh"))) + re.findall("`(.+?)`", prose(page))


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall("^#+ (.+)$", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@every_page
def test_commands_name_only_what_exists(page):
    group, makefile = typer.main.get_command(app), (ROOT / "Makefile").read_text()
    for line in commands(page):
        if found := re.search(r"(?:\bferry-ep|-m ferry_ep) ([a-z]+)([^>|]*)", line):
            known = {name for option in group.commands[found[1]].params for name in option.opts}
            assert {w for w in shlex.split(found[2]) if w.startswith("--")} <= known, line
        elif found := re.search(r"(?<![\w/])((?:benchmarks|examples)/\w+\.py)(.*)", line):
            source = (ROOT / found[1]).read_text("utf-8") + '"--json"'
            assert all(f'"{w}"' in source for w in found[2].split() if w.startswith("--")), line
        elif found := re.match(r"make ([a-z-]+)", line):
            assert re.search(rf"^([\w-]+ )*{found[1]}[ :]", makefile, re.M), line


@every_page
def test_tables_are_those_of_the_saved_reports(page):
    assert page.read_text("utf-8") == publish.rewritten(page), "run benchmarks/publish.py"


def test_each_saved_table_is_published_once():
    shown = [
        found.group(2, 3)
        for page in publish.PAGES
        for found in publish.BLOCK.finditer(page.read_text("utf-8"))
    ]
    reports = [file.stem for file in publish.RESULTS.glob("*.json")]
    saved = [(name, table) for name in reports for table in publish.load(name)["tables"]]
    assert sorted(shown) == sorted(saved)


def compile_cpp(page):
    nvcc = shutil.which("nvcc")
    cuda = ["-isystem", Path(nvcc).resolve().parents[1] / "include"] if nvcc else []
    samples = [code for code in blocks(page, "cpp") if cuda or "cuda" not in code]
    assert samples
    source = f"""
        #include <ferry/ferry.hpp>
        {"#include <cuda_runtime_api.h>" if cuda else ""}
        ferry_config config;
        int rank, ranks, count, hidden, topk;
        void *x, *ids, *weights;
        int all_gather(void*, const void*, void*, size_t);
        ferry_tensor run_experts(ferry_tensor, ferry_tensor);
        void samples() {{ {"".join(f"{{{code}}}" for code in samples)} }}
    """
    compiler = ["c++", "-std=c++17", "-fsyntax-only", "-I", ROOT / "include", *cuda, "-xc++", "-"]
    done = subprocess.run(compiler, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_cpp_samples_compile():
    compile_cpp(ROOT / "docs/c-api.md")


def test_the_released_cpp_samples_compile():
    compile_cpp(RELEASED / "c-api.md")
