// What the kernels do in a communicator with masks.
//
// A wait that falls short tells the host whom it is waiting for, and the hosts agree on whom to
// mask (group/masks.h). The wait then *passes over* that rank. It needs no credit from it, and in
// place of its post it writes a *stand-in*: the header of a rank with no tokens and no rows to
// return. The operation then goes on as usual, so the ranks stay in step, and their graphs valid.
//
// First the masked rank must be *barred*, so that its epochs are final, all CTAs see the same ones,
// and no late row of its lands on another's:
//
//   on one node     through its MaskGate: see `enter_gate` and `Bar`
//   between nodes   by the proxy, which ignores its posts. Its rows land only in its own boxes
//
// Only small batches can do without a rank. Rounds need all ranks to have seen the same headers.
#pragma once

#include "engine/kernels/sync/halting.h"

namespace ferry {

FERRY_DEVICE_FN MaskGate& gate_of(const Context& context, int peer) {
  return reinterpret_cast<Control*>(context.segment[peer])->gate;
}

// Whether a peer has barred this rank.
template <class Cta>
FERRY_DEVICE_FN bool barred_by(const Cta& cta, const Context& context, int peer) {
  Control& own = context.control();
  return cta.load_relaxed(own.gate.least_term[peer]) > own.state.masks.term;
}

// A plan from before this rank came back has rows that the others never knew of.
FERRY_DEVICE_FN bool is_from_before_return(const Context& context, const PlanHead& plan) {
  const uint64_t returned_at = context.control().state.masks.returned_at;
  if (returned_at == 0 || plan.id == 0) return false;
  return (plan.id - (context.identity << 1)) >> 1 < returned_at;
}

// Every CTA of a collective launch begins with this. `plan` is an earlier dispatch's, or null.
// Syncs.
template <class Cta>
FERRY_DEVICE_FN void enter_gate(const Cta& cta, const Context& context, const PlanHead* plan) {
  cta.pdl_wait();
  const bool internode = context.internode();
  cta.for_each_sync(internode ? 0 : 1,
                    [&](int) { cta.accumulate_for_peers(context.control().gate.running, 1); });
  const bool admitted = cta.all_of_sync(context.peers, [&](int p) {
    if (internode) return cta.load_relaxed(context.report->masks.left_out) == 0;
    // Pairs with the fence in `Bar`: either that sees this CTA running, or this sees the bar.
    cta.sequential_fence();
    return !barred_by(cta, context, p);
  });
  cta.for_each_sync(1, [&](int) {
    if (!admitted) {
      halt(cta, context, {Fault::kLeftOut, context.rank});
    } else if (plan != nullptr && is_from_before_return(context, *plan)) {
      halt(cta, context, {Fault::kPlanBeforeReturn, context.rank});
    }
  });
}

// Every CTA ends with this, once its writes are complete.
template <class Cta>
FERRY_DEVICE_FN void leave_gate(const Cta& cta, const Context& context) {
  cta.barrier();
  cta.for_each(1, [&](int) {
    if (!context.internode()) {
      // Pairs with the acquire in `Bar`, and publishes this CTA's writes to the peers.
      cta.fence();
      cta.accumulate_for_peers(context.control().gate.running, UINT64_MAX);
    } else if (cta.load_relaxed(context.report->masks.left_out) != 0) {
      // The others no longer wait for this rank's credit, and may have overwritten what it read.
      cta.store_unordered(context.report->masks.halted, 1);
    }
  });
}

// One thread's barring of a peer.
template <class Cta>
class Bar {
 public:
  FERRY_DEVICE_FN Bar(const Cta& cta, const Context& context, int peer)
      : cta_(cta), context_(context), peer_(peer) {}

  // Returns true once no CTA of the peer is running, or ever will in this term. Call it until then.
  FERRY_DEVICE_FN bool holds(MaskRecord record) {
    MaskGate& gate = gate_of(context_, peer_);
    if (since_ == 0) {
      since_ = cta_.now();
      cta_.store_relaxed(peer_, gate.least_term[context_.peer], record.term() + 1);
      cta_.sequential_fence();
    }
    if (cta_.acquire(gate.running) == 0) return true;
    const uint64_t waited = cta_.now() - since_;
    // A CTA that is killed never leaves the gate.
    if (waited > kLastWritesNs && cta_.acquire(context_.report->masks.ended[peer_]) != 0)
      return true;
    if (waited > patience_ns(context_.timeout_ns))
      halt(cta_, context_, {Fault::kStoppedInCall, peer_});
    return false;
  }

 private:
  // A GPU may run a process's kernel for a moment after its death. In this time the kernel ends its
  // send phase, or finds the bar in a wait.
  static constexpr uint64_t kLastWritesNs = 500'000'000;

  const Cta& cta_;
  const Context& context_;
  int peer_;
  uint64_t since_ = 0;
};

// One thread's wait for an epoch that has fallen short. It takes the place of `spin_until`.
template <class Cta>
class MaskedWait {
 public:
  FERRY_DEVICE_FN MaskedWait(const Cta& cta, const Context& context, uint64_t& epoch,
                             uint64_t value, int who)
      : cta_(cta),
        context_(context),
        state_(context.control().state),
        epoch_(epoch),
        value_(value),
        who_(who),
        other_(Awaited::of<Cta>(context, who)),
        kind_(kind_of_epoch()),
        bar_(cta, context, who) {}

  FERRY_DEVICE_FN bool run() {
    MaskRecord barred{kind_ == kOwn ? 0 : cta_.acquire(state_.masks.barred[other_.rank])};
    bool over = false;
    for (typename Cta::Waiter waiter(cta_); !over;) {
      // The epoch is read after the bar, so it is final.
      over = cta_.acquire(epoch_) >= value_ || (covers(barred) && pass_over());
      if (over || !waiter.pause()) continue;
      if (gives_up()) break;
      if (kind_ != kOwn && !covers(barred)) barred = try_to_bar();
    }
    if (deadline_ != 0 && kind_ != kOwn) cta_.store_unordered(report().awaited[other_.rank], 0);
    return over;
  }

 private:
  enum Kind : uint8_t { kOwn, kPost, kCredit, kOther };

  [[nodiscard]] FERRY_DEVICE_FN MaskReport& report() const { return context_.report->masks; }
  [[nodiscard]] FERRY_DEVICE_FN Mailbox& mailbox(int buffer) const {
    return *reinterpret_cast<Mailbox*>(context_.own_segment +
                                       context_.window.mailbox_offset(buffer));
  }
  // Its address tells, which spares the ordinary waits an argument.
  [[nodiscard]] FERRY_DEVICE_FN Kind kind_of_epoch() const {
    if (other_.rank == context_.rank) return kOwn;
    const auto buffer = static_cast<int>(value_ % context_.buffers);
    if (who_ < kMaxPeers) {
      Mailbox& own = mailbox(buffer);
      return &epoch_ == &own.posted[who_] ? kPost : &epoch_ == &own.credit[who_] ? kCredit : kOther;
    }
    const auto is = [&](NetSignal::Kind kind) {
      return &epoch_ == &NetHandle<Cta>(cta_, context_, buffer).epoch(who_ - kMaxPeers, {kind});
    };
    return is(NetSignal::kPosted) ? kPost : is(NetSignal::kCredit) ? kCredit : kOther;
  }
  // A round's epoch is far above its operation's number, which does no harm.
  [[nodiscard]] FERRY_DEVICE_FN uint64_t operation() const {
    return kind_ == kCredit ? value_ + context_.buffers : value_;
  }
  [[nodiscard]] FERRY_DEVICE_FN bool covers(MaskRecord record) const {
    return record.masked() && record.from() <= operation();
  }

  // Gives the rank's record once it is masked and barred.
  FERRY_DEVICE_FN MaskRecord try_to_bar() {
    // Pairs with the store in Masks::agree. Between nodes, it follows the proxy's last delivery.
    const MaskRecord record{cta_.acquire(report().masked[other_.rank])};
    cta_.store_unordered(report().awaited[other_.rank], operation());
    // A rank closes after all that it has sent, so its end is read before the epoch.
    if (cta_.acquire(report().ended[other_.rank]) != 0 && cta_.acquire(epoch_) < value_)
      cta_.store_unordered(report().missed[other_.rank], 1);
    if (!covers(record) || (who_ < kMaxPeers && !bar_.holds(record))) return {};
    // Pairs with the acquire in `run`, and passes on what the bar has acquired.
    cta_.release_to_ctas(state_.masks.barred[other_.rank], record.word);
    return record;
  }

  // Returns whether the operation can go on without the rank now.
  [[nodiscard]] FERRY_DEVICE_FN bool pass_over() const {
    if (kind_ == kCredit) return true;
    if (kind_ == kOther || !context_.maskable) {
      halt(cta_, context_, {Fault::kMasked, other_.rank});
      return false;
    }
    const auto buffer = static_cast<int>(value_ % context_.buffers);
    const int entry = who_ < kMaxPeers ? who_ : kNeighboursStandIn;
    uint64_t& written = state_.masks.written[buffer][entry];
    const uint64_t last = cta_.acquire(written);
    if (last >= value_) return true;
    Mailbox& own = mailbox(buffer);
    if (cta_.acquire(own.posted[context_.peer]) < value_ ||
        !cta_.claim(state_.masks.claimed[buffer][entry], value_)) {
      return false;
    }
    Header& header = own.header[entry];
    header = {.shape = own.header[context_.peer].shape,
              .capacity = -1,
              .small = 1,
              .host_waits = 1,
              .channels = kMaxChannels,
              .zero_copy = {-1, 0, kStandInRows}};
    // Nothing writes a barred peer's counts, so they stay zero.
    int32_t* counts = reinterpret_cast<int32_t*>(&own + 1) + ptrdiff_t{entry} * kMaxBins;
    for (int bin = 0; bin < (last == 0 ? kMaxBins : 0); ++bin) counts[bin] = 0;
    // Pairs with the acquire above in this rank's other CTAs, and publishes the stand-in.
    cta_.release_to_ctas(written, value_);
    return true;
  }

  // Looks for a reason to halt. The host keeps the time, so this deadline is only in case it fails.
  FERRY_DEVICE_FN bool gives_up() {
    Progress& progress = state_.progress;
    if (deadline_ == 0) deadline_ = cta_.now() + 2 * patience_ns(context_.timeout_ns);
    bool left_out = cta_.acquire(report().left_out) != 0;
    for (int p = 0; p < context_.peers; ++p) left_out |= barred_by(cta_, context_, p);
    // As in spin_until, the halt is read before the epoch. A rank that has closed is to be masked.
    const bool halted = cta_.acquire(*other_.halted) >= progress.generation &&
                        other_.halt_reason->code != Fault::kClosed &&
                        cta_.acquire(report().masked[other_.rank]) == 0;
    if (left_out) {
      halt(cta_, context_, {Fault::kLeftOut, context_.rank});
    } else if (cta_.acquire(epoch_) >= value_) {
      return false;
    } else if (halted) {
      halt(cta_, context_, *other_.halt_reason);
    } else if (cta_.load_relaxed(context_.report->abort) == progress.generation) {
      halt(cta_, context_, {Fault::kInterrupted, context_.rank, {}});
    } else if (cta_.now() > deadline_) {
      halt(cta_, context_, {Fault::kLate, other_.rank, {context_.rank}});
    }
    return cta_.load_relaxed(progress.halted) == progress.generation;
  }

  const Cta& cta_;
  const Context& context_;
  State& state_;
  uint64_t& epoch_;
  uint64_t value_;
  int who_;
  Awaited other_;
  Kind kind_;
  Bar<Cta> bar_;
  uint64_t deadline_ = 0;
};

}  // namespace ferry
