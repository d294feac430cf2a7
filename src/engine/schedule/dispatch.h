// Dispatch. Each token's row crosses to a rank once, by one of three ways:
//
//   small    its owner pushes it into that rank's window in the send step, before any count is
//   known direct   its owner writes it to its final address in that rank's heap staged   its owner
//   publishes it in its own window, and that rank pulls it
//
// Then that rank collects: from the token's routes it fills in its plan, and copies the row to
// wherever it is still missing. The owner's batch decides between the first way and the others, and
// the receiver's heap between those, so one dispatch may use all three.
#pragma once

#include "engine/schedule/delivery.h"
#include "engine/schedule/planner.h"
#include "engine/schedule/tally.h"

namespace ferry {

template <class Team>
class Dispatch {
 public:
  FERRY_SHARED Dispatch(Team& team, const Context& context, const DispatchCall& call)
      : scratch_(Carver(team.scratch()), call),
        op_(team, context, *scratch_.common, scratch_.headers),
        team_(team),
        context_(context),
        call_(call),
        plan_(call.plan) {}

  FERRY_SHARED void run() const {
    bool counting = op_.has(kCount);
    if (op_.has(kSend)) {
      if (op_.begin()) send();
      counting = op_.post(call_.format.total_bytes()) && counting;
    }
    if (!counting && !op_.has(kReceive)) return;
    const bool agreed = Tally<Team>(op_, call_, scratch_).run();
    if (counting) return report_rows(agreed);
    if (agreed) receive();
    if (op_.last_to_receive(call_.format.total_bytes())) finish();
  }

 private:
  [[nodiscard]] FERRY_SHARED Delivery<Team> delivery() const { return {op_, call_, scratch_}; }
  [[nodiscard]] FERRY_SHARED Planner<Team> planner() const { return {op_, call_, scratch_}; }

  // ---- The send step ----

  FERRY_SHARED void send() const {
    const bool small = call_.header.small != 0;
    const bool usable = !call_.replay || plan_.head().stamp != 0;
    // A small batch has one planner, and the other teams push its rows meanwhile.
    const int wanted = small || call_.replay ? 1 : ceil_div(plan_.tokens, planner().tile());
    const int planners = std::max(1, std::min({wanted, team_.count(), int{kMaxPlanners}}));
    if (team_.index() < planners) {
      const bool planned = call_.replay || planner().plan(team_.index(), planners);
      if (planned && team_.index() == planners - 1) post_plan(small && usable);
    }
    const int idle = team_.count() > 1 ? 1 : 0;
    if (small && usable && team_.index() >= idle) {
      push(share(plan_.tokens, team_.count() - idle, team_.index() - idle));
    }
  }

  FERRY_SHARED void post_plan(bool with_routes) const {
    const int me = context_.rank;
    team_.spread(plan_.bins(), [&](int bin) {
      const int32_t count = call_.replay ? plan_.counts()[bin] : scratch_.total[bin];
      if (!call_.replay) plan_.counts()[bin] = count;
      for (int p = 0; p < plan_.ranks; ++p) op_.counts(p, me)[bin] = count;
    });
    team_.spread(with_routes ? plan_.tokens * plan_.topk : 0, [&](int i) {
      const Route route = plan_.routes(0)[i];
      for (int p = 0; p < plan_.ranks; ++p) reinterpret_cast<Route*>(region(p, me))[i] = route;
    });
    op_.write_header(call_.header, [&](Header& header) {
      if (call_.replay) {
        header.shape.field[Shape::kPlan] = plan_.head().stamp;
        if (plan_.head().stamp == 0) header.fault = {Fault::kDeadPlan, me, {}};
      } else {
        header.shape.field[Shape::kPlacement] = op_.state().placement.stamp;
        header.fault = planner().fault();
      }
    });
  }

  // Token t goes to cell t of this rank's region on each of its ranks, so no count is needed.
  FERRY_SHARED void push(Span tokens) const {
    DispatchScratch::Fixed& fixed = *scratch_.fixed;
    const int me = context_.rank;
    const int topk = plan_.topk;
    team_.spread(plan_.ranks, [&](int p) {
      scratch_.regions[p] = delivery().cells(region(p, me), plan_.tokens);
      if (p == 0) scratch_.regions[delivery().input()] = call_.x;
    });
    in_pieces(tokens, std::min(planner().tile(), int{kScatterRows}), [&](Span piece) {
      if (call_.replay) {
        team_.each(piece.count * topk,
                   [&](int i) { fixed.keys[i] = plan_.routes(piece.begin)[i].place; });
      } else {
        planner().resolve(piece);
      }
      team_.each(piece.count * topk, [&](int i) {
        const int job = i / topk;
        const int token = piece.begin + job;
        int rank = fixed.keys[i] >= 0 ? plan_.rank_of(fixed.keys[i]) : -1;
        const int lowest = rank * plan_.experts_per_rank;
        for (int earlier = job * topk; earlier < i; ++earlier) {
          const int place = fixed.keys[earlier];
          if (place >= lowest && place < lowest + plan_.experts_per_rank) rank = -1;
        }
        if (i == job * topk) fixed.table.from[job] = {delivery().input(), token};
        fixed.table.to[i] = {rank, token};
        if (rank >= 0 && rank != me) team_.add(&op_.scratch.moved[0][rank], 1);
      });
      team_.scatter({scratch_.regions, fixed.table.from, fixed.table.to, piece.count, topk,
                     call_.format, call_.quantize, /*bulk=*/false});
    });
  }

  // ---- The count step ----

  FERRY_SHARED void report_rows(bool agreed) const {
    if (agreed) {
      team_.each(1, [&](int) {
        context_.report->rows = scratch_.fixed->rows[context_.rank];
        context_.report->arrivals = op_.scratch.first[plan_.ranks];
        context_.report->any_bulk = survey().most_bulk_tokens > 0 ? 1 : 0;
      });
    } else {
      op_.finish();
    }
    op_.answer();
  }

  // ---- The receive step ----

  struct Survey {
    int most_bulk_tokens = 0;
    bool any_small = false;
  };
  [[nodiscard]] FERRY_SHARED Survey survey() const {
    Survey survey;
    for (int p = 0; p < plan_.ranks; ++p) {
      const int tokens = static_cast<int>(op_.headers[p].tokens);
      const bool small = op_.headers[p].small != 0;
      survey.any_small = survey.any_small || (small && tokens > 0);
      if (!small) survey.most_bulk_tokens = std::max(survey.most_bulk_tokens, tokens);
    }
    return survey;
  }

  FERRY_SHARED void receive() const {
    const int me = context_.rank;
    const Survey batches = survey();
    if (batches.most_bulk_tokens > 0 && team_.index() == 0) {
      team_.each(plan_.ranks, [&](int p) { op_.mailbox(p).offer[me] = call_.offer; });
      op_.signal([](Mailbox& mailbox) { return mailbox.offered; }, op_.sequence());
    }
    team_.spread(1, [&](int) {
      scratch_.regions[me] = delivery().own_output();
      scratch_.regions[delivery().input()] = call_.x;
    });
    if (team_.index() == team_.count() - 1) record();
    delivery().clear_unused_rows();
    if (batches.any_small) receive_small();
    if (batches.most_bulk_tokens > 0 && team_.index() < context_.lanes) receive_bulk(batches);
  }

  FERRY_SHARED void receive_small() const {
    const Spans<Team> spans(op_, [&](int p) {
      const Header& header = op_.headers[p];
      int tokens = header.small != 0 ? static_cast<int>(header.tokens) : 0;
      if (delivery().bytes_for(tokens) > context_.region_bytes) {
        op_.fail({Fault::kOutOfBounds, p, {delivery().bytes_for(tokens), context_.region_bytes}});
        tokens = 0;
      }
      delivery().expect(p, region(context_.rank, p), tokens);
      return Span{0, tokens};
    });
    delivery().collect(spans, share(spans.total(), team_.count(), team_.index()), Way::kSmall);
  }

  FERRY_SHARED void receive_bulk(const Survey& batches) const {
    if (!op_.wait(op_.inbox().offered, op_.sequence())) return;
    const bool all_direct =
        team_.all(plan_.ranks, [&](int p) { return delivery().accept_offer(p); });
    const bool staged = !all_direct && plan_.ranks > 1;

    // A bulk rank's own region is free. The whole share is, unless a small batch has come.
    const int64_t ring_bytes =
        batches.any_small ? context_.region_bytes : context_.window.share_bytes;
    const int64_t token_bytes = staged ? delivery().bytes_for(1) : routes_bytes(1, plan_.topk);
    const Rounds rounds(ring_bytes, token_bytes, context_.lanes, kScatterRows,
                        batches.most_bulk_tokens);
    const int lane = team_.index();
    if (lane >= rounds.lanes) return;
    const auto stage = [&](int p, int round) {
      return (batches.any_small ? region(p, p) : op_.window(p)) + rounds.offset(lane, round);
    };
    const auto tile = [&](int p, int round) {
      const Header& header = op_.headers[p];
      return rounds.span(header.small != 0 ? 0 : static_cast<int>(header.tokens), lane, round);
    };
    run_rounds(
        op_, rounds,
        [&](int round) {
          delivery().publish(tile(context_.rank, round), stage(context_.rank, round), staged);
        },
        [&](int round) {
          const Spans<Team> spans(op_, [&](int p) {
            const Span tokens = tile(p, round);
            delivery().expect(p, stage(p, round), tokens.count);
            return tokens;
          });
          delivery().collect(spans, {0, spans.total()},
                             call_.offer.data.offset >= 0 ? Way::kDirect : Way::kStaged);
        });
  }

  // Writes the counts, and what the tally adds to a new plan.
  FERRY_SHARED void record() const {
    const int first_place = context_.rank * plan_.experts_per_rank;
    team_.spread(call_.local_experts,
                 [&](int local) { call_.out_counts[local] = scratch_.total[first_place + local]; });
    if (call_.replay) return;
    State& state = op_.state();
    team_.spread(plan_.bins(), [&](int bin) {
      plan_.base()[bin] = scratch_.base[bin];
      if (bin <= plan_.ranks) plan_.head().first_arrival[bin] = op_.scratch.first[bin];
      if (bin < plan_.ranks)
        plan_.head().tokens[bin] = static_cast<int32_t>(op_.headers[bin].tokens);
      if (bin >= plan_.places() || scratch_.total[bin] == 0) return;
      const bool placed = op_.headers[0].shape.field[Shape::kPlacement] != 0;
      const int expert = placed ? state.placement.expert[bin] : bin;
      if (expert >= 0) team_.accumulate(state.load[expert], scratch_.total[bin]);
    });
  }

  FERRY_SHARED void finish() const {
    const bool succeeded = op_.succeeded();
    if (!call_.replay) {
      team_.spread(1, [&](int) {
        const uint64_t stamp = (op_.state().identity + op_.sequence()) << 1 | 1;
        plan_.head().stamp = succeeded ? static_cast<int64_t>(stamp) : 0;
      });
    }
    if (!succeeded) {
      team_.spread(call_.local_experts, [&](int local) { call_.out_counts[local] = 0; });
      delivery().clear_ids({0, static_cast<int>(call_.offer.data.rows)});
    }
    op_.finish();
    op_.answer();
  }

  // The part of `rank`'s window that `source` may write.
  [[nodiscard]] FERRY_SHARED std::byte* region(int rank, int source) const {
    return op_.window(rank) + source * context_.region_bytes;
  }

  DispatchScratch scratch_;
  Operation<Team> op_;
  Team& team_;
  const Context& context_;
  const DispatchCall& call_;
  const Plan& plan_;
};

}  // namespace ferry
