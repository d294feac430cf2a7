// All of a layer's launches are on the caller's stream. With a large batch on one node, each of
// those in the upper line lets the GEMM below it start at once, on the SMs that it leaves free
// (layer_budget.h):
//
//   forward    dispatch          combine 0   combine 1   combine 2   combine 3
//              gate, up   down 0    down 1      down 2      down 3
//
//   backward   dispatch                   combine of x's   combine of the routing weights'
//              gate's, up's   the rows'   gate_up's        down's
//
// The first GEMM's tiles wait for their rows (kernels/dispatch/pulled.h). The second GEMM and the
// combine go in slices of columns, so neither waits within a kernel for the other. If the launches
// run one after another, as under a profiler, the result is the same.
//
// With any other batch, the GEMMs follow the dispatch. The two of the forward pass are then one
// launch, so that the second's weights are loaded while the first's last tiles are finished.
#include "engine/ops/layer.h"

#include "core/tensor.h"
#include "engine/ops/arguments.h"
#include "engine/ops/layer_arguments.h"
#include "engine/ops/layer_budget.h"

namespace ferry {
namespace {

// What one call has in both directions: its dispatch, its memory, and the state of its launches.
class LayerCall {
 public:
  LayerCall(const LayerParts& parts, const ferry_allocator& allocator, ferry_stream stream)
      : parts_(parts), budget_(parts.node), allocator_(allocator), stream_(stream) {}

  LayerCall(const LayerCall&) = delete;
  LayerCall& operator=(const LayerCall&) = delete;
  // Later operations and a recovery must come after the launches, even if an error cut them short.
  ~LayerCall() {
    try {
      if (launched_) parts_.sequencer.end_layer(stream_);
    } catch (const std::exception&) {
      // The device has failed, as the next call will find.
    }
  }

  // Runs `read`, which checks the arguments. If it throws, every rank's dispatch fails.
  template <class Read>
  auto read_or_refuse(bool host_waits, Read read) {
    try {
      require(*parts_.executor.gemm_engine() != '\0',
              "the experts' kernels need compute capability 9.0, and a build with CUDA 12.4 or "
              "later. Here, call a grouped GEMM between a dispatch and a combine");
      return read();
    } catch (const Error& error) {
      parts_.sequencer.refuse(FERRY_OP_DISPATCH, host_waits, error, stream_);
    }
  }

  // `depth` is that of the GEMM which follows, as LayerBudget counts it. All the memory is taken in
  // `allocate`: an allocator may enqueue work, which must not come between launches that overlap.
  template <class Allocate>
  const ferry_dispatch_result& dispatch(ferry_dispatch_args args, int depth, Allocate allocate) {
    args.allocator = allocator_;
    args.no_drops = 1;
    new_plan_ = args.plan == nullptr;
    alone_ = budget_.alone(args.x, args.plan != nullptr ? args.plan->topk : args.topk_idx.shape[1]);
    args.num_sms = alone_;
    dispatch_.pullers = budget_.pullers(depth);
    dispatch_.allocate = [this, allocate](const ferry_dispatch_result& outputs) {
      got_ = outputs;
      allocate();
    };
    const ferry_dispatch_result result = parts_.dispatcher.dispatch(args, stream_, &dispatch_);
    rows_block_.reset(result.x_block);
    scales_block_.reset(result.scales_block);
    launched_ = true;
    if (overlaps()) next_start_ = GemmCall::kBesideDispatch;
    return got_;
  }
  [[nodiscard]] bool overlaps() const { return dispatch_.offered; }
  [[nodiscard]] ferry_block* hand_over_rows() { return rows_block_.release(); }

  // A value for each of the dispatch's rows and `columns`.
  ferry_tensor allocate(int32_t dtype, int64_t columns, int output = FERRY_OUTPUT_SCRATCH) {
    ferry_tensor tensor = dense(dtype, {got_.plan.rows, columns});
    allocate_output(allocator_, output, tensor);
    return tensor;
  }
  // Memory for a combine's input, which peers may read in place if it is in the heap. `reuses` says
  // that the dispatch's rows are in bf16, and that the GEMMs no longer need them.
  ferry_tensor allocate_results(bool reuses) {
    if (reuses && parts_.heap.offset_of(got_.x.data, 1) >= 0) return got_.x;
    ferry_tensor tensor =
        reuses ? got_.x : dense(FERRY_BFLOAT16, {got_.plan.rows, got_.x.shape[1]});
    if (got_.plan.ranks > 1 && got_.plan.tokens > parts_.node.settings().small_batch)
      results_block_ = allocate_in_heap(parts_.heap, tensor, stream_);
    return results_block_ || reuses ? tensor : allocate(FERRY_BFLOAT16, got_.x.shape[1]);
  }

  [[nodiscard]] bool has_rows() const { return got_.plan.rows > 0 && got_.plan.local_experts > 0; }
  template <std::same_as<GemmCall>... Calls>
  void multiply(const Calls&... given) {
    std::array calls{given...};
    const GemmCall::Start start = std::exchange(next_start_, GemmCall::kAfterPrevious);
    if (!has_rows()) {
      if (calls[0].kind != GemmCall::kWeightGradient || got_.plan.local_experts == 0) return;
      calls[0].a = calls[0].b = calls[0].out;  // It writes zeros and reads nothing.
    }
    State& state = parts_.sequencer.context().control().state;
    TileCounter* const counter = &state.overlap.tiles[launches_++ % 2];
    for (GemmCall& call : calls) {
      call.start = start;
      call.experts = got_.plan.local_experts;
      call.rows = static_cast<int32_t>(got_.plan.rows);
      if (call.slice.count == 0) call.slice = {0, call.columns};
      call.counts = static_cast<const int32_t*>(got_.counts.data);
      call.counter = counter;
      call.rows_ready = state.overlap.rows_ready;
      if (calls.size() > 1) call.finished_tiles = state.tallies.finished_tiles;
      use({call.a, call.b, call.bias, call.out, call.gate_and_up, call.fp8.a_scales,
           call.fp8.b_scales});
    }
    launch_or_abandon(GemmCalls(calls));
    gemm_was_last_ = true;
  }
  void run_locally(const LocalCall& call) {
    gemm_was_last_ = false;
    if (got_.plan.local_experts > 0) launch_or_abandon(parts_.sequencer.context(), call);
  }
  [[nodiscard]] ExpertRows expert_rows() const {
    const Table counts{static_cast<std::byte*>(got_.counts.data), sizeof(int32_t), 0,
                       got_.plan.local_experts, 1};
    return {tables_of(got_.plan), counts, static_cast<int32_t>(got_.plan.rows), 0, 1};
  }
  void use(std::initializer_list<const void*> tensors) {
    for (const void* tensor : tensors) parts_.heap.record_stream(tensor, stream_);
  }

  // Unless `depth` is 0, the next GEMM runs beside it, and must not need the launch before it.
  void combine(const ferry_combine_args& args, int depth) {
    if (!overlaps()) {
      ferry_combine_result result{};
      return parts_.combiner.combine(completed(args), stream_, result,
                                     {std::exchange(gemm_was_last_, false), new_plan_});
    }
    ticket_ = parts_.combiner.open(completed(args), stream_);
    combine_part({0, static_cast<int>(args.x.shape[1])}, OverlappedCombineCall::kInAnyCase, depth);
    parts_.sequencer.retire(ticket_);
  }
  // Combines what `product` makes of the result of `gate_up`, each slice of columns beside the next
  // one's GEMM.
  void multiply_and_combine(const GemmCall& gate_up, GemmCall product,
                            const ferry_combine_args& args) {
    if (!overlaps()) {
      multiply(gate_up, product);
      return combine(args, /*depth=*/0);
    }
    // A launch of its own: a dispatch that fails beside it zeroes the counts.
    multiply(gate_up);
    const int unit = 2 * product.tile_columns();
    const int units = ceil_div(product.columns, unit);
    const int depth = LayerBudget::depth(product.width, product.kind == GemmCall::kDownInFp8);
    const int slices = budget_.slices(product.columns);
    if (slices == 1) {
      multiply(product);
      return combine(args, /*depth=*/0);
    }
    ticket_ = parts_.combiner.open(completed(args), stream_);
    const Span whole{0, product.columns};
    for (int slice = 0; slice < slices; ++slice) {
      const Span own = split(units, slices, slice);
      product.slice = common({own.begin * unit, own.count * unit}, whole);
      multiply(product);
      combine_part(product.slice, OverlappedCombineCall::kIfAllOffered,
                   slice + 1 < slices ? depth : 0);
    }
    combine_part(whole, OverlappedCombineCall::kUnlessAllOffered, /*depth=*/0);
    parts_.sequencer.retire(ticket_);
  }

 private:
  template <class... Arguments>
  void launch_or_abandon(const Arguments&... arguments) {
    try {
      parts_.executor.launch({budget_.gemm(), stream_}, arguments...);
    } catch (const Error& error) {
      parts_.sequencer.abandon(FERRY_OP_COMBINE, error, ticket_, stream_);
    }
  }
  [[nodiscard]] ferry_combine_args completed(ferry_combine_args args) const {
    args.plan = &got_.plan;
    args.num_sms = alone_;
    return args;
  }
  void combine_part(Span columns, OverlappedCombineCall::When when, int depth) {
    const bool leads = depth > 0 && has_rows();
    parts_.combiner.launch_part(
        ticket_, {columns, leads ? budget_.combine(depth) : alone_, when, leads}, stream_);
    next_start_ = leads ? GemmCall::kBesideCombine : GemmCall::kAfterPrevious;
  }

  const LayerParts& parts_;
  LayerBudget budget_;
  ferry_allocator allocator_;
  ferry_stream stream_;
  // Freeing a block records an event, which must follow the last launch.
  LayerDispatch dispatch_;
  std::unique_ptr<ferry_block> rows_block_;
  std::unique_ptr<ferry_block> scales_block_;
  std::unique_ptr<ferry_block> results_block_;
  ferry_dispatch_result got_{};
  GemmCall::Start next_start_ = GemmCall::kAfterPrevious;
  bool launched_ = false;
  bool new_plan_ = false;
  bool gemm_was_last_ = false;  // Of the launches so far.
  int launches_ = 0;            // Of GEMMs.
  int alone_ = 0;               // As LayerBudget gives it.
  ferry_ticket ticket_ = 0;     // Of the latest combine that goes in parts.
};

Bf16* values_of(const ferry_tensor& tensor) { return static_cast<Bf16*>(tensor.data); }
float* scales_of(const ferry_tensor& tensor) { return static_cast<float*>(tensor.data); }

}  // namespace

ferry_experts_result run_experts(const LayerParts& parts, const ferry_experts_args& args,
                                 ferry_stream stream) {
  LayerCall call(parts, args.allocator, stream);
  const Mlps mlps = call.read_or_refuse(args.has_capacity == 0,
                                        [&] { return read_forward(args, parts.local_experts); });
  const bool fp8 = mlps.in_fp8;
  ferry_tensor inner{};
  ferry_tensor inner_scales{};
  ferry_tensor gate_and_up{};
  ferry_tensor results{};
  const auto allocate = [&] {
    inner = call.allocate(fp8 ? FERRY_FLOAT8_E4M3 : FERRY_BFLOAT16, mlps.intermediate);
    if (fp8) inner_scales = call.allocate(FERRY_FLOAT32, mlps.intermediate / kFp8Group);
    if (args.keep != 0)
      gate_and_up = call.allocate(FERRY_BFLOAT16, 2 * mlps.intermediate, FERRY_OUTPUT_GATE_AND_UP);
    results = call.allocate_results(/*reuses=*/args.keep == 0 && !fp8);
  };
  ferry_dispatch_args routed{.x = args.x,
                             .topk_idx = args.topk_idx,
                             .topk_weights = args.topk_weights,
                             .has_capacity = args.has_capacity,
                             .capacity = args.capacity,
                             .rules = {.max_tokens = args.max_tokens}};
  if (fp8) routed.quantize = FERRY_QUANTIZE_FP8;
  const ferry_dispatch_result& got =
      call.dispatch(routed, LayerBudget::depth(2 * mlps.intermediate, fp8), allocate);
  const GemmCall gate_up{
      .kind = fp8 ? GemmCall::kGateUpInFp8 : GemmCall::kGateUp,
      .width = mlps.hidden,
      .columns = mlps.intermediate,
      .a = got.x.data,
      .b = mlps.gate_up,
      .bias = mlps.gate_up_bias,
      .out = inner.data,
      .activation = mlps.activation,
      .gate_and_up = values_of(gate_and_up),
      .fp8 = {scales_of(got.scales), mlps.gate_up_scales, scales_of(inner_scales)}};
  const GemmCall down{.kind = fp8 ? GemmCall::kDownInFp8 : GemmCall::kDown,
                      .width = mlps.intermediate,
                      .columns = mlps.hidden,
                      .a = inner.data,
                      .b = mlps.down,
                      .bias = mlps.down_bias,
                      .out = values_of(results),
                      .fp8 = {scales_of(inner_scales), mlps.down_scales}};
  call.multiply_and_combine(gate_up, down, {.x = results, .bias = {args.bias}, .out = args.out});
  if (args.keep == 0) return {};
  return {sizeof(ferry_experts_result), got.plan, got.x, gate_and_up, call.hand_over_rows()};
}

void run_experts_backward(const LayerParts& parts, const ferry_experts_backward_args& args,
                          ferry_stream stream) {
  LayerCall call(parts, args.allocator, stream);
  const BackwardOperands given = call.read_or_refuse(false, [&] { return read_backward(args); });
  const Mlps& mlps = given.mlps;
  const MlpGradients& wanted = given.gradients;
  const int hidden = mlps.hidden;
  const int inner = mlps.intermediate;
  const bool of_x = args.of_x.ndim != 0;
  const bool of_routing = args.of_topk_weights.ndim != 0;
  const int tiles = ceil_div(inner, kTileColumns);
  const int dot_parts = tiles + (mlps.down_bias != nullptr ? kBiasDots : 0);

  float* dots = nullptr;
  Bf16* of_gate_and_up = nullptr;
  Bf16* weighted_inner = nullptr;
  ferry_tensor of_slots{};
  ferry_tensor of_rows{};
  const auto allocate = [&] {
    dots = static_cast<float*>(call.allocate(FERRY_FLOAT32, dot_parts).data);
    of_gate_and_up = values_of(call.allocate(FERRY_BFLOAT16, 2 * inner));
    if (wanted.down != nullptr) weighted_inner = values_of(call.allocate(FERRY_BFLOAT16, inner));
    if (of_routing) of_slots = call.allocate(FERRY_FLOAT32, args.plan->topk);
    if (of_x) of_rows = call.allocate_results(/*reuses=*/wanted.down == nullptr);
  };
  const ferry_dispatch_result& got =
      call.dispatch({.x = args.gradient, .plan = args.plan}, inner, allocate);
  const Bf16* of_results = values_of(got.x);  // But for the routing weights.
  const auto* row_weights = static_cast<const float*>(got.weights.data);
  call.multiply(GemmCall{.kind = GemmCall::kGateUpGradient,
                         .width = hidden,
                         .columns = inner,
                         .a = of_results,
                         .b = mlps.down,
                         .out = of_gate_and_up,
                         .activation = mlps.activation,
                         .gate_and_up = given.gate_and_up,
                         .row_weights = row_weights,
                         .weighted_inner = weighted_inner,
                         .dots = dots,
                         .dots_pitch = dot_parts});

  const ExpertRows rows = call.expert_rows();
  call.use({mlps.down_bias, wanted.gate_up_bias, wanted.down_bias});
  const auto add_up = [&](const BiasGradient& sums) {
    if (sums.out != nullptr)
      call.run_locally({.kind = LocalCall::kBiasGradient, .bias_gradient = sums});
  };
  add_up({rows, of_gate_and_up, nullptr, wanted.gate_up_bias, 2 * inner});
  add_up({rows, of_results, row_weights, wanted.down_bias, hidden});
  if (of_routing && mlps.down_bias != nullptr) {
    call.run_locally(
        {.kind = LocalCall::kBiasDots,
         .bias_dots = {rows, of_results, mlps.down_bias, dots + tiles, hidden, dot_parts}});
  }
  if (of_routing) {
    call.run_locally(
        {.kind = LocalCall::kSlotGradients,
         .slot_gradients = {rows.plan, dots, static_cast<float*>(of_slots.data), dot_parts}});
  }

  const auto multiply = [&](GemmCall::Kind kind, const Bf16* a, int width, const void* b,
                            int columns, Bf16* out) {
    if (out == nullptr) return;
    call.multiply(
        GemmCall{.kind = kind, .width = width, .columns = columns, .a = a, .b = b, .out = out});
  };
  // Each combine runs beside the weight gradient that follows it, if that is wanted.
  const auto combine = [&](const ferry_tensor& x, const ferry_tensor& out, const Bf16* next) {
    if (out.ndim != 0)
      call.combine({.x = x, .out = out, .unweighted = 1}, next != nullptr ? 2 * inner : 0);
  };
  multiply(GemmCall::kRowGradient, of_gate_and_up, 2 * inner, mlps.gate_up, hidden,
           values_of(of_rows));
  combine(of_rows, args.of_x, wanted.gate_up);
  multiply(GemmCall::kWeightGradient, of_gate_and_up, 2 * inner, given.rows, hidden,
           wanted.gate_up);
  combine(of_slots, args.of_topk_weights, wanted.down);
  multiply(GemmCall::kWeightGradient, of_results, hidden, weighted_inner, inner, wanted.down);
}

}  // namespace ferry
