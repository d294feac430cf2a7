// What the ranks of a group do on eight GPUs, and what they say where they cannot share memory.
#include <sched.h>

#include <cstdlib>
#include <list>
#include <map>

#include "engine/communicator.h"
#include "processes.h"

namespace ferry::test {
namespace {

using mock::machine;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// Whether the group needs a network, which it does not get here.
bool spans_nodes(const ferry_config& config) {
  Communicator::Parts parts = Communicator::Parts::real();
  parts.open_link = [](const auto&) -> std::unique_ptr<Link> { blame_environment("no network"); };
  const std::string error = error_of([&] { const Communicator ep(config, parts); });
  EXPECT_THAT(error, testing::AnyOf("", "rank 0: no network"));
  return !error.empty();
}

// A kernel that does nothing but tell the host that it has ended.
void answer_host(const cudaLaunchConfig_t& /*config*/, void** arguments) {
  const auto& context = *static_cast<const Context*>(arguments[0]);
  context.report->answered = context.call;
}

void launch_round_trip(Communicator& ep) {
  std::list<std::vector<std::byte>> outputs;
  const auto allocate = [](void* context, int32_t, size_t bytes, ferry_tensor* tensor) {
    tensor->data = static_cast<decltype(outputs)*>(context)->emplace_back(bytes).data();
    return 0;
  };
  std::array<float, 32> x{};
  std::array<int32_t, 2> ids{};
  const ferry_dispatch_args args{.size = sizeof args,
                                 .x = {x.data(), FERRY_FLOAT32, 2, {1, 32}, {128, 4}},
                                 .topk_idx = {ids.data(), FERRY_INT32, 2, {1, 2}, {8, 4}},
                                 .has_capacity = 1,
                                 .capacity = 16,
                                 .allocator = {allocate, &outputs}};
  const ferry_dispatch_result got = ep.dispatcher().dispatch(args, nullptr);
  const std::unique_ptr<ferry_block> block(got.x_block);
  ferry_combine_result sums{};
  ep.combiner().combine({.size = sizeof(ferry_combine_args),
                         .x = got.x,
                         .plan = &got.plan,
                         .unweighted = 1,
                         .allocator = args.allocator},
                        nullptr, sums);
}

TEST(EightGpus, EachRankMapsItsPeersAndOpensAContextOnItsOwnGpuOnly) {
  const auto logs = in_processes(8, [](const ferry_config& config) {
    int launches = 0;
    machine().on_launch = [&](const cudaLaunchConfig_t& launch, void** arguments) {
      ++launches;
      answer_host(launch, arguments);
    };
    {
      Communicator ep(config);
      EXPECT_EQ(ep.node().topology().nodes(), 1);
      ep.node().heap(config.rank)->data()[0] = static_cast<std::byte>(100 + config.rank);
      std::ignore = AllGather(config).all(&config.rank);
      for (int peer = 0; peer < config.ranks; ++peer) {
        EXPECT_EQ(static_cast<int>(ep.node().heap(peer)->data()[0]), 100 + peer);
      }
      launch_round_trip(ep);
      ep.set_placement(nullptr, 0, false, nullptr);
      ep.sequencer().check(nullptr);
      ep.sequencer().close();
    }
    EXPECT_EQ(launches, 4);
    EXPECT_THAT(machine().allocated, ElementsAre(config.rank, config.rank, config.rank));
    EXPECT_THAT(machine().contexts, ElementsAre(config.rank));
  });
  EXPECT_THAT(logs, Each(IsEmpty()));
}

TEST(EightGpus, TheMockCountsTheContextThatAnUnguardedCallOpens) {
  in_processes(1, [](const ferry_config&) {
    const auto executor = make_cuda_executor(5);
    cudaDeviceSynchronize();
    EXPECT_THAT(machine().contexts, ElementsAre(0, 5));
  });
}

TEST(EightGpus, RanksMayNumberTheGpusDifferently) {
  const auto logs = in_processes(8, [](ferry_config& config) {
    std::ranges::rotate(machine().visible, machine().visible.begin() + config.rank);
    config.device_index = -1;
    EXPECT_FALSE(spans_nodes(config));
    EXPECT_THAT(machine().contexts, ElementsAre(config.rank));
  });
  EXPECT_THAT(logs, Each(IsEmpty()));
}

TEST(EightGpus, RanksThatSeeOneGpuEachAreToldWhyTheNetworkJoinsThem) {
  const auto logs = in_processes(8, [](ferry_config& config) {
    machine().visible = {config.rank};
    config.device_index = 0;
    EXPECT_TRUE(spans_nodes(config));
    EXPECT_THAT(machine().contexts, ElementsAre(config.rank));
  });
  EXPECT_THAT(logs, Each(AllOf(HasSubstr("(CUDA error 101). The peer's GPU is hidden"),
                               HasSubstr("--gpu-bind=none"), Not(HasSubstr("peer access")))));
  for (const std::string& log : logs) EXPECT_EQ(std::ranges::count(log, '\n'), 1) << log;
}

TEST(EightGpus, RanksThatSeeOneGpuEachButChooseByLocalRankGetTheSameRemedy) {
  in_processes(8, [](const ferry_config& config) {
    machine().visible = {config.rank};
    EXPECT_THAT(error_of([&] { const Communicator ep(config); }),
                AllOf(HasSubstr("rank 1: device is cuda:1, but only 1"),
                      HasSubstr("--gpu-bind=none"), testing::EndsWith("or container")));
  });
}

TEST(EightGpus, WithoutPeerAccessTheRemedyIsNotSlurms) {
  const auto logs = in_processes(8, [](const ferry_config& config) {
    machine().island = 4;
    EXPECT_TRUE(spans_nodes(config));
    EXPECT_THAT(machine().contexts, ElementsAre(config.rank));
  });
  for (int rank = 0; rank < 8; ++rank) {
    EXPECT_THAT(logs[rank], AllOf(testing::ContainsRegex(rank < 4 ? "memory of rank [4-7],"
                                                                  : "memory of rank [0-3],"),
                                  HasSubstr("need peer access"), Not(HasSubstr("Slurm"))));
  }
}

TEST(EightGpus, WindowsAndHeapsCanBeInHostMemory) {
  const auto logs = in_processes(2, [](const ferry_config& config) {
    ::setenv("FERRY_CUDA_MEMORY", "host", 1);  // NOLINT(concurrency-mt-unsafe): one thread yet.
    EXPECT_FALSE(spans_nodes(config));
    EXPECT_THAT(machine().allocated, ElementsAre(mock::kHost, mock::kHost, mock::kHost));
    ::setenv("FERRY_CUDA_MEMORY", "pinned", 1);  // NOLINT(concurrency-mt-unsafe)
    EXPECT_THAT(error_of([&] { const Communicator ep(config); }), HasSubstr("must be gpu or host"));
  });
  EXPECT_THAT(logs, Each(HasSubstr("Unset FERRY_CUDA_MEMORY")));
}

// Ferry tells hosts apart by their network namespaces.
class FourHosts : public testing::Test {
 protected:
  static bool leave_host() {
    return ::unshare(CLONE_NEWNET) == 0 || ::unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0;
  }

  void SetUp() override {
    const auto try_leaving = [](const ferry_config&) {
      std::fputs(leave_host() ? "" : "no", stderr);
    };
    if (!in_processes(1, try_leaving)[0].empty()) GTEST_SKIP() << "no network namespaces";
  }

  // What a rank on each host logs, in an NVL72 unless `change` makes the machine another.
  static std::vector<std::string> logs_with(const std::function<void(int rank)>& change) {
    return in_processes(4, [&](const ferry_config& config) {
      ASSERT_TRUE(leave_host());
      machine().major = 10;
      machine().coherent = true;
      machine().fabric = {.cluster = 7, .clique = 32766};
      change(config.rank);
      for (int again = 0; again < 2; ++again) EXPECT_TRUE(spans_nodes(config));
    });
  }
};

TEST_F(FourHosts, OneRankWarnsOnceThatNvlinkBetweenHostsIsNotUsed) {
  const auto logs = logs_with([](int) {});
  EXPECT_THAT(logs, ElementsAre(AllOf(HasSubstr("ranks 0 and 1"), HasSubstr("NICs")), "", "", ""));
  EXPECT_EQ(std::ranges::count(logs[0], '\n'), 1);
  EXPECT_THAT(logs_with([](int rank) { machine().fabric.cluster = rank % 2 == 0 ? 1 + rank : 7; }),
              ElementsAre("", HasSubstr("ranks 1 and 3"), "", ""));
}

TEST_F(FourHosts, NoneWarnsWhereNvlinkEndsAtTheHost) {
  const std::map<std::string, std::function<void(int)>> machines{
      {"HGX", [](int) { machine() = {}; }},
      {"HGX with a cluster's UUID", [](int) { machine().coherent = false; }},
      {"Grace with no cluster", [](int) { machine().fabric.cluster = 0; }},
      {"a clique each", [](int rank) { machine().fabric.clique = rank; }},
      {"not registered yet", [](int) { machine().fabric.state = 2; }},
      {"failed to register", [](int) { machine().fabric.status = 23; }}};
  for (const auto& [name, change] : machines) EXPECT_THAT(logs_with(change), Each("")) << name;
}

TEST(OneHostOfAnNvl72, NoRankWarns) {
  const auto logs = in_processes(4, [](const ferry_config& config) {
    machine().coherent = true;
    machine().fabric.cluster = 7;
    EXPECT_FALSE(spans_nodes(config));
  });
  EXPECT_THAT(logs, Each(IsEmpty()));
}

}  // namespace
}  // namespace ferry::test
