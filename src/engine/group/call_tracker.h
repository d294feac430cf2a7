// Where a rank's caller stands in the order of operations.
//
// An error need not stop all ranks in the same operation: one may have all its rows while another
// gives up, and a GPU's host runs ahead. If each then repeated its own, one rank's layer n would be
// paired with another's n + 1 from there on. So ranks compare positions before they go on.
#pragma once

#include <span>
#include <string>

#include "engine/group/status_page.h"

namespace ferry {

inline constexpr int64_t kNoStep = -1;

class CallTracker {
 public:
  // An eager operation has ended for its caller, with a result or with an error that did not stick.
  void finish(const void* new_plan);
  // Ranks may differ in what they replay, which the host does not see. A check lines them up again.
  void pass_check();
  void begin_combine(const void* plan);
  // An operation has given the caller an error that sticks.
  void fail() { ++failures_; }
  // Nobody can tell any more where this rank stands, so it equals no other's.
  void mark_unknown(int rank) { unknown_ = ~static_cast<uint64_t>(rank); }
  [[nodiscard]] bool failed() const { return failures_ > 0; }

  // The first operation to repeat, and how many more have failed since.
  [[nodiscard]] uint64_t stopped_at() const;
  // `by_timing` says that the error was a timeout or an interrupt.
  [[nodiscard]] BarrierValue barrier_value(uint64_t sequence, int64_t step, bool by_timing) const;

 private:
  [[nodiscard]] uint64_t next_operation() const;

  // Operations since the last check, and from bit 32 the checks. Bit 56 is where failures go.
  uint64_t finished_ = 0;
  uint64_t failures_ = 0;
  uint64_t unknown_ = 0;
  const void* last_plan_ = nullptr;
  bool combines_last_plan_ = false;
};

// Whether the ranks that have met may go on.
struct RecoveryDecision {
  std::string obstacle;
  int64_t step = kNoStep;  // The lowest, if every rank gave one.

  static RecoveryDecision on(std::span<const BarrierValue> everyone);
};

}  // namespace ferry
