// How ranks are grouped into nodes, and that every rank's map of relays agrees with the others'.
#include "engine/group/topology.h"

#include <gtest/gtest.h>

#include <random>

#include "core/error.h"

namespace ferry {
namespace {

Topology on_hosts(const std::vector<int>& host) {
  return {static_cast<int>(host.size()), [&](int a, int b) { return host[a] == host[b]; }};
}

// One host of `large` ranks, and `small` hosts of one.
Topology lopsided(int large, int small) {
  std::vector<int> host(large);
  for (int i = 1; i <= small; ++i) host.push_back(i);
  return on_hosts(host);
}

// Uneven and interleaved, as well as the plain ones.
std::vector<Topology> samples() {
  std::vector<Topology> all{on_hosts({0, 0, 1, 1}), on_hosts({0, 1, 2}), lopsided(9, 3)};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  while (all.size() < 40) {
    std::vector<int> host(2 + random() % 24);
    const unsigned hosts = 2 + random() % 6;
    for (int& of_rank : host) of_rank = static_cast<int>(random() % (1 + random() % hosts));
    all.push_back(on_hosts(host));
  }
  return all;
}

TEST(Topology, NodesAreNumberedByTheirLowestRanks) {
  const Topology topology = on_hosts({5, 3, 5, 9, 3, 5});
  ASSERT_EQ(topology.nodes(), 3);
  EXPECT_EQ(topology.members(0), (std::vector{0, 2, 5}));
  EXPECT_EQ(topology.members(1), (std::vector{1, 4}));
  EXPECT_EQ(topology.neighbours(1), (std::vector{0, 3, 5}));
  EXPECT_EQ(topology.neighbours(4), (std::vector{2, 3}));
}

TEST(Topology, ARankJoinsANodeOnlyIfItCanShareWithAllOfIt) {
  const Topology chain(4, [](int a, int b) { return std::abs(a - b) == 1; });
  ASSERT_EQ(chain.nodes(), 2);
  EXPECT_EQ(chain.members(1), (std::vector{2, 3}));
}

TEST(Topology, AHostWithTooManyRanksBecomesSeveralNodes) {
  const Topology topology = lopsided(kMaxPeers + 1, 0);
  ASSERT_EQ(topology.nodes(), 2);
  EXPECT_EQ(topology.members(1), std::vector{kMaxPeers});
}

TEST(Topology, NeighboursAreMutualAndOnOtherNodes) {
  for (const Topology& topology : samples()) {
    for (int rank = 0; rank < topology.ranks(); ++rank) {
      const std::vector<int> neighbours = topology.neighbours(rank);
      ASSERT_TRUE(std::ranges::is_sorted(neighbours));
      ASSERT_LE(std::ssize(neighbours), topology.extremes().neighbours);
      for (const int other : neighbours) {
        ASSERT_NE(topology.node_of(other), topology.node_of(rank));
        ASSERT_EQ(std::ranges::count(topology.neighbours(other), rank), 1);
      }
    }
  }
}

TEST(Topology, EveryRankHasOneRelayIndexOnEveryNodeAndItIsItsRelays) {
  for (const Topology& topology : samples()) {
    std::vector<std::unique_ptr<RelayMap>> maps(topology.ranks());
    for (int rank = 0; rank < topology.ranks(); ++rank) maps[rank] = topology.map_for(rank);
    for (int viewer = 0; viewer < topology.ranks(); ++viewer) {
      const RelayMap& map = *maps[viewer];
      const int node = topology.node_of(viewer);
      const std::vector<int>& peers = topology.members(node);
      const int width = static_cast<int>(peers.size());
      ASSERT_EQ(kMaxRelayIndices - std::ranges::count(map.source, -1), topology.ranks());
      ASSERT_EQ(map.relay_index[viewer], topology.peer_of(viewer));
      for (int rank = 0; rank < topology.ranks(); ++rank) {
        const int relay_index = map.relay_index[rank];
        ASSERT_LT(relay_index, topology.waves(node) * width);
        ASSERT_EQ(map.source[relay_index], rank);
        ASSERT_EQ(map.node[rank], topology.node_of(rank));
        // The rank sends to the peer that has this relay index, and that peer expects it in this
        // wave.
        const int relay = peers[relay_index % width];
        ASSERT_EQ(maps[rank]->neighbour[maps[rank]->relay[node]], relay);
        ASSERT_EQ(maps[relay]->neighbour[maps[relay]->carried[relay_index / width]], rank);
      }
    }
  }
}

TEST(Topology, TheLargestEvenGroupFits) {
  std::vector<int> host(kMaxRanks);
  for (int rank = 0; rank < kMaxRanks; ++rank) host[rank] = rank / 8;
  const auto [nodes, peers, neighbours, waves] = on_hosts(host).extremes();
  EXPECT_EQ((std::array{nodes, peers, neighbours, waves}), (std::array{128, 8, 127, 128}));
}

TEST(Topology, NodesThatNeedTooManyRelayIndicesAreRefused) {
  const Topology fullest = lopsided(64, kMaxRelayIndices / 64 - 1);
  EXPECT_EQ(fullest.extremes().peers, 64);
  EXPECT_EQ(fullest.map_for(0)->source[kMaxRelayIndices - 64], fullest.ranks() - 1);
  try {
    std::ignore = lopsided(64, kMaxRelayIndices / 64).extremes();
    FAIL() << "it was accepted";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), FERRY_ERROR_USAGE);
    EXPECT_TRUE(std::string_view(error.what()).starts_with("the nodes are too uneven"));
  }
}

}  // namespace
}  // namespace ferry
