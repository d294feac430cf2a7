// The local steps of a backward pass. The rest of it is a dispatch or a combine with the plan.
#pragma once

#include "core/runs.h"
#include "engine/protocol/local_args.h"

namespace ferry {

// Calls body(span) on each local expert's rows, and returns where the last one's alignment gap
// ends.
template <class Body>
FERRY_DEVICE_FN int for_each_expert(const ExpertRows& experts, Body body) {
  const bool masked = experts.plan.layout == FERRY_LAYOUT_MASKED;
  int64_t first = 0;
  for (int local = 0; local < experts.counts.rows; ++local) {
    const int64_t room = masked ? experts.capacity : experts.rows - first;
    const int64_t count = std::clamp<int64_t>(experts.counts.at(local), 0, room);
    body(Span{static_cast<int>(first), static_cast<int>(count)});
    first += masked ? room : std::min(round_up(count, experts.alignment), room);
  }
  return static_cast<int>(first);
}

template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const DotAndScale& call) {
  DotAndScaleJobs jobs = call.jobs;
  for_each_expert(call.experts, [&](Span rows) {
    jobs.first = rows.begin;
    jobs.count = rows.count;
    cta.dot_and_scale(jobs);
    jobs.earlier += rows.count;
  });
}

// Zeroes the rows that a capacity has left spare.
template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const UnusedRows& call) {
  const ExpertRows& experts = call.experts;
  const Plan& plan = experts.plan;
  const auto clear = [&](int begin, int end) {
    const Span own = split(end - begin, cta.count(), cta.index());
    cta.zero(call.x.row(begin + own.begin), own.count * call.x.pitch);
    for (int column = cta.index(); column < call.format.scales; column += cta.count()) {
      cta.for_each(end - begin, [&](int i) {
        std::byte* scale = call.x.row_scales(begin + i) + column * call.x.scale_step;
        for (int b = 0; b < call.format.scale_bytes; ++b) scale[b] = std::byte{0};
      });
    }
  };
  if (plan.layout == FERRY_LAYOUT_MASKED) {
    for_each_expert(experts, [&](Span rows) { clear(rows.end(), rows.begin + experts.capacity); });
  } else if (plan.by_rank()) {
    clear(plan.arrivals_from(0, plan.ranks).count, experts.rows);
  } else {
    clear(for_each_expert(experts, [](Span) {}), experts.rows);
  }
}

}  // namespace ferry
