"""A layer captured in a CUDA graph."""

import gc
import os

import pytest

from support.steps import Step

needs_torchs_cache = pytest.mark.skipif(
    "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ,
    reason="torch captures no graph without its cache",
)


def capture(me, function):
    """Gives a function that replays `function` and returns the tensors that it returned."""
    function()
    gc.collect()  # Destroying an earlier graph during the capture would end it.
    graph = me.torch.cuda.CUDAGraph()
    with me.torch.cuda.graph(graph):
        results = function()

    def replay():
        graph.replay()
        return results

    return replay


class Layer:
    """A captured layer whose experts add a different row to each slot, and NaN to unused rows."""

    def __init__(self, me, ep, halves=False, **case):
        self.me, self.ep, self.case = me, ep, {"capacity": "worst", "in_heap": True} | case
        step = Step(me, ep, **self.case)
        self.routing, self.added = step.dispatch_args(), me.put(step.expert_output())

        def run():
            got = ep.dispatch_send(**self.routing).wait() if halves else ep.dispatch(**self.routing)
            if step.case.in_heap:
                output = ep.empty(self.added.shape, self.added.dtype)
            else:
                output = me.torch.empty_like(self.added)
            if step.case.quantize:
                output.copy_(self.added)
            else:
                me.torch.add(got.x, self.added, out=output)
            y = ep.combine_send(output, got.plan).wait() if halves else ep.combine(output, got.plan)
            return got, y

        self.replay = capture(me, run)

    def load(self, **changes):
        """Put new rows and routing into the graph's inputs."""
        step = Step(self.me, self.ep, **self.case | changes)
        for name, arrays in (("x", step.x), ("topk_idx", step.ids), ("topk_weights", step.weights)):
            self.me.write(self.routing[name], arrays[self.me.rank])
        self.me.write(self.added, step.expert_output())
        return step

    def verify(self, **changes):
        step = self.load(**changes)

        def experts(peer, rows):
            added = step.expert_rows(peer, rows)
            if step.case.quantize:
                return added
            sent = step.x[self.me.rank][step.routes[peer].token.ravel()[rows]]
            return (sent.astype("float32") + added.astype("float32")).astype(added.dtype)

        got, y = self.replay()
        step.verify_dispatch(got)
        step.verify_combine(y, experts)
        return step
