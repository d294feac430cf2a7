// The activations and their derivatives, in fp32. They use only a back end's `Math::exp2` and
// `Math::reciprocal`, and no library routine that a toolkit's next version could change.
#pragma once

#include <cmath>

#include "core/device_code.h"
#include "engine/protocol/gemm_args.h"

namespace ferry {

// An inner activation, with its derivatives by the gate and by the up projection.
struct Joined {
  float value;
  float by_gate;
  float by_up;
};

template <class Math, int kKind>
class Join {
 public:
  FERRY_DEVICE_FN explicit Join(const Activation& how) : alpha_(how.alpha), limit_(how.limit) {}

  FERRY_DEVICE_FN Joined operator()(float gate, float up) const {
    if constexpr (kKind != FERRY_ACTIVATION_CLAMPED_SWIGLU) {
      return product(gate, up);
    } else {
      // Comparisons keep a NaN, which fmin would drop.
      const bool gate_cut = gate > limit_;
      const bool up_cut = std::fabs(up) > limit_;
      const Joined free =
          product(gate_cut ? limit_ : gate, (up_cut ? std::copysign(limit_, up) : up) + 1);
      return {free.value, gate_cut ? 0 : free.by_gate, up_cut ? 0 : free.by_up};
    }
  }

 private:
  static constexpr float kLog2E = 1.44269504F;

  // Every activation is gate x share(gate) x up, with a share between 0 and 1.
  struct Share {
    float value;
    float slope;
  };

  [[nodiscard]] FERRY_DEVICE_FN Joined product(float gate, float up) const {
    const Share part = share(gate);
    const float gated = gate * part.value;
    return {gated * up, std::fma(gate, part.slope, part.value) * up, gated};
  }

  [[nodiscard]] FERRY_DEVICE_FN Share share(float gate) const {
    if constexpr (kKind == FERRY_ACTIVATION_SWIGLU) return sigmoid(gate, 1);
    if constexpr (kKind == FERRY_ACTIVATION_CLAMPED_SWIGLU) return sigmoid(alpha_ * gate, alpha_);
    if constexpr (kKind == FERRY_ACTIVATION_GEGLU) return normal_cdf(gate);
    // (1 + tanh(z)) / 2 is sigmoid(2z).
    constexpr float kLinear = 1.59576912F;
    constexpr float kCubic = 0.044715F * kLinear;
    const float square = gate * gate;
    return sigmoid(gate * std::fma(kCubic, square, kLinear), std::fma(3 * kCubic, square, kLinear));
  }

  // `slope` is that of z by the gate.
  static FERRY_DEVICE_FN Share sigmoid(float z, float slope) {
    const float value = Math::reciprocal(1 + Math::exp2(-kLog2E * z));
    return {value, std::fma(-value, value, value) * slope};
  }

  // Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 of erf.
  static FERRY_DEVICE_FN Share normal_cdf(float x) {
    const float bell = Math::exp2(-0.5F * kLog2E * x * x);
    const float t = Math::reciprocal(std::fma(0.3275911F * 0.70710678F, std::fabs(x), 1.0F));
    float series = std::fma(1.061405429F, t, -1.453152027F);
    series = std::fma(series, t, 1.421413741F);
    series = std::fma(series, t, -0.284496736F);
    series = std::fma(series, t, 0.254829592F);
    const float tail = 0.5F * series * t * bell;
    return {x < 0 ? tail : 1 - tail, 0.39894228F * bell};
  }

  float alpha_;
  float limit_;
};

// Calls f with the Join for this activation.
template <class Math, class F>
FERRY_DEVICE_FN void with_join(const Activation& how, F f) {
  switch (how.kind) {
    case FERRY_ACTIVATION_GEGLU:
      return f(Join<Math, FERRY_ACTIVATION_GEGLU>(how));
    case FERRY_ACTIVATION_GEGLU_TANH:
      return f(Join<Math, FERRY_ACTIVATION_GEGLU_TANH>(how));
    case FERRY_ACTIVATION_CLAMPED_SWIGLU:
      return f(Join<Math, FERRY_ACTIVATION_CLAMPED_SWIGLU>(how));
    default:
      return f(Join<Math, FERRY_ACTIVATION_SWIGLU>(how));
  }
}

}  // namespace ferry
