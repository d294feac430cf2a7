// A warp takes a row's dot product with another, and scales the row, in one pass.
#pragma once

#include "cuda/sums.cuh"

namespace ferry::cuda {

// Lane t holds the partial sums from t * kOwnPartials on (see kDotPartials).
inline constexpr int kOwnPartials = kDotPartials / 32;

// The first halvings are between lanes, and the last are within lane 0, which gets the result.
__device__ __forceinline__ float fold_warp(float (&partials)[kOwnPartials]) {
#pragma unroll
  for (int half = 16; half > 0; half /= 2) {
#pragma unroll
    for (float& partial : partials)
      partial = __fadd_rn(partial, __shfl_down_sync(kAllLanes, partial, half));
  }
#pragma unroll
  for (int half = kOwnPartials / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) partials[i] = __fadd_rn(partials[i], partials[i + half]);
  }
  return partials[0];
}

// Adds one word's products to `partials`, and returns the word scaled.
template <class Type>
__device__ __forceinline__ uint32_t dot_and_scale_word(uint32_t word, uint32_t other, float weight,
                                                       float* partials) {
  float values[Type::kPerWord];
  float others[Type::kPerWord];
  Type::widen(word, values);
  Type::widen(other, others);
#pragma unroll
  for (int i = 0; i < Type::kPerWord; ++i) {
    partials[i] = __fadd_rn(partials[i], __fmul_rn(values[i], others[i]));
    values[i] = __fadd_rn(0.0F, __fmul_rn(values[i], weight));
  }
  return Type::round(values);
}

// For rows of whole, aligned vectors.
template <class Type>
__device__ __forceinline__ void dot_and_scale_vectors(std::byte* row, const std::byte* other,
                                                      int bytes, float weight, float* partials) {
  // How many a lane has in each kDotPartials columns.
  constexpr int kVectors = kOwnPartials / Type::kPerWord / 4;
  constexpr int kLoads = 8;
  const auto offset = [](int i) {
    return i / kVectors * kVectors * kColumnUnit + i % kVectors * 16;
  };
#pragma unroll 1
  for (int at = lane_index() * kVectors * 16; at < bytes; at += kLoads * kColumnUnit) {
    uint4 own[kLoads] = {};
    uint4 others[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (at + offset(i) >= bytes) break;
      own[i] = ptx::load_once(row + at + offset(i));
      if (other != nullptr) others[i] = ptx::load_once(other + at + offset(i));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (at + offset(i) >= bytes) break;
      const auto word = [&](uint32_t a, uint32_t b, int w) {
        return dot_and_scale_word<Type>(a, b, weight,
                                        partials + (i % kVectors * 4 + w) * Type::kPerWord);
      };
      ptx::store_once(row + at + offset(i),
                      {word(own[i].x, others[i].x, 0), word(own[i].y, others[i].y, 1),
                       word(own[i].z, others[i].z, 2), word(own[i].w, others[i].w, 3)});
    }
  }
}

template <class Type>
__device__ __forceinline__ void dot_and_scale_elements(std::byte* row, const std::byte* other,
                                                       int bytes, float weight, float* partials) {
  using Element = typename Type::Element;
  auto* own = reinterpret_cast<Element*>(row);
  const auto* others = reinterpret_cast<const Element*>(other);
  const int columns = bytes / static_cast<int>(sizeof(Element));
#pragma unroll 1
  for (int first = lane_index() * kOwnPartials; first < columns; first += kDotPartials) {
#pragma unroll
    for (int i = 0; i < kOwnPartials; ++i) {
      if (first + i >= columns) break;
      float sums[Type::kPerWord] = {partials[i]};
      own[first + i] = static_cast<Element>(dot_and_scale_word<Type>(
          own[first + i], other != nullptr ? others[first + i] : 0, weight, sums));
      partials[i] = sums[0];
    }
  }
}

__device__ __forceinline__ void dot_and_scale(const DotAndScaleJobs& jobs) {
  const int ctas = static_cast<int>(gridDim.x);
  const RowRange range =
      jobs.rows_of(warp_index() * ctas + static_cast<int>(blockIdx.x), kWarps * ctas);
#pragma unroll 1
  for (int64_t j = range.first; j < range.end; j += kWarps * ctas) {
    std::byte* row = jobs.rows + j * jobs.pitch;
    const std::byte* other = jobs.others != nullptr ? jobs.others + j * jobs.others_pitch : nullptr;
    const bool whole = (traits_of(row) | traits_of(other) | (jobs.bytes & kUnaligned)) == 0;
    float partials[kOwnPartials] = {};
    with_type(jobs.dtype, [&]<class Type>(Type) {
      if (whole) {
        dot_and_scale_vectors<Type>(row, other, jobs.bytes, jobs.weights[j], partials);
      } else {
        dot_and_scale_elements<Type>(row, other, jobs.bytes, jobs.weights[j], partials);
      }
    });
    if (jobs.dots == nullptr) continue;
    const float dot = fold_warp(partials);
    if (lane_index() == 0) jobs.dots[j] = dot;
  }
}

}  // namespace ferry::cuda
