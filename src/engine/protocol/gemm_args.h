// The arguments of the experts' grouped GEMMs, which touch no peer.
#pragma once

#include <cstdint>
#include <span>

#include "core/formats.h"
#include "core/limits.h"
#include "core/runs.h"
#include "engine/protocol/state.h"
#include "ferry/types.h"

namespace ferry {

using Bf16 = uint16_t;

// A tile's columns. Each of its two warpgroups takes one block.
inline constexpr int kTileColumns = 2 * kGemmBlock;
static_assert(kTileColumns == kFp8Group);

struct Activation {
  int32_t kind;  // FERRY_ACTIVATION_*.
  float alpha;
  float limit;
};

// One GEMM multiplies every expert's rows. All the matrices are contiguous and aligned to 16
// bytes, and those of `rows` rows are in the expert layout with no alignment.
struct GemmCall {
  // With `a` and `b` as the operands, each gives `out` for an expert e:
  enum Kind : int32_t {
    kGateUp,          // join(a b[e]^T + bias[e]), where b[e] is [2 x columns, width].
    kDown,            // a b[e]^T + bias[e], where b[e] is [columns, width].
    kGateUpGradient,  // The gradient of `gate_and_up`, from a b[e], where b[e] is [width, columns].
    kRowGradient,     // a b[e], likewise.
    kWeightGradient,  // a^T b over e's rows, [width, columns], where b is [rows, columns].
    kGateUpInFp8,     // As kGateUp, but from FP8 operands, and into FP8 under an InnerScale.
    kDownInFp8,       // As kDown, but from FP8 operands.
  } kind;
  // A launch that starts beside the one before it still ends after it.
  enum Start : int32_t {
    kAfterPrevious,
    kBesideDispatch,  // Each tile waits for `rows_ready` to cover its rows of `a`.
    kBesideCombine,
  } start;
  int32_t experts;
  int32_t rows;
  int32_t width;  // Of `a`.
  int32_t columns;
  Span slice;  // The columns to compute. It begins at a multiple of two tiles.
  const int32_t* counts;
  TileCounter* counter;
  uint64_t* rows_ready;      // OverlapState's.
  uint32_t* finished_tiles;  // Tallies', if the launch has two GEMMs.
  const void* a;
  const void* b;
  const Bf16* bias;  // Optional.
  void* out;

  Activation activation;
  // [rows, 2 x columns]. kGateUp writes it, if it is given, and kGateUpGradient reads it.
  Bf16* gate_and_up;
  // For kGateUpGradient: the routing weights [rows], which scale the gradient. It also writes the
  // inner activation times those [rows, columns], if that is wanted, and each tile's part of their
  // own gradient, in a row of `dots`.
  const float* row_weights;
  Bf16* weighted_inner;
  float* dots;
  int32_t dots_pitch;

  // The products of each kFp8Group of the inner dimension are added up, multiplied by the product
  // of their two scales, and added to the fp32 sum.
  struct Fp8 {
    const float* a_scales;  // [rows, width / kFp8Group]
    const float* b_scales;  // One for each square block of `b`.
    float* out_scales;      // For kGateUpInFp8: [rows, columns / kFp8Group].
  } fp8;

  [[nodiscard]] constexpr bool of_gates() const { return kind == kGateUp || kind == kGateUpInFp8; }
  // How many of `columns` a tile covers. A tile of gates has their ups too, and one in FP8 is twice
  // as wide, so that it holds whole groups of the inner activation.
  [[nodiscard]] constexpr int tile_columns() const {
    return kind == kGateUp ? kGemmBlock : kind == kDownInFp8 ? 2 * kFp8Group : kTileColumns;
  }
};

// Those of one launch. One of gates may be followed by the one that takes its result, whose tiles
// then wait for their own expert's. The two have the same `start` and `counter`, and their counts
// must not change while they run.
using GemmCalls = std::span<const GemmCall>;

}  // namespace ferry
