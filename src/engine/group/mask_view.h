// What each host publishes of its masks. masks.h says what the others make of it.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>

#include "engine/protocol/masks.h"

namespace ferry {

// Where in the group's life a rank comes back.
struct ResumePoint {
  uint64_t sequence = 0;  // The next operation.
  uint64_t generation = 0;
  uint64_t barriers = 0;

  bool operator==(const ResumePoint&) const = default;
};

// All zeros is a member that masks nobody.
struct MaskView {
  enum Standing : uint64_t { kMember, kLeftOut, kReturning };

  ResumePoint at;  // Of the latest welcome.
  Standing standing = kMember;
  uint64_t accuses = 0;   // Some record may be masked.
  uint64_t disputed = 0;  // Some accusation has no majority yet.
  uint64_t stalled = 0;   // The kernels have been waiting for half of the timeout.
  std::array<MaskRecord, kMaxRanks> records{};

  // How much of a view a group of this size uses.
  static constexpr size_t bytes(int ranks) {
    return offsetof(MaskView, records) + sizeof(MaskRecord) * ranks;
  }

  bool operator==(const MaskView&) const = default;
};

// A MaskView in shared memory, under a sequence lock: its one writer may die at any moment, so no
// reader waits for it.
class SharedMaskView {
 public:
  void write(const MaskView& view) {
    ++version_;
    const auto words = std::bit_cast<Words>(view);
    for (size_t i = 0; i < words.size(); ++i) words_.at(i).store(words.at(i));
    ++version_;
  }
  // Updates both arguments, and returns true, if a whole view has been written since `version`.
  bool read_if_newer(MaskView& view, uint64_t& version) const {
    const uint64_t found = version_.load();
    if (found == version || found % 2 != 0) return false;
    Words words{};
    for (size_t i = 0; i < words.size(); ++i) words.at(i) = words_.at(i).load();
    if (version_.load() != found) return false;
    view = std::bit_cast<MaskView>(words);
    version = found;
    return true;
  }

 private:
  using Words = std::array<uint64_t, sizeof(MaskView) / sizeof(uint64_t)>;

  std::atomic<uint64_t> version_;
  std::array<std::atomic<uint64_t>, std::tuple_size_v<Words>> words_;
};

}  // namespace ferry
