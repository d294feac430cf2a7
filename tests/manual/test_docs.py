"""The manual's Python samples, as they are now and as they were released.

Those of one page form one script, for two ranks of torchrun.
"""

import os
from unittest import mock

import ferry_ep
import pytest
from support.pages import RELEASED, ROOT, python_script, torchrun_environment
from support.worlds import TORCH, on_ranks

# tests/models/test_recipes.py runs the samples of models.md, which need transformers.
TOPICS = ("usage", "decode", "errors", "cluster", "deepep", "training")
PAGES = ("README.md", *(f"docs/{topic}.md" for topic in ("tutorial", "formats", "masks", *TOPICS)))
RELEASED_PAGES = ("README.md", *(f"{topic}.md" for topic in TOPICS))


def run(me, page):
    script = python_script(page, me.cuda)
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


@pytest.mark.parametrize("page", PAGES)
@on_ranks(2, worlds=TORCH)
def test_the_samples_run(me, page):
    run(me, ROOT / page)


@pytest.mark.parametrize("page", RELEASED_PAGES)
@on_ranks(2, worlds=TORCH)
def test_the_released_samples_run(me, page):
    run(me, RELEASED / page)
