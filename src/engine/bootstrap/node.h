// The bootstrap, and what it leaves behind: this rank's view of its node and of the group.
//
// A node is a set of ranks, called peers, that map each other's window and heap. Ranks on other
// nodes are reached through the Network.
#pragma once

#include <bitset>

#include "engine/bootstrap/all_gather.h"
#include "engine/group/cta_budget.h"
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
  // A peer's window and heap, as this rank maps them. `rank` must be on this node.
  [[nodiscard]] const std::shared_ptr<Segment>& window(int rank) const { return window_[rank]; }
  // The heap is null for a rank that has none.
  [[nodiscard]] const std::shared_ptr<Segment>& heap(int rank) const { return heap_[rank]; }
  [[nodiscard]] const std::shared_ptr<Segment>& report() const { return report_; }
  // Null in a communicator without masks.
  [[nodiscard]] Masks* masks() const { return masks_.get(); }
  [[nodiscard]] bool masked(int rank) const { return masks_ && masks_->agreed(rank).masked(); }
  // Null when the group lies within this node.
  [[nodiscard]] Network* network() const { return network_.get(); }
  // How many connections and messages were turned away as not from this group.
  [[nodiscard]] int64_t refused() const;
  [[nodiscard]] StatusPages& status_pages() { return status_pages_; }
  [[nodiscard]] const StatusPages& status_pages() const { return status_pages_; }
  // The page that a rank of this node keeps for itself.
  [[nodiscard]] StatusPage& own_page_of(int rank) const {
    return StatusPage::of(rank, *status_segment_[rank]);
  }
  // What this rank's own proxy has heard from a neighbour.
  [[nodiscard]] const StatusPage& own_copy_of(int rank) const {
    return StatusPage::of(rank, *status_segment_[rank_]);
  }

  // These four pass memory between peers after the bootstrap. None of them waits.
  [[nodiscard]] Extent own_extent(Extent::Kind kind, Segment::Range range) const;
  void send(int rank, std::span<const Extent> extents) const;
  bool receive(PeerExtents& from) const;
  // Maps what a peer has sent of its window or its heap.
  void map(int rank, const Extent& extent);
  // Whether a rank is a thread of this process, whose segments this rank uses as they are.
  [[nodiscard]] bool in_this_process(int rank) const { return in_this_process_[rank]; }

 private:
  // A bit for each would-be peer whose memory a rank could not map.
  using Unmapped = std::bitset<kMaxPeers>;

  void allocate(const ferry_config& config, const OpenDevice& open_device);
  std::vector<PeerExtents> exchange(FdExchange& fd_exchange, std::span<const RankInfo> infos);
  Unmapped map_peers(const std::vector<PeerExtents>& peers, std::span<const RankInfo> infos);
  void regroup(const std::vector<Unmapped>& unmapped);
  void require_peer(int rank) const;
  void prepare_state();
  void open_status_pages();
  void open_masks();
  void watch_peers(Network* network);
  void join_network(const AllGather& all_gather, const OpenLink& open_link, LinkNeeds needs);

  int rank_;
  Interrupted interrupted_;
  Settings settings_;
  CtaBudget cta_budget_{};
  Nonce identity_{};
  Topology topology_;
  Topology::Extremes extremes_{};
  std::shared_ptr<Device> device_;
  std::shared_ptr<Segment> report_;
  Segments status_segment_;  // These three are indexed by rank.
  Segments window_;
  Segments heap_;
  StatusPages status_pages_;
  std::unique_ptr<Masks> masks_;
  int64_t connections_refused_ = 0;
  std::unique_ptr<FdQueue> queue_;
  std::vector<std::shared_ptr<Descriptor>> entrances_;  // Of the peers' queues, by rank.
  std::bitset<kMaxRanks> in_this_process_;
  // Its destructor marks this rank as closed, which must come after the network has ended.
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<Network> network_;
};

}  // namespace ferry
