// Combine. A token's owner adds up its rows, and gets each by one of two ways:
//
//   lent     it reads the row where it lies: in its own input, or in a peer's heap
//   pushed   the peer writes it into a cell of the owner's window: in the send step if the owner's
//            batch is small, and otherwise in rounds
//
// In a grouped (`fast`) sum only one row may cross from each rank, so a peer that holds several of
// a token's rows adds them and pushes the partial sum, even if its input is in the heap. Whoever
// computes a partial sum does the same arithmetic, so the way never changes a bit.
#pragma once

#include "engine/kernels/combine/terms.h"
#include "engine/kernels/sync/rounds.h"

namespace ferry {

template <class Team>
class Combine {
  using Owner = CombineScratch::Owner;

 public:
  FERRY_SHARED Combine(Team& team, const Context& context, const CombineCall& call, Stage stage)
      : scratch_(Carver(team.scratch()), call, call.plan.ranks, call.plan.bins()),
        op_(team, context, *scratch_.common, scratch_.headers, stage),
        posted_(stage == Stage::kPosted),
        team_(team),
        context_(context),
        call_(call),
        plan_(call.plan),
        fixed_(*scratch_.fixed),
        me_(context.peer) {}

  FERRY_SHARED void run() const {
    // The barrier of the first wait covers these.
    team_.beside(2, plan_.ranks, [&](int p) { traffic().read_owner(p, op_.window(p)); });
    if (op_.has(kReceive)) traffic().read_bases();
    if (op_.has(kSend) && !posted_) {
      if (op_.begin()) send();
      op_.post(call_.row_bytes);
    }
    if (!op_.has(kReceive)) return;
    if (op_.agree([&] { team_.beside(1, plan_.ranks, [&](int p) { traffic().survey(p); }); }))
      receive();
    traffic().finish();
  }

 private:
  [[nodiscard]] FERRY_SHARED Traffic<Team> traffic() const { return {op_, call_, scratch_}; }

  // ---- The send step ----

  FERRY_SHARED void send() const {
    if (team_.index() == team_.count() - 1) write_combine_header(op_, call_, fixed_.stamp);
    if (!call_.pushes(call_.header)) return;
    int longest = 0;
    repeat(plan_.ranks, [&](int p) { longest = std::max(longest, op_.scratch.spans[p].count); });
    push(share(longest * plan_.ranks, team_.count(), team_.index()));
  }

  // ---- The receive step ----

  FERRY_SHARED void receive() const {
    if (traffic().small(plan_.tokens) || !traffic().in_rounds()) {
      add(share(plan_.tokens, team_.count(), team_.index()), op_.own_window(), 0);
    }
    if (traffic().in_rounds()) [[unlikely]]
      receive_in_rounds();
  }

  FERRY_SHARED void receive_in_rounds() const {
    const bool whole = traffic().takes_whole_window();
    const Rounds rounds(context_.window.share_bytes * (whole ? context_.slots : 1),
                        call_.cells * call_.cell(), context_.lanes,
                        kTableEntries / (plan_.topk + 2), traffic().summary().longest_bulk);
    const int lane = team_.index();
    if (lane >= rounds.lanes) return;
    const auto stage = [&](int p, int round) {
      return (whole ? op_.whole_window(p) : op_.window(p)) + rounds.offset(lane, round);
    };
    const auto tile = [&](int p, int round) {
      const int tokens = fixed_.owners[p].tokens;
      return rounds.span(traffic().small(tokens) ? 0 : tokens, lane, round);
    };
    run_rounds(
        op_, rounds,
        [&](int round) {
          if (!call_.pushes(call_.header)) return;
          team_.barrier();  // The send step, or a small batch's sum, may still be reading these.
          // A tile's tokens are among the next arrivals, as many as it has tokens.
          team_.each(plan_.ranks, [&](int p) {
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

  // ---- Entries, and tables of them for one team to work through ----

  FERRY_SHARED TaggedEntry pushed_entry(int position, int index) const {
    const Interleaved item(op_.scratch.spans, plan_.ranks, position);
    if (item.index < 0) return {{}, index, nullptr};
    Owner& owner = fixed_.owners[item.peer];
    const Arrival arrival = plan_.arrivals()[item.index];
    const Member member = plan_.members(item.index)[index];
    const bool due = arrival.token >= owner.due.begin && arrival.token < owner.due.end();
    if (due && index == 0) team_.add(&owner.taken, 1);
    return traffic().pushed_entry(item.peer, owner.cells, arrival, member, index);
  }

  FERRY_SHARED void push(Span positions) const {
    push_to_cells(op_, call_, scratch_, positions,
                  [&](int position, int index) { return pushed_entry(position, index); });
  }

  FERRY_SHARED void add(Span tokens, std::byte* cells, int first_token) const {
    add_to_output(op_, call_, scratch_, tokens, [&](int token, int slot) {
      return traffic().added_entry(token, slot, call_.route(token, slot), cells, first_token, true);
    });
  }

  CombineScratch scratch_;
  Operation<Team> op_;
  bool posted_;
  Team& team_;
  const Context& context_;
  const CombineCall& call_;
  const Plan& plan_;
  CombineScratch::Fixed& fixed_;
  int me_;
};

}  // namespace ferry
