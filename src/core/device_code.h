// What code needs in order to be written once and compiled for every back end: its qualifiers, and
// the few helpers that are worth writing differently for a GPU.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FERRY_DEVICE_FN __device__ __forceinline__
#define FERRY_DEVICE_COLD __device__ __noinline__
#define FERRY_HOST_DEVICE __host__ __device__
#else
#define FERRY_DEVICE_FN inline
#define FERRY_DEVICE_COLD __attribute__((cold))
#define FERRY_HOST_DEVICE
#endif

// Defined while the compiler generates code for a GPU, as opposed to the host's side of that file.
#ifdef __CUDA_ARCH__
#define FERRY_ON_GPU
#endif

namespace ferry {

#ifdef FERRY_ON_GPU
// A GPU's back end defines this. CUDA's is in cuda/quotient.cuh.
// NOLINTNEXTLINE(clang-diagnostic-undefined-inline): a file that has no kernel never calls it.
FERRY_DEVICE_FN int gpu_small_quotient(int n, int d);
#endif

// n / d, for n >= 0 and d > 0. A GPU has no instruction for integer division, and its routine for
// signed numbers is a chain of some twenty.
constexpr int quotient(int n, int d) {
  return static_cast<int>(static_cast<unsigned>(n) / static_cast<unsigned>(d));
}

inline constexpr int kSmallDividends = 1 << 20;

// n / d in five instructions, for 0 <= n < kSmallDividends: an index into a table, the experts or
// the ranks.
FERRY_HOST_DEVICE inline int small_quotient(int n, int d) {
#ifdef FERRY_ON_GPU
  return gpu_small_quotient(n, d);
#else
#ifdef FERRY_SANITIZED
  if (n < 0 || n >= kSmallDividends) __builtin_trap();
#endif
  return n / d;
#endif
}

FERRY_DEVICE_FN int count_bits(uint32_t word) {
#ifdef FERRY_ON_GPU
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// Calls f(0) ... f(n - 1) in one thread, unrolled so that several calls' loads overlap.
template <class F>
FERRY_DEVICE_FN void repeat(int n, F f) {
#ifdef FERRY_ON_GPU
#pragma unroll 8
#endif
  for (int i = 0; i < n; ++i) f(i);
}

// Calls f(i, load(i)) for each i < n in one thread. The loads go eight at a time whatever n is, and
// even if f stores, which would keep the compiler from reordering them.
template <class Load, class F>
FERRY_DEVICE_FN void repeat_loaded(int n, Load load, F f) {
#ifdef FERRY_ON_GPU
#pragma unroll 1
#endif
  for (int first = 0; first < n; first += 8) {
    // A GPU has too few predicates for eight conditional loads, so the spare ones repeat the first.
    decltype(load(0)) batch[8];
    for (int i = 0; i < 8; ++i) batch[i] = load(first + i < n ? first + i : first);
    for (int i = 0; i < 8; ++i) {
      if (first + i < n) f(first + i, batch[i]);
    }
  }
}

}  // namespace ferry
