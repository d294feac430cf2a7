// Which experts each rank holds. A physical expert is one position in the table [ranks,
// experts_per_rank], and an expert with replicas has several.
#pragma once

#include <span>

#include "engine/protocol/window.h"

namespace ferry {

// The numbers of experts in one dispatch, as its rank sees them.
struct ExpertCounts {
  int num_experts;
  int experts_per_rank;
  int local_experts;

  // With no placement table, expert e is physical expert e.
  static ExpertCounts by_default(int num_experts, int ranks, int rank);
};

// Checks a table [ranks, experts_per_rank] of expert ids, and indexes it by expert. Only a
// `partial` table may leave an expert out.
void index_placement(std::span<const int32_t> table, int experts_per_rank, int num_experts,
                     bool partial, Placement& placement);

}  // namespace ferry
