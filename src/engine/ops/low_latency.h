// Which launches the low-latency schedule can take, as far as the host can tell. The schedule
// itself is in the low_latency.h of kernels/dispatch and of kernels/combine.
#pragma once

#include "engine/protocol/scratch.h"

namespace ferry {

// With so few rows, this width keeps the indices of their pieces within small_quotient's range.
inline constexpr int kLowLatencyRowBytes = 1 << 20;

// Whether an address and some sizes are all multiples of `unit`.
template <class... Sizes>
bool multiples_of(uintptr_t unit, const void* data, Sizes... sizes) {
  return (reinterpret_cast<uintptr_t>(data) | ... | static_cast<uintptr_t>(sizes)) % unit == 0;
}

inline bool suits_low_latency(const DispatchCall& call) {
  const Plan& plan = call.plan;
  const RowFormat& format = call.format;
  const bool ordinary = call.header.small != 0 && !call.reuses_plan && !call.verify &&
                        !plan.by_rank() && !plan.rules.by_mask && !plan.rules.by_last_slot;
  const bool few = plan.tokens <= kLowLatencyTokens && plan.tokens * plan.topk <= kPlanSlots &&
                   plan.bins() <= kLowLatencyBins && plan.ranks <= kFewTerms &&
                   format.total_bytes() <= kLowLatencyRowBytes;
  return ordinary && few && multiples_of(16, call.x.data, call.x.pitch, format.bytes) &&
         multiples_of(16, call.out_data) && (format.scales == 0 || format.scale_bytes == 4);
}

inline bool suits_low_latency(const CombineCall& call, int ctas) {
  const Plan& plan = call.plan;
  const int fanin = plan.topk + call.biases;
  const auto aligned = [](CombineCall::Rows rows) {
    return multiples_of(16, rows.data, rows.pitch);
  };
  return !call.verify && fanin <= kFewTerms && plan.tokens <= call.small_tokens &&
         call.row_bytes <= kLowLatencyRowBytes && call.row_bytes % 16 == 0 && aligned(call.x) &&
         aligned(call.out) && aligned(call.bias[0]) && aligned(call.bias[1]) &&
         ceil_div(plan.tokens, ctas) * fanin <= kMaxPreloads;
}

}  // namespace ferry
