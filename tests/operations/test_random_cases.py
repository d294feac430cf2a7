"""Seeded mixtures of every option, for the combinations that nobody thought of."""

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.data import FLOATS
from support.rank import MIB
from support.steps import LAYOUTS, REDUCTIONS, round_trip
from support.worlds import CUDA

one_of = st.sampled_from

FORMATS = st.one_of(
    st.fixed_dictionaries({"dtype": one_of(("bfloat16", "uint8", "float32"))}),
    st.fixed_dictionaries({"quantize": one_of(("fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8"))}),
    st.fixed_dictionaries({"scales": st.tuples(st.integers(1, 9), one_of(("uint8", "float32")))}),
)
OPTIONS = st.fixed_dictionaries(
    {
        "tokens": st.lists(st.integers(0, 150), min_size=1, max_size=5).map(tuple),
        "hidden": st.integers(1, 600),
        "topk": st.integers(1, 12),
        "experts": st.integers(1, 40),
        "routing": one_of(("any", "skewed", "last")),
        "index": one_of(("int64", "int32")),
        "weights": one_of((True, False)),
        "view": one_of(("contiguous", "offset", "padded")),
        "scale_layout": one_of(("row", "column")),
        "layout": one_of(LAYOUTS),
        "alignment": one_of((None, 2, 7, 16)),
        "capacity": one_of((None, "tight", "loose", "some")),
        "sum_dtype": one_of(FLOATS),
        "sum_hidden": st.integers(1, 600),
        "in_heap": one_of(("some", True, False)),
        "weighted": one_of((True, False)),
        "biases": st.integers(0, 2),
        "out": st.booleans(),
    }
)
SHARED = st.fixed_dictionaries(
    {
        "reduction": one_of(REDUCTIONS),
        "small_batch": one_of((128, 0, 30)),
        "window_bytes": one_of((MIB, 4 * MIB)),
        "max_in_flight": st.integers(1, 4),
    }
)
OWN = st.fixed_dictionaries(
    {"heap_bytes": one_of((64 * MIB, 0, 2 * MIB)), "num_sms": st.integers(1, 3)}
)


def run_cases(me, shared, own, cases):
    window = {"window_bytes": me.window(shared["window_bytes"])}
    ep = me.communicator(**shared | window, **own[me.rank])
    for case in cases:
        round_trip(me, ep, **case)


def test_random_cases(world):
    on_gpu = world.name in CUDA

    @settings(
        max_examples=8 if on_gpu else 30,
        # Shrinking takes hundreds of runs, which is too long to hold a GPU.
        phases=[Phase.generate] if on_gpu else [Phase.generate, Phase.shrink],
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        shared=SHARED,
        own=st.lists(OWN, min_size=2, max_size=5),
        cases=st.lists(st.builds(dict.__or__, FORMATS, OPTIONS), min_size=3, max_size=3),
    )
    def check(shared, own, cases):
        world.run(run_cases, len(own), {"shared": shared, "own": own, "cases": cases})

    check()
