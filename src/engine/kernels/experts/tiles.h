// Cuts a grouped GEMM into tiles, and numbers them. No tile splits the inner dimension, so a row's
// bits do not depend on which tile has it.
#pragma once

#include "core/limits.h"
#include "core/runs.h"
#include "engine/protocol/gemm_args.h"

namespace ferry {

// A tile's rows are loaded in steps of this many.
inline constexpr int kRowStep = 16;

// Two tiles side by side, which share their rows of `a`.
struct alignas(16) TilePair {
  int32_t expert;  // Negative past the last pair.
  int32_t first_column_tile;
  Span rows;   // Of `out`, or in a weight gradient, of the expert's matrix in it.
  Span depth;  // The inner dimension: columns of `a`, or in a weight gradient, its rows.
};

// The pairs go expert by expert. Within one they go down a band of rows, then across, and then to
// the next band, so that those which run at the same time share their operands in the cache.
class TileOrder {
 public:
  // An expert's rows are cut at multiples of `row_unit`, which divides `most_rows`.
  FERRY_HOST_DEVICE TileOrder(const GemmCall& call, int most_rows, int row_unit)
      : call_(call),
        most_rows_(most_rows),
        row_unit_(row_unit),
        left_(call.slice.begin / call.tile_columns()),
        across_(ceil_div(call.slice.count, 2 * call.tile_columns())) {}

  // `index` must not be lower than it was in the last call.
  FERRY_HOST_DEVICE TilePair at(int index) {
    while (index >= end_) {
      if (expert_ + 1 == call_.experts) return {.expert = -1};
      enter_next_expert();
    }
    const int within = index - (end_ - down_ * across_);
    const int top = quotient(within, kBand * across_) * kBand;
    const int height = std::min(int{kBand}, down_ - top);
    const int in_band = within - top * across_;
    const int column = quotient(in_band, height);
    const Span rows = rows_of(top + in_band - column * height);
    if (of_weights()) return {expert_, left_ + 2 * column, rows, expert_rows_};
    return {expert_,
            left_ + 2 * column,
            {expert_rows_.begin + rows.begin, rows.count},
            {0, call_.width}};
  }

 private:
  static constexpr int kBand = 8;

  [[nodiscard]] FERRY_HOST_DEVICE bool of_weights() const {
    return call_.kind == GemmCall::kWeightGradient;
  }

  FERRY_HOST_DEVICE void enter_next_expert() {
    const int begin = expert_rows_.end();
    expert_rows_ = {begin, std::clamp(call_.counts[++expert_], 0, call_.rows - begin)};
    const int rows = of_weights() ? call_.width : expert_rows_.count;
    down_ = rows > 0 ? quotient(rows - 1, most_rows_) + 1 : 0;
    end_ += down_ * across_;
  }

  // An expert's rows are shared out evenly, since a tile with very few would wait for its weights.
  [[nodiscard]] FERRY_HOST_DEVICE Span rows_of(int row_tile) const {
    if (of_weights()) return common({row_tile * most_rows_, most_rows_}, {0, call_.width});
    const Span steps = split((expert_rows_.count - 1) / row_unit_ + 1, down_, row_tile);
    const int begin = steps.begin * row_unit_;
    return {begin, std::min(steps.count * row_unit_, expert_rows_.count - begin)};
  }

  const GemmCall& call_;
  int most_rows_;
  int row_unit_;
  int left_;  // The first column tile.
  int across_;
  int expert_ = -1;
  Span expert_rows_{0, 0};
  int down_ = 0;  // The expert's tiles in one column.
  int end_ = 0;   // The index past its last pair.
};

}  // namespace ferry
