"""``ferry-ep report`` and ``ferry-ep compare`` on runs in which a rank is masked."""

import shutil
import time

import ferry_ep
import pytest
from support import tracing
from support.failures import raises
from support.tracing import compare, finish, folder_of, traced, train, within_and_across


def masked(folder):
    findings = tracing.report(folder)["findings"]
    return [(one["ranks"], one["evidence"]) for one in findings if one["cause"] == "masked rank"]


@pytest.mark.parametrize(
    ("fate", "words"),
    [
        ("returns", "It then came back"),
        ("calls while masked", "It then came back"),
        ("closes", "It closed its communicator"),
        ("dies", "Its trace ends with operation 2"),
    ],
)
@within_and_across("2+1", worlds=("cpu",))
def test_a_masked_rank_is_named(me, fate, words):
    whole, ep = (traced(me, name, prints=True, masks=True) for name in ("whole", "masked"))
    train(me, whole, 6)
    finish(me, whole)
    train(me, ep, 1)
    me.barrier()
    returns = fate in ("returns", "calls while masked")
    if me.rank != 1:
        if returns:
            ep.mask(1)
        train(me, ep, 4)
    elif fate == "dies":
        me.die()
    elif fate == "closes":
        ep.close()
    me.barrier()
    if fate == "calls while masked" and me.rank == 1:
        with raises(kind=ferry_ep.LeftOutError):
            train(me, ep, 2)
    if returns:
        ep.unmask(1)
        train(me, ep, 1)
    if not finish(me, ep):
        return
    assert masked(folder_of(me, "whole")) == []
    ((ranks, evidence),) = masked(folder_of(me, "masked"))
    assert ranks == [1]
    assert "8 operations without it, from number 3 to 10" in evidence
    assert words in evidence
    found = compare(folder_of(me, "whole"), folder_of(me, "masked"), differ=True)["difference"]
    assert (found["operation"], found["ranks"]) == (3, [1])
    assert found["evidence"] == "The masked ranks differ. A: none. B: rank 1."


@within_and_across("2+1", worlds=("threads",))
def test_a_file_that_was_copied_early_is_no_masked_rank(me):
    """Not even if the others wait for that rank in every call."""

    def dawdle(*_):
        time.sleep(0.005 * (me.rank == 1))

    ep = traced(me)
    train(me, ep, 1)
    if me.rank == 1:
        path = next(folder_of(me).glob("*-rank1.trace"))
        early = shutil.copy(path, folder_of(me, "early"))
    train(me, ep, 8, before=dawdle, experts=dawdle)
    finish(me, ep)
    if me.rank == 1:
        shutil.copy(early, path)
        assert masked(folder_of(me)) == []
