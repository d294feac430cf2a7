// The grouped GEMM for Hopper. It is persistent, and its blocks run in clusters of two, which share
// a pair of tiles. A block's warps have three roles:
//
//   loader     takes the next pair, announces it, and fills the stages (loader.cuh)
//   math       multiply stage after stage, and leave the tile in `products`
//   epilogue   take it from there to memory, while the math warps are on the next tile
#pragma once

#include "engine/gemm/loader.cuh"
#include "engine/kernels/experts/epilogues.h"

namespace ferry::cuda::gemm {

struct Math {
  static __device__ __forceinline__ float exp2(float x) { return ptx::approximate_exp2(x); }
  static __device__ __forceinline__ float reciprocal(float x) {
    return ptx::approximate_reciprocal(x);
  }
  static __device__ __forceinline__ uint32_t round_pair(float low, float high) {
    return ptx::round_to_bf16x2(low, high);
  }
};

// The first lane's value, which the compiler may then keep in a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }

template <class Shape>
class MathWarp {
 public:
  __device__ __forceinline__ MathWarp(SharedMemory<Shape>& memory, int warp)
      : memory_(memory), warp_(warp) {}

  __device__ __forceinline__ void run() {
    memory_.for_each_pair([&](const TilePair& pair) {
      multiply<Shape::kMostRows>(uniform(Shape::padded_rows(pair)), uniform(Shape::steps(pair)));
    });
  }

 private:
  static constexpr int kInstructionDepth = 16;

  // Each height of a tile has code of its own.
  template <int kRows>
  __device__ __forceinline__ void multiply(int rows, int steps) {
    if constexpr (!Shape::kOfWeights && kRows > kRowStep) {
      if (rows < kRows) return multiply<kRows - kRowStep>(rows, steps);
    }
    float sums[128] = {};
    for (int i = 0; i < kRows / 2; ++i) ptx::pin(sums[i]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.advance()) {
      memory_.loaded[at_.slot].wait(at_.parity);
      add_stage<kRows>(sums);
      // The other warpgroup keeps the tensor cores busy meanwhile.
      ptx::wgmma_wait();
      release(at_.slot);
    }
    for (int i = 0; i < kRows / 2; ++i) ptx::pin(sums[i]);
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

  // Both blocks' loaders write to a stage, so both must hear that it is free.
  __device__ __forceinline__ void release(int slot) const {
    if (lane_ < kBlocksInCluster)
      ptx::mbarrier_arrive_remote(ptx::in_block(memory_.used[slot].address(), lane_));
  }

  // A warp has 16 columns of every row: vectors 2 x warp and the next.
  template <int kRows>
  __device__ __forceinline__ void hand_over(const float (&sums)[128]) {
    const int vector = 2 * warp_ + lane_ / 8 % 2;
    const uint32_t first = ptx::shared_address(memory_.products[lane_ / 16 * 8 + lane_ % 8]) +
                           (vector ^ lane_ % 8) * sizeof(Bf16Vector);
    memory_.stored.wait(tiles_ ^ 1);
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
      const auto pair = [&](int i) {
        return Math::round_pair(sums[row / 2 + i], sums[row / 2 + i + 1]);
      };
      ptx::store_transposed(first + row * sizeof memory_.products[0],
                            {pair(0), pair(2), pair(4), pair(6)});
    }
    ptx::mbarrier_arrive(memory_.multiplied.address());
    tiles_ ^= 1;
  }

  SharedMemory<Shape>& memory_;
  int warp_;
  int lane_ = static_cast<int>(threadIdx.x % 32);
  RingPosition<Shape::kStages> at_;
  uint32_t tiles_ = 0;  // The parity of their number so far.
};

// The whole warp calls this. The lanes with the same `first_row` share their rows.
template <class Shape, class Epilogue>
__device__ __forceinline__ void store_tile(const SharedMemory<Shape>& memory, Span rows,
                                           const Epilogue& epilogue, int thread) {
  constexpr int kRowsAtOnce = 32 * kEpilogueWarps / kLanesPerRow;
  constexpr int kBatch = 4;
  const int lane = thread % kLanesPerRow;
#pragma unroll 1
  for (int done = 0; done < rows.count; done += kBatch * kRowsAtOnce) {
    const auto row_of = [&](int i) { return done + i * kRowsAtOnce + thread / kLanesPerRow; };
    typename Epilogue::Loaded loaded[kBatch];
    Bf16Vector products[kBatch][2];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = min(row_of(i), rows.count - 1);
      loaded[i] = epilogue.load(rows.begin + row);
      const auto* vectors = reinterpret_cast<const Bf16Vector*>(memory.products[row]);
      products[i][0] = vectors[lane ^ row % 8];
      products[i][1] = vectors[kLanesPerRow + (lane ^ row % 8)];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool wanted = row_of(i) < rows.count;
      const int row = rows.begin + row_of(i);
      const auto finish = [&] {
        return epilogue.finish(row, products[i][0], products[i][1], loaded[i]);
      };
      if constexpr (Shape::kKind == GemmCall::kGateUpGradient) {
        float dot = wanted ? finish() : 0;
        for (int apart = kLanesPerRow / 2; apart > 0; apart /= 2)
          dot += __shfl_xor_sync(0xffffffff, dot, apart);
        if (wanted && lane == 0) epilogue.store_dot(row, dot);
      } else if (wanted) {
        finish();
      }
    }
  }
}

template <class Shape>
__device__ __forceinline__ void run_epilogue(const GemmCall& call, SharedMemory<Shape>& memory) {
  const int thread = static_cast<int>(threadIdx.x) - 32 * kMathWarps;
  with_epilogue<Math, Shape::kKind>(call, [&](auto make_epilogue) {
    uint32_t parity = 0;
    memory.for_each_pair([&](const TilePair& pair) {
      const int tile = pair.first_column_tile + static_cast<int>(ptx::rank_in_cluster());
      const int column = tile * call.tile_columns() + thread % kLanesPerRow * kVectorColumns;
      memory.multiplied.wait(parity);
      // With an odd number of tiles across, the second block's last has only zeros.
      if (column < call.columns)
        store_tile(memory, pair.rows, make_epilogue({pair.expert, tile, column}), thread);
      ptx::mbarrier_arrive(memory.stored.address());
      parity ^= 1;
    });
  });
}

template <class Shape>
__global__ __launch_bounds__(kThreads, 1)
    __cluster_dims__(kBlocksInCluster) void ferry_gemm(const __grid_constant__ GemmCall call,
                                                       const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) std::byte gemm_memory[];
  auto& memory = *reinterpret_cast<SharedMemory<Shape>*>(gemm_memory);
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  if (threadIdx.x == 0) memory.init_barriers();
  ptx::sync_cluster();
  if (call.start == GemmCall::kAfterPrevious) ptx::wait_for_previous_kernel();

  if (warp < kMathWarps) {
    MathWarp<Shape>(memory, warp).run();
  } else if (warp < kLoaderWarp) {
    run_epilogue(call, memory);
  } else if (ptx::elect_one()) {
    Loader<Shape>(call, maps, memory).run();
  }
  // A block must outlive the other's copies to it, and its arrivals.
  ptx::sync_cluster();
}

}  // namespace ferry::cuda::gemm
