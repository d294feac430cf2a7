// Tracks a caller's position in the order of operations, so that a recovery can tell whether all
// ranks stopped in the same one.
//
// An error need not stop them there: one rank may have all its rows while another gives up, and a
// GPU's host runs ahead. If each then repeated its own operation, one rank's layer n would be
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
  // A check() has succeeded. It restarts the count of operations, because ranks may differ in what
  // they replay from graphs, which the host does not see.
  void pass_check();
  // Notes whether a combine uses the plan that the last operation made: see `stopped_at`.
  void begin_combine(const void* plan);
  // An operation has given the caller an error that sticks.
  void fail() { ++failures_; }
  // Gives up on knowing this rank's position, which from now on equals no other rank's.
  void mark_unknown(int rank) { unknown_ = ~static_cast<uint64_t>(rank); }
  [[nodiscard]] bool failed() const { return failures_ > 0; }

  // The position: it encodes the first operation to repeat, and how many more have failed since.
  [[nodiscard]] uint64_t stopped_at() const;
  // What this rank brings to a recovery's barrier. `sequence` is the device's next sequence number,
  // and `by_timing` says that the error was a timeout or an interrupt.
  [[nodiscard]] BarrierValue barrier_value(uint64_t sequence, int64_t step, bool by_timing) const;

 private:
  [[nodiscard]] uint64_t next_operation() const;

  // The low 32 bits count the operations since the last check, and the next 24 count the checks. A
  // position has the count of failures above those, from bit 56.
  uint64_t finished_ = 0;
  uint64_t failures_ = 0;
  uint64_t unknown_ = 0;
  const void* last_plan_ = nullptr;
  bool combines_last_plan_ = false;
};

// Whether the ranks may resume after a recovery's barrier. Every rank computes the same decision.
struct RecoveryDecision {
  // Why they may not, or empty if they may.
  std::string obstacle;
  int64_t step = kNoStep;  // The lowest step, if every rank gave one to recover().

  static RecoveryDecision on(std::span<const BarrierValue> everyone);
};

}  // namespace ferry
