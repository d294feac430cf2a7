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
//   1. All CTAs push the rows whose owners have small batches, and take the snapshot if the call
//      has one. The highest CTA writes the header, and the last to arrive posts.
// Receive phase:
//   2. Every CTA waits for the posts, and finds the peers' zero-copy inputs from their headers.
//   3. If this rank's batch is small, or no rank pushes, all CTAs add up its tokens at once.
//   4. If any batch is large and any rank pushes, each channel goes through rounds
//      (sync/rounds.h). In each it pushes one tile of the large batches while it adds another.
//   5. The last CTA to arrive gives credit. In a release phase, which a zero-copy input needs, it
//      waits for the peers' credits.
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
    op_.count_slow(call_.missed);
    // The barrier that ends the first wait makes these visible to all threads.
    cta_.for_each_on(kOwnerWarps, plan_.ranks,
                     [&](int p) { terms().read_owner(p, op_.share_of(p)); });
    if (op_.has(kReceive)) terms().read_bases();
    if (op_.has(kSend) && !posted_) {
      if (op_.begin()) send();
      op_.post(call_.row_bytes, false, op_.enters_with_post(call_));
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
    take_snapshot(cta_, call_);
    if (!call_.pushes(call_.header)) return;
    int longest = 0;
    repeat(plan_.ranks, [&](int p) { longest = std::max(longest, op_.scratch.spans[p].count); });
    push_to_cells(op_, call_, scratch_, split(longest * plan_.ranks, cta_.count(), cta_.index()),
                  [&](int position, int index) { return pushed_entry(position, index); });
  }

  // ---- The receive phase ----

  FERRY_DEVICE_FN void receive() const {
    if (terms().in_rounds() && cta_.index() == 0 && !op_.enters_with_post(call_))
      op_.enter([](int /*peer*/) {});
    if (terms().small(plan_.tokens) || !terms().in_rounds()) {
      add_to_output(
          op_, call_, scratch_, split(plan_.tokens, cta_.count(), cta_.index()),
          [&](int token, int slot) { return added_entry(token, slot, op_.own_share(), 0); });
    }
    if (terms().in_rounds()) [[unlikely]]
      receive_in_rounds();
  }

  FERRY_DEVICE_FN void receive_in_rounds() const {
    const int channel = cta_.index();
    // A tile's sums take at most half of the tables.
    const Rounds rounds({context_.window.staging_bytes, call_.cells * call_.cell(),
                         terms().summary().channels(), kTableEntries / 2 / (plan_.topk + 2)},
                        terms().summary().longest_large, channel);
    if (channel >= rounds.channels || !op_.await_entered()) return;
    run_overlapped_rounds(op_, rounds, [&](int round, auto signal) {
      const bool pushing = round < rounds.count && call_.pushes(call_.header);
      if (pushing) find_arrivals(rounds, round);
      const Span tokens = round >= 2 ? tile(rounds, me_, round - 2) : Span{0, 0};
      std::byte* cells = stage(rounds, me_, std::max(round - 2, 0));
      GatherJobs sums = list_sums(cta_, call_, scratch_, tokens, [&](int token, int slot) {
        return added_entry(token, slot, cells, tokens.begin);
      });

      // The sums and the signals go with the first of the pushes, if those need several lists.
      const int first = tokens.count * terms().fanin();
      const int positions = pushing ? rounds.tile * plan_.ranks : 0;
      const int most = small_quotient(kTableEntries - first, plan_.width());
      for (int done = 0; done == 0 || done < positions; done += most, sums.count = 0) {
        const GatherJobs pushes =
            list_pushes(cta_, call_, scratch_, {done, std::min(most, positions - done)}, first,
                        [&](int position, int index) { return pushed_entry(position, index); });
        cta_.barrier();
        prepare_sums(op_, call_, scratch_, sums, tokens.begin);
        gather_to_cells(op_, call_, scratch_, pushes, [&] {
          cta_.gather_both(pushes, sums, done == 0 ? plan_.ranks : 0, signal);
        });
      }
    });
  }

  [[nodiscard]] FERRY_DEVICE_FN std::byte* stage(const Rounds& rounds, int p, int round) const {
    return op_.staging(p) + rounds.offset(cta_.index(), round);
  }
  [[nodiscard]] FERRY_DEVICE_FN Span tile(const Rounds& rounds, int p, int round) const {
    const int tokens = fixed_.owners[p].tokens;
    return rounds.span(terms().small(tokens) ? 0 : tokens, cta_.index(), round);
  }

  // A token has at most one arrival, so those of a tile are among the next `due.count`.
  FERRY_DEVICE_FN void find_arrivals(const Rounds& rounds, int round) const {
    cta_.for_each_sync(plan_.ranks, [&](int p) {
      Owner& owner = fixed_.owners[p];
      Span& arrivals = op_.scratch.spans[p];
      owner.cells = stage(rounds, p, round);
      owner.due = tile(rounds, p, round);
      arrivals.begin =
          round == 0 ? plan_.first_arrival_from(p, owner.due.begin) : arrivals.begin + owner.taken;
      arrivals.count = p == me_ ? 0 : std::min(owner.end_arrival - arrivals.begin, owner.due.count);
      owner.taken = 0;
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

  FERRY_DEVICE_FN TaggedEntry added_entry(int token, int slot, std::byte* cells,
                                          int first_token) const {
    return terms().added_entry(token, slot, call_.route(token, slot), cells, first_token, true);
  }

  Operation<Cta> op_;
  bool posted_;
  Cta& cta_;
};

}  // namespace ferry
