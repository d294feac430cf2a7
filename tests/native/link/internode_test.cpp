// The protocol between nodes, over a link that does its worst within the contract.
#include <gmock/gmock.h>

#include <deque>
#include <latch>
#include <set>

#include "engine/bootstrap/paths.h"
#include "job.h"

namespace ferry::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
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

void expect_puts_if_offered(const Job& job) {
  EXPECT_EQ(job.total(&ferry_network::messages_put) > 0, job.setup().puts);
}

class Internode : public testing::TestWithParam<std::tuple<Layout, bool>> {
 protected:
  static JobSetup setup(Interceptor interceptor = {}) {
    const auto& [layout, puts] = GetParam();
    return {.nodes = layout.nodes,
            .reduction = layout.reduction,
            .channels = layout.channels,
            .verify = layout.verify,
            .seed = seed(),
            .puts = puts,
            .interceptor = std::move(interceptor)};
  }
};

const std::array kLayouts{
    Layout{"aabb", FERRY_REDUCTION_FAST, 2}, Layout{"aabb", FERRY_REDUCTION_EXACT, 1, true},
    Layout{"abc", FERRY_REDUCTION_FAST, 1}, Layout{"abbb", FERRY_REDUCTION_EXACT, 2},
    Layout{"abacba", FERRY_REDUCTION_FAST, 1, true}};
INSTANTIATE_TEST_SUITE_P(, Internode,
                         testing::Combine(testing::ValuesIn(kLayouts), testing::Bool()),
                         [](const auto& info) {
                           const Layout& layout = std::get<Layout>(info.param);
                           const bool fast = layout.reduction == FERRY_REDUCTION_FAST;
                           return text(layout.nodes, fast ? "_fast" : "_exact",
                                       layout.verify ? "_verified" : "",
                                       std::get<bool>(info.param) ? "_puts" : "");
                         });

// Each wake registers the boxes again, and gives the neighbours new keys.
TEST_P(Internode, RoundTripsBetweenSleeps) {
  Job job(setup());
  EXPECT_THAT(job.run([](Rank& rank) {
    for (int round = 0; round < 8; round += 4) {
      rank.ep.sleeper().sleep(nullptr);
      rank.ep.sleeper().wake(nullptr);
      run_both_sizes(rank, round);
    }
  }),
              Each(""));
  expect_puts_if_offered(job);
}

// Rank 1 puts into rank 2's boxes, but it is rank 0 that carries rank 2 on their node.
TEST(Wake, WaitsForTheKeyOfANeighbourThatAPeerCarries) {
  std::atomic<bool> asleep;
  std::atomic<bool> key_let_through;
  const auto delay_key = [&](Packet packet) {
    if (asleep && packet.kind() == Message::kHello && packet.to == 1) {
      packet.until = [&, due = deadline_after(0.2)] {
        return key_let_through = Clock::now() > due;
      };
    }
    return std::vector{packet};
  };
  Job job({.nodes = "aab", .puts = true, .interceptor = delay_key});
  EXPECT_THAT(job.run([&](Rank& rank) {
    rank.ep.sleeper().sleep(nullptr);
    asleep = true;
    rank.ep.sleeper().wake(nullptr);
    EXPECT_TRUE(rank.number != 1 || key_let_through);
    run_both_sizes(rank, 0);
  }),
              Each(""));
}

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
  expect_puts_if_offered(job);
}

TEST_P(Internode, OperationsInFlightTogetherKeepApart) {
  const auto overlap = [](Rank& rank) {
    run_together(rank, {{{0, kSmall}, {1, kSmall}, {2, kSmall}}});
    run_together(rank, {{{3, kSmall}, {4, kChunked}, {5, kSmall}}});
  };
  Job job(setup());
  EXPECT_THAT(job.run(overlap), Each(""));
  expect_puts_if_offered(job);
}

// Each buffer is used several times, so the posts must have brought credits and acknowledgements.
TEST_P(Internode, SmallBatchesNeedNeitherChunksNorCreditsOfTheirOwn) {
  std::atomic<int> others;
  std::atomic<int> fetched;
  Job job(setup([&](const Packet& packet) {
    if (packet.envelope.message.may_be_put()) {
      if (!packet.put_at) fetched.fetch_add(1, std::memory_order_relaxed);
    } else if (packet.operation() != 0) {
      others.fetch_add(1, std::memory_order_relaxed);
    }
    return std::vector{packet};
  }));
  EXPECT_THAT(job.run_steadily(6, kSmall), Each(""));
  EXPECT_EQ(others, 0);
  EXPECT_EQ(fetched == 0, job.setup().puts);
  expect_puts_if_offered(job);
}

// Nobody uses the rows of a rejected dispatch. The good operations use every buffer again.
TEST_P(Internode, RowsOfARejectedOperationSpoilNoLaterOne) {
  std::atomic<int> stalled;
  Job job(setup([&](Packet packet) {
    if (packet.kind() == Message::kPost && packet.operation() <= 2) {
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
  expect_puts_if_offered(job);
}

// In a small combine a rank sees only its peers' and its neighbours' headers.
TEST_P(Internode, EveryRankFindsThatOneDiffersInASmallCombine) {
  const auto body = [](Rank& rank) {
    for (int culprit = 0; culprit < rank.job.ranks(); ++culprit) {
      const auto names_it = AllOf(StartsWith("usage"), HasSubstr(text("rank ", culprit)));
      RoundTrip odd(rank, {culprit, kSmall});
      odd.unweighted = rank.number == culprit;
      EXPECT_THAT(outcome_of([&] { odd.whole(); }), names_it);

      RoundTrip first(rank, {8 + culprit, kSmall});
      RoundTrip out_of_step(rank, {16 + culprit, kSmall, true});
      first.send_dispatch();
      first.receive_dispatch();
      const auto differ = [&] {
        if (rank.number == culprit) return out_of_step.whole();
        first.send_combine();
        first.receive_combine();
      };
      EXPECT_THAT(outcome_of(differ), StartsWith(text("peer: rank ", culprit, " is out of step")));
      RoundTrip(rank, {24 + culprit, kSmall}).whole();
    }
  };
  EXPECT_THAT(Job(setup()).run(body), Each(""));
}

// Holds back one kind of payload on its way to rank 0, until its sender has recovered and has sent
// a newer post to the same box.
class HeldOverRecovery {
 public:
  explicit HeldOverRecovery(Message::Kind kind) : kind_(kind) {}

  std::vector<Packet> operator()(Packet packet) {
    Sender& sender = senders_.at(packet.envelope.source);
    const int buffer = 1 << packet.envelope.message.buffer;
    if (packet.kind() == Message::kBarrier) sender.at_barrier = true;
    if (sender.at_barrier) {
      if (packet.kind() == Message::kPost && packet.to == 0) sender.reused_buffers |= buffer;
      return {packet};
    }
    packet.detach();  // It keeps its old bytes, which the sender is free to overwrite.
    if (packet.kind() == kind_ && packet.to == 0) {
      packet.until = [&sender, buffer] { return (sender.reused_buffers & buffer) != 0; };
      packet.stall = 50;
      held.fetch_add(1, std::memory_order_relaxed);
    }
    return {packet};
  }

  void go_on_after_recovery(Rank& rank) {
    EXPECT_TRUE(eventually([&] { return senders_.at(rank.number).at_barrier.load(); }));
    run_together(rank, {{{1, kSmall, true}, {2, kSmall, true}, {3, kSmall, true}}});
    run_both_sizes(rank, 4);
  }

  std::atomic<int> held;

 private:
  struct Sender {
    std::atomic<bool> at_barrier;
    std::atomic<int> reused_buffers;  // A bit for each.
  };
  Message::Kind kind_;
  std::array<Sender, 8> senders_;
};

// Rank 0 gives up in a dispatch, while chunks are on their way to it.
TEST_P(Internode, ChunksFromBeforeARecoverySpoilNothingAfterIt) {
  HeldOverRecovery link(Message::kChunk);
  Job job(setup(std::ref(link)));
  const auto body = [&](Rank& rank) {
    const auto blames_rank_0 = AllOf(StartsWith("environment"), HasSubstr("rank 0: cannot alloc"));
    RoundTrip doomed(rank, {0, kChunked, true});
    doomed.out_of_memory = rank.number == 0;
    EXPECT_THAT(outcome_of([&] { doomed.whole(); }), blames_rank_0);
    EXPECT_THAT(outcome_of([&] { rank.ep.sequencer().check(nullptr); }), blames_rank_0);
    link.go_on_after_recovery(rank);
  };
  EXPECT_THAT(job.run(body), Each(""));
  EXPECT_GT(link.held, 0);
  expect_puts_if_offered(job);
}

// The old post has the very place of a new one, and nothing but the sender can keep a put off it.
TEST_P(Internode, PostsFromBeforeARecoverySpoilNothingAfterIt) {
  HeldOverRecovery link(Message::kPost);
  Job job(setup(std::ref(link)));
  std::latch sent(job.ranks());
  const auto body = [&](Rank& rank) {
    RoundTrip abandoned(rank, {0, kSmall, true});
    abandoned.send_dispatch();
    sent.arrive_and_wait();
    EXPECT_EQ(rank.ep.sequencer().recover(0, nullptr), 0);
    link.go_on_after_recovery(rank);
  };
  EXPECT_THAT(job.run(body), Each(""));
  EXPECT_GT(link.held, 0);
  expect_puts_if_offered(job);
}

// ---- A small combine whose relay cannot wait for its peers ----

// Rank 2 carries rank 0. Its send half ends before its peer's begins.
class SecondMessage : public testing::TestWithParam<bool> {
 protected:
  static constexpr uint64_t kCombine = 2;

  static JobSetup setup(Interceptor interceptor) {
    return {.nodes = "aabb",
            .channels = 2,
            .seed = seed(),
            .puts = GetParam(),
            .interceptor = std::move(interceptor)};
  }
  static bool from_2_to_0(const Packet& packet, Message::Kind kind, uint64_t operation) {
    return packet.envelope.source == 2 && packet.to == 0 && packet.kind() == kind &&
           packet.operation() == operation;
  }
  void send_combine(const Rank& rank, RoundTrip& trip) {
    if (rank.number == 3) relay_has_sent_.wait();
    trip.send_combine();
    if (rank.number == 2) relay_has_sent_.count_down();
  }

 private:
  std::latch relay_has_sent_{1};
};
INSTANTIATE_TEST_SUITE_P(, SecondMessage, testing::Bool(),
                         [](const auto& info) { return info.param ? "put" : "fetched"; });

TEST_P(SecondMessage, BringsTheRows) {
  std::atomic<int> seen;
  Job job(setup([&](const Packet& packet) {
    if (from_2_to_0(packet, Message::kRows, kCombine)) {
      EXPECT_EQ(packet.put_at.has_value(), GetParam());
      ++seen;
    }
    return std::vector{packet};
  }));
  const auto body = [&](Rank& rank) {
    RoundTrip trip(rank, {0, kSmall, true});
    trip.send_dispatch();
    trip.receive_dispatch();
    send_combine(rank, trip);
    trip.receive_combine();
    run_both_sizes(rank, 1);
  };
  EXPECT_THAT(job.run(body), Each(""));
  EXPECT_EQ(seen, 1);
}

// Rank 0 refuses the combine, so it gives credit without having waited for the rows. They land only
// once a later dispatch has been sent to the same box.
TEST_P(SecondMessage, OfARejectedCombineSpoilsNoLaterOperation) {
  constexpr uint64_t kSameBuffer = kCombine + 4;
  std::atomic<bool> held;
  std::atomic<bool> reused;
  Job job(setup([&](Packet packet) {
    if (from_2_to_0(packet, Message::kRows, kCombine)) {
      std::ranges::fill(packet.detach(), std::byte{0x55});
      packet.until = [&] { return reused.load(); };
      packet.stall = 50;
      held = true;
    }
    if (from_2_to_0(packet, Message::kPost, kSameBuffer)) reused = true;
    return std::vector{packet};
  }));
  const auto body = [&](Rank& rank) {
    RoundTrip rejected(rank, {0, kSmall, true});
    rejected.send_dispatch();
    rejected.receive_dispatch();
    const auto combine = [&] {
      if (rank.number == 0)
        rank.ep.sequencer().refuse(FERRY_OP_COMBINE, true, {FERRY_ERROR_USAGE, "no"}, nullptr);
      send_combine(rank, rejected);
      rejected.receive_combine();
    };
    EXPECT_THAT(outcome_of(combine), StartsWith("usage: rank 0: no"));

    std::deque<RoundTrip> trips;
    for (int round = 1; round <= 4; ++round) trips.emplace_back(rank, Round{round, kSmall, true});
    for (int i = 0; i < 3; ++i) trips[i].send_dispatch();
    trips[0].receive_dispatch();
    trips[3].send_dispatch();
    for (int i = 1; i < 4; ++i) trips[i].receive_dispatch();
  };
  EXPECT_THAT(job.run(body), Each(""));
  EXPECT_TRUE(held && reused);
  expect_puts_if_offered(job);
}

// ---- The CTAs of a launch ----

// With one token, most CTAs have nothing to send, and go straight on to wait for their own rank's
// post, which is held up by the neighbour's credit.
TEST(Ctas, ThoseWithNothingToSendDoNotBlameTheirOwnRank) {
  std::latch stalled(1);
  const auto body = [&](Rank& rank) {
    std::deque<RoundTrip> trips;
    for (int round = 0; round < 5; ++round) trips.emplace_back(rank, Round{round, 1, true});
    for (int i = 0; i < 3; ++i) trips[i].send_dispatch();
    if (rank.number == 1) return stalled.count_down();
    stalled.wait();
    for (int i = 0; i < 3; ++i) trips[i].receive_dispatch();
    trips[3].send_dispatch();
    trips[4].whole();
  };
  EXPECT_THAT(Job({.nodes = "ab", .channels = 16, .timeout = 0.5}).run(body),
              ElementsAre(HasSubstr("rank 1 is late"), ""));
}

TEST(Ctas, AreAsManyAsTheCallAsksFor) {
  constexpr int kUsual = 2;
  for (const char* nodes : {"aa", "aab"}) {
    std::set<int> launched;  // By rank 0.
    Job job({.nodes = nodes, .channels = kUsual, .on_launch = [&](int rank, int ctas) {
               if (rank == 0) launched.insert(ctas);
             }});
    for (const auto& [asked, expected] :
         {std::pair{0, kUsual}, {1, 1}, {4, 4}, {99, kProcessors}}) {
      for (const int tokens : {kSmall, kChunked}) {
        launched.clear();
        const auto body = [&, num_sms = asked](Rank& rank) {
          RoundTrip trip(rank, {0, tokens, true});
          trip.args.num_sms = num_sms;
          trip.whole();
        };
        EXPECT_THAT(job.run(body), Each(""));
        // A launch that only counts, or only writes a header, has one CTA.
        EXPECT_EQ(*launched.rbegin(), expected) << nodes << ", " << tokens << " tokens";
        EXPECT_THAT(launched, testing::IsSubsetOf({1, expected}));
      }
    }
  }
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
