// Where a rank's caller stands in the order of operations.
//
// An error need not stop all ranks in the same operation: one may have all its rows while another
// gives up, and a GPU's host runs ahead. If each then repeated its own, one rank's layer n would be
// paired with another's n + 1 from there on. So ranks compare positions before they go on.
#pragma once

#include <span>
#include <string>

#include "engine/bulletin.h"

namespace ferry {

inline constexpr int64_t kNoStep = -1;

class Position {
 public:
  // An eager operation has ended for its caller, with a result or with an error that did not stick.
  void finish(const void* new_plan);
  // Ranks may differ in what they replay, which the host does not see. A check lines them up again.
  void pass_check();
  void begin_combine(const void* plan);
  // The caller has been given an error that sticks.
  void fail() { ++failures_; }

  // The first operation to repeat. A dispatch and its own combine, with nothing between, count as
  // one: a rank that repeats both is paired rightly, and one that does not is out of step.
  [[nodiscard]] uint64_t stopped_at() const {
    return finished_ - (failures_ > 0 && undoes_last_ ? 1 : 0);
  }
  [[nodiscard]] Attendance attendance(uint64_t sequence, int64_t step) const {
    return {sequence, stopped_at(), failures_ > 0 ? finished_ + failures_ : 0, step};
  }

 private:
  uint64_t finished_ = 0;  // Checks in the high half, and operations since the last in the low.
  uint64_t failures_ = 0;
  const void* last_plan_ = nullptr;
  bool undoes_last_ = false;
};

// Whether the ranks that have met may go on.
struct Verdict {
  std::string objection;
  int64_t step = kNoStep;  // The lowest, if every rank gave one.

  static Verdict on(std::span<const Attendance> everyone);
};

}  // namespace ferry
