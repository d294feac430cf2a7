// Combine by the express schedule. A team reads its part of the plan beside the first wait, so that
// only the rows, and the peers' headers, remain to be read after it.
#pragma once

#include "engine/kernels/combine/terms.h"
#include "engine/kernels/sync/low_latency.h"

namespace ferry {

template <class Team>
class ExpressCombine {
 public:
  FERRY_SHARED ExpressCombine(Team& team, const Context& context, const CombineCall& call)
      : scratch_(Carver(team.scratch()), call, call.plan.ranks, call.plan.bins()),
        op_(team, context, *scratch_.common, scratch_.headers),
        team_(team),
        call_(call),
        plan_(call.plan),
        fixed_(*scratch_.fixed) {}

  [[nodiscard]] FERRY_SHARED Stage run() const {
    if (!call_.express) return Stage::kUntouched;
    if (op_.has(kSend)) {
      if (!send()) return op_.hand_over(/*posted=*/false);
      op_.post(call_.row_bytes);
      if (!op_.has(kReceive)) return Stage::kDone;
    }
    if (!receive()) return op_.hand_over(/*posted=*/true);
    traffic().finish();
    return Stage::kDone;
  }

 private:
  [[nodiscard]] FERRY_SHARED Traffic<Team> traffic() const { return {op_, call_, scratch_}; }

  // Comes before any access to memory.
  FERRY_SHARED void start() const {
    team_.follow_previous_launch();
    team_.beside(5, plan_.ranks, [&](int p) { traffic().read_owner(p, nullptr); });
  }

  // ---- The send step ----

  // The teams take the arrivals in turn, and a thread takes a member.
  struct Returned {
    int index;  // Of the arrival.
    Arrival arrival;
    Member member;
  };
  [[nodiscard]] FERRY_SHARED int jobs_for(int arrivals) const {
    return small_quotient(arrivals + team_.count() - 1, team_.count());
  }
  [[nodiscard]] FERRY_SHARED Returned returned(int i) const {
    const int job = small_quotient(i, plan_.width());
    const int member = i - job * plan_.width();
    // Rows that go separately spread more evenly if an arrival's go to different teams.
    const int skew = call_.grouped ? 0 : member * small_quotient(team_.count(), plan_.width());
    const int turn = team_.index() + skew;
    const int index = job * team_.count() + (turn < team_.count() ? turn : turn - team_.count());
    if (index >= plan_.arrival_room) return {index, {}, {}};
    const Returned row{index, plan_.arrivals()[index], plan_.members(index)[member]};
    const int me = op_.context.peer;
    const Source* sources = plan_.sources();
    const bool own =
        together(index >= sources[me].first_arrival, index < sources[me + 1].first_arrival);
    const bool exists =
        together(plan_.head().stamp != 0, index < sources[plan_.ranks].first_arrival,
                 member < row.arrival.members);
    if (together(exists, !own, call_.header.lent.offset < 0))
      team_.prefetch(call_.x.data + row.member.row * call_.x.pitch, call_.row_bytes);
    return row;
  }

  FERRY_SHARED bool send() const {
    const bool last = team_.index() == team_.count() - 1;
    const bool pushes = call_.pushes(call_.header);
    const int room =
        std::min({plan_.arrival_room, call_.small_tokens * plan_.ranks, kHeld * team_.count()});
    const int most = pushes ? std::min(jobs_for(room) * plan_.width(), int{kHeld}) : 0;
    if (last) op_.fetch_header(call_.header);
    start();
    const auto held = team_.hold(4, most, [&](int i) { return returned(i); });
    if (!op_.begin(true) || fixed_.stamp == 0) return false;

    const int arrivals = pushes ? fixed_.owners[plan_.ranks - 1].end_arrival : 0;
    const int jobs = jobs_for(std::clamp(arrivals, 0, room));
    if (arrivals > room || jobs * plan_.width() > most) return false;
    if (last) op_.write_header({fixed_.stamp, 0});
    if (!pushes) return true;
    team_.use(held, jobs * plan_.width(), [&](int i, const Returned& row) { list_push(i, row); });
    team_.barrier();
    if (call_.grouped) {
      team_.gather_part(sums(jobs, plan_.width(), /*flat=*/true), 0, 1);
    } else {
      team_.copy({fixed_.copies, op_.scratch.listed, {call_.row_bytes, 0, 0}, 0});
    }
    return true;
  }

  FERRY_SHARED void list_push(int i, const Returned& row) const {
    const int job = small_quotient(i, plan_.width());
    const int member = i - job * plan_.width();
    int owner = 0;
    repeat(plan_.ranks, [&](int p) { owner += row.index >= fixed_.owners[p].end_arrival ? 1 : 0; });
    TaggedEntry entry{};
    if (owner < plan_.ranks && op_.scratch.spans[owner].count > 0) {
      entry = traffic().pushed_entry(owner, op_.window(owner), row.arrival, row.member, member);
    }
    if (call_.grouped) {
      fixed_.terms[i] = entry.term;
      if (member == 0) fixed_.to[job] = entry.to;
    } else if (entry.to != nullptr) {
      fixed_.copies[team_.add(&op_.scratch.listed, 1)] = {entry.term.row, entry.to, nullptr};
    }
  }

  // ---- The receive step ----

  // With teams to spare, several share a token.
  FERRY_SHARED bool receive() const {
    const int fanin = traffic().fanin();
    const int parts =
        std::clamp(small_quotient(team_.count(), std::max(plan_.tokens, 1)), 1, int{kMostParts});
    const int group = small_quotient(team_.index(), parts);
    const int part = team_.index() - group * parts;
    const Span tokens = small_share(plan_.tokens, team_.count(), group);
    const int entries = tokens.count * fanin;
    if (!op_.has(kSend)) start();
    const auto held = team_.hold(3, entries, [&](int i) {
      const int job = small_quotient(i, fanin);
      const int slot = i - job * fanin;
      return slot < plan_.topk ? call_.route(tokens.begin + job, slot) : Route{.place = -1};
    });
    traffic().read_bases();
    if (!op_.await_posts()) return false;

    std::byte* cells = op_.own_window();
    // A rank that lends nothing most likely has peers that do the same. Few rows are not worth it.
    const bool pushed = call_.header.lent.offset < 0 && parts == 1 && fixed_.stamp != 0;
    team_.use(held, pushed ? entries : 0, [&](int i, const Route& route) {
      const int job = small_quotient(i, fanin);
      const int slot = i - job * fanin;
      const int rank = plan_.rank_of(std::max<int>(route.place, 0));
      if (route.place < 0 || rank == op_.context.peer || (call_.grouped && route.member != 0))
        return;
      team_.prefetch(cell_of(call_, cells, tokens.begin + job, rank, slot), call_.row_bytes);
    });
    bool ordinary = true;
    team_.beside(1, plan_.ranks, [&](int p) {
      const HeapRows lent = op_.inbox().header[p].lent;
      fixed_.inputs[p] = find_input(op_, call_, p, lent, op_.state().heap[p]);
      ordinary = ordinary && traffic().small(fixed_.owners[p].tokens) &&
                 (lent.offset < 0 || (lent.offset | lent.pitch) % 16 == 0);
    });
    if (!op_.agree(ordinary)) return false;

    team_.use(held, entries, [&](int i, const Route& route) {
      const int job = small_quotient(i, fanin);
      const int slot = i - job * fanin;
      const TaggedEntry entry = summand(call_, tokens.begin + job, slot, [&](int token, int) {
        return traffic().added_entry(token, slot, route, cells, 0, /*once=*/part == 0);
      });
      fixed_.terms[job * fanin + entry.position] = entry.term;
      if (slot == 0) fixed_.to[job] = entry.to;
    });
    team_.barrier();
    if (entries > 0) team_.gather_part(sums(tokens.count, fanin, !call_.grouped), part, parts);
    return true;
  }

  [[nodiscard]] FERRY_SHARED GatherJobs sums(int count, int fanin, bool flat) const {
    return {fixed_.terms, fixed_.to, count, fanin, call_.dtype, call_.row_bytes, false, flat};
  }

  // More would leave a team too few columns to pay for its tables.
  static constexpr int kMostParts = 8;

  CombineScratch scratch_;
  Express<Team> op_;
  Team& team_;
  const CombineCall& call_;
  const Plan& plan_;
  CombineScratch::Fixed& fixed_;
};

}  // namespace ferry
