// What only a C caller can get wrong. Each mistake gives a status, and harms nothing.
#include <cstring>

#include "ranks.h"

namespace ferry::test {
namespace {

class Misuse : public testing::Test {
 protected:
  Misuse() {
    outputs.serve(dispatch);
    outputs.serve(combine);
  }

  Communicator ep{alone()};
  ferry_comm* comm = ep.get();
  Batch batch{kFewTokens};
  Dispatched got = ep.dispatch(batch.routed());
  detail::Outputs outputs{allocate_on_host, nullptr, {}};
  ferry_dispatch_args dispatch = batch.routed();
  ferry_combine_args combine = unchanged(got);
  ferry_dispatch_result dispatched{.size = sizeof dispatched};
  ferry_combine_result combined{.size = sizeof combined};
  ferry_config config = alone();
  ferry_memory memory{.size = sizeof memory};
  ferry_info info{.size = sizeof info};
  ferry_network network{.size = sizeof network};
  ferry_ticket ticket = 0;
  ferry_block* block = nullptr;
  std::array<int64_t, kExperts> numbers{};

  // Every call that needs an open communicator, with arguments that are otherwise good.
  void expect_all_to_fail(ferry_comm* bad, const char* words) {
    const auto refused = IsUsageError(words);
    EXPECT_THAT(ferry_get_info(bad, &info), refused);
    EXPECT_THAT(ferry_dispatch(bad, &dispatch, nullptr, &dispatched), refused);
    EXPECT_THAT(ferry_combine(bad, &combine, nullptr, &combined), refused);
    EXPECT_THAT(ferry_dispatch_send(bad, &dispatch, nullptr, &ticket), refused);
    EXPECT_THAT(ferry_dispatch_receive(bad, 1, nullptr, &dispatched), refused);
    EXPECT_THAT(ferry_combine_send(bad, &combine, nullptr, &ticket), refused);
    EXPECT_THAT(ferry_combine_receive(bad, 1, 0, nullptr, &combined), refused);
    EXPECT_THAT(ferry_combine_release(bad, 1, nullptr), refused);
    EXPECT_THAT(ferry_refuse(bad, FERRY_OP_DISPATCH, 1, "a reason", nullptr), refused);
    EXPECT_THAT(ferry_check(bad, nullptr), refused);
    EXPECT_THAT(ferry_block_alloc(bad, 64, nullptr, &block), refused);
    EXPECT_THAT(ferry_set_placement(bad, nullptr, 0, nullptr), refused);
    EXPECT_THAT(ferry_expert_load(bad, numbers.data(), 0, nullptr), refused);
    EXPECT_THAT(ferry_link_bytes(bad, numbers.data(), numbers.data(), nullptr), refused);
  }
};

TEST_F(Misuse, NullCommunicator) {
  expect_all_to_fail(nullptr, "the communicator is NULL");
  EXPECT_THAT(ferry_close(nullptr), IsUsageError("the communicator is NULL"));
  EXPECT_THAT(ferry_record_stream(nullptr, &info, nullptr), IsUsageError("is NULL"));
  EXPECT_EQ(ferry_in_heap(nullptr, &info), 0);
  EXPECT_EQ(ferry_block_data(nullptr), nullptr);
  ferry_destroy(nullptr);
  ferry_block_free(nullptr);
}

TEST_F(Misuse, ClosedCommunicator) {
  ASSERT_EQ(ferry_close(comm), FERRY_OK);
  expect_all_to_fail(comm, "the communicator is closed");
  EXPECT_EQ(ferry_close(comm), FERRY_OK);
}

TEST_F(Misuse, NullArguments) {
  ferry_comm* made = comm;
  EXPECT_THAT(ferry_create(nullptr, &made), IsUsageError("config is NULL"));
  EXPECT_EQ(made, nullptr);
  EXPECT_THAT(ferry_create(&config, nullptr), IsUsageError("comm is NULL"));
  EXPECT_THAT(ferry_memory_needed(nullptr, &memory), IsUsageError("config is NULL"));
  EXPECT_THAT(ferry_memory_needed(&config, nullptr), IsUsageError("memory is NULL"));
  EXPECT_THAT(ferry_window_needed(&config, 1, 16, 1, nullptr), IsUsageError("is NULL"));
  EXPECT_THAT(ferry_get_info(comm, nullptr), IsUsageError("info is NULL"));
  EXPECT_THAT(ferry_dispatch(comm, nullptr, nullptr, &dispatched), IsUsageError("args is NULL"));
  EXPECT_THAT(ferry_dispatch(comm, &dispatch, nullptr, nullptr), IsUsageError("result is NULL"));
  EXPECT_THAT(ferry_combine(comm, nullptr, nullptr, &combined), IsUsageError("args is NULL"));
  EXPECT_THAT(ferry_combine(comm, &combine, nullptr, nullptr), IsUsageError("result is NULL"));
  EXPECT_THAT(ferry_dispatch_send(comm, &dispatch, nullptr, nullptr), IsUsageError("ticket is"));
  EXPECT_THAT(ferry_combine_send(comm, &combine, nullptr, nullptr), IsUsageError("ticket is"));
  EXPECT_THAT(ferry_refuse(comm, FERRY_OP_COMBINE, 0, nullptr, nullptr), IsUsageError("reason is"));
  EXPECT_THAT(ferry_block_alloc(comm, 64, nullptr, nullptr), IsUsageError("block is NULL"));
  EXPECT_THAT(ferry_expert_load(comm, nullptr, 0, nullptr), IsUsageError("load is NULL"));
  EXPECT_THAT(ferry_link_bytes(comm, numbers.data(), nullptr, nullptr), IsUsageError("read is"));
  expect_round_trip(ep, batch);
}

TEST_F(Misuse, NullsInsideArguments) {
  ferry_comm* made = nullptr;
  config.ranks = 2;
  EXPECT_THAT(ferry_create(&config, &made), IsUsageError("no all_gather"));

  dispatch.allocator = {};
  EXPECT_THAT(ferry_dispatch(comm, &dispatch, nullptr, &dispatched), IsUsageError("no allocator"));
  outputs.serve(dispatch);
  dispatch.x.data = nullptr;
  EXPECT_THAT(ferry_dispatch(comm, &dispatch, nullptr, &dispatched), IsUsageError("x "));

  const ferry_plan blank{};
  for (const ferry_plan* plan : {&blank, static_cast<const ferry_plan*>(nullptr)}) {
    combine.plan = plan;
    EXPECT_THAT(ferry_combine(comm, &combine, nullptr, &combined), IsUsageError("plan"));
  }
  expect_round_trip(ep, batch);
}

TEST_F(Misuse, AReservedPlanBeforeItsReceiveHalf) {
  // The memory holds an earlier plan, as an allocator's often does.
  struct Stale {
    const ferry_plan& plan;
    ferry_allocator inner;
  } stale{*combine.plan, dispatch.allocator};
  dispatch.has_capacity = 1;
  dispatch.capacity = stale.plan.rows;
  const auto allocate = [](void* context, int32_t output, size_t bytes, ferry_tensor* tensor) {
    const auto& [plan, inner] = *static_cast<Stale*>(context);
    const int status = inner.allocate(inner.context, output, bytes, tensor);
    int64_t sent = 0;
    int64_t received = 0;
    EXPECT_EQ(ferry_plan_bytes(&plan, &sent, &received), FERRY_OK);
    if (output == FERRY_OUTPUT_PLAN_SENT) std::memcpy(tensor->data, plan.sent, sent);
    return status;
  };
  dispatch.allocator = {allocate, &stale};
  ASSERT_EQ(ferry_dispatch_send(comm, &dispatch, nullptr, &ticket), FERRY_OK);
  ASSERT_EQ(ferry_dispatch_reserve(comm, ticket, nullptr, &dispatched), FERRY_OK);
  detail::Outputs sums{allocate_on_host, nullptr, {}};  // `outputs` holds the reserved rows.
  sums.serve(combine);
  combine.plan = &dispatched.plan;
  EXPECT_THAT(ferry_combine(comm, &combine, nullptr, &combined),
              IsUsageError("awaits its receive half"));
  ASSERT_EQ(ferry_dispatch_receive(comm, ticket, nullptr, &dispatched), FERRY_OK);
  ASSERT_EQ(ferry_combine(comm, &combine, nullptr, &combined), FERRY_OK);
  EXPECT_EQ(values(sums.take(combined)), batch.x);
}

TEST_F(Misuse, BadTickets) {
  const auto unknown = IsUsageError("not in flight");
  ASSERT_EQ(ferry_dispatch_send(comm, &dispatch, nullptr, &ticket), FERRY_OK);
  // ticket + 12 has the same index in a ring of three or four operations.
  for (const ferry_ticket bad : {ferry_ticket{0}, ticket - 1, ticket + 12, ~ferry_ticket{0}}) {
    EXPECT_THAT(ferry_dispatch_receive(comm, bad, nullptr, &dispatched), unknown) << bad;
  }
  EXPECT_THAT(ferry_combine_receive(comm, ticket, 0, nullptr, &combined), unknown);
  EXPECT_THAT(ferry_dispatch_receive(comm, ticket, nullptr, nullptr), IsUsageError("is NULL"));
  ASSERT_EQ(ferry_dispatch_receive(comm, ticket, nullptr, &dispatched), FERRY_OK);
  EXPECT_EQ(values(outputs.take(dispatched).x), values(got.x));
  EXPECT_THAT(ferry_dispatch_receive(comm, ticket, nullptr, &dispatched), unknown);

  ASSERT_EQ(ferry_combine_send(comm, &combine, nullptr, &ticket), FERRY_OK);
  EXPECT_THAT(ferry_combine_release(comm, ticket, nullptr), IsUsageError("not been received"));
  EXPECT_THAT(ferry_dispatch_receive(comm, ticket, nullptr, &dispatched), unknown);
  ASSERT_EQ(ferry_combine_receive(comm, ticket, 0, nullptr, &combined), FERRY_OK);
  EXPECT_EQ(values(outputs.take(combined)), batch.x);
  EXPECT_THAT(ferry_combine_receive(comm, ticket, 0, nullptr, &combined), unknown);
}

TEST_F(Misuse, RefusalOfNoOperation) {
  EXPECT_THAT(ferry_refuse(comm, 0, 0, "a reason", nullptr), IsUsageError("refuse: op is 0"));
}

TEST_F(Misuse, BlockLargerThanAnyHeap) {
  EXPECT_FALSE(ep.allocate(SIZE_MAX));
  EXPECT_FALSE(ep.allocate(INT64_MAX));
}

TEST_F(Misuse, MessagesBelongToTheirThread) {
  ASSERT_THAT(ferry_get_info(comm, nullptr), IsUsageError("info is NULL"));
  std::jthread([] { EXPECT_THAT(ferry_close(nullptr), IsUsageError("close")); }).join();
  EXPECT_THAT(ferry_last_error(), testing::HasSubstr("info is NULL"));
}

using SizeTag = Misuse;

// What programs that were built against the released header pass.
constexpr size_t kReleasedInfo = 96;
constexpr size_t kReleasedConfig = 120;
constexpr size_t kReleasedNetwork = 96;
constexpr size_t kReleasedDispatchArgs = 536;
constexpr size_t kReleasedCombineArgs = 496;

TEST_F(SizeTag, IsCheckedOnEveryStruct) {
  // `released` is its size in the released header, if it has grown since.
  const auto expect_checked = [](auto& tagged, auto call, size_t released = 0) {
    const size_t right = tagged.size;
    for (const size_t wrong :
         {size_t{0}, (released != 0 ? released : right) - 8, size_t{1} << 40}) {
      tagged.size = wrong;
      EXPECT_THAT(call(), IsUsageError("the size field")) << wrong << " for " << right;
    }
    tagged.size = right;
    EXPECT_EQ(call(), FERRY_OK);
  };
  const auto ask = [&] { return ferry_memory_needed(&config, &memory); };
  const auto send_rows = [&] { return ferry_dispatch(comm, &dispatch, nullptr, &dispatched); };
  const auto add_rows = [&] { return ferry_combine(comm, &combine, nullptr, &combined); };
  expect_checked(config, ask, kReleasedConfig);
  expect_checked(memory, ask);
  expect_checked(info, [&] { return ferry_get_info(comm, &info); }, kReleasedInfo);
  expect_checked(network, [&] { return ferry_get_network(comm, &network); }, kReleasedNetwork);
  expect_checked(dispatch, send_rows, kReleasedDispatchArgs);
  expect_checked(dispatched, send_rows);
  expect_checked(combine, add_rows, kReleasedCombineArgs);
  expect_checked(combined, add_rows);
}

TEST_F(SizeTag, NothingPastAReleasedInputIsRead) {
  // Half of the experts are placed nowhere, which is an error only under `no_drops`.
  const std::array<int32_t, kExperts / 2> table{0, 1, 2};
  ASSERT_EQ(ferry_set_partial_placement(comm, table.data(), table.size(), nullptr), FERRY_OK);
  dispatch.no_drops = 1;
  dispatch.size = kReleasedDispatchArgs;
  ASSERT_EQ(ferry_dispatch(comm, &dispatch, nullptr, &dispatched), FERRY_OK);
  outputs.take(dispatched);
  dispatch.size = sizeof dispatch;
  EXPECT_THAT(ferry_dispatch(comm, &dispatch, nullptr, &dispatched), IsUsageError("has no place"));
}

TEST_F(SizeTag, NothingPastAReleasedCombineIsRead) {
  combine.num_sms = -1;
  combine.size = kReleasedCombineArgs;
  ASSERT_EQ(ferry_combine(comm, &combine, nullptr, &combined), FERRY_OK);
  EXPECT_EQ(values(outputs.take(combined)), batch.x);
  combine.size = sizeof combine;
  EXPECT_THAT(ferry_combine(comm, &combine, nullptr, &combined), IsUsageError("num_sms is -1"));
}

TEST_F(SizeTag, NothingPastAReleasedOutputIsWritten) {
  info = {.size = kReleasedInfo, .position = 42, .slow_calls = {.heap = 42}};
  EXPECT_EQ(ferry_get_info(comm, &info), FERRY_OK);
  EXPECT_EQ(info.local_experts, kExperts);
  EXPECT_EQ(info.position, 42);
  EXPECT_EQ(info.slow_calls.heap, 42);

  network = {.size = kReleasedNetwork, .messages_refused = 42, .messages_put = 42};
  EXPECT_EQ(ferry_get_network(comm, &network), FERRY_OK);
  EXPECT_EQ(network.messages_refused, 0);
  EXPECT_EQ(network.messages_put, 42);
}

// A struct as a later header might declare it.
template <class T>
struct Later {
  explicit Later(const T& today, int64_t value) : known(today), added(value) {
    known.size = sizeof(Later);
  }
  T known;
  int64_t added;
};

TEST_F(SizeTag, LongerInputMayAskForNothingNew) {
  Later later(config, 0);
  EXPECT_EQ(ferry_memory_needed(&later.known, &memory), FERRY_OK);
  later.added = int64_t{1} << 56;  // Its last byte.
  EXPECT_THAT(ferry_memory_needed(&later.known, &memory), IsUsageError("this version"));
}

TEST_F(SizeTag, LongerOutputKeepsItsSizeAndItsTail) {
  Later later_info(info, 42);
  ASSERT_EQ(ferry_get_info(comm, &later_info.known), FERRY_OK);
  EXPECT_EQ(later_info.known.local_experts, kExperts);
  EXPECT_EQ(later_info.known.size, sizeof later_info);
  EXPECT_EQ(later_info.added, 42);

  Later later_result(dispatched, 42);
  ASSERT_EQ(ferry_dispatch(comm, &dispatch, nullptr, &later_result.known), FERRY_OK);
  EXPECT_EQ(later_result.known.plan.tokens, kFewTokens);
  EXPECT_EQ(later_result.known.size, sizeof later_result);
  EXPECT_EQ(later_result.added, 42);
}

}  // namespace
}  // namespace ferry::test
