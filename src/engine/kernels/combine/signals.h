// The send phase of a combine whose input is still being written. The producer, normally a GEMM on
// another stream, raises a counter for each block of rows. This is a kernel of its own, so that
// other combines pay nothing for it. Peers cannot tell it from their own send phase, and the
// ordinary receive phase follows it.
//
//   1. The CTAs take the arrivals in turn, and each notes which blocks hold its rows.
//   2. A CTA polls the counters of all those blocks at once, so they may be raised in any order.
//   3. When some have been, it pushes the rows that were waiting for them, and goes back to step 2.
//   4. The last CTA to have pushed all its rows posts.
//
// Where the rows cannot leave block by block (ops/combine.cpp), a launch runs only steps 1 and 2,
// and an ordinary combine follows it.
//
// Ordering. The producer completes its writes to a block, its bulk stores included, and then raises
// the counter with a release. One thread acquires that in `poll`, whose barrier puts every thread's
// loads of the rows after it. Those are ordinary coherent loads: `gather` has no bulk copy, which
// would need a proxy fence, and no prefetch. A CTA waits for the rows that it does not push, too.
// So every row has been acquired before the post, after which a peer may read a zero-copy input,
// and before the launch ends, after which the receive phase reads the rest.
//
// Progress. No CTA calls pdl_trigger before it has all its signals, so no later launch can start
// early and take the SMs that the producer still needs.
#pragma once

#include "engine/kernels/combine/terms.h"
#include "engine/protocol/signal_args.h"

namespace ferry {

// Follows the signals of one CTA's arrivals.
template <class Cta>
class SignalWatch {
  using Block = SignalScratch::Block;

  // No producer wakes a CPU's thread, so it sleeps only this long between two looks.
  static constexpr uint64_t kPollNs = 50'000;

 public:
  FERRY_DEVICE_FN SignalWatch(const Cta& cta, const Context& context, const SignalledCall& call)
      : cta_(cta),
        context_(context),
        plan_(call.plan),
        signals_(call.signals),
        scratch_(BumpAllocator(cta.scratch()), context, call),
        // The peers are waiting for this rank with the whole timeout. It has to give up first, or
        // they would only learn that it is late.
        deadline_(cta.now() + context.timeout_ns / 2) {
    const int all = std::clamp(plan_.arrivals_from(0, plan_.ranks).count, 0, plan_.arrival_room);
    arrivals_ = split(all, cta.count(), cta.index()).count;
  }

  // Calls on_fresh() whenever more blocks have become ready, until all have. If this rank must halt
  // instead, one thread calls fail(fault).
  template <class OnFresh, class Fail>
  FERRY_DEVICE_FN void run(OnFresh on_fresh, Fail fail) const {
    if (!cta_.all_of_sync(1, [&](int) { return !halted(); })) return give_up(fail);
    note_blocks();
    while (any_awaited()) {
      if (!await_some()) return give_up(fail);
      on_fresh();
      cta_.barrier();
    }
  }

  // Calls use(arrivals, n) with lists of the arrivals that have a row in a fresh block. With
  // `whole`, an arrival is listed only once, when the last of its rows is ready.
  template <class Use>
  FERRY_DEVICE_FN void list_due(bool whole, Use use) const {
    SignalScratch::Fixed& fixed = *scratch_.fixed;
    in_pieces({0, arrivals_}, kTableEntries, [&](Span piece) {
      cta_.for_each_sync(1, [&](int) { fixed.listed = 0; });
      cta_.for_each_sync(piece.count, [&](int i) {
        bool fresh = false;
        bool awaited = false;
        each_position(piece.begin + i, [&](int position) {
          fresh = fresh || scratch_.blocks[position] == Block::kFresh;
          awaited = awaited || scratch_.blocks[position] == Block::kAwaited;
        });
        if (fresh && !(whole && awaited))
          fixed.due[cta_.add(&fixed.listed, 1)] = arrival_at(piece.begin + i);
      });
      use(fixed.due, fixed.listed);
      cta_.barrier();
    });
  }
  [[nodiscard]] FERRY_DEVICE_FN bool is_fresh(int row) const {
    return scratch_.blocks[signals_.position_of(row)] == Block::kFresh;
  }

 private:
  // Taking them in turn gives every CTA a share of each block.
  [[nodiscard]] FERRY_DEVICE_FN int arrival_at(int i) const {
    return i * cta_.count() + cta_.index();
  }
  // Calls f with the block of each row of this CTA's i-th arrival.
  template <class F>
  FERRY_DEVICE_FN void each_position(int i, F f) const {
    const int arrival = arrival_at(i);
    const int rows = std::min<int>(plan_.arrivals()[arrival].local_slots, plan_.width());
    for (int k = 0; k < rows; ++k) f(signals_.position_of(plan_.local_slots(arrival)[k].row));
  }

  FERRY_DEVICE_FN void note_blocks() const {
    cta_.for_each(1, [&](int) { scratch_.fixed->end = 0; });
    cta_.for_each_sync(signals_.count(), [&](int i) { scratch_.blocks[i] = Block::kUnused; });
    cta_.for_each_sync(arrivals_, [&](int i) {
      each_position(i, [&](int position) {
        scratch_.blocks[position] = Block::kAwaited;  // Threads that race here store the same byte.
        cta_.max(&scratch_.fixed->end, position + 1);
      });
    });
  }

  // This also ends the pass of the fresh blocks.
  [[nodiscard]] FERRY_DEVICE_FN bool any_awaited() const {
    return !cta_.all_of_sync(scratch_.fixed->end, [&](int i) {
      if (scratch_.blocks[i] == Block::kFresh) scratch_.blocks[i] = Block::kDone;
      return scratch_.blocks[i] != Block::kAwaited;
    });
  }

  // Returns whether any block has become fresh.
  [[nodiscard]] FERRY_DEVICE_FN bool poll() const {
    return !cta_.all_of_sync(scratch_.fixed->end, [&](int i) {
      if (scratch_.blocks[i] != Block::kAwaited) return true;
      // Pairs with the producer's release of the counter, and protects the block's rows.
      if (cta_.acquire_counter(signals_.counter_at(i)) < signals_.threshold) return true;
      scratch_.blocks[i] = Block::kFresh;
      return false;
    });
  }

  // A last poll follows any reason to give up, in case this thread has been stopped for long.
  [[nodiscard]] FERRY_DEVICE_FN bool await_some() const {
    bool go_on = true;
    for (typename Cta::Waiter waiter(cta_); !poll();) {
      if (!go_on) return false;
      if (!waiter.pause(kPollNs)) continue;
      go_on = cta_.all_of_sync(
          1, [&](int) { return !halted() && !aborted() && cta_.now() <= deadline_; });
    }
    return true;
  }

  template <class Fail>
  FERRY_DEVICE_FN void give_up(Fail fail) const {
    cta_.for_each_sync(1, [&](int) {
      // If this rank has halted already, its first reason stands.
      if (halted() || aborted()) return fail({Fault::kInterrupted, context_.rank});
      int i = 0;
      while (scratch_.blocks[i] != Block::kAwaited) ++i;
      const int expert = plan_.layout == FERRY_LAYOUT_MASKED ? signals_.group_at(i) : -1;
      const int seen = cta_.acquire_counter(signals_.counter_at(i));
      fail({Fault::kNoSignal,
            context_.rank,
            {expert, signals_.block_at(i), seen, signals_.threshold}});
    });
  }

  [[nodiscard]] FERRY_DEVICE_FN bool halted() const {
    Progress& progress = context_.control().state.progress;
    return cta_.load_relaxed(progress.halted) == progress.generation;
  }
  [[nodiscard]] FERRY_DEVICE_FN bool aborted() const {
    return cta_.load_relaxed(context_.report->abort) ==
           context_.control().state.progress.generation;
  }

  const Cta& cta_;
  const Context& context_;
  const Plan& plan_;
  const Signals& signals_;
  const SignalScratch scratch_;
  const uint64_t deadline_;
  int arrivals_;  // How many this CTA has.
};

template <class Cta>
class SignalledSend : CombineBase {
 public:
  FERRY_DEVICE_FN SignalledSend(Cta& cta, const Context& context, const SignalledCall& call)
      : CombineBase(context, call, cta.scratch(), call.plan.ranks, call.plan.bins()),
        op_(cta, context, *scratch_.common, scratch_.headers),
        watch_(cta, context, call),
        cta_(cta) {}

  FERRY_DEVICE_FN void run() const {
    // The barrier that ends the first wait makes these visible to all threads.
    cta_.for_each(plan_.ranks, [&](int p) { terms().read_owner(p, op_.share_of(p)); });
    if (op_.begin()) {
      if (cta_.index() == cta_.count() - 1) write_combine_header(op_, call_, fixed_.plan_id);
      watch_.run([&] { push_fresh_rows(); }, [&](const Fault& fault) { op_.fail(fault); });
    }
    op_.post(call_.row_bytes);
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN Terms<Cta> terms() const { return {op_, *this}; }

  // A partial sum needs all of an arrival's rows. Otherwise each row goes with its own block.
  FERRY_DEVICE_FN void push_fresh_rows() const {
    watch_.list_due(/*whole=*/call_.grouped, [&](const int32_t* due, int count) {
      push_to_cells(op_, call_, scratch_, {0, count},
                    [&](int position, int index) { return pushed_entry(due[position], index); });
    });
  }

  FERRY_DEVICE_FN TaggedEntry pushed_entry(int position, int index) const {
    const Arrival arrival = plan_.arrivals()[position];
    const LocalSlot local_slot = plan_.local_slots(position)[index];
    if (index >= arrival.local_slots || !(call_.grouped || watch_.is_fresh(local_slot.row)))
      return {{}, index, nullptr};
    int owner = 0;
    repeat(plan_.ranks, [&](int p) { owner += position >= fixed_.owners[p].end_arrival ? 1 : 0; });
    // The rows of a large batch, and normally this rank's own, stay for the receive phase.
    if (owner == plan_.ranks || op_.scratch.spans[owner].count == 0) return {{}, index, nullptr};
    return terms().pushed_entry(owner, fixed_.owners[owner].cells, arrival, local_slot, index);
  }

  Operation<Cta> op_;
  SignalWatch<Cta> watch_;
  Cta& cta_;
};

// A launch that only waits leaves a halt for the combine behind it to find and announce.
template <bool kInternode, CtaBackEnd Cta>
FERRY_DEVICE_FN void run_phases(Cta& cta, const Context& context, const SignalledCall& call) {
  if ((context.phases & kSend) != 0) return SignalledSend<Cta>(cta, context, call).run();
  SignalWatch<Cta>(cta, context, call)
      .run([] {}, [&](const Fault& fault) { halt(cta, context, fault); });
}

}  // namespace ferry
