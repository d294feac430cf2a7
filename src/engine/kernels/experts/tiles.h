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
  Span rows;     // Of `out`, or in a weight gradient, of the expert's matrix in it.
  Span depth;    // The inner dimension: columns of `a`, or in a weight gradient, its rows.
  int32_t down;  // The expert's tiles in one column.
  int32_t gemm;  // Which of the launch's.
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

  // Those of an expert that has so many rows.
  [[nodiscard]] FERRY_HOST_DEVICE int pairs(int rows) const { return down(rows) * across_; }

  // No counts give all the experts more than this.
  [[nodiscard]] int64_t most_pairs() const {
    if (of_weights()) return int64_t{call_.experts} * pairs(0);
    return (int64_t{std::min(call_.experts, call_.rows)} + call_.rows / most_rows_) * across_;
  }

  // `index` counts from the expert's first pair.
  [[nodiscard]] FERRY_HOST_DEVICE TilePair at(int expert, Span expert_rows, int index) const {
    const int tiles = down(expert_rows.count);
    const int top = quotient(index, kBand * across_) * kBand;
    const int height = std::min(int{kBand}, tiles - top);
    const int in_band = index - top * across_;
    const int column = quotient(in_band, height);
    const int row_tile = top + in_band - column * height;
    if (of_weights()) {
      const Span rows = common({row_tile * most_rows_, most_rows_}, {0, call_.width});
      return {expert, left_ + 2 * column, rows, expert_rows, tiles};
    }
    // The rows are shared out evenly, since a tile with very few would wait for its weights.
    const Span units = split((expert_rows.count - 1) / row_unit_ + 1, tiles, row_tile);
    const int begin = units.begin * row_unit_;
    return {
        expert,
        left_ + 2 * column,
        {expert_rows.begin + begin, std::min(units.count * row_unit_, expert_rows.count - begin)},
        {0, call_.width},
        tiles};
  }

 private:
  static constexpr int kBand = 8;

  [[nodiscard]] FERRY_HOST_DEVICE bool of_weights() const {
    return call_.kind == GemmCall::kWeightGradient;
  }
  [[nodiscard]] FERRY_HOST_DEVICE int down(int expert_rows) const {
    const int rows = of_weights() ? call_.width : expert_rows;
    return rows > 0 ? quotient(rows - 1, most_rows_) + 1 : 0;
  }

  const GemmCall& call_;
  int most_rows_;
  int row_unit_;
  int left_;  // The first column tile.
  int across_;
};

}  // namespace ferry
