// A GEMM's epilogue warps, which take each tile from `products` to memory.
#pragma once

#include "cuda/fp8.cuh"
#include "engine/gemm/pipeline.cuh"
#include "engine/kernels/experts/epilogues.h"
#include "engine/kernels/experts/inner_scale.h"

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

// The sum over the lanes that share a row, with the same bits in each.
__device__ __forceinline__ float total_of_row(float own) {
  for (int apart = kLanesPerRow / 2; apart > 0; apart /= 2)
    own += __shfl_xor_sync(kWholeWarp, own, apart);
  return own;
}

// Stores kTileColumns columns of a tile, from the `first` of them. The whole warp calls this.
template <class Shape, class Epilogue>
__device__ __forceinline__ void store_tile(const SharedMemory<Shape>& memory, Span rows, int first,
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
      const auto* vectors =
          reinterpret_cast<const Bf16Vector*>(memory.products[row]) + first / kVectorColumns;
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
        const float dot = total_of_row(wanted ? finish() : 0);
        if (wanted && lane == 0) epilogue.store_dot(row, dot);
      } else if (wanted) {
        finish();
      }
    }
  }
}

// A row of the tile has the gates and ups of one group of the inner activation. A lane takes a
// vector from each half of it, and has an epilogue for each.
template <class Shape, class Epilogue>
__device__ __forceinline__ void quantize_tile(const GemmCall& call,
                                              const SharedMemory<Shape>& memory, Span rows,
                                              int column, const Epilogue (&epilogues)[2],
                                              int thread) {
  constexpr int kRowsAtOnce = 32 * kEpilogueWarps / kLanesPerRow;
  const int own = thread % kLanesPerRow;
#pragma unroll 1
  for (int done = 0; done < rows.count; done += kRowsAtOnce) {
    // Lanes past the last row write it again, since all of them take part in the shuffles.
    const int row = min(done + thread / kLanesPerRow, rows.count - 1);
    const auto* gate = reinterpret_cast<const Bf16Vector*>(memory.products[row]) + (own ^ row % 8);
    Bf16Vector inner[2];
    float peaks[2];
#pragma unroll
    for (int half = 0; half < 2; ++half, gate += kLanesPerRow) {
      inner[half] = epilogues[half].inner(gate[0], gate[kFp8Group / kVectorColumns]);
      peaks[half] = largest_among<1>(inner[half].pairs);
    }
    InnerScale choice(largest_among<kLanesPerRow>(fmaxf(peaks[0], peaks[1])));
    for (const float peak : peaks) choice.add_peak(peak);
    const GroupScale scale = choice.best([](float own) { return total_of_row(own); });
    const int64_t at = int64_t{rows.begin + row} * call.columns + column;
    auto* out = reinterpret_cast<uint2*>(static_cast<std::byte*>(call.out) + at);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto& pairs = inner[half].pairs;
      out[half * kLanesPerRow] = {to_fp8x4(pairs[0], pairs[1], scale.multiplier),
                                  to_fp8x4(pairs[2], pairs[3], scale.multiplier)};
    }
    if (own == 0) call.fp8.out_scales[at / kFp8Group] = __uint_as_float(scale.scale);
  }
}

template <class Shape>
__device__ __forceinline__ void run_epilogue(const GemmCall& call, SharedMemory<Shape>& memory) {
  constexpr bool kQuantizes = Shape::kKind == GemmCall::kGateUpInFp8;
  constexpr int kColumns = Shape::kOfGates ? Shape::kBlock : 2 * Shape::kBlock;
  const int thread = static_cast<int>(threadIdx.x) - 32 * kMathWarps;
  const int own = thread % kLanesPerRow * kVectorColumns;
  with_epilogue<Math, kQuantizes ? GemmCall::kGateUp : Shape::kKind>(call, [&](auto make) {
    uint32_t parity = 0;
    memory.for_each_pair([&](const TilePair& pair) {
      const int tile = pair.first_column_tile + static_cast<int>(ptx::rank_in_cluster());
      memory.multiplied.wait(parity);
#pragma unroll 1
      for (int first = 0; first < kColumns; first += kTileColumns) {
        const int column = tile * kColumns + first + own;
        // With an odd number of tiles across, the second block's last has only zeros.
        if (column >= call.columns) break;
        if constexpr (kQuantizes) {
          quantize_tile(
              call, memory, pair.rows, column,
              {make({pair.expert, tile, column}), make({pair.expert, tile, column + kGemmBlock})},
              thread);
        } else {
          store_tile(memory, pair.rows, first, make({pair.expert, tile, column}), thread);
        }
      }
      ptx::mbarrier_arrive(memory.stored.address());
      if (Shape::kOfGates && call.finished_tiles != nullptr) {
        // Pairs with the acquire in the second GEMM's loader, and publishes the whole warp's rows.
        __syncwarp();
        if (lane() == 0) ptx::add_release_gpu(call.finished_tiles + pair.expert, 1);
      }
      parity ^= 1;
    });
  });
}

}  // namespace ferry::cuda::gemm
