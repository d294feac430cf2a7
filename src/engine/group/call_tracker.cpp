// Encodes a caller's position, and decides from all ranks' positions whether they may resume.
#include "engine/group/call_tracker.h"

#include <algorithm>

namespace ferry {
namespace {

// BarrierValue::calls of a rank whose caller met the error in check(), and in no operation.
constexpr uint64_t kInCheck = 0;

uint64_t checks_before(const BarrierValue& barrier_value) {
  return barrier_value.stopped_at << 8 >> 40;
}

}  // namespace

void CallTracker::finish(const void* new_plan) {
  if (failures_ > 0) return;
  ++finished_;
  last_plan_ = new_plan;
  combines_last_plan_ = false;
}

void CallTracker::pass_check() {
  finished_ |= UINT32_MAX;
  finish(nullptr);
}

void CallTracker::begin_combine(const void* plan) {
  if (failures_ == 0 && plan != nullptr && plan == last_plan_) combines_last_plan_ = true;
}

uint64_t CallTracker::next_operation() const {
  return finished_ + (failures_ > 0 ? (failures_ - 1) << 56 : 0);
}

// A dispatch and its own combine, with nothing between, count as one operation. So a rank that
// repeats both is paired rightly, and one that repeats only the combine is out of step.
uint64_t CallTracker::stopped_at() const {
  if (unknown_ != 0) return unknown_;
  return next_operation() - (failures_ > 0 && combines_last_plan_ ? 1 : 0);
}

// Bad input fails the same operation on every rank, though the GPUs' hosts hear of it at different
// times. So it is enough that all have made as many calls. A rank that has run on to its check() is
// told there that everything since the last check is void. After a timeout, one rank may have a
// good result of the very call that another is about to repeat, so neither allowance holds.
BarrierValue CallTracker::barrier_value(uint64_t sequence, int64_t step, bool by_timing) const {
  uint64_t calls = failures_ > 0 ? 2 * (finished_ + failures_) : kInCheck;
  if (by_timing) calls = 2 * next_operation() + 1;
  return {sequence, stopped_at(), unknown_ != 0 ? unknown_ : calls, step};
}

RecoveryDecision RecoveryDecision::on(std::span<const BarrierValue> everyone) {
  const auto rank_of = [&](auto found) { return found - everyone.begin(); };
  if (std::ranges::count(everyone, everyone[0].masks, &BarrierValue::masks) != std::ssize(everyone))
    return {"a rank was being masked meanwhile"};
  const auto highest = std::ranges::max_element(everyone, {}, &BarrierValue::step);
  const int64_t lowest = std::ranges::min(everyone, {}, &BarrierValue::step).step;
  if (lowest >= 0) return {"", lowest};
  if (highest->step >= 0) return {text("rank ", rank_of(highest), " is in recover()")};

  const auto in_operation = [](const BarrierValue& each) { return each.calls != kInCheck; };
  const auto found = std::ranges::find_if(everyone, in_operation);
  const auto first = found != everyone.end() ? found : everyone.begin();
  const auto elsewhere = std::ranges::find_if(everyone, [&](const BarrierValue& each) {
    return in_operation(each) ? each.stopped_at != first->stopped_at
                              : checks_before(each) != checks_before(*first);
  });
  const bool same_calls = std::ranges::all_of(everyone, [&](const BarrierValue& each) {
    return in_operation(each) ? each.calls == first->calls
                              : checks_before(each) == checks_before(*first);
  });
  if (elsewhere == everyone.end() || same_calls) return {};
  return {text("it stopped ranks ", rank_of(first), " and ", rank_of(elsewhere),
               " in different operations")};
}

}  // namespace ferry
