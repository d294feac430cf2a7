// Turns every rank's counts into every row's address. All ranks hold all the counts, so each
// reaches the same layout, and the same verdict on every rank's capacity, without a word more.
#pragma once

#include "engine/kernels/sync/operation.h"

namespace ferry {

// Adds up `sources` counts that lie `stride` apart, calling f(source, the sum over earlier ones).
// The sum stops just past the limit, whatever a peer wrote.
template <class F>
FERRY_SHARED int32_t sum_counts(const int32_t* counts, int stride, int sources, F f) {
  uint64_t sum = 0;
  repeat_loaded(
      sources, [&](int source) { return counts[ptrdiff_t{source} * stride]; },
      [&](int source, uint32_t count) {
        f(source, static_cast<int32_t>(sum));
        sum += count;
      });
  return static_cast<int32_t>(std::min<uint64_t>(sum, kMaxRows + 1));
}

template <class Team>
class Tally {
 public:
  FERRY_SHARED Tally(const Operation<Team>& op, const DispatchCall& call,
                     const DispatchScratch& scratch)
      : op_(op), team_(op.team), call_(call), plan_(call.plan), scratch_(scratch) {}

  // Waits for the peers, and fills the scratch's total, base, incoming, start, rows and first.
  // `also` is as for Operation::agree.
  template <class Also>
  [[nodiscard]] FERRY_SHARED bool run(Also also) const {
    const bool agreed = op_.agree([&] {
      add_up_posts();
      also();
    });
    return agreed && lay_out();
  }

  // Its two parts, with no verdict. A barrier comes between them.
  FERRY_SHARED void add_up_posts() const {
    team_.beside(4, plan_.bins(), [&](int bin) { add_up(bin, op_.inbox().header); });
    team_.beside(1, plan_.experts_per_rank + 1, [&](int local) { add_up_incoming(local); });
  }
  [[nodiscard]] FERRY_SHARED bool all_fit() const {
    if (plan_.layout == FERRY_LAYOUT_EXPERT) pack_experts();
    return op_.scratch.summary.overflowed == 0;
  }

  // Across nodes, each peer's counts are the sums over the ranks that it carries. That is enough
  // for total, start and rows.
  [[nodiscard]] FERRY_SHARED bool run_on_sums() const {
    team_.each(plan_.bins(), [&](int bin) { add_up(bin, op_.everyone); });
    return lay_out();
  }

 private:
  [[nodiscard]] FERRY_SHARED bool lay_out() const {
    if (all_fit()) return true;
    op_.reject([&](Fault& fault) {
      for (int bin = 0; bin < plan_.bins() && fault.code == Fault::kNone; ++bin) {
        if (!answers(bin)) continue;
        const int rank = rank_of(bin);
        const int64_t rows = masked() ? scratch_.total[bin] : scratch_.rows[rank];
        const int64_t capacity = op_.everyone[rank].capacity;
        if (fits(rows, capacity)) continue;
        const int local = masked() ? bin - rank * plan_.experts_per_rank : -1;
        fault = {
            capacity >= 0 ? Fault::kCapacity : Fault::kTooManyRows, rank, {rows, capacity, local}};
      }
    });
    return false;
  }

  [[nodiscard]] FERRY_SHARED bool masked() const { return plan_.layout == FERRY_LAYOUT_MASKED; }
  [[nodiscard]] FERRY_SHARED int rank_of(int bin) const {
    return bin < plan_.places() ? plan_.rank_of(bin) : bin - plan_.places();
  }
  // An expert's bin answers for its capacity when masked; otherwise its rank's bin does.
  [[nodiscard]] FERRY_SHARED bool answers(int bin) const {
    return masked() == (bin < plan_.places());
  }
  static FERRY_SHARED bool fits(int64_t rows, int64_t capacity) {
    return rows <= kMaxRows && (capacity < 0 || rows <= capacity);
  }
  FERRY_SHARED void require_fit(int64_t rows, int64_t capacity) const {
    if (!fits(rows, capacity)) team_.raise(&op_.scratch.summary.overflowed);
  }

  template <class F>
  FERRY_SHARED int32_t sum_sources(int bin, F f) const {
    return sum_counts(op_.own_counts() + bin, kMaxBins, op_.context.peers, f);
  }

  FERRY_SHARED void add_up(int bin, const Header* headers) const {
    const int rank = rank_of(bin);
    const int64_t capacity = headers[rank].capacity;
    int64_t base = 0;
    const int32_t total = sum_sources(bin, [&](int source, int32_t earlier) {
      if (source == op_.context.peer) base = earlier;
    });
    if (bin >= plan_.places()) {
      scratch_.rows[rank] = total;
    } else if (masked()) {
      scratch_.start[bin] = (bin - rank * plan_.experts_per_rank) * (capacity & INT32_MAX);
      base += scratch_.start[bin];
    } else {
      const int alignment = call_.alignment;
      scratch_.start[bin] =
          total > 0 ? (quotient(total - 1, alignment) + int64_t{1}) * alignment : 0;
    }
    scratch_.total[bin] = total;
    scratch_.base[bin] = static_cast<int32_t>(base);
    if (answers(bin)) require_fit(total, capacity);
  }

  // For each of this rank's experts, and then for its arrivals.
  FERRY_SHARED void add_up_incoming(int local) const {
    const int me = op_.context.peer;
    const bool arrivals = local == plan_.experts_per_rank;
    int32_t* to = arrivals ? op_.scratch.first : scratch_.incoming + local;
    const int step = arrivals ? 1 : plan_.experts_per_rank;
    const int32_t total =
        sum_sources(arrivals ? plan_.places() + me : me * plan_.experts_per_rank + local,
                    [&](int source, int32_t earlier) { to[ptrdiff_t{source} * step] = earlier; });
    if (arrivals) to[plan_.ranks] = total;
  }

  // In the expert layout, each expert starts where the one before ends.
  FERRY_SHARED void pack_experts() const {
    int64_t* rows = scratch_.rows;
    team_.scan(scratch_.start, plan_.ranks, plan_.experts_per_rank, rows);
    team_.beside(1, plan_.ranks, [&](int p) { require_fit(rows[p], op_.everyone[p].capacity); });
    team_.each(plan_.places(), [&](int place) {
      scratch_.base[place] = static_cast<int32_t>(scratch_.base[place] + scratch_.start[place]);
    });
  }

  const Operation<Team>& op_;
  Team& team_;
  const DispatchCall& call_;
  const Plan& plan_;
  const DispatchScratch& scratch_;
};

}  // namespace ferry
