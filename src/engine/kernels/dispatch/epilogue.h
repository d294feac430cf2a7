// What a dispatch leaves behind besides its rows: counts, the rest of its plan, and the load.
#pragma once

#include "engine/kernels/dispatch/copy_lists.h"

namespace ferry {

template <class Team>
class Outcome {
 public:
  FERRY_SHARED Outcome(const Operation<Team>& op, const DispatchCall& call,
                       const DispatchScratch& scratch)
      : op_(op), team_(op.team), call_(call), plan_(call.plan), scratch_(scratch) {}

  // For a host that is waiting to allocate the output.
  FERRY_SHARED void report_rows() const {
    team_.spread(1, [&](int) {
      Report& report = *op_.context.report;
      report.rows = scratch_.rows[op_.context.rank];
      report.arrivals = scratch_.total[plan_.places() + op_.context.rank];
      report.any_bulk = op_.scratch.summary.longest_bulk;
    });
    team_.beside(1, call_.local_experts, [&](int local) {
      op_.context.report->counts[local] =
          scratch_.total[op_.context.rank * plan_.experts_per_rank + local];
    });
  }

  // One team calls this. `first` has each source's first arrival.
  FERRY_SHARED void record(const int32_t* first) const {
    const int first_place = op_.context.rank * plan_.experts_per_rank;
    team_.beside(1, call_.local_experts,
                 [&](int local) { call_.out_counts[local] = scratch_.total[first_place + local]; });
    if (op_.context.traced()) [[unlikely]]
      note_load(first_place);
    if (call_.replay) return;
    State& state = op_.state();
    team_.beside(2, plan_.ranks + 1, [&](int p) {
      const bool end = p == plan_.ranks;
      plan_.sources()[p] = {end ? 0 : static_cast<int32_t>(op_.everyone[p].tokens), first[p]};
      if (!end) return;
      plan_.head().stamp = static_cast<int64_t>((op_.context.identity + op_.sequence()) << 1 | 1);
    });
    team_.beside(3, plan_.bins(), [&](int bin) {
      plan_.base()[bin] = scratch_.base[bin];
      if (bin >= plan_.places() || scratch_.total[bin] == 0) return;
      const bool placed = op_.headers[0].shape.field[Shape::kPlacement] != 0;
      const int expert = placed ? state.placement.expert[bin] : bin;
      if (expert >= 0) team_.accumulate(state.load[expert], scratch_.total[bin]);
    });
  }

  // On one node, every team ends its receive step with this.
  FERRY_SHARED void finish(const Delivery<Team>& delivery) const {
    if (!op_.last_to_receive(call_.format.total_bytes(), /*may_release=*/false)) return;
    if (!op_.succeeded()) [[unlikely]]
      wipe(delivery);
    op_.finish(/*awaited=*/false);
    op_.answer();
  }

  // After a failure.
  FERRY_SHARED void wipe(const Delivery<Team>& delivery) const {
    team_.spread(call_.replay ? 0 : 1, [&](int) { plan_.head().stamp = 0; });
    team_.spread(call_.local_experts, [&](int local) { call_.out_counts[local] = 0; });
    delivery.columns().clear_ids({0, static_cast<int>(call_.offer.data.rows)});
  }

 private:
  FERRY_SHARED void note_load(int first_place) const {
    Ledger& ledger = *op_.context.probe.ledger;
    const Placement& placement = op_.state().placement;
    team_.beside(4, call_.local_experts, [&](int local) {
      const int place = first_place + local;
      const int64_t expert = placement.stamp != 0 ? placement.expert[place] : place;
      ledger.load[local] = (expert + 1) << 32 | scratch_.total[place];
      if (local == 0) ledger.loaded = op_.sequence();
    });
  }

  const Operation<Team>& op_;
  Team& team_;
  const DispatchCall& call_;
  const Plan& plan_;
  const DispatchScratch& scratch_;
};

}  // namespace ferry
