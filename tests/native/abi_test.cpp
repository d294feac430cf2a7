// Programs built against an earlier header rely on these numbers. Append to them; change none.
#include <gtest/gtest.h>

#include <vector>

#include "ferry/ferry.h"

namespace {

using Numbers = std::vector<size_t>;

// The offset of each field, and then the size of the struct.
template <class T, class... Fields>
Numbers layout(Fields T::*... fields) {
  const T value{};
  const auto address = [](const auto& object) { return reinterpret_cast<uintptr_t>(&object); };
  return {address(value.*fields) - address(value)..., sizeof value};
}

TEST(Abi, Tensor) {
  using T = ferry_tensor;
  EXPECT_EQ(layout(&T::data, &T::dtype, &T::ndim, &T::shape, &T::strides),
            (Numbers{0, 8, 12, 16, 40, 64}));
}

TEST(Abi, Config) {
  using T = ferry_config;
  EXPECT_EQ(
      layout(&T::size, &T::rank, &T::ranks, &T::all_gather, &T::interrupted, &T::context,
             &T::num_experts, &T::device, &T::device_index, &T::reduction, &T::num_sms,
             &T::max_in_flight, &T::small_batch, &T::heap_bytes, &T::window_bytes, &T::timeout,
             &T::refusal, &T::node_id, &T::ucx_path, &T::staging_bytes, &T::lazy_heap, &T::masks),
      (Numbers{0,  8,  12, 16, 24, 32,  40,  44,  48,  52,  56, 60,
               64, 72, 80, 88, 96, 104, 112, 120, 128, 136, 144}));
}

TEST(Abi, Memory) {
  using T = ferry_memory;
  EXPECT_EQ(layout(&T::size, &T::window_bytes, &T::heap_bytes, &T::host_bytes),
            (Numbers{0, 8, 16, 24, 32}));
}

TEST(Abi, Info) {
  using T = ferry_info;
  EXPECT_EQ(layout(&T::size, &T::rank, &T::ranks, &T::device_index, &T::local_experts, &T::num_sms,
                   &T::small_batch_sms, &T::window_bytes, &T::heap_bytes, &T::heap_used,
                   &T::host_bytes, &T::copy_engine, &T::identity, &T::refused, &T::stuck,
                   &T::position, &T::rank_layout_sms, &T::link_gb_per_s, &T::slow_calls,
                   &T::heap_committed, &T::asleep, &T::timeout, &T::gemm_engine),
            (Numbers{0,  8,  12, 16, 20,  24,  28,  32,  40,  48,  56,  64,
                     72, 80, 88, 96, 104, 108, 112, 136, 144, 152, 160, 168}));
}

TEST(Abi, Mlps) {
  using T = ferry_mlps;
  EXPECT_EQ(layout(&T::gate_up, &T::down, &T::gate_up_bias, &T::down_bias, &T::gate_up_scales,
                   &T::down_scales, &T::activation, &T::alpha, &T::limit),
            (Numbers{0, 64, 128, 192, 256, 320, 384, 388, 392, 400}));
}

TEST(Abi, ExpertsArgs) {
  using T = ferry_experts_args;
  EXPECT_EQ(layout(&T::size, &T::x, &T::topk_idx, &T::topk_weights, &T::mlps, &T::bias, &T::out,
                   &T::keep, &T::has_capacity, &T::capacity, &T::max_tokens, &T::allocator),
            (Numbers{0, 8, 72, 136, 200, 600, 664, 728, 732, 736, 744, 752, 768}));
}

TEST(Abi, ExpertsResult) {
  using T = ferry_experts_result;
  constexpr size_t kPlanEnd = 8 + sizeof(ferry_plan);
  EXPECT_EQ(layout(&T::size, &T::plan, &T::rows, &T::gate_and_up, &T::rows_block),
            (Numbers{0, 8, kPlanEnd, kPlanEnd + 64, kPlanEnd + 128, kPlanEnd + 136}));
}

TEST(Abi, ExpertsBackwardArgs) {
  using T = ferry_experts_backward_args;
  EXPECT_EQ(layout(&T::size, &T::gradient, &T::plan, &T::rows, &T::gate_and_up, &T::mlps, &T::of_x,
                   &T::of_topk_weights, &T::of_gate_up, &T::of_down, &T::of_gate_up_bias,
                   &T::of_down_bias, &T::allocator),
            (Numbers{0, 8, 72, 80, 144, 208, 608, 672, 736, 800, 864, 928, 992, 1008}));
}

TEST(Abi, SlotGather) {
  using T = ferry_slot_gather;
  EXPECT_EQ(layout(&T::size, &T::plan, &T::x, &T::tokens, &T::slot_rows, &T::fillers, &T::out,
                   &T::tokens_per_rank),
            (Numbers{0, 8, 16, 80, 144, 208, 272, 336, 344}));
}

TEST(Abi, SlowCalls) {
  using T = ferry_slow_calls;
  EXPECT_EQ(layout(&T::window, &T::schedule, &T::heap), (Numbers{0, 8, 16, 24}));
}

TEST(Abi, Path) {
  using T = ferry_path;
  EXPECT_EQ(layout(&T::size, &T::node, &T::via, &T::rdma, &T::transport),
            (Numbers{0, 8, 12, 16, 24, 32}));
}

TEST(Abi, Network) {
  using T = ferry_network;
  EXPECT_EQ(
      layout(&T::size, &T::library, &T::fallback, &T::memory, &T::memory_bytes, &T::connections,
             &T::bytes_sent, &T::messages_sent, &T::chunks_sent, &T::chunks_received,
             &T::messages_refused, &T::proxy_seconds, &T::messages_put, &T::slower),
      (Numbers{0, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112}));
}

TEST(Abi, Plan) {
  using T = ferry_plan;
  EXPECT_EQ(layout(&T::sent, &T::received, &T::tokens, &T::rows, &T::arrivals, &T::capacity,
                   &T::rank, &T::ranks, &T::topk, &T::num_experts, &T::experts_per_rank,
                   &T::local_experts, &T::layout, &T::alignment, &T::index_dtype, &T::has_weights,
                   &T::across_nodes, &T::rules, &T::by_mask, &T::columns, &T::reserved),
            (Numbers{0,  8,  16, 24, 32, 40, 48, 52,  56,  60,  64,
                     68, 72, 76, 80, 84, 88, 96, 112, 116, 120, 136}));
}

TEST(Abi, Allocator) {
  using T = ferry_allocator;
  EXPECT_EQ(layout(&T::allocate, &T::context), (Numbers{0, 8, 16}));
}

TEST(Abi, DispatchArgs) {
  using T = ferry_dispatch_args;
  EXPECT_EQ(
      layout(&T::size, &T::x, &T::scales, &T::topk_idx, &T::topk_weights, &T::plan, &T::num_experts,
             &T::layout, &T::alignment, &T::has_capacity, &T::capacity, &T::quantize,
             &T::scale_layout, &T::allocator, &T::rules, &T::to_ranks, &T::counts, &T::waited,
             &T::outside_heap, &T::no_drops, &T::num_sms, &T::overflow, &T::global_scale),
      (Numbers{0,   8,   72,  136, 200, 264, 272, 276, 280, 284, 288, 296,
               300, 304, 320, 336, 400, 464, 528, 536, 544, 552, 616, 680}));
}

TEST(Abi, DispatchResult) {
  using T = ferry_dispatch_result;
  EXPECT_EQ(layout(&T::size, &T::x, &T::scales, &T::counts, &T::weights, &T::topk_idx, &T::x_block,
                   &T::scales_block, &T::plan, &T::host_counts),
            (Numbers{0, 8, 72, 136, 200, 264, 328, 336, 344, 480, 488}));
}

TEST(Abi, RouteLists) {
  using T = ferry_route_lists;
  EXPECT_EQ(layout(&T::size, &T::routing_map, &T::topk_idx, &T::probs, &T::topk_weights, &T::ids,
                   &T::weights, &T::num_experts),
            (Numbers{0, 8, 72, 136, 200, 264, 328, 392, 400}));
}

TEST(Abi, ArrivalMap) {
  using T = ferry_arrival_map;
  EXPECT_EQ(layout(&T::size, &T::plan, &T::counts, &T::padded_counts, &T::arrivals, &T::map),
            (Numbers{0, 8, 16, 80, 144, 208, 272}));
}

TEST(Abi, CombineArgs) {
  using T = ferry_combine_args;
  EXPECT_EQ(layout(&T::size, &T::x, &T::plan, &T::bias, &T::out, &T::unweighted, &T::allocator,
                   &T::topk_idx, &T::topk_weights, &T::waited, &T::outside_heap, &T::num_sms,
                   &T::snapshot, &T::extra, &T::extra_out, &T::signals, &T::signal_rows,
                   &T::signal_threshold, &T::signal_sms),
            (Numbers{0,   8,   72,  80,  208, 272, 280, 296, 360, 424,
                     488, 496, 504, 512, 576, 640, 704, 708, 712, 720}));
}

TEST(Abi, Weighing) {
  using T = ferry_weighing;
  EXPECT_EQ(layout(&T::size, &T::plan, &T::counts, &T::x, &T::weights, &T::others, &T::dots),
            (Numbers{0, 8, 16, 80, 144, 208, 272, 336}));
}

TEST(Abi, CombineResult) {
  using T = ferry_combine_result;
  EXPECT_EQ(layout(&T::size, &T::out, &T::out_block), (Numbers{0, 8, 72, 80}));
}

TEST(Abi, Rules) {
  using T = ferry_rules;
  EXPECT_EQ(layout(&T::all_weights, &T::order, &T::block, &T::max_tokens),
            (Numbers{0, 4, 8, 12, 16}));
}

TEST(Abi, RoutingTables) {
  using T = ferry_routing_tables;
  EXPECT_EQ(layout(&T::size, &T::topk_idx, &T::per_expert, &T::per_rank, &T::to_ranks,
                   &T::per_block, &T::block),
            (Numbers{0, 8, 72, 136, 200, 264, 328, 336}));
}

TEST(Abi, PlanTables) {
  using T = ferry_plan_tables;
  EXPECT_EQ(layout(&T::size, &T::plan, &T::counts, &T::tokens, &T::sources, &T::slot_rows,
                   &T::row_tokens, &T::runs, &T::source_ends, &T::expert_ends, &T::totals,
                   &T::tokens_per_rank, &T::alignment),
            (Numbers{0, 8, 16, 80, 144, 208, 272, 336, 400, 464, 528, 592, 596, 600}));
}

TEST(Abi, Constants) {
  EXPECT_EQ((Numbers{FERRY_ORDER_RANK, FERRY_ORDER_LAST_SLOT}), (Numbers{0, 1}));
  EXPECT_EQ((Numbers{FERRY_INT8, FERRY_BOOL}), (Numbers{0x8, 0x60008}));
  EXPECT_EQ((Numbers{FERRY_OK, FERRY_ERROR_USAGE, FERRY_ERROR_PEER, FERRY_ERROR_CORRUPTION,
                     FERRY_ERROR_ENVIRONMENT, FERRY_ERROR_INTERRUPTED}),
            (Numbers{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ((Numbers{FERRY_DEVICE_CPU, FERRY_DEVICE_CUDA}), (Numbers{0, 1}));
  EXPECT_EQ((Numbers{FERRY_LAYOUT_EXPERT, FERRY_LAYOUT_RANK, FERRY_LAYOUT_MASKED}),
            (Numbers{0, 1, 2}));
  EXPECT_EQ((Numbers{FERRY_REDUCTION_FAST, FERRY_REDUCTION_EXACT}), (Numbers{0, 1}));
  EXPECT_EQ((Numbers{FERRY_SCALES_ROW_MAJOR, FERRY_SCALES_COLUMN_MAJOR}), (Numbers{0, 1}));
  EXPECT_EQ((Numbers{FERRY_OP_DISPATCH, FERRY_OP_COMBINE, FERRY_OP_CHECK}), (Numbers{1, 2, 3}));
  EXPECT_EQ((Numbers{FERRY_QUANTIZE_NONE, FERRY_QUANTIZE_FP8, FERRY_QUANTIZE_FP8_POW2,
                     FERRY_QUANTIZE_FP8_UE8M0}),
            (Numbers{0, 1, 2, 3}));
  EXPECT_EQ((Numbers{FERRY_OUTPUT_X, FERRY_OUTPUT_SCALES, FERRY_OUTPUT_COUNTS, FERRY_OUTPUT_WEIGHTS,
                     FERRY_OUTPUT_TOPK_IDX, FERRY_OUTPUT_PLAN_SENT, FERRY_OUTPUT_PLAN_RECEIVED,
                     FERRY_OUTPUT_SNAPSHOT}),
            (Numbers{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ((Numbers{FERRY_INT32, FERRY_INT64, FERRY_UINT8, FERRY_FLOAT16, FERRY_FLOAT32,
                     FERRY_BFLOAT16, FERRY_FLOAT8_E4M3}),
            (Numbers{0x20, 0x40, 0x10008, 0x20010, 0x20020, 0x40010, 0xa0008}));
  EXPECT_EQ(FERRY_NONE, -1);
}

}  // namespace
