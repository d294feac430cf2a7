// The math warps of a GEMM in FP8. The tensor cores add FP8 products with few bits, so each stage
// starts a part of its own, which is then scaled and added to the sums.
//
// Here a tile's rows take the tensor cores' fixed side, so a thread needs just two rows' scales.
// Each warpgroup has 64 rows and both blocks of columns, or in a short tile, one block.
#pragma once

#include "engine/gemm/pipeline.cuh"

namespace ferry::cuda::gemm {

template <class Shape>
class Fp8MathWarp {
 public:
  __device__ __forceinline__ Fp8MathWarp(const GemmCall& call, SharedMemory<Shape>& memory,
                                         int warp)
      : call_(call), memory_(memory), warp_(warp) {}

  __device__ __forceinline__ void run() {
    memory_.for_each_pair([&](const TilePair& pair) {
      const int warpgroup = warp_ / 4;
      if (uniform(pair.rows.count) > Shape::kRowUnit) {
        multiply<2>(pair, warpgroup * Shape::kRowUnit, 0);
      } else {
        multiply<1>(pair, 0, warpgroup);
      }
    });
  }

 private:
  static constexpr int kInstructionDepth = 32;
  static constexpr int kSums = kFp8Group / 2;  // A thread's, of one block.

  template <int kBlocks>
  struct Scales {
    float rows[2];
    float blocks[kBlocks];
  };

  template <int kBlocks>
  __device__ __forceinline__ void multiply(const TilePair& pair, int first_row, int first_block) {
    const int steps = call_.width / kFp8Group;
    // Rows and blocks past the end are never stored, so they borrow the last one's scales.
    const int top = first_row + warp_ % 4 * 16 + lane_ / 4;
    const float* const of_rows[2] = {scales_of_row(pair, top), scales_of_row(pair, top + 8)};
    const float* of_blocks[kBlocks];
    for (int block = 0; block < kBlocks; ++block)
      of_blocks[block] = scales_of_block(pair, first_block + block);
    const auto load = [&](int step) {
      Scales<kBlocks> found{{of_rows[0][step], of_rows[1][step]}};
      for (int block = 0; block < kBlocks; ++block) found.blocks[block] = of_blocks[block][step];
      return found;
    };

    float sums[kBlocks][kSums] = {};
    float part[kSums] = {};
    Scales<kBlocks> scales = load(0);
#pragma unroll 1
    for (int step = 1; step <= steps; ++step, at_.advance()) {
      float factors[kBlocks][2];
      for (int i = 0; i < 2 * kBlocks; ++i)
        factors[i / 2][i % 2] = scales.rows[i % 2] * scales.blocks[i / 2];
      memory_.loaded[at_.slot].wait(at_.parity);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        start_part(part, first_row, first_block + block);
        if (block == 0) scales = load(min(step, steps - 1));
        ptx::wgmma_wait();
        for (float& sum : part) ptx::pin(sum);
        if (block + 1 == kBlocks) memory_.release(at_.slot, lane_);
        // The other warpgroup keeps the tensor cores busy meanwhile.
#pragma unroll
        for (int i = 0; i < kSums; ++i)
          sums[block][i] = __fmaf_rn(part[i], factors[block][i / 2 % 2], sums[block][i]);
      }
    }
    memory_.stored.wait(tiles_ ^ 1);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      hand_over(sums[block], first_row, first_block + block);
    ptx::mbarrier_arrive(memory_.multiplied.address());
    tiles_ ^= 1;
  }

  // The announcement has passed on the loader's acquire of the rows, and so of their scales.
  __device__ __forceinline__ const float* scales_of_row(const TilePair& pair, int row) const {
    const int64_t index = pair.rows.begin + min(row, pair.rows.count - 1);
    return call_.fp8.a_scales + index * (call_.width / kFp8Group);
  }
  __device__ __forceinline__ const float* scales_of_block(const TilePair& pair, int block) const {
    const int tile = uniform(pair.first_column_tile) + static_cast<int>(ptx::rank_in_cluster());
    const int64_t expert = uniform(pair.expert);
    const int across = call_.columns / kFp8Group;
    const int64_t index = Shape::kOfGates ? (2 * expert + block) * across + min(tile, across - 1)
                                          : expert * across + min(2 * tile + block, across - 1);
    return call_.fp8.b_scales + index * (call_.width / kFp8Group);
  }

  __device__ __forceinline__ void start_part(float (&part)[kSums], int first_row, int block) const {
    const auto& stage = memory_.stages[at_.slot];
    const uint64_t a = ptx::describe_operand(
        ptx::shared_address(stage.a) + first_row * Shape::kRowBytes, Shape::kBlockBytes);
    const uint64_t b = ptx::describe_operand(
        ptx::shared_address(stage.b) + block * Shape::kBlockBytes, Shape::kBlockBytes);
    for (float& sum : part) ptx::pin(sum);
    ptx::wgmma_fence();
    ptx::wgmma_e4m3</*kAdds=*/false>(part, a, b);
    // A description counts in units of 16 bytes.
#pragma unroll
    for (int k = kInstructionDepth; k < Shape::kStageDepth; k += kInstructionDepth)
      ptx::wgmma_e4m3</*kAdds=*/true>(part, a + k / 16, b + k / 16);
    ptx::wgmma_commit();
  }

  // A warp has 16 rows, and stores two vectors of each at a time.
  __device__ __forceinline__ void hand_over(const float (&sums)[kSums], int first_row,
                                            int block) const {
    const uint32_t row =
        ptx::shared_address(memory_.products[first_row + warp_ % 4 * 16 + lane_ % 16]) +
        block * kFp8Group * sizeof(Bf16);
#pragma unroll
    for (int vector = 0; vector < kFp8Group / kVectorColumns; vector += 2) {
      const auto pair = [&](int i) {
        return ptx::round_to_bf16x2(sums[4 * vector + i], sums[4 * vector + i + 1]);
      };
      ptx::store_matrices(row + ((vector + lane_ / 16) ^ lane_ % 8) * sizeof(Bf16Vector),
                          {pair(0), pair(2), pair(4), pair(6)});
    }
  }

  const GemmCall& call_;
  SharedMemory<Shape>& memory_;
  int warp_;
  int lane_ = static_cast<int>(threadIdx.x % 32);
  RingPosition<Shape::kStages> at_;
  uint32_t tiles_ = 0;  // The parity of their number so far.
};

}  // namespace ferry::cuda::gemm
