// Digest: a warp hashes each row.
#pragma once

#include "core/numerics.h"
#include "cuda/block.cuh"
#include "cuda/ptx.cuh"

namespace ferry::cuda {

inline __device__ __noinline__ uint32_t digest_row(const Located row, const RowFormat format) {
  constexpr int kLoads = 8;
  constexpr int kStride = 32 * sizeof(uint4);
  const bool aligned = reinterpret_cast<uintptr_t>(row.data) % sizeof(uint4) == 0;
  const int vectors_end = aligned ? format.bytes & ~15 : 0;
  uint32_t sum = 0;
#pragma unroll 1
  for (int first = lane_index() * 16; first < vectors_end; first += kLoads * kStride) {
    uint4 loaded[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = first + i * kStride;
      if (at < vectors_end) loaded[i] = ptx::load_once(row.data + at);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int word = (first + i * kStride) / 4;
      if (word * 4 >= vectors_end) break;
      sum += stir(loaded[i].x, word) + stir(loaded[i].y, word + 1) + stir(loaded[i].z, word + 2) +
             stir(loaded[i].w, word + 3);
    }
  }
  sum += digest_rest(row, format, vectors_end, lane_index(), 32);
  return __reduce_add_sync(kAllLanes, sum);
}

template <class Locate, class Use>
__device__ __forceinline__ void digest(int count, const RowFormat& format, Locate locate, Use use) {
#pragma unroll 1
  for (int i = warp_index(); i < count; i += kWarps) {
    const Located row = locate(i);
    if (!row.present) continue;
    const uint32_t sum = digest_row(row, format);
    if (lane_index() == 0) use(i, sum);
  }
  __syncthreads();
}

}  // namespace ferry::cuda
