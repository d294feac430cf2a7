"""The samples of docs/models.md, as they are now and as they were released."""

import os

import ferry_ep.torch as moe
import torch
from jobs import launched
from small_models import needs
from support.pages import RELEASED, ROOT, python_script, torchrun_environment
from support.process import variables
from support.worlds import on_ranks


def run(me, page):
    names, before = {}, os.getcwd()
    os.chdir(me.folder)
    try:
        with launched(me), variables(torchrun_environment(me)):
            for code in python_script(page, me.cuda):
                exec(code, names)
    finally:
        os.chdir(before)
    me.barrier()
    torch.distributed.destroy_process_group()
    return names


@needs("trl")
@on_ranks(2, worlds=("cpu",), fresh={"CUDA_VISIBLE_DEVICES": ""})
def test_the_recipes_run(me):
    names = run(me, ROOT / "docs/models.md")
    assert names["progress"] == {"step": 1}
    assert names["trainer"].state.global_step == 2
    assert not moe.expert_parameters(names["plain"])


@needs("transformers")
@on_ranks(2, worlds=("cpu",))
def test_the_released_samples_run(me):
    assert run(me, RELEASED / "models.md")["progress"] == {"step": 1}
