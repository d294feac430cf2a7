// Memory that ranks share by passing a descriptor. It has no name, and outlives its owner.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "core/system.h"

namespace ferry {

class Segment {
 public:
  struct Range {
    int64_t offset;
    int64_t bytes;
  };

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  virtual ~Segment() = default;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  // The descriptor by which another process maps the segment. Only the owner's object has one.
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }

  // These three are for the owner of host memory, and do nothing to a GPU's.
  // Gives the whole pages within `range` back to the system.
  virtual void discard(Range /*range*/) {}
  // Around a fork: the child gets a private copy of these ranges, which are in order, at the same
  // addresses, and no access to the shared memory.
  virtual void copy_for_child(std::span<const Range> /*ranges*/) {}
  virtual void after_fork(bool /*in_child*/) {}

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
