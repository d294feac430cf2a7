// What a GEMM beside a dispatch relies on. The CPU runs its launches in turn, so here a thread
// takes the GEMM's part.
#include <gtest/gtest.h>

#include <atomic>
#include <barrier>
#include <cstring>
#include <list>
#include <thread>

#include "engine/communicator.h"
#include "forwarding_executor.h"
#include "layer.h"

namespace ferry::test {
namespace {

constexpr int kRanks = 2;
constexpr int kHeld = 4;

// Copies each row as soon as `rows_ready` covers it.
class EagerReader final : public ForwardingExecutor {
 public:
  using ForwardingExecutor::launch;
  void launch(const Launch& how, const Context& context, const PulledDispatchCall& call) override {
    if ((context.phases & kReceive) == 0) return cpu_->launch(how, context, call);
    const auto rows = static_cast<uint64_t>(call.output_address.data.rows);
    std::vector<std::byte> early;
    std::jthread reader([&] {
      const auto deadline = deadline_after(60);
      for (uint64_t seen = 0; seen < rows && Clock::now() < deadline; std::this_thread::yield()) {
        uint64_t ready = rows;
        for (uint64_t& entry : context.control().state.overlap.rows_ready)
          ready = std::min(ready, std::atomic_ref(entry).load(std::memory_order_acquire));
        early.insert(early.end(), call.out_data + seen * call.format.bytes,
                     call.out_data + ready * call.format.bytes);
        seen = ready;
      }
    });
    cpu_->launch(how, context, call);
    reader.join();
    pulled = context.control().state.overlap.all_offered != 0;
    EXPECT_TRUE(std::ranges::equal(early, std::span(call.out_data, rows * call.format.bytes)));
  }
  void launch(const Launch& /*how*/, GemmCalls /*calls*/) override {}

  bool pulled = false;
};

struct Group {
  std::barrier<> barrier{kRanks};
  std::array<const void*, kRanks> posted{};
};
struct Member {
  Group& group;
  int rank;
  std::list<std::vector<std::byte>> memory;
};

int all_gather(void* context, const void* mine, void* all, size_t bytes) {
  auto& [group, rank, memory] = *static_cast<Member*>(context);
  group.posted.at(rank) = mine;
  group.barrier.arrive_and_wait();
  for (int p = 0; p < kRanks; ++p)
    std::memcpy(static_cast<char*>(all) + p * bytes, group.posted.at(p), bytes);
  group.barrier.arrive_and_wait();
  return 0;
}

int allocate(void* context, int32_t /*output*/, size_t bytes, ferry_tensor* tensor) {
  tensor->data = static_cast<Member*>(context)->memory.emplace_back(bytes, std::byte{0xa5}).data();
  return 0;
}

TEST(Pull, TheRowsBelowEveryPullersEntryAreThere) {
  Group group;
  std::vector<std::jthread> threads;
  threads.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    threads.emplace_back([&group, rank] {
      Member member{group, rank};
      EagerReader* reader = nullptr;
      Communicator::Parts parts = Communicator::Parts::real();
      parts.make_executor = [&](int /*device*/, int /*index*/) {
        auto made = std::make_unique<EagerReader>();
        reader = made.get();
        return made;
      };
      Communicator ep({.size = sizeof(ferry_config),
                       .rank = rank,
                       .ranks = kRanks,
                       .all_gather = all_gather,
                       .context = &member,
                       .num_experts = kRanks * kHeld,
                       .num_sms = 6,
                       .heap_bytes = 64 << 20,
                       .window_bytes = 4 << 20,
                       .timeout = 60},
                      parts);
      const Layer layer(1500, 1024, kHeld, kRanks * kHeld, rank);
      ferry_experts_args args = layer.args();
      args.keep = 1;
      args.allocator = {allocate, &member};
      run_experts(ep.layer_parts(), args, nullptr);
      EXPECT_TRUE(reader->pulled);
      ep.close();
    });
  }
}

}  // namespace
}  // namespace ferry::test
