// The formats to which dispatch can quantise rows on the way.
//
// The argument checks, the error messages, the Python binding and the trace reader all read this
// table. A new format needs:
//
//   - a row here, its FERRY_QUANTIZE_* constant in ferry/types.h, and its name in options.py
//   - its arithmetic in group_scale (numerics.h), cuda/quantize.cuh and cpu/rows.cpp, and in
//     Python's engines/arithmetic.py and reference.py
//   - cases in tests/operations/test_formats.py, cli/selftest/golden.py and cli/stress/workload.py
//   - whatever the static_assert below asks for, if it is not a kind of FP8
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
  int group;             // How many consecutive elements share a scale.
  int scale_dtype;       // The type of the output's tensor of scales.
  int groups_per_scale;  // How many groups' scales are packed into one element of that tensor.

  [[nodiscard]] constexpr int row_bytes(int hidden) const {
    return static_cast<int>(ceil_div<int64_t>(int64_t{hidden} * dtype_bits(element_dtype), 8));
  }
  // The width of the tensor of scales.
  [[nodiscard]] constexpr int scales(int hidden) const {
    return ceil_div(ceil_div(hidden, group), groups_per_scale);
  }
};

inline constexpr int kFp8Group = 128;

// In the order of FERRY_QUANTIZE_*, which start at 1 because 0 is FERRY_QUANTIZE_NONE.
inline constexpr std::array kWireFormats{
    WireFormat{"fp8", FERRY_BFLOAT16, FERRY_FLOAT8_E4M3, kFp8Group, FERRY_FLOAT32, 1},
    WireFormat{"fp8_pow2", FERRY_BFLOAT16, FERRY_FLOAT8_E4M3, kFp8Group, FERRY_FLOAT32, 1},
    WireFormat{"fp8_ue8m0", FERRY_BFLOAT16, FERRY_FLOAT8_E4M3, kFp8Group, FERRY_INT32, 4},
};

// The row movers assume this much of every format. To lift an assumption, change what is named
// beside it:
//
//   one byte an element   They pass RowFormat::bytes to the quantisers as the number of elements
//                         (cuda/scatter.cuh, cuda/few_copies.cuh, cpu/cta.cpp). A tensor's dtype is
//                         whole bytes too (ferry/types.h, core/tensor.cpp), and an output has
//                         `hidden` columns (ops/dispatch.cpp, engines/outputs.py).
//   E4M3                  group_scale in numerics.h, and OUTPUT_TYPES in frameworks/base.py.
//   groups of kFp8Group   A warp has four groups (cuda/quantize.cuh, and each_scales beside it).
//   scales of 4 bytes     FanJobs, CopyJobs, and suits_low_latency.
static_assert(std::ranges::all_of(kWireFormats, [](const WireFormat& format) {
  return format.source_dtype == FERRY_BFLOAT16 && format.element_dtype == FERRY_FLOAT8_E4M3 &&
         format.group == kFp8Group && dtype_bytes(format.scale_dtype) == 4;
}));

// Null for FERRY_QUANTIZE_NONE, and for a number that names no format.
constexpr const WireFormat* find_wire_format(int64_t quantize) {
  return quantize >= 1 && quantize <= std::ssize(kWireFormats) ? &kWireFormats[quantize - 1]
                                                               : nullptr;
}

}  // namespace ferry
