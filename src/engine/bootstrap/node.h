// The ranks that map each other's memory, and how the whole group meets to find out which they are.
#pragma once

#include <bitset>

#include "engine/bootstrap/all_gather.h"
#include "engine/group/watchdog.h"
#include "engine/proxy/network.h"

namespace ferry {

class Node {
 public:
  using OpenDevice = std::function<std::shared_ptr<Device>(const Settings&)>;

  // Collective. Whatever fails on one rank, its configuration included, is thrown on all.
  Node(const ferry_config& config, const OpenDevice& open_device, const OpenLink& open_link);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  static int64_t host_bytes(int ranks);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int peer() const { return topology_.peer_of(rank_); }
  // The ranks of this node, this one included.
  [[nodiscard]] const std::vector<int>& members() const {
    return topology_.members(topology_.node_of(rank_));
  }
  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] const Topology::Extremes& extremes() const { return extremes_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const CtaBudget& cta_budget() const { return cta_budget_; }
  [[nodiscard]] uint64_t identity() const { return identity_[0]; }
  [[nodiscard]] const std::shared_ptr<Device>& device() const { return device_; }
  [[nodiscard]] const Interrupted& interrupted() const { return interrupted_; }
  // These two take a rank of this node.
  [[nodiscard]] const std::shared_ptr<Segment>& window(int rank) const { return window_[rank]; }
  // Null for a rank that has none.
  [[nodiscard]] const std::shared_ptr<Segment>& heap(int rank) const { return heap_[rank]; }
  [[nodiscard]] const std::shared_ptr<Segment>& report() const { return report_; }
  // Null when the group lies within this node.
  [[nodiscard]] Network* network() const { return network_.get(); }
  // Connections and messages that were not from this group.
  [[nodiscard]] int64_t refused() const;
  [[nodiscard]] StatusPages& status_pages() { return status_pages_; }
  [[nodiscard]] const StatusPages& status_pages() const { return status_pages_; }

 private:
  // Which of the ranks that might share its memory a rank could not map.
  using Unmapped = std::bitset<kMaxPeers>;

  void allocate(const ferry_config& config, const OpenDevice& open_device);
  std::vector<PeerSegments> exchange(FdExchange& fd_exchange, std::span<const RankInfo> infos);
  Unmapped map_peers(const std::vector<PeerSegments>& peer_segments,
                     std::span<const RankInfo> infos);
  void regroup(const std::vector<Unmapped>& unmapped);
  void prepare_state();
  void open_status_pages();
  void watch_peers(Network* network);
  void join_network(const AllGather& all_gather, const OpenLink& open_link, bool one_host);

  int rank_;
  Interrupted interrupted_;
  Settings settings_;
  CtaBudget cta_budget_{};
  Nonce identity_{};
  Topology topology_;
  Topology::Extremes extremes_{};
  std::shared_ptr<Device> device_;
  std::shared_ptr<Segment> report_;
  Segments status_segment_;  // All three by rank.
  Segments window_;
  Segments heap_;
  StatusPages status_pages_;
  int64_t connections_refused_ = 0;
  std::unique_ptr<Watchdog>
      watchdog_;  // Says that this rank has closed, once the network has ended.
  std::unique_ptr<Network> network_;
};

}  // namespace ferry
