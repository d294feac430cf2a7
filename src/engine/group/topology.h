// Which ranks form a node, and who relays for whom. Every rank derives the same topology from the
// bootstrap's all-gathers. protocol/network.h defines relay, neighbour and wave.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/protocol/network.h"

namespace ferry {

class Topology {
 public:
  Topology() = default;
  // Puts each rank in the first node that has room, and with all of whose ranks it can `share`.
  Topology(int ranks, const std::function<bool(int, int)>& share);

  [[nodiscard]] int ranks() const { return static_cast<int>(node_.size()); }
  [[nodiscard]] int nodes() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] int node_of(int rank) const { return node_[rank]; }
  // A rank's index within its node.
  [[nodiscard]] int peer_of(int rank) const { return peer_[rank]; }
  [[nodiscard]] const std::vector<int>& members(int node) const { return members_[node]; }
  // The rank that acts for `rank` on `node`. On its own node a rank is its own relay.
  [[nodiscard]] int relay(int rank, int node) const {
    return members_[node][peer_[rank] % members_[node].size()];
  }
  // The ranks of other nodes with which `rank` exchanges messages, in ascending order.
  [[nodiscard]] std::vector<int> neighbours(int rank) const;
  [[nodiscard]] int waves(int node) const;

  // The largest counts of any rank or node. Sizes that the whole group must agree on follow from
  // these.
  struct Extremes {
    int nodes;
    int peers;
    int neighbours;
    int waves;
  };
  // Throws if the nodes are so uneven that one needs more than kMaxRelayIndices.
  [[nodiscard]] Extremes extremes() const;

  [[nodiscard]] std::unique_ptr<RelayMap> map_for(int rank) const;

 private:
  std::vector<int> node_;
  std::vector<int> peer_;
  std::vector<std::vector<int>> members_;
};

}  // namespace ferry
