"""A batch's arguments for the calls of `deep_ep.ElasticBuffer`, and checks of what they give."""

import numpy as np

from support import deepep_oracle as oracle
from support.data import assert_same
from support.deepep import Batch, assert_rows, domains, each, padded, same, waited


class Elastic(Batch):
    """For V2. `hybrid` and `multiple` repeat the buffer's two `allow_` settings."""

    def __init__(
        self, me, most=16, alignment=1, expand=False, sync=True, hybrid=True, multiple=True, **case
    ):
        super().__init__(me, **case)
        self.most, self.alignment, self.expand, self.sync = most, alignment, expand, sync
        self.domains, self.multiple = domains(me, hybrid), multiple

    def aligned(self, rank=None):
        return oracle.round_up(self.counts(rank), self.alignment)

    def starts(self, rank=None):
        return np.cumsum(self.aligned(rank), dtype=np.int32) - self.aligned(rank)

    def slot_rows(self, rank=None):
        """For each received token and slot, its row in the expanded layout, or -1."""
        ids = self.local_ids(rank)
        rows = np.full(ids.shape, -1, np.int32)
        for expert, start in enumerate(self.starts(rank)):
            rows[ids == expert] = start + np.arange((ids == expert).sum())
        return rows

    def height(self, rank=None):
        if self.sync:
            return int((self.aligned(rank) if self.expand else self.arrivals(rank)).sum())
        tokens, gaps = self.me.size * self.most, (self.alignment - 1) * self.share
        slots = tokens * min(self.topk, self.share)
        return oracle.round_up(slots + gaps, self.alignment) if self.expand else tokens

    def used(self):
        """The rows in use, and the index into the received tokens' slots that fills them."""
        if not self.expand:
            tokens = np.arange(self.arrivals().sum())
            return tokens, (tokens,)
        rows = self.slot_rows()
        return rows[rows >= 0], np.nonzero(rows >= 0)

    def dispatch_args(self, weights=True):
        return {
            "x": self.mine(self.x),
            "topk_idx": self.mine(self.ids),
            "topk_weights": self.mine(self.weights) if weights else None,
            "num_experts": self.experts,
            "num_max_tokens_per_rank": self.most,
            "expert_alignment": self.alignment,
            "do_expand": self.expand,
            "do_cpu_sync": self.sync,
        }

    def check_rows(self, results, sent, weights):
        rows, slots = self.used()
        for tensor in results[:3]:
            if tensor is not None:
                assert_rows(tensor, self.height())
        want = each(lambda part: part[slots[0]], self.received(sent))
        same(self.me, results[0], want, "recv_x", rows)
        same(self.me, results[1], None if self.expand else self.local_ids(), "recv_topk_idx", rows)
        want = self.received(weights)[slots] if weights else None
        same(self.me, results[2], want, "recv_topk_weights", rows)

    def check_dispatch(self, results, weights=True):
        self.check_rows(results, self.x, self.weights if weights else None)
        self.check_handle(results[3])

    def check_handle(self, handle):
        me, count = self.me, int(self.arrivals().sum())
        used = handle.do_expand, handle.num_experts, handle.expert_alignment
        assert used == (self.expand, self.experts, self.alignment)
        assert handle.num_max_tokens_per_rank == self.most
        same(me, handle.topk_idx, self.ids[me.rank], "handle.topk_idx")

        assert type(handle.num_recv_tokens) is type(handle.num_expanded_tokens) is int
        assert handle.num_recv_tokens == (count if self.sync else me.size * self.most)
        assert not self.expand or handle.num_expanded_tokens == self.height()
        assert handle.num_recv_tokens_per_expert_list == self.aligned().tolist() * self.sync
        ends = self.starts() + (self.counts() if self.expand else self.aligned())
        by_source = np.cumsum(self.arrivals().reshape(self.domains).sum(axis=0), dtype=np.int32)
        for name, want in {
            "num_unaligned_recv_tokens_per_expert": self.counts(),
            "psum_num_recv_tokens_per_expert": ends,
            "psum_num_recv_tokens_per_scaleup_rank": by_source,
        }.items():
            same(me, getattr(handle, name), want, name)

        metadata = me.get(handle.recv_src_metadata)
        assert metadata.shape == (handle.num_recv_tokens, self.topk + 2)
        numbers = [r * self.most + np.arange(n, dtype=np.int32) for r, n in enumerate(self.tokens)]
        assert_same(metadata[:count, 0], self.received(numbers), "the global ids")
        if self.expand:
            assert_same(metadata[:count, 2:], self.slot_rows(), "the slots' rows")
        assert isinstance(handle.dst_buffer_slot_idx, me.torch.Tensor)
        internal = handle.token_metadata_at_forward, handle.channel_linked_list
        assert self.domains[0] > 1 or internal == (None, None)

    def cached_args(self, handle, weights=False):
        args = {"x": self.mine(self.everyones("again", self.hidden)), "handle": handle}
        if weights:
            args["topk_weights"] = self.mine(self.everyones("other", self.topk, "float32"))
        return args | ({"do_expand": True} if self.expand else {})

    def check_cached(self, results, weights=False):
        sent = self.everyones("other", self.topk, "float32") if weights else None
        self.check_rows(results, self.everyones("again", self.hidden), sent)

    def output(self, rank):
        return self.terms("output", rank, self.height(rank))

    def output_weights(self, rank):
        weights = self.rows("gradient", rank, self.height(rank), self.topk, "float32")
        return weights[:, 0] if self.expand else weights

    def combine_args(self, handle, weights=True, biases=0):
        def put(rows):
            used = self.used()[0]
            return self.me.put(padded(rows[used], len(rows), used))

        return {
            "x": put(self.output(self.me.rank)),
            "handle": handle,
            "topk_weights": put(self.output_weights(self.me.rank)) if weights else None,
            "bias": self.bias_argument(biases),
        }

    def check_combine(self, results, weights=True, biases=0):
        me, peers = self.me, range(self.me.size)
        outputs, gradients = ([of(p) for p in peers] for of in (self.output, self.output_weights))
        # The row that each slot of each received token reads.
        places = [self.slot_rows(peer) for peer in peers]
        if not self.expand:
            places = [np.indices(rows.shape)[0] for rows in places]
        returned = oracle.returned(places, self.masks, me.rank)
        domain = self.domains[1] if self.multiple and self.domains[0] > 1 else None
        first, sums = self.biases(biases), []
        selected = np.zeros(self.ids[me.rank].shape, np.float32)
        for token, owners in enumerate(oracle.owners(self.ids[me.rank], self.experts, me.size)):
            parts = []
            for slot in np.flatnonzero(owners >= 0):
                peer = owners[slot]
                row = returned[token][peer][slot]
                selected[token, slot] = gradients[peer][row if self.expand else (row, slot)]
                if self.expand or peer not in owners[slot + 1 :]:
                    parts.append((slot, peer, outputs[peer][row]))
            bias = [rows[token] for rows in first]
            sums.append(oracle.v2_sum(parts, bias, self.hidden, self.multiple, domain))
        same(me, results[0], self.stack(sums, self.hidden), "combined_x")
        same(me, results[1], selected if weights else None, "combined_topk_weights")

    def dispatch(self, buffer, weights=True, **flags):
        """Gives the handle."""
        results = waited(buffer.dispatch(**self.dispatch_args(weights) | flags))
        assert len(results) == 5
        self.check_dispatch(results, weights)
        return results[3]

    def cached(self, buffer, handle, weights=False, **flags):
        results = waited(buffer.dispatch(**self.cached_args(handle, weights), **flags))
        self.check_cached(results, weights)
        assert results[3] is handle

    def combine(self, buffer, handle, weights=True, biases=0, **flags):
        results = waited(buffer.combine(**self.combine_args(handle, weights, biases), **flags))
        assert len(results) == 3
        self.check_combine(results, weights, biases)

    def round_trip(self, buffer, biases=0):
        handle = self.dispatch(buffer)
        self.combine(buffer, handle, self.multiple or not self.expand, biases)
        self.cached(buffer, handle)
