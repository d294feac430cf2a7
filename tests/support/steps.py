"""One dispatch and combine: its inputs, and the comparison of its results with the reference."""

import contextlib
import functools
import pickle
import threading
from dataclasses import dataclass

import numpy as np
from ferry_ep import reference

from support import data
from support.data import assert_same

LAYOUTS = ("expert", "rank", "masked")
REDUCTIONS = ("fast", "exact")

# NumPy drops the GIL in most calls, so threads that work out their inputs or results side by side
# spend much of their time handing it over. Nothing that waits for a peer may hold this.
_in_turn = threading.Lock()


@functools.lru_cache(maxsize=32)
def _router(pickled):
    """Each rank needs every rank's route. Threads that have the same inputs share the work."""
    ids, experts, alignment, placement, weights = pickle.loads(pickled)
    options = {"alignment": alignment, "placement": placement, "weights": weights}

    @functools.cache
    def route(rank, layout, capacity):
        return reference.route(ids, experts, rank, layout=layout, capacity=capacity, **options)

    return route


@dataclass(frozen=True)
class Case:
    """Everything that may vary from call to call."""

    tokens: int | tuple = (13, 7, 21, 0, 1)
    """For each rank, repeated as needed."""
    hidden: int = 72
    topk: int = 4
    experts: int | None = None
    routing: str = "any"
    index: str = "int64"
    weights: bool = True
    dtype: str = "bfloat16"
    values: str = "normal"
    view: str = "contiguous"
    scales: tuple | None = None
    """The width and type of scales to send with the rows."""
    quantize: str | None = None
    global_scale: object = 37.3
    """For NVFP4: rank 0's. Each later rank has twice that of the one before."""
    scale_layout: str = "row"
    layout: str = "expert"
    alignment: int | None = None
    capacity: int | str | None = None
    """A number, or "tight", "loose", "worst", or "some" for tight on odd ranks and none on even."""
    placement: object = None

    sum_dtype: str = "bfloat16"
    sum_hidden: int | None = None
    in_heap: bool | str = "some"
    """Whether the experts' output is in the heap: "some" changes with the rank and the step."""
    weighted: bool = True
    biases: int = 0
    out: bool = False


class Step:
    """Every rank builds the whole group's inputs from one seed, and checks its own results.

    `x` and `ids`, lists by rank, replace the generated inputs. `like` takes the routing
    of an earlier step.
    """

    def __init__(self, me, ep, *, x=None, ids=None, like=None, **case):
        self.me, self.ep, self.seed = me, ep, me.seed()
        self.case = case = Case(**case)
        self.reduction = ep.reduction
        self.nodes = ep.nodes
        if like is None:
            with _in_turn:
                self._route(ids)
        else:
            self.ids, self.weights = like.ids, like.weights
            self.routes, self.capacities = like.routes, like.capacities
        self.route = self.routes[me.rank]
        self.tokens = len(self.ids[me.rank])
        self.sum_hidden = case.sum_hidden or case.hidden

        self.x = x or self._rows_by_rank(0, case.hidden, case.dtype)
        self.scales = case.scales and self._rows_by_rank(1, *case.scales)
        self.biases = [
            self._rows(2 + i, me.rank, self.sum_hidden, case.sum_dtype) for i in range(case.biases)
        ]

    def _route(self, ids):
        case, ranks = self.case, range(self.me.size)
        rng = np.random.default_rng(self.seed)
        experts = case.experts or self.ep.num_experts
        ids = ids or [
            data.routing(rng, case.routing, tokens, case.topk, experts)
            for tokens in np.resize(case.tokens, len(ranks))
        ]
        self.ids = [mine.astype(case.index) for mine in ids]
        self.weights = None
        if case.weights:
            self.weights = [rng.standard_normal(mine.shape, np.float32) for mine in ids]
            for mine in self.weights:
                mine[np.abs(mine) < 0.02] = 0

        inputs = self.ids, experts, case.alignment or 1, case.placement, self.weights
        route = _router(pickle.dumps(inputs))

        def capacity(rank):
            masked = case.layout == "masked"
            if isinstance(case.capacity, int):
                return case.capacity
            if case.capacity == "worst":
                gaps = 0 if masked else experts * ((case.alignment or 1) - 1)
                return sum(mine.size for mine in ids) + gaps
            if not masked and (case.capacity is None or (case.capacity, rank % 2) == ("some", 0)):
                return None
            free = route(rank, "expert" if masked else case.layout, None)
            needed = int(free.counts.max(initial=0)) if masked else len(free.source)
            return needed if case.capacity in ("tight", "some") else needed + 5 + rank

        self.capacities = [capacity(rank) for rank in ranks]
        self.routes = [route(rank, case.layout, self.capacities[rank]) for rank in ranks]

    def _rows(self, purpose, rank, hidden, dtype):
        with _in_turn:
            key = data.keys(self.seed, purpose, rank, np.arange(len(self.ids[rank])))
            return data.rows(key, hidden, dtype, self.case.values)

    def _rows_by_rank(self, purpose, hidden, dtype):
        return [self._rows(purpose, rank, hidden, dtype) for rank in range(self.me.size)]

    def _put(self, array):
        return data.put_as(self.me, array, self.case.view)

    @contextlib.contextmanager
    def explained(self):
        try:
            yield
        except Exception as error:
            changed = {k: v for k, v in vars(self.case).items() if v is not getattr(Case, k)}
            error.args = (f"{error}\nin step {self.seed}, reduction {self.reduction}, {changed}",)
            raise

    def global_scale(self, rank):
        if self.case.quantize != "nvfp4":
            return None
        return np.array(self.case.global_scale, np.float32, ndmin=1) * np.float32(2**rank)

    def dispatch_args(self, plan=None):
        """The keyword arguments of `dispatch`, with new tensors on the device."""
        case, rank = self.case, self.me.rank
        x = self._put(self.x[rank])
        args = {
            "x": (x, self._put(self.scales[rank])) if self.scales else x,
            "quantize": case.quantize,
            "scale_layout": case.scale_layout,
        }
        if case.quantize == "nvfp4":
            args["global_scale"] = self.me.put(self.global_scale(rank))
        if plan is not None:
            return args | {"plan": plan}
        return args | {
            "topk_idx": self._put(self.ids[rank]),
            "topk_weights": self.weights and self._put(self.weights[rank]),
            "layout": case.layout,
            "alignment": case.alignment,
            "capacity": self.capacities[rank],
            "num_experts": case.experts,
        }

    def verify_dispatch(self, got):
        me, route, x, scales = self.me, self.route, self.x, self.scales
        if self.case.quantize:
            x, scales = zip(
                *(
                    reference.quantize(rows, self.case.quantize, self.global_scale(rank))
                    for rank, rows in enumerate(x)
                ),
                strict=True,
            )
            if self.case.scale_layout == "column" and scales[0].itemsize == 1:
                scales = [each.view(np.int32) for each in scales]
        with self.explained():
            assert_same(me.get(got.counts), route.counts, "counts")
            rows = got.x[0] if scales else got.x
            assert_same(me.get(rows), reference.dispatch(x, route), "x", route.defined)
            if scales:
                self._verify_scales(me.get(got.x[1]), reference.dispatch(scales, route))
            for name, where in (("weights", route.defined), ("topk_idx", None)):
                if getattr(route, name) is None:
                    assert getattr(got, name) is None, f"{name} should be None"
                else:
                    assert_same(me.get(getattr(got, name)), getattr(route, name), name, where)

    def _verify_scales(self, found, want):
        defined = self.route.defined
        if self.case.scale_layout == "swizzled":
            padding = [(0, 0)] * (defined.ndim - 1) + [(0, -defined.shape[-1] % 128)]
            defined = np.pad(defined, padding, constant_values=True)
            found = reference.unswizzle(found, found.shape[-2])
            want = np.pad(want.view(np.uint8), [*padding, (0, 0)]).view(want.dtype)
        assert_same(found, want, "scales", defined)

    def expert_rows(self, peer, rows):
        """Rows of a peer's expert output. Each slot of a token gets a different one."""
        route = self.routes[peer]
        origin = [table.ravel()[rows] for table in (route.source, route.token, route.slot)]
        key = data.keys(self.seed, 4, peer, *origin)
        return data.rows(key, self.sum_hidden, self.case.sum_dtype, self.case.values)

    def expert_output(self):
        """This rank's, on the host, with NaN in every gap and unused row."""
        source = self.route.source
        output = np.full((source.size, self.sum_hidden), np.nan, self.case.sum_dtype)
        used = np.flatnonzero(source >= 0)
        with _in_turn:
            output[used] = self.expert_rows(self.me.rank, used)
        return output.reshape(*source.shape, self.sum_hidden)

    def combine_args(self):
        """The keyword arguments of `combine`, but for the plan."""
        me, case, output = self.me, self.case, self.expert_output()
        if (self.seed >> (me.rank % 2)) % 2 if case.in_heap == "some" else case.in_heap:
            x = self.ep.empty(output.shape, me.dtype(output.dtype))
            me.write(x, output)
        else:
            x = self._put(output) if output.ndim == 2 else me.put(output)
        args = {"x": x, "weighted": case.weighted and self.weights is not None}
        if self.biases:
            biases = tuple(map(self._put, self.biases))
            args["bias"] = biases if len(biases) == 2 else biases[0]
        if case.out:
            args["out"] = me.put(np.full((self.tokens, self.sum_hidden), 7, case.sum_dtype))
        return args

    def _returning_rows(self):
        """`expert_rows` for this rank's tokens only, computed once a peer and not once a slot."""

        @functools.cache
        def mine(peer):
            rows = np.flatnonzero(self.routes[peer].source == self.me.rank)
            return rows, self.expert_rows(peer, rows)

        def fetch(peer, wanted):
            rows, values = mine(peer)
            return values[rows.searchsorted(wanted)]

        return fetch

    def verify_combine(self, y, experts=None):
        with _in_turn:
            want = reference.combine(
                experts or self._returning_rows(),
                self.routes,
                self.me.rank,
                reduction=self.reduction,
                weighted=self.case.weighted,
                bias=self.biases,
                nodes=self.nodes,
            )
        with self.explained():
            assert_same(self.me.get(y), want, "the sum")

    def dispatch(self, plan=None):
        """Dispatch and verify."""
        with self.explained():
            got = self.ep.dispatch(**self.dispatch_args(plan))
        self.verify_dispatch(got)
        return got

    def combine(self, plan):
        """Combine and verify."""
        args = self.combine_args()
        with self.explained():
            y = self.ep.combine(plan=plan, **args)
        self.verify_combine(y)
        if "out" in args:
            assert_same(self.me.get(args["out"]), self.me.get(y), "out")
        return y


def round_trip(me, ep, **case):
    """Dispatch, combine, and compare both with the reference. Gives what dispatch gave."""
    step = Step(me, ep, **case)
    got = step.dispatch()
    step.combine(got.plan)
    return got
