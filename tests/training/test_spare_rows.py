"""The rows that a capacity leaves spare reach no gradient, even where only the experts learn."""

import numpy as np
import pytest
from support.failures import sticks
from support.steps import LAYOUTS, Step
from support.worlds import TORCH, on_ranks


def soiled(me, ep, **case):
    """A step whose outputs will take memory that an earlier step has filled with NaN."""
    step = Step(me, ep, capacity=64, **case)
    with me.torch.no_grad():
        got = ep.dispatch(**step.dispatch_args())
    for tensor in (*(got.x if isinstance(got.x, tuple) else [got.x]), got.weights):
        whole = me.torch.empty(0, dtype=me.torch.uint8, device=me.device)
        whole.set_(tensor.untyped_storage()).fill_(255)
    del got, whole, tensor
    me.synchronize()
    return step


def assert_spare_rows_are_zero(step, got):
    step.verify_dispatch(got)
    spare = ~step.route.defined
    assert spare.any()
    for tensor in (*(got.x if isinstance(got.x, tuple) else [got.x]), got.weights):
        assert not np.ascontiguousarray(step.me.get(tensor)[spare]).view(np.uint8).any()


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(2, worlds=TORCH)
def test_they_are_zero_wherever_gradients_may_follow(me, layout):
    ep = me.communicator(4, "direct")

    class Wrapper(me.torch.autograd.Function):
        @staticmethod
        def forward(_, step):
            assert_spare_rows_are_zero(step, ep.dispatch(**step.dispatch_args()))
            return me.torch.zeros(())

    for case in (
        {},
        {"quantize": "fp8", "scale_layout": "column"},
        {"quantize": "fp8", "scale_layout": "column", "hidden": 900},
        {"scales": (3, "float8_e5m2")},
        {"scales": (3, "float8_e5m2"), "scale_layout": "column"},
    ):
        step = soiled(me, ep, layout=layout, **case)
        assert_spare_rows_are_zero(step, ep.dispatch(**step.dispatch_args()))
    step = soiled(me, ep, layout=layout)
    assert_spare_rows_are_zero(step, ep.dispatch_send(**step.dispatch_args()).wait())
    Wrapper.apply(soiled(me, ep, layout=layout))
    step = soiled(me, ep, layout=layout)
    with me.torch.no_grad():
        assert_spare_rows_are_zero(step, ep.dispatch(**step.dispatch_args(), zero_spare=True))
        # As in a backward pass of the caller's own.
        plan = ep.dispatch(**step.dispatch_args(), zero_spare=True).plan
        step = soiled(me, ep, layout=layout, like=step)
        assert_spare_rows_are_zero(step, ep.dispatch(**step.dispatch_args(plan)))


@on_ranks(2, worlds=TORCH)
def test_experts_that_learn_alone_get_finite_gradients_or_an_error(me):
    torch, ep = me.torch, me.communicator(4, "direct")
    experts = torch.ones(2, 72, 72, device=me.device, requires_grad=True)

    def gradient(recording, **options):
        args = soiled(me, ep, layout="masked", dtype="float32").dispatch_args()
        with torch.set_grad_enabled(recording):
            got = ep.dispatch(**args, **options)
        y = ep.combine(got.x.tanh() @ experts, got.plan)
        return torch.autograd.grad(y.sum(), experts)[0]

    assert gradient(True).isfinite().all()
    assert gradient(False, zero_spare=True).isfinite().all()
    assert gradient(False, zero_spare=False).isnan().any(), "the spare rows were not soiled"
    with sticks(me, ep, "no_grad", "zero_spare"):
        gradient(False)
