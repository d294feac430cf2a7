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
  static __device__ __forceinline__ void widen(uint32_t word, float* to) { to[0] = __uint_as_float(word); }
  static __device__ __forceinline__ uint32_t round(const float* from) { return __float_as_uint(from[0]); }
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
      for (int i = 0; i < kValues; i += Type::kPerWord) Type::widen(Type::round(partial_ + i), products + i);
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

// Adds at most kTerms terms over kColumns units, or any number over one.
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
        if (first + t >= count) break;
        const std::byte* row = terms[first + t].row + at;
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          if (c == 0 || at + c * kColumnUnit < end) loaded[t][c] = ptx::load_once(row + c * kColumnUnit);
        }
      }
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        if (c > 0) sum = {};
#pragma unroll
        for (int t = 0; t < kTerms; ++t) {
          if (first + t >= count) break;
          const uint4 v = loaded[t][c];
          sum.add({v.x, v.y, v.z, v.w}, terms[first + t]);
        }
        if (kColumns > 1 ? at + c * kColumnUnit < end : first + kTerms >= count) {
          ptx::store_once(to + at + c * kColumnUnit, {sum.word(0), sum.word(1), sum.word(2), sum.word(3)});
        }
      }
      first += kTerms;
    } while (kColumns == 1 && first < count);
  }
}

// For rows that are not whole, aligned vectors.
template <class Type>
__device__ __noinline__ void add_elements(const Term* terms, int count, std::byte* to, int begin, int end) {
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

inline constexpr int kLoads = 16;

// A job that has a result to write.
struct alignas(4) LiveJob {
  uint16_t index;
  uint16_t terms : 14;
  uint16_t aligned : 1;
  uint16_t nested : 1;
};
inline constexpr int kGatherWorkBytes = kTableEntries * sizeof(LiveJob);

template <class Type>
__device__ __noinline__ void add_rows(const GatherJobs jobs, int live, int piece_bytes) {
  const int pieces = ceil_div(jobs.end - jobs.begin, piece_bytes);
  for (int unit = warp_index(); unit < live * pieces; unit += kWarps) {
    const int position = unit / pieces;
    const LiveJob job = reinterpret_cast<const LiveJob*>(work_area())[position];
    const Term* terms = in_shared(jobs.terms) + job.index * jobs.fanin;
    std::byte* to = in_shared(jobs.to)[job.index];
    const int begin = jobs.begin + (unit - position * pieces) * piece_bytes;
    const int end = min(jobs.end, begin + piece_bytes);
    const int count = job.terms;
    if (!job.aligned) {
      add_elements<Type>(terms, count, to, begin, end);
    } else if (job.nested && count <= 8 && piece_bytes != kColumnUnit) {
      add_vectors<Type, true, 8, kLoads / 8>(terms, count, to, begin, end);
    } else if (job.nested) {
      add_vectors<Type, true, 8, 1>(terms, count, to, begin, end);
    } else if (count > kLoads / 2 || piece_bytes == kColumnUnit) {
      add_vectors<Type, false, 8, 1>(terms, count, to, begin, end);
    } else if (count > kLoads / 4) {
      add_vectors<Type, false, kLoads / 2, 2>(terms, count, to, begin, end);
    } else {
      add_vectors<Type, false, kLoads / 4, 4>(terms, count, to, begin, end);
    }
  }
}

// Closes the gaps in each job's terms, and lists the jobs that have a result.
__device__ __forceinline__ void list_live_jobs(const GatherJobs& jobs) {
  for (int index = thread_index(); index < jobs.count; index += kThreads) {
    if (jobs.to[index] == nullptr) continue;
    Term* terms = jobs.terms + index * jobs.fanin;
    uintptr_t offsets = reinterpret_cast<uintptr_t>(jobs.to[index]) | jobs.end;
    int count = 0;
    bool nested = false;
    for (int t = 0; t < jobs.fanin; ++t) {
      const Term term = terms[t];
      if (term.row == nullptr) continue;
      if (count != t) terms[count] = term;
      ++count;
      offsets |= reinterpret_cast<uintptr_t>(term.row);
      nested = nested || term.role != Term::kOuter;
    }
    atomicAdd(&block_state.terms, count);
    reinterpret_cast<LiveJob*>(work_area())[atomicAdd(&block_state.next_job, 1)] = {
        static_cast<uint16_t>(index), static_cast<uint16_t>(count), offsets % 16 == 0, nested};
  }
  __syncthreads();
}

__device__ __forceinline__ void gather(const GatherJobs& jobs) {
  list_live_jobs(jobs);
  const int live = block_state.next_job;
  // Wide pieces let short sums keep enough loads in flight, but there must be some for every warp.
  constexpr int kWidePiece = 4 * kColumnUnit;
  const int wide_units = live * ceil_div(jobs.end - jobs.begin, kWidePiece);
  const bool wide = wide_units >= (block_state.terms <= 4 * live ? kWarps / 2 : 4 * kWarps);
  const int piece_bytes = wide ? kWidePiece : kColumnUnit;
  if (jobs.dtype == FERRY_BFLOAT16) {
    add_rows<BFloat16>(jobs, live, piece_bytes);
  } else if (jobs.dtype == FERRY_FLOAT16) {
    add_rows<Float16>(jobs, live, piece_bytes);
  } else {
    add_rows<Float32>(jobs, live, piece_bytes);
  }
  __syncthreads();
  // The next table's barrier covers this.
  if (thread_index() == 0) block_state.next_job = block_state.terms = 0;
}

}  // namespace ferry::cuda
