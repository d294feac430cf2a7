// The express schedule: a small batch on one node, by the shortest chain of loads and instructions.
//
// It follows the protocol of ../operation.h, and puts the same things in the same places as the
// full schedule does, so a rank's peers cannot tell which it takes. It knows only the ordinary
// case. At anything else, such as a fault or a peer's large batch, it hands the operation over
// before it has written a byte of that step. The two schedules share out a receive step
// differently, so there all teams take the same one, unless the rank has halted.
//
// Between two barriers, each side of a team makes one trip to memory.
#pragma once

#include "engine/kernels/sync/operation.h"

namespace ferry {

// The plan of an express launch, in a form that shows the compiler what the host has ruled out.
constexpr Plan express_view(Plan plan) {
  plan.layout = plan.layout == FERRY_LAYOUT_MASKED ? FERRY_LAYOUT_MASKED : FERRY_LAYOUT_EXPERT;
  plan.rules = {.columns = plan.rules.columns};
  return plan;
}

// A && that evaluates all its operands, so that their loads go together.
template <class... Bools>
constexpr bool together(Bools... facts) {
  return (static_cast<unsigned>(facts) & ...) != 0;
}

// It keeps sides 1 and 2 of a team to itself.
template <class Team>
class Express : public Operation<Team> {
  using Base = Operation<Team>;

 public:
  using Base::context;
  using Base::scratch;
  using Base::team;

  // Nothing that depends on the turn may be used before the first wait has returned.
  FERRY_SHARED Express(Team& team, const Context& context, OperationScratch& scratch,
                       Header* headers)
      : Base(team, context, scratch, headers, typename Base::Unread{}) {}

  // Each of these is false if `ordinary` is so in any thread.
  FERRY_SHARED bool begin(bool ordinary) const {
    return wait(true, [](Mailbox& mailbox) { return mailbox.credit; }, context.slots, ordinary);
  }
  // For a launch that does nothing else.
  FERRY_SHARED bool release() const {
    return wait(true, [](Mailbox& mailbox) { return mailbox.credit; }, 0, true);
  }
  FERRY_SHARED bool await_posts() const {
    return wait(!this->has(kSend), [](Mailbox& mailbox) { return mailbox.posted; }, 0, true);
  }
  // Fills `headers`, and is true if they describe one operation with no fault.
  FERRY_SHARED bool agree(bool ordinary) const {
    team.beside(2, kHeaderWords, [&](int word) {
      const auto* words = reinterpret_cast<const int64_t*>(this->inbox().header) + word;
      const int64_t expected = word < Shape::kFields ? *words : 0;
      int64_t differences = 0;
      repeat_loaded(
          context.peers, [&](int p) { return words[ptrdiff_t{p} * kHeaderWords]; },
          [&](int p, int64_t value) {
            reinterpret_cast<int64_t*>(this->headers + p)[word] = value;
            differences |= value ^ expected;
          });
      if (word == Base::word_of(offsetof(Header, tokens))) {
        ordinary = ordinary && differences >= 0 && differences <= kMaxTokens;
      } else if (word < Shape::kFields || word == Base::word_of(offsetof(Header, fault))) {
        ordinary = ordinary && differences == 0;
      }
    });
    return team.unanimous(ordinary);
  }

  // A GPU's lanes read a launch's arguments one at a time, so the team that writes the header
  // fetches it before the first wait.
  FERRY_SHARED void fetch_header(const Header& header) const {
    team.beside(3, kHeaderWords, [&](int word) {
      reinterpret_cast<int64_t*>(this->headers)[word] =
          reinterpret_cast<const int64_t*>(&header)[word];
    });
  }
  FERRY_SHARED void write_header(typename Base::Stamps stamps) const {
    Base::write_header(*this->headers, stamps);
  }

  // The full schedule reuses the scratch, which threads may still be reading. And a team of its
  // that has no work waits for nothing, so would not learn of a halt.
  FERRY_SHARED Stage hand_over(bool posted) const {
    team.each(1, [&](int) {
      if (this->halted()) team.raise(&scratch.summary.failed);
    });
    return posted ? Stage::kPosted : Stage::kTurnRead;
  }

 private:
  // The `first` reads the turn too.
  template <class Epochs>
  FERRY_SHARED bool wait(bool first, Epochs epochs_in, uint64_t earlier, bool ordinary) const {
    team.beside(1, first ? context.peers : 0, [&](int p) {
      const Turn turn = this->stored_turn();
      this->set_up(p, turn);
      if (p != 0) return;
      scratch.turn = turn;
      scratch.listed = 0;
    });
    team.beside(2, context.slots * context.peers, [&](int i) {
      const Turn turn = first ? this->stored_turn() : this->turn_;
      const bool claimed =
          this->has(kSend) || turn.claim == (this->has(kReceive) ? context.claim : ~context.claim);
      ordinary = this->await_in_slot(i, turn, epochs_in, earlier, claimed) && ordinary;
    });
    ordinary = team.unanimous(ordinary);
    this->turn_ = scratch.turn;
    return ordinary;
  }
};

}  // namespace ferry
