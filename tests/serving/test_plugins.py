"""The selection of Ferry, in new interpreters that have another DeepEP and no engine."""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import Mock

import ferry_ep_hooks
import pytest
from engines import rival_deep_ep
from ferry_ep_hooks.sleep import set_asleep

GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
PACKAGES = Path(ferry_ep_hooks.__file__).parent.parent
START = "import ferry_ep_hooks"
WHOSE = """
from importlib.util import find_spec
print(*('ferry_ep_dropin' in find_spec(name).origin for name in ('deep_ep', 'deep_ep_cpp')))
"""


def plugin(engine):
    (found,) = entry_points(group=GROUPS[engine], name="ferry")
    return f"from {found.module} import {found.attr}; {found.attr}()"


@pytest.fixture
def python(tmp_path):
    path = os.pathsep.join([rival_deep_ep(tmp_path), str(PACKAGES)])

    def run(value, *lines, site=False):
        """Without `site`, no .pth file is read."""
        variables = os.environ | {"PYTHONPATH": path, "FERRY_DEEP_EP": value}
        command = [sys.executable, *([] if site else ["-S"]), "-c", "\n".join(lines)]
        return subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)

    return run


def printed(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def write_module(folder, name, text=""):
    path = folder.joinpath(*name.split(".")).with_suffix(".py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    for package in path.relative_to(folder).parents[:-1]:
        (folder / package / "__init__.py").touch()


@pytest.mark.parametrize("value", ["", "0"])
@pytest.mark.parametrize("engine", GROUPS)
def test_a_plugin_does_nothing_unless_asked(python, engine, value):
    result = python(
        value,
        START,
        "import sys; before = list(sys.meta_path), list(ferry_ep_hooks._waiting)",
        plugin(engine),
        "assert before == (sys.meta_path, list(ferry_ep_hooks._waiting))",
        WHOSE,
    )
    assert printed(result) == ["False", "False"]


@pytest.mark.parametrize("engine", GROUPS)
def test_a_plugin_takes_the_names_and_loads_nothing_heavy(python, engine):
    result = python(
        "",
        START,
        "import os, sys; os.environ['FERRY_DEEP_EP'] = '1'",
        plugin(engine),
        plugin(engine),
        "assert not {'ferry_ep', 'torch', 'numpy'} & set(sys.modules)",
        WHOSE,
    )
    assert printed(result) == ["True", "True"]


def test_a_worker_that_imports_deep_ep_before_its_plugins_gets_ferry(python):
    result = python(
        "1",
        "import deep_ep, deep_ep_cpp, deep_ep.buffers.elastic as v2",
        plugin("sglang"),
        "kinds = deep_ep.Buffer, v2.ElasticBuffer, deep_ep_cpp.Config",
        "print(*(kind.__module__ for kind in kinds))",
        site=True,
    )
    assert [name.split(".")[0] for name in printed(result)] == ["ferry_ep"] * 3


@pytest.mark.parametrize(
    ("engine", "early"),
    [
        ("vllm", "deep_ep"),
        ("sglang", "deep_ep_cpp"),
        ("sglang", "sglang.srt.layers.moe.token_dispatcher.deepep"),
    ],
)
def test_a_plugin_that_comes_too_late_stops_the_engine(python, tmp_path, engine, early):
    if "." in early:
        write_module(tmp_path, early)
    # SGLang goes on after an Exception, from the plug-in's import or from its call.
    swallowed = "Exception" if engine == "sglang" else "()"
    load, call = plugin(engine).split("; ")
    guarded = f"try: {load}; {call}\nexcept {swallowed}: pass"
    # vLLM does so after one from the import.
    result = python("1", f"import {early}", f"try: {load}\nexcept Exception: exit()", guarded)
    assert result.returncode == 1
    assert f"{early} had been imported before Ferry" in result.stderr


@pytest.mark.parametrize("engine", GROUPS)
def test_a_value_that_is_not_0_or_1_stops_the_engine(python, engine):
    result = python("yes", START, plugin(engine))
    assert result.returncode == 1
    assert "FERRY_DEEP_EP is 'yes', but must be 0 or 1" in result.stderr


def test_vllm_forgets_that_it_found_no_deep_ep(python, tmp_path):
    write_module(
        tmp_path,
        "vllm.utils.import_utils",
        "import functools, importlib.util\n"
        "_has_module = functools.cache(lambda name: bool(importlib.util.find_spec(name)))",
    )
    write_module(
        tmp_path,
        backends := "vllm.model_executor.layers.fused_moe.all2all_utils",
        "from vllm.utils.import_utils import _has_module; found = _has_module('deep_ep')",
    )
    (tmp_path / "deep_ep" / "__init__.py").unlink()
    (tmp_path / "deep_ep").rmdir()
    result = python(
        "1",
        "import sys; sys.path = [each for each in sys.path if not each.endswith('/dropin')]",
        f"import {backends} as backends; print(backends.found)",
        plugin("vllm"),
        "print(backends.found)",
    )
    assert printed(result) == ["False", "True"]


def test_a_buffer_sleeps_while_any_reason_stands():
    buffer = Mock()
    for reason, asleep, call in (
        ("sleep", False, "wake"),
        ("sleep", True, "sleep"),
        ("sleep", True, "sleep"),
        ("checkpoint", True, "sleep"),
        ("checkpoint", False, "sleep"),
        ("sleep", False, "wake"),
        ("sleep", False, "wake"),
    ):
        buffer.reset_mock()
        set_asleep([buffer], reason, asleep)
        assert [name for name, *_ in buffer.method_calls] == [call]


def test_a_buffer_is_woken_after_a_sleep_that_raised():
    buffer = Mock()
    buffer.sleep.side_effect = RuntimeError("asleep, but a rank still holds memory")
    with pytest.raises(RuntimeError):
        set_asleep([buffer], "sleep", True)
    set_asleep([buffer], "sleep", False)
    buffer.wake.assert_called_once()
