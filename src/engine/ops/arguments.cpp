// Checks the arguments of dispatch and combine, and builds the DispatchCall or CombineCall from
// them. These checks are the authority: Python's only repeat them for its other engines.
#include "engine/ops/arguments.h"

#include <algorithm>

#include "core/formats.h"
#include "core/tensor.h"
#include "engine/ops/schedule.h"

namespace ferry {
namespace {

void describe_plan(const ferry_plan& plan, int op, Header& header) {
  int64_t* field = header.shape.field;
  field[Shape::kOp] = op;
  field[Shape::kLayout] = plan.layout;
  field[Shape::kRules] = tables_of(plan).rules.code() | int64_t{plan.rules.max_tokens} << 32;
  field[Shape::kTopk] = plan.topk;
  field[Shape::kExperts] = plan.num_experts;
  field[Shape::kExpertsPerRank] = plan.experts_per_rank;
  field[Shape::kAlignment] = plan.alignment;
  field[Shape::kWeighted] = plan.has_weights;
  header.tokens = plan.tokens;
  header.capacity = plan.capacity;
  header.zero_copy.offset = -1;
}

void require_shape(const Matrix& matrix, const char* name, int64_t rows, int64_t columns) {
  require(matrix.rows == rows && matrix.columns == columns, name, " has the shape [", matrix.rows,
          ", ", matrix.columns, "], but must have [", rows, ", ", columns, "]");
}

Matrix read_ids(const ferry_tensor& topk_idx, Routing& routing) {
  const Matrix ids = as_matrix(topk_idx, "topk_idx");
  require(ids.dtype == FERRY_INT32 || ids.dtype == FERRY_INT64, "topk_idx is ",
          dtype_name(ids.dtype), ", but must be int32 or int64");
  require(ids.columns >= 1 && ids.columns <= kMaxTopk, "top-k is ", ids.columns,
          ", but must be from 1 to ", kMaxTopk);
  routing.ids = ids.data;
  routing.ids_pitch = ids.pitch;
  routing.wide_ids = ids.dtype == FERRY_INT64;
  return ids;
}

void read_weights(const ferry_tensor& topk_weights, int64_t tokens, int64_t topk,
                  Routing& routing) {
  if (topk_weights.ndim == 0) return;
  const Matrix weights = as_matrix(topk_weights, "topk_weights");
  require_dtype(topk_weights, "topk_weights", FERRY_FLOAT32);
  require_shape(weights, "topk_weights", tokens, topk);
  routing.weights = weights.data;
  routing.weights_pitch = weights.pitch;
}

// Returns the number of routes that each token has. Routes travel with the token, so the number is
// kept close to what its top-k needs.
int64_t read_mask(const ferry_dispatch_args& args, const Node& node,
                  const ExpertCounts& expert_counts, Matrix& ids, DispatchCall& call) {
  constexpr int kRanksWithIds = 16;
  const int ranks = node.settings().ranks;
  require(args.layout == FERRY_LAYOUT_RANK, "to_ranks needs the rank layout");
  require(args.rules.order == FERRY_ORDER_RANK, "to_ranks has no slots to order the sums by");
  require(ids.columns > 0 || args.topk_weights.ndim == 0, "there are topk_weights but no topk_idx");
  const Matrix mask = as_matrix(args.to_ranks, "to_ranks");
  require_dtype(args.to_ranks, "to_ranks", FERRY_BOOL);
  if (ids.columns == 0) ids.rows = mask.rows;
  require_shape(mask, "to_ranks", ids.rows, ranks);
  call.to_ranks = reinterpret_cast<const uint8_t*>(mask.data);
  call.to_ranks_pitch = mask.pitch;
  if (args.counts.ndim != 0) {
    call.counts = reinterpret_cast<const int32_t*>(
        as_vector(args.counts, "counts", FERRY_INT32, expert_counts.num_experts));
  }
  return std::max<int64_t>(ids.columns,
                           std::min(ranks, ids.columns > 0 ? kRanksWithIds : kMaxTopk));
}

ferry_rules read_rules(const ferry_dispatch_args& args, int ranks, int64_t tokens) {
  const auto [all_weights, order, block, max_tokens] = args.rules;
  const bool by_rank = args.layout == FERRY_LAYOUT_RANK;
  require(max_tokens == 0 || tokens <= max_tokens, "there are ", tokens,
          " tokens, but max_tokens is ", max_tokens);
  require(order == FERRY_ORDER_RANK || order == FERRY_ORDER_LAST_SLOT, "order is ", order,
          ", which is no FERRY_ORDER_*");
  require(block >= 0, "block is ", block, ", but must be positive");
  require(block == 0 || block >= ranks || (by_rank && order == FERRY_ORDER_RANK), "block is ",
          block, ", but one smaller than the group needs the rank layout and the order of ranks");
  return {by_rank && all_weights != 0 ? 1 : 0, order, std::min(block, ranks), max_tokens};
}

ferry_plan new_plan(const ferry_dispatch_args& args, const Node& node,
                    const ExpertCounts& expert_counts, DispatchCall& call) {
  const bool by_mask = args.to_ranks.ndim != 0;
  require(args.topk_idx.ndim != 0 || by_mask, "there is neither topk_idx nor a plan");
  require(args.counts.ndim == 0 || by_mask, "there are counts but no to_ranks");
  Matrix ids = args.topk_idx.ndim != 0 ? read_ids(args.topk_idx, call.routing) : Matrix{};
  const int64_t topk = by_mask ? read_mask(args, node, expert_counts, ids, call) : ids.columns;
  require(ids.rows <= kMaxTokens && ids.rows * topk <= kMaxRows, "there are ", ids.rows,
          " tokens, but the limit is ", std::min(kMaxTokens, kMaxRows / topk));
  read_weights(args.topk_weights, ids.rows, ids.columns, call.routing);

  const bool masked = args.layout == FERRY_LAYOUT_MASKED;
  require(args.layout >= FERRY_LAYOUT_EXPERT && args.layout <= FERRY_LAYOUT_MASKED, "layout is ",
          args.layout, ", which is no FERRY_LAYOUT_*");
  require(args.alignment >= 0 && args.alignment <= kMaxAlignment, "alignment is ", args.alignment,
          ", but must be from 1 to ", kMaxAlignment);
  require(!masked || args.has_capacity != 0, "the masked layout needs a capacity");
  const int64_t blocks = masked ? expert_counts.local_experts : 1;
  const int64_t most = kMaxRows / (masked ? expert_counts.experts_per_rank : 1);
  require(args.has_capacity == 0 || (args.capacity >= 0 && args.capacity <= most), "capacity is ",
          args.capacity, ", but must be from 0 to ", most);
  const int64_t rows = args.has_capacity != 0 ? blocks * args.capacity : 0;
  return {.tokens = ids.rows,
          .rows = rows,
          .arrivals = rows,
          .capacity = args.has_capacity != 0 ? args.capacity : -1,
          .rank = node.rank(),
          .ranks = node.settings().ranks,
          .topk = static_cast<int32_t>(topk),
          .num_experts = expert_counts.num_experts,
          .experts_per_rank = expert_counts.experts_per_rank,
          .local_experts = expert_counts.local_experts,
          .layout = args.layout,
          .alignment = args.layout == FERRY_LAYOUT_RANK ? 1 : std::max(args.alignment, 1),
          .index_dtype = ids.dtype,
          .has_weights = args.topk_weights.ndim != 0 ? 1 : 0,
          .across_nodes = node.network() != nullptr ? 1 : 0,
          .rules = read_rules(args, node.settings().ranks, ids.rows),
          .by_mask = by_mask ? 1 : 0,
          .columns = static_cast<int32_t>(ids.columns)};
}

void describe_scales(const ferry_tensor& scales, int64_t tokens, DispatchCall& call) {
  require_2d(scales, "scales");
  require(scales.shape[0] == tokens, "scales has ", scales.shape[0], " rows, but x has ", tokens);
  const int size = dtype_bytes(scales.dtype);
  const int count = static_cast<int>(scales.shape[1]);
  call.header.shape.field[Shape::kScaleDtype] = scales.dtype;
  call.header.shape.field[Shape::kScales] = count;
  call.x.scales = static_cast<std::byte*>(scales.data);
  call.x.scale_pitch = scales.strides[0];
  call.x.scale_step = scales.strides[1];
  call.format.scales = count;
  call.format.scale_bytes = size;
  // Small scales that lie side by side at both ends can travel as words.
  const int64_t row_bytes = int64_t{count} * size;
  const int64_t offsets =
      reinterpret_cast<intptr_t>(scales.data) | (tokens > 1 ? call.x.scale_pitch : 0);
  const bool in_words = row_bytes % 4 == 0 &&
                        (tokens * count == 0 || (call.x.scale_step == size && offsets % 4 == 0));
  if (size < 4 && in_words && call.scale_layout != FERRY_SCALES_COLUMN_MAJOR) {
    call.format.scales = count * size / 4;
    call.format.scale_bytes = 4;
    call.x.scale_step = 4;
  }
  if (!call.swizzles()) return;
  require(size == 4 || (size == 1 && count % 4 == 0), "scales has ", count, " columns of ",
          dtype_name(scales.dtype), ", but swizzling needs elements of 4 bytes, or of 1 byte ",
          "padded to a multiple of 4 columns");
  require(call.format.scale_bytes == 4,
          "the rows of scales are not contiguous and aligned to 4 bytes, which swizzling needs");
}

void describe_quantized(const WireFormat& wire, const ferry_dispatch_args& args, const Matrix& x,
                        DispatchCall& call) {
  require(x.dtype == wire.source_dtype && args.scales.ndim == 0, "quantize needs x alone and in ",
          dtype_name(wire.source_dtype), ", but it is ", dtype_name(x.dtype),
          args.scales.ndim != 0 ? " with scales" : "");
  const int hidden = static_cast<int>(x.columns);
  require(hidden % wire.packing == 0, "x has ", hidden, " columns, but ", wire.name,
          " needs a multiple of ", wire.packing);
  call.format = {wire.row_bytes(hidden), wire.scales(hidden), dtype_bytes(wire.scale_dtype)};
  const bool unpacked = wire.unpacked_dtype != 0 && args.scale_layout != FERRY_SCALES_COLUMN_MAJOR;
  int64_t* field = call.header.shape.field;
  field[Shape::kScaleDtype] = unpacked ? wire.unpacked_dtype : wire.scale_dtype;
  field[Shape::kScales] = int64_t{call.format.scales} * (unpacked ? wire.groups_per_scale : 1);
}

void describe_global_scale(const ferry_tensor& scale, DispatchCall& call) {
  require_dtype(scale, "global_scale", FERRY_FLOAT32);
  require(scale.ndim == 1 && scale.shape[0] >= 1,
          "global_scale must be one number, or a vector of copies of it");
  const int64_t copies = scale.strides[0] == 0 ? 1 : scale.shape[0];
  const Matrix row = as_matrix(
      {scale.data, scale.dtype, 2, {1, copies, 0}, {0, scale.strides[0], 0}}, "global_scale");
  call.x.scales = row.data;
  call.x.block_pitch = row.row_bytes();
}

void describe_rows(const ferry_dispatch_args& args, int64_t tokens, DispatchCall& call) {
  const Matrix x = as_matrix(args.x, "x");
  require(x.rows == tokens, "x has ", x.rows, " rows, but ",
          call.reuses_plan          ? "the plan"
          : args.topk_idx.ndim != 0 ? "topk_idx"
                                    : "to_ranks",
          " has ", tokens, " tokens");
  const WireFormat* wire = find_wire_format(args.quantize);
  require(wire != nullptr || args.quantize == FERRY_QUANTIZE_NONE, "quantize is ", args.quantize,
          ", which is no FERRY_QUANTIZE_*");
  require(args.scale_layout >= FERRY_SCALES_ROW_MAJOR && args.scale_layout <= FERRY_SCALES_SWIZZLED,
          "scale_layout is ", args.scale_layout, ", which is no FERRY_SCALES_*");
  int64_t* field = call.header.shape.field;
  field[Shape::kDtype] = x.dtype;
  field[Shape::kHidden] = x.columns;
  field[Shape::kQuantize] = call.quantize = args.quantize;
  field[Shape::kScaleLayout] = args.scale_layout;
  call.scale_layout = static_cast<uint8_t>(args.scale_layout);
  call.x = {x.data, x.pitch, nullptr, 0, 0, 0, 0, static_cast<int32_t>(tokens)};
  call.x_row_bytes = static_cast<int32_t>(x.row_bytes());
  call.format.bytes = call.x_row_bytes;

  if (wire != nullptr) {
    describe_quantized(*wire, args, x, call);
  } else if (args.scales.ndim != 0) {
    describe_scales(args.scales, tokens, call);
  }
  const bool scaled = wire != nullptr && wire->has_global_scale;
  require(scaled == (args.global_scale.ndim != 0),
          "nvfp4 needs a global_scale, and no other format takes one");
  if (scaled) describe_global_scale(args.global_scale, call);
}

CombineCall::Rows token_rows(const ferry_tensor& tensor, const char* name, const Matrix& x,
                             int64_t tokens) {
  const Matrix matrix = as_matrix(tensor, name);
  require(matrix.dtype == x.dtype, name, " is ", dtype_name(matrix.dtype), ", but x is ",
          dtype_name(x.dtype));
  require_shape(matrix, name, tokens, x.columns);
  return {matrix.data, matrix.pitch};
}

bool overlap(const Matrix& a, const Matrix& b) {
  return a.extent() > 0 && b.extent() > 0 && a.data < b.data + b.extent() &&
         b.data < a.data + a.extent();
}

void describe_output(const ferry_combine_args& args, const Matrix& x, CombineCall& call) {
  call.out = token_rows(args.out, "out", x, args.plan->tokens);
  const Matrix out = as_matrix(args.out, "out");
  require(out.pitch >= out.row_bytes(), "the rows of out overlap each other");
  require(!overlap(out, x), "out overlaps x, which is read while out is written");
  for (const ferry_tensor& tensor : args.bias) {
    if (tensor.ndim == 0) continue;
    const Matrix bias = as_matrix(tensor, "bias");
    require(!overlap(out, bias) || (out.data == bias.data && out.pitch == bias.pitch),
            "out overlaps a bias without being that bias");
  }
}

void describe_extra(const ferry_combine_args& args, const Matrix& x, CombineCall& call) {
  require(x.columns > 0, "extra needs an x with columns");
  const Matrix extra = as_matrix(args.extra, "extra");
  require_dtype(args.extra, "extra", FERRY_FLOAT32);
  require(extra.columns <= kMaxExtraColumns, "extra has ", extra.columns,
          " columns, but the limit is ", kMaxExtraColumns);
  require_shape(extra, "extra", x.rows, extra.columns);
  const Matrix out = as_matrix(args.extra_out, "extra_out");
  require_dtype(args.extra_out, "extra_out", FERRY_FLOAT32);
  require_shape(out, "extra_out", args.plan->tokens, extra.columns);
  require(out.pitch >= out.row_bytes() && !overlap(out, extra) && !overlap(out, x),
          "extra_out overlaps itself, extra or x");
  call.columns = static_cast<int32_t>(extra.columns);
  call.extra = {extra.data, extra.pitch};
  call.extra_out = {out.data, out.pitch};
}

// Whether the plan's blocks of ranks are the nodes, so that relays make the very sums that it asks
// for.
bool blocks_are_nodes(const ferry_plan& plan, const Node& node) {
  for (int rank = 0; rank < plan.ranks && plan.rules.block != 0; ++rank) {
    if (node.topology().node_of(rank) != rank / plan.rules.block) return false;
  }
  return true;
}

}  // namespace

Plan tables_of(const ferry_plan& plan) {
  return {
      static_cast<std::byte*>(plan.sent),
      static_cast<std::byte*>(plan.received),
      static_cast<int32_t>(plan.tokens),
      plan.topk,
      plan.ranks,
      plan.experts_per_rank,
      plan.layout,
      static_cast<int32_t>(plan.arrivals),
      {plan.by_mask != 0, plan.rules.all_weights != 0, plan.rules.order == FERRY_ORDER_LAST_SLOT,
       static_cast<int16_t>(plan.by_mask != 0 ? plan.columns : plan.topk),
       static_cast<int16_t>(plan.rules.block)}};
}

void require_own(const ferry_plan& plan, const Node& node) {
  require(plan.sent != nullptr && plan.topk >= 1, "the plan does not come from a dispatch");
  require(plan.rank == node.rank() && plan.ranks == node.settings().ranks,
          "the plan was made by rank ", plan.rank, " of ", plan.ranks, ", but this is rank ",
          node.rank(), " of ", node.settings().ranks);
  require(plan.across_nodes == 0 || node.network() != nullptr,
          "the plan was made across nodes, but this communicator's ranks all share one");
}

void require_summable(const Matrix& x) {
  require(x.dtype == FERRY_BFLOAT16 || x.dtype == FERRY_FLOAT16 || x.dtype == FERRY_FLOAT32,
          "x is ", dtype_name(x.dtype), ", but must be bfloat16, float16 or float32");
}

uint64_t* waits_of(const ferry_tensor& waited, const Node& node) {
  if (waited.ndim == 0) return nullptr;
  return reinterpret_cast<uint64_t*>(
      as_vector(waited, "waited", FERRY_INT64, node.settings().ranks));
}

DispatchCall dispatch_call(const ferry_dispatch_args& args, const Node& node,
                           const ExpertCounts& expert_counts, ferry_plan& plan) {
  DispatchCall call{};
  call.reuses_plan = args.plan != nullptr;
  if (call.reuses_plan) {
    require(args.topk_idx.ndim == 0 && args.topk_weights.ndim == 0 && args.layout == 0 &&
                args.alignment == 0 && args.has_capacity == 0 && args.num_experts == 0,
            "a plan fixes topk_idx, topk_weights, layout, alignment, capacity and num_experts; "
            "pass none of them with it");
    require(args.to_ranks.ndim == 0 && args.counts.ndim == 0 &&
                (args.rules.all_weights | args.rules.order | args.rules.block |
                 args.rules.max_tokens) == 0,
            "a plan fixes the rules; pass none with it");
    require_own(*args.plan, node);
    plan = *args.plan;
  } else {
    plan = new_plan(args, node, expert_counts, call);
  }
  describe_plan(plan, FERRY_OP_DISPATCH, call.header);
  describe_rows(args, plan.tokens, call);
  if (args.overflow.ndim != 0) {
    require(args.has_capacity != 0, "overflow needs a capacity");
    call.overflow =
        reinterpret_cast<int32_t*>(as_vector(args.overflow, "overflow", FERRY_INT32, 1));
    call.header.shape.field[Shape::kRules] |= Shape::kFlagsOverflow;
  }
  call.plan = tables_of(plan);
  call.verify = node.settings().verify != 0;
  call.no_drops = args.no_drops != 0;
  call.routing.wide_ids = plan.index_dtype == FERRY_INT64;
  call.num_experts = plan.num_experts;
  call.local_experts = plan.local_experts;
  const ExpertCounts by_default = ExpertCounts::by_default(plan.num_experts, plan.ranks, plan.rank);
  call.default_experts_per_rank = by_default.experts_per_rank;
  call.default_local_experts = by_default.local_experts;
  call.alignment = plan.alignment;
  choose_schedule(node, plan, call);
  return call;
}

CombineCall combine_call(const ferry_combine_args& args, const Node& node) {
  require(args.plan != nullptr, "there is no plan");
  const ferry_plan& plan = *args.plan;
  require_own(plan, node);
  const bool by_rank = plan.layout == FERRY_LAYOUT_RANK;
  const Matrix x = as_matrix(args.x, "x", plan.layout == FERRY_LAYOUT_MASKED);
  require_summable(x);
  require(args.x.ndim == 2 ||
              (args.x.shape[0] == plan.local_experts && args.x.shape[1] == plan.capacity),
          "x has ", args.x.shape[0], " experts of ", args.x.shape[1],
          " rows, but its dispatch had ", plan.local_experts, " of ", plan.capacity);
  require(x.rows == plan.rows, "x has ", x.rows, " rows, but its dispatch had ", plan.rows);

  CombineCall call{};
  call.plan = tables_of(plan);
  call.grouped = by_rank || node.settings().reduction == FERRY_REDUCTION_FAST;
  call.weighted = !by_rank && args.unweighted == 0;
  call.amended = args.topk_idx.ndim != 0 || args.topk_weights.ndim != 0;
  require(!call.amended || !call.grouped, "a combine takes topk_idx or topk_weights only under ",
          "the exact reduction, and not in the rank layout");
  if (args.topk_idx.ndim != 0) {
    require_shape(read_ids(args.topk_idx, call.routing), "topk_idx", plan.tokens, plan.topk);
  }
  read_weights(args.topk_weights, plan.tokens, plan.topk, call.routing);
  call.nested = call.grouped && node.network() != nullptr && !blocks_are_nodes(plan, node);
  if (call.nested) call.grouped = false;
  require(!call.weighted || plan.has_weights != 0 || args.topk_weights.ndim != 0,
          "the dispatch had no topk_weights; pass them there, or weighted=False here");
  call.verify = node.settings().verify != 0;
  call.dtype = x.dtype;
  call.row_bytes = static_cast<int32_t>(x.row_bytes());
  call.x = {x.data, x.pitch};
  for (const ferry_tensor& bias : args.bias) {
    if (bias.ndim != 0) call.bias[call.biases++] = token_rows(bias, "bias", x, plan.tokens);
  }
  if (args.out.ndim != 0) describe_output(args, x, call);
  if (args.extra.ndim != 0 || args.extra_out.ndim != 0) describe_extra(args, x, call);

  describe_plan(plan, FERRY_OP_COMBINE, call.header);
  call.header.shape.field[Shape::kDtype] = x.dtype;
  call.header.shape.field[Shape::kHidden] = x.columns;
  call.header.shape.field[Shape::kScales] = call.columns;
  call.header.shape.field[Shape::kWeighted] = call.weighted ? 1 : 0;
  call.header.zero_copy = {-1, x.pitch, x.rows};
  call.cells = call.cells_among(static_cast<int>(node.members().size()));
  choose_schedule(node, plan, call);
  return call;
}

}  // namespace ferry
