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
  __device__ __forceinline__ Fp8MathWarp(SharedMemory<Shape>& memory, int warp)
      : memory_(memory), warp_(warp) {}

  // Leaves the tile in `products`, once the epilogue warps have read the one before.
  __device__ __forceinline__ void multiply(const TilePair& pair, uint32_t parity) {
    const int warpgroup = warp_ / 4;
    const int steps = uniform(Shape::steps(pair));
    if (uniform(pair.rows.count) > Shape::kRowUnit) {
      multiply<2>(steps, warpgroup * Shape::kRowUnit, 0, parity);
    } else {
      multiply<1>(steps, 0, warpgroup, parity);
    }
  }

 private:
  static constexpr int kInstructionDepth = 32;
  static constexpr int kSums = kFp8Group / 2;  // A thread's, of one block.

  // Two warpgroups keep the tensor cores busy only if each does no more between its parts than add
  // one up. So all else comes while its own part is being multiplied. Values are carried from step
  // to step, or kept `in_register`, since the compiler would work them out again between the parts.
  template <int kBlocks>
  __device__ __forceinline__ void multiply(int steps, int first_row, int first_block,
                                           uint32_t parity) {
    const uint32_t top = ptx::in_register(first_row + warp_ % 4 * 16 + lane() / 4);
    float sums[kBlocks][kSums] = {};
    float part[kSums] = {};
    const auto& stage = memory_.stages[at_.slot];
    const auto describe = [](const std::byte* operand) {
      return ptx::describe_operand(ptx::shared_address(operand), Shape::kBlockBytes);
    };
    // A description counts in units of 16 bytes.
    uint64_t a = describe(stage.a + first_row * Shape::kRowBytes);
    uint64_t b = describe(stage.b + first_block * Shape::kBlockBytes);
    bool loaded = false;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (!loaded) [[unlikely]]
        memory_.loaded[at_.slot].wait(at_.parity);
      loaded = false;
      auto next = at_;
      next.advance();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        start_part(part, a, b + block * Shape::kBlockBytes / 16);
        // The test also keeps the compiler from moving the scales' loads up among the
        // multiplications.
        loaded = memory_.loaded[next.slot].passed(next.parity) || loaded;
        const StageScales& scales = memory_.scales[at_.slot];
        float factors[2];
        for (int i = 0; i < 2; ++i) {
          factors[i] = scales.rows[top + 8 * i] * scales.blocks[first_block + block];
          ptx::pin(factors[i]);
        }
        if (block + 1 == kBlocks) {
          const int to_next = (next.slot == 0 ? 1 - Shape::kStages : 1) * int{sizeof stage / 16};
          a += to_next;
          b += to_next;
        }
        ptx::wgmma_wait();
        for (float& sum : part) ptx::pin(sum);
        if (block + 1 == kBlocks) memory_.release(at_.slot, other_block_);
#pragma unroll
        for (int i = 0; i < kSums; ++i)
          sums[block][i] = __fmaf_rn(part[i], factors[i / 2 % 2], sums[block][i]);
      }
      at_ = next;
    }
    memory_.stored.wait(parity ^ 1);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      hand_over(sums[block], first_row, first_block + block);
  }

  static __device__ __forceinline__ void start_part(float (&part)[kSums], uint64_t a, uint64_t b) {
    for (float& sum : part) ptx::pin(sum);
    ptx::wgmma_fence();
    ptx::wgmma_e4m3</*kAdds=*/false>(part, a, b);
#pragma unroll
    for (int k = kInstructionDepth; k < Shape::kStageDepth; k += kInstructionDepth)
      ptx::wgmma_e4m3</*kAdds=*/true>(part, a + k / 16, b + k / 16);
    ptx::wgmma_commit();
  }

  // A warp has 16 rows, and stores two vectors of each at a time.
  __device__ __forceinline__ void hand_over(const float (&sums)[kSums], int first_row,
                                            int block) const {
    const uint32_t row =
        ptx::shared_address(memory_.products[first_row + warp_ % 4 * 16 + lane() % 16]) +
        block * kFp8Group * sizeof(Bf16);
#pragma unroll
    for (int vector = 0; vector < kFp8Group / kVectorColumns; vector += 2) {
      const auto pair = [&](int i) {
        return ptx::round_to_bf16x2(sums[4 * vector + i], sums[4 * vector + i + 1]);
      };
      ptx::store_matrices(row + ((vector + lane() / 16) ^ lane() % 8) * sizeof(Bf16Vector),
                          {pair(0), pair(2), pair(4), pair(6)});
    }
  }

  SharedMemory<Shape>& memory_;
  int warp_;
  int other_block_ = other_block();
  RingPosition<Shape::kStages> at_;
};

}  // namespace ferry::cuda::gemm
