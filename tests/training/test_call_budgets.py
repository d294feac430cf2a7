"""A call's `num_sms` passes through the operators, and holds for its backward pass too."""

from unittest import mock

import pytest
from support.worlds import on_ranks


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(1, worlds=("cpu",))
def test_a_backward_pass_takes_the_sms_of_its_call(me, compiled):
    from ferry_ep.operators import library

    torch, ep = me.torch, me.communicator(4)
    engine = mock.Mock(wraps=ep.engine)

    def layer(x, ids, weights):
        got = ep.dispatch(x, ids, weights, num_sms=2)
        again = ep.dispatch(x, plan=got.plan, num_sms=3)
        return ep.combine(got.x + again.x, got.plan, num_sms=5)

    x, ids = torch.ones(3, 8, requires_grad=True), torch.zeros(3, 1, dtype=torch.int64)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with mock.patch.object(library, "engine_of", return_value=engine):
        run(x, ids, torch.ones(3, 1)).sum().backward()
    assert (x.grad == 2).all()
    for call in (engine.dispatch, engine.combine):
        assert sorted(each.args[-1].num_sms for each in call.call_args_list) == [2, 3, 5]
