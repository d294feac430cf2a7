// Which experts each rank holds.
#pragma once

#include <span>

#include "engine/protocol/window.h"

namespace ferry {

// The places of one dispatch, as its rank sees them.
struct ExpertCounts {
  int num_experts;
  int experts_per_rank;
  int local_experts;

  // Expert e has place e.
  static ExpertCounts by_default(int num_experts, int ranks, int rank);
};

// Checks a table [ranks, experts_per_rank] of expert ids, and indexes it by expert. Only in a
// `partial` one may an expert have no place.
void index_placement(std::span<const int32_t> table, int experts_per_rank, int num_experts,
                     bool partial, Placement& placement);

}  // namespace ferry
