// Groups ranks into nodes, and builds each rank's map of relays for the kernels.
#include "engine/group/topology.h"

#include <algorithm>

#include "core/error.h"

namespace ferry {

Topology::Topology(int ranks, const std::function<bool(int, int)>& share) {
  for (int rank = 0; rank < ranks; ++rank) {
    auto node = std::ranges::find_if(members_, [&](const std::vector<int>& members) {
      return members.size() < kMaxPeers &&
             std::ranges::all_of(members, [&](int other) { return share(rank, other); });
    });
    if (node == members_.end()) node = members_.emplace(node);
    node_.push_back(static_cast<int>(node - members_.begin()));
    peer_.push_back(static_cast<int>(node->size()));
    node->push_back(rank);
  }
}

std::vector<int> Topology::neighbours(int rank) const {
  std::vector<int> found;
  for (int other = 0; other < ranks(); ++other) {
    if (node_[other] == node_[rank]) continue;
    if (relay(rank, node_[other]) == other || relay(other, node_[rank]) == rank) {
      found.push_back(other);
    }
  }
  return found;
}

int Topology::waves(int node) const {
  size_t waves = 0;
  for (const auto& members : members_) waves += ceil_div(members.size(), members_[node].size());
  return static_cast<int>(waves);
}

Topology::Extremes Topology::extremes() const {
  Extremes most{nodes(), 0, 0, 0};
  for (int node = 0; node < nodes(); ++node) {
    const int peers = static_cast<int>(members_[node].size());
    const int needed = waves(node);
    require(needed * peers <= kMaxRelayIndices, "the nodes are too uneven: that of rank ",
            members_[node][0], " has ", peers, " ranks and there are ", nodes() - 1,
            " others. Give every node about as many ranks");
    // A node's first rank is somebody's relay in every wave, so it has the most neighbours.
    most = {nodes(), std::max(most.peers, peers),
            std::max(most.neighbours, static_cast<int>(neighbours(members_[node][0]).size())),
            std::max(most.waves, needed)};
  }
  return most;
}

std::unique_ptr<RelayMap> Topology::map_for(int rank) const {
  auto map = std::make_unique<RelayMap>();
  std::ranges::fill(map->source, -1);
  std::ranges::fill(map->carried, -1);
  std::vector<int> neighbours = this->neighbours(rank);
  neighbours.push_back(rank);
  std::ranges::copy(neighbours, map->neighbour);
  const auto index = [&](int other) {
    return static_cast<int16_t>(std::ranges::find(neighbours, other) - neighbours.begin());
  };

  const int home = node_[rank];
  const int peers = static_cast<int>(members_[home].size());
  int first_relay_index = 0;
  for (int step = 0; step < nodes(); ++step) {
    const int node = (home + step) % nodes();
    map->relay[node] = index(relay(rank, node));
    for (const int source : members_[node]) {
      const int relay_index = first_relay_index + peer_[source];
      map->node[source] = static_cast<int16_t>(node);
      map->relay_index[source] = static_cast<int16_t>(relay_index);
      map->source[relay_index] = static_cast<int16_t>(source);
      if (relay_index % peers == peer_[rank]) map->carried[relay_index / peers] = index(source);
    }
    first_relay_index += static_cast<int>(round_up(std::ssize(members_[node]), peers));
  }
  return map;
}

}  // namespace ferry
