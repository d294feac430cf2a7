// The arithmetic that every back end must share to the bit.
#pragma once

#include <bit>
#include <cstdint>

#include "core/formats.h"
#include "core/row_jobs.h"

namespace ferry {

// The only NaN that a result ever holds: all ones but the sign.
inline constexpr uint16_t kNan16 = 0x7fff;
inline constexpr uint32_t kNan32 = 0x7fffffff;

// A dot product has a fixed tree, so that its bits are the same everywhere. Partial sum l adds the
// products of columns l, l + kDotPartials, ... in that order. The upper half of the partial sums is
// then added to the lower half, until one is left.
inline constexpr int kDotPartials = 256;

inline constexpr float kFp8Max = 448.0F;

struct GroupScale {
  float multiplier;  // Takes a value into FP8's range.
  uint32_t scale;    // The bits of the fp32 that takes it back.

  [[nodiscard]] constexpr uint32_t exponent() const { return scale >> 23; }
};

// What a scale must cover, for a group whose largest magnitude, NaN aside, is `largest`.
constexpr float fp8_range(float largest) { return largest > 1e-4F ? largest : 1e-4F; }

constexpr GroupScale group_scale(float largest, int quantize) {
  const float range = fp8_range(largest);
  const auto scale = std::bit_cast<uint32_t>(range * (1.0F / kFp8Max));
  if (quantize == FERRY_QUANTIZE_FP8) return {kFp8Max / range, scale};
  // Any mantissa bit carries into the exponent, which rounds up to a power of two exactly.
  const uint32_t exponent = (scale + 0x7fffff) >> 23;
  return {exponent < 255 ? std::bit_cast<float>((254 - exponent) << 23) : 0.0F, exponent << 23};
}

// A hash for choosing replicas and binding checksums: MurmurHash3's finaliser, moved off its fixed
// point at zero.
constexpr uint32_t mix(uint32_t value) {
  value += 0x9e3779b9;
  value = (value ^ (value >> 16)) * 0x85ebca6b;
  value = (value ^ (value >> 13)) * 0xc2b2ae35;
  return value ^ (value >> 16);
}

// A row's digest is the sum of this over its words, the last one padded with zeros, and then over
// the bytes of its scales. It is one-to-one in `word`, so any damage within one word shows.
constexpr uint32_t stir(uint32_t word, uint32_t index) {
  const uint32_t product = (word + index * 0x9e3779b9) * 0x85ebca6b;
  return product ^ (product >> 15);
}

// One of `parts` shares of a row's digest, leaving out the row's first `done` bytes.
constexpr uint32_t digest_rest(const Located& row, const RowFormat& format, int done, int part,
                               int parts) {
  uint32_t sum = 0;
  const int words = ceil_div(format.bytes, 4);
  for (int word = done / 4 + part; word < words; word += parts) {
    uint32_t value = 0;
    for (int b = 0; b < 4 && word * 4 + b < format.bytes; ++b) {
      value |= static_cast<uint32_t>(row.data[word * 4 + b]) << 8 * b;
    }
    sum += stir(value, word);
  }
  for (int scale = part; scale < format.scales; scale += parts) {
    for (int b = 0; b < format.scale_bytes; ++b) {
      sum += stir(static_cast<uint32_t>(row.scales[scale * row.scale_step + b]),
                  words + scale * format.scale_bytes + b);
    }
  }
  return sum;
}

}  // namespace ferry
