// Memory that ranks share by passing a descriptor. It has no name, and outlives its owner.
//
// A segment's addresses are fixed for its life. The memory behind them may come and go, in ranges
// of whole pages.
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

    [[nodiscard]] int64_t end() const { return offset + bytes; }
  };
  using Ranges = std::span<const Range>;  // They are in order, and do not overlap.

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  virtual ~Segment() = default;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] Range whole() const { return {0, bytes_}; }

  // These five are for a segment that was reserved. No kernel may be using a range that changes.
  // Puts memory of this rank's own behind `range`. The parts in `kept` keep their contents.
  virtual void commit(Range range, Ranges kept);
  // The descriptor by which another process attaches a range that was committed as one.
  [[nodiscard]] virtual Descriptor share(Range range) const;
  virtual void attach(Range range, const Descriptor& descriptor);
  // Lets go of the memory behind `range`, which is free once every process has done so. The parts
  // in `kept` stay usable, with their contents, in host memory.
  virtual void release(Range range, Ranges kept);
  // Makes a released range safe to touch, at the cost of a page at most. It holds junk.
  virtual void stub(Range range);

  // These three are for the owner of host memory, and do nothing to a GPU's.
  // Gives the whole pages within `range` back to the system.
  virtual void discard(Range /*range*/) {}
  // Around a fork: the child gets a private copy of these ranges, which are in order, at the same
  // addresses, and no access to the shared memory.
  virtual void copy_for_child(Ranges /*ranges*/) {}
  virtual void after_fork(bool /*in_child*/) {}

 protected:
  Segment() = default;

  std::byte* data_ = nullptr;
  int64_t bytes_ = 0;
};

// Host memory starts as zeros, and takes room only as it is touched.
std::shared_ptr<Segment> reserve_host_segment(int64_t bytes);
std::shared_ptr<Segment> allocate_host_segment(int64_t bytes);
std::shared_ptr<Segment> map_host_segment(const Descriptor& descriptor, int64_t bytes);

}  // namespace ferry
