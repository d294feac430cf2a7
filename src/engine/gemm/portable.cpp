#include "engine/gemm/portable.h"

#include <array>

#include "engine/kernels/experts/epilogues.h"

namespace ferry::cpu {
namespace {

constexpr int kMostRows = 64;

using Sums = std::array<float, kTileColumns>;

// An operand's values, by their line (a row of `a`, or a column of `b`) and their depth.
struct Operand {
  const Bf16* data;
  int64_t line_step;
  int64_t depth_step;

  [[nodiscard]] float at(int64_t line, int64_t depth) const {
    return std::bit_cast<float>(uint32_t{data[line * line_step + depth * depth_step]} << 16);
  }
};

Operand operand_b(const GemmCall& call, int expert) {
  const int64_t matrix = int64_t{call.width} * call.columns;
  switch (call.kind) {
    case GemmCall::kGateUp:
      return {call.b + 2 * matrix * expert, call.width, 1};
    case GemmCall::kDown:
      return {call.b + matrix * expert, call.width, 1};
    case GemmCall::kWeightGradient:
      return {call.b, 1, call.columns};
    default:
      return {call.b + matrix * expert, 1, call.columns};
  }
}

Sums multiply_row(const GemmCall& call, const TilePair& pair, int first_column, int row) {
  const Operand a = call.kind == GemmCall::kWeightGradient ? Operand{call.a, 1, call.width}
                                                           : Operand{call.a, call.width, 1};
  const Operand b = operand_b(call, pair.expert);
  const int second = first_column + (call.kind == GemmCall::kGateUp ? call.columns : kGemmBlock);
  const bool both = call.kind == GemmCall::kGateUp || second < call.columns;
  Sums sums{};
  for (int k = pair.depth.begin; k < pair.depth.end(); ++k) {
    const float factor = a.at(row, k);
    for (int i = 0; i < kGemmBlock; ++i) {
      sums[i] += factor * b.at(first_column + i, k);
      if (both) sums[kGemmBlock + i] += factor * b.at(second + i, k);
    }
  }
  return sums;
}

template <class MakeEpilogue>
void finish_row(const Sums& sums, TileLane lane, int row, MakeEpilogue make) {
  float dot = 0;
  for (int first = 0; first < kGemmBlock; first += kVectorColumns, lane.column += kVectorColumns) {
    const auto epilogue = make(lane);
    const auto vector = [&](int block) {
      return Bf16Vector::of<PortableMath>(
          [&](int i) { return sums[block * kGemmBlock + first + i]; });
    };
    if constexpr (requires { epilogue.store_dot(row, dot); }) {
      dot += epilogue.finish(row, vector(0), vector(1), epilogue.load(row));
      epilogue.store_dot(row, dot);
    } else {
      epilogue.finish(row, vector(0), vector(1), epilogue.load(row));
    }
  }
}

template <GemmCall::Kind kKind>
void multiply_as(const GemmCall& call, int thread, int threads) {
  with_epilogue<PortableMath, kKind>(call, [&](auto make) {
    TileOrder order(call, kMostRows);
    for (int index = 2 * thread;; index += index % 2 == 0 ? 1 : 2 * threads - 1) {
      const TilePair pair = order.at(index / 2);
      if (pair.expert < 0) return;
      const int tile = pair.first_column_tile + index % 2;
      const int column = tile * call.tile_columns();
      for (int row = pair.rows.begin; row < pair.rows.end() && column < call.columns; ++row)
        finish_row(multiply_row(call, pair, column, row), {pair.expert, tile, column}, row, make);
    }
  });
}

}  // namespace

void multiply(const GemmCall& call, int thread, int threads) {
  switch (call.kind) {
    case GemmCall::kGateUp:
      return multiply_as<GemmCall::kGateUp>(call, thread, threads);
    case GemmCall::kGateUpGradient:
      return multiply_as<GemmCall::kGateUpGradient>(call, thread, threads);
    default:
      return multiply_as<GemmCall::kDown>(call, thread, threads);
  }
}

}  // namespace ferry::cpu
