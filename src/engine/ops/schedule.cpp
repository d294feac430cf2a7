// A batch is small if it has few enough tokens, and the memory for small batches holds it.
#include "engine/ops/schedule.h"

#include "engine/ops/tiling.h"
#include "engine/protocol/scratch.h"

namespace ferry {
namespace {

// With so few rows, this width keeps the indices of their pieces within small_quotient's range.
constexpr int kLowLatencyRowBytes = 1 << 20;

// Whether an address and some sizes are all multiples of `unit`.
template <class... Sizes>
bool multiples_of(uintptr_t unit, const void* data, Sizes... sizes) {
  return (reinterpret_cast<uintptr_t>(data) | ... | static_cast<uintptr_t>(sizes)) % unit == 0;
}

bool is_ordinary(const DispatchCall& call) {
  return call.header.small != 0 && !call.reuses_plan && !call.verify && !call.plan.by_rank() &&
         !call.plan.rules.by_last_slot;
}

// The kinds of call that the low-latency schedule is for. It is no miss if another does without.
bool is_decode(const DispatchCall& call) { return is_ordinary(call) && call.header.capacity >= 0; }
bool is_decode(const CombineCall& call) {
  return call.plan.tokens <= call.small_tokens && !call.verify && call.columns == 0;
}

// The most tokens that are worth the small-batch schedule, if the caller has asked for it up to
// `few`.
int worth_it(const Node& node, int few) {
  return node.network() == nullptr ? std::max(few, node.cta_budget().crossover) : few;
}

}  // namespace

void choose_schedule(const Node& node, const ferry_plan& plan, DispatchCall& call) {
  const Settings& settings = node.settings();
  const int few = settings.small_tokens(plan.rules.max_tokens);
  bool fits = false;
  if (node.network() != nullptr) {
    call.tiles = cut_into_tiles(node, call);
    fits = call.fits_message(node.network()->net(), plan.tokens);
  } else {
    settings.require_room_for(call.routes_bytes(1) + call.cell(), kOverlappedStages);
    fits = call.routes_bytes(plan.tokens) + plan.tokens * call.cell() <=
           settings.window().region_bytes(settings.ranks);
  }
  call.header.small = (plan.tokens <= worth_it(node, few) && fits) || plan.tokens == 0 ? 1 : 0;
  if (plan.tokens <= few && call.header.small == 0) call.missed |= 1 << kMissedWindow;
  if (node.network() == nullptr && is_decode(call)) call.missed |= 1 << kMissedSchedule;
}

// Between nodes it is the kernel that finds whether small batches fit, from what the plan records.
void choose_schedule(const Node& node, const ferry_plan& plan, CombineCall& call) {
  const Settings& settings = node.settings();
  const int few = settings.small_tokens(plan.rules.max_tokens);
  if (node.network() != nullptr) {
    call.tiles = cut_into_tiles(node, call);
    call.small_tokens = few;
    return;
  }
  const int64_t token_bytes = call.cells * call.cell();
  settings.require_room_for(token_bytes, kOverlappedStages);
  call.small_tokens = static_cast<int32_t>(
      std::min<int64_t>(worth_it(node, few), settings.window().share_bytes / token_bytes));
  if (plan.tokens <= few && plan.tokens > call.small_tokens) call.missed |= 1 << kMissedWindow;
  if (is_decode(call)) call.missed |= 1 << kMissedSchedule;
}

bool suits_low_latency(const DispatchCall& call) {
  const RowFormat& format = call.format;
  const Plan& plan = call.plan;
  const bool few = plan.tokens <= kMaxDecodeTokens && plan.bins() <= kLowLatencyBins &&
                   format.total_bytes() <= kLowLatencyRowBytes;
  return is_ordinary(call) && few && multiples_of(16, call.x.data, call.x.pitch, format.bytes) &&
         multiples_of(16, call.out_data) && (format.scales == 0 || format.scale_bytes == 4);
}

bool suits_low_latency(const CombineCall& call) {
  const auto aligned = [](CombineCall::Rows rows) {
    return multiples_of(16, rows.data, rows.pitch);
  };
  const bool few = call.plan.tokens <= kMaxDecodeTokens &&
                   call.plan.topk + call.biases <= kFewTerms &&
                   call.row_bytes <= kLowLatencyRowBytes;
  return is_decode(call) && few && call.row_bytes % 16 == 0 && aligned(call.x) &&
         aligned(call.out) && aligned(call.bias[0]) && aligned(call.bias[1]);
}

}  // namespace ferry
