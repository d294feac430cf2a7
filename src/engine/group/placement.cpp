// Checks a placement table, and builds the index by expert that the kernels read.
#include "engine/group/placement.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/system.h"
#include "engine/group/settings.h"

namespace ferry {

ExpertCounts ExpertCounts::by_default(int num_experts, int ranks, int rank) {
  const int each = default_experts_per_rank(num_experts, ranks);
  return {num_experts, each, std::clamp(num_experts - rank * each, 0, each)};
}

void index_placement(std::span<const int32_t> table, int experts_per_rank, int num_experts,
                     bool partial, Placement& placement) {
  std::vector<std::vector<int16_t>> physical_experts(num_experts);
  for (size_t physical_id = 0; physical_id < table.size(); ++physical_id) {
    const int expert = table[physical_id];
    require(expert >= -1 && expert < num_experts, "the table gives rank ",
            physical_id / experts_per_rank, " the expert ", expert, ", but ids must be from 0 to ",
            num_experts - 1, ", or -1 for an empty place");
    placement.expert[physical_id] = static_cast<int16_t>(expert);
    if (expert >= 0) physical_experts[expert].push_back(static_cast<int16_t>(physical_id));
  }
  int16_t* next = placement.physical_experts;
  for (int expert = 0; expert < num_experts; ++expert) {
    require(partial || !physical_experts[expert].empty(), "the table gives expert ", expert,
            " no place");
    placement.first[expert] = static_cast<int16_t>(next - placement.physical_experts);
    next = std::ranges::copy(physical_experts[expert], next).out;
  }
  std::fill(placement.first + num_experts, std::end(placement.first),
            next - placement.physical_experts);
  placement.experts_per_rank = experts_per_rank;
  placement.experts = num_experts;
  placement.hash = static_cast<int64_t>(hash_bytes(table.data(), table.size_bytes()) | 1);
}

}  // namespace ferry
