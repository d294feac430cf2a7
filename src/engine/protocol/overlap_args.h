// The arguments of the dispatch and the combine that run beside the experts' GEMMs. ops/layer.cpp
// shows the order of the launches.
#pragma once

#include "engine/protocol/args.h"

namespace ferry {

// How a row of the output is filled. A peer's token crosses once, for the lowest of its rows here.
struct alignas(16) PulledRow {
  int32_t source;
  int32_t token;
  int32_t arrival;
  int32_t copies;  // 0 if a lower row brings it, 1 for this row alone, or else the arrival's rows.
};

// A large batch on one node, in the expert layout with no alignment. The header's `zero_copy`
// offers it to the peers. If it is to be quantised, that is done once, as it is offered.
struct PulledDispatchCall : DispatchCall {
  std::byte* offered;  // That block of the heap. A rank without peers needs it only to quantise.
  PulledRow* table;    // For each row of the output.
  int32_t pullers;     // The CTAs that stay beside the GEMM: at most kMaxPullers.
};

// A combine of some of the columns, or of all of them.
struct OverlappedCombineCall : CombineCall {
  // Only the device learns whether every rank offered its batch, which is when they all combine in
  // slices. So a rank that has offered launches both forms, and one of them does nothing.
  enum When : uint8_t { kInAnyCase, kIfAllOffered, kUnlessAllOffered } when;
  // The next launch is a GEMM that needs neither this one nor the one before it.
  bool leads;

  [[nodiscard]] constexpr bool runs(const OverlapState& state) const {
    return when == kInAnyCase || (when == kIfAllOffered) == (state.all_offered != 0);
  }
};

// That of kernels/combine/lone.h.
struct LoneCombineCall : CombineCall {};

}  // namespace ferry
