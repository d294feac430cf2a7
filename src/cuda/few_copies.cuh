// The row movers that copy a few rows, for latency. A row is cut into pieces, and each warp takes a
// piece.
#pragma once

#include "core/runs.h"
#include "cuda/quantize_blocks.cuh"
#include "cuda/sums.cuh"

namespace ferry::cuda {

// One row of a fan-out, with the interface of a RowJob. Lane k holds the address of cell k.
class FanJob {
 public:
  __device__ __forceinline__ FanJob(const FanJobs& jobs, int row, std::byte* cell)
      : from_(jobs.source.row(row)), cell_(cell), fanout_(jobs.fanout), bytes_(jobs.format.bytes) {}

  [[nodiscard]] __device__ __forceinline__ const std::byte* source_row() const { return from_; }
  static __device__ __forceinline__ bool aligned(int /*bytes*/, unsigned /*unit*/) { return true; }

  [[nodiscard]] __device__ __forceinline__ const std::byte* lanes_row() const { return cell_; }
  template <class F>
  __device__ __forceinline__ void each_row(F f) const {
#pragma unroll 1
    for (unsigned left = __ballot_sync(kAllLanes, cell_ != nullptr); left != 0; left &= left - 1) {
      f(from_lane(cell_, __ffs(static_cast<int>(left)) - 1));
    }
  }
  template <class F>
  __device__ __forceinline__ void each_row_unrolled(F f) const {
#pragma unroll 1
    for (int first = 0; first < fanout_; first += 8) each_of_eight(cell_, first, f);
  }
  template <class F>
  __device__ __forceinline__ void each_scales(F f) const {
#pragma unroll 1
    for (int first = 0; first < fanout_; first += 8) {
      std::byte* cell = from_lane(cell_, first + lane_index() % 8);
      if (cell != nullptr) f(cell + bytes_, sizeof(uint32_t), lane_index() / 8);
    }
  }

 private:
  const std::byte* from_;
  std::byte* cell_;
  int fanout_;
  int bytes_;
};

// This is not inlined, so that the other formats keep their registers and their straight code.
inline __device__ __noinline__ void fan_out_blocks(const FanJob job, int bytes, int mode, int piece,
                                                   const GlobalScale global) {
  quantize_blocks(job, bytes, mode, piece, global);
}

template <class CellOf>
__device__ __forceinline__ void fan_out(const FanJobs& jobs, CellOf cell_of) {
  const RowFormat& format = jobs.format;
  const bool quantizing = jobs.quantize != FERRY_QUANTIZE_NONE;
  const int copied = ceil_div(format.bytes, kCopyPiece);
  const int pieces =
      quantizing ? ceil_div(format.bytes, kQuantizePiece) : copied + (format.scales > 0 ? 1 : 0);
#pragma unroll 1
  for (int unit = warp_index(); unit < jobs.count * pieces; unit += kWarps) {
    const int index = small_quotient(unit, pieces);
    const int piece = unit - index * pieces;
    const int row = jobs.first + index;
    const FanJob job(jobs, row, lane_index() < jobs.fanout ? cell_of(row, lane_index()) : nullptr);
    if (quantizing) {
      if (has_small_blocks(jobs.quantize)) [[unlikely]] {
        fan_out_blocks(job, format.bytes, jobs.quantize, piece, jobs.source.global_scale());
      } else {
        quantize_pieces<1>(job, format.bytes, jobs.quantize, {piece, 1});
      }
    } else if (piece < copied) {
      copy_as<uint4>(job, piece * kCopyPiece, min(format.bytes, (piece + 1) * kCopyPiece));
    } else {
#pragma unroll 1
      for (int first = 0; first < format.scales; first += kScalesAtOnce) {
        const Scales scales(jobs.source.row_scales(row), jobs.source.scale_step, first,
                            format.scales);
        job.each_row([&](std::byte* to) { scales.store(to + format.bytes, sizeof(uint32_t)); });
      }
    }
  }
}

// The warp that has a row's last piece copies its scales too.
template <int kLoads>
__device__ __forceinline__ void copy_in_pieces(const CopyJobs& jobs, int pieces) {
  const RowFormat& format = jobs.format;
#pragma unroll 1
  for (int unit = warp_index(); unit < jobs.count * pieces; unit += kWarps) {
    const int index = small_quotient(unit, pieces);
    const int piece = unit - index * pieces;
    const Copy row = jobs.copies[index];
    const int scales = piece == pieces - 1 ? format.scales : 0;
    const Scales early(row.from + format.bytes, sizeof(uint32_t), 0, scales);
    copy_piece<uint4, kLoads>(SoleJob{row}, row.from, piece * kLoads * kColumnUnit, format.bytes);
    early.store(row.to_scales, jobs.scale_step);
#pragma unroll 1
    for (int first = kScalesAtOnce; first < scales; first += kScalesAtOnce) {
      Scales(row.from + format.bytes, sizeof(uint32_t), first, scales)
          .store(row.to_scales, jobs.scale_step);
    }
  }
}

// The pieces are short if the warps can then still take them all at once.
__device__ __forceinline__ void copy(const CopyJobs& jobs) {
  const unsigned last = max(jobs.format.bytes, 1) - 1;
  const auto pieces = [&](int loads) { return static_cast<int>(last / (loads * kColumnUnit)) + 1; };
  if (jobs.count * pieces(4) <= kWarps) {
    copy_in_pieces<4>(jobs, pieces(4));
  } else {
    copy_in_pieces<16>(jobs, pieces(16));
  }
}

// Every warp of the grid takes its own columns of a job's rows. Lane k describes row k. Rows may be
// unaligned.
template <class Describe>
__device__ __forceinline__ void copy_rows(int count, int width, int bytes, Describe describe) {
  const int warps = static_cast<int>(gridDim.x) * kWarps;
  const int pieces = ceil_div(bytes, kCopyPiece);
  const int parts = max(1, min(quotient(warps, max(count, 1)), pieces));
#pragma unroll 1
  for (int unit = warp_index() * gridDim.x + blockIdx.x; unit < count * parts; unit += warps) {
    const int job = quotient(unit, parts);
    const Span part = split(pieces, parts, unit - job * parts);
    const int end = min(bytes, part.end() * kCopyPiece);
    const Copy own = lane_index() < width ? describe(job, lane_index()) : Copy{};
    for (unsigned left = __ballot_sync(kAllLanes, own.to != nullptr); left != 0; left &= left - 1) {
      const int lane = __ffs(static_cast<int>(left)) - 1;
      const Copy row{from_lane(own.from, lane), from_lane(own.to, lane), nullptr};
      if ((traits_of(row.from) | traits_of(row.to) | (bytes & kUnaligned)) == 0) {
        copy_as<uint4, 2 * kLoadsInFlight>(SoleJob{row}, part.begin * kCopyPiece, end);
      } else {
#pragma unroll 1
        for (int at = part.begin * kCopyPiece + lane_index(); at < end; at += 32)
          row.to[at] = row.from[at];
      }
    }
  }
}

}  // namespace ferry::cuda
