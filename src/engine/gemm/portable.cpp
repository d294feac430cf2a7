#include "engine/gemm/portable.h"

#include <algorithm>
#include <array>

#include "engine/kernels/experts/epilogues.h"
#include "engine/kernels/experts/inner_scale.h"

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
  const auto* b = static_cast<const Bf16*>(call.b);
  const int64_t matrix = int64_t{call.width} * call.columns;
  switch (call.kind) {
    case GemmCall::kGateUp:
      return {b + 2 * matrix * expert, call.width, 1};
    case GemmCall::kDown:
      return {b + matrix * expert, call.width, 1};
    case GemmCall::kWeightGradient:
      return {b, 1, call.columns};
    default:
      return {b + matrix * expert, 1, call.columns};
  }
}

Sums multiply_row(const GemmCall& call, const TilePair& pair, int first_column, int row) {
  const auto* rows = static_cast<const Bf16*>(call.a);
  const Operand a = call.kind == GemmCall::kWeightGradient ? Operand{rows, 1, call.width}
                                                           : Operand{rows, call.width, 1};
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

constexpr std::array<float, 256> kE4m3 = [] {
  std::array<float, 256> values{};
  for (uint32_t byte = 0; byte < values.size(); ++byte) {
    const uint32_t exponent = byte >> 3 & 15;
    const uint32_t steps = exponent == 0 ? byte & 7 : (8 + (byte & 7)) << (exponent - 1);
    const float size =
        (byte & 0x7f) == 0x7f ? std::bit_cast<float>(kNan32) : static_cast<float>(steps) / 512;
    values[byte] = byte < 128 ? size : -size;
  }
  return values;
}();

// To nearest even. It saturates.
uint8_t to_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  const float size = std::min(std::fabs(value), kFp8Max);
  const float step = std::ldexp(1.0F, std::max(std::ilogb(size), -6) - 3);
  const float* found = std::lower_bound(kE4m3.data(), &kE4m3[0x7f], std::rint(size / step) * step);
  return static_cast<uint8_t>((std::signbit(value) ? 0x80 : 0) | (found - kE4m3.data()));
}

// The row times kFp8Group lines of `b`, which are counted through all the experts.
Sums multiply_row_in_fp8(const GemmCall& call, int64_t first_line, int64_t row) {
  const int groups = call.width / kFp8Group;
  const auto* a = static_cast<const uint8_t*>(call.a) + row * call.width;
  const auto* b = static_cast<const uint8_t*>(call.b) + first_line * call.width;
  const float* a_scales = call.fp8.a_scales + row * groups;
  const float* b_scales = call.fp8.b_scales + first_line / kFp8Group * groups;
  Sums sums{};
  for (float& sum : sums) {
    for (int group = 0; group < groups; ++group) {
      float part = 0;
      for (int k = group * kFp8Group; k < (group + 1) * kFp8Group; ++k)
        part += kE4m3[a[k]] * kE4m3[b[k]];
      sum = std::fma(part, a_scales[group] * b_scales[group], sum);
    }
    b += call.width;
  }
  return sums;
}

Bf16Vector rounded(const Sums& sums, int first) {
  return Bf16Vector::of<PortableMath>([&](int i) { return sums[first + i]; });
}

template <class MakeEpilogue>
void quantize_row(const GemmCall& call, TileLane lane, int row, MakeEpilogue make) {
  const int64_t line = int64_t{2} * lane.expert * call.columns + lane.column;
  const Sums gates = multiply_row_in_fp8(call, line, row);
  const Sums ups = multiply_row_in_fp8(call, line + call.columns, row);
  const int64_t start = int64_t{row} * call.columns + lane.column;
  std::array<Bf16Vector, kFp8Group / kVectorColumns> inner{};
  std::array<float, inner.size()> peaks{};
  for (size_t v = 0; v < inner.size(); ++v, lane.column += kVectorColumns) {
    const int first = static_cast<int>(v) * kVectorColumns;
    inner[v] = make(lane).inner(rounded(gates, first), rounded(ups, first));
    for (int i = 0; i < kVectorColumns; ++i) peaks[v] = std::fmax(peaks[v], std::fabs(inner[v][i]));
  }
  InnerScale choice(std::ranges::max(peaks));
  for (const float peak : peaks) choice.add_peak(peak);
  const GroupScale scale = choice.best([](float all) { return all; });
  auto* out = static_cast<uint8_t*>(call.out) + start;
  for (int i = 0; i < kFp8Group; ++i)
    out[i] = to_e4m3(inner[i / kVectorColumns][i % kVectorColumns] * scale.multiplier);
  call.fp8.out_scales[start / kFp8Group] = std::bit_cast<float>(scale.scale);
}

template <class MakeEpilogue>
void finish_row(const Sums& sums, TileLane lane, int row, MakeEpilogue make) {
  float dot = 0;
  for (int first = 0; first < kGemmBlock; first += kVectorColumns, lane.column += kVectorColumns) {
    const auto epilogue = make(lane);
    const auto vector = [&](int block) { return rounded(sums, block * kGemmBlock + first); };
    if constexpr (requires { epilogue.store_dot(row, dot); }) {
      dot += epilogue.finish(row, vector(0), vector(1), epilogue.load(row));
      epilogue.store_dot(row, dot);
    } else {
      epilogue.finish(row, vector(0), vector(1), epilogue.load(row));
    }
  }
}

// Calls do_row(pair, lane, row, make) for each row of each of this thread's tiles.
template <GemmCall::Kind kEpilogue, class DoRow>
void for_each_row(const GemmCall& call, int thread, int threads, DoRow do_row) {
  with_epilogue<PortableMath, kEpilogue>(call, [&](auto make) {
    const TileOrder order(call, kMostRows, kRowStep);
    Span rows{0, 0};
    int index = thread;
    for (int expert = 0; expert < call.experts; ++expert) {
      rows = {rows.end(), std::clamp(call.counts[expert], 0, call.rows - rows.end())};
      for (; index < order.pairs(rows.count); index += threads) {
        const TilePair pair = order.at(expert, rows, index);
        for (const int tile : {pair.first_column_tile, pair.first_column_tile + 1}) {
          const int column = tile * call.tile_columns();
          for (int row = pair.rows.begin; row < pair.rows.end() && column < call.columns; ++row)
            do_row(pair, TileLane{expert, tile, column}, row, make);
        }
      }
      index -= order.pairs(rows.count);
    }
  });
}

}  // namespace

void multiply(const GemmCall& call, int thread, int threads) {
  const auto in_bf16 = [&](const TilePair& pair, TileLane lane, int row, auto make) {
    finish_row(multiply_row(call, pair, lane.column, row), lane, row, make);
  };
  const auto gate_up_in_fp8 = [&](const TilePair& /*pair*/, TileLane lane, int row, auto make) {
    quantize_row(call, lane, row, make);
  };
  const auto down_in_fp8 = [&](const TilePair& /*pair*/, TileLane lane, int row, auto make) {
    const int end = std::min(lane.column + call.tile_columns(), call.columns);
    for (; lane.column < end; lane.column += kFp8Group) {
      const int64_t line = int64_t{lane.expert} * call.columns + lane.column;
      finish_row(multiply_row_in_fp8(call, line, row), lane, row, make);
    }
  };
  switch (call.kind) {
    case GemmCall::kGateUp:
      return for_each_row<GemmCall::kGateUp>(call, thread, threads, in_bf16);
    case GemmCall::kGateUpGradient:
      return for_each_row<GemmCall::kGateUpGradient>(call, thread, threads, in_bf16);
    case GemmCall::kGateUpInFp8:
      return for_each_row<GemmCall::kGateUp>(call, thread, threads, gate_up_in_fp8);
    case GemmCall::kDownInFp8:
      return for_each_row<GemmCall::kDown>(call, thread, threads, down_in_fp8);
    default:
      return for_each_row<GemmCall::kDown>(call, thread, threads, in_bf16);
  }
}

}  // namespace ferry::cpu
