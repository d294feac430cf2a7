"""What dispatch carries: opaque rows, rows with scales, and bf16 quantised on the way."""

import numpy as np
import pytest
from support import data
from support.rank import PATHS
from support.steps import LAYOUTS, Step, round_trip
from support.worlds import EACH_DEVICE, TORCH, on_ranks

MODES = ("fp8", "fp8_pow2", "fp8_ue8m0")


@on_ranks(2, worlds=EACH_DEVICE, or_more=True)
def test_any_dtype(me):
    ep = me.communicator(2 * me.size, "mixed")
    narrow = ("bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
    wide = ("int16", "float16", "int32", "float32", "int64", "float64", "complex64", "complex128")
    for dtype in narrow + wide:
        Step(me, ep, dtype=dtype, hidden=37, values="edges").dispatch()


@on_ranks(1, worlds=TORCH)
def test_a_lazy_view_counts_by_its_values(me):
    torch, ep = me.torch, me.communicator(1)
    z = torch.randn(5, 3, dtype=torch.complex64, device=me.device)
    ids, negated = torch.zeros(5, 1, dtype=torch.int64, device=me.device), z[:, :1].conj().imag
    assert negated.is_neg()
    got = ep.dispatch(z.conj(), ids, negated)
    assert torch.equal(got.x, z.conj())
    assert torch.equal(got.weights, -z.imag[:, 0])
    assert torch.equal(ep.combine(negated, got.plan), z.imag[:, :1] * z.imag[:, :1])


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, or_more=True)
def test_rows_with_scales(me, path):
    ep = me.communicator(3 * me.size - 1, path)
    fp8 = {"dtype": "float8_e4m3fn", "hidden": 7168, "sum_hidden": 64}
    for case in (
        fp8 | {"scales": (56, "float32")},
        fp8 | {"scales": (224, "float8_e8m0fnu"), "layout": "rank"},  # MXFP8
        fp8 | {"scales": (14, "int32"), "layout": "masked", "scale_layout": "column"},
        {"dtype": "uint8", "hidden": 3584, "scales": (448, "float8_e4m3fn")},  # NVFP4
        {"dtype": "uint8", "hidden": 5, "scales": (1, "uint8"), "alignment": 4},
        {"scales": (3, "float16"), "scale_layout": "column", "alignment": 4},
        {"scales": (7, "uint8"), "scale_layout": "column", "layout": "rank"},
        {"scales": (2, "float64"), "scale_layout": "column", "view": "transposed"},
    ):
        Step(me, ep, **case).dispatch()


@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, or_more=True)
def test_fused_quantisation(me, path):
    ep = me.communicator(3 * me.size - 1, path, **me.wide_window(path))
    for turn, hidden in enumerate((3, 128, 129, 1001, 2880, 7168, 512, 640, 16384)):
        case = {
            "quantize": MODES[turn % 3],
            "layout": LAYOUTS[turn // 3],
            "scale_layout": ("row", "column")[turn % 2],
            "alignment": (None, 4)[turn // 2 % 2],
        }
        Step(me, ep, hidden=hidden, topk=2, **case).dispatch()
    round_trip(me, ep, hidden=300, quantize="fp8", values="edges")


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(2)
def test_fp8_bytes_of_every_bf16_value(me, path):
    """Every device meets the same reference on the same input, so their bytes are identical."""
    ep = me.communicator(2, path)
    x = [data.every_bf16()] * 2
    ids = [np.full((len(x[0]), 1), 1 - rank) for rank in (0, 1)]
    for mode in MODES:
        Step(me, ep, x=x, ids=ids, quantize=mode).dispatch()


@pytest.mark.parametrize("path", ["small", "direct"])
@on_ranks(2, worlds=EACH_DEVICE)
def test_scale_strides(me, path):
    ep = me.communicator(4, path)
    for case, groups in (
        ({"quantize": "fp8"}, 9),
        ({"quantize": "fp8_ue8m0"}, 3),
        ({"scales": (5, "uint8")}, 5),
    ):
        for layout, scale_layout, strides in (
            ("expert", "row", (groups, 1)),
            ("expert", "column", (1, 104)),
            ("masked", "row", (101 * groups, groups, 1)),
            ("masked", "column", (104 * groups, 1, 104)),
        ):
            options = {"layout": layout, "scale_layout": scale_layout, "capacity": 101}
            got = Step(me, ep, hidden=1100, **case, **options).dispatch()
            assert me.strides(got.x[1]) == strides
