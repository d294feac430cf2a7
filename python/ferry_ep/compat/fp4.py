"""The low-latency dispatch of NVFP4 rows, in the shapes that vLLM and SGLang give their GEMMs."""

from __future__ import annotations

from typing import NamedTuple

from ferry_ep.compat.refusals import require
from ferry_ep.errors import UsageError
from ferry_ep.formats import SWIZZLE_ROWS, WIRE_FORMATS
from ferry_ep.options import DispatchOptions, Rows
from ferry_ep.results import Tensor

_NVFP4 = WIRE_FORMATS["nvfp4"]


class Sending(NamedTuple):
    """The arguments of the engine's dispatch, and the width of the rows that combine will take."""

    x: Rows
    weights: Tensor | None
    options: DispatchOptions
    hidden: int


def _as_tiles(scales: Tensor) -> Tensor:
    """Views swizzled scales as ``[32, 4, tiles of rows, 4, tiles of columns, experts]``."""
    experts, rows, columns = scales.shape
    tiles = scales.view(experts, rows // SWIZZLE_ROWS, columns // 4, 32, 4, 4)
    return tiles.permute(3, 4, 1, 5, 2, 0)


class QuantizeToNvfp4(NamedTuple):
    """For ``low_latency_dispatch(use_nvfp4=True)``."""

    global_scale: Tensor | None

    def sending(self, x: Tensor, topk_idx: Tensor, options: DispatchOptions) -> Sending:
        require(self.global_scale is not None, "use_nvfp4 needs x_global_scale")
        options = options._replace(scale_layout="swizzled", global_scale=self.global_scale)
        return Sending(x, None, options, x.shape[-1])

    def received(self, rows: tuple[Tensor, ...], weights: Tensor | None) -> tuple[Tensor, ...]:
        data, scales = rows
        return data.permute(1, 2, 0), _as_tiles(scales)


class AlreadyFp4(NamedTuple):
    """For ``low_latency_dispatch_fp4``.

    A token's own scale travels as the weight of each of its slots, which gives it a tensor of its
    own at no cost. This interface passes the true weights only to combine.
    """

    scales: Tensor
    per_token_scale: Tensor | None
    swizzle: bool

    def sending(self, x: Tensor, topk_idx: Tensor, options: DispatchOptions) -> Sending:
        tokens, hidden = x.shape[0], x.shape[-1] * _NVFP4.packing
        blocks = -(-hidden // _NVFP4.group)
        require(x.element_size() == 1, "x must have two FP4 values in each element of one byte")
        if self.scales.element_size() != 1 or not 0 <= self.scales.shape[-1] - blocks < 4:
            raise UsageError(
                f"x_scales is {list(self.scales.shape)} of {self.scales.dtype}, but must have "
                f"{blocks} bytes a token"
            )
        weights = None
        if (scale := self.per_token_scale) is not None:
            if scale.numel() != tokens or not str(scale.dtype).endswith("float32"):
                raise UsageError(f"per_token_scale must be float32 [{tokens}]")
            weights = scale.reshape(tokens, 1).expand(tokens, topk_idx.shape[-1])
        options = options._replace(scale_layout="swizzled" if self.swizzle else "row")
        return Sending((x, self.scales), weights, options, hidden)

    def received(self, rows: tuple[Tensor, ...], weights: Tensor | None) -> tuple[Tensor, ...]:
        data, scales = rows
        pair = data, _as_tiles(scales) if self.swizzle else scales
        return pair if weights is None else (*pair, weights[: len(data)])


Fp4 = QuantizeToNvfp4 | AlreadyFp4
