// The protocol between nodes, over a link that does its worst within the contract.
#include <gmock/gmock.h>

#include "engine/bootstrap/paths.h"
#include "job.h"

namespace ferry::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::StartsWith;

// The seed is 0 unless GoogleTest is shuffling, so `--gtest_shuffle --gtest_repeat=N` tries N
// seeds.
uint32_t seed() {
  return GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 0;
}

void run_both_sizes(Rank& rank, int first_round) {
  for (int i = 0; i < 4; ++i)
    RoundTrip(rank, {first_round + i, i == 1 ? kChunked : kSmall}).whole();
}

// Runs as many operations at once as may be in flight.
void run_together(Rank& rank, const std::array<Round, 3>& rounds) {
  std::array trips{RoundTrip(rank, rounds[0]), RoundTrip(rank, rounds[1]),
                   RoundTrip(rank, rounds[2])};
  for (RoundTrip& trip : trips) trip.send_dispatch();
  for (RoundTrip& trip : trips) {
    trip.receive_dispatch();
    trip.send_combine();
  }
  for (RoundTrip& trip : trips) trip.receive_combine();
}

struct Layout {
  const char* nodes;
  int reduction;
  int channels;
  bool verify = false;
};

class Internode : public testing::TestWithParam<Layout> {
 protected:
  static JobSetup setup(Interceptor interceptor = {}) {
    const auto [nodes, reduction, channels, verify] = GetParam();
    return {nodes, reduction, channels, verify, 0, seed(), std::move(interceptor)};
  }
};

INSTANTIATE_TEST_SUITE_P(, Internode,
                         testing::Values(Layout{"aabb", FERRY_REDUCTION_FAST, 2},
                                         Layout{"aabb", FERRY_REDUCTION_EXACT, 1, true},
                                         Layout{"abc", FERRY_REDUCTION_FAST, 1},
                                         Layout{"abbb", FERRY_REDUCTION_EXACT, 2},
                                         Layout{"abacba", FERRY_REDUCTION_FAST, 1, true}),
                         [](const auto& info) {
                           const bool fast = info.param.reduction == FERRY_REDUCTION_FAST;
                           return text(info.param.nodes, fast ? "_fast" : "_exact",
                                       info.param.verify ? "_verified" : "");
                         });

TEST_P(Internode, EveryRowIsRightHoweverMessagesOvertake) {
  std::atomic<int> lapped;  // Bit 1 for a dispatch, and bit 0 for a combine.
  Job job(setup([&](const Packet& packet) {
    if (packet.kind() == Message::kDrained) {
      lapped.fetch_or(1 << packet.operation() % 2, std::memory_order_relaxed);
    }
    return std::vector{packet};
  }));
  EXPECT_THAT(job.run([](Rank& rank) {
    run_both_sizes(rank, 0);
    run_both_sizes(rank, 6);
  }),
              Each(""));
  EXPECT_EQ(lapped, 3);
  EXPECT_GT(job.fabric().late_messages(), 0);
  EXPECT_GT(job.fabric().late_payloads(), 0);
  EXPECT_EQ(job.total(&ferry_network::messages_refused), 0);
}

TEST_P(Internode, OperationsInFlightTogetherKeepApart) {
  const auto overlap = [](Rank& rank) {
    run_together(rank, {{{0, kSmall}, {1, kSmall}, {2, kSmall}}});
    run_together(rank, {{{3, kSmall}, {4, kChunked}, {5, kSmall}}});
  };
  EXPECT_THAT(Job(setup()).run(overlap), Each(""));
}

// Nobody reads the chunks of a rejected dispatch. The good operations use every buffer again.
TEST_P(Internode, LateChunksOfARejectedOperationSpoilNoLaterOne) {
  std::atomic<int> stalled;
  Job job(setup([&](Packet packet) {
    if (packet.kind() == Message::kChunk && packet.operation() <= 2) {
      packet.stall = 200;
      stalled.fetch_add(1, std::memory_order_relaxed);
    }
    return std::vector{packet};
  }));
  const auto body = [](Rank& rank) {
    RoundTrip misrouted(rank, {0, kSmall, true});
    if (rank.number == 1) misrouted.ids.back() = 99;  // Every rank finds this fault in the headers.
    EXPECT_THAT(outcome_of([&] { misrouted.whole(); }),
                StartsWith("usage: rank 1 has expert id 99"));
    RoundTrip refused(rank, {1, kSmall, true});
    if (rank.number == 0) refused.args.layout = 99;  // Only this rank's host finds this one.
    EXPECT_THAT(outcome_of([&] { refused.whole(); }), StartsWith("usage: rank 0: layout"));
    run_both_sizes(rank, 2);
  };
  EXPECT_THAT(job.run(body), Each(""));
  EXPECT_GT(stalled, 0);
}

// Rank 0 gives up in a dispatch. The chunks that were on their way to it land only once their
// senders have recovered, and have sent newer ones to the same place.
TEST_P(Internode, MessagesFromBeforeARecoverySpoilNothingAfterIt) {
  struct Sender {
    std::atomic<bool> at_barrier;
    std::atomic<int> reused_buffers;  // A bit for each.
  };
  std::array<Sender, 8> senders;
  std::atomic<int> delayed;
  Job job(setup([&](Packet packet) {
    Sender& sender = senders.at(packet.envelope.source);
    const int buffer = 1 << packet.envelope.message.buffer;
    if (packet.kind() == Message::kBarrier) sender.at_barrier = true;
    if (sender.at_barrier) {
      if (packet.kind() == Message::kPost) sender.reused_buffers |= buffer;
      return std::vector{packet};
    }
    packet.detach();  // It keeps its old bytes, which the sender is free to overwrite.
    if (packet.kind() == Message::kChunk && packet.to == 0) {
      packet.until = [&sender, buffer] { return (sender.reused_buffers & buffer) != 0; };
      packet.stall = 50;
      delayed.fetch_add(1, std::memory_order_relaxed);
    }
    return std::vector{packet};
  }));
  const auto body = [&](Rank& rank) {
    const auto blames_rank_0 = AllOf(StartsWith("environment"), HasSubstr("rank 0: cannot alloc"));
    RoundTrip doomed(rank, {0, kChunked, true});
    doomed.out_of_memory = rank.number == 0;
    EXPECT_THAT(outcome_of([&] { doomed.whole(); }), blames_rank_0);
    EXPECT_THAT(outcome_of([&] { rank.ep.sequencer().check(nullptr); }), blames_rank_0);
    EXPECT_TRUE(eventually([&] { return senders.at(rank.number).at_barrier.load(); }));
    run_together(rank, {{{1, kSmall, true}, {2, kSmall, true}, {3, kSmall, true}}});
    run_both_sizes(rank, 4);
  };
  EXPECT_THAT(job.run(body), Each(""));
  EXPECT_GT(delayed, 0);
}

// ---- Ranks of one host that cannot all map each other's memory ----

// The nodes as a rank sees them, with a letter for each rank.
std::string nodes_seen_by(const Job& job, int rank) {
  std::string nodes;
  for (int other = 0; other < job.ranks(); ++other) {
    nodes += static_cast<char>('a' + path_to(job.node(rank), other).node);
  }
  return nodes;
}

std::string paths_of(const Job& job, int rank) {
  std::string paths;
  for (int other = 0; other < job.ranks(); ++other) {
    const ferry_path path = path_to(job.node(rank), other);
    paths += text(other == 0 ? "" : ", ", path.transport, " ", path.via);
  }
  return paths;
}

void expect_working_nodes(Job& job, const std::string& nodes) {
  for (int rank = 0; rank < job.ranks(); ++rank) EXPECT_EQ(nodes_seen_by(job, rank), nodes);
  EXPECT_THAT(job.run([](Rank& rank) { run_both_sizes(rank, 0); }), Each(""));
}

TEST(PeerAccess, WithItEverywhereNoLinkIsOpened) {
  Job job({.nodes = "aaaa", .can_map = [](int /*rank*/, int /*owner*/) { return true; }});
  expect_working_nodes(job, "aaaa");
  EXPECT_EQ(paths_of(job, 1), "shared memory 0, self 1, shared memory 2, shared memory 3");
  EXPECT_EQ(job.node(1).network(), nullptr);
}

TEST(PeerAccess, PairsThatHaveItBecomeNodes) {
  Job job({.nodes = "aaaa", .seed = seed(), .can_map = [](int rank, int owner) {
             return rank / 2 == owner / 2;
           }});
  expect_working_nodes(job, "aabb");
  EXPECT_EQ(paths_of(job, 0), "self 0, shared memory 1, reordering 2, reordering 2");
  EXPECT_EQ(paths_of(job, 3), "reordering 1, reordering 1, shared memory 2, self 3");
  EXPECT_GT(job.total(&ferry_network::chunks_received), 0);
}

TEST(PeerAccess, ItsLackInOneDirectionPartsBothRanks) {
  for (const auto& denied : {std::pair{1, 2}, std::pair{2, 1}}) {
    Job job({.nodes = "aaaa", .seed = seed(), .can_map = [&](int rank, int owner) {
               return std::pair{rank, owner} != denied;
             }});
    expect_working_nodes(job, "aaba");
    EXPECT_EQ(paths_of(job, 1), "shared memory 0, self 1, reordering 2, shared memory 3");
    EXPECT_EQ(paths_of(job, 2), "reordering 0, reordering 0, self 2, reordering 0");
  }
}

TEST(PeerAccess, ItsLackSplitsOneOfSeveralHosts) {
  Job job({.nodes = "aabbb", .seed = seed(), .can_map = [](int rank, int /*owner*/) {
             return rank != 3;
           }});
  expect_working_nodes(job, "aabcb");
}

}  // namespace
}  // namespace ferry::test
