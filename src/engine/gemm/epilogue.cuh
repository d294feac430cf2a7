// A GEMM's epilogue, which takes a tile from `products` to memory.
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

inline constexpr int kRowsInWarp = 32 / kLanesPerRow;

// One of the threads that share a tile, kLanesPerRow to a row.
struct Share {
  int thread;
  int threads;

  [[nodiscard]] __device__ __forceinline__ int lane() const { return thread % kLanesPerRow; }
  [[nodiscard]] __device__ __forceinline__ int first_row() const { return thread / kLanesPerRow; }
  [[nodiscard]] __device__ __forceinline__ int row_step() const { return threads / kLanesPerRow; }
};

// The sum over the lanes that share a row, with the same bits in each.
__device__ __forceinline__ float total_of_row(float own) {
  for (int apart = kLanesPerRow / 2; apart > 0; apart /= 2)
    own += __shfl_xor_sync(kWholeWarp, own, apart);
  return own;
}

// Stores kTileColumns columns of a tile, from the `first` of them. The whole warp calls this.
template <class Shape, class Memory, class Epilogue>
__device__ __forceinline__ void store_tile(const Memory& memory, Span rows, int first,
                                           const Epilogue& epilogue, Share share) {
  constexpr int kBatch = 4;
  const int lane = share.lane();
#pragma unroll 1
  for (int done = 0; done < max(rows.count, 1); done += kBatch * share.row_step()) {
    const auto row_of = [&](int i) { return done + i * share.row_step() + share.first_row(); };
    typename Epilogue::Loaded loaded[kBatch];
    Bf16Vector products[kBatch][2];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = max(min(row_of(i), rows.count - 1), 0);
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
template <class Memory, class Epilogue>
__device__ __forceinline__ void quantize_tile(const GemmCall& call, const Memory& memory, Span rows,
                                              int column, const Epilogue (&epilogues)[2],
                                              Share share) {
  const int own = share.lane();
  // All of a warp's lanes take part in the shuffles. With no rows, each warp goes round once.
  const int end =
      rows.count > 0 ? ceil_div(rows.count, kRowsInWarp) * kRowsInWarp : share.row_step();
#pragma unroll 1
  for (int row = share.first_row(); row < end; row += share.row_step()) {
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
    const bool wanted = row < rows.count;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto& pairs = inner[half].pairs;
      const uint2 bytes{to_fp8x4(pairs[0], pairs[1], scale.multiplier),
                        to_fp8x4(pairs[2], pairs[3], scale.multiplier)};
      ptx::store_if(wanted, out + half * kLanesPerRow, bytes);
    }
    if (wanted && own == 0) call.fp8.out_scales[at / kFp8Group] = __uint_as_float(scale.scale);
  }
}

template <class Shape, class Memory>
__device__ __forceinline__ void finish_tile(const GemmCall& call, const Memory& memory,
                                            const TilePair& pair, Share share) {
  constexpr bool kQuantizes = Shape::kKind == GemmCall::kGateUpInFp8;
  constexpr int kColumns = Shape::kOfGates ? Shape::kBlock : 2 * Shape::kBlock;
  const int tile = pair.first_column_tile + static_cast<int>(ptx::rank_in_cluster());
  with_epilogue<Math, kQuantizes ? GemmCall::kGateUp : Shape::kKind>(call, [&](auto make) {
#pragma unroll 1
    for (int first = 0; first < kColumns; first += kTileColumns) {
      const int column = tile * kColumns + first + share.lane() * kVectorColumns;
      // With an odd number of tiles across, the second block's last has only zeros.
      if (column >= call.columns) break;
      if constexpr (kQuantizes) {
        quantize_tile(
            call, memory, pair.rows, column,
            {make({pair.expert, tile, column}), make({pair.expert, tile, column + kGemmBlock})},
            share);
      } else {
        store_tile<Shape>(memory, pair.rows, first, make({pair.expert, tile, column}), share);
      }
    }
  });
}

// Does this warp's part of the epilogue of the tile in `products`.
template <class Shape>
__device__ __forceinline__ void finish(const Gemms<Shape>& gemms, const SharedMemory<Shape>& memory,
                                       const TilePair& pair) {
  const int idle = Shape::math_helps(pair) ? 0 : 32 * kMathWarps;
  const Share share{static_cast<int>(threadIdx.x) - idle, 32 * kLoaderWarp - idle};
  if constexpr (Shape::kMostGemms > 1) {
    if (pair.gemm > 0)
      return finish_tile<typename Shape::Second>(gemms.calls[1], memory, pair, share);
  }
  finish_tile<Shape>(gemms.calls[0], memory, pair, share);
}

// Tells the second GEMM of one part of a tile: an epilogue warp's, or all the math warps'. One
// thread calls this, after a barrier of those who wrote it. Pairs with the acquire in has_rows.
template <class Shape>
__device__ __forceinline__ void count_finished(const Gemms<Shape>& gemms, const TilePair& pair) {
  if (Shape::kMostGemms > 1 && gemms.count > 1 && pair.gemm == 0 && pair.rows.count > 0)
    ptx::add_release_gpu(gemms.calls[0].finished_tiles + pair.expert, 1);
}

}  // namespace ferry::cuda::gemm
