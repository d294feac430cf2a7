// How a layer divides a rank's SMs between its GEMMs and the rows that move beside them.
#pragma once

#include <algorithm>

#include "engine/bootstrap/node.h"

namespace ferry {

inline int tuned(const char* name, int otherwise) {
  const std::string given = env_var(name);
  return given.empty() ? otherwise : std::stoi(given);
}

// A GEMM's `depth` is its multiply-adds for each element of a row that moves.
class LayerBudget {
 public:
  explicit LayerBudget(const Node& node)
      : ctas_(node.cta_budget()),
        ranks_(node.settings().ranks),
        one_node_(node.network() == nullptr),
        for_link_(ranks_ > 1 ? node.device()->traits().default_channels : DefaultChannels{}) {}

  [[nodiscard]] int gemm() const { return ctas_.most; }
  // For a dispatch or a combine with no GEMM beside it. Between nodes it has its usual number.
  [[nodiscard]] int alone() const { return one_node_ ? ctas_.small_batch_ctas : 0; }
  [[nodiscard]] int pullers(int depth) const {
    return std::min(tuned("FERRY_T_PULL", beside(kPullCost, depth, for_link_.rank_layout)), kMaxPullers);
  }
  [[nodiscard]] int combine(int depth) const {
    return tuned("FERRY_T_COMB", beside(kCombineCost, depth, for_link_.expert_layout));
  }

  // Fewer slices leave more of the combine to the end. More cost a launch each, and make its rows
  // short, which only a link to hide repays. Every rank must find the same number.
  [[nodiscard]] int slices(int hidden) const {
    constexpr int kFewestColumns = 1024;
    return tuned("FERRY_T_SLICES", std::clamp(hidden / kFewestColumns, 1, ranks_ > 1 ? 4 : 2));
  }

 private:
  // The multiply-adds that an H100's SM does while it could move an element, and half as many
  // again: SMs that finish early go back to the GEMM, whereas too few hold it up.
  static constexpr int kPullCost = 270;
  static constexpr int kCombineCost = 375;

  // A GEMM keeps one cluster until the launch beside it has ended. Together they stay within what
  // a rank may hold while it waits for peers.
  [[nodiscard]] int beside(int cost, int depth, int for_link) const {
    const int in_step = 2 * ceil_div(ctas_.most * cost, 2 * (cost + depth));
    return std::max(std::min(std::max(in_step, for_link), ctas_.small_batch_ctas - 2), 1);
  }

  const CtaBudget& ctas_;
  int ranks_;
  bool one_node_;
  DefaultChannels for_link_;
};

}  // namespace ferry
