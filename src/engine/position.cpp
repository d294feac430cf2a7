#include "engine/position.h"

#include <algorithm>

namespace ferry {

void Position::finish(const void* new_plan) {
  if (failures_ > 0) return;
  ++finished_;
  last_plan_ = new_plan;
  undoes_last_ = false;
}

void Position::pass_check() {
  finished_ |= UINT32_MAX;
  finish(nullptr);
}

void Position::begin_combine(const void* plan) {
  if (failures_ == 0 && plan != nullptr && plan == last_plan_) undoes_last_ = true;
}

Verdict Verdict::on(std::span<const Attendance> everyone) {
  const auto rank_of = [&](auto found) { return found - everyone.begin(); };
  const auto stepped = std::ranges::max_element(everyone, {}, &Attendance::step);
  const int64_t lowest = std::ranges::min(everyone, {}, &Attendance::step).step;
  if (lowest >= 0) return {"", lowest};
  if (stepped->step >= 0) return {text("rank ", rank_of(stepped), " is in recover()")};

  // A rank that first hears of the error in check() has come to where its program checks. The
  // others must have been stopped in one operation, or have gone on to make the same calls in spite
  // of it.
  const auto first = std::ranges::find_if(everyone, &Attendance::attempts);
  const auto other = [&](uint64_t Attendance::* field) {
    return std::find_if(first, everyone.end(), [&](const Attendance& each) {
      return each.attempts != 0 && each.*field != (*first).*field;
    });
  };
  const auto elsewhere = other(&Attendance::stopped_at);
  if (elsewhere == everyone.end() || other(&Attendance::attempts) == everyone.end()) return {};
  return {text("it stopped ranks ", rank_of(first), " and ", rank_of(elsewhere),
               " in different operations")};
}

}  // namespace ferry
