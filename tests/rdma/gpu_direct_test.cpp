// GPUDirect through a real UCX and Soft-RoCE, with mock_cuda.c for the driver. The guest runs this.
#include <gmock/gmock.h>
#include <sys/mount.h>

#include <filesystem>
#include <fstream>

#include "../native/link/job.h"
#include "../native/net/endpoints.h"

extern "C" int mock_proxy_calls();

namespace ferry::test {
namespace {

using testing::Each;
using testing::HasSubstr;

// Two nodes whose CPU kernels take the boxes for GPU memory, as UCX does.
class GpuDirect : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(env_var("SOFTROCE_GUEST"), "1");
    mock_proxy_calls();
  }
  void TearDown() override { ::umount(kModules); }

  // UCX then offers GPU memory to the NIC, and Soft-RoCE takes it, since it is the host's.
  static void load_peer_memory() {
    ASSERT_EQ(::mount("none", kModules, "tmpfs", 0, nullptr), 0);
    std::filesystem::create_directories(text(kModules, "/memory_peers/nv_mem"));
    std::ofstream(text(kModules, "/memory_peers/nv_mem/version")) << "1";
  }

  // Runs every size of batch, and gives the CUDA calls that the proxies made meanwhile.
  int run(bool efa = false) {
    const net::Choice choice{.rdma_ports = {"rxe0:1"},
                             .interface = "lo",
                             .efa = efa,
                             .hardware = true,
                             .gpu_direct = true};
    Job job({.nodes = "ab",
             .timeout = 60,
             .open_link = [&](int /*rank*/,
                              const LinkNeeds& needs) { return net::ucx::open(needs, choice); },
             .adjust_device =
                 [](DeviceTraits& traits) {
                   traits.bus_id = "0000:3b:00.0";
                   traits.sees_nic_writes = DeviceTraits::kAlways;
                 }});
    for (const int tokens : {0, 1, kSmall, kOneLap, kChunked}) {
      EXPECT_THAT(job.run_steadily(2, tokens), Each(""));
    }
    // The NIC must then use the new memory, and not the pages that it had pinned before.
    const auto nap = [](Rank& rank) {
      rank.ep.sleeper().sleep(nullptr);
      rank.ep.sleeper().wake(nullptr);
    };
    const int calls = mock_proxy_calls();
    EXPECT_THAT(job.run(nap), Each(""));
    std::ignore = mock_proxy_calls();  // Registering calls CUDA, while no operation waits for it.
    for (const int tokens : {kSmall, kChunked}) EXPECT_THAT(job.run_steadily(2, tokens), Each(""));
    const ferry_network network = job.node(0).network()->describe();
    memory_ = network.memory;
    slower_ = network.slower;
    puts_ = network.messages_put;
    transport_ = job.node(0).network()->transport(1);
    return calls + mock_proxy_calls();
  }

  static constexpr const char* kModules = "/sys/kernel/mm";
  std::string memory_;
  std::string slower_;
  int64_t puts_ = 0;
  Transport transport_;
};

TEST_F(GpuDirect, TheNicMovesEveryPayloadAndTheProxyCallsNoCuda) {
  load_peer_memory();
  EXPECT_EQ(run(), 0);
  EXPECT_EQ(memory_, "gpu");
  EXPECT_EQ(slower_, "");
  EXPECT_TRUE(transport_.rdma);
  EXPECT_GT(puts_, 0);
}

TEST_F(GpuDirect, SoItDoesWhenTheLinkIsSetUpAsForEfa) {
  load_peer_memory();
  EXPECT_EQ(run(/*efa=*/true), 0);
  EXPECT_EQ(puts_, 0) << "not every EFA can write";
  EXPECT_EQ(memory_, "gpu");
}

TEST_F(GpuDirect, MemoryThatNoNicHasRegisteredIsNotUsed) {
  EXPECT_EQ(run(), 0);
  EXPECT_NE(memory_, "gpu");
  EXPECT_THAT(slower_, HasSubstr("did not register GPU memory with the NIC"));
}

TEST_F(GpuDirect, UnlessTheUserInsistsAndThenTheProxyDoesCallCuda) {
  const Variable forced("FERRY_GPUDIRECT", "1");
  EXPECT_GT(run(), 0);
  EXPECT_EQ(memory_, "gpu");
  EXPECT_THAT(slower_, HasSubstr("did not register GPU memory with the NIC"));
}

TEST_F(GpuDirect, WithoutALaneThatReadsThereIsNeitherRdmaNorGpuMemory) {
  load_peer_memory();
  const Variable datagrams("UCX_TLS", "ud,cuda_copy");
  EXPECT_EQ(run(), 0);
  EXPECT_EQ(transport_.name, "ud_verbs/rxe0:1");
  EXPECT_FALSE(transport_.rdma);
  EXPECT_NE(memory_, "gpu");
}

}  // namespace
}  // namespace ferry::test
