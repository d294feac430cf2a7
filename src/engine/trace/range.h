// An NVTX range around a launch, for Nsight Systems. It does nothing in a build without CUDA.
#pragma once

#include <cstdint>

namespace ferry {

class Range {
 public:
  Range(int op, uint32_t phases);
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range();
};

}  // namespace ferry
