// The slow paths of the protocol: waiting with a deadline, halting, and finding which rank to
// blame.
#pragma once

#include "engine/kernels/sync/net_handle.h"

namespace ferry {

template <class Cta>
FERRY_DEVICE_COLD void halt(const Cta cta, const Context& context, const Fault& fault) {
  Progress& progress = context.control().state.progress;
  // The first reason stands. Only the last CTA to arrive reads it, having acquired this write.
  if (!cta.claim(progress.halted, progress.generation)) return;
  progress.fault = fault;
  if (fault.op == 0) progress.fault.op = context.op;
}

// Tells the peers, the host and the proxy that this rank has halted. No CTA moves a row after this.
template <class Cta>
FERRY_DEVICE_COLD void announce_halt(const Cta cta, const Context& context) {
  Progress& progress = context.control().state.progress;
  if (cta.all_of_sync(1, [&](int) { return progress.announced == progress.generation; })) return;
  // The others go on without a rank that is left out, so only its own host hears of that.
  const bool left_out = progress.fault.code == Fault::kLeftOut;
  cta.for_each_sync(left_out ? 0 : context.peers, [&](int p) {
    Control& control = *reinterpret_cast<Control*>(context.segment[p]);
    control.halt_reason[context.peer] = progress.fault;
    // Pairs with the peer's acquire in spin_until, Operation::reject or check_zero_copy_peers, and
    // publishes the reason.
    cta.release(p, control.halted[context.peer], progress.generation);
    // Later kernels may overwrite a zero-copy input. This pairs with the fence in
    // check_zero_copy_peers: a peer that has read such bytes also sees the halt.
    cta.fence();
  });
  cta.for_each_sync(1, [&](int) {
    progress.announced = progress.generation;
    if (left_out) return cta.release(context.peer, context.report->masks.halted, 1);
    context.report->fault = progress.fault;
    // Pairs with the loads in Sequencer::stuck and in the proxy, and publishes the fault.
    cta.release(context.peer, context.report->halted, progress.generation);
    cta.wake_proxy();
  });
}

// Between nodes, a rank may be waiting for one that is itself waiting. Each step further from the
// cause of a delay has a longer timeout, so that the first rank to give up is one that knows the
// culprit.
enum class TimeoutTier : uint8_t { kDirect, kOneStep, kTwoSteps, kThreeSteps };

FERRY_DEVICE_FN uint64_t nanoseconds(TimeoutTier tier, uint64_t timeout) {
  return timeout + static_cast<int>(tier) * (timeout / 4 + 500'000'000);
}

// What a wait knows of the rank that it waits for. `who` is a peer's number, or neighbour(index).
struct Awaited {
  int rank;
  uint64_t* halted;
  const Fault* halt_reason;

  static constexpr int neighbour(int index) { return kMaxPeers + index; }

  template <class Cta>
  static FERRY_DEVICE_FN Awaited of(const Context& context, int who) {
    if (who < kMaxPeers) {
      Control& control = context.control();
      return {context.rank_of(who), &control.halted[who], &control.halt_reason[who]};
    }
    HaltNotice& halt_notice = NetHandle<Cta>::halt_notice(context, who - kMaxPeers);
    return {context.net.map->neighbour[who - kMaxPeers], &halt_notice.halted,
            &halt_notice.halt_reason};
  }
};

// Spins until `epoch` reaches `value`. Now and then it looks for a reason to give up.
template <class Cta>
FERRY_DEVICE_FN bool spin_until(const Cta cta, const Context& context, uint64_t& epoch,
                                uint64_t value, int who, TimeoutTier tier) {
  Progress& progress = context.control().state.progress;
  uint64_t deadline = 0;
  for (typename Cta::Waiter waiter(cta);;) {
    if (!waiter.pause()) {
      if (cta.acquire(epoch) >= value) return true;
      continue;
    }
    // These are read before the epoch. A rank releases all that it ever will before it announces a
    // halt, so a halt with the epoch still short means that the epoch will never come.
    const Awaited other = Awaited::of<Cta>(context, who);
    const auto lost = static_cast<int64_t>(cta.acquire(context.report->lost));
    const bool halted = cta.acquire(*other.halted) >= progress.generation;
    if (cta.acquire(epoch) >= value) return true;
    if (cta.load_relaxed(progress.halted) == progress.generation) return false;
    if (deadline == 0) deadline = cta.now() + nanoseconds(tier, context.timeout_ns);
    // A lost rank comes first, because other ranks close or halt as a result of it.
    if (lost != 0) {
      halt(cta, context, {Fault::kLost, lost - 1});
    } else if (halted) {
      halt(cta, context, *other.halt_reason);
    } else if (cta.load_relaxed(context.report->abort) == progress.generation) {
      halt(cta, context, {Fault::kInterrupted, context.rank, {}});
    } else if (cta.now() > deadline) {
      halt(cta, context, {Fault::kLate, other.rank, {context.rank}});
    } else {
      continue;
    }
    return false;
  }
}

// Blames the first rank that differs from the commonest value of a field, if one does.
FERRY_DEVICE_FN Fault find_mismatch(const Header* headers, int ranks, int field) {
  int usual = 0;
  for (int p = 0, most = 0; p < ranks && 2 * most < ranks; ++p) {
    int alike = 0;
    for (int q = 0; q < ranks; ++q) {
      alike += headers[q].shape.field[field] == headers[p].shape.field[field] ? 1 : 0;
    }
    if (alike > most) {
      most = alike;
      usual = p;
    }
  }
  const int64_t expected = headers[usual].shape.field[field];
  for (int p = 0; p < ranks; ++p) {
    const int64_t value = headers[p].shape.field[field];
    if (value != expected) return {Fault::kMismatch, p, {field, value, usual, expected}};
  }
  return {};
}

// Explains headers that do not match. It depends on the headers alone, so every CTA of every rank
// finds the same fault.
template <class Cta>
FERRY_DEVICE_COLD void find_fault(const Cta cta, const Context& context, const Header* headers,
                                  uint64_t sequence, Fault& fault) {
  const int ranks = context.ranks;
  fault = find_mismatch(headers, ranks, Shape::kOp);
  if (fault.code != Fault::kNone) {
    const auto [field, op, other, expected] = fault.value;
    fault = {Fault::kOutOfStep, fault.rank, {op, other, expected, static_cast<int64_t>(sequence)}};
    State& state = context.control().state;
    if (!cta.claim(state.ops_listed, sequence)) return;
    for (int p = 0; p < ranks; ++p) {
      context.report->ops[p] = static_cast<uint8_t>(headers[p].shape.field[Shape::kOp]);
    }
    // Pairs with the host's load in ops/fault_text.cpp, and publishes `ops`.
    cta.release(context.peer, context.report->ops_listed, sequence);
  }
  // The header that stands in for a masked rank's has no plan, so it agrees with any.
  int overflowed = 0;
  int planned = 0;
  for (int p = 0; p < ranks; ++p) {
    overflowed += headers[p].fault.code == Fault::kOverflowed ? 1 : 0;
    planned += headers[p].zero_copy.rows != kStandInRows ? 1 : 0;
  }
  for (int p = 0; p < ranks && fault.code == Fault::kNone; ++p) {
    fault = headers[p].fault;
    // Unless every rank has such a plan, the ranks have passed different ones.
    if (fault.code == Fault::kOverflowed)
      fault.code = overflowed == planned ? Fault::kNone : Fault::kDeadPlan;
    if (headers[p].tokens < 0 || headers[p].tokens > kMaxTokens) {
      fault = {Fault::kOutOfBounds, p, {headers[p].tokens, kMaxTokens}};
    }
  }
  for (int field = 0; field < Shape::kFields && fault.code == Fault::kNone; ++field) {
    fault = find_mismatch(headers, ranks, field);
  }
  if (fault.code == Fault::kNone && overflowed == planned) fault.code = Fault::kOverflowed;
}

}  // namespace ferry
