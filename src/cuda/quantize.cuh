// Converts bf16 to FP8 on the way out. A lane has 16 elements, so a warp has four groups of 128.
#pragma once

#include "core/numerics.h"
#include "core/runs.h"
#include "cuda/fp8.cuh"
#include "cuda/row_job.cuh"

namespace ferry::cuda {

// The bytes that a warp writes at a time, in any format.
inline constexpr int kQuantizePiece = 4 * kFp8Group;

// Loads the 16 elements from `first` into `pairs`, which stays zero past the row's end. If the row
// is `aligned`, it has all of them or none.
__device__ __forceinline__ void load_elements(const std::byte* row, int first, int hidden,
                                              bool aligned, uint32_t (&pairs)[8]) {
  const auto* elements = reinterpret_cast<const uint16_t*>(row) + first;
  if (aligned && first < hidden) {
    const uint4 low = ptx::load_once(reinterpret_cast<const std::byte*>(elements));
    const uint4 high = ptx::load_once(reinterpret_cast<const std::byte*>(elements + 8));
    const uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i] = words[i];
  } else if (!aligned) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (first + i < hidden) pairs[i / 2] |= uint32_t{elements[i]} << (i % 2 * 16);
    }
  }
}

// Writes a lane's 16 bytes at `first` in each destination, as far as they lie before `end`.
template <class Job>
__device__ __forceinline__ void store_bytes(const Job& job, int first, int end, bool aligned,
                                            const uint32_t (&bytes)[4]) {
  if (aligned) {
    job.each_row_unrolled([&](std::byte* row) {
      if (first < end) ptx::store_once(row + first, {bytes[0], bytes[1], bytes[2], bytes[3]});
    });
  } else {
#pragma unroll 1
    for (int i = 0; i < 16; ++i) {
      const uint32_t word = i < 4 ? bytes[0] : i < 8 ? bytes[1] : i < 12 ? bytes[2] : bytes[3];
      job.each_row([&](std::byte* row) {
        if (first + i < end) row[first + i] = static_cast<std::byte>(word >> (i % 4 * 8));
      });
    }
  }
}

template <class Job>
__device__ __forceinline__ void store_fp8(const Job& job, int first, int hidden, bool aligned,
                                          const uint32_t (&pairs)[8], float multiplier) {
  uint32_t bytes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) bytes[i] = to_fp8x4(pairs[2 * i], pairs[2 * i + 1], multiplier);
  store_bytes(job, first, hidden, aligned, bytes);
}

// A warp quantises one piece of a row of `hidden` elements, of which each lane has loaded its own.
// An element takes one byte, so callers pass RowFormat::bytes.
template <class Job>
__device__ __forceinline__ void quantize_loaded(const Job& job, int hidden, int mode, int piece,
                                                bool aligned, const uint32_t (&pairs)[8]) {
  const int lane = lane_index();
  const int first = piece * kQuantizePiece + lane * 16;
  const GroupScale scale = group_scale(largest_among<8>(pairs), mode);
  store_fp8(job, first, hidden, aligned, pairs, scale.multiplier);

  // Each of a group's eight lanes writes the group's scale to a different destination. In the
  // packed format, the warp's four scales make one word.
  const bool packed = mode == FERRY_QUANTIZE_FP8_UE8M0;
  const int own_group = piece * 4 + lane / 8;
  const bool exists = own_group * kFp8Group < hidden;
  const uint32_t word =
      packed ? __reduce_or_sync(kAllLanes, exists ? scale.exponent() << (lane & 24) : 0)
             : scale.scale;
  job.each_scales([&](std::byte* scales, int64_t step, int group) {
    if (packed ? group != 0 : !exists) return;
    *reinterpret_cast<uint32_t*>(scales + (packed ? piece : own_group) * step) = word;
  });
}

// Quantises up to kMost pieces, whose loads are all in flight at once. They queue up in registers,
// so that the rest is compiled only once.
template <int kMost, class Job>
__device__ __forceinline__ void quantize_pieces(const Job& job, int hidden, int mode, Span pieces) {
  const bool aligned = job.aligned(hidden, 16);
  const auto load = [&](int piece, bool whole, uint32_t (&pairs)[8]) {
    load_elements(job.source_row(), piece * kQuantizePiece + lane_index() * 16, hidden, whole,
                  pairs);
  };
  uint32_t queue[kMost][8] = {};
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (aligned && i < pieces.count) load(pieces.begin + i, true, queue[i]);
  }
#pragma unroll 1
  for (int i = 0; i < min(pieces.count, kMost); ++i) {
    if (!aligned) load(pieces.begin + i, false, queue[0]);
    quantize_loaded(job, hidden, mode, pieces.begin + i, aligned, queue[0]);
#pragma unroll
    for (int word = 0; word < 8 * kMost; ++word)
      queue[word / 8][word % 8] = word + 8 < 8 * kMost ? queue[word / 8 + 1][word % 8] : 0;
  }
}

}  // namespace ferry::cuda
