// Which ranks form a node, and who relays for whom. Every rank derives the same from the cards.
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
  // Its number within its node.
  [[nodiscard]] int peer_of(int rank) const { return peer_[rank]; }
  [[nodiscard]] const std::vector<int>& members(int node) const { return members_[node]; }
  // On its own node a rank is its own relay.
  [[nodiscard]] int relay(int rank, int node) const {
    return members_[node][peer_[rank] % members_[node].size()];
  }
  // In the order of their ranks.
  [[nodiscard]] std::vector<int> neighbours(int rank) const;
  [[nodiscard]] int waves(int node) const;

  // The most of any rank or node. Sizes that the whole group must agree on follow from these.
  struct Extremes {
    int nodes;
    int peers;
    int neighbours;
    int waves;
  };
  // Throws past a limit.
  [[nodiscard]] Extremes extremes() const;

  [[nodiscard]] std::unique_ptr<RelayMap> map_for(int rank) const;

 private:
  std::vector<int> node_;
  std::vector<int> peer_;
  std::vector<std::vector<int>> members_;
};

}  // namespace ferry
