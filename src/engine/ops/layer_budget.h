// How a layer divides a rank's SMs between its GEMMs and the rows that move beside them.
#pragma once

#include <algorithm>

#include "engine/bootstrap/node.h"

namespace ferry {

// A GEMM's `depth` is its multiply-adds for each element of a row that moves.
class LayerBudget {
 public:
  explicit LayerBudget(const Node& node)
      : ctas_(node.cta_budget()),
        ranks_(node.settings().ranks),
        one_node_(node.network() == nullptr),
        link_gb_per_s_(ranks_ > 1 ? node.device()->traits().link_gb_per_s : 0) {}

  // The tensor cores multiply FP8 twice as fast.
  static int depth(int multiply_adds, bool in_fp8) { return multiply_adds / (in_fp8 ? 2 : 1); }

  [[nodiscard]] int gemm() const { return ctas_.most; }
  // For a dispatch or a combine with no GEMM beside it. Between nodes it has its usual number.
  // A lone rank knows how many rows will come, and for a few, fewer CTAs start sooner.
  [[nodiscard]] int alone(const ferry_tensor& x, int64_t topk) const {
    const int most = ctas_.small_batch_ctas;
    if (ranks_ > 1) return one_node_ ? most : 0;
    constexpr double kElementsAnSm = 1 << 15;
    const auto elements = static_cast<double>(x.shape[0]) * static_cast<double>(x.shape[1]) *
                          static_cast<double>(topk);
    return static_cast<int>(std::clamp<double>(elements / kElementsAnSm, ceil_div(most, 2), most));
  }
  [[nodiscard]] int pullers(int depth) const { return std::min(beside(kPull, depth), kMaxPullers); }
  [[nodiscard]] int combine(int depth) const {
    return beside(ranks_ > 1 ? kCombine : kLocalSums, depth);
  }

  // Fewer slices leave more of the combine to the end. More cost a launch each, and make its rows
  // short, which only a link to hide repays. Every rank must find the same number.
  [[nodiscard]] int slices(int hidden) const {
    return ranks_ > 1 ? std::clamp(hidden / 1024, 1, 4) : std::clamp(hidden / 2048, 1, 2);
  }

 private:
  // What one of an H100's SMs does.
  struct Rates {
    // The multiply-adds in the time of moving an element, and half as many again: SMs that finish
    // early go back to the GEMM, whereas too few hold it up.
    int cost;
    int link_gb_per_s;
  };
  static constexpr Rates kPull{270, 27};
  static constexpr Rates kLocalSums{375, 16};
  static constexpr Rates kCombine{800, 16};  // Among ranks, most rows are added up twice.

  // A GEMM keeps one cluster until the launch beside it has ended. Together they stay within what
  // a rank may hold while it waits for peers.
  [[nodiscard]] int beside(Rates rates, int depth) const {
    const int in_step = ceil_div(ctas_.most * rates.cost, rates.cost + depth);
    const auto wanted =
        static_cast<int>(round_up(std::max(in_step, link_gb_per_s_ / rates.link_gb_per_s), 2));
    return std::max(std::min(wanted, ctas_.small_batch_ctas - 2), 1);
  }

  const CtaBudget& ctas_;
  int ranks_;
  bool one_node_;
  int link_gb_per_s_;
};

}  // namespace ferry
