// The CPU's loops over one row. rows.cpp is compiled once for each instruction set.
#pragma once

#include <cstddef>

#include "core/primitives.h"

namespace ferry::cpu {

struct RowKernels {
  const char* name;
  // Reads `from` once for each of a few pages, and writes it to every one of `to`.
  void (*copy)(const std::byte* from, std::byte* const* to, int count, int bytes, bool streaming);
  // `mode` is a FERRY_QUANTIZE_*. `to` receives `bytes` bytes, and then the words of their scales.
  void (*quantize)(const std::byte* from, int bytes, int mode, GlobalScale global, std::byte* to);
  // All `count` terms are present. Of `jobs`, only dtype, bytes and streaming are read.
  void (*sum)(const Term* terms, int count, std::byte* to, const GatherJobs& jobs);
  uint32_t (*digest)(const Located& row, const RowFormat& format);
  void (*dot_and_scale)(const DotAndScaleJobs& jobs, int64_t row);
};

extern const RowKernels kPortable;
#ifdef __x86_64__
extern const RowKernels kAvx2;
extern const RowKernels kAvx512;
#endif

}  // namespace ferry::cpu
