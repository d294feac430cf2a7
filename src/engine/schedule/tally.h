// Turns every rank's counts into every row's address. All ranks hold all the counts, so each
// reaches the same layout, and the same verdict on every rank's capacity, without a word more.
#pragma once

#include <algorithm>

#include "engine/schedule/operation.h"

namespace ferry {

template <class Team>
class Tally {
 public:
  FERRY_SHARED Tally(const Operation<Team>& op, const DispatchCall& call,
                     const DispatchScratch& scratch)
      : op_(op), team_(op.team), call_(call), plan_(call.plan), scratch_(scratch) {}

  // Waits for the peers, and fills the scratch's total, base, incoming, start, rows and first.
  [[nodiscard]] FERRY_SHARED bool run() const {
    if (!op_.agree([&] { add_sources(); })) return false;
    int64_t* rows = scratch_.fixed->rows;
    team_.scan(scratch_.start, plan_.ranks, plan_.experts_per_rank, rows);

    const bool fits = team_.all(plan_.bins(), [&](int bin) {
      if (bin < plan_.places() && !plan_.by_rank()) {
        const int rank = plan_.rank_of(bin);
        const int local = bin - rank * plan_.experts_per_rank;
        if (masked()) scratch_.start[bin] = local * op_.headers[rank].capacity;
        scratch_.base[bin] = static_cast<int32_t>(scratch_.base[bin] + scratch_.start[bin]);
      } else if (bin >= plan_.places() && plan_.by_rank()) {
        rows[bin - plan_.places()] = scratch_.total[bin];
      }
      return overflow(bin).code == Fault::kNone;
    });
    if (fits) return true;
    op_.reject([&](Fault& fault) {
      for (int bin = 0; fault.code == Fault::kNone; ++bin) fault = overflow(bin);
    });
    return false;
  }

 private:
  [[nodiscard]] FERRY_SHARED bool masked() const { return plan_.layout == FERRY_LAYOUT_MASKED; }

  FERRY_SHARED void add_sources() const {
    const int me = op_.context.rank;
    const int32_t* counts = op_.counts(me, 0);
    team_.spread(plan_.bins(), [&](int bin) {
      const int local = bin - me * plan_.experts_per_rank;
      const bool my_expert = local >= 0 && local < plan_.experts_per_rank;
      const bool my_arrivals = bin == plan_.places() + me;
      uint32_t sum = 0;          // Stops just past the limit, whatever a peer wrote.
      constexpr int kBatch = 8;  // Loads that are in flight together.
      for (int first = 0; first < plan_.ranks; first += kBatch) {
        uint32_t batch[kBatch];
        for (int i = 0; i < kBatch; ++i) {
          batch[i] = first + i < plan_.ranks ? counts[(first + i) * kMaxBins + bin] : 0;
        }
        for (int i = 0; i < kBatch; ++i) {
          const int source = first + i;
          if (source >= plan_.ranks) continue;
          if (source == me) scratch_.base[bin] = static_cast<int32_t>(sum);
          if (my_expert) {
            scratch_.incoming[source * plan_.experts_per_rank + local] = static_cast<int32_t>(sum);
          }
          if (my_arrivals) op_.scratch.first[source] = static_cast<int32_t>(sum);
          sum = std::min<uint32_t>(sum + std::min<uint32_t>(batch[i], INT32_MAX), INT32_MAX);
        }
      }
      scratch_.total[bin] = static_cast<int32_t>(sum);
      if (my_arrivals) op_.scratch.first[plan_.ranks] = static_cast<int32_t>(sum);
      if (bin < plan_.places()) {
        const auto alignment = static_cast<uint32_t>(call_.alignment);
        scratch_.start[bin] = int64_t{ceil_div(sum, alignment)} * alignment;
      }
    });
  }

  // An expert's bin answers for its capacity when masked; otherwise its rank's bin does.
  [[nodiscard]] FERRY_SHARED Fault overflow(int bin) const {
    if (masked() != (bin < plan_.places())) return {};
    const int rank = masked() ? plan_.rank_of(bin) : bin - plan_.places();
    const int64_t rows = masked() ? scratch_.total[bin] : scratch_.fixed->rows[rank];
    const int64_t capacity = op_.headers[rank].capacity;
    if (capacity >= 0 && rows > capacity) {
      return {Fault::kCapacity,
              rank,
              {rows, capacity, masked() ? bin - rank * plan_.experts_per_rank : -1}};
    }
    return rows > kMaxRows ? Fault{Fault::kTooManyRows, rank, {rows}} : Fault{};
  }

  const Operation<Team>& op_;
  Team& team_;
  const DispatchCall& call_;
  const Plan& plan_;
  const DispatchScratch& scratch_;
};

}  // namespace ferry
