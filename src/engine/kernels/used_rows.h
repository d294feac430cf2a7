// Copies a combine's input, but only the rows that its plan has filled.
#pragma once

#include "engine/protocol/local_args.h"

namespace ferry {

// All of the CTAs call this.
template <class Cta>
FERRY_DEVICE_FN void copy_used_rows(Cta& cta, const UsedRows& rows) {
  const Plan& plan = rows.plan;
  const int arrivals = plan.arrivals_from(0, plan.ranks).count;
  in_pieces({0, plan.width()}, kFewTerms, [&](Span members) {
    cta.copy_rows(arrivals, members.count, rows.bytes, [&](int arrival, int k) -> Copy {
      if (members.begin + k >= plan.arrivals()[arrival].local_slots) return {};
      const int row = plan.local_slots(arrival)[members.begin + k].row;
      return {rows.x.data + row * rows.x.pitch, rows.out.data + row * rows.out.pitch, nullptr};
    });
  });
}

}  // namespace ferry
