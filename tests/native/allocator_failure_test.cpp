// One rank runs out of memory. Every rank hears of it, and the communicator goes on.
#include "ranks.h"

namespace ferry::test {
namespace {

constexpr int kRanks = 3;
constexpr int kCulprit = 1;

auto blames_culprit() { return fails_with(FERRY_ERROR_ENVIRONMENT, "rank 1"); }

// A rank whose allocator can be told to fail, if it is the culprit.
struct Rank {
  Rank(const ferry_config& config, int tokens)
      : culprit(config.rank == kCulprit),
        batch(tokens, config.rank),
        ep(config, [this](size_t bytes, ferry_stream stream) {
          if (culprit && successes_left-- == 0) throw std::bad_alloc();
          return allocate_on_host(bytes, stream);
        }) {}

  // Only the culprit is sure to fail in `operation`: a peer may have had all that it needed.
  template <class Operation>
  void expect_to_stick(Operation operation) {
    try {
      operation();
      EXPECT_FALSE(culprit);
    } catch (const Error&) {
      EXPECT_THAT([] { throw; }, blames_culprit());
    }
    EXPECT_THAT([&] { ep.dispatch(batch.routed()); }, blames_culprit());
    EXPECT_THAT([&] { ep.check(); }, blames_culprit());
    ep.check();
    expect_round_trip(ep, batch);
    EXPECT_EQ(ep.info().heap_used, 0);
  }

  bool culprit;
  int successes_left = -1;
  Batch batch;
  Communicator ep;
};

class AllocatorFailure : public testing::TestWithParam<int> {
 protected:
  template <class Body>
  static void run(Body body) {
    on_ranks(kRanks, [&](const ferry_config& config) {
      Rank me(config, GetParam());
      body(me);
    });
  }
};

INSTANTIATE_TEST_SUITE_P(Tokens, AllocatorFailure, testing::Values(kFewTokens, kManyTokens),
                         testing::PrintToStringParamName());

TEST_P(AllocatorFailure, BeforeDispatchSends) {
  run([](Rank& me) {
    // With a capacity, the plan, the counts and the weights all come before the send half.
    ferry_dispatch_args args = me.batch.routed();
    args.has_capacity = 1;
    args.capacity = me.batch.tokens * 2 * kRanks;
    for (int successes = 0; successes < 3; ++successes) {
      me.successes_left = successes;
      EXPECT_THAT([&] { me.ep.dispatch(args); }, blames_culprit());
      expect_round_trip(me.ep, me.batch);
    }
    me.successes_left = 1;  // Without a capacity, so do the counts.
    EXPECT_THAT([&] { me.ep.dispatch(me.batch.routed()); }, blames_culprit());
    me.successes_left = 0;
    EXPECT_THAT([&] { me.ep.receive(me.ep.send(args)); }, blames_culprit());
    expect_round_trip(me.ep, me.batch);
    EXPECT_EQ(me.ep.info().heap_used, 0);
  });
}

TEST_P(AllocatorFailure, BeforeCombineSends) {
  run([](Rank& me) {
    const Dispatched got = me.ep.dispatch(me.batch.routed());
    me.successes_left = 0;
    EXPECT_THAT([&] { me.ep.combine(unchanged(got), got.plan); }, blames_culprit());
    EXPECT_EQ(values(me.ep.combine(unchanged(got), got.plan)), me.batch.x);
  });
}

TEST_P(AllocatorFailure, BetweenTheHalvesOfDispatch) {
  run([](Rank& me) {
    // Without a capacity, only the table of what was sent and the counts come before the send half.
    for (int successes = 2; successes < 4; ++successes) {
      me.successes_left = successes;
      me.expect_to_stick([&] { me.ep.dispatch(me.batch.routed()); });
      me.successes_left = successes;
      me.expect_to_stick([&] { me.ep.receive(me.ep.send(me.batch.routed())); });
    }
  });
}

TEST_P(AllocatorFailure, BetweenTheHalvesOfCombine) {
  run([](Rank& me) {
    me.expect_to_stick([&] {
      const Dispatched got = me.ep.dispatch(me.batch.routed());
      me.successes_left = 0;
      me.ep.receive(me.ep.send(unchanged(got), got.plan));
    });
  });
}

}  // namespace
}  // namespace ferry::test
