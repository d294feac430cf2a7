// A warp adds up one piece of a row, with up to eighteen loads a thread in flight.
#pragma once

#include <cuda_fp16.h>

#include "core/limits.h"
#include "core/numerics.h"
#include "cuda/block.cuh"
#include "cuda/link_hooks.cuh"
#include "cuda/ptx.cuh"

namespace ferry::cuda {

// A *unit* is what a warp moves with one instruction. All but the last piece of a row are whole
// units.
inline constexpr int kColumnUnit = 32 * sizeof(uint4);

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
template <class Type, int kWords, bool kNesting>
class Sum {
 public:
  __device__ __forceinline__ void add(const uint32_t (&words)[kWords], const Term& term) {
    const float weight = term.weight;
    const Term::Role role = kNesting ? term.role : Term::kOuter;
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
template <class Type, bool kNesting, int kTerms, int kColumns>
__device__ __forceinline__ void add_vectors(const Term* terms, int count, std::byte* to, int begin,
                                            int end) {
  const int lane = lane_index();
  link_hooks::Access access(lane < count    ? terms[lane].row
                            : lane == count ? to
                                            : nullptr,
                            end - begin, /*writes=*/lane == count);
  for (int at = begin + lane * 16; at < end; at += kColumns * kColumnUnit) {
    access.start_part(kColumns * kColumnUnit);
    Sum<Type, 4, kNesting> sum;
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
      access.await();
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
__device__ __forceinline__ void add_elements(const Term* terms, int count, std::byte* to, int begin,
                                             int end) {
  using Element = typename Type::Element;
  constexpr int kSize = sizeof(Element);
  for (int at = begin + lane_index() * kSize; at < end; at += 32 * kSize) {
    Sum<Type, 1, true> sum;
#pragma unroll 2
    for (int t = 0; t < count; ++t) {
      sum.add({*reinterpret_cast<const Element*>(terms[t].row + at)}, terms[t]);
    }
    *reinterpret_cast<Element*>(to + at) = static_cast<Element>(sum.word(0));
  }
}

// A sum's *traits* are the OR of its terms' traits, and choose the code that adds it.
inline constexpr unsigned kUnaligned = 15;
inline constexpr unsigned kNested = 16;
inline constexpr unsigned kCopied = 32;  // Only a gather gives a sum this one, and then no other.
__device__ __forceinline__ unsigned traits_of(const std::byte* row) {
  return reinterpret_cast<uintptr_t>(row) & kUnaligned;
}
__device__ __forceinline__ unsigned traits_of(const Term& term) {
  return traits_of(term.row) | (term.role != Term::kOuter ? kNested : 0);
}

// All of `terms` are present. With few terms, a warp takes several units at a time, to keep enough
// loads in flight. More cases than these make it slower, as the warps then run different code.
template <class Type>
__device__ __forceinline__ void add_piece(const Term* terms, int count, unsigned traits,
                                          std::byte* to, int begin, int end) {
  if ((traits & kUnaligned) != 0) {
    add_elements<Type>(terms, count, to, begin, end);
  } else if (count > 8) {
    add_vectors<Type, true, 16, 1>(terms, count, to, begin, end);
  } else if (traits == kNested) {
    add_vectors<Type, true, 8, 2>(terms, count, to, begin, end);
  } else if (count > 6) {
    add_vectors<Type, false, 8, 2>(terms, count, to, begin, end);
  } else if (count > 4) {
    add_vectors<Type, false, 6, 3>(terms, count, to, begin, end);
  } else if (count > 2) {
    add_vectors<Type, false, 4, 4>(terms, count, to, begin, end);
  } else {
    add_vectors<Type, false, 2, 8>(terms, count, to, begin, end);
  }
}

// Calls f with a value of the type that `dtype` names.
template <class F>
__device__ __forceinline__ void with_type(int dtype, F f) {
  if (dtype == FERRY_BFLOAT16) {
    f(BFloat16{});
  } else if (dtype == FERRY_FLOAT16) {
    f(Float16{});
  } else {
    f(Float32{});
  }
}

}  // namespace ferry::cuda
