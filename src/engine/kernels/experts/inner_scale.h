// Chooses the FP8 scale of a group of the inner activation.
//
// A few large values have most of such a group's rounding error. Any scale that takes the largest
// to an FP8 number keeps that one exact, so three are tried on the group's *peaks*: the largest
// magnitude of each kVectorColumns values.
#pragma once

#include <bit>

#include "core/device_code.h"
#include "core/numerics.h"

namespace ferry {

class InnerScale {
 public:
  // `largest` and the peaks leave NaN aside.
  FERRY_DEVICE_FN explicit InnerScale(float largest)
      : range_(fp8_range(largest)), inverse_(1 / range_) {}

  FERRY_DEVICE_FN void add_peak(float peak) {
    for (int i = 0; i < kTops; ++i) {
      const float scaled = peak * inverse_ * top(i);
      // To four significant bits. A peak that FP8 holds with fewer is too small to matter.
      const auto rounded =
          std::bit_cast<float>((std::bit_cast<uint32_t>(scaled) + 0x80000) & 0xfff00000);
      const float error = (rounded - scaled) * (1 / top(i));
      squares_[i] += error * error;
    }
  }

  // If several lanes hold the peaks, total(own) adds up a value over them, alike in each.
  template <class Total>
  [[nodiscard]] FERRY_DEVICE_FN GroupScale best(Total total) const {
    const auto scale = [&](int i) {
      return GroupScale{top(i) * inverse_, std::bit_cast<uint32_t>(range_ * (1 / top(i)))};
    };
    GroupScale chosen = scale(0);
    float least = total(squares_[0]);
    for (int i = 1; i < kTops; ++i) {
      const float error = total(squares_[i]);
      if (error < least) {
        least = error;
        chosen = scale(i);
      }
    }
    return chosen;
  }

 private:
  static constexpr int kTops = 3;
  // What the largest value becomes.
  static constexpr float top(int i) { return i == 0 ? kFp8Max : i == 1 ? 256.0F : 240.0F; }

  float range_;
  float inverse_;
  float squares_[kTops]{};
};

}  // namespace ferry
