// The math warps of a GEMM in bf16.
//
// The tensor cores compute a tile's transpose. Its columns take their fixed side, and its rows the
// side whose length an instruction chooses, so a ragged tile costs only the rows that it has.
#pragma once

#include "engine/gemm/pipeline.cuh"

namespace ferry::cuda::gemm {

template <class Shape>
class MathWarp {
 public:
  __device__ __forceinline__ MathWarp(SharedMemory<Shape>& memory, int warp)
      : memory_(memory), warp_(warp) {}

  // Leaves the tile in `products`, once the epilogue warps have read the one before.
  __device__ __forceinline__ void multiply(const TilePair& pair, uint32_t parity) {
    multiply<Shape::kMostRows>(uniform(Shape::padded_rows(pair)), uniform(Shape::steps(pair)),
                               parity);
  }

 private:
  static constexpr int kInstructionDepth = 16;

  // Each height of a tile has code of its own.
  template <int kRows>
  __device__ __forceinline__ void multiply(int rows, int steps, uint32_t parity) {
    if constexpr (!Shape::kOfWeights && kRows > kRowStep) {
      if (rows < kRows) return multiply<kRows - kRowStep>(rows, steps, parity);
    }
    float sums[128] = {};
    for (int i = 0; i < kRows / 2; ++i) ptx::pin(sums[i]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.advance()) {
      memory_.loaded[at_.slot].wait(at_.parity);
      add_stage<kRows>(sums);
      // The other warpgroup keeps the tensor cores busy meanwhile.
      ptx::wgmma_wait();
      memory_.release(at_.slot, other_block_);
    }
    for (int i = 0; i < kRows / 2; ++i) ptx::pin(sums[i]);
    memory_.stored.wait(parity ^ 1);
    hand_over<kRows>(sums);
  }

  template <int kRows>
  __device__ __forceinline__ void add_stage(float (&sums)[128]) const {
    const auto& stage = memory_.stages[at_.slot];
    const uint32_t own_block = ptx::shared_address(stage.b) + warp_ / 4 * Shape::kBlockBytes;
    const uint64_t b = ptx::describe_operand(own_block, Shape::kBlockBytes);
    const uint64_t a = ptx::describe_operand(ptx::shared_address(stage.a), Shape::kBlockBytes);
    // A description counts in units of 16 bytes.
    const auto offset = [](bool across, int k) { return k * (across ? kLineBytes : 2) / 16; };
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < Shape::kStageDepth; k += kInstructionDepth) {
      ptx::wgmma<kRows, Shape::kAcrossB, Shape::kAcrossA>(sums, b + offset(Shape::kAcrossB, k),
                                                          a + offset(Shape::kAcrossA, k));
    }
    ptx::wgmma_commit();
  }

  // A warp has 16 columns of every row: vectors 2 x warp and the next.
  template <int kRows>
  __device__ __forceinline__ void hand_over(const float (&sums)[128]) const {
    const int vector = 2 * warp_ + lane_ / 8 % 2;
    const uint32_t first = ptx::shared_address(memory_.products[lane_ / 16 * 8 + lane_ % 8]) +
                           (vector ^ lane_ % 8) * sizeof(Bf16Vector);
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
      const auto pair = [&](int i) {
        return ptx::round_to_bf16x2(sums[row / 2 + i], sums[row / 2 + i + 1]);
      };
      ptx::store_transposed(first + row * sizeof memory_.products[0],
                            {pair(0), pair(2), pair(4), pair(6)});
    }
  }

  SharedMemory<Shape>& memory_;
  int warp_;
  int other_block_ = other_block();
  int lane_ = lane();
  RingPosition<Shape::kStages> at_;
};

}  // namespace ferry::cuda::gemm
