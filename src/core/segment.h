// Memory that ranks share by passing a descriptor. It has no name, and outlives its owner.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/system.h"

namespace ferry {

class Segment {
 public:
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  virtual ~Segment() = default;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  // What another process maps it by. Only the owner's copy has one.
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }

 protected:
  Segment() = default;

  std::byte* data_ = nullptr;
  int64_t bytes_ = 0;
  Descriptor descriptor_;
};

// Zeroed host memory, committed as it is touched.
std::shared_ptr<Segment> allocate_host_segment(int64_t bytes);
std::shared_ptr<Segment> map_host_segment(const Descriptor& descriptor, int64_t bytes);

}  // namespace ferry
