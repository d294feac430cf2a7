// The protocol of operation.h, arranged for the shortest chain of loads and instructions.
//
// The low-latency schedule puts the same things in the same places as the general one, so a rank's
// peers cannot tell which it takes. It knows only the ordinary case. At anything else, such as a
// fault or a peer's large batch, it *hands over* to the general schedule. In a send phase, each CTA
// may do so by itself, and the general schedule writes again whatever that CTA has written. In a
// receive phase, all of a launch's CTAs must do so or none, and before they have written a byte,
// unless the rank has halted, because the two schedules divide that work differently.
//
// Between two barriers, each group of warps makes just one trip to memory, and the groups' trips
// overlap.
#pragma once

#include "engine/kernels/sync/operation.h"

namespace ferry {

// A copy of the plan in which the compiler can see what the host has ruled out (ops/schedule.cpp).
constexpr Plan low_latency_view(Plan plan) {
  plan.layout = plan.layout == FERRY_LAYOUT_MASKED ? FERRY_LAYOUT_MASKED : FERRY_LAYOUT_EXPERT;
  plan.rules = {.columns = plan.rules.columns};
  return plan;
}

// A && that evaluates all its operands, so that their loads overlap.
template <class... Bools>
constexpr bool all_true(Bools... facts) {
  return (static_cast<unsigned>(facts) & ...) != 0;
}

// A wait runs on warps 12 to 15, so callers start the loads that are to overlap it on other warps.
// That matters only for speed.
template <class Cta>
class LowLatencyOperation : public Operation<Cta> {
  using Base = Operation<Cta>;

  static constexpr FirstWarp kWaitWarps{12};    // Acquire the epochs, and then compare the headers.
  static constexpr FirstWarp kHeaderWarps{10};  // Copy this rank's header out of the arguments.
  static constexpr FirstWarp kSetUpWarps{14};   // Load the sequence number, and set up the scratch.

 public:
  using Base::context;
  using Base::cta;
  using Base::scratch;

  // Nothing that depends on the sequence number may be used before the first wait has returned.
  FERRY_DEVICE_FN LowLatencyOperation(Cta& cta, const Context& context, OperationScratch& scratch,
                                      Header* headers)
      : Base(cta, context, scratch, headers, typename Base::Unread{}) {}

  // The members below return false, in every thread, if the operation must be handed over. A thread
  // asks for that by passing false as `ordinary`.
  FERRY_DEVICE_FN bool begin(bool ordinary) const {
    return wait(true, [](Mailbox& mailbox) { return mailbox.credit; }, context.buffers, ordinary);
  }
  // For a launch that has only the release phase.
  FERRY_DEVICE_FN bool wait_for_readers() const {
    return wait(true, [](Mailbox& mailbox) { return mailbox.credit; }, 0, true);
  }
  FERRY_DEVICE_FN bool await_posts() const {
    return wait(!this->has(kSend), [](Mailbox& mailbox) { return mailbox.posted; }, 0, true);
  }
  // Copies the peers' headers to `headers`, and checks that they describe one operation with no
  // fault.
  FERRY_DEVICE_FN bool agree(bool ordinary) const {
    cta.for_each_on(kWaitWarps, kHeaderWords, [&](int word) {
      const auto* words = reinterpret_cast<const int64_t*>(this->own_mailbox().header) + word;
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
    return cta.sync_and(ordinary);
  }

  // When the lanes of a warp read different words of a launch's arguments, they do so one at a
  // time. So the CTA that will write the header copies it to scratch before the first wait.
  FERRY_DEVICE_FN void fetch_header(const Header& header) const {
    cta.for_each_on(kHeaderWarps, kHeaderWords, [&](int word) {
      reinterpret_cast<int64_t*>(this->headers)[word] =
          reinterpret_cast<const int64_t*>(&header)[word];
    });
  }
  FERRY_DEVICE_FN void write_header(typename Base::DeviceFields fields) const {
    Base::write_header(*this->headers, fields);
  }

  // This syncs, because the general schedule reuses the scratch, which threads may still be
  // reading. It also records a halt, of which a CTA with no work in the general schedule would not
  // otherwise learn.
  FERRY_DEVICE_FN Handover hand_over(bool posted) const {
    cta.for_each_sync(1, [&](int) {
      if (this->halted()) cta.set_flag(&scratch.summary.failed);
    });
    return posted ? Handover::kPosted : Handover::kSequenceRead;
  }

 private:
  // The launch's first wait also loads the sequence number, and sets up the scratch.
  template <class Epochs>
  FERRY_DEVICE_FN bool wait(bool first, Epochs epochs_in, uint64_t earlier, bool ordinary) const {
    cta.for_each_on(kSetUpWarps, first ? context.peers : 0, [&](int p) {
      const Sequence sequence = this->stored_sequence();
      this->set_up(p, sequence);
      if (p != 0) return;
      scratch.sequence = sequence;
      scratch.listed = 0;
    });
    cta.for_each_on(kWaitWarps, context.buffers * context.peers, [&](int i) {
      const Sequence sequence = first ? this->stored_sequence() : this->sequence_;
      const bool claimed = this->has(kSend) ||
                           sequence.claim == (this->has(kReceive) ? context.claim : ~context.claim);
      ordinary = this->await_in_buffer(i, sequence, epochs_in, earlier, claimed) && ordinary;
    });
    ordinary = cta.sync_and(ordinary);
    this->sequence_ = scratch.sequence;
    return ordinary;
  }
};

}  // namespace ferry
