// Ranks as threads on the CPU, and a batch whose round trip is plain to see.
#pragma once

#include <gmock/gmock.h>

#include <barrier>
#include <cstring>
#include <thread>
#include <vector>

#include "ferry/ferry.hpp"

namespace ferry::test {

inline constexpr int kExperts = 6;
inline constexpr int kFewTokens = 5;     // So many tokens are a small batch.
inline constexpr int kManyTokens = 300;  // So many are a large one.

inline ferry_config alone() {
  return {.size = sizeof(ferry_config),
          .ranks = 1,
          .num_experts = kExperts,
          .heap_bytes = 16 << 20,
          .window_bytes = 4 << 20,
          .timeout = 60};
}

// Calls `body(config)` on a thread for each rank.
template <class Body>
void on_ranks(int ranks, Body body) {
  struct Gatherer {
    int rank;
    std::barrier<>& barrier;
    std::vector<const void*>& posted;
  };
  const auto all_gather = [](void* context, const void* mine, void* all, size_t bytes) {
    const auto& [rank, barrier, posted] = *static_cast<Gatherer*>(context);
    posted[rank] = mine;
    barrier.arrive_and_wait();
    for (size_t p = 0; p < posted.size(); ++p) {
      std::memcpy(static_cast<char*>(all) + p * bytes, posted[p], bytes);
    }
    barrier.arrive_and_wait();
    return 0;
  };
  std::barrier<> barrier(ranks);
  std::vector<const void*> posted(ranks);
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      SCOPED_TRACE("on rank " + std::to_string(rank));
      Gatherer gatherer{rank, barrier, posted};
      ferry_config config = alone();
      config.rank = rank;
      config.ranks = ranks;
      config.all_gather = all_gather;
      config.context = &gatherer;
      EXPECT_NO_THROW(body(config));
    });
  }
}

// Each token goes to two experts at half weight, so dispatch and then combine give `x` back.
struct Batch {
  static constexpr int64_t kHidden = 24;

  explicit Batch(int64_t count, int salt = 0)
      : tokens(count), x(count * kHidden), ids(count * 2), weights(count * 2, 0.5F) {
    for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(salt * x.size() + i);
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(i * 5 % kExperts);
  }

  [[nodiscard]] ferry_dispatch_args rows() const {
    return {.size = sizeof(ferry_dispatch_args),
            .x = matrix(x.data(), FERRY_FLOAT32, tokens, kHidden)};
  }
  [[nodiscard]] ferry_dispatch_args routed() const {
    ferry_dispatch_args args = rows();
    args.topk_idx = matrix(ids.data(), FERRY_INT32, tokens, 2);
    args.topk_weights = matrix(weights.data(), FERRY_FLOAT32, tokens, 2);
    return args;
  }

  int64_t tokens;
  std::vector<float> x;
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

inline ferry_combine_args unchanged(const Dispatched& got) {
  return {.size = sizeof(ferry_combine_args), .x = got.x.view(), .plan = &got.plan};
}

inline std::vector<float> values(const Tensor& y) {
  return {y.as<float>(), y.as<float>() + y.shape[0] * y.shape[1]};
}

inline void expect_round_trip(Communicator& ep, const Batch& batch) {
  const Dispatched got = ep.dispatch(batch.routed());
  EXPECT_EQ(values(ep.combine(unchanged(got), got.plan)), batch.x);
}

// Matches a callable that throws an error of this status, with `words` in its message.
inline auto fails_with(ferry_status status, const std::string& words) {
  using namespace testing;
  return Throws<Error>(
      AllOf(Property(&Error::status, status), Property(&Error::what, HasSubstr(words))));
}

// Matches the status of a call to the C API that has just failed on this thread.
MATCHER_P(IsUsageError, words, "") {
  *result_listener << "with the message: " << ferry_last_error();
  return arg == FERRY_ERROR_USAGE && std::strstr(ferry_last_error(), words) != nullptr;
}

}  // namespace ferry::test
