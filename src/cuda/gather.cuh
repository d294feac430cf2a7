// The row mover that adds up many rows, for throughput. First a thread for each job lists the jobs
// that have work. Then the warps take pieces of those jobs' rows from a shared counter.
#pragma once

#include "core/runs.h"
#include "cuda/row_job.cuh"
#include "cuda/sums.cuh"

namespace ferry::cuda {

// A job that has a result to write. The offsets are into the block's memory, in units of 8 bytes.
struct alignas(8) LiveJob {
  uint16_t terms_offset;
  uint16_t to_offset;
  uint16_t terms;
  uint16_t traits;
};
inline constexpr int kGatherWorkBytes = kTableEntries * sizeof(LiveJob);
static_assert(kWarps * kFewTerms * sizeof(Term) <= kGatherWorkBytes);

// Short sums mostly write, and long ones mostly read. An SM can do both at once, so each kind has a
// list, one from each end of the work area, and some of the warps start on each.
enum SumKind : int { kShortSum, kLongSum };
inline constexpr int kShortSumWarps = 6;

__device__ __forceinline__ LiveJob& live_job(int kind, int position) {
  return reinterpret_cast<LiveJob*>(
      work_area())[kind == kShortSum ? position : kTableEntries - 1 - position];
}
__device__ __forceinline__ uint16_t offset_in_block(const void* shared) {
  return static_cast<uint16_t>((static_cast<const std::byte*>(shared) - block_memory) / 8);
}

// Drops each job's absent terms, and lists the jobs that have a result.
__device__ __forceinline__ void list_live_jobs(const GatherJobs& jobs, int first_thread) {
#pragma unroll 1
  for (int index = thread_index() ^ first_thread; index < jobs.count; index += kThreads) {
    if (jobs.to[index] == nullptr || jobs.bytes == 0) continue;
    Term* terms = jobs.terms + index * jobs.fanin;
    unsigned traits = traits_of(jobs.to[index]) | (jobs.bytes & kUnaligned);
    int count = 0;
#pragma unroll 1
    for (int t = 0; t < jobs.fanin; ++t) {
      const Term term = terms[t];
      if (term.row == nullptr) continue;
      terms[count++] = term;
      traits |= traits_of(term);
    }
    if (count == 1 && traits == 0 && !jobs.streaming && terms[0].weight == 1.0F) traits = kCopied;
    const int kind = count <= 2 ? kShortSum : kLongSum;
    live_job(kind, atomicAdd(&block_state.live_sums[kind], 1)) = {
        offset_in_block(terms), offset_in_block(&jobs.to[index]), static_cast<uint16_t>(count),
        static_cast<uint16_t>(traits)};
  }
}

// Enough pieces to even out the warps, in sizes that add_piece takes with no loads to spare.
__device__ __forceinline__ int piece_units(int kind, int live, int units) {
  const int wanted = ceil_div(units, ceil_div(6 * kWarps, live));
  if (wanted <= 4) return 4;
  if (kind == kShortSum) return wanted <= 8 ? 8 : 16;
  return wanted <= 8 ? 6 : wanted <= 16 ? 12 : 30;
}

template <class Type>
__device__ __noinline__ void add_live_jobs(int bytes) {
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    const int kind = turn ^ (warp_index() < kShortSumWarps ? kShortSum : kLongSum);
    const int live = block_state.live_sums[kind];
    if (live == 0) continue;
    const int piece_bytes = piece_units(kind, live, ceil_div(bytes, kColumnUnit)) * kColumnUnit;
    const int pieces = ceil_div(bytes, piece_bytes);
    // Sums differ in length, so a warp takes whichever piece is next.
    const auto take = [&] {
      return lane_index() == 0 ? atomicAdd(&block_state.next_sum[kind], 1) : 0;
    };
    for (int unit = __shfl_sync(kAllLanes, take(), 0); unit < live * pieces;) {
      const int position = quotient(unit, pieces);
      const int begin = (unit - position * pieces) * piece_bytes;
      const int end = min(bytes, begin + piece_bytes);
      const LiveJob job = live_job(kind, position);
      const auto* terms = reinterpret_cast<const Term*>(block_memory + 8 * job.terms_offset);
      std::byte* to = *reinterpret_cast<std::byte**>(block_memory + 8 * job.to_offset);
      // Taking the next one early hides its latency, but near the end another warp may be idle.
      const bool ahead = unit + 2 * kWarps < live * pieces;
      if (ahead) unit = take();
      if (job.traits == kCopied) {
        copy_piece<uint4, 16>(SoleJob{{terms->row, to}}, terms->row, begin, end);
      } else {
        add_piece<Type>(terms, job.terms, job.traits, to, begin, end);
      }
      unit = __shfl_sync(kAllLanes, ahead ? unit : take(), 0);
    }
  }
}

// Adds up all that list_live_jobs has listed. A thread calls `first` before it takes a share.
template <class First>
__device__ __forceinline__ void add_listed(const GatherJobs& jobs, First first) {
  __syncthreads();
  first();
  with_type(jobs.dtype, [&](auto type) { add_live_jobs<decltype(type)>(jobs.bytes); });
  __syncthreads();
  // The barrier after the next list has been built makes this visible.
  if (thread_index() < 2) {
    block_state.live_sums[thread_index()] = block_state.next_sum[thread_index()] = 0;
  }
}

}  // namespace ferry::cuda
