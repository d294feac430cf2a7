// The host's end of the ring in pinned memory through which kernels send their samples of the trace
// counters. It makes no call to the device.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "engine/protocol/trace_counters.h"

namespace ferry {

class SampleRing {
 public:
  SampleRing(uint64_t* words, int bits) : words_(words), bits_(bits) {}

  // The next whole sample's values, or nothing if that sample has not come yet.
  std::span<const uint64_t> next();
  // Whether, since the last call, the device has written over samples that were never read.
  bool overrun() { return std::exchange(overrun_, false); }

 private:
  enum class Age : uint8_t { kUnwritten, kCurrent, kOverwritten };
  Age load(uint64_t position, uint64_t& word) const;

  uint64_t* words_;
  int bits_;
  uint64_t position_ = 0;
  bool overrun_ = false;
  std::vector<uint64_t> values_;
};

}  // namespace ferry
