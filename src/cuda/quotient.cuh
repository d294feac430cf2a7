// CUDA's definition of what core/device_code.h declares.
#pragma once

#include "core/device_code.h"
#include "cuda/ptx.cuh"

#ifdef FERRY_ON_GPU
// Below 2^20, (n + 0.5) / d lies further from an integer than a product with the approximate
// reciprocal can err. The conversions between int and float are done with 2^23, whose last place
// is 1.
FERRY_DEVICE_FN int ferry::gpu_small_quotient(int n, int d) {
  constexpr float kUnits = 0x1p23F;
  const float half_up = __int_as_float(n | __float_as_int(kUnits)) - (kUnits - 0.5F);
  const float reciprocal = cuda::ptx::approximate_reciprocal(static_cast<float>(d));
  return __float_as_int(__fmaf_rz(half_up, reciprocal, kUnits)) & 0x7fffff;
}
#endif
