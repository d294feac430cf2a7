// The row mover that copies each row to several destinations. It has three paths:
//
//   scatter_in_bulk      TMA copies through shared memory, a row for each warp, for throughput
//   scatter_in_pieces    through registers, a piece of a row for each warp, for latency and for
//                        GPUs without TMA
//   scatter_quantizing   the same, converting to a wire format on the way
#pragma once

#include "core/limits.h"
#include "cuda/quantize_blocks.cuh"

namespace ferry::cuda {

inline constexpr int kLargestStage = 16384;

// A row's scales are one more piece of it.
inline __device__ __noinline__ void scatter_in_pieces(const ScatterJobs jobs) {
  const int bytes = jobs.format.bytes;
  const int data_pieces = ceil_div(bytes, kCopyPiece);
  const int pieces = data_pieces + (jobs.format.scales > 0 ? 1 : 0);
  for (int unit = warp_index(); unit < jobs.count * pieces; unit += kWarps) {
    const int index = quotient(unit, pieces);
    const int piece = unit - index * pieces;
    const RowJob job(jobs, index);
    if (job.empty()) continue;
    const int begin = piece * kCopyPiece;
    const int end = min(bytes, begin + kCopyPiece);
    if (piece == data_pieces) {
      copy_scales(job, jobs.format);
    } else if (job.aligned(bytes, 16)) {
      copy_as<uint4>(job, begin, end);
    } else {
      copy_unaligned(job, bytes, begin, end);
    }
  }
}

template <bool kSmallBlocks, class Job = RowJob>
__device__ __noinline__ void scatter_quantizing(const ScatterJobs jobs) {
  constexpr int kMost = kSmallBlocks ? 1 : 4;
  const int pieces = ceil_div(jobs.format.bytes, kQuantizePiece);
  // A warp takes several pieces at once only if that leaves no other idle.
  const int at_once = std::clamp(jobs.count * pieces / kWarps, 1, kMost);
  const int units = ceil_div(pieces, at_once);
  for (int unit = warp_index(); unit < jobs.count * units; unit += kWarps) {
    const int index = quotient(unit, units);
    const Job job(jobs, index);
    if (job.empty()) continue;
    const int piece = (unit - index * units) * at_once;
    if constexpr (kSmallBlocks) {
      quantize_blocks(job, jobs.format.bytes, jobs.quantize, piece, job.source().global_scale());
    } else {
      quantize_pieces<kMost>(job, jobs.format.bytes, jobs.quantize,
                             {piece, min(at_once, pieces - piece)});
    }
  }
}

#if FERRY_HAS_TMA
// Each warp has a stage of shared memory. One lane loads a piece of a row into it, and then each
// lane that has a destination stores it. A stage's size depends on the row's alone, so stages do
// not move between one launch's calls, while earlier stores may still be reading them.
inline __device__ __noinline__ void scatter_in_bulk(const ScatterJobs jobs) {
  const int bytes = jobs.format.bytes;
  const int stage_bytes = (ceil_div(bytes, ceil_div(bytes, kLargestStage)) + 127) & ~127;
  const int warp = warp_index();
  if ((warp + 1) * stage_bytes > block_state.setup.work_bytes) return;
  std::byte* stage = work_area() + warp * stage_bytes;
  uint64_t* barrier = &stage_barriers[warp];
  const uint32_t first_phase = block_state.phases >> warp & 1;
  uint32_t phase = first_phase;
  if (lane_index() == 0 && (atomicOr(&block_state.staging, 1U << warp) >> warp & 1) == 0) {
    ptx::barrier_init(barrier);
  }

  // The sources were acquired, and the destinations last used, by ordinary accesses, which this
  // orders before the bulk copies.
  ptx::fence_proxy();
  for (;;) {
    int index = 0;
    if (lane_index() == 0) index = atomicAdd(&block_state.next_job, 1);
    index = __shfl_sync(kAllLanes, index, 0);
    if (index >= jobs.count) break;
    const RowJob job(jobs, index);
    if (job.empty()) continue;
    if (!job.aligned(bytes, 16)) {
      copy_unaligned(job, bytes, 0, bytes);
      copy_scales(job, jobs.format);
      continue;
    }
    for (int at = 0; at < bytes; at += stage_bytes) {
      const int size = min(stage_bytes, bytes - at);
      ptx::bulk_wait_stage_free();
      __syncwarp();
      if (lane_index() == 0) ptx::bulk_load(stage, job.source_row() + at, size, barrier);
      const int scale_bytes = at == 0 ? jobs.format.scales * jobs.format.scale_bytes : 0;
      const link_hooks::Access access = start_access(job, size + scale_bytes);
      if (at == 0) copy_scales(job, jobs.format);
      ptx::barrier_wait(barrier, phase);
      access.await();
      phase ^= 1;
      job.each_own_target([&](const Region& region, int row) {
        ptx::bulk_store(region.row(row) + at, stage, size);
      });
    }
  }
  if (lane_index() == 0) atomicXor(&block_state.phases, (phase ^ first_phase) << warp);
}
#endif

__device__ __forceinline__ bool goes_in_bulk(const ScatterJobs& jobs) {
  return jobs.quantize == FERRY_QUANTIZE_NONE && jobs.throughput && block_state.setup.tma &&
         jobs.format.bytes > 0;
}

__device__ __forceinline__ void scatter(const ScatterJobs& jobs) {
  if (jobs.quantize != FERRY_QUANTIZE_NONE) {
    if (has_small_blocks(jobs.quantize)) [[unlikely]] {
      scatter_quantizing<true>(jobs);
    } else if (jobs.fanout == 1) {
      scatter_quantizing<false, OneTargetJob>(jobs);
    } else {
      scatter_quantizing<false>(jobs);
    }
#if FERRY_HAS_TMA
  } else if (goes_in_bulk(jobs)) {
    scatter_in_bulk(jobs);
#endif
  } else {
    scatter_in_pieces(jobs);
  }
  __syncthreads();
  // The barrier after the next list has been built makes this visible.
  if (thread_index() == 0) block_state.next_job = 0;
}

}  // namespace ferry::cuda
