// Combine on one node, for any batch. A token's owner adds up its rows, and gets each by one of two
// paths:
//
//   zero-copy   it reads the row where it lies: in its own input, or in a peer's heap
//   pushed      the peer writes the row into a cell of the owner's window
//
// In a grouped (`fast`) sum only one row may cross from each rank, so a peer that holds several of
// a token's rows adds them and pushes the partial sum, even if its input is in the heap. Whichever
// rank computes a partial sum does the same arithmetic, so the path never changes a bit.
//
// Send phase:
//   1. All CTAs push the rows whose owners have small batches. The highest CTA writes the header,
//      and the last to arrive posts.
// Receive phase:
//   2. Every CTA waits for the posts, and finds the peers' zero-copy inputs from their headers.
//   3. If this rank's batch is small, or no rank pushes, all CTAs add up its tokens at once.
//   4. If any batch is large and any rank pushes, each channel pushes and adds the large batches in
//      rounds (sync/rounds.h).
//   5. The last CTA to arrive gives credit. It waits for the peers' credits if the rounds took the
//      whole window, or in a release phase, which a zero-copy input needs.
//
// All of a CTA's warps push and add rows (reduce.h), from lists whose entries terms.h makes.
#pragma once

#include "engine/kernels/combine/terms.h"
#include "engine/kernels/sync/rounds.h"

namespace ferry {

template <class Cta>
class IntranodeCombine : CombineBase {
  using Owner = CombineScratch::Owner;

  static constexpr FirstWarp kOwnerWarps{12};   // Read each owner's entry of the plan.
  static constexpr FirstWarp kHeaderWarps{14};  // Find each peer's input from its header.

 public:
  FERRY_DEVICE_FN IntranodeCombine(Cta& cta, const Context& context, const CombineCall& call,
                                   Handover handover)
      : CombineBase(context, call, cta.scratch(), call.plan.ranks, call.plan.bins()),
        op_(cta, context, *scratch_.common, scratch_.headers, handover),
        posted_(handover == Handover::kPosted),
        cta_(cta) {}

  FERRY_DEVICE_FN void run() const {
    // The barrier that ends the first wait makes these visible to all threads.
    cta_.for_each_on(kOwnerWarps, plan_.ranks,
                     [&](int p) { terms().read_owner(p, op_.share_of(p)); });
    if (op_.has(kReceive)) terms().read_bases();
    if (op_.has(kSend) && !posted_) {
      if (op_.begin()) send();
      op_.post(call_.row_bytes);
    }
    if (!op_.has(kReceive)) return;
    if (op_.agree([&] {
          cta_.for_each_on(kHeaderWarps, plan_.ranks, [&](int p) { terms().read_header(p); });
        }))
      receive();
    terms().finish();
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN Terms<Cta> terms() const { return {op_, *this}; }

  // ---- The send phase ----

  FERRY_DEVICE_FN void send() const {
    if (cta_.index() == cta_.count() - 1) write_combine_header(op_, call_, fixed_.plan_id);
    if (!call_.pushes(call_.header)) return;
    int longest = 0;
    repeat(plan_.ranks, [&](int p) { longest = std::max(longest, op_.scratch.spans[p].count); });
    push(split(longest * plan_.ranks, cta_.count(), cta_.index()));
  }

  // ---- The receive phase ----

  FERRY_DEVICE_FN void receive() const {
    if (terms().small(plan_.tokens) || !terms().in_rounds()) {
      add(split(plan_.tokens, cta_.count(), cta_.index()), op_.own_share(), 0);
    }
    if (terms().in_rounds()) [[unlikely]]
      receive_in_rounds();
  }

  FERRY_DEVICE_FN void receive_in_rounds() const {
    const bool whole = terms().takes_whole_window();
    const Rounds rounds(context_.window.share_bytes * (whole ? context_.buffers : 1),
                        call_.cells * call_.cell(), context_.channels,
                        kTableEntries / (plan_.topk + 2), terms().summary().longest_large);
    const int channel = cta_.index();
    if (channel >= rounds.channels) return;
    const auto stage = [&](int p, int round) {
      return (whole ? op_.window(p) : op_.share_of(p)) + rounds.offset(channel, round);
    };
    const auto tile = [&](int p, int round) {
      const int tokens = fixed_.owners[p].tokens;
      return rounds.span(terms().small(tokens) ? 0 : tokens, channel, round);
    };
    run_rounds(
        op_, rounds,
        [&](int round) {
          if (!call_.pushes(call_.header)) return;
          // The send phase, or a small batch's sums, may still be reading the owners.
          cta_.barrier();
          // A token has at most one arrival, so those of a tile are among the next `due.count`.
          cta_.for_each_sync(plan_.ranks, [&](int p) {
            Owner& owner = fixed_.owners[p];
            Span& arrivals = op_.scratch.spans[p];
            owner.cells = stage(p, round);
            owner.due = tile(p, round);
            arrivals.begin = round == 0 ? plan_.first_arrival_from(p, owner.due.begin)
                                        : arrivals.begin + owner.taken;
            arrivals.count =
                p == me_ ? 0 : std::min(owner.end_arrival - arrivals.begin, owner.due.count);
            owner.taken = 0;
          });
          push({0, rounds.tile * plan_.ranks});
        },
        [&](int round) {
          const Span tokens = tile(me_, round);
          add(tokens, stage(me_, round), tokens.begin);
        });
  }

  // ---- Building and running the lists ----

  FERRY_DEVICE_FN TaggedEntry pushed_entry(int position, int index) const {
    const Interleaved item(op_.scratch.spans, plan_.ranks, position);
    if (item.index < 0) return {{}, index, nullptr};
    Owner& owner = fixed_.owners[item.peer];
    const Arrival arrival = plan_.arrivals()[item.index];
    const LocalSlot local_slot = plan_.local_slots(item.index)[index];
    const bool due = arrival.token >= owner.due.begin && arrival.token < owner.due.end();
    if (due && index == 0) cta_.add(&owner.taken, 1);
    return terms().pushed_entry(item.peer, owner.cells, arrival, local_slot, index);
  }

  FERRY_DEVICE_FN void push(Span positions) const {
    push_to_cells(op_, call_, scratch_, positions,
                  [&](int position, int index) { return pushed_entry(position, index); });
  }

  FERRY_DEVICE_FN void add(Span tokens, std::byte* cells, int first_token) const {
    add_to_output(op_, call_, scratch_, tokens, [&](int token, int slot) {
      return terms().added_entry(token, slot, call_.route(token, slot), cells, first_token, true);
    });
  }

  Operation<Cta> op_;
  bool posted_;
  Cta& cta_;
};

}  // namespace ferry
