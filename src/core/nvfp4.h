// NVFP4's arithmetic, which every back end runs as it stands.
//
// A block's scale is s = e4m3(largest * (1 / 6) * g), and an element is e2m1(x * g / s). Each
// product is rounded to fp32. No conversion instruction is used, and only exact products are
// added, so the bits depend on neither the GPU nor the compiler.
#pragma once

#include <bit>
#include <cstdint>

#include "core/numerics.h"

namespace ferry {

inline constexpr uint32_t kFp8Nan = 0x7f;
inline constexpr uint32_t kInfinity32 = 0x7f800000;

// Whether one of a global scale's copies is usable: positive, finite, and equal to the first.
constexpr bool is_global_scale(uint32_t bits, uint32_t first) {
  return bits == first && bits - 1 < kInfinity32 - 1;
}

class Nvfp4Block {
 public:
  // `largest` has the bits of the block's largest magnitude, where NaN counts as the largest of
  // all. `global` is NaN if it is not usable.
  constexpr Nvfp4Block(uint32_t largest, float global) : global_(global) {
    const float wanted = std::bit_cast<float>(largest) * (1.0F / 6.0F) * global;
    const float scale = round_to_e4m3(wanted < kFp8Max ? wanted : kFp8Max);
    // E2M1 has no NaN, so the scale says that the block was not finite.
    const bool finite = largest < kInfinity32 && global > 0;
    if (!finite) byte_ = kFp8Nan;
    mask_ = finite && byte_ != 0 ? 0xf : 0;
    // These are the midpoints between E2M1's values. Their products with an E4M3 are exact, so
    // comparing with them rounds as dividing by the scale would. A tie goes to the even code, which
    // is the higher one at every other midpoint.
    const float midpoints[7] = {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F};
    for (int i = 0; i < 7; ++i) limits_[i] = std::bit_cast<uint32_t>(midpoints[i] * scale) - i % 2;
  }

  [[nodiscard]] constexpr uint32_t scale_byte() const { return byte_; }

  // The four bits of an element, from its bits as an fp32.
  [[nodiscard]] constexpr uint32_t encode(uint32_t element) const {
    const auto size = std::bit_cast<uint32_t>(std::bit_cast<float>(element & 0x7fffffff) * global_);
    // Counting the limits that it exceeds takes no branch, so a CPU does it in vectors.
    uint32_t code = element >> 31 << 3;
    for (const uint32_t limit : limits_) code += (limit - size) >> 31;
    return code & mask_;
  }

 private:
  // Rounds to nearest even, from 0 to kFp8Max. It sets byte_, and returns that byte's value.
  constexpr float round_to_e4m3(float value) {
    if (value < 0x1p-6F) {
      // Scaling by a power of two is exact, and the last place of 2^23 is 1.
      const float steps = value * 0x1p9F + 0x1p23F;
      byte_ = std::bit_cast<uint32_t>(steps) & 0xf;
      return (steps - 0x1p23F) * 0x1p-9F;
    }
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t kept = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    byte_ = kept - ((127 - 7) << 3);
    return std::bit_cast<float>(kept << 20);
  }

  float global_;
  uint32_t byte_ = 0;
  uint32_t mask_ = 0;
  uint32_t limits_[7] = {};  // The bits of the largest magnitude that has each code.
};

}  // namespace ferry
