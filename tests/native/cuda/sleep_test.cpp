// Sleep, wake and a lazy heap, on the CUDA back end's memory. The CPU's kernels move the rows, so a
// touch of an address with nothing behind it is a crash here, as it is a fault on a GPU.
#include <unistd.h>

#include <fstream>
#include <list>
#include <numeric>

#include "../forwarding_executor.h"
#include "core/tensor.h"
#include "cuda/device.h"
#include "engine/communicator.h"
#include "processes.h"

namespace ferry::test {
namespace {

using mock::machine;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

constexpr int64_t kMiB = 1 << 20;

// The bytes that this process maps of the mock's files of one kind, its peers' included.
int64_t mapped(const std::string& kind) {
  int64_t bytes = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:mock-" + kind) == std::string::npos) continue;
    bytes +=
        std::stoll(line.substr(line.find('-') + 1), nullptr, 16) - std::stoll(line, nullptr, 16);
  }
  return bytes;
}

// Keeps each launch, as a graph does.
class OnMockMemory final : public ForwardingExecutor {
 public:
  OnMockMemory(int index, std::vector<std::function<void()>>& launches)
      : device_(std::make_shared<cuda::GpuDevice>(index)), launches_(launches) {}

  [[nodiscard]] std::shared_ptr<Device> device() const override { return device_; }
  using ForwardingExecutor::launch;
  void launch(const Launch& how, const Context& context, const DispatchCall& call) override {
    keep(how, context, call);
  }
  void launch(const Launch& how, const Context& context, const CombineCall& call) override {
    keep(how, context, call);
  }
  void launch(const Launch& how, const Context& context, const SignalledCall& call) override {
    keep(how, context, call);
  }

 private:
  template <class Call>
  void keep(const Launch& how, const Context& context, const Call& call) {
    launches_.emplace_back([=, this] { cpu_->launch(how, context, call); })();
  }

  std::shared_ptr<Device> device_;
  std::vector<std::function<void()>>& launches_;
};

// A rank, and a round trip in which each token goes to every rank and comes back multiplied.
class Rank {
 public:
  static constexpr int64_t kHidden = 256;

  explicit Rank(ferry_config config)
      : config_(config),
        ep(adjusted(config),
           {[this](int, int index) { return std::make_unique<OnMockMemory>(index, launches_); },
            {}}) {}

  // The rows stay in the heap if they are a large batch.
  void capture(int tokens) {
    const int64_t ranks = config_.ranks;
    x_.resize(tokens * kHidden);
    std::iota(x_.begin(), x_.end(), static_cast<float>(config_.rank));
    ids_.resize(tokens * ranks);
    for (size_t i = 0; i < ids_.size(); ++i) ids_[i] = static_cast<int32_t>(i % ranks);
    y.assign(x_.size(), 0);
    const auto allocate = [](void* context, int32_t, size_t bytes, ferry_tensor* tensor) {
      tensor->data = static_cast<decltype(outputs_)*>(context)->emplace_back(bytes).data();
      return 0;
    };
    launches_.clear();
    got = ep.dispatcher().dispatch(
        {.size = sizeof(ferry_dispatch_args),
         .x = {x_.data(), FERRY_FLOAT32, 2, {tokens, kHidden}, {4 * kHidden, 4}},
         .topk_idx = {ids_.data(), FERRY_INT32, 2, {tokens, ranks}, {4 * ranks, 4}},
         .has_capacity = 1,
         .capacity = tokens * ranks,
         .allocator = {allocate, &outputs_}},
        nullptr);
    block.reset(got.x_block);
    ferry_combine_result sums{};
    ep.combiner().combine({.size = sizeof(ferry_combine_args),
                           .x = got.x,
                           .plan = &got.plan,
                           .out = {y.data(), FERRY_FLOAT32, 2, {tokens, kHidden}, {4 * kHidden, 4}},
                           .unweighted = 1},
                          nullptr, sums);
    expect_sums();
  }
  void replay() {
    std::ranges::fill(y, 0.0F);
    for (const auto& launch : launches_) launch();
  }
  void expect_sums() const {
    for (size_t i = 0; i < y.size(); ++i)
      ASSERT_EQ(y[i], x_[i] * static_cast<float>(config_.ranks));
  }
  [[nodiscard]] std::vector<float> rows() const {
    const auto* first = static_cast<const float*>(got.x.data);
    return {first, first + got.x.shape[0] * kHidden};
  }
  void barrier() const { std::ignore = AllGather(config_).all(&config_.rank); }

 private:
  static ferry_config adjusted(ferry_config config) {
    config.num_experts = config.ranks;
    config.num_sms = 1;
    config.small_batch = 16;
    config.window_bytes = config.heap_bytes = 64 * kMiB;
    return config;
  }

  ferry_config config_;
  std::vector<std::function<void()>> launches_;
  std::list<std::vector<std::byte>> outputs_;
  std::vector<float> x_;
  std::vector<int32_t> ids_;

 public:
  Communicator ep;
  ferry_dispatch_result got{};
  std::unique_ptr<ferry_block> block;
  std::vector<float> y;
};

TEST(Sleep, FreesTheGpuAndKeepsWhatGraphsNeed) {
  in_processes(3, [](const ferry_config& config) {
    Rank rank(config);
    const int64_t awake = mapped("gpu");
    for (const int tokens : {8, 1000}) {
      rank.capture(tokens);
      const std::vector<float> rows = rank.rows();
      rank.ep.sleeper().sleep(nullptr);
      // The own window's stub is one page, mapped many times.
      const Settings& settings = rank.ep.node().settings();
      EXPECT_EQ(mapped("gpu"), 3 * settings.control_pages().bytes + settings.row_pages().bytes);
      EXPECT_EQ(mapped("host"), tokens == 8 ? 0 : 4 * kMiB);
      EXPECT_EQ(rank.rows(), rows);
      if (config.rank != 1) {
        rank.replay();
        EXPECT_THAT(rank.y, Each(testing::IsNan()));
      }
      rank.ep.sleeper().wake(nullptr);
      EXPECT_EQ(mapped("gpu"), awake);
      EXPECT_EQ(mapped("host"), 0);
      EXPECT_EQ(rank.rows(), rows);
      rank.replay();
      rank.expect_sums();
    }
  });
}

TEST(Sleep, AWakeThatFindsNoMemoryFailsOnAllAndHoldsNone) {
  in_processes(2, [](const ferry_config& config) {
    Rank rank(config);
    rank.capture(1000);
    const std::vector<float> rows = rank.rows();
    rank.ep.sleeper().sleep(nullptr);
    const int64_t asleep = mapped("gpu");
    machine().refuses = [](int location, size_t bytes) {
      return location == 1 && bytes == 64 * kMiB;
    };
    EXPECT_THAT(
        error_of([&] { rank.ep.sleeper().wake(nullptr); }),
        AllOf(HasSubstr("rank 1: cannot allocate 67108864 bytes"), HasSubstr("still asleep")));
    EXPECT_EQ(mapped("gpu"), asleep);
    machine().refuses = {};
    rank.ep.sleeper().wake(nullptr);
    EXPECT_EQ(rank.rows(), rows);
    rank.replay();
    rank.expect_sums();
  });
}

TEST(Sleep, AWakeThatCannotMapTheHeapKeepsItsTensors) {
  in_processes(2, [](const ferry_config& config) {
    Rank rank(config);
    rank.capture(1000);
    const std::vector<float> rows = rank.rows();
    rank.ep.sleeper().sleep(nullptr);
    if (config.rank == 1) machine().unreachable = rank.ep.node().heap(1)->data();
    EXPECT_THAT(error_of([&] { rank.ep.sleeper().wake(nullptr); }),
                AllOf(HasSubstr("rank 1: "), HasSubstr("still asleep")));
    machine().unreachable = nullptr;
    rank.ep.sleeper().wake(nullptr);
    EXPECT_EQ(rank.rows(), rows);
  });
}

TEST(Sleep, TensorsThatTheHostHasNoRoomForStayOnTheGpu) {
  in_processes(2, [](const ferry_config& config) {
    Rank rank(config);
    rank.capture(1000);
    const std::vector<float> rows = rank.rows();
    if (config.rank == 1)
      machine().refuses = [](int where, size_t) { return where == mock::kHost; };
    EXPECT_THAT(error_of([&] { rank.ep.sleeper().sleep(nullptr); }),
                AllOf(HasSubstr("rank 1: "), HasSubstr("on the host"), HasSubstr("holds memory")));
    EXPECT_EQ(rank.rows(), rows);
    rank.ep.sleeper().wake(nullptr);
    EXPECT_EQ(rank.rows(), rows);
    rank.replay();
    rank.expect_sums();
  });
}

TEST(Sleep, AGraphThatWritesToARankWhichDiedAsleepFindsItLost) {
  in_processes(3, [](const ferry_config& config) {
    Rank rank(config);
    rank.capture(8);
    rank.ep.sleeper().sleep(nullptr);
    if (config.rank == 0) ::_exit(testing::Test::HasFailure() ? 1 : 0);
    rank.ep.sleeper().wake(nullptr);
    rank.replay();
    EXPECT_THAT(rank.y, Each(testing::IsNan()));
    EXPECT_EQ(rank.ep.sequencer().report().fault.code, Fault::kLost);
  });
}

TEST(LazyHeap, PeersUseAPieceOnlyOnceAllHaveMappedIt) {
  in_processes(2, [](ferry_config config) {
    config.lazy_heap = 1;
    Rank rank(config);
    const auto peers_reach = [&] {
      return rank.ep.heap()->offset_for_peers(rank.got.x.data, bytes_to_hold(rank.got.x)) >= 0;
    };
    EXPECT_EQ(rank.ep.info().heap_committed, 0);
    for (const int tokens : {1000, 4000}) {
      rank.capture(tokens);
      ASSERT_TRUE(rank.block);
      EXPECT_FALSE(peers_reach());
      rank.barrier();
      rank.ep.follow_peers();
      rank.barrier();
      EXPECT_TRUE(peers_reach());
      rank.block.reset();
      rank.capture(tokens);
    }
    EXPECT_EQ(rank.ep.info().heap_committed, 10 * kMiB);
    rank.ep.sleeper().sleep(nullptr);
    rank.ep.sleeper().wake(nullptr);
    rank.replay();
    rank.expect_sums();

    machine().refuses = [](int, size_t) { return true; };
    rank.capture(8000);
    EXPECT_FALSE(rank.block);
  });
}

}  // namespace
}  // namespace ferry::test
