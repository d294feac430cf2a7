// Derives a launch's label, and the arguments of its fingerprint launches, from its call.
#include "engine/trace/labels.h"

namespace ferry {
namespace {

constexpr uint64_t flag(bool holds, LaunchLabel::Flag which) { return holds ? uint64_t{which} : 0; }

LaunchLabel label_of(const Header& header, int64_t row_bytes, uint64_t flags) {
  const int64_t* shape = header.shape.field;
  LaunchLabel label{};
  label.field[LaunchLabel::kFlags] =
      flags | flag(shape[Shape::kWeighted] != 0, LaunchLabel::kWeighted);
  label.field[LaunchLabel::kTokens] = header.tokens;
  label.field[LaunchLabel::kTopk] = Rules::of(shape[Shape::kRules]).by_mask
                                        ? Rules::of(shape[Shape::kRules]).columns
                                        : shape[Shape::kTopk];
  label.field[LaunchLabel::kExperts] = shape[Shape::kExperts];
  label.field[LaunchLabel::kLayout] = shape[Shape::kLayout];
  label.field[LaunchLabel::kDtype] = shape[Shape::kDtype];
  label.field[LaunchLabel::kHidden] = shape[Shape::kHidden];
  label.field[LaunchLabel::kRowBytes] = row_bytes;
  label.field[LaunchLabel::kCapacity] = header.capacity + 1;
  label.field[LaunchLabel::kQuantize] = shape[Shape::kQuantize];
  return label;
}

FingerprintCall::Rows plain_rows(const CombineCall& call, CombineCall::Rows rows, int64_t count,
                                 Fingerprint fingerprint) {
  return {{rows.data, rows.pitch, nullptr, 0, 0, 0, 0, static_cast<int32_t>(count)},
          {call.row_bytes, 0, 0},
          fingerprint};
}

}  // namespace

LaunchLabel label_of(const DispatchCall& call) {
  const bool in_heap = call.out_data != nullptr && call.output_address.data.offset >= 0;
  LaunchLabel label = label_of(call.header, call.format.total_bytes(),
                               flag(call.reuses_plan, LaunchLabel::kWithPlan) |
                                   flag(call.header.small != 0, LaunchLabel::kSmall) |
                                   flag(in_heap, LaunchLabel::kInHeap));
  label.field[LaunchLabel::kLocalExperts] = call.local_experts;
  return label;
}

LaunchLabel label_of(const CombineCall& call) {
  return label_of(call.header, call.row_bytes,
                  flag(call.plan.tokens <= call.small_tokens, LaunchLabel::kSmall) |
                      flag(call.header.zero_copy.offset >= 0, LaunchLabel::kInHeap));
}

LaunchLabel label_of(const ControlCall& /*call*/) { return {}; }

FingerprintCall inputs_of(const DispatchCall& call) {
  // Rows that will be quantised on the way have no scales yet, but may share a global one.
  const RowFormat unquantized{call.x_row_bytes, call.x.scales != nullptr ? 1 : 0, sizeof(float)};
  const RowFormat format = call.quantize != FERRY_QUANTIZE_NONE ? unquantized : call.format;
  return {.plan = call.plan,
          .planned = call.reuses_plan,
          .routed_only = call.reuses_plan || !call.plan.rules.by_mask,
          .count = 1,
          .by_token = {{call.x, format, kRowsIn}},
          .routing = call.routing};
}

FingerprintCall inputs_of(const CombineCall& call) {
  return {.plan = call.plan,
          .planned = true,
          .count = call.biases,
          .by_token = {plain_rows(call, call.bias[0], call.plan.tokens, kBiasIn),
                       plain_rows(call, call.bias[1], call.plan.tokens, kBiasIn)},
          .by_slot = plain_rows(call, call.x, call.header.zero_copy.rows, kRowsIn),
          .routing = call.routing};
}

FingerprintCall outputs_of(const DispatchCall& call) {
  const Region rows = call.output(call.out_data, call.out_scales, call.output_address.data.rows,
                                  call.header.capacity);
  return {.plan = call.plan,
          .planned = true,
          .by_slot = {rows, call.format, kRowsOut},
          .slot_weights = call.plan.by_rank() ? nullptr : call.out_weights};
}

FingerprintCall outputs_of(const CombineCall& call) {
  return {.plan = call.plan,
          .planned = true,
          .count = 1,
          .by_token = {plain_rows(call, call.out, call.plan.tokens, kRowsOut)}};
}

}  // namespace ferry
