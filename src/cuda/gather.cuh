// The row mover that adds up many rows, for throughput. First a thread for each job lists the jobs
// that have work. Then the warps take pieces of those jobs' rows from a shared counter.
#pragma once

#include "core/runs.h"
#include "cuda/sums.cuh"

namespace ferry::cuda {

// A job that has a result to write.
struct alignas(4) LiveJob {
  uint16_t index;
  uint16_t terms : 11;
  uint16_t traits : 5;
};
inline constexpr int kGatherWorkBytes = kTableEntries * sizeof(LiveJob);
static_assert(kWarps * kFewTerms * sizeof(Term) <= kGatherWorkBytes);

// Drops each job's absent terms, and lists the jobs that have a result.
__device__ __forceinline__ void list_live_jobs(const GatherJobs& jobs) {
#pragma unroll 1
  for (int index = thread_index(); index < jobs.count; index += kThreads) {
    if (jobs.to[index] == nullptr) continue;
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
    reinterpret_cast<LiveJob*>(work_area())[atomicAdd(&block_state.live_jobs, 1)] = {
        static_cast<uint16_t>(index), static_cast<uint16_t>(count), static_cast<uint16_t>(traits)};
  }
  __syncthreads();
}

template <class Type>
__device__ __noinline__ void add_live_jobs(const GatherJobs jobs, int live) {
  // Enough pieces to even out the warps, but none so narrow that a short sum has few loads.
  const int units = ceil_div(jobs.bytes, kColumnUnit);
  const int wanted = ceil_div(units, ceil_div(6 * kWarps, live));
  const int piece_bytes = min((wanted + 3) & ~3, 16) * kColumnUnit;
  const int pieces = ceil_div(jobs.bytes, piece_bytes);
  // Sums differ in length, so after its first piece a warp takes whichever is next.
  for (int unit = warp_index(); unit < live * pieces;) {
    const int position = quotient(unit, pieces);
    const int begin = (unit - position * pieces) * piece_bytes;
    const LiveJob job = reinterpret_cast<const LiveJob*>(work_area())[position];
    if (lane_index() == 0) unit = kWarps + atomicAdd(&block_state.next_job, 1);
    add_piece<Type>(in_shared(jobs.terms) + job.index * jobs.fanin, job.terms, job.traits,
                    in_shared(jobs.to)[job.index], begin, min(jobs.bytes, begin + piece_bytes));
    unit = __shfl_sync(kAllLanes, unit, 0);
  }
}

__device__ __forceinline__ void gather(const GatherJobs& jobs) {
  list_live_jobs(jobs);
  const int live = jobs.bytes > 0 ? block_state.live_jobs : 0;
  if (live > 0)
    with_type(jobs.dtype, [&](auto type) { add_live_jobs<decltype(type)>(jobs, live); });
  __syncthreads();
  // The barrier after the next list has been built makes this visible.
  if (thread_index() == 0) block_state.next_job = block_state.live_jobs = 0;
}

}  // namespace ferry::cuda
