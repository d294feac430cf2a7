// Hashes rows, one warp for each.
#pragma once

#include "core/numerics.h"
#include "cuda/block.cuh"
#include "cuda/ptx.cuh"

namespace ferry::cuda {

inline __device__ __noinline__ uint32_t digest_row(const Located row, const RowFormat format) {
  constexpr int kLoads = 16;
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

// Lists have gaps in a regular pattern, which would leave some warps idle. So the warps take turns
// at the rows that are present.
template <class Locate, class Use>
__device__ __forceinline__ void digest(int count, const RowFormat& format, Locate locate, Use use) {
  int turn = warp_index();
#pragma unroll 1
  for (int first = 0; first < count; first += 32) {
    const int own = first + lane_index();
    const unsigned present = __ballot_sync(kAllLanes, own < count && locate(own).present);
#pragma unroll 1
    for (; turn < __popc(present); turn += kWarps) {
      const int i = first + static_cast<int>(__fns(present, 0, turn + 1));
      const uint32_t sum = digest_row(locate(i), format);
      if (lane_index() == 0) use(i, sum);
    }
    turn -= __popc(present);
  }
  __syncthreads();
}

}  // namespace ferry::cuda
