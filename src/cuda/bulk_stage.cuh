// A stage of shared memory, through which the copy engine moves rows.
#pragma once

#include "core/limits.h"
#include "cuda/block.cuh"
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

  // `index` is the stage's among the block's. Several threads may use it, of which one `loads`.
  __device__ __forceinline__ BulkStage(std::byte* memory, int index, bool loads)
      : memory_(memory),
        index_(index),
        loads_(loads),
        first_phase_(block_state.phases >> index & 1),
        phase_(first_phase_) {
    if (loads && (atomicOr(&block_state.staging, 1U << index) >> index & 1) == 0) {
      ptx::barrier_init(&stage_barriers[index]);
    }
    // The sources were acquired, and the destinations last used, by ordinary accesses, which this
    // orders before the bulk copies.
    ptx::fence_proxy();
  }
  BulkStage(const BulkStage&) = delete;
  BulkStage& operator=(const BulkStage&) = delete;
  __device__ __forceinline__ ~BulkStage() {
    if (loads_) atomicXor(&block_state.phases, (phase_ ^ first_phase_) << index_);
  }

  // Every thread that has stored from the stage must have been through bulk_wait_stage_free.
  __device__ __forceinline__ void start_load(const std::byte* from, int bytes) const {
    if (loads_) ptx::bulk_load(memory_, from, bytes, &stage_barriers[index_]);
  }
  __device__ __forceinline__ void await_load() {
    ptx::barrier_wait(&stage_barriers[index_], phase_);
    phase_ ^= 1;
  }
  __device__ __forceinline__ void store(std::byte* to, int bytes) const {
    ptx::bulk_store(to, memory_, bytes);
  }

 private:
  std::byte* memory_;
  int index_;
  bool loads_;
  uint32_t first_phase_;
  uint32_t phase_;
};
#endif

}  // namespace ferry::cuda
