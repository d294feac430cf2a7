"""MXFP8, NVFP4 and swizzled scales.

The oracle here searches tables of each type's values, and shares nothing with `reference`. Where
the two agree, `Step` holds every device and path to the same bytes.
"""

import numpy as np
import pytest
from ferry_ep import reference
from support import data
from support.rank import PATHS
from support.steps import LAYOUTS, Step, round_trip
from support.worlds import EACH_DEVICE, TORCH, on_ranks

SCALE_LAYOUTS = ("row", "column", "swizzled")
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array(
    [(c & 7) / 512 if c < 8 else (8 + c % 8) * 2.0 ** (c // 8 - 10) for c in range(127)]
)


def nearest(table, values):
    """The code of the nearest value, which is the even one in a tie."""
    size = np.minimum(np.abs(values.astype(np.float64)), table[-1])
    above = np.clip(np.searchsorted(table, size), 1, len(table) - 1)
    lean = (size - table[above - 1]) - (table[above] - size)
    return np.where((lean > 0) | ((lean == 0) & (above % 2 == 0)), above, above - 1)


def beside(leaders, group):
    """Blocks that hold every finite bf16 value which is no larger than the leader in front."""
    every = np.arange(1 << 16, dtype=np.uint16)
    blocks = []
    for leader in np.array(leaders, "bfloat16").view(np.uint16):
        # Values far below the leader all become zero.
        near = every[((every & 0x7FFF) <= leader) & ((every & 0x7FFF) + 0xA00 > leader)]
        rest = np.resize(near, (-(-len(near) // (group - 1)), group - 1))
        blocks.append(np.insert(rest, 0, leader, axis=1))
    return np.concatenate(blocks)


def hard_rows(group):
    """Every bf16 value as a block's largest, and then beside leaders that make many ties."""
    alone = np.zeros((1 << 15, group), np.uint16)
    alone[:, 3] = np.arange(1 << 15) | np.arange(1 << 15) % 2 << 15
    leaders = (6, 6.75, 7.5, 10.5, 11.25, 448, 2688, 5000, 6 / 512, 18 / 512, 0.09)
    blocks = np.concatenate([alone, beside(leaders, group)])
    return np.concatenate(
        [np.resize(blocks, (-(-blocks.size // 2048), 2048)).view("bfloat16"), data.every_bf16()]
    )


@pytest.mark.parametrize("global_scale", [1, 0.37, 2688 / 3.1, 1e-38, 3e38])
@np.errstate(all="ignore")
def test_the_reference_for_nvfp4_agrees_with_tables(global_scale):
    x, factor = hard_rows(16), np.float32(global_scale)
    blocks = x.astype(np.float32).reshape(-1, 16)
    finite = np.isfinite(blocks).all(1)
    scales = nearest(E4M3, np.abs(blocks).max(1) * np.float32(1 / 6) * factor)
    codes = nearest(E2M1, (blocks * factor).astype(np.float64) / E4M3[scales, None])
    codes = np.where((finite & (scales > 0))[:, None], codes + 8 * np.signbit(blocks), 0)

    packed, found = reference.quantize(x, "nvfp4", factor)
    assert np.array_equal(found.view(np.uint8).ravel(), np.where(finite, scales, 0x7F))
    assert np.array_equal(packed.ravel() & 15, codes.ravel()[0::2])
    assert np.array_equal(packed.ravel() >> 4, codes.ravel()[1::2])


@np.errstate(all="ignore")
def test_the_reference_for_mxfp8_agrees_with_tables():
    x = hard_rows(32)
    blocks = x.astype(np.float64).reshape(-1, 32)
    largest = np.fmax.reduce(np.abs(blocks), axis=1, initial=1e-4)
    exponents = np.searchsorted(448 * 2.0 ** np.arange(-127, 128), largest)
    scaled = blocks / np.where(exponents < 255, 2.0 ** (exponents - 127), np.inf)[:, None]
    codes = np.where(np.isnan(scaled), 0x7F, nearest(E4M3, scaled) + 128 * np.signbit(scaled))

    rows, scales = reference.quantize(x, "mxfp8")
    assert np.array_equal(scales.ravel(), exponents)
    assert np.array_equal(rows.view(np.uint8).ravel(), codes.ravel())


def test_the_reference_swizzles_as_the_gemms_index():
    scales = np.random.default_rng(0).integers(1, 256, (2, 300, 12), np.uint8)
    r, c = np.indices((300, 12))
    at = r // 128 * 128 * 12 + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    want = np.zeros((2, 384 * 12), np.uint8)
    want[:, at] = scales
    swizzled = reference.swizzle(scales)
    assert np.array_equal(swizzled, want.reshape(2, 384, 12))
    assert np.array_equal(reference.unswizzle(swizzled, 300), scales)


@pytest.mark.parametrize(("path", "layout"), [("small", "masked"), ("direct", "expert")])
@on_ranks(2)
def test_bytes_of_every_bf16_value(me, path, layout):
    ep = me.communicator(2, path)
    for mode, group, global_scales in (("mxfp8", 32, [1]), ("nvfp4", 16, [0.5, 1e-38])):
        x = np.array_split(hard_rows(group), 2)
        ids = [np.full((len(x[rank]), 1), 1 - rank) for rank in (0, 1)]
        for global_scale in global_scales:
            case = {"quantize": mode, "global_scale": global_scale, "layout": layout}
            Step(me, ep, x=x, ids=ids, **case).dispatch()


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, or_more=True)
def test_every_layout_and_width(me, path):
    ep = me.communicator(3 * me.size - 1, path, **me.wide_window(path))
    for turn, hidden in enumerate((2, 16, 34, 48, 96, 1002, 2880, 1056, 7168)):
        for shift, mode in enumerate(("mxfp8", "nvfp4")):
            case = {
                "quantize": mode,
                "layout": LAYOUTS[(turn // 3 + shift) % 3],
                "scale_layout": SCALE_LAYOUTS[turn % 3],
                "alignment": (None, 4)[turn % 2],
                "view": ("contiguous", "offset")[turn == 4],
            }
            Step(me, ep, hidden=hidden, topk=2, **case).dispatch()
    Step(me, ep, hidden=77, quantize="mxfp8", scale_layout="swizzled", alignment=128).dispatch()
    Step(me, ep, hidden=0, quantize="nvfp4", scale_layout="swizzled").dispatch()
    Step(me, ep, routing="unused", quantize="nvfp4", scale_layout="swizzled").dispatch()
    round_trip(me, ep, hidden=300, quantize="nvfp4", values="edges")


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, or_more=True)
def test_swizzling_other_scales(me, path):
    ep = me.communicator(2 * me.size - 1, path)
    for case in (
        {"scales": (12, "float8_e4m3fn"), "layout": "masked", "tokens": (150, 0, 1)},
        {"scales": (8, "uint8"), "layout": "rank", "view": "transposed"},
        {"scales": (70, "int32"), "alignment": 128, "view": "alternate rows"},
        {"quantize": "fp8_ue8m0", "hidden": 640, "capacity": "loose"},
    ):
        step = Step(me, ep, scale_layout="swizzled", **case)
        step.dispatch(step.dispatch().plan)


@on_ranks(2)
def test_decode_keeps_the_low_latency_schedule(me):
    ep = me.communicator(8, "small")
    decode = {"tokens": (33, 70), "hidden": 2880, "routing": "distinct", "layout": "masked"}
    for rows in ({"quantize": "mxfp8"}, {"quantize": "nvfp4"}, {"scales": (180, "uint8")}):
        for scale_layout, capacity in (("row", 103), ("swizzled", 103), ("swizzled", 256)):
            step = Step(me, ep, scale_layout=scale_layout, capacity=capacity, **decode, **rows)
            step.dispatch()
            step.verify_dispatch(ep.dispatch_send(**step.dispatch_args()).wait())
    assert ep.info.slow_calls.schedule == 0


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(2, worlds=EACH_DEVICE)
def test_an_unusable_global_scale_gives_nan(me, path):
    ep = me.communicator(2, path)
    case = {"quantize": "nvfp4", "hidden": 64, "layout": "masked", "routing": "distinct", "topk": 2}
    for bad in (0, -1, np.inf, np.nan, [2] * 40 + [3]):
        step = Step(me, ep, global_scale=bad, **case)
        scales = me.get(step.dispatch().x[1])[step.route.source >= 0]
        assert scales.size > 0
        assert np.isnan(scales).all()
    Step(me, ep, global_scale=[2] * 41, **case).dispatch()


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(2, worlds=EACH_DEVICE)
def test_the_global_scale_may_change_after_the_send_half(me, path):
    ep = me.communicator(4, path)
    step = Step(me, ep, quantize="nvfp4", hidden=64)
    args = step.dispatch_args()
    pending = ep.dispatch_send(**args)
    me.write(args["global_scale"], np.float32([1e-3]))
    step.verify_dispatch(pending.wait())


@on_ranks(2, worlds=TORCH)
def test_nvfp4_through_the_operators(me):
    ep = me.communicator(4)
    step = Step(me, ep, quantize="nvfp4", scale_layout="swizzled", capacity="loose")
    args = step.dispatch_args()
    args["topk_weights"].requires_grad_()
    got = ep.dispatch(**args)
    assert got.weights.requires_grad
    step.verify_dispatch(got)
    step.dispatch(got.plan)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(2, worlds=EACH_DEVICE)
def test_zero_spare_clears_swizzled_scales(me, layout):
    ep = me.communicator(4, "small")
    case = {"layout": layout, "capacity": 200, "scale_layout": "swizzled"}
    step = Step(me, ep, scales=(8, "uint8"), **case)
    pending = ep.dispatch_send(**step.dispatch_args(), zero_spare=True)
    scales = pending.reserve().x[1]
    me.write(scales, np.full(scales.shape, 0x7F, np.uint8))
    want = reference.swizzle(reference.dispatch(step.scales, step.route))
    data.assert_same(me.get(pending.wait().x[1]), want, "scales")
