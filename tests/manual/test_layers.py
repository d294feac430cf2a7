"""The linter's check of the native layers finds each kind of breach."""

import subprocess
import sys

import pytest
from support.pages import ROOT


@pytest.mark.parametrize(
    ("path", "text", "words"),
    [
        ("engine/ops/a.h", '#include "engine/kernels/run.h"\n#include "cuda/device.h"', None),
        ("engine/group/a.h", '#include "engine/ops/sequencer.h"', "ops is not below group"),
        ("core/a.h", '#include "engine/heap.h"', "engine is not below core"),
        ("cpu/a.h", '#include "cuda/device.h"', "cuda is not below cpu"),
        ("net/probe/a.h", '#include "net/ucx/link.h"', "ucx is not below probe"),
        ("engine/kernels/combine/a.h", '#include "engine/kernels/dispatch/base.h"', "not below"),
        ("engine/ops/a.h", '#include "../communicator.h"', "not below"),
        ("engine/kernels/sync/a.h", '#include "cuda/ptx.cuh"', "every back end"),
        ("engine/kernels/sync/a.h", "context.net.proxy_memory.doorbells();", "proxy's memory"),
        ("engine/loose.h", "", "has no place"),
    ],
)
def test_a_breach_of_the_layers_is_named(tmp_path, path, text, words):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(text)
    command = [sys.executable, ROOT / "scripts/layers.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1 if words else 0, "")
    assert words in done.stdout if words else not done.stdout
