// Gather: each warp takes a piece of one result, and keeps up to sixteen loads a thread in flight.
#pragma once

#include <cuda_fp16.h>

#include "core/limits.h"
#include "core/numerics.h"
#include "cuda/block.cuh"
#include "cuda/ptx.cuh"

namespace ferry::cuda {

// A type converts between a word of its elements and kPerWord floats. Arithmetic on the GPU yields
// one NaN only, and every result has been through an addition.
struct Float32 {
  using Element = uint32_t;
  static constexpr int kPerWord = 1;
  static __device__ __forceinline__ void widen(uint32_t word, float* to) {
    to[0] = __uint_as_float(word);
  }
  static __device__ __forceinline__ uint32_t round(const float* from) {
    return __float_as_uint(from[0]);
  }
};

struct BFloat16 {
  using Element = uint16_t;
  static constexpr int kPerWord = 2;
  static __device__ __forceinline__ void widen(uint32_t word, float* to) {
    to[0] = __uint_as_float(word << 16);
    to[1] = __uint_as_float(word & 0xffff0000);
  }
  static __device__ __forceinline__ uint32_t round(const float* from) {
    return ptx::round_to_bf16x2(from[0], from[1]);
  }
};

struct Float16 {
  using Element = uint16_t;
  static constexpr int kPerWord = 2;
  static __device__ __forceinline__ void widen(uint32_t word, float* to) {
    to[0] = __half2float(__ushort_as_half(word & 0xffff));
    to[1] = __half2float(__ushort_as_half(word >> 16));
  }
  static __device__ __forceinline__ uint32_t round(const float* from) {
    return ptx::round_to_f16x2(from[0], from[1]);
  }
};

// The running sum of kWords words. The _rn intrinsics are never fused.
template <class Type, int kWords, bool kNested>
class Sum {
 public:
  __device__ __forceinline__ void add(const uint32_t (&words)[kWords], const Term& term) {
    const float weight = term.weight;
    const Term::Role role = kNested ? term.role : Term::kOuter;
    float products[kValues];
#pragma unroll
    for (int w = 0; w < kWords; ++w) Type::widen(words[w], products + w * Type::kPerWord);
#pragma unroll
    for (float& value : products) value = __fmul_rn(value, weight);
    if (role != Term::kOuter) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) partial_[i] = __fadd_rn(partial_[i], products[i]);
      if (role == Term::kInner) return;
#pragma unroll
      for (int i = 0; i < kValues; i += Type::kPerWord)
        Type::widen(Type::round(partial_ + i), products + i);
#pragma unroll
      for (float& value : partial_) value = 0;
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) total_[i] = __fadd_rn(total_[i], products[i]);
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t word(int w) const {
    return Type::round(total_ + w * Type::kPerWord);
  }

 private:
  static constexpr int kValues = kWords * Type::kPerWord;
  float total_[kValues] = {};
  float partial_[kValues] = {};
};

// Adds at most kTerms terms, kColumns units at a time. Only with one column may there be more.
template <class Type, bool kNested, int kTerms, int kColumns>
__device__ __forceinline__ void add_vectors(const Term* terms, int count, std::byte* to, int begin,
                                            int end) {
  for (int at = begin + lane_index() * 16; at < end; at += kColumns * kColumnUnit) {
    Sum<Type, 4, kNested> sum;
    int first = 0;
    do {
      uint4 loaded[kTerms][kColumns] = {};  // Unset, they would hold registers across the loops.
#pragma unroll
      for (int t = 0; t < kTerms; ++t) {
        const bool present = first + t < count;
        const std::byte* row = terms[present ? first + t : 0].row + at;
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          if (present && at + c * kColumnUnit < end)
            loaded[t][c] = ptx::load_once(row + c * kColumnUnit);
        }
      }
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        if (at + c * kColumnUnit >= end) break;
        if (c > 0) sum = {};
#pragma unroll
        for (int t = 0; t < kTerms; ++t) {
          if (first + t >= count) break;
          const uint4 v = loaded[t][c];
          sum.add({v.x, v.y, v.z, v.w}, terms[first + t]);
        }
        if (kColumns > 1 || first + kTerms >= count) {
          ptx::store_once(to + at + c * kColumnUnit,
                          {sum.word(0), sum.word(1), sum.word(2), sum.word(3)});
        }
      }
      first += kTerms;
    } while (kColumns == 1 && first < count);
  }
}

// For rows that are not whole, aligned vectors.
template <class Type>
__device__ __noinline__ void add_elements(const Term* terms, int count, std::byte* to, int begin,
                                          int end) {
  using Element = typename Type::Element;
  constexpr int kSize = sizeof(Element);
  for (int at = begin + lane_index() * kSize; at < end; at += 32 * kSize) {
    Sum<Type, 1, true> sum;
#pragma unroll 4
    for (int t = 0; t < count; ++t) {
      sum.add({*reinterpret_cast<const Element*>(terms[t].row + at)}, terms[t]);
    }
    *reinterpret_cast<Element*>(to + at) = static_cast<Element>(sum.word(0));
  }
}

// A job that has a result to write.
struct alignas(4) LiveJob {
  uint16_t index;
  uint16_t terms : 14;
  uint16_t aligned : 1;
  uint16_t nested : 1;
};
inline constexpr int kGatherWorkBytes = kTableEntries * sizeof(LiveJob);

// Units to a piece. With few jobs each warp gets one piece; with many, enough to even them out.
__device__ __forceinline__ int piece_units(int live, int units) {
  const int pieces = 2 * live <= kWarps ? quotient(kWarps, live) : quotient(6 * kWarps, live) + 1;
  const int each = quotient(units + pieces - 1, pieces);
  return 2 * live <= kWarps ? each : min((each + 3) & ~3, 16);
}

template <class Type>
__device__ __noinline__ void add_rows(const GatherJobs jobs, int live) {
  const int units = ceil_div(jobs.end - jobs.begin, kColumnUnit);
  const int each = piece_units(live, units);
  const int pieces = quotient(units + each - 1, each);
  // Sums differ in length, so after its first piece a warp takes whichever is next.
  for (int unit = warp_index(); unit < live * pieces;) {
    const int position = quotient(unit, pieces);
    const LiveJob job = reinterpret_cast<const LiveJob*>(work_area())[position];
    const Term* terms = in_shared(jobs.terms) + job.index * jobs.fanin;
    std::byte* to = in_shared(jobs.to)[job.index];
    const int begin = jobs.begin + (unit - position * pieces) * each * kColumnUnit;
    const int end = min(jobs.end, begin + each * kColumnUnit);
    const int count = job.terms;
    if (lane_index() == 0) unit = kWarps + atomicAdd(&block_state.next_job, 1);
    if (!job.aligned) {
      add_elements<Type>(terms, count, to, begin, end);
    } else if (each == 1 && count <= 8 && !job.nested) {
      add_vectors<Type, false, 8, 1>(terms, count, to, begin, end);
    } else if (count > 8) {
      add_vectors<Type, true, 16, 1>(terms, count, to, begin, end);
    } else if (job.nested) {
      add_vectors<Type, true, 8, 2>(terms, count, to, begin, end);
    } else if (count > 4) {
      add_vectors<Type, false, 8, 2>(terms, count, to, begin, end);
    } else if (count > 2) {
      add_vectors<Type, false, 4, 4>(terms, count, to, begin, end);
    } else if (count > 1 || each <= 8) {
      add_vectors<Type, false, 2, 8>(terms, count, to, begin, end);
    } else {
      add_vectors<Type, false, 1, 16>(terms, count, to, begin, end);
    }
    unit = __shfl_sync(kAllLanes, unit, 0);
  }
}

// Closes the gaps in one job's terms, and lists it. `kLanes` is 1, or a whole warp.
template <int kLanes>
__device__ __forceinline__ void list_job(const GatherJobs& jobs, int index) {
  const int lane = lane_index() % kLanes;
  if (jobs.to[index] == nullptr) return;
  const int position = lane == 0 ? atomicAdd(&block_state.live_jobs, 1) : 0;
  Term* terms = jobs.terms + index * jobs.fanin;
  constexpr unsigned kNested = 16;
  unsigned traits = (reinterpret_cast<uintptr_t>(jobs.to[index]) | jobs.end) % 16;
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < jobs.fanin; first += kLanes) {
    const Term term = first + lane < jobs.fanin ? terms[first + lane] : Term{};
    const bool present = term.row != nullptr;
    const unsigned all = kLanes == 1 ? present : __ballot_sync(kAllLanes, present);
    if (kLanes > 1) __syncwarp();
    if (present) terms[count + __popc(all & ((1U << lane) - 1))] = term;
    count += __popc(all);
    traits |=
        reinterpret_cast<uintptr_t>(term.row) % 16 | (term.role != Term::kOuter ? kNested : 0);
  }
  if (kLanes > 1) traits = __reduce_or_sync(kAllLanes, traits);
  if (lane != 0) return;
  reinterpret_cast<LiveJob*>(work_area())[position] = {static_cast<uint16_t>(index),
                                                       static_cast<uint16_t>(count),
                                                       traits % 16 == 0, traits >= kNested};
}

__device__ __forceinline__ void list_live_jobs(const GatherJobs& jobs) {
  if (jobs.count <= kWarps) {
    if (warp_index() < jobs.count) list_job<32>(jobs, warp_index());
  } else {
#pragma unroll 1
    for (int index = thread_index(); index < jobs.count; index += kThreads)
      list_job<1>(jobs, index);
  }
  __syncthreads();
}

__device__ __forceinline__ void gather(const GatherJobs& jobs) {
  list_live_jobs(jobs);
  const int live = jobs.end > jobs.begin ? block_state.live_jobs : 0;
  if (live > 0 && jobs.dtype == FERRY_BFLOAT16) {
    add_rows<BFloat16>(jobs, live);
  } else if (live > 0 && jobs.dtype == FERRY_FLOAT16) {
    add_rows<Float16>(jobs, live);
  } else if (live > 0) {
    add_rows<Float32>(jobs, live);
  }
  __syncthreads();
  // The next table's barrier covers this.
  if (thread_index() == 0) block_state.next_job = block_state.live_jobs = 0;
}

}  // namespace ferry::cuda
