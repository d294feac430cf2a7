// The steps of quantising pairs of bf16 in a warp's registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <bit>
#include <cstdint>

namespace ferry::cuda {

// Saturates, and gives 0x7f for any NaN.
__device__ __forceinline__ uint32_t to_fp8x2(uint32_t bf16x2, float multiplier) {
  const float2 pair{__fmul_rn(__uint_as_float(bf16x2 << 16), multiplier),
                    __fmul_rn(__uint_as_float(bf16x2 & 0xffff0000), multiplier)};
  return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ uint32_t to_fp8x4(uint32_t low, uint32_t high, float multiplier) {
  return to_fp8x2(low, multiplier) | to_fp8x2(high, multiplier) << 16;
}

// The largest of the values that kLanes neighbouring lanes hold.
template <int kLanes>
__device__ __forceinline__ float largest_among(float largest) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(0xffffffff, largest, distance));
  }
  return largest;
}

// The largest magnitude that those lanes hold, NaN aside.
template <int kLanes, int kPairs>
__device__ __forceinline__ float largest_among(const uint32_t (&pairs)[kPairs]) {
  __nv_bfloat162 both{};  // __hmax2 passes over NaN.
#pragma unroll
  for (const uint32_t pair : pairs)
    both = __hmax2(both, __habs2(std::bit_cast<__nv_bfloat162_raw>(pair)));
  return largest_among<kLanes>(fmaxf(__low2float(both), __high2float(both)));
}

}  // namespace ferry::cuda
