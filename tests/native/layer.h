// A layer whose results are exact. Its gate is always 32, and it repeats a token's first 64 values.
#pragma once

#include <bit>
#include <vector>

#include "ferry/types.h"

namespace ferry::test {

using Values = std::vector<uint16_t>;

inline uint16_t bf16(float value) { return std::bit_cast<uint32_t>(value) >> 16; }

inline ferry_tensor view(const void* data, int32_t dtype, std::vector<int64_t> shape) {
  ferry_tensor tensor{const_cast<void*>(data), dtype, static_cast<int32_t>(shape.size())};
  int64_t stride = (dtype & 0xffff) / 8;
  for (int axis = tensor.ndim - 1; axis >= 0; stride *= shape[axis--]) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
  }
  return tensor;
}

struct Layer {
  static constexpr int kInner = 64;

  // Each token goes to two of `all` experts at half weight, and this rank has `held` of them.
  Layer(int tokens, int hidden, int held, int all, int salt)
      : tokens(tokens),
        hidden(hidden),
        held(held),
        x(tokens * hidden),
        out(x.size()),
        gate_up(held * 2 * kInner * hidden),
        down(held * hidden * kInner),
        gate_up_bias(held * 2 * kInner),
        ids(tokens * 2),
        weights(ids.size(), 0.5F) {
    for (size_t i = 0; i < x.size(); ++i) x[i] = bf16(static_cast<float>((i * 7 + salt) % 61));
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>((i * i + i / 3) % all);
    for (int expert = 0; expert < held; ++expert) {
      for (int i = 0; i < kInner; ++i) {
        gate_up_bias[expert * 2 * kInner + i] = bf16(32);
        gate_up[((2 * expert + 1) * kInner + i) * hidden + i] = bf16(1);
      }
      for (int h = 0; h < hidden; ++h)
        down[(expert * hidden + h) * kInner + h % kInner] = bf16(1.0F / 32);
    }
  }

  [[nodiscard]] ferry_tensor by_token(const Values& values) const {
    return view(values.data(), FERRY_BFLOAT16, {tokens, hidden});
  }
  [[nodiscard]] ferry_experts_args args() const {
    return {.size = sizeof(ferry_experts_args),
            .x = by_token(x),
            .topk_idx = view(ids.data(), FERRY_INT32, {tokens, 2}),
            .topk_weights = view(weights.data(), FERRY_FLOAT32, {tokens, 2}),
            .mlps = {view(gate_up.data(), FERRY_BFLOAT16, {held, 2 * kInner, hidden}),
                     view(down.data(), FERRY_BFLOAT16, {held, hidden, kInner}),
                     view(gate_up_bias.data(), FERRY_BFLOAT16, {held, 2 * kInner})},
            .out = by_token(out)};
  }
  [[nodiscard]] Values expected() const {
    Values sums(x.size());
    for (size_t i = 0; i < x.size(); ++i) sums[i] = x[i / hidden * hidden + i % kInner];
    return sums;
  }

  int tokens;
  int hidden;
  int held;
  Values x, out, gate_up, down, gate_up_bias;
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

}  // namespace ferry::test
