// The grouped GEMM for Hopper. It is persistent, and its blocks run in clusters of two, which share
// a pair of tiles. A block's warps have three roles:
//
//   loader     takes the next pair (scheduler.cuh), announces it, and fills the stages (loader.cuh)
//   math       multiply stage after stage, and leave the tile in `products` (math_*.cuh)
//   epilogue   take it from there to memory, while the math warps are on the next (epilogue.cuh)
//
// In decode the math warps have time to spare, and help with the epilogue before they go on.
#pragma once

#include "engine/gemm/epilogue.cuh"
#include "engine/gemm/loader.cuh"
#include "engine/gemm/math_bf16.cuh"
#include "engine/gemm/math_fp8.cuh"

namespace ferry::cuda::gemm {

// A thread starts with 168. In FP8 the math warps hold a part beside their sums.
inline constexpr int kFp8MathRegisters = 216;
inline constexpr int kFp8OtherRegisters = 3 * 168 - 2 * kFp8MathRegisters;

template <class Shape, class MathWarp>
__device__ __forceinline__ void run_math(const Gemms<Shape>& gemms, SharedMemory<Shape>& memory,
                                         MathWarp math) {
  uint32_t parity = 0;
  memory.for_each_pair([&](const TilePair& pair) {
    math.multiply(pair, parity);
    ptx::mbarrier_arrive(memory.multiplied.address());
    if (Shape::math_helps(pair)) {
      memory.multiplied.wait(parity);
      finish(gemms, memory, pair);
      // No math warp writes the next tile while another still reads this one.
      ptx::sync_first<32 * kMathWarps>();
      if (threadIdx.x == 0) count_finished(gemms, pair);
    }
    parity ^= 1;
  });
}

template <class Shape>
__device__ __forceinline__ void run_epilogue(const Gemms<Shape>& gemms,
                                             SharedMemory<Shape>& memory) {
  uint32_t parity = 0;
  memory.for_each_pair([&](const TilePair& pair) {
    memory.multiplied.wait(parity);
    finish(gemms, memory, pair);
    ptx::mbarrier_arrive(memory.stored.address());
    __syncwarp();
    if (lane() == 0) count_finished(gemms, pair);
    parity ^= 1;
  });
}

template <class Shape>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kBlocksInCluster) void ferry_gemm(const __grid_constant__ Gemms<Shape> gemms) {
  extern __shared__ __align__(1024) std::byte gemm_memory[];
  // Left to itself, the compiler rereads the address from a slow special register at every use.
  auto& memory = *static_cast<SharedMemory<Shape>*>(__cvta_shared_to_generic(
      static_cast<uint32_t>(uniform(static_cast<int>(ptx::shared_address(gemm_memory))))));
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  if (threadIdx.x == 0) memory.init_barriers();
  for (int gemm = 0; gemm < Shape::kMostGemms; ++gemm) {
    if (threadIdx.x == 32 && gemm < gemms.count) ptx::prefetch_map(gemms.maps[gemm].b);
  }
  ptx::sync_cluster();
  if (gemms.calls[0].start == GemmCall::kAfterPrevious && warp != kLoaderWarp)
    ptx::wait_for_previous_kernel();

  if (warp < kMathWarps) {
    if constexpr (Shape::kInFp8) {
      ptx::raise_registers<kFp8MathRegisters>();
      run_math(gemms, memory, Fp8MathWarp<Shape>(memory, warp));
    } else {
      run_math(gemms, memory, MathWarp<Shape>(memory, warp));
    }
  } else {
    if constexpr (Shape::kInFp8) ptx::lower_registers<kFp8OtherRegisters>();
    if (warp < kLoaderWarp) {
      run_epilogue(gemms, memory);
    } else {
      Loader<Shape>(gemms, memory).run();
    }
  }
  // A block must outlive the other's copies to it, and its arrivals.
  ptx::sync_cluster();
}

}  // namespace ferry::cuda::gemm
