// One mixture-of-experts layer on the CPU, with four ranks as threads.
#include <algorithm>
#include <barrier>
#include <cstring>
#include <ferry/ferry.hpp>
#include <future>
#include <iostream>
#include <vector>

namespace {

constexpr int kRanks = 4;
constexpr int kExperts = 8;
constexpr int kTopk = 2;
constexpr int64_t kTokens = 300;
constexpr int64_t kHidden = 64;

// All that Ferry needs to start is one all-gather. Between processes, MPI_Allgather would do.
struct Group {
  std::barrier<> barrier{kRanks};
  std::vector<const void*> posted{kRanks};
};
struct Member {
  Group* group;
  int rank;
};

int all_gather(void* context, const void* mine, void* all, size_t bytes) {
  const auto [group, rank] = *static_cast<Member*>(context);
  group->posted[rank] = mine;
  group->barrier.arrive_and_wait();
  for (int p = 0; p < kRanks; ++p) {
    std::memcpy(static_cast<char*>(all) + p * bytes, group->posted[p], bytes);
  }
  group->barrier.arrive_and_wait();
  return 0;
}

float expert(int id, float value) { return static_cast<float>(id + 1) * value; }

bool layer_is_right(Member member) {
  ferry_config config{};
  config.rank = member.rank;
  config.ranks = kRanks;
  config.all_gather = all_gather;
  config.context = &member;
  config.num_experts = kExperts;
  config.device = FERRY_DEVICE_CPU;
  ferry::Communicator ep(config);

  std::vector<float> x(kTokens * kHidden);
  std::vector<int32_t> ids(kTokens * kTopk);
  const std::vector<float> weights(kTokens * kTopk, 0.5F);
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(member.rank * x.size() + i);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(i * 3 % kExperts);

  ferry_dispatch_args tokens{};
  tokens.x = ferry::matrix(x.data(), FERRY_FLOAT32, kTokens, kHidden);
  tokens.topk_idx = ferry::matrix(ids.data(), FERRY_INT32, kTokens, kTopk);
  tokens.topk_weights = ferry::matrix(weights.data(), FERRY_FLOAT32, kTokens, kTopk);
  const ferry::Dispatched got = ep.dispatch(tokens);

  // The rows arrive grouped by expert. These experts work in place.
  auto* value = got.x.as<float>();
  for (int local = 0; local < kExperts / kRanks; ++local) {
    const int id = member.rank * (kExperts / kRanks) + local;
    const float* end = value + got.counts.as<int32_t>()[local] * kHidden;
    for (; value != end; ++value) *value = expert(id, *value);
  }

  ferry_combine_args results{};
  results.x = got.x.view();
  const ferry::Tensor y = ep.combine(results, got.plan);

  std::vector<float> expected(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const size_t first = i / kHidden * kTopk;
    for (size_t slot = first; slot < first + kTopk; ++slot) {
      expected[i] += weights[slot] * expert(ids[slot], x[i]);
    }
  }
  return std::equal(expected.begin(), expected.end(), y.as<float>());
}

}  // namespace

int main() try {
  Group group;
  std::vector<std::future<bool>> ranks(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks[rank] = std::async(std::launch::async, layer_is_right, Member{&group, rank});
  }
  const bool right = std::ranges::all_of(ranks, [](auto& rank) { return rank.get(); });
  std::cout << "Ferry " << ferry_version() << ": the sums are " << (right ? "right" : "WRONG")
            << '\n';
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
