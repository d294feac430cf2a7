// The stated limits, and the arithmetic on sizes that every layer shares.
#pragma once

#include <cstdint>

namespace ferry {

inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxPeers = 72;              // Ranks that map each other's memory.
inline constexpr int kMaxPhysicalExperts = 4096;  // Ranks x experts per rank.
inline constexpr int kMaxTopk = 256;
inline constexpr int kMaxChannels = 64;  // The SMs or threads that share a large batch.
inline constexpr int kMaxInFlight = 16;
inline constexpr int kMaxSmallBatch = 1 << 16;
inline constexpr int kMaxDecodeTokens = 1024;  // The largest batch that a caller can declare.
inline constexpr int kMaxSignals = 1 << 15;  // Of a combine. Each takes a byte of a CTA's scratch.
inline constexpr int kMaxExtraColumns = 256;
inline constexpr int64_t kMaxTokens = (int64_t{1} << 24) - 1;
inline constexpr int64_t kMaxRows = INT32_MAX - 1;  // Also the most slots, tokens x topk.
inline constexpr int kMaxAlignment = 1 << 20;       // Of an expert's first row.
inline constexpr int64_t kMaxRowBytes = int64_t{1} << 28;
inline constexpr int64_t kMaxMemoryBytes = int64_t{1} << 42;  // Of a heap or a window.
// The fused layer's widths are multiples of this: 128 bytes of bf16, the width of a swizzled box.
inline constexpr int kGemmBlock = 64;

template <class T>
constexpr T ceil_div(T value, T unit) {
  return (value + unit - 1) / unit;
}

constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

}  // namespace ferry
