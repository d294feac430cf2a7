// Eight bf16 values, as the experts' kernels load, round and store them.
#pragma once

#include <bit>
#include <cmath>

#include "core/device_code.h"
#include "core/numerics.h"
#include "engine/protocol/gemm_args.h"

namespace ferry {

inline constexpr int kVectorColumns = 8;

// What the epilogues need of a back end. Hopper's GEMMs have an instruction for each.
struct PortableMath {
  static FERRY_DEVICE_FN float exp2(float x) { return std::exp2(x); }
  static FERRY_DEVICE_FN float reciprocal(float x) { return 1 / x; }
  // To bf16, to nearest even.
  static FERRY_DEVICE_FN uint32_t round_pair(float low, float high) {
    const auto round = [](float x) -> uint32_t {
      const auto bits = std::bit_cast<uint32_t>(x);
      return std::isnan(x) ? kNan16 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
  }
};

struct alignas(16) Bf16Vector {
  uint32_t pairs[kVectorColumns / 2];

  FERRY_DEVICE_FN float operator[](int i) const {
    return std::bit_cast<float>(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000);
  }
  static FERRY_DEVICE_FN const Bf16Vector& at(const Bf16* first) {
    return *reinterpret_cast<const Bf16Vector*>(first);
  }
  FERRY_DEVICE_FN void store(Bf16* first) const { *reinterpret_cast<Bf16Vector*>(first) = *this; }
  // Rounds value(0) to value(7).
  template <class Math, class Value>
  static FERRY_DEVICE_FN Bf16Vector of(Value value) {
    Bf16Vector vector;
    for (int i = 0; i < kVectorColumns; i += 2)
      vector.pairs[i / 2] = Math::round_pair(value(i), value(i + 1));
    return vector;
  }
};

}  // namespace ferry
