// The row mover that adds up a few aligned rows, for latency. A *unit* is the 512 bytes of a row
// that a warp loads with one instruction.
#pragma once

#include "core/runs.h"
#include "cuda/sums.cuh"

namespace ferry::cuda {

// This is not inlined, so that the code for a few units stays short.
template <class Type>
__device__ __noinline__ void add_any_piece(const Term* terms, int count, unsigned traits,
                                           std::byte* to, int begin, int end) {
  add_piece<Type>(in_shared(terms), count, traits, to, begin, end);
}

// A warp drops a job's absent terms, with one lane looking at each, and then adds some units of the
// rest.
__device__ __forceinline__ void add_units(const GatherJobs& jobs, int job, Span units) {
  const Term own = lane_index() < jobs.fanin ? jobs.terms[job * jobs.fanin + lane_index()] : Term{};
  Term* terms = reinterpret_cast<Term*>(work_area()) + warp_index() * kFewTerms;
  const unsigned present = __ballot_sync(kAllLanes, own.row != nullptr);
  const unsigned traits = __reduce_or_sync(kAllLanes, traits_of(own));
  if (own.row != nullptr) terms[__popc(present & ((1U << lane_index()) - 1))] = own;
  __syncwarp();
  with_type(jobs.dtype, [&](auto type) {
    add_any_piece<decltype(type)>(terms, __popc(present), traits, jobs.to[job],
                                  units.begin * kColumnUnit,
                                  min(jobs.bytes, units.end() * kColumnUnit));
  });
  __syncwarp();
}

// A warp adds one unit of bf16 terms. An absent term adds zero, which changes no sum that starts
// from zero.
template <bool kNesting>
__device__ __forceinline__ uint4 add_unit(const Term* terms, int fanin, int at) {
  Sum<BFloat16, 4, kNesting> sum;
#pragma unroll 1
  for (int first = 0; first < fanin; first += 8) {
    Term own[8];
    uint4 loaded[8];
#pragma unroll
    for (int t = 0; t < 8; ++t) {
      own[t] = first + t < fanin ? terms[first + t] : Term{};
      loaded[t] = own[t].row != nullptr ? ptx::load_once(own[t].row + at) : uint4{};
    }
#pragma unroll
    for (int t = 0; t < 8; ++t)
      sum.add({loaded[t].x, loaded[t].y, loaded[t].z, loaded[t].w}, own[t]);
  }
  return {sum.word(0), sum.word(1), sum.word(2), sum.word(3)};
}

// The same, but not inlined, so that a rehearsal fetches the very code that is to run.
template <bool kNesting>
__device__ __noinline__ void add_rehearsed(const Term* terms, int fanin, std::byte* to, int at) {
  const uint4 sum = add_unit<kNesting>(in_shared(terms), fanin, at);
  if (to != nullptr) ptx::store_once(to + at, sum);
}

// One warp adds terms that have no rows, and take the longest branch.
__device__ __forceinline__ void rehearse_unit(bool flat) {
  __shared__ Term none[8];
  if (lane_index() < 8) none[lane_index()] = {nullptr, 0, Term::kClose};
  __syncwarp();
  flat ? add_rehearsed<false>(none, 8, nullptr, 0) : add_rehearsed<true>(none, 8, nullptr, 0);
}

// The block has one part of the columns. If that is only a few units, each warp takes one at a
// time. That takes less code, which after a layer's GEMMs must come from HBM.
__device__ __forceinline__ void gather_part(const GatherJobs& jobs, int part, int parts,
                                            bool rehearsed) {
  const int units = ceil_div(jobs.bytes, kColumnUnit);
  const int per_part = small_quotient(units + parts - 1, parts);
  const int first = part * per_part;
  if (jobs.dtype == FERRY_BFLOAT16 && jobs.count * per_part <= 8 * kWarps) {
#pragma unroll 1
    for (int unit = warp_index(); unit < jobs.count * per_part; unit += kWarps) {
      const int job = small_quotient(unit, per_part);
      const int at = (first + unit - job * per_part) * kColumnUnit + lane_index() * 16;
      std::byte* to = jobs.to[job];
      if (at >= jobs.bytes || to == nullptr) continue;
      const Term* terms = jobs.terms + job * jobs.fanin;
      if (rehearsed) {
        jobs.flat ? add_rehearsed<false>(terms, jobs.fanin, to, at)
                  : add_rehearsed<true>(terms, jobs.fanin, to, at);
      } else {
        ptx::store_once(to + at, jobs.flat ? add_unit<false>(terms, jobs.fanin, at)
                                           : add_unit<true>(terms, jobs.fanin, at));
      }
    }
    return;
  }
  const int pieces = max(1, small_quotient(kWarps, max(jobs.count, 1)));
  const int per_piece = small_quotient(per_part + pieces - 1, pieces);
  const int end = min(units, first + per_part);
#pragma unroll 1
  for (int unit = warp_index(); unit < jobs.count * pieces; unit += kWarps) {
    const int job = small_quotient(unit, pieces);
    const int begin = first + (unit - job * pieces) * per_piece;
    if (begin < end && jobs.to[job] != nullptr)
      add_units(jobs, job, {begin, min(per_piece, end - begin)});
  }
}

}  // namespace ferry::cuda
