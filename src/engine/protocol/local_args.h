// The arguments of the local kernel, which touches no peer. include/ferry/types.h says what each
// table holds.
#pragma once

#include "engine/protocol/args.h"
#include "engine/protocol/gemm_args.h"

namespace ferry {

// A tensor of one or two dimensions. One that is absent has no rows.
struct Table {
  std::byte* data;
  int64_t pitch;
  int64_t step;
  int32_t rows;
  int32_t columns;

  template <class T = int32_t>
  [[nodiscard]] FERRY_HOST_DEVICE T& at(int row, int column = 0) const {
    return *reinterpret_cast<T*>(data + row * pitch + column * step);
  }
  // Indexes the tensor as if it had one dimension.
  template <class T = int32_t>
  [[nodiscard]] FERRY_HOST_DEVICE T& flat(int index) const {
    const int row = quotient(index, columns);
    return at<T>(row, index - row * columns);
  }
  [[nodiscard]] FERRY_HOST_DEVICE int64_t id(int row, int column, bool wide) const {
    return wide ? at<int64_t>(row, column) : at(row, column);
  }
};

struct RoutingTables {
  Table ids, per_expert, per_rank, to_ranks, per_block;
  bool wide_ids;
  int32_t block;
};

struct PlanTables {
  Plan plan;
  Table counts, tokens, sources, slot_rows, row_tokens, runs, source_ends, expert_ends, totals;
  int32_t capacity;
  int32_t tokens_per_rank;
  int32_t alignment;
};

struct OwnSlots {
  Plan plan;
  Table values, ids, out;
  bool wide_ids;
};

struct RouteLists {
  Table map, given_ids, given_weights, probs, ids, weights;
  int32_t id_bytes;  // Of `given_ids`.
};

struct SpreadRoutes {
  Table ids, values, out;
};

struct ArrivalMap {
  Plan plan;
  Table counts, padded_counts, arrivals, map;
  int32_t alignment;
};

struct UsedRows {
  Plan plan;
  CombineCall::Rows x, out;
  int32_t bytes;
};

struct SlotGather {
  Plan plan;
  Table tokens, slot_rows;
  CombineCall::Rows x, out;
  const std::byte* zero_row;
  const std::byte* nan_row;
  int32_t x_rows;
  int32_t bytes;
  int32_t tokens_per_rank;
};

struct Int8Rows {
  Table x, counts, scales, out;
  int32_t capacity;
};

// Where each local expert's rows lie in a dispatch's output.
struct ExpertRows {
  Plan plan;
  Table counts;
  int32_t rows;
  int32_t capacity;
  int32_t alignment;
};

struct DotAndScale {
  ExpertRows experts;
  DotAndScaleJobs jobs;
};

struct UnusedRows {
  ExpertRows experts;
  // Contiguous rows are described as `data`. Any others, which in practice are column-major scales,
  // are described as `scales`.
  Region x;
  RowFormat format;
};

// Adds up each expert's rows of `x`, times their `factors` if there are any.
struct BiasGradient {
  ExpertRows experts;
  const Bf16* x;
  const float* factors;
  Bf16* out;
  int32_t columns;
};

// Takes the dot product of each row of `x` and its expert's bias, in kBiasDots parts.
inline constexpr int kBiasDots = 8;
struct BiasDots {
  ExpertRows experts;
  const Bf16* x;
  const Bf16* bias;
  float* dots;
  int32_t columns;
  int32_t pitch;  // Of `dots`, in elements.
};

// Adds up each row's `dots` into its slot's column of `out`, [rows, topk], and zeroes the others.
// A combine of those rows then gives each token the gradients of its weights.
struct SlotGradients {
  Plan plan;
  const float* dots;
  float* out;
  int32_t parts;
};

struct BarredPeer {
  MaskRecord record;
  uint64_t from;  // The first operation whose post is to be forgotten.
  int32_t peer;
  bool forgets[kMaxPeers];  // The peers whose mailboxes are to forget it.
};

struct LocalCall {
  enum Kind : uint8_t {
    kRouting,
    kPlan,
    kOwnSlots,
    kRouteLists,
    kSpreadRoutes,
    kArrivalMap,
    kUsedRows,
    kSlotGather,
    kInt8,
    kDotAndScale,
    kBiasGradient,
    kBiasDots,
    kSlotGradients,
    kMasks,
    kBar,
    kUnused
  } kind;
  RoutingTables routing;
  PlanTables plan;
  OwnSlots own_slots;
  RouteLists route_lists;
  SpreadRoutes spread_routes;
  ArrivalMap arrival_map;
  UsedRows used_rows;
  SlotGather slot_gather;
  Int8Rows int8;
  DotAndScale weighing;
  UnusedRows unused_rows;
  BiasGradient bias_gradient;
  BiasDots bias_dots;
  SlotGradients slot_gradients;
  Table masks;
  BarredPeer barred;
};

inline int scratch_bytes(const Context& /*context*/, const LocalCall& /*call*/) {
  static_assert(2 * kMaxRanks <= kMaxPhysicalExperts);
  return 2 * kMaxPhysicalExperts * sizeof(int32_t);
}

}  // namespace ferry
