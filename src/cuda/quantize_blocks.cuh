// Converts bf16 to MXFP8 or NVFP4 on the way out. As in quantize.cuh, a lane writes 16 bytes. That
// is half of an MXFP8 block, or two of NVFP4's.
#pragma once

#include "core/nvfp4.h"
#include "cuda/quantize.cuh"

namespace ferry::cuda {

// The fp32 bits of the largest magnitude of 16 elements. NaN is larger than infinity.
__device__ __forceinline__ uint32_t largest_bits(const uint32_t (&pairs)[8]) {
  uint32_t largest = 0;
#pragma unroll
  for (const uint32_t pair : pairs) largest = __vmaxu2(largest, pair & 0x7fff7fff);
  return max(largest << 16, largest & 0xffff0000);
}

// The global scale, or NaN if it is not usable.
__device__ __forceinline__ float load_global_scale(GlobalScale global) {
  const uint32_t first = global.copies[0];
  bool usable = true;
#pragma unroll 1
  for (int i = lane_index(); i < global.count; i += 32)
    usable = is_global_scale(global.copies[i], first) && usable;
  return __uint_as_float(__all_sync(kAllLanes, usable) != 0 ? first : kNan32);
}

template <class Job>
__device__ __forceinline__ void mxfp8_piece(const Job& job, int hidden, int piece) {
  const int lane = lane_index();
  const int first = piece * kQuantizePiece + lane * 16;
  const bool aligned = job.aligned(hidden, 16);
  uint32_t pairs[8] = {};
  load_elements(job.source_row(), first, hidden, aligned, pairs);
  const GroupScale scale = group_scale(largest_among<2>(pairs), FERRY_QUANTIZE_MXFP8);
  store_fp8(job, first, hidden, aligned, pairs, scale.multiplier);

  // Eight lanes' four scales make a word. A block's first lane tells whether the block exists.
  uint32_t word = lane % 2 == 0 && first < hidden ? scale.exponent() << (lane % 8 * 4) : 0;
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2)
    word |= __shfl_xor_sync(kAllLanes, word, distance);
  job.each_scales([&](std::byte* scales, int64_t step, int group) {
    const int index = piece * 4 + group;
    if (index * 4 * kMxfp8Block < hidden)
      *reinterpret_cast<uint32_t*>(scales + index * step) = word;
  });
}

template <class Job>
__device__ __forceinline__ void nvfp4_piece(const Job& job, int bytes, int piece,
                                            GlobalScale global_scale) {
  const int lane = lane_index();
  const int first = piece * kQuantizePiece + lane * 16;
  const bool aligned = job.aligned(bytes, 16);
  uint32_t pairs[2][8] = {};
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    load_elements(job.source_row(), 2 * first + block * kNvfp4Block, 2 * bytes, aligned,
                  pairs[block]);
  }
  const float global = load_global_scale(global_scale);

  uint32_t nibbles[4] = {};
  uint32_t word = 0;
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    const Nvfp4Block encoder(largest_bits(pairs[block]), global);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t pair = pairs[block][i];
      const uint32_t byte = encoder.encode(pair << 16) | encoder.encode(pair & 0xffff0000) << 4;
      nibbles[2 * block + i / 4] |= byte << (i % 4 * 8);
    }
    if (first + block * 8 < bytes) word |= encoder.scale_byte() << (lane % 2 * 16 + block * 8);
  }
  store_bytes(job, first, bytes, aligned, nibbles);

  // Two lanes' four scales make a word. Each lane collects the four words of its eight lanes.
  word |= __shfl_xor_sync(kAllLanes, word, 1);
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __shfl_sync(kAllLanes, word, (lane & 24) + 2 * i);
  job.each_scales([&](std::byte* scales, int64_t step, int group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int index = piece * 16 + group * 4 + i;
      if (index * 4 * kNvfp4Block < 2 * bytes)
        *reinterpret_cast<uint32_t*>(scales + index * step) = words[i];
    }
  });
}

// A warp writes one piece of a quantised row of `bytes` bytes.
template <class Job>
__device__ __forceinline__ void quantize_blocks(const Job& job, int bytes, int mode, int piece,
                                                GlobalScale global) {
  if (mode == FERRY_QUANTIZE_MXFP8) {
    mxfp8_piece(job, bytes, piece);
  } else {
    nvfp4_piece(job, bytes, piece, global);
  }
}

}  // namespace ferry::cuda
