// ferry_experts and its backward pass, as a user of the C++ API calls them.
#include "layer.h"

#include "ranks.h"

namespace ferry::test {
namespace {

ferry_config with_small_batches(ferry_config config) {
  config.small_batch = 4;
  config.num_sms = 4;
  return config;
}

TEST(Layer, GivesTheSumsAndTheirGradients) {
  on_ranks(2, [](const ferry_config& config) {
    Communicator ep(with_small_batches(config));
    for (const auto& [tokens, hidden] : {std::pair{6, 2048}, {3, 64}, {9 * config.rank, 128}}) {
      const Layer layer(tokens, hidden, kExperts / 2, kExperts, config.rank);
      ferry_experts_args args = layer.args();
      args.keep = 1;
      const Kept kept = ep.experts(args);
      EXPECT_EQ(layer.out, layer.expected());

      // Each token's gradient is 1 in its column 5, which comes from that column of x.
      Values gradient(layer.x.size());
      for (int token = 0; token < tokens; ++token) gradient[token * hidden + 5] = bf16(1);
      Values of_x(layer.x.size(), 1);
      Values of_down(layer.down.size(), 1);
      std::vector<float> of_weights(tokens * 2, -1);
      ep.experts_backward(
          {.gradient = layer.by_token(gradient),
           .mlps = args.mlps,
           .of_x = layer.by_token(of_x),
           .of_topk_weights = view(of_weights.data(), FERRY_FLOAT32, {tokens, 2}),
           .of_down = view(of_down.data(), FERRY_BFLOAT16, {layer.held, hidden, Layer::kInner})},
          kept);
      EXPECT_EQ(of_x, gradient);
      for (int slot = 0; slot < 2 * tokens; ++slot)
        EXPECT_EQ(bf16(of_weights[slot]), layer.x[slot / 2 * hidden + 5]);
      for (size_t i = 0; i < of_down.size(); ++i)
        ASSERT_TRUE(of_down[i] == 0 || i / Layer::kInner % hidden == 5) << i;
    }
    EXPECT_EQ(ep.info().heap_used, 0);
  });
}

// Each of x's groups has the largest value 448, so that every step is exact.
TEST(Layer, TakesExpertsInFp8ForInference) {
  on_ranks(2, [](const ferry_config& config) {
    constexpr int kHeld = kExperts / 2;
    constexpr int kWidth = 128;
    constexpr uint8_t kOne = 0x38;
    Communicator ep(with_small_batches(config));
    std::vector<uint8_t> gate_up(kHeld * 2 * kWidth * kWidth);
    std::vector<uint8_t> down(kHeld * kWidth * kWidth);
    for (int line = 0; line < kHeld * kWidth; ++line) {
      gate_up[((line / kWidth * 2 + 1) * kWidth + line % kWidth) * kWidth + line % kWidth] = kOne;
      down[line * kWidth + line % kWidth] = kOne;
    }
    Values gates(kHeld * 2 * kWidth);
    for (size_t i = 0; i < gates.size(); ++i) gates[i] = bf16(i / kWidth % 2 == 0 ? 32 : 0);
    const std::vector<float> gate_up_scales(kHeld * 2, 0.25F);
    const std::vector<float> down_scales(kHeld, 0.125F);
    for (const int tokens : {3, 7}) {
      Layer layer(tokens, kWidth, kHeld, kExperts, 0);
      for (size_t i = 0; i < layer.x.size(); ++i)
        layer.x[i] = bf16(i % kWidth == 9 ? 448 : static_cast<float>(i % 15));
      ferry_experts_args args = layer.args();
      args.mlps = {.gate_up = view(gate_up.data(), FERRY_FLOAT8_E4M3, {kHeld, 2 * kWidth, kWidth}),
                   .down = view(down.data(), FERRY_FLOAT8_E4M3, {kHeld, kWidth, kWidth}),
                   .gate_up_bias = view(gates.data(), FERRY_BFLOAT16, {kHeld, 2 * kWidth}),
                   .gate_up_scales = view(gate_up_scales.data(), FERRY_FLOAT32, {kHeld, 2, 1}),
                   .down_scales = view(down_scales.data(), FERRY_FLOAT32, {kHeld, 1, 1})};
      ep.experts(args);
      EXPECT_EQ(layer.out, layer.x);

      using Args = ferry_experts_args;
      const std::vector<std::pair<void (*)(Args&), const char*>> mistakes{
          {[](Args& bad) { bad.keep = 1; }, "no backward pass"},
          {[](Args& bad) { bad.mlps.down_scales = {}; }, "need gate_up_scales and down_scales"},
          {[](Args& bad) { bad.mlps.down.shape[2] = 64; }, "multiple of 128"},
          {[](Args& bad) { bad.mlps.gate_up_scales.shape[1] = 1; }, "gate_up_scales has the"}};
      for (const auto& [spoil, words] : mistakes) {
        Args bad = args;
        if (config.rank == 1) spoil(bad);
        EXPECT_THAT([&] { ep.experts(bad); }, fails_with(FERRY_ERROR_USAGE, words));
      }
    }
    EXPECT_EQ(ep.info().heap_used, 0);
  });
}

TEST(Layer, OneRanksBadArgumentFailsOnAll) {
  on_ranks(2, [](const ferry_config& config) {
    Communicator ep(with_small_batches(config));
    const Layer layer(6, 64, kExperts / 2, kExperts, 0);
    using Args = ferry_experts_args;
    const std::vector<std::pair<void (*)(Args&), const char*>> mistakes{
        {[](Args& args) { args.mlps.down.shape[0] = 2; }, "down has the shape [2, 64, 64]"},
        {[](Args& args) { args.mlps.down.shape[2] = 32; }, "multiple of 64"},
        {[](Args& args) {
           args.mlps.gate_up.data = static_cast<char*>(args.mlps.gate_up.data) + 2;
         },
         "aligned to 16 bytes"},
        {[](Args& args) { args.mlps.gate_up_bias.dtype = FERRY_FLOAT16; }, "must be bfloat16"},
        {[](Args& args) { args.mlps.activation = 4; }, "no FERRY_ACTIVATION_"},
        {[](Args& args) { args.mlps.activation = FERRY_ACTIVATION_CLAMPED_SWIGLU; }, "limit is 0"},
        {[](Args& args) { args.out.shape[0] = 5; }, "out has the shape [5, 64]"},
        {[](Args& args) { args.topk_weights = {}; }, "topk_weights is missing"}};
    for (const auto& [spoil, words] : mistakes) {
      Args args = layer.args();
      if (config.rank == 1) spoil(args);
      EXPECT_THAT([&] { ep.experts(args); }, fails_with(FERRY_ERROR_USAGE, words));
    }
    ep.experts(layer.args());
    EXPECT_EQ(layer.out, layer.expected());
  });
}

TEST(Layer, AnyAllocationMayFail) {
  on_ranks(2, [](const ferry_config& config) {
    int left = 0;
    Communicator ep(with_small_batches(config), [&](size_t bytes, ferry_stream stream) {
      return config.rank == 1 && left-- == 0 ? nullptr : allocate_on_host(bytes, stream);
    });
    const Layer layer(6, 64, kExperts / 2, kExperts, 0);
    ferry_experts_args args = layer.args();
    args.keep = args.has_capacity = 1;
    args.capacity = 24;
    // The plan, the rows, their counts, weights and table, the inner activation, gate and up.
    for (int failing = 0; failing < 7; ++failing) {
      left = failing;
      EXPECT_THAT([&] { ep.experts(args); }, fails_with(FERRY_ERROR_ENVIRONMENT, "allocate"));
    }
    left = 7;
    ep.experts(args);
    EXPECT_EQ(layer.out, layer.expected());
  });
}

}  // namespace
}  // namespace ferry::test
