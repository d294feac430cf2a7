// What becomes of a tile's products, once they have been rounded to bf16.
//
// kLanesPerRow lanes share a row of a tile. Each has an epilogue of its own, and passes it one
// vector from each of the tile's two blocks. `load(row)` reads what else that row needs, so that a
// lane can have several rows' loads in flight. `finish` then writes the results, and returns the
// lane's part of the row's dot product, if there is one.
#pragma once

#include <type_traits>

#include "engine/kernels/experts/activations.h"
#include "engine/kernels/experts/tiles.h"
#include "engine/kernels/experts/vectors.h"

namespace ferry {

inline constexpr int kLanesPerRow = kGemmBlock / kVectorColumns;

// A lane's place in a tile.
struct TileLane {
  int expert;
  int column_tile;
  int column;  // Its first, in the tile's first block.
};

// The epilogue of kDown, kRowGradient and kWeightGradient.
template <class Math>
class StoreEpilogue {
 public:
  struct Loaded {};

  FERRY_DEVICE_FN StoreEpilogue(const GemmCall& call, const TileLane& lane)
      : out_(static_cast<Bf16*>(call.out) + lane.column),
        pitch_(call.columns),
        both_(lane.column + kGemmBlock < call.columns),
        biased_(call.bias != nullptr) {
    if (call.kind == GemmCall::kWeightGradient) out_ += pitch_ * call.width * lane.expert;
    if (!biased_) return;
    const Bf16* bias = call.bias + pitch_ * lane.expert + lane.column;
    bias_[0] = Bf16Vector::at(bias);
    if (both_) bias_[1] = Bf16Vector::at(bias + kGemmBlock);
  }

  static FERRY_DEVICE_FN Loaded load(int /*row*/) { return {}; }
  FERRY_DEVICE_FN void finish(int row, Bf16Vector first, Bf16Vector second, Loaded /*none*/) const {
    if (biased_) {
      first = Bf16Vector::of<Math>([&](int i) { return first[i] + bias_[0][i]; });
      second = Bf16Vector::of<Math>([&](int i) { return second[i] + bias_[1][i]; });
    }
    first.store(out_ + row * pitch_);
    if (both_) second.store(out_ + row * pitch_ + kGemmBlock);
  }

 private:
  Bf16* out_;
  int64_t pitch_;
  bool both_;  // The last tile may have one block only.
  bool biased_;
  Bf16Vector bias_[2]{};
};

// The activation is taken from the rounded gate and up, as the backward pass will have them.
template <class Math, class Join>
class GateUpEpilogue {
 public:
  struct Loaded {};

  FERRY_DEVICE_FN GateUpEpilogue(const GemmCall& call, const TileLane& lane, Join join)
      : call_(call), join_(join), column_(lane.column) {
    if (call.bias == nullptr) return;
    const Bf16* bias = call.bias + int64_t{2} * call.columns * lane.expert + column_;
    bias_[0] = Bf16Vector::at(bias);
    bias_[1] = Bf16Vector::at(bias + call.columns);
  }

  static FERRY_DEVICE_FN Loaded load(int /*row*/) { return {}; }
  FERRY_DEVICE_FN void finish(int row, Bf16Vector gate, Bf16Vector up, Loaded /*none*/) const {
    add_bias(gate, up);
    const int64_t start = int64_t{row} * call_.columns;
    if (call_.gate_and_up != nullptr) {
      gate.store(call_.gate_and_up + 2 * start + column_);
      up.store(call_.gate_and_up + 2 * start + call_.columns + column_);
    }
    joined(gate, up).store(static_cast<Bf16*>(call_.out) + start + column_);
  }
  // In place of `finish`, for a caller that quantises the inner activation.
  [[nodiscard]] FERRY_DEVICE_FN Bf16Vector inner(Bf16Vector gate, Bf16Vector up) const {
    add_bias(gate, up);
    return joined(gate, up);
  }

 private:
  FERRY_DEVICE_FN void add_bias(Bf16Vector& gate, Bf16Vector& up) const {
    if (call_.bias == nullptr) return;
    gate = Bf16Vector::of<Math>([&](int i) { return gate[i] + bias_[0][i]; });
    up = Bf16Vector::of<Math>([&](int i) { return up[i] + bias_[1][i]; });
  }
  [[nodiscard]] FERRY_DEVICE_FN Bf16Vector joined(Bf16Vector gate, Bf16Vector up) const {
    return Bf16Vector::of<Math>([&](int i) { return join_(gate[i], up[i]).value; });
  }

  const GemmCall& call_;
  Join join_;
  int column_;
  Bf16Vector bias_[2]{};
};

// The products are the inner activation's gradient, but for the row's routing weight. Their dot
// product with that activation is the weight's gradient, so the experts' output need not be kept.
template <class Math, class Join>
class GateUpGradientEpilogue {
 public:
  struct Loaded {
    Bf16Vector gate[2];
    Bf16Vector up[2];
    float weight;
  };

  FERRY_DEVICE_FN GateUpGradientEpilogue(const GemmCall& call, const TileLane& lane, Join join)
      : call_(call), join_(join), lane_(lane), both_(lane.column + kGemmBlock < call.columns) {}

  [[nodiscard]] FERRY_DEVICE_FN Loaded load(int row) const {
    const Bf16* gate = call_.gate_and_up + int64_t{2} * row * call_.columns + lane_.column;
    const Bf16* up = gate + call_.columns;
    const int next = both_ ? kGemmBlock : 0;
    return {{Bf16Vector::at(gate), Bf16Vector::at(gate + next)},
            {Bf16Vector::at(up), Bf16Vector::at(up + next)},
            call_.row_weights[row]};
  }
  [[nodiscard]] FERRY_DEVICE_FN float finish(int row, Bf16Vector first, Bf16Vector second,
                                             const Loaded& loaded) const {
    const float dot = finish_block(row, 0, first, loaded);
    return both_ ? dot + finish_block(row, 1, second, loaded) : dot;
  }
  FERRY_DEVICE_FN void store_dot(int row, float dot) const {
    call_.dots[int64_t{row} * call_.dots_pitch + lane_.column_tile] = dot;
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN float finish_block(int row, int block, Bf16Vector products,
                                                   const Loaded& loaded) const {
    Joined joined[kVectorColumns];
    float dot = 0;
    for (int i = 0; i < kVectorColumns; ++i) {
      joined[i] = join_(loaded.gate[block][i], loaded.up[block][i]);
      dot = std::fma(joined[i].value, products[i], dot);
    }
    const float weight = loaded.weight;
    const int64_t start = int64_t{row} * call_.columns;
    const int column = lane_.column + block * kGemmBlock;
    Bf16* gate = static_cast<Bf16*>(call_.out) + 2 * start + column;
    Bf16Vector::of<Math>([&](int i) {
      return weight * products[i] * joined[i].by_gate;
    }).store(gate);
    Bf16Vector::of<Math>([&](int i) {
      return weight * products[i] * joined[i].by_up;
    }).store(gate + call_.columns);
    if (call_.weighted_inner == nullptr) return dot;
    Bf16Vector::of<Math>([&](int i) {
      return weight * joined[i].value;
    }).store(call_.weighted_inner + start + column);
    return dot;
  }

  const GemmCall& call_;
  Join join_;
  TileLane lane_;
  bool both_;
};

// Calls f(make), where make(lane) gives a lane's epilogue for this call.
template <class Math, GemmCall::Kind kKind, class F>
FERRY_DEVICE_FN void with_epilogue(const GemmCall& call, F f) {
  if constexpr (kKind == GemmCall::kGateUp || kKind == GemmCall::kGateUpGradient) {
    with_join<Math>(call.activation, [&]<class Join>(Join join) {
      using Epilogue = std::conditional_t<kKind == GemmCall::kGateUp, GateUpEpilogue<Math, Join>,
                                          GateUpGradientEpilogue<Math, Join>>;
      f([&](const TileLane& lane) { return Epilogue(call, lane, join); });
    });
  } else {
    f([&](const TileLane& lane) { return StoreEpilogue<Math>(call, lane); });
  }
}

}  // namespace ferry
