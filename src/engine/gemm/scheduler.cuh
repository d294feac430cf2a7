// Finds a pair of tiles by its index. A whole warp runs this, and a lane looks after one expert.
#pragma once

#include "engine/gemm/pipeline.cuh"

namespace ferry::cuda::gemm {

template <class Shape>
class Scheduler {
 public:
  // `first_index` is the counter's value for this GEMM's first pair.
  __device__ __forceinline__ Scheduler(const GemmCall& call, int first_index)
      : call_(call), order_(call, Shape::kMostRows, Shape::kRowUnit), end_(first_index) {}

  // Once `at` has found no pair, the index past the last.
  [[nodiscard]] __device__ __forceinline__ int end() const { return of_lane(end_, 31); }

  // The indices must rise.
  __device__ __forceinline__ TilePair at(int index) {
    if (first_expert_ < 0) enter_next_experts();
    unsigned later = 0;
    while ((later = __ballot_sync(kWholeWarp, index < end_)) == 0) {
      if (first_expert_ + 32 >= call_.experts) return {.expert = -1};
      enter_next_experts();
    }
    const int owner = __ffs(static_cast<int>(later)) - 1;
    const Span rows{of_lane(rows_.begin, owner), of_lane(rows_.count, owner)};
    const int first = of_lane(end_, owner) - order_.pairs(rows.count);
    return order_.at(first_expert_ + owner, rows, index - first);
  }

 private:
  static __device__ __forceinline__ int of_lane(int value, int lane) {
    return __shfl_sync(kWholeWarp, value, lane);
  }
  // The sum of this lane's value and the lower lanes', or `most` if that is less.
  static __device__ __forceinline__ int running_sum(int value, int most) {
#pragma unroll
    for (int apart = 1; apart < 32; apart *= 2) {
      const int lower = __shfl_up_sync(kWholeWarp, value, apart);
      if (lane() >= apart) value += min(lower, most - value);
    }
    return value;
  }

  // Whatever the counts hold, the rows stay within the operands.
  __device__ __forceinline__ void enter_next_experts() {
    first_expert_ += 32;
    const bool exists = first_expert_ + lane() < call_.experts;
    const int taken = of_lane(rows_.end(), 31);
    const int room = call_.rows - taken;
    const int count = exists ? std::clamp(call_.counts[first_expert_ + lane()], 0, room) : 0;
    const int end = running_sum(count, room);
    const int lower = __shfl_up_sync(kWholeWarp, end, 1);
    const int begin = lane() > 0 ? lower : 0;
    rows_ = {taken + begin, end - begin};
    end_ = of_lane(end_, 31) + running_sum(exists ? order_.pairs(rows_.count) : 0, INT32_MAX);
  }

  const GemmCall& call_;
  TileOrder order_;
  int first_expert_ = -32;  // The first lane's.
  Span rows_{0, 0};         // Of this lane's expert.
  int end_;                 // The index past its last pair.
};

}  // namespace ferry::cuda::gemm
