// A thread block's shape, and the shared memory that its primitives keep for themselves.
#pragma once

#include "core/primitives.h"

namespace ferry::cuda {

// With twice the threads, each would have too few registers for the kernels and their loads in
// flight.
inline constexpr int kThreads = 512;
inline constexpr int kWarps = kThreads / 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

// Dynamic shared memory holds the kernel's scratch, and then a work area that the primitives use in
// turn.
struct BlockSetup {
  int work_offset;
  int work_bytes;
  bool tma;
};

struct BlockState {
  BlockSetup setup;
  int next_job;
  // A gather keeps its short sums and its long ones apart.
  int live_sums[2];
  int next_sum[2];
  GridArrival arrival;
  uint32_t staging;  // A bit for each warp whose mbarrier has been initialised.
  uint32_t phases;   // A bit for each warp whose mbarrier is in its odd phase.
};

// Each kernel that uses these has its own static copies.
__shared__ BlockState block_state;
__shared__ uint64_t stage_barriers[kWarps];
extern __shared__ __align__(128) std::byte block_memory[];

__device__ __forceinline__ std::byte* work_area() {
  return block_memory + block_state.setup.work_offset;
}
__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % 32); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / 32); }

__device__ __forceinline__ std::byte* from_lane(const std::byte* own, int lane) {
  return reinterpret_cast<std::byte*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), lane));
}

// Across a call that is not inlined, the compiler forgets where a pointer points.
template <class T>
__device__ __forceinline__ T* in_shared(T* pointer) {
  __builtin_assume(__isShared(pointer));
  return pointer;
}

}  // namespace ferry::cuda
