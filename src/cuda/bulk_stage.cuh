// A warp's stage of shared memory, through which the copy engine moves rows for it.
#pragma once

#include "core/limits.h"
#include "cuda/block.cuh"
#include "cuda/link_hooks.cuh"
#include "cuda/ptx.cuh"

namespace ferry::cuda {

inline constexpr int kLargestStage = 16384;

#if FERRY_HAS_TMA
class BulkStage {
 public:
  // A stage's size depends on the row's alone, so stages do not move between one launch's calls,
  // while earlier stores may still be reading them.
  static __device__ __forceinline__ int bytes_for(int row_bytes) {
    return (ceil_div(row_bytes, ceil_div(row_bytes, kLargestStage)) + 127) & ~127;
  }

  // The whole warp makes every call.
  __device__ __forceinline__ explicit BulkStage(std::byte* memory)
      : memory_(memory),
        first_phase_(block_state.phases >> warp_index() & 1),
        phase_(first_phase_) {
    const unsigned own = 1U << warp_index();
    if (lane_index() == 0 && (atomicOr(&block_state.staging, own) & own) == 0) {
      ptx::barrier_init(barrier());
    }
    // The sources were acquired, and the destinations last used, by ordinary accesses, which this
    // orders before the bulk copies.
    ptx::fence_proxy();
  }
  BulkStage(const BulkStage&) = delete;
  BulkStage& operator=(const BulkStage&) = delete;
  __device__ __forceinline__ ~BulkStage() {
    if (lane_index() == 0) atomicXor(&block_state.phases, (phase_ ^ first_phase_) << warp_index());
  }

  __device__ __forceinline__ void start_load(const std::byte* from, int bytes) const {
    ptx::bulk_wait_stage_free();
    __syncwarp();
    if (lane_index() == 0) ptx::bulk_load(memory_, from, bytes, barrier());
  }
  __device__ __forceinline__ void await_load() {
    ptx::barrier_wait(barrier(), phase_);
    phase_ ^= 1;
  }
  // Any lane may call this, once the load has landed.
  __device__ __forceinline__ void store(std::byte* to, int bytes) const {
    ptx::bulk_store(to, memory_, bytes);
  }

 private:
  static __device__ __forceinline__ uint64_t* barrier() { return &stage_barriers[warp_index()]; }

  std::byte* memory_;
  uint32_t first_phase_;
  uint32_t phase_;
};
#endif

}  // namespace ferry::cuda
