// An NVTX range around a launch, for Nsight Systems. It does nothing in a build without CUDA.
#pragma once

#include <cstdint>

namespace ferry {

class NvtxRange {
 public:
  NvtxRange(int op, uint32_t phases);
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange();
};

}  // namespace ferry
