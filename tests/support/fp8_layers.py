"""A layer with block-scaled FP8 weights, and what it should give."""

import ml_dtypes
import numpy as np
from ferry_ep import reference

from support.layers import JOINS, Case


def quantize_inner(rows):
    groups = rows.astype(np.float32).reshape(len(rows), rows.shape[1] // 128, 128)
    peaks = np.abs(groups).reshape(*groups.shape[:2], 16, 8).max(3)
    largest = peaks.max(2, keepdims=True, initial=1e-4)
    tops = np.float32([448, 256, 240])
    scaled = [peaks / largest * top for top in tops]
    errors = [each.astype(ml_dtypes.float8_e4m3fn).astype(np.float64) - each for each in scaled]
    top = tops[(np.linalg.norm(errors, axis=3, keepdims=True).T / tops).T.argmin(0)]
    data = (groups * (top * (1 / largest))).astype(ml_dtypes.float8_e4m3fn)
    return data.reshape(rows.shape), (largest * (1 / top))[..., 0]


class Fp8Case(Case):
    """The blocks' scales are far apart, so that none can stand in for another."""

    def __init__(self, me, ep, tokens, hidden=256, inner=384, seed=None, **options):
        seed = me.seed() if seed is None else seed
        super().__init__(me, ep, tokens, hidden, inner, seed=seed, **options)
        rng, self.pairs = np.random.default_rng(seed), {}
        for name in ("gate_up", "down"):
            data = (self.whole[name] * 1024).to(me.torch.float8_e4m3fn)
            blocks = (len(data), data.shape[1] // 128, data.shape[2] // 128)
            scales = me.put(np.float32(2 ** rng.uniform(-12, -9, blocks))).bfloat16().float()
            self.pairs[name] = data, scales
            self.whole[name] = data.double() * scales.repeat_interleave(128, 1).repeat_interleave(
                128, 2
            )

    def arguments(self):
        first = self.held[0] if self.held else 0
        return super().arguments(frozen=self.whole) | {
            name: tuple(each[first : first + len(self.held)] for each in pair)
            for name, pair in self.pairs.items()
        }

    def through_fp8(self, rows, name):
        """The rows that the matrix `name` is multiplied by."""
        rows = self.me.get(rows.bfloat16())
        data, scales = (reference.quantize if name == "gate_up" else quantize_inner)(rows)
        return self.me.put(data.astype(np.float32) * scales.repeat(128, 1))

    def as_documented(self, activation):
        """In float64, but for the roundings that docs/formats.md states."""

        def operand(values):
            return (values if self.ep.info.layer == "fused" else values.bfloat16()).double()

        def linear(rows, name, expert):
            matrix, bias = self.whole[name][expert], self.whole[f"{name}_bias"][expert]
            product = operand(self.through_fp8(rows, name)) @ operand(matrix).T
            return (product.bfloat16().double() + bias).bfloat16().double()

        y = self.whole["bias"].clone()
        for expert in range(self.ep.num_experts):
            tokens, slots = (self.ids == expert).nonzero().T
            both = linear(self.whole["x"][tokens], "gate_up", expert)
            rows = linear(JOINS[activation](*both.chunk(2, 1)).bfloat16(), "down", expert)
            y.index_add_(0, tokens, rows * self.whole["topk_weights"][tokens, slots, None])
        return {"y": y}

    def verify(self, call=None, activation="swiglu", **options):
        y = (call or self.ep.experts)(**self.arguments(), activation=activation, **options)
        assert y.dtype == self.me.torch.bfloat16
        # With the inner activation left in bf16, the first error is above 0.015. Tensor cores add
        # FP8 products with fewer bits than fp32 has, which tips a few tokens' later roundings.
        documented = self.as_documented(activation)
        assert self.errors({"y": y}, documented)["y"] < (0.005 if y.is_cpu else 0.03)
        wanted = documented["y"][self.own]
        of_tokens = (y - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert len(y) < 8 or of_tokens.median() < 0.008, of_tokens
        assert self.errors({"y": y}, self.expected(activation))["y"] < 0.06
        return y
