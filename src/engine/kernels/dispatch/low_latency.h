// Dispatch by the express schedule, for a small batch with new routing.
//
// In the send step its teams have their roles of the full schedule, so each can hand over alone. A
// planner marks the whole batch's tokens in a set for each bin, and a slot's ordinal is the number
// of earlier tokens in its set. A pusher marks its own, to learn their ranks.
#pragma once

#include "engine/kernels/dispatch/epilogue.h"
#include "engine/kernels/dispatch/offsets.h"
#include "engine/kernels/dispatch/planner.h"
#include "engine/kernels/sync/low_latency.h"

namespace ferry {

template <class Team>
class ExpressDispatch {
 public:
  FERRY_SHARED ExpressDispatch(Team& team, const Context& context, const DispatchCall& call)
      : scratch_(Carver(team.scratch()), call, call.plan.ranks, call.plan.ranks),
        op_(team, context, *scratch_.common, scratch_.headers),
        team_(team),
        context_(context),
        call_(call),
        plan_(express_view(call.plan)),
        fixed_(*scratch_.fixed) {}

  [[nodiscard]] FERRY_SHARED Stage run() const {
    if (!call_.express) return Stage::kUntouched;
    if (op_.has(kSend)) {
      if (!send()) return op_.hand_over(/*posted=*/false);
      op_.post(call_.format.total_bytes());
      if (!op_.has(kReceive)) return Stage::kDone;
    }
    if (!list_rows()) return op_.hand_over(/*posted=*/true);
    copy_rows();
    outcome().finish(delivery());
    return Stage::kDone;
  }

 private:
  [[nodiscard]] FERRY_SHARED Delivery<Team> delivery() const {
    return {op_, call_, plan_, scratch_};
  }
  [[nodiscard]] FERRY_SHARED Outcome<Team> outcome() const { return {op_, call_, scratch_}; }

  [[nodiscard]] FERRY_SHARED PackedRoute* routes(std::byte* window, int source) const {
    return reinterpret_cast<PackedRoute*>(op_.region(window, source));
  }
  [[nodiscard]] FERRY_SHARED std::byte* cell(std::byte* window, int source, int tokens,
                                             int token) const {
    return delivery().cells(op_.region(window, source), tokens).row(token);
  }

  // ---- The send step ----

  FERRY_SHARED bool send() const {
    const int planners = call_.planners_among(team_.count());
    const int first_pusher = team_.count() > 1 ? planners : 0;
    const bool plans = team_.index() < planners;
    const bool posts = team_.index() == planners - 1;
    const Span rows =
        team_.index() < first_pusher
            ? Span{0, 0}
            : small_share(plan_.tokens, team_.count() - first_pusher, team_.index() - first_pusher);
    team_.beside(1, rows.count, [&](int i) {
      const int size = call_.quantize != FERRY_QUANTIZE_NONE ? 2 : 1;
      team_.prefetch(call_.x.row(rows.begin + i), call_.format.bytes * size);
    });
    if (posts) op_.fetch_header(call_.header);
    if (!op_.begin(mark(plans ? Span{0, plan_.tokens} : rows))) return false;

    if (plans) {
      const Span tokens = small_share(plan_.tokens, planners, team_.index());
      team_.beside(3, tokens.count * plan_.topk,
                   [&](int i) { route(tokens.begin * plan_.topk + i); });
      if (posts) post_counts();
    }
    team_.fan_out({call_.x, rows.begin, rows.count, plan_.ranks, call_.format, call_.quantize},
                  [&](int token, int p) {
                    const TokenSet& wanted = fixed_.express.tokens[plan_.places() + p];
                    return wanted.has(token)
                               ? cell(op_.window(p), context_.peer, plan_.tokens, token)
                               : nullptr;
                  });
    return true;
  }

  // False in a thread that finds a fault, or a token that has one place twice.
  [[nodiscard]] FERRY_SHARED bool mark(Span tokens) const {
    struct Choice {
      int64_t expert;
      int64_t placement;
      float weight;
    };
    const Planner<Team> planner(op_, call_, scratch_);
    const int slots = tokens.count * plan_.topk;
    const auto hold = [&](int first) {
      return team_.hold(4, std::min(slots - first, int{kHeld}), [this, tokens, first](int i) {
        const int token = small_quotient(first + i, plan_.topk);
        const int slot = first + i - token * plan_.topk;
        return Choice{call_.routing.id(tokens.begin + token, slot), op_.state().placement.stamp,
                      call_.routing.weight(tokens.begin + token, slot)};
      });
    };
    static_assert(kPlanSlots <= 2 * kHeld);
    team_.each(plan_.bins(), [&](int bin) { fixed_.express.tokens[bin] = {}; });
    team_.follow_previous_launch();
    const auto choices = hold(0);
    const auto later = hold(kHeld);

    bool ordinary = true;
    const auto mark_from = [&](int first, const auto& held) {
      team_.use(held, std::min(slots - first, int{kHeld}), [&](int i, const Choice& choice) {
        const int at = tokens.begin * plan_.topk + first + i;
        const int token = small_quotient(at, plan_.topk);
        const int slot = at - token * plan_.topk;
        const int place = planner.place_of(choice.expert, token, slot, choice.placement != 0);
        const int rank = place >= 0 ? plan_.rank_of(place) : plan_.ranks;
        fixed_.express.sorts[at] = sort_key(rank, slot);
        fixed_.express.weights[at] = choice.weight;
        fixed_.express.places[at] = static_cast<int16_t>(place);
        if (place < 0) {
          ordinary = ordinary && place == Planner<Team>::kUnused;
          return;
        }
        fixed_.express.tokens[plan_.places() + rank].insert(team_, token);
        ordinary = fixed_.express.tokens[place].insert(team_, token) && ordinary;
      });
    };
    mark_from(0, choices);
    if (slots > kHeld) mark_from(kHeld, later);
    team_.beside(5, 1, [&](int) {
      const int64_t stamp = planner.stamp();
      ordinary = !planner.wrong_width() && ordinary;
      fixed_.express.stamp = stamp;
    });
    return ordinary;
  }

  FERRY_SHARED void route(int slot) const {
    const Position at = Position::of(&fixed_.express.sorts[slot], plan_.topk);
    const int token = small_quotient(slot, plan_.topk);
    const int place = fixed_.express.places[slot];
    Route route{0, 0, at.order, fixed_.express.weights[slot], place, at.member(), at.others()};
    if (place >= 0) {
      route.ordinal = fixed_.express.tokens[place].count_before(token);
      route.arrival = fixed_.express.tokens[plan_.places() + at.rank].count_before(token);
    }
    const PackedRoute packed(route);
    plan_.routes(0)[slot] = packed;
    Planner<Team>(op_, call_, scratch_)
        .note_expert(token, at.slot, place, fixed_.express.stamp != 0);
    repeat(plan_.ranks, [&](int p) { routes(op_.window(p), context_.peer)[slot] = packed; });
  }

  FERRY_SHARED void post_counts() const {
    const int me = context_.peer;
    op_.write_header({0, fixed_.express.stamp});
    team_.beside(5, 1, [&](int) { op_.state().planned[0] = op_.sequence(); });
    team_.spread(plan_.bins(), [&](int bin) {
      const int count = fixed_.express.tokens[bin].count_before(kExpressTokens);
      const int rank = bin - plan_.places();
      if (rank >= 0 && rank != me) op_.scratch.moved[0][rank] = count;
      plan_.counts()[bin] = count;
      repeat(plan_.ranks, [&](int p) { op_.counts(p, me)[bin] = count; });
    });
  }

  // ---- The receive step ----

  // The teams take the sources' interleaved tokens in turn, and a thread takes a slot.
  struct Slot {
    int source;
    int token;
    int slot;
  };
  [[nodiscard]] FERRY_SHARED Slot slot_at(int i) const {
    const int job = small_quotient(i, plan_.topk);
    const int position = job * team_.count() + team_.index();
    const int token = small_quotient(position, plan_.ranks);
    return {position - token * plan_.ranks, token, i - job * plan_.topk};
  }
  // The most that a team has, if no source has more tokens than these.
  [[nodiscard]] FERRY_SHARED int slots_for(int tokens) const {
    return small_quotient(tokens * plan_.ranks + team_.count() - 1, team_.count()) * plan_.topk;
  }

  static FERRY_SHARED int express_tokens(const Header& header) {
    return static_cast<int>(std::min<uint64_t>(header.tokens, kExpressTokens));
  }
  [[nodiscard]] FERRY_SHARED bool fit(int tokens) const {
    return delivery().bytes_for(tokens) <= context_.region_bytes;
  }

  // A slot's route, or anything if its source has no such token. It asks for the row too.
  [[nodiscard]] FERRY_SHARED PackedRoute fetch(Slot at) const {
    const int index = at.token * plan_.topk + at.slot;
    const bool inside = (index + 1) * int64_t{sizeof(PackedRoute)} <= context_.region_bytes;
    const PackedRoute route = routes(op_.own_window(), at.source)[inside ? index : 0];
    const int tokens = express_tokens(op_.inbox().header[at.source]);
    if (together(at.token < tokens, fit(tokens), delivery().here(route.place()),
                 route.unpacked().member == 0)) {
      team_.prefetch(cell(op_.own_window(), at.source, tokens, at.token),
                     static_cast<int>(call_.cell()));
    }
    return route;
  }

  FERRY_SHARED bool list_rows() const {
    const int me = context_.peer;
    const int most = std::min(slots_for(kExpressTokens), int{kHeld});
    team_.beside(5, 1, [&](int) { scratch_.regions[me] = delivery().own_output(); });
    if (!op_.has(kSend)) team_.follow_previous_launch();
    if (!op_.await_posts()) return false;

    // The routes are read beside the headers, which then say how many of them mean anything.
    const auto held = team_.hold(3, most, [&](int i) { return fetch(slot_at(i)); });
    bool ordinary = true;
    team_.beside(5, plan_.ranks, [&](int p) {
      const Header& header = op_.inbox().header[p];
      const int tokens = express_tokens(header);
      // If any team has handed over in this launch, so has the planner that posts.
      const bool all_here = !op_.has(kSend) || op_.state().planned[0] == op_.sequence();
      ordinary = together(ordinary, all_here, header.small != 0, tokens == header.tokens,
                          slots_for(tokens) <= most, fit(tokens));
    });
    const Tally<Team> tally(op_, call_, scratch_);
    tally.add_up_posts();
    if (!op_.agree(ordinary) || !tally.all_fit()) return false;

    team_.use(held, most, [&](int i, PackedRoute packed) { list_copy(slot_at(i), packed); });
    if (team_.index() == team_.count() - 1) outcome().record(op_.scratch.first);
    team_.barrier();
    return true;
  }

  FERRY_SHARED void copy_rows() const {
    team_.copy({fixed_.copies, op_.scratch.listed, call_.format,
                scratch_.regions[context_.peer].scale_step});
    if (call_.alignment != 1) [[unlikely]]
      delivery().clear_unused_rows();
  }

  FERRY_SHARED void list_copy(Slot at, PackedRoute packed) const {
    const int me = context_.peer;
    const auto tokens = static_cast<int>(op_.headers[at.source].tokens);
    if (at.token >= tokens || !delivery().here(packed.place())) return;
    const int row =
        delivery().record_slot(at.source, at.token, at.slot, packed.unpacked(), nullptr);
    if (row < 0) return;
    const Region& out = scratch_.regions[me];
    fixed_.copies[team_.add(&op_.scratch.listed, 1)] = {
        cell(op_.own_window(), at.source, tokens, at.token), out.row(row), out.row_scales(row)};
  }

  DispatchScratch scratch_;
  Express<Team> op_;
  Team& team_;
  const Context& context_;
  const DispatchCall& call_;
  const Plan plan_;
  DispatchScratch::Fixed& fixed_;
};

}  // namespace ferry
