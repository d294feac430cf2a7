// The formats to which dispatch can quantise rows on the way.
//
// The argument checks, the error messages, the Python binding and the trace reader all read this
// table. A new format needs a row here, its FERRY_QUANTIZE_* constant, and its arithmetic in
// cuda/quantize.cuh, cpu/rows.cpp, and Python's engines/arithmetic.py and reference.py.
#pragma once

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

// Null for FERRY_QUANTIZE_NONE, and for a number that names no format.
constexpr const WireFormat* find_wire_format(int64_t quantize) {
  return quantize >= 1 && quantize <= std::ssize(kWireFormats) ? &kWireFormats[quantize - 1]
                                                               : nullptr;
}

}  // namespace ferry
