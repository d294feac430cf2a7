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
