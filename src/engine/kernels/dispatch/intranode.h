// Dispatch. Each token's row crosses to a rank once, by one of three ways:
//
//   small    its owner pushes it into that rank's window at once, before any count is known
//   direct   its owner writes it to its final address in that rank's heap
//   staged   its owner publishes it in its own window, and that rank pulls it
//
// Then that rank collects: from the token's routes it fills in its plan, and copies the row to
// wherever it is still missing. The owner's batch decides between the first way and the others, and
// the receiver's heap between those, so one dispatch may use all three.
#pragma once

#include "engine/kernels/dispatch/epilogue.h"
#include "engine/kernels/dispatch/offsets.h"
#include "engine/kernels/dispatch/planner.h"

namespace ferry {

template <class Team>
class Dispatch {
 public:
  FERRY_SHARED Dispatch(Team& team, const Context& context, const DispatchCall& call, Stage stage)
      : scratch_(Carver(team.scratch()), call, call.plan.ranks, call.plan.ranks),
        op_(team, context, *scratch_.common, scratch_.headers, stage),
        posted_(stage == Stage::kPosted),
        team_(team),
        context_(context),
        call_(call),
        plan_(call.plan) {}

  FERRY_SHARED void run() const {
    bool counting = op_.has(kCount);
    if (op_.has(kSend) && !posted_) {
      send();
      counting = op_.post(call_.format.total_bytes()) && counting;
    }
    if (!counting && !op_.has(kReceive)) return;
    const bool agreed = Tally<Team>(op_, call_, scratch_).run([&] { survey(); });
    if (counting) {
      agreed ? outcome().report_rows() : op_.finish();
      return op_.answer();
    }
    if (agreed) receive();
    outcome().finish(delivery());
  }

 private:
  [[nodiscard]] FERRY_SHARED Delivery<Team> delivery() const {
    return {op_, call_, plan_, scratch_};
  }
  [[nodiscard]] FERRY_SHARED Outcome<Team> outcome() const { return {op_, call_, scratch_}; }
  [[nodiscard]] FERRY_SHARED Planner<Team> planner() const { return {op_, call_, scratch_}; }
  [[nodiscard]] FERRY_SHARED const Summary& summary() const { return op_.scratch.summary; }

  // ---- The send step ----

  // Each planner takes a part of the tokens. The last comes to know all the counts, and posts them.
  [[nodiscard]] FERRY_SHARED int planners() const {
    if (call_.header.small != 0) return call_.planners_among(team_.count());
    const int tiles = call_.replay ? 1 : quotient(plan_.tokens, planner().tile()) + 1;
    return std::min({team_.count(), tiles, int{kMaxPlanners}});
  }

  // A small batch's rows need no count, so the other teams push them meanwhile.
  FERRY_SHARED void send() const {
    const int planning = planners();
    const bool small = call_.header.small != 0;
    if (small) delivery().prepare_push([&](int p) { return region(p, context_.peer); });
    if (team_.index() < planning && !plan(planning)) return;
    const int first_pusher = team_.count() > 1 ? planning : 0;
    if (small && team_.index() >= first_pusher) {
      push(share(plan_.tokens, team_.count() - first_pusher, team_.index() - first_pusher));
    }
  }

  FERRY_SHARED bool plan(int teams) const {
    const bool small = call_.header.small != 0;
    const Span tokens = share(plan_.tokens, teams, team_.index());
    const Span seen = small ? Span{0, tokens.end()} : tokens;
    const int64_t stamp = planner().stamp();
    if (!call_.replay) planner().prepare(seen);
    if (!op_.begin()) return false;

    if (!call_.replay) {
      planner().plan(seen, tokens.begin, [&](int slot, PackedRoute route) {
        if (small) delivery().push_route(slot, route);
      });
      if (!small && teams > 1 && !planner().follow_earlier_teams(tokens)) return false;
    } else if (small && stamp != 0) {
      team_.spread(tokens.count * plan_.topk, [&](int i) {
        delivery().push_route(tokens.begin * plan_.topk + i, plan_.routes(tokens.begin)[i]);
      });
    }
    if (team_.index() == teams - 1) post_counts(stamp);
    return true;
  }

  FERRY_SHARED void push(Span tokens) const {
    const bool indirect = planner().indirect();
    in_pieces(tokens, Delivery<Team>::table_rows(plan_.ranks), [&](Span piece) {
      if (op_.failed()) return;
      if (call_.replay || indirect) [[unlikely]] {
        delivery().aim(piece, [&](int token, int slot) {
          return call_.replay ? plan_.routes(token)[slot].place()
                              : planner().place_of(token, slot, true);
        });
      } else {
        delivery().aim(piece,
                       [&](int token, int slot) { return planner().place_of(token, slot, false); });
      }
      if (op_.begin()) delivery().push_rows(piece);
    });
  }

  FERRY_SHARED void post_counts(int64_t stamp) const {
    const int me = context_.peer;
    planner().conclude(stamp, [&](int bin, int32_t count) {
      const int rank = bin - plan_.places();
      if (rank >= 0 && rank != me && call_.header.small != 0) op_.scratch.moved[0][rank] = count;
      repeat(plan_.ranks, [&](int p) { op_.counts(p, me)[bin] = count; });
    });
  }

  // ---- The receive step ----

  // Finds out which ranks' batches are small, and where they lie.
  FERRY_SHARED void survey() const {
    team_.beside(2, plan_.ranks, [&](int p) {
      const Header& header = op_.inbox().header[p];
      const bool small = header.small != 0;
      const int tokens = static_cast<int>(header.tokens & kMaxTokens);
      Summary& found = op_.scratch.summary;
      team_.max(small ? &found.longest_small : &found.longest_bulk, tokens);
      delivery().expect(p, region(context_.peer, p), {0, small ? tokens : 0});
    });
    team_.beside(3, 1, [&](int) {
      scratch_.regions[context_.peer] = delivery().own_output();
      scratch_.regions[delivery().input()] = call_.x;
    });
  }

  FERRY_SHARED void receive() const {
    const bool bulk = summary().longest_bulk > 0;
    if (bulk && team_.index() == 0) delivery().make_offer();
    if (team_.index() == team_.count() - 1) outcome().record(op_.scratch.first);
    delivery().clear_unused_rows();
    receive_small();
    if (bulk && team_.index() < context_.lanes) [[unlikely]]
      receive_bulk();
  }

  FERRY_SHARED void receive_small() const {
    const int longest = summary().longest_small;
    const int64_t bytes = delivery().bytes_for(longest);
    if (bytes <= context_.region_bytes) {
      delivery().collect(share(longest * plan_.ranks, team_.count(), team_.index()), Way::kSmall);
      return;
    }
    team_.spread(plan_.ranks, [&](int p) {
      if (op_.scratch.spans[p].count != longest) return;
      op_.blame(p, bytes, context_.region_bytes);
    });
  }

  FERRY_SHARED void receive_bulk() const {
    if (!op_.wait(op_.inbox().offered, op_.sequence())) return;
    const bool all_direct =
        team_.all(plan_.ranks, [&](int p) { return delivery().accept_offer(p); });
    const bool staged = !all_direct && plan_.ranks > 1;
    // With a wider top-k, each slot's search for its lead would cost more than is hidden.
    const bool routes_ahead = all_direct && plan_.by_rank() && !call_.verify && plan_.topk <= 16;

    // A bulk rank's own region is free. The whole share is, unless a small batch has come.
    const bool mixed = summary().longest_small > 0;
    const Rounds rounds(mixed ? context_.region_bytes : context_.window.share_bytes,
                        staged ? delivery().bytes_for(1) : call_.routes_bytes(1), context_.lanes,
                        routes_ahead ? kRoutesAhead : kScatterRows, summary().longest_bulk);
    const int lane = team_.index();
    if (lane >= rounds.lanes) return;
    const auto stage = [&](int p, int round) {
      return (mixed ? region(p, p) : op_.window(p)) + rounds.offset(lane, round);
    };
    const auto tile = [&](int p, int round) {
      const Header& header = op_.headers[p];
      return rounds.span(header.small != 0 ? 0 : static_cast<int>(header.tokens), lane, round);
    };
    run_rounds(
        op_, rounds,
        [&](int round) {
          const Span own = tile(context_.peer, round);
          if (routes_ahead) return delivery().publish_routes(own, stage(context_.peer, round));
          delivery().publish(
              own.count, stage(context_.peer, round), staged, /*own=*/true,
              [&](int token, int slot) { return plan_.routes(own.begin + token)[slot]; },
              [&](int token) { return own.begin + token; });
        },
        [&](int round) {
          team_.each(plan_.ranks,
                     [&](int p) { delivery().expect(p, stage(p, round), tile(p, round)); });
          if (routes_ahead) return delivery().write_rows_and_collect(rounds.tile);
          delivery().collect({0, rounds.tile * plan_.ranks},
                             call_.offer.data.offset >= 0 ? Way::kDirect : Way::kStaged);
        });
    if (routes_ahead) close_rounds(op_, rounds);
  }

  [[nodiscard]] FERRY_SHARED std::byte* region(int rank, int source) const {
    return op_.region(op_.window(rank), source);
  }

  // The most tokens in a round of routes alone. The copy engine runs dry at the end of each round.
  static constexpr int kRoutesAhead = 4096;

  DispatchScratch scratch_;
  Operation<Team> op_;
  bool posted_;
  Team& team_;
  const Context& context_;
  const DispatchCall& call_;
  const Plan& plan_;
};

}  // namespace ferry
