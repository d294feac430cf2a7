"""Each call of `support/verdicts.py` gets the same verdict, however it is made.

The native module's checks are in C++. `engines/checks.py` repeats them for the routes in torch and
for the operators, and this test keeps the two alike.
"""

import contextlib
import re
from typing import NamedTuple

import ferry_ep
import pytest
from support.fake_group import fake_group
from support.gradients import on_route
from support.verdicts import COMBINES, DISPATCHES, EXPERTS, HIDDEN, RANKS, TOKENS, TOPK
from support.worlds import on_ranks

pytestmark = pytest.mark.one_node("arguments are checked before any row moves")

# A way of making a call is its tags. Where several have a verdict of their own, the first holds.
WAYS = [
    ("native",),
    ("portable",),
    ("fake",),
    ("meta", "fake"),
    ("gradients", "native"),
    ("gradients", "portable"),
    ("gradients", "fake"),
    ("halves", "native"),
    ("halves", "portable"),
    ("halves", "fake"),
    ("halves", "meta", "fake"),
]


class Batch:
    """New tensors for one call. `rows` is what the earlier dispatch gave, if there was one."""

    def __init__(self, torch, device):
        self.torch, self.device = torch, device
        self.x = torch.arange(TOKENS * HIDDEN).reshape(TOKENS, HIDDEN).to(device, torch.bfloat16)
        self.ids = (torch.arange(TOKENS * TOPK).reshape(TOKENS, TOPK) % EXPERTS).to(device)
        self.weights = (self.ids + 1) / 4
        self.scales = self.ones(TOKENS, 2, dtype="float32")
        self.mask = self.ones(TOKENS, RANKS, dtype="bool")
        self.counts = self.ones(EXPERTS, dtype="int32")
        self.waited = self.ones(RANKS, dtype="int64")
        self.rows = None

    def ones(self, *shape, dtype="bfloat16"):
        return self.torch.ones(shape, dtype=getattr(self.torch, dtype), device=self.device)

    def arguments(self, good, changes):
        return good | (changes(self) if callable(changes) else changes or {})


class Outcome(NamedTuple):
    error: str | None = None
    tensors: tuple = ()


def require_gradients(torch, args):
    """Of whichever arguments can carry one, so that the call goes through an operator."""
    summable = (torch.bfloat16, torch.float16, torch.float32)
    for name in ("topk_weights",) if "quantize" in args else ("x", "topk_weights"):
        value = args.get(name)
        if isinstance(value, torch.Tensor) and value.dtype in summable:
            args[name] = value.detach().requires_grad_()
    return args


def attempt(torch, ep, way, operation, row):
    def prepare(good, changes):
        args = batch.arguments(good, changes)
        return require_gradients(torch, args) if "gradients" in way else args

    batch = Batch(torch, "meta" if "meta" in way else "cpu")
    good = {"x": batch.x, "topk_idx": batch.ids, "topk_weights": batch.weights}
    if operation == "combine" or row.earlier is not None:
        earlier = ep.dispatch(**prepare(good, row.earlier))
        batch.rows = earlier.x.detach()
        good = {"x": batch.rows if operation == "combine" else batch.x, "plan": earlier.plan}
    args = prepare(good, row.changes)
    try:
        if "halves" in way:
            got = getattr(ep, f"{operation}_send")(**args).wait()
        else:
            got = getattr(ep, operation)(**args)
    except ferry_ep.UsageError as error:
        if ep.info.stuck:  # A kernel found the fault after rows had begun to move.
            with contextlib.suppress(ferry_ep.UsageError):
                ep.check()
        return Outcome(str(error))
    if operation == "combine":
        tensors = (got,)
    else:
        pair = got.x if isinstance(got.x, tuple) else (got.x, None)
        tensors = (*pair, got.counts, got.weights, got.topk_idx)
    if "gradients" in way:
        assert any(each is not None and each.requires_grad for each in tensors), row.name
    return Outcome(None, tensors)


@contextlib.contextmanager
def communicators(me, way):
    with contextlib.ExitStack() as stack:
        if "fake" in way:
            group = stack.enter_context(fake_group(me, RANKS, me.rank))

            def make(*args, **options):
                return stack.enter_context(ferry_ep.Communicator(group, *args, "cpu", **options))

        else:
            make = stack.enter_context(on_route(me, way[-1]))
        made = {name: make(EXPERTS, reduction=name) for name in ("exact", "fast")}
        made["placed"] = make(EXPERTS, reduction="exact")
        made["placed"].set_placement([[3, 0], [2, 1]])
        yield made


def outcomes(me, way, operation, table):
    with communicators(me, way) as made:
        return [attempt(me.torch, made[row.communicator], way, operation, row) for row in table]


def verdict_of(row, way):
    own = [each.verdicts[tag] for tag in way for each in row.differences if tag in each.verdicts]
    return own[0] if own else row.verdict


def outline(tensors, with_values):
    """A fake group promises no values, and its number of rows is a guess."""
    return [
        None if each is None else (each.dtype, each.tolist() if with_values else each.shape[1:])
        for each in tensors
    ]


@pytest.mark.parametrize("operation", ["dispatch", "combine"])
@pytest.mark.parametrize("way", WAYS, ids="-".join)
@on_ranks(RANKS, worlds=("cpu",))
def test_a_call_has_one_verdict(me, way, operation):
    table = DISPATCHES if operation == "dispatch" else COMBINES
    natively = outcomes(me, ("native",), operation, table)
    found = outcomes(me, way, operation, table)
    wrong = []
    for row, outcome, native in zip(table, found, natively, strict=True):
        verdict = verdict_of(row, way)
        if verdict is None and outcome.error is not None:
            wrong.append(f"{row.name}: refused with {outcome.error!r}")
        elif verdict is not None and not re.search(verdict, outcome.error or ""):
            wrong.append(f"{row.name}: {outcome.error or 'accepted'!r}, not {verdict!r}")
        elif outcome.error is None and native.error is None:
            with_values = "fake" not in way
            if outline(outcome.tensors, with_values) != outline(native.tensors, with_values):
                wrong.append(f"{row.name}: the result is not the native one")
    assert not wrong, "\n".join(["", *wrong])
