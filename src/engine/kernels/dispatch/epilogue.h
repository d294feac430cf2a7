// What a dispatch leaves behind besides its rows: counts, the rest of its plan, and the load.
#pragma once

#include "engine/kernels/dispatch/copy_lists.h"

namespace ferry {

template <class Cta>
class Epilogue {
 public:
  FERRY_DEVICE_FN Epilogue(const Operation<Cta>& op, const DispatchCall& call,
                           const DispatchScratch& scratch)
      : op_(op), cta_(op.cta), call_(call), plan_(call.plan), scratch_(scratch) {}

  // For a host that is waiting to allocate the output.
  FERRY_DEVICE_FN void report_rows() const {
    cta_.for_each(1, [&](int) {
      Report& report = *op_.context.report;
      report.rows = scratch_.rows[op_.context.rank];
      report.arrivals = scratch_.total[plan_.physical_experts() + op_.context.rank];
      report.any_bulk = op_.scratch.summary.longest_bulk;
    });
    cta_.for_each_on(1, call_.local_experts, [&](int local) {
      op_.context.report->counts[local] =
          scratch_.total[op_.context.rank * plan_.experts_per_rank + local];
    });
  }

  // One CTA calls this. `first` has each source's first arrival.
  FERRY_DEVICE_FN void record(const int32_t* first) const {
    const int first_physical_id = op_.context.rank * plan_.experts_per_rank;
    cta_.for_each_on(1, call_.local_experts, [&](int local) {
      call_.out_counts[local] = scratch_.total[first_physical_id + local];
    });
    if (op_.context.traced()) [[unlikely]]
      note_load(first_physical_id);
    if (call_.replay) return;
    State& state = op_.state();
    cta_.for_each_on(2, plan_.ranks + 1, [&](int p) {
      const bool end = p == plan_.ranks;
      plan_.sources()[p] = {end ? 0 : static_cast<int32_t>(op_.everyone[p].tokens), first[p]};
      if (!end) return;
      plan_.head().id = static_cast<int64_t>((op_.context.identity + op_.sequence()) << 1 | 1);
    });
    cta_.for_each_on(3, plan_.bins(), [&](int bin) {
      plan_.base()[bin] = scratch_.base[bin];
      if (bin >= plan_.physical_experts() || scratch_.total[bin] == 0) return;
      const bool placed = op_.headers[0].shape.field[Shape::kPlacement] != 0;
      const int expert = placed ? state.placement.expert[bin] : bin;
      if (expert >= 0) cta_.accumulate(state.load[expert], scratch_.total[bin]);
    });
  }

  // On one node, every CTA ends its receive step with this.
  FERRY_DEVICE_FN void finish(const CopyLists<Cta>& copy_lists) const {
    if (!op_.last_to_receive(call_.format.total_bytes(), /*may_release=*/false)) return;
    if (!op_.succeeded()) [[unlikely]]
      wipe(copy_lists);
    op_.finish(/*awaited=*/false);
    op_.answer();
  }

  // After a failure.
  FERRY_DEVICE_FN void wipe(const CopyLists<Cta>& copy_lists) const {
    cta_.for_each(call_.replay ? 0 : 1, [&](int) { plan_.head().id = 0; });
    cta_.for_each(call_.local_experts, [&](int local) { call_.out_counts[local] = 0; });
    copy_lists.topk_output().clear_ids({0, static_cast<int>(call_.output_address.data.rows)});
  }

 private:
  FERRY_DEVICE_FN void note_load(int first_physical_id) const {
    TraceCounters& counters = *op_.context.trace.counters;
    const Placement& placement = op_.state().placement;
    cta_.for_each_on(4, call_.local_experts, [&](int local) {
      const int physical_id = first_physical_id + local;
      const int64_t expert = placement.hash != 0 ? placement.expert[physical_id] : physical_id;
      counters.load[local] = (expert + 1) << 32 | scratch_.total[physical_id];
      if (local == 0) counters.loaded = op_.sequence();
    });
  }

  const Operation<Cta>& op_;
  Cta& cta_;
  const DispatchCall& call_;
  const Plan& plan_;
  const DispatchScratch& scratch_;
};

}  // namespace ferry
