"""Buffers of the `deep_ep` drop-in, and batches to put through them."""

import contextlib
import datetime
import zlib

import ferry_ep
import numpy as np
import pytest

from support import data
from support import deepep_oracle as oracle
from support.failures import raises
from support.rank import MIB, path_options


class Members:
    """The test's ranks as a group."""

    def __init__(self, me):
        self.rank, self.size, self.all_gather = me.rank, me.size, me.gather
        self.store = me.torch.distributed.PrefixStore(f"members-{me.seed()}", me.group)


def placed(me, path="small", **options):
    """The constructors' two arguments that DeepEP lacks."""
    usual = {"heap_bytes": 256 * MIB} if me.cuda else {"num_sms": 1 + 3 * (me.size == 2)}
    options = usual | {"timeout": me.timeout} | path_options(path, me.rank) | options
    return {"device": me.device, "options": options}


def _managed(me, kind, path, options, arguments):
    """A buffer that is destroyed when the test ends."""
    arguments = {"group": Members(me), "explicitly_destroy": True} | arguments
    me.barrier()
    buffer = kind(**arguments, **placed(me, path, **options or {}))
    me._open.callback(lambda: buffer.runtime is None or buffer.destroy())
    return buffer


def v1_buffer(me, path="small", options=None, **arguments):
    import deep_ep

    return _managed(me, deep_ep.Buffer, path, options, arguments)


def low_latency_buffer(me, path="small", options=None, **arguments):
    arguments = {"num_rdma_bytes": MIB, "low_latency_mode": True} | arguments
    return v1_buffer(me, path, options, **arguments)


def v2_buffer(me, path="small", options=None, kind="ElasticBuffer", **arguments):
    import deep_ep

    arguments = {"num_max_tokens_per_rank": 16, "hidden": 64, "deterministic": True} | arguments
    return _managed(me, getattr(deep_ep, kind), path, options, arguments)


@contextlib.contextmanager
def gloo(me, backend="gloo"):
    """Gives `torch.distributed`, with the test's ranks as its default group."""
    dist = me.torch.distributed
    with me.environment("GLOO_SOCKET_IFNAME", me.interface):
        dist.init_process_group(
            backend,
            store=dist.PrefixStore("gloo", me.group),
            rank=me.rank,
            world_size=me.size,
            timeout=datetime.timedelta(seconds=me.timeout),
        )
        # If DDP were the group's last owner, it would join gloo's threads while holding the GIL,
        # which they need to free their last tensors.
        me.keep(dist.group.WORLD)
        try:
            yield dist
            me.barrier()
        finally:
            dist.destroy_process_group()


def domains(me, hybrid=True):
    """V2's logical domains: the nodes, if they are equal runs of consecutive ranks."""
    count = max(me.nodes) + 1
    runs = tuple(node for node in range(count) for _ in range(me.size // count))
    return (count, me.size // count) if hybrid and runs == me.nodes else (1, me.size)


def _recover(buffer):
    with contextlib.suppress(ferry_ep.UsageError):
        buffer.runtime.check()


@contextlib.contextmanager
def rejected(buffer, *patterns):
    """For a mistake that every rank makes, and that each host sees by itself."""
    with raises(*patterns):
        yield
    _recover(buffer)


@contextlib.contextmanager
def not_offered(buffer):
    with pytest.raises(NotImplementedError, match="does not offer") as caught:
        yield
    assert isinstance(caught.value, RuntimeError)
    _recover(buffer)


def same(me, tensor, want, what, where=None):
    """Compare a tensor, a pair or None. `where` picks the rows that `want` is for."""
    if want is None:
        assert tensor is None, f"{what} is not None"
    elif isinstance(want, tuple):
        assert isinstance(tensor, tuple), f"{what} is not a pair"
        for part, wanted in zip(tensor, want, strict=True):
            same(me, part, wanted, what, where)
    else:
        got = me.get(tensor)
        data.assert_same(got if where is None else got[where], want, what)


def each(function, rows):
    """Apply `function` to rows, or to both parts of a pair."""
    return tuple(map(function, rows)) if isinstance(rows, tuple) else function(rows)


def assert_rows(tensor, count):
    each(lambda part: np.testing.assert_equal(len(part), count, "the number of rows"), tensor)


def waited(results):
    """Leaving the event's block waits, if the call was asynchronous."""
    with results[-1]:
        return results


def padded(rows, count, where):
    """`count` rows of NaN, but for these."""
    full = np.full((count, *rows.shape[1:]), np.nan, rows.dtype)
    full[where] = rows
    return full


class Batch:
    """Every rank's tokens and routing, which each rank works out for itself.

    `tokens` repeats over the ranks. With `scales`, a `(count, dtype)`, the rows are FP8 pairs.
    """

    routing = "sparse"

    def __init__(self, me, tokens=(11, 7, 13), hidden=40, topk=3, experts=None, **more):
        self.me, self.seed = me, me.seed()
        self.hidden, self.topk, self.experts = hidden, topk, experts or 4 * me.size
        self.share = -(-self.experts // me.size)
        self.first, self.local = me.rank * self.share, self.held(me.rank)
        self.tokens = [tokens[rank % len(tokens)] for rank in range(me.size)]
        self.rng = np.random.default_rng(self.seed)
        kind = more.pop("routing", self.routing)
        self.ids = [self._route(kind, count) for count in self.tokens]
        self.masks = [oracle.layout(ids, self.experts, me.size)[3] for ids in self.ids]
        self.weights = self.everyones("weights", topk, "float32")
        self.x = self.payload("x", hidden, **more)

    def held(self, rank):
        """A rank's experts. The last ranks have fewer, if the ranks do not divide them."""
        return len(range(self.experts)[rank * self.share : (rank + 1) * self.share])

    def _route(self, kind, tokens):
        """`"sparse"` is distinct experts, with unused slots and a token that goes nowhere."""
        plain = "distinct" if kind == "sparse" else kind
        ids = data.routing(self.rng, plain, tokens, self.topk, self.experts).astype(np.int64)
        if kind == "sparse":
            ids[self.rng.random(ids.shape) < 0.15] = -1
            ids[2:3] = -1
        return ids

    def rows(self, label, rank, count, width, dtype="bfloat16"):
        keys = data.keys(self.seed, zlib.crc32(label.encode()), rank, np.arange(count))
        return data.rows(keys, width, dtype)

    def everyones(self, label, width, dtype="bfloat16"):
        return [self.rows(label, rank, n, width, dtype) for rank, n in enumerate(self.tokens)]

    def payload(self, label, width, dtype="bfloat16", scales=None):
        if scales is None:
            return self.everyones(label, width, dtype)
        parts = self.everyones(label, width, "float8_e4m3fn"), self.everyones("scales", *scales)
        return list(zip(*parts, strict=True))

    def terms(self, label, rank, count):
        """Rows to be summed. Huge values that cancel make the order of an fp32 sum show in bf16."""
        rows = self.rows(label, rank, count, self.hidden)
        huge = (np.arange(self.hidden) % 2 == 1) & (rows.view(np.uint16) % 3 > 0)
        return np.where(huge, np.sign(rows.astype("float32")) * (3 << 23), rows).astype(rows.dtype)

    def biases(self, count):
        rank = self.me.rank
        return [self.terms(f"bias {n}", rank, self.tokens[rank]) for n in range(count)]

    def bias_argument(self, count):
        tensors = tuple(map(self.me.put, self.biases(count)))
        return tensors if count == 2 else tensors[0] if count else None

    def mine(self, arrays):
        """This rank's entry, on its device."""
        return each(self.me.put, arrays[self.me.rank])

    def received(self, arrays, rank=None):
        rank = self.me.rank if rank is None else rank
        if isinstance(arrays[0], tuple):
            return tuple(self.received(parts, rank) for parts in zip(*arrays, strict=True))
        return oracle.received(arrays, self.masks, rank)

    def arrivals(self, rank=None):
        """How many tokens come from each source."""
        rank = self.me.rank if rank is None else rank
        return np.array([mask[:, rank].sum() for mask in self.masks], np.int32)

    def local_ids(self, rank=None):
        rank = self.me.rank if rank is None else rank
        ids = self.received(self.ids, rank)
        here = oracle.owners(ids, self.experts, self.me.size) == rank
        return np.where(here, ids - rank * self.share, -1)

    def counts(self, rank=None):
        """Slots for each local expert."""
        rank = self.me.rank if rank is None else rank
        ids = self.local_ids(rank)
        return np.bincount(ids[ids >= 0], minlength=self.held(rank)).astype(np.int32)

    def stack(self, rows, width, dtype="bfloat16"):
        return np.array(rows, dtype).reshape(self.tokens[self.me.rank], width)
