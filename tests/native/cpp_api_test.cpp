// What ferry.hpp adds to the C API: ownership, and exceptions.
#include <algorithm>
#include <optional>
#include <type_traits>

#include "ranks.h"

namespace ferry::test {
namespace {

template <class T>
constexpr bool kMoveOnly = std::is_move_constructible_v<T> && !std::is_copy_constructible_v<T>;
static_assert(kMoveOnly<Communicator> && kMoveOnly<Block> && kMoveOnly<Tensor> &&
              kMoveOnly<Pending<Tensor>>);

TEST(CppApi, ResultsOwnTheirMemory) {
  std::vector<std::weak_ptr<void>> handed_out;
  const auto live = [&] {
    return std::ranges::count_if(handed_out, [](const auto& memory) { return !memory.expired(); });
  };
  Communicator ep(alone(), [&](size_t bytes, ferry_stream stream) {
    auto memory = allocate_on_host(bytes, stream);
    handed_out.emplace_back(memory);
    return memory;
  });
  Dispatched got = ep.dispatch(Batch(kManyTokens).routed());
  EXPECT_EQ(got.x.block.data(), got.x.data);
  EXPECT_GT(ep.info().heap_used, 0);
  EXPECT_EQ(live(), std::ssize(handed_out));

  Plan plan = got.plan;
  got = {};
  EXPECT_EQ(ep.info().heap_used, 0);
  EXPECT_EQ(live(), 2);
  plan = {};
  EXPECT_EQ(live(), 0);
}

TEST(CppApi, ARepeatedDispatchSharesThePlan) {
  on_ranks(2, [](const ferry_config& config) {
    Communicator ep(config);
    const Batch later(kManyTokens, 2 + config.rank);
    Dispatched got = ep.dispatch(Batch(kManyTokens, config.rank).routed());
    const std::weak_ptr<void> table = got.plan.received_memory;
    got = ep.dispatch(later.rows(), got.plan);
    got = ep.receive(ep.send(later.rows(), got.plan));
    ASSERT_FALSE(table.expired());
    EXPECT_EQ(values(ep.combine(unchanged(got), got.plan)), later.x);
  });
}

TEST(CppApi, OperationsInFlightSurviveMoves) {
  on_ranks(3, [](const ferry_config& config) {
    Communicator first(config);
    const Batch few(kFewTokens, config.rank);
    const Batch many(kManyTokens, config.rank);
    std::vector<Pending<Dispatched>> pending;
    pending.push_back(first.send(few.routed()));
    pending.push_back(first.send(many.routed()));

    Communicator ep = std::move(first);
    for (size_t i = 0; i < pending.size(); ++i) {
      const Dispatched got = ep.receive(std::move(pending[i]));
      EXPECT_EQ(values(ep.receive(ep.send(unchanged(got), got.plan))), (i == 0 ? few : many).x);
    }
    EXPECT_THAT([&] { ep.receive(std::move(pending[0])); },
                fails_with(FERRY_ERROR_USAGE, "received already"));
  });
}

TEST(CppApi, HeapOutputsOutliveTheCommunicator) {
  std::optional<Communicator> ep(alone());
  const Dispatched got = ep->dispatch(Batch(kManyTokens).routed());
  ASSERT_TRUE(got.x.block);
  const std::vector<float> before = values(got.x);
  ep.reset();
  EXPECT_EQ(values(got.x), before);
}

TEST(CppApi, TheAllocatorGetsTheStreamOfItsHalf) {
  std::vector<ferry_stream> streams;
  Communicator ep(alone(), [&](size_t bytes, ferry_stream stream) {
    streams.push_back(stream);
    return allocate_on_host(bytes, stream);
  });
  int sending = 0;
  int receiving = 0;
  const Batch batch(kFewTokens);
  ep.receive(ep.send(batch.routed(), &sending), &receiving);
  EXPECT_EQ(streams.front(), &sending);
  EXPECT_EQ(streams.back(), &receiving);
}

TEST(CppApi, CudaWithoutAnAllocatorFailsOnEveryRank) {
  on_ranks(2, [](ferry_config config) {
    if (config.rank == 1) config.device = FERRY_DEVICE_CUDA;
    EXPECT_THAT([&] { return Communicator(config); },
                fails_with(FERRY_ERROR_USAGE, "needs an allocator"));
  });
}

}  // namespace
}  // namespace ferry::test
