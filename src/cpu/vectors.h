// The widest vector of the instruction set being compiled, and conversions on it.
//
// Everything here has internal linkage: the linker must never pick an AVX-512 copy of a function
// for a caller that runs without it.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/numerics.h"

namespace ferry::cpu {
namespace {  // NOLINT(cert-dcl59-cpp, google-build-namespaces)

#if defined(__AVX512BW__)
constexpr int kWidth = 64;
#elif defined(__AVX2__)
constexpr int kWidth = 32;
#else
constexpr int kWidth = 16;
#endif

using Words = uint32_t __attribute__((vector_size(kWidth)));
using Ints = int32_t __attribute__((vector_size(kWidth)));
using Floats = float __attribute__((vector_size(kWidth)));

inline Floats as_floats(Words words) { return __builtin_bit_cast(Floats, words); }
inline Words as_words(Floats floats) { return __builtin_bit_cast(Words, floats); }
// For magnitudes, which fit 31 bits: signed comparisons are the ones that every set has.
inline Ints as_ints(Words words) { return __builtin_bit_cast(Ints, words); }
inline Words splat(uint32_t word) { return Words{} + word; }

inline Words load(const std::byte* from, int bytes = kWidth) {
  Words words{};
  std::memcpy(&words, from, bytes);
  return words;
}

// ThreadSanitizer cannot see a streaming store, so under it none is used.
inline bool can_stream([[maybe_unused]] const std::byte* to) {
#if defined(__x86_64__) && !defined(FERRY_SANITIZED)
  return reinterpret_cast<uintptr_t>(to) % kWidth == 0;
#else
  return false;
#endif
}

// Bypasses the cache, which spares reading the destination first.
inline void stream(std::byte* to, Words words) {
#if defined(__AVX512BW__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __builtin_bit_cast(__m512i, words));
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __builtin_bit_cast(__m256i, words));
#elif defined(__x86_64__)
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), __builtin_bit_cast(__m128i, words));
#else
  std::memcpy(to, &words, kWidth);
#endif
}

constexpr uint32_t kMagnitude = 0x7fffffff;
constexpr int32_t kInfinity = 0x7f800000;

// Rounds fp32 magnitudes to nearest even in a format of kMantissa bits and exponent bias kBias.
// The caller deals with overflow and NaN.
template <int kMantissa, int kBias>
Words narrow(Words magnitude) {
  constexpr int kDropped = 23 - kMantissa;
  constexpr uint32_t kSmallestNormal = (128 - kBias) << 23;
  // Adding a float whose last place is the format's smallest step rounds a subnormal.
  constexpr uint32_t kStep = kSmallestNormal + (kDropped << 23);
  const Words subnormal = as_words(as_floats(magnitude) + as_floats(splat(kStep))) - kStep;
  const Words rounded = magnitude + ((1U << (kDropped - 1)) - 1) + ((magnitude >> kDropped) & 1);
  const Words normal = (rounded >> kDropped) - ((127 - kBias) << kMantissa);
  return as_ints(magnitude) < int32_t{kSmallestNormal} ? subnormal : normal;
}

// A type splits a vector of its elements into kParts vectors of floats, and joins them again.
// 16-bit types split into even and odd elements, which needs no shuffle.
struct Float32 {
  static constexpr int kParts = 1;
  static Floats widen(Words words, int /*part*/) { return as_floats(words); }
  static Words round(Floats value, int /*part*/) {
    return as_ints(as_words(value) & kMagnitude) > kInfinity ? splat(kNan32) : as_words(value);
  }
};

struct BFloat16 {
  static constexpr int kParts = 2;
  static Floats widen(Words words, int part) {
    return as_floats(part == 0 ? words << 16 : words & 0xffff0000);
  }
  static Words round(Floats value, int part) {
    const Words bits = as_words(value);
    const Words nearest = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return (as_ints(bits & kMagnitude) > kInfinity ? splat(kNan16) : nearest) << (16 * part);
  }
};

struct Float16 {
  static constexpr int kParts = 2;
  static Floats widen(Words words, int part) {
    const Words half = part == 0 ? words & 0xffff : words >> 16;
    const Ints magnitude = as_ints(half & 0x7fff);
    const Words shifted = (half & 0x7fff) << 13;
    const Words subnormal = as_words(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
    const Words finite = magnitude < 0x400 ? subnormal : shifted + (112U << 23);
    return as_floats((magnitude >= 0x7c00 ? shifted | kInfinity : finite) | (half >> 15 << 31));
  }
  static Words round(Floats value, int part) {
    const Words magnitude = as_words(value) & kMagnitude;
    const Words nearest = narrow<10, 15>(magnitude);
    const Words number =
        (as_ints(nearest) > 0x7c00 ? splat(0x7c00) : nearest) | (as_words(value) >> 31 << 15);
    return (as_ints(magnitude) > kInfinity ? splat(kNan16) : number) << (16 * part);
  }
};

// E4M3 in the low byte of each word, saturating.
inline Words to_fp8(Floats value) {
  const Words magnitude = as_words(value) & kMagnitude;
  const Words nearest = narrow<3, 7>(magnitude);
  const Words number =
      (as_ints(nearest) > 0x7e ? splat(0x7e) : nearest) | (as_words(value) >> 31 << 7);
  return as_ints(magnitude) > kInfinity ? splat(0x7f) : number;
}

}  // namespace
}  // namespace ferry::cpu
