// What a dispatch writes besides its rows: the counts, the rest of its plan, the experts' load, and
// the rows of the output that no token fills.
#pragma once

#include "engine/kernels/dispatch/topk_output.h"

namespace ferry {

template <class Cta>
class Epilogue : DispatchBase {
  static constexpr FirstWarp kCountWarps{14};   // Write each local expert's count.
  static constexpr FirstWarp kSourceWarps{12};  // Write the plan's table of sources.
  static constexpr FirstWarp kBinWarps{10};     // Write the plan's base rows, and add to the load.
  static constexpr FirstWarp kTraceWarps{0};    // Give the load to the trace.

 public:
  FERRY_DEVICE_FN Epilogue(const Operation<Cta>& op, const DispatchBase& base)
      : DispatchBase(base), op_(op), cta_(op.cta) {}

  // Tells a host that is waiting to allocate the output how large it must be. Operation::answer
  // publishes this.
  FERRY_DEVICE_FN void report_rows() const {
    cta_.for_each(1, [&](int) {
      Report& report = *context_.report;
      report.rows = scratch_.rows[context_.rank];
      report.arrivals = scratch_.total[plan_.physical_experts() + context_.rank];
      report.any_large = op_.scratch.summary.longest_large;
    });
    cta_.for_each_on(kCountWarps, call_.local_experts, [&](int local) {
      context_.report->counts[local] =
          scratch_.total[context_.rank * plan_.experts_per_rank + local];
    });
  }

  // Writes the counts, the plan's head and the load. One CTA calls this. `first` has each source's
  // first arrival.
  FERRY_DEVICE_FN void record(const int32_t* first) const {
    const int first_physical_id = context_.rank * plan_.experts_per_rank;
    cta_.for_each_on(kCountWarps, call_.local_experts, [&](int local) {
      call_.out_counts[local] = scratch_.total[first_physical_id + local];
    });
    if (context_.traced()) [[unlikely]]
      trace_load(first_physical_id);
    if (call_.reuses_plan) return;
    State& state = op_.state();
    cta_.for_each_on(kSourceWarps, plan_.ranks + 1, [&](int p) {
      const bool end = p == plan_.ranks;
      plan_.sources()[p] = {end ? 0 : static_cast<int32_t>(op_.everyone[p].tokens), first[p]};
      if (!end) return;
      plan_.head().id = static_cast<int64_t>((context_.identity + op_.sequence()) << 1 | 1);
    });
    cta_.for_each_on(kBinWarps, plan_.bins(), [&](int bin) {
      plan_.base()[bin] = scratch_.base[bin];
      if (bin >= plan_.physical_experts() || scratch_.total[bin] == 0) return;
      const bool placed = op_.headers[0].shape.field[Shape::kPlacement] != 0;
      const int expert = placed ? state.placement.expert[bin] : bin;
      if (expert >= 0) cta_.accumulate(state.load[expert], scratch_.total[bin]);
    });
  }

  // Zeroes the padding of swizzled scales and the alignment gaps, or in the rank layout sets the
  // spare rows' ids to -1. The CTAs share the work.
  FERRY_DEVICE_FN void clear_unused_rows() const {
    if (call_.swizzles()) [[unlikely]]
      pad_scales();
    if (!plan_.by_rank() && call_.alignment == 1) return;
    const Region out = own_output();
    if (plan_.by_rank()) {
      const int used = op_.scratch.first[plan_.ranks];
      const Span spare = split(std::max(0, out.rows - used), cta_.count(), cta_.index());
      return topk_output().clear_ids({used + spare.begin, spare.count});
    }
    const int first_physical_id = me_ * plan_.experts_per_rank;
    for (int local = cta_.index(); local < call_.local_experts; local += cta_.count()) {
      const int64_t count = scratch_.total[first_physical_id + local];
      const int64_t start = scratch_.start[first_physical_id + local];
      const int64_t room =
          plan_.layout == FERRY_LAYOUT_MASKED ? call_.header.capacity : out.rows - start;
      const int begin = static_cast<int>(start + count);
      const int rows = static_cast<int>(std::min(round_up(count, call_.alignment), room) - count);
      if (rows <= 0) continue;
      cta_.zero(out.row(begin), rows * out.pitch);
      if (call_.out_weights != nullptr) {
        cta_.for_each(rows, [&](int i) { call_.out_weights[begin + i] = 0; });
      }
      const int scales = call_.format.scales;
      in_pieces({begin, scales > 0 ? rows : 0}, INT32_MAX / std::max(scales, 2), [&](Span piece) {
        cta_.for_each(piece.count * scales, [&](int i) {
          std::byte* scale = out.row_scales(piece.begin + i / scales) + i % scales * out.scale_step;
          for (int b = 0; b < call_.format.scale_bytes; ++b) scale[b] = std::byte{0};
        });
      });
    }
  }

  // On one node, every CTA ends its receive phase with this.
  FERRY_DEVICE_FN void finish() const {
    if (!op_.last_to_receive(call_.format.total_bytes(), /*may_release=*/false)) return;
    if (!op_.succeeded()) [[unlikely]]
      clear_outputs();
    op_.finish(/*awaited=*/false);
    op_.answer();
  }

  // After a failure, makes the outputs say that no token came.
  FERRY_DEVICE_FN void clear_outputs() const {
    cta_.for_each(call_.reuses_plan ? 0 : 1, [&](int) {
      const bool overflowed = op_.scratch.verdict.code == Fault::kOverflowed;
      plan_.head() = {0, overflowed ? 1 : 0};
      if (overflowed && call_.overflow != nullptr) *call_.overflow = 1;
    });
    cta_.for_each(call_.local_experts, [&](int local) { call_.out_counts[local] = 0; });
    topk_output().clear_ids({0, static_cast<int>(call_.output_address.data.rows)});
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN TopkOutput<Cta> topk_output() const { return {op_, *this}; }

  // Fills the last tiles of each block of swizzled scales. No peer writes these words.
  FERRY_DEVICE_FN void pad_scales() const {
    const Region out = own_output();
    const int rows = out.rows_in_block();
    const int padding = -rows & (kSwizzleRows - 1);
    if (padding == 0) return;
    std::byte* block = out.scales;
    for (int first = 0; first < out.rows; first += rows, block += out.block_pitch) {
      for (int word = cta_.index(); word < call_.format.scales; word += cta_.count()) {
        cta_.for_each(padding, [&](int i) {
          const int64_t at = swizzled_offset(rows + i, out.scale_pitch) + word * out.scale_step;
          *reinterpret_cast<uint32_t*>(block + at) = 0;
        });
      }
    }
  }

  FERRY_DEVICE_FN void trace_load(int first_physical_id) const {
    TraceCounters& counters = *context_.trace.counters;
    const Placement& placement = op_.state().placement;
    cta_.for_each_on(kTraceWarps, call_.local_experts, [&](int local) {
      const int physical_id = first_physical_id + local;
      const int64_t expert = placement.hash != 0 ? placement.expert[physical_id] : physical_id;
      counters.load[local] = (expert + 1) << 32 | scratch_.total[physical_id];
      if (local == 0) counters.loaded = op_.sequence();
    });
  }

  const Operation<Cta>& op_;
  Cta& cta_;
};

}  // namespace ferry
