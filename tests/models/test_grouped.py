"""The grouped GEMM against a product for each row."""

import ferry_ep
import pytest
import torch
from ferry_ep.torch import grouped_linear
from support.worlds import TORCH, on_ranks
from torch.testing import assert_close


@pytest.mark.parametrize("widths", [(64, 32), (7, 13)], ids=str)
@pytest.mark.parametrize("form", ["plain", "transposed, with a bias"])
@on_ranks(1, worlds=TORCH)
def test_empty_experts_and_spare_rows(me, form, widths):
    """Small integers make every sum exact, whichever kernel adds them."""

    def integers(dtype, *shape):
        return torch.randint(-2, 3, shape, device=me.device).to(dtype).requires_grad_()

    torch.manual_seed(0)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for sizes, spare in (((0, 3, 0, 21, 1, 0), 5), ((0, 0), 4), ((0, 0), 0), ((), 2)):
            used, counts = sum(sizes), torch.tensor(sizes, dtype=torch.int32, device=me.device)
            rows, weight = (
                integers(dtype, used + spare, widths[1]),
                integers(dtype, len(sizes), *widths),
            )
            gradient = integers(dtype, used + spare, widths[0]).detach()
            rows.detach()[used:] = gradient[used:] = torch.nan
            owners = torch.arange(len(sizes), device=me.device).repeat_interleave(counts)
            wanted, leaves = (weight[owners] * rows[:used, None]).sum(2), [rows, weight]
            if form == "plain":
                got = grouped_linear(rows, weight, counts)
            else:
                leaves.append(bias := integers(dtype, len(sizes), widths[0]))
                wanted = wanted + bias[owners]
                got = grouped_linear(rows, weight.mT, counts, bias=bias, transposed=True)
            wanted_gradients = torch.autograd.grad(wanted, leaves, gradient[:used])

            # The allocator hands these out again, so a gradient that is left unwritten will show.
            poison = [torch.full_like(weight, torch.nan) for _ in range(8)]
            del poison
            of_rows, *others = torch.autograd.grad(got, leaves, gradient)
            assert_close(
                (got[:used], of_rows[:used], *others),
                (wanted, wanted_gradients[0][:used], *wanted_gradients[1:]),
                rtol=0,
                atol=0,
            )


@pytest.mark.parametrize(
    ("rows", "counts", "reason"),
    [
        (torch.zeros(4, 9), [2, 2], r"rows is \[4, 9\] and weight is \[2, 3, 8\]"),
        (torch.zeros(4, 8), [4], "each of the 2 experts"),
        (torch.zeros(4, 8).half(), [2, 2], "rows is torch.float16"),
        (torch.zeros(4, 8), [2, 3], "rows 2 to 5, but there are 4"),
        (torch.zeros(4, 8), [2, -1], "rows 2 to 1"),
    ],
)
def test_bad_input_is_named(rows, counts, reason):
    with pytest.raises(ferry_ep.UsageError, match=reason):
        grouped_linear(rows, torch.zeros(2, 3, 8), torch.tensor(counts))


def test_a_bias_of_another_shape_is_named():
    with pytest.raises(ferry_ep.UsageError, match=r"bias is .* \[3\], but must be .* \[2, 3\]"):
        grouped_linear(
            torch.zeros(4, 8), torch.zeros(2, 3, 8), torch.tensor([2, 2]), bias=torch.zeros(3)
        )
