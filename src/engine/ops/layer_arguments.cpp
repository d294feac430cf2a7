#include "engine/ops/layer_arguments.h"

#include <cmath>

#include "core/error.h"
#include "core/tensor.h"

namespace ferry {
namespace {

// The tiles' numbers and coordinates are 32-bit.
constexpr int64_t kMaxExpertWidth = 1 << 18;

// The rows of an input or output of combine, which may have gaps.
void require_tokens(const ferry_tensor& tensor, const char* name, int32_t dtype, int64_t tokens,
                    int64_t columns) {
  as_matrix(tensor, name);
  require_dtype(tensor, name, dtype);
  require_lengths(tensor, name, {tokens, columns});
}

void* contiguous(const ferry_tensor& tensor, const char* name, Lengths shape, int32_t dtype,
                 int alignment) {
  require_lengths(tensor, name, shape);
  require_dtype(tensor, name, dtype);
  const Matrix rows = as_matrix(tensor, name, /*stacked=*/true);
  if (rows.rows == 0) return nullptr;
  require(rows.pitch == rows.row_bytes() && reinterpret_cast<uintptr_t>(rows.data) % alignment == 0,
          name, " must be contiguous, and aligned to ", alignment, " bytes");
  return rows.data;
}

// An operand of a GEMM.
Bf16* operand(const ferry_tensor& tensor, const char* name, Lengths shape) {
  return static_cast<Bf16*>(contiguous(tensor, name, shape, FERRY_BFLOAT16, 16));
}
Bf16* operand_if_given(const ferry_tensor& tensor, const char* name, Lengths shape) {
  return tensor.ndim == 0 ? nullptr : operand(tensor, name, shape);
}

Mlps read_mlps(const ferry_mlps& given, int experts, int64_t hidden) {
  require_lengths(given.down, "down", {experts, hidden, kAnyLength});
  const int64_t inner = given.down.shape[2];
  const bool in_fp8 = given.down.dtype == FERRY_FLOAT8_E4M3;
  require((given.gate_up_scales.ndim != 0) == in_fp8 && (given.down_scales.ndim != 0) == in_fp8,
          "experts in FP8 need gate_up_scales and down_scales, and no others take them");
  const int block = in_fp8 ? kFp8Group : kGemmBlock;
  for (const int64_t width : {hidden, inner}) {
    require(width > 0 && width <= kMaxExpertWidth && width % block == 0, "hidden is ", hidden,
            " and intermediate is ", inner, ", but each must be a multiple of ", block, ", up to ",
            kMaxExpertWidth);
  }
  require(given.activation >= FERRY_ACTIVATION_SWIGLU &&
              given.activation <= FERRY_ACTIVATION_CLAMPED_SWIGLU,
          "activation is ", given.activation, ", which is no FERRY_ACTIVATION_*");
  require(given.activation != FERRY_ACTIVATION_CLAMPED_SWIGLU ||
              (std::isfinite(given.alpha) && given.limit > 0),
          "alpha is ", given.alpha, " and limit is ", given.limit,
          ", but the first must be finite, and the second positive");
  const auto matrices = [&](const ferry_tensor& tensor, const char* name, int64_t rows,
                            int64_t columns) {
    return contiguous(tensor, name, {experts, rows, columns},
                      in_fp8 ? FERRY_FLOAT8_E4M3 : FERRY_BFLOAT16, 16);
  };
  const auto scales = [&](const ferry_tensor& tensor, const char* name, int64_t rows,
                          int64_t columns) -> const float* {
    if (!in_fp8) return nullptr;
    return static_cast<const float*>(contiguous(
        tensor, name, {experts, rows / block, columns / block}, FERRY_FLOAT32, sizeof(float)));
  };
  return {experts,
          static_cast<int>(hidden),
          static_cast<int>(inner),
          matrices(given.gate_up, "gate_up", 2 * inner, hidden),
          matrices(given.down, "down", hidden, inner),
          operand_if_given(given.gate_up_bias, "gate_up_bias", {experts, 2 * inner}),
          operand_if_given(given.down_bias, "down_bias", {experts, hidden}),
          {given.activation, given.alpha, given.limit},
          in_fp8,
          scales(given.gate_up_scales, "gate_up_scales", 2 * inner, hidden),
          scales(given.down_scales, "down_scales", hidden, inner)};
}

constexpr const char* kNoBackward = "experts in FP8 have no backward pass";

}  // namespace

Mlps read_forward(const ferry_experts_args& args, int experts) {
  const Matrix x = as_matrix(args.x, "x");
  require_dtype(args.x, "x", FERRY_BFLOAT16);
  require(args.topk_weights.ndim != 0, "topk_weights is missing");
  require_tokens(args.out, "out", FERRY_BFLOAT16, x.rows, x.columns);
  if (args.bias.ndim != 0) require_tokens(args.bias, "bias", FERRY_BFLOAT16, x.rows, x.columns);
  const Mlps mlps = read_mlps(args.mlps, experts, x.columns);
  require(!mlps.in_fp8 || args.keep == 0, "keep is set, but ", kNoBackward);
  return mlps;
}

BackwardOperands read_backward(const ferry_experts_backward_args& args) {
  require(args.plan != nullptr, "there is no plan");
  const ferry_plan& plan = *args.plan;
  require(plan.layout == FERRY_LAYOUT_EXPERT && plan.alignment == 1 && plan.has_weights != 0,
          "the plan does not come from ferry_experts");
  require_tokens(args.gradient, "gradient", FERRY_BFLOAT16, plan.tokens, kAnyLength);
  const Mlps mlps = read_mlps(args.mlps, plan.local_experts, args.gradient.shape[1]);
  require(!mlps.in_fp8, kNoBackward);
  const int64_t experts = mlps.experts;
  const int64_t hidden = mlps.hidden;
  const int64_t inner = mlps.intermediate;
  if (args.of_x.ndim != 0) require_tokens(args.of_x, "of_x", FERRY_BFLOAT16, plan.tokens, hidden);
  if (args.of_topk_weights.ndim != 0)
    require_tokens(args.of_topk_weights, "of_topk_weights", FERRY_FLOAT32, plan.tokens, plan.topk);
  return {mlps,
          args.of_gate_up.ndim == 0 ? nullptr : operand(args.rows, "rows", {plan.rows, hidden}),
          operand(args.gate_and_up, "gate_and_up", {plan.rows, 2 * inner}),
          {operand_if_given(args.of_gate_up, "of_gate_up", {experts, 2 * inner, hidden}),
           operand_if_given(args.of_down, "of_down", {experts, hidden, inner}),
           operand_if_given(args.of_gate_up_bias, "of_gate_up_bias", {experts, 2 * inner}),
           operand_if_given(args.of_down_bias, "of_down_bias", {experts, hidden})}};
}

}  // namespace ferry
