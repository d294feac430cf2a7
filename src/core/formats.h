// The formats to which dispatch can quantise rows on the way.
//
// The argument checks, the error messages, the Python binding and the trace reader all read this
// table. A new format needs:
//
//   - a row here, its FERRY_QUANTIZE_* constant in ferry/types.h, and its name in options.py
//   - its arithmetic in cuda/quantize_blocks.cuh and cpu/rows.cpp, with what they share in core/,
//     and in Python's engines/arithmetic.py and reference.py
//   - cases in tests/operations/test_formats.py, cli/selftest/golden.py and cli/stress/workload.py
//   - whatever the static_assert below asks for
#pragma once

#include <algorithm>
#include <array>

#include "core/limits.h"
#include "ferry/types.h"

namespace ferry {

constexpr int dtype_bits(int dtype) { return dtype & 0xffff; }
constexpr int dtype_bytes(int dtype) { return dtype_bits(dtype) / 8; }

struct WireFormat {
  const char* name;      // The value of Python's `quantize=`.
  int source_dtype;      // What the caller's rows must be.
  int element_dtype;     // What travels, and what the output holds.
  int packing;           // How many of the source's elements one of those holds.
  int group;             // How many consecutive elements share a scale.
  int scale_dtype;       // The words in which scales travel, and a column-major output's type.
  int groups_per_scale;  // How many groups' scales are packed into one word.
  int unpacked_dtype;    // If not 0, the other outputs show each group's scale as one of these.
  bool has_global_scale;

  [[nodiscard]] constexpr int row_bytes(int hidden) const {
    return hidden / packing * dtype_bytes(element_dtype);
  }
  // How many words of scales a row has. The last is padded with zeros.
  [[nodiscard]] constexpr int scales(int hidden) const {
    return ceil_div(ceil_div(hidden, group), groups_per_scale);
  }
};

inline constexpr int kFp8Group = 128;
inline constexpr int kMxfp8Block = 32;
inline constexpr int kNvfp4Block = 16;

// In the order of FERRY_QUANTIZE_*, which start at 1 because 0 is FERRY_QUANTIZE_NONE.
inline constexpr std::array kWireFormats{
    WireFormat{"fp8", FERRY_BFLOAT16, FERRY_FLOAT8_E4M3, 1, kFp8Group, FERRY_FLOAT32, 1},
    WireFormat{"fp8_pow2", FERRY_BFLOAT16, FERRY_FLOAT8_E4M3, 1, kFp8Group, FERRY_FLOAT32, 1},
    WireFormat{"fp8_ue8m0", FERRY_BFLOAT16, FERRY_FLOAT8_E4M3, 1, kFp8Group, FERRY_INT32, 4},
    WireFormat{"mxfp8", FERRY_BFLOAT16, FERRY_FLOAT8_E4M3, 1, kMxfp8Block, FERRY_INT32, 4,
               FERRY_UINT8},
    WireFormat{"nvfp4", FERRY_BFLOAT16, FERRY_UINT8, 2, kNvfp4Block, FERRY_INT32, 4,
               FERRY_FLOAT8_E4M3, /*has_global_scale=*/true},
};

// The row movers assume this much of every format. To lift an assumption, change what is named
// beside it:
//
//   a source in bf16      The quantisers (cuda/quantize.cuh, cpu/rows.cpp).
//   elements of a byte    They find a row's width from RowFormat::bytes (cuda/scatter.cuh,
//                         cuda/few_copies.cuh, cpu/cta.cpp).
//   scales of 4 bytes     FanJobs, CopyJobs, suits_low_latency, and the swizzled layout.
static_assert(std::ranges::all_of(kWireFormats, [](const WireFormat& format) {
  return format.source_dtype == FERRY_BFLOAT16 && dtype_bytes(format.element_dtype) == 1 &&
         dtype_bytes(format.scale_dtype) == 4;
}));

// Whether a format's groups are smaller than kFp8Group.
constexpr bool has_small_blocks(int quantize) { return quantize >= FERRY_QUANTIZE_MXFP8; }

// Null for FERRY_QUANTIZE_NONE, and for a number that names no format.
constexpr const WireFormat* find_wire_format(int64_t quantize) {
  return quantize >= 1 && quantize <= std::ssize(kWireFormats) ? &kWireFormats[quantize - 1]
                                                               : nullptr;
}

}  // namespace ferry
