// A lone rank's layer ends its combine without posting a header.
#include <gtest/gtest.h>

#include <list>

#include "engine/communicator.h"
#include "layer.h"

namespace ferry::test {
namespace {

using Memory = std::list<std::vector<std::byte>>;

int allocate_from(void* memory, int32_t /*output*/, size_t bytes, ferry_tensor* tensor) {
  tensor->data = static_cast<Memory*>(memory)->emplace_back(bytes, std::byte{0xa5}).data();
  return 0;
}

TEST(LoneCombine, GivesTheSumsAndProgressOfTheLongWay) {
  constexpr int kLoneExperts = 4;
  struct Outcome {
    std::vector<uint16_t> sums;
    uint64_t finished;
    bool posted;
  };
  const auto run = [](bool masks) {
    ferry_config config{
        .size = sizeof config, .ranks = 1, .num_experts = kLoneExperts, .num_sms = 6};
    config.masks = masks ? 1 : 0;
    Communicator ep(config);
    Memory memory;
    const Layer layer(5, 64, kLoneExperts, kLoneExperts, 0);
    ferry_experts_args args = layer.args();
    args.allocator = {allocate_from, &memory};
    run_experts(ep.layer_parts(), args, nullptr);
    const Context& context = ep.sequencer().context();
    Outcome outcome{layer.out, context.control().state.progress.finished, false};
    for (int buffer = 0; buffer < context.buffers; ++buffer) {
      const auto* mailbox = reinterpret_cast<const Mailbox*>(context.own_segment +
                                                             context.window.mailbox_offset(buffer));
      outcome.posted |= mailbox->header[0].shape.field[Shape::kOp] == FERRY_OP_COMBINE;
    }
    ep.close();
    return outcome;
  };
  const Outcome short_cut = run(/*masks=*/false);
  const Outcome long_way = run(/*masks=*/true);
  EXPECT_FALSE(short_cut.posted);
  EXPECT_TRUE(long_way.posted);
  EXPECT_EQ(short_cut.sums, long_way.sums);
  EXPECT_EQ(short_cut.finished, long_way.finished);
}

}  // namespace
}  // namespace ferry::test
