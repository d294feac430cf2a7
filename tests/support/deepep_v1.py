"""A batch's arguments for the calls of `deep_ep.Buffer`, and checks of what they give."""

import numpy as np

from support import deepep_oracle as oracle
from support.deepep import Batch, assert_rows, each, padded, same, waited


class Normal(Batch):
    """For V1's layout, dispatch and combine."""

    routing = "any"

    def __init__(self, me, alignment=1, worst=0, **case):
        super().__init__(me, **case)
        self.alignment, self.worst = alignment, worst

    def layout(self):
        return oracle.layout(self.ids[self.me.rank], self.experts, self.me.size)

    def layout_args(self):
        return {"topk_idx": self.mine(self.ids), "num_experts": self.experts}

    def check_layout(self, results):
        assert len(results) == 5
        for position, want in enumerate(self.layout()):
            same(self.me, results[position], want, f"the layout's result {position}")

    def dispatch_args(self, topk=True, layout=None):
        """The layout is built here, unless one is given."""
        if layout is None:
            mask = self.masks[self.me.rank]
            parts = mask.sum(axis=0).astype(np.int32), *self.layout()[1:3], mask
            layout = [None if part is None else self.me.put(part) for part in parts]
        names = "num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert"
        args = dict(zip((*names, "is_token_in_rank"), layout[:4], strict=True))
        if topk:
            args |= {"topk_idx": self.mine(self.ids), "topk_weights": self.mine(self.weights)}
        if self.worst:
            args["num_worst_tokens"] = self.worst
        return args | {"x": self.mine(self.x), "expert_alignment": self.alignment}

    def check_rows(self, tensor, sent):
        count = self.arrivals().sum()
        assert_rows(tensor, self.worst or count)
        same(self.me, tensor, self.received(sent), "recv_x", np.s_[:count])
        assert np.all(each(lambda part: part.is_contiguous(), tensor))

    def check_dispatch(self, results, topk=True):
        x, ids, weights, counts, handle, _ = results
        self.check_rows(x, self.x)
        local = self.local_ids()
        if topk:
            unused = np.full((len(weights) - len(local), self.topk), -1)
            same(self.me, ids, np.concatenate([local, unused]), "recv_topk_idx")
            assert_rows(weights, self.worst or len(local))
            want = np.where(local >= 0, self.received(self.weights), np.float32(0))
            same(self.me, weights, want, "recv_topk_weights", np.s_[: len(local)])
        else:
            assert (ids, weights) == (None, None)
        slots = [(np.concatenate(self.ids) == self.first + n).sum() for n in range(self.local)]
        assert type(counts) is list
        assert all(type(count) is int for count in counts)
        assert counts == ([] if self.worst else [oracle.round_up(n, self.alignment) for n in slots])
        self.check_handle(handle)

    def check_handle(self, handle):
        me, running = self.me, np.cumsum(self.arrivals(), dtype=np.int32)
        assert isinstance(handle, tuple)
        assert len(handle) == (6 if me.size <= 8 else 10)
        if me.size > 8:
            same(me, handle[-4], running, "handle[-4]")
            same(me, handle[0], self.masks[me.rank], "handle[0]")
            return
        assert handle[0].shape == (me.size, me.size)
        same(me, handle[0], running, "handle[0]", np.s_[:, me.rank])
        tokens = self.received([np.arange(count, dtype=np.int32) for count in self.tokens])
        assert_rows(handle[3], self.worst or len(tokens))
        same(me, handle[3], tokens, "handle[3]", np.s_[: len(tokens)])
        same(me, handle[4], self.masks[me.rank], "handle[4]")

    def cached_args(self, handle, sent=None):
        return {"x": self.mine(sent or self.everyones("again", self.hidden)), "handle": handle}

    def check_cached(self, results, sent=None):
        self.check_rows(results[0], sent or self.everyones("again", self.hidden))
        assert results[1:-1] == (None,) * 4

    def output(self, rank):
        rows = self.terms("output", rank, self.arrivals(rank).sum())
        rows[:, 2:3] = -0.0  # A sum starts at +0.
        return rows

    def output_weights(self, rank):
        """Every column is filled, with numbers of 19 bits, whose sum is exact in any order."""
        bits = self.rows("gradient", rank, self.arrivals(rank).sum(), self.topk, "int32")
        return (bits >> 12).astype(np.float32) / 1024

    def combine_args(self, handle, weights=True, biases=0):
        def put(rows):
            return self.me.put(padded(rows, self.worst or len(rows), np.s_[: len(rows)]))

        return {
            "x": put(self.output(self.me.rank)),
            "handle": handle,
            "topk_weights": put(self.output_weights(self.me.rank)) if weights else None,
            "bias": self.bias_argument(biases),
        }

    def _returned(self, rows_of):
        return oracle.returned(list(map(rows_of, range(self.me.size))), self.masks, self.me.rank)

    def check_combine(self, results, weights=True, biases=0):
        x, summed, _ = results
        first = self.biases(biases)
        sums = [
            oracle.v1_sum(rows, [bias[token] for bias in first], self.me.size, self.hidden)
            for token, rows in enumerate(self._returned(self.output))
        ]
        same(self.me, x, self.stack(sums, self.hidden), "combined_x")
        want = None
        if weights:
            terms = self._returned(self.output_weights)
            sums = [oracle.add(rows.values(), self.topk, np.float32) for rows in terms]
            want = self.stack(sums, self.topk, "float32")
        same(self.me, summed, want, "combined_topk_weights")

    def dispatch(self, buffer, topk=True, **flags):
        """Gives the handle."""
        results = waited(buffer.dispatch(**self.dispatch_args(topk), **flags))
        self.check_dispatch(results, topk)
        return results[4]

    def cached(self, buffer, handle, sent=None, **flags):
        self.check_cached(waited(buffer.dispatch(**self.cached_args(handle, sent), **flags)), sent)

    def combine(self, buffer, handle, weights=True, biases=0, **flags):
        results = waited(buffer.combine(**self.combine_args(handle, weights, biases), **flags))
        self.check_combine(results, weights, biases)

    def round_trip(self, buffer):
        layout = buffer.get_dispatch_layout(**self.layout_args())
        self.check_layout(layout)
        results = buffer.dispatch(**self.dispatch_args(layout=layout))
        self.check_dispatch(results)
        self.combine(buffer, results[4])
        self.cached(buffer, results[4])


class LowLatency(Batch):
    """An expert adds a row of its own to each token. `masked` ranks take no part."""

    def __init__(self, me, most=16, masked=(), **case):
        super().__init__(me, **case)
        self.most, self.masked = most, masked
        self.added = self.terms("added", 0, self.experts)
        # Equal weights let the huge terms cancel, unless a product is fused with its sum.
        for weights in self.weights:
            weights[::2] = weights[::2, :1]

    def dispatch_args(self, **flags):
        return {
            "x": self.mine(self.x),
            "topk_idx": self.mine(self.ids),
            "num_max_dispatch_tokens_per_rank": self.most,
            "num_experts": self.experts,
            "use_fp8": False,
        } | flags

    def _places(self, handle):
        """Check the handle, and give each delivered row's local expert, row, source and token."""
        me = self.me
        assert isinstance(handle, tuple)
        assert handle[2:] == (self.most, self.hidden, self.experts)
        tokens, runs = me.get(handle[0]), me.get(handle[1])
        assert (tokens.dtype, tokens.shape) == (np.int32, (self.local, me.size * self.most))
        assert (runs.dtype, runs.shape) == (np.int64, (self.local, me.size))
        places = []
        for expert in range(self.local):
            here = []
            for source, run in enumerate(runs[expert].tolist()):
                rows = range(run >> 32, (run >> 32) + (run & 0xFFFFFFFF))
                sent = np.flatnonzero((self.ids[source] == self.first + expert).any(1))
                want = [] if source in self.masked else sent.tolist()
                assert sorted(tokens[expert, rows]) == want, f"expert {expert}, source {source}"
                here += [(expert, row, source, tokens[expert, row]) for row in rows]
            assert sorted(row for _, row, _, _ in here) == list(range(len(here)))
            places += here
        return np.array(places, np.int64).reshape(-1, 4).T

    def _sent(self, source, token):
        return np.concatenate(self.x)[np.cumsum([0, *self.tokens])[source] + token]

    def check_dispatch(self, results, use_fp8=False, round_scale=False, use_ue8m0=False):
        x, counts, handle, _, _ = results
        expert, row, source, token = self._places(handle)
        want = np.bincount(expert, minlength=self.local).astype(np.int32)
        same(self.me, counts, want, "recv_count")
        rows, sent = self.me.size * self.most, self._sent(source, token)
        data = x[0] if use_fp8 else x
        assert data.shape == (self.local, rows, self.hidden)
        assert data.is_contiguous()
        if use_fp8:
            sent = oracle.quantize(sent, round_scale, use_ue8m0)
            groups = sent[1].shape[1]
            assert x[1].shape == (self.local, rows, groups)
            column = oracle.round_up(rows, 4)  # DeepEP takes only multiples of 4.
            assert x[1].stride() == (groups * column, 1, column), f"the strides are {x[1].stride()}"
        same(self.me, x, sent, "recv_x", (expert, row))

    def expert_rows(self):
        """What the experts add, to broadcast over what a bf16 dispatch gives."""
        return self.me.put(self.added[self.first : self.first + self.local, None])

    def output(self, handle):
        expert, row, source, token = self._places(handle)
        added = self.added[self.first + expert]
        output = np.full((self.local, self.me.size * self.most, self.hidden), np.nan, oracle.BF16)
        output[expert, row] = oracle.add([self._sent(source, token), added], self.hidden)
        return self.me.put(output)

    def routing_args(self):
        return {"topk_idx": self.mine(self.ids), "topk_weights": self.mine(self.weights)}

    def combine_args(self, handle):
        return {"x": self.output(handle), "handle": handle} | self.routing_args()

    def check_combine(self, combined):
        rank, sums = self.me.rank, []
        for x, ids, weights in zip(self.x[rank], self.ids[rank], self.weights[rank], strict=True):
            terms = [
                weight * oracle.add([x, self.added[expert]], self.hidden).astype(np.float32)
                for expert, weight in zip(ids, weights, strict=True)
                if expert >= 0 and expert // self.share not in self.masked
            ]
            sums.append(oracle.add(terms, self.hidden))
        same(self.me, combined, self.stack(sums, self.hidden), "combined_x")

    def _finish(self, results, hook):
        assert (results[-1] is not None) == hook
        with results[-2]:
            if hook:
                results[-1]()
        return results

    def dispatch(self, buffer, hook=False, async_finish=False, **formats):
        """Gives the handle."""
        args = self.dispatch_args(return_recv_hook=hook, async_finish=async_finish, **formats)
        results = self._finish(buffer.low_latency_dispatch(**args), hook)
        self.check_dispatch(results, **formats)
        return results[2]

    def combine(self, buffer, args, hook=False, **flags):
        results = buffer.low_latency_combine(**args | flags, return_recv_hook=hook)
        combined, _, _ = self._finish(results, hook)
        self.check_combine(combined)
        return combined

    def round_trip(self, buffer, hook=False, async_finish=False, **formats):
        handle = self.dispatch(buffer, hook, async_finish, **formats)
        self.combine(buffer, self.combine_args(handle), hook, async_finish=async_finish)
