// Checks the tensors of each local operation, and launches its kernel.
#include "engine/ops/local.h"

#include "core/tensor.h"
#include "engine/ops/arguments.h"

namespace ferry {
namespace {

constexpr int64_t kAny = kAnyLength;

// Checks the tensors of one launch, and tells the heap that its stream uses them.
class Reader {
 public:
  Reader(Heap& heap, ferry_stream stream) : heap_(heap), stream_(stream) {}

  Table required(const ferry_tensor& tensor, const char* name, int32_t dtype, Lengths shape) {
    require(tensor.ndim > 0, name, " is missing");
    require_dtype(tensor, name, dtype);
    require_lengths(tensor, name, shape);
    heap_.record_stream(tensor.data, stream_);
    if (tensor.ndim == 3) {
      const Matrix rows = as_matrix(tensor, name, /*stacked=*/true);
      return {rows.data, rows.pitch, dtype_bytes(dtype), static_cast<int32_t>(rows.rows),
              static_cast<int32_t>(rows.columns)};
    }
    ferry_tensor matrix = tensor;
    if (tensor.ndim == 1)
      matrix = {tensor.data, dtype, 2, {tensor.shape[0], 1, 0}, {tensor.strides[0], 0, 0}};
    require_2d(matrix, name);
    return {static_cast<std::byte*>(matrix.data), matrix.strides[0], matrix.strides[1],
            static_cast<int32_t>(matrix.shape[0]), static_cast<int32_t>(matrix.shape[1])};
  }
  Table optional(const ferry_tensor& tensor, const char* name, int32_t dtype, Lengths shape) {
    return tensor.ndim == 0 ? Table{} : required(tensor, name, dtype, shape);
  }
  Table by_row(const ferry_tensor& tensor, const char* name, int32_t dtype,
               const ferry_plan& plan) {
    if (plan.layout != FERRY_LAYOUT_MASKED) return required(tensor, name, dtype, {plan.rows});
    return required(tensor, name, dtype, {plan.local_experts, plan.capacity});
  }

  // A tensor of rows in the plan's layout.
  Matrix rows(const ferry_tensor& tensor, const char* name, const ferry_plan& plan) {
    const Matrix found = as_matrix(tensor, name, plan.layout == FERRY_LAYOUT_MASKED);
    require(found.rows == plan.rows, name, " has ", found.rows, " rows, but its dispatch had ",
            plan.rows);
    heap_.record_stream(found.data, stream_);
    return found;
  }
  // The same with any strides, as the `scales` of a region.
  Region strided_rows(const ferry_tensor& tensor, const char* name, const ferry_plan& plan) {
    const bool masked = plan.layout == FERRY_LAYOUT_MASKED;
    ferry_tensor block = tensor;
    if (masked) {
      require(tensor.ndim == 3 && tensor.shape[0] == plan.local_experts, name,
              " must have a block of rows for each of ", plan.local_experts, " experts");
      block = {tensor.data,
               tensor.dtype,
               2,
               {tensor.shape[1], tensor.shape[2], 0},
               {tensor.strides[1], tensor.strides[2], 0}};
    }
    const Table table =
        required(block, name, block.dtype, {masked ? plan.capacity : plan.rows, kAny});
    return {.scales = table.data,
            .scale_pitch = table.pitch,
            .scale_step = table.step,
            .block_pitch = tensor.strides[0],
            .block_rows = masked ? table.rows : 0};
  }
  Matrix rows_like(const Matrix& x, const ferry_tensor& tensor, const char* name,
                   const ferry_plan& plan) {
    const Matrix found = rows(tensor, name, plan);
    require(found.columns == x.columns && found.dtype == x.dtype, name,
            " must have the shape and the dtype of x");
    return found;
  }
  float* flat_floats(const ferry_tensor& tensor, const char* name, const ferry_plan& plan) {
    heap_.record_stream(tensor.data, stream_);
    return reinterpret_cast<float*>(as_vector(tensor, name, FERRY_FLOAT32, plan.rows));
  }

 private:
  Heap& heap_;
  ferry_stream stream_;
};

bool is_contiguous(const ferry_tensor& tensor) {
  if (tensor.ndim > 3) return true;  // as_matrix refuses it.
  uint64_t expected = dtype_bytes(tensor.dtype);
  for (int d = tensor.ndim - 1; d >= 0; --d) {
    if (tensor.shape[d] > 1 && static_cast<uint64_t>(tensor.strides[d]) != expected) return false;
    expected *= tensor.shape[d];
  }
  return true;
}

int32_t index_dtype(const ferry_tensor& ids) {
  return ids.dtype == FERRY_INT32 ? FERRY_INT32 : FERRY_INT64;
}

ExpertRows expert_rows(Reader& read, const ferry_plan& plan, const ferry_tensor& counts) {
  return {tables_of(plan), read.required(counts, "counts", FERRY_INT32, {plan.local_experts}),
          static_cast<int32_t>(plan.rows), static_cast<int32_t>(plan.capacity), plan.alignment};
}

}  // namespace

void LocalOps::count_routing(const ferry_routing_tables& tables, ferry_stream stream) {
  const int ranks = context_.ranks;
  Reader read(heap_, stream);
  LocalCall call{LocalCall::kRouting};
  RoutingTables& to = call.routing;
  to.ids = read.required(tables.topk_idx, "topk_idx", index_dtype(tables.topk_idx), {kAny, kAny});
  to.wide_ids = tables.topk_idx.dtype == FERRY_INT64;
  to.per_expert = read.required(tables.per_expert, "per_expert", FERRY_INT32, {kAny});
  default_experts_per_rank(to.per_expert.rows, ranks);  // Checks the number.
  to.per_rank = read.required(tables.per_rank, "per_rank", FERRY_INT32, {ranks});
  to.to_ranks = read.required(tables.to_ranks, "to_ranks", FERRY_BOOL, {to.ids.rows, ranks});
  require(tables.block >= 0, "block is ", tables.block, ", but must be positive");
  to.block = std::clamp(tables.block, 1, ranks);
  to.per_block =
      read.optional(tables.per_block, "per_block", FERRY_INT32, {ceil_div(ranks, to.block)});
  executor_.launch({1, stream}, context_, call);
}

void LocalOps::describe_plan(const ferry_plan_tables& tables, ferry_stream stream) {
  require(tables.plan != nullptr, "there is no plan");
  const ferry_plan& plan = *tables.plan;
  require_own(plan, node_);
  require(tables.slot_rows.ndim == 0 || plan.layout != FERRY_LAYOUT_RANK,
          "the rank layout has no slot_rows");
  require(tables.runs.ndim == 0 || plan.layout == FERRY_LAYOUT_MASKED,
          "only the masked layout has runs");
  const int64_t most = (INT32_MAX - kMaxTokens) / plan.ranks;
  require(tables.tokens_per_rank >= 0 && tables.tokens_per_rank <= most, "tokens_per_rank is ",
          tables.tokens_per_rank, ", but must be from 0 to ", most);
  require(tables.alignment >= 0, "alignment is ", tables.alignment, ", but must be positive");
  const int experts = plan.local_experts;
  Reader read(heap_, stream);
  LocalCall call{LocalCall::kPlan};
  call.plan = {tables_of(plan),
               read.required(tables.counts, "counts", FERRY_INT32, {experts}),
               read.optional(tables.tokens, "tokens", FERRY_INT32, {kAny}),
               read.optional(tables.sources, "sources", FERRY_INT32, {kAny}),
               read.optional(tables.slot_rows, "slot_rows", FERRY_INT32, {kAny, plan.topk}),
               tables.row_tokens.ndim == 0
                   ? Table{}
                   : read.by_row(tables.row_tokens, "row_tokens", FERRY_INT32, plan),
               read.optional(tables.runs, "runs", FERRY_INT64, {experts, plan.ranks}),
               read.optional(tables.source_ends, "source_ends", FERRY_INT32, {kAny}),
               read.optional(tables.expert_ends, "expert_ends", FERRY_INT32, {experts}),
               read.optional(tables.totals, "totals", FERRY_INT32, {experts}),
               static_cast<int32_t>(plan.capacity),
               tables.tokens_per_rank,
               std::max(tables.alignment, 1)};
  executor_.launch({std::min(plan.ranks, node_.cta_budget().channels.rank_layout), stream},
                   context_, call);
}

void LocalOps::keep_own_slots(const ferry_plan& plan, const ferry_tensor& values,
                              const ferry_tensor& topk_idx, const ferry_tensor& out,
                              ferry_stream stream) {
  require_own(plan, node_);
  Reader read(heap_, stream);
  LocalCall call{LocalCall::kOwnSlots};
  OwnSlots& to = call.own_slots;
  to.plan = tables_of(plan);
  const Lengths shape{plan.rows, to.plan.rules.columns};
  if (to.plan.by_rank()) {
    to.values = read.required(values, "values", FERRY_FLOAT32, shape);
    to.ids = read.required(topk_idx, "topk_idx", index_dtype(topk_idx), shape);
    to.wide_ids = topk_idx.dtype == FERRY_INT64;
  } else {
    to.values = read.by_row(values, "values", FERRY_FLOAT32, plan);
  }
  to.out = read.required(out, "out", FERRY_FLOAT32, shape);
  executor_.launch({node_.cta_budget().channels.rank_layout, stream}, context_, call);
}

void LocalOps::list_routes(const ferry_route_lists& lists, ferry_stream stream) {
  require((lists.routing_map.ndim == 0) != (lists.topk_idx.ndim == 0),
          "there must be either a routing_map or a topk_idx");
  require(lists.topk_weights.ndim == 0 || (lists.topk_idx.ndim != 0 && lists.probs.ndim == 0),
          "topk_weights go with topk_idx, and in place of probs");
  const int64_t experts = lists.num_experts;
  default_experts_per_rank(lists.num_experts, context_.ranks);  // Checks the number.
  Reader read(heap_, stream);
  LocalCall call{LocalCall::kRouteLists};
  RouteLists& to = call.route_lists;
  to.ids = read.required(lists.ids, "ids", FERRY_INT32, {kAny, kAny});
  const int64_t tokens = to.ids.rows;
  const int64_t width = to.ids.columns;
  require(width >= 1 && width <= kMaxTopk, "top-k is ", width, ", but must be from 1 to ",
          kMaxTopk);
  constexpr int32_t kInt16 = FERRY_DTYPE(0, 16);
  const int32_t id_dtype = lists.topk_idx.dtype == kInt16 ? kInt16 : index_dtype(lists.topk_idx);
  to.map = read.optional(lists.routing_map, "routing_map", FERRY_BOOL, {tokens, experts});
  to.given_ids = read.optional(lists.topk_idx, "topk_idx", id_dtype, {tokens, width});
  to.id_bytes = dtype_bytes(id_dtype);
  to.given_weights =
      read.optional(lists.topk_weights, "topk_weights", FERRY_FLOAT32, {tokens, width});
  to.probs = read.optional(lists.probs, "probs", FERRY_FLOAT32, {tokens, experts});
  if (lists.probs.ndim != 0 || lists.topk_weights.ndim != 0)
    to.weights = read.required(lists.weights, "weights", FERRY_FLOAT32, {tokens, width});
  executor_.launch({node_.cta_budget().small_batch_ctas, stream}, context_, call);
}

void LocalOps::spread_routes(const ferry_tensor& topk_idx, const ferry_tensor& values,
                             const ferry_tensor& out, ferry_stream stream) {
  Reader read(heap_, stream);
  LocalCall call{LocalCall::kSpreadRoutes};
  SpreadRoutes& to = call.spread_routes;
  to.ids = read.required(topk_idx, "topk_idx", FERRY_INT32, {kAny, kAny});
  require(to.ids.columns <= kMaxTopk, "top-k is ", to.ids.columns, ", but the limit is ", kMaxTopk);
  to.values = read.required(values, "values", FERRY_FLOAT32, {to.ids.rows, to.ids.columns});
  to.out = read.required(out, "out", FERRY_FLOAT32, {to.ids.rows, kAny});
  default_experts_per_rank(to.out.columns, context_.ranks);  // Checks the number.
  executor_.launch({node_.cta_budget().small_batch_ctas, stream}, context_, call);
}

void LocalOps::map_arrivals(const ferry_arrival_map& tables, ferry_stream stream) {
  require(tables.plan != nullptr, "there is no plan");
  const ferry_plan& plan = *tables.plan;
  require_own(plan, node_);
  require(plan.layout == FERRY_LAYOUT_EXPERT, "the plan must have the expert layout");
  const int experts = plan.local_experts;
  Reader read(heap_, stream);
  LocalCall call{LocalCall::kArrivalMap};
  call.arrival_map = {tables_of(plan),
                      read.required(tables.counts, "counts", FERRY_INT32, {experts}),
                      read.required(tables.padded_counts, "padded_counts", FERRY_INT64, {experts}),
                      read.required(tables.arrivals, "arrivals", FERRY_INT32, {1}),
                      read.required(tables.map, "map", FERRY_BOOL, {plan.arrivals, experts}),
                      plan.alignment};
  executor_.launch({node_.cta_budget().small_batch_ctas, stream}, context_, call);
}

void LocalOps::gather_slots(const ferry_slot_gather& args, ferry_stream stream) {
  require(args.plan != nullptr, "there is no plan");
  const ferry_plan& plan = *args.plan;
  require_own(plan, node_);
  require(plan.layout == FERRY_LAYOUT_EXPERT, "only the expert layout's slots can be gathered");
  require(args.tokens_per_rank > 0, "tokens_per_rank is ", args.tokens_per_rank,
          ", but must be positive");
  Reader read(heap_, stream);
  const Matrix x = as_matrix(args.x, "x", /*stacked=*/false);
  const Matrix fillers = as_matrix(args.fillers, "fillers", /*stacked=*/false);
  require(fillers.rows == 2 && fillers.row_bytes() == x.row_bytes(),
          "fillers must be two rows of as many bytes as those of x");
  heap_.record_stream(x.data, stream);
  heap_.record_stream(fillers.data, stream);
  const Matrix out = read.rows_like(x, args.out, "out", plan);
  const Table tokens = read.required(args.tokens, "tokens", FERRY_INT32, {kAny});
  LocalCall call{LocalCall::kSlotGather};
  call.slot_gather = {.plan = tables_of(plan),
                      .tokens = tokens,
                      .slot_rows = read.required(args.slot_rows, "slot_rows", FERRY_INT32,
                                                 {tokens.rows, plan.topk}),
                      .x = {x.data, x.pitch},
                      .out = {out.data, out.pitch},
                      .zero_row = fillers.data,
                      .nan_row = fillers.data + fillers.pitch,
                      .x_rows = static_cast<int32_t>(x.rows),
                      .bytes = static_cast<int32_t>(x.row_bytes()),
                      .tokens_per_rank = args.tokens_per_rank};
  executor_.launch({node_.cta_budget().small_batch_ctas, stream}, context_, call);
}

void LocalOps::copy_rows(const ferry_plan& plan, const ferry_tensor& x, const ferry_tensor& out,
                         ferry_stream stream) {
  require_own(plan, node_);
  Reader read(heap_, stream);
  const Matrix from = read.rows(x, "x", plan);
  const Matrix to = read.rows_like(from, out, "out", plan);
  LocalCall call{LocalCall::kUsedRows};
  call.used_rows = {tables_of(plan),
                    {from.data, from.pitch},
                    {to.data, to.pitch},
                    static_cast<int32_t>(from.row_bytes())};
  executor_.launch({node_.cta_budget().small_batch_ctas, stream}, context_, call);
}

void LocalOps::to_int8(const ferry_tensor& x, const ferry_tensor& counts,
                       const ferry_tensor& scales, const ferry_tensor& out, ferry_stream stream) {
  Reader read(heap_, stream);
  const auto [experts, capacity, hidden] = x.shape;
  LocalCall call{LocalCall::kInt8};
  call.int8 = {read.required(x, "x", FERRY_BFLOAT16, {kAny, kAny, kAny}),
               read.required(counts, "counts", FERRY_INT32, {experts}),
               read.required(scales, "scales", FERRY_FLOAT32, {experts}),
               read.required(out, "out", FERRY_INT8, {experts, capacity, hidden}),
               static_cast<int32_t>(capacity)};
  executor_.launch({node_.cta_budget().small_batch_ctas, stream}, context_, call);
}

void LocalOps::weigh_rows(const ferry_weighing& args, ferry_stream stream) {
  require(args.plan != nullptr, "there is no plan");
  const ferry_plan& plan = *args.plan;
  require_own(plan, node_);
  require(plan.layout != FERRY_LAYOUT_RANK, "the rank layout's rows have no single weight");
  require((args.others.ndim == 0) == (args.dots.ndim == 0),
          "others and dots come together or not at all");
  Reader read(heap_, stream);
  const Matrix x = read.rows(args.x, "x", plan);
  require_summable(x);
  require(x.rows <= 1 || x.pitch >= x.row_bytes(), "the rows of x overlap each other");
  const bool dots = args.dots.ndim != 0;
  const Matrix others = dots ? read.rows_like(x, args.others, "others", plan) : Matrix{};
  LocalCall call{LocalCall::kDotAndScale};
  call.weighing = {
      expert_rows(read, plan, args.counts),
      {x.data, x.pitch, others.data, others.pitch, read.flat_floats(args.weights, "weights", plan),
       dots ? read.flat_floats(args.dots, "dots", plan) : nullptr, x.dtype,
       static_cast<int>(x.row_bytes())}};
  executor_.launch({node_.cta_budget().small_batch_ctas, stream}, context_, call);
}

void LocalOps::zero_unused_swizzled(const ferry_plan& plan, const ferry_tensor& counts,
                                    const ferry_tensor& scales, ferry_stream stream) {
  require_own(plan, node_);
  const bool masked = plan.layout == FERRY_LAYOUT_MASKED;
  const int64_t block = masked ? plan.capacity : plan.rows;
  const int64_t rows = (masked ? plan.local_experts : 1) * round_up(block, kSwizzleRows);
  const Matrix found = as_matrix(scales, "scales", masked);
  require(found.rows == rows && found.pitch == found.row_bytes() && found.pitch % 4 == 0,
          "scales must be contiguous, with ", rows,
          " rows of whole words, as its dispatch gave it");
  heap_.record_stream(found.data, stream);
  Reader read(heap_, stream);
  LocalCall call{LocalCall::kUnused};
  UnusedRows& to = call.unused_rows;
  to.experts = expert_rows(read, plan, counts);
  to.format = {0, static_cast<int32_t>(found.pitch / 4), 4};
  to.x.scales = found.data;
  to.x.swizzle(block, to.format.scales);
  executor_.launch({node_.cta_budget().small_batch_ctas, stream}, context_, call);
}

void LocalOps::zero_unused_rows(const ferry_plan& plan, const ferry_tensor& counts,
                                const ferry_tensor& x, ferry_stream stream) {
  require_own(plan, node_);
  Reader read(heap_, stream);
  LocalCall call{LocalCall::kUnused};
  UnusedRows& to = call.unused_rows;
  to.experts = expert_rows(read, plan, counts);
  if (is_contiguous(x)) {
    const Matrix rows = read.rows(x, "x", plan);
    to.x = {rows.data, rows.row_bytes()};
  } else {
    to.x = read.strided_rows(x, "x", plan);
    to.format = {0, static_cast<int32_t>(x.shape[x.ndim - 1]), dtype_bytes(x.dtype)};
  }
  executor_.launch({node_.cta_budget().small_batch_ctas, stream}, context_, call);
}

}  // namespace ferry
