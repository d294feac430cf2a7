// The planner's two primitives: a stable count and a prefix sum.
#pragma once

#include "cuda/block.cuh"

namespace ferry::cuda {

constexpr int stable_rank_work_bytes(int bins) {
  return (kThreads + bins) * static_cast<int>(sizeof(int));
}

// Within a warp, the lanes with equal keys form a set, and rank by lane. Across warps, the first
// lane of each set links itself into a list for its key, and adds up the sizes of the earlier
// warps' sets. The order of a list is a race, but those sums do not depend on it.
__device__ __forceinline__ void stable_rank(const int* keys, int n, int* counters, int bins,
                                            int* out) {
  // For each thread: the next in its list << 8 | its set's size.
  int* node = reinterpret_cast<int*>(work_area());
  int* head = node + kThreads;
  const int thread = thread_index();
  const bool linked = n > 32;
  if (linked) {
    for (int bin = thread; bin < bins; bin += kThreads) head[bin] = -1;
    __syncthreads();
  }
  for (int first = 0; first < n; first += kThreads) {
    const int key = first + thread < n ? keys[first + thread] : -1;
    const unsigned set = __match_any_sync(kAllLanes, key);
    const int rank = __popc(set & ((1U << lane_index()) - 1));
    const bool leads = key >= 0 && rank == 0;
    const int start = leads ? counters[key] : 0;
    int before = 0;
    int total = __popc(set);
    if (linked) {
      if (leads) node[thread] = atomicExch(&head[key], thread) * 256 + total;
      __syncthreads();
      total = 0;
      for (int other = leads ? head[key] : -1; other >= 0;) {
        const int entry = node[other];
        total += entry & 255;
        before += other < thread ? entry & 255 : 0;
        other = entry >> 8;
      }
      __syncthreads();
    }
    if (leads && before == 0) {
      counters[key] = start + total;
      head[key] = -1;
    }
    const int base = __shfl_sync(kAllLanes, start + before, __ffs(static_cast<int>(set)) - 1);
    if (key >= 0) out[first + thread] = base + rank;
    __syncthreads();
  }
}

// Each warp scans one run at a time.
__device__ __forceinline__ void scan(int64_t* values, int runs, int length, int64_t* sums) {
  for (int run = warp_index(); run < runs; run += kWarps) {
    int64_t carry = 0;
    for (int first = 0; first < length; first += 32) {
      const int i = first + lane_index();
      const int64_t own = i < length ? values[run * length + i] : 0;
      int64_t sum = own;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int64_t lower = __shfl_up_sync(kAllLanes, sum, distance);
        if (lane_index() >= distance) sum += lower;
      }
      if (i < length) values[run * length + i] = carry + sum - own;
      carry += __shfl_sync(kAllLanes, sum, 31);
    }
    if (lane_index() == 0) sums[run] = carry;
  }
  __syncthreads();
}

}  // namespace ferry::cuda
