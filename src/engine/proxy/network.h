// A rank's way to the other nodes: its link, the memory that the link uses, and its proxy.
#pragma once

#include "engine/group/topology.h"
#include "engine/proxy/proxy.h"
#include "engine/proxy/trial.h"

namespace ferry {

using OpenLink = std::function<std::unique_ptr<Link>(const LinkNeeds&)>;

// What a rank allocates because its group spans nodes.
struct LinkSizes {
  int64_t box_bytes;
  int64_t inbox_outbox_bytes;
  int64_t own_bytes;  // The rank's own boxes, on the device.
  int64_t proxy_memory_bytes;

  static LinkSizes of(const Settings& settings, int neighbours, int most_neighbours);
  [[nodiscard]] int64_t total() const;
};

class Network {
 public:
  struct Setup {
    const Settings& settings;
    const Topology& topology;
    int rank;
    std::shared_ptr<Device> device;
    Nonce group;
    const Interrupted& interrupted;
    LinkNeeds needs;  // The constructor adds what follows from the members above.
  };
  struct Neighbour {
    Bytes address;
    bool has_ports;
  };
  // What the proxy shares with the rest of the rank. All of it outlives this object.
  struct RankResources {
    const Segment& status_segment;
    Report& report;
    std::byte* wait_queue;
    Masks* masks;
  };

  // Involves no other rank. The ranks then exchange addresses, and each calls `connect`, may hold a
  // trial, and calls `start_proxy` and `await_neighbours`.
  Network(const Setup& setup, const OpenLink& open_link);

  [[nodiscard]] std::vector<std::byte> address() const { return link_->address(); }
  void connect(const std::function<Neighbour(int rank)>& neighbour_of);
  [[nodiscard]] std::unique_ptr<Trial> start_trial() const;
  void start_proxy(const RankResources& resources);
  void await_neighbours(const Interrupted& interrupted);

  [[nodiscard]] bool on_gpu() const { return on_gpu_; }
  // Why the boxes are in pinned memory, though they need not be, with the remedy. Or "".
  [[nodiscard]] const std::string& staging() const { return staging_; }
  // The neighbours that this rank reaches without RDMA, though both have ports.
  [[nodiscard]] std::vector<int> without_rdma() const;
  [[nodiscard]] const NetMemory& net() const { return net_; }
  [[nodiscard]] const LinkTraits& traits() const { return link_->traits(); }
  // The transport to a neighbour, which is named by its rank.
  [[nodiscard]] const Transport& transport(int rank) const;
  [[nodiscard]] const std::vector<int>& neighbours() const { return neighbours_; }
  [[nodiscard]] const Segments& segments() const { return segments_; }
  [[nodiscard]] ferry_network describe() const;
  void count_bytes_sent(int64_t* by_rank) const;

  // These three are for the trace.
  [[nodiscard]] const RateMeter& rate_meter(int neighbour) const {
    return proxy_->ordered_link().rate_meter(neighbour);
  }
  void start_recording_delays() { proxy_->start_recording_delays(); }
  std::vector<Proxy::Delay> take_delays() { return proxy_->take_delays(); }

  void wake_proxy() { proxy_->wake(); }
  // Rings the doorbells that have been silent for too long, or `all` of them, so that no stream
  // waits for ever on a proxy that is stuck. Only the watchdog's thread calls this.
  void ring_stale_doorbells(bool all);
  // For a recovery: acts as if every neighbour had finished every operation up to `sequence`.
  void grant_credit(uint64_t sequence);
  // For a masked rank, while this one's kernels are idle.
  void forget_posts(int rank, uint64_t from);
  void readmit(int rank, uint64_t finished);
  // For a sleep and a wake: gives back the boxes that are in the device's memory, and takes them
  // again. A GPU's rank keeps those in pinned memory.
  void release_boxes();
  void commit_boxes();
  // Forgets every neighbour's posts for the operations from `from` on, but not its halt.
  void drop_posts(uint64_t from);

 private:
  struct DoorbellTimer {
    uint64_t value;
    Clock::time_point limit;
  };

  [[nodiscard]] int index_of(int rank) const;
  [[nodiscard]] bool wants_gpu_memory();
  [[nodiscard]] bool inbox_is_on_device() const {
    return on_gpu_ || !device_->traits().has_own_memory;
  }
  void explain();
  std::byte* keep(std::shared_ptr<Segment> segment);
  std::shared_ptr<Segment> allocate_inbox_outbox(int64_t bytes);

  int rank_;
  int peers_;
  Nonce group_;
  double timeout_;
  std::shared_ptr<Device> device_;
  std::vector<int> neighbours_;
  LinkSizes sizes_;
  Segments segments_;
  std::shared_ptr<Segment> own_boxes_;
  std::shared_ptr<Segment> inbox_outbox_;
  NetMemory net_{};
  bool on_gpu_ = false;
  std::vector<Transport> transports_;
  std::vector<bool> has_ports_;  // By neighbour.
  std::string staging_;
  std::string fallback_;  // These two are as in ferry_network.
  std::string slower_;
  std::array<DoorbellTimer, kTickets> doorbell_timers_{};
  // The link is destroyed after the proxy, and before the memory that it uses.
  std::unique_ptr<Link> link_;
  std::unique_ptr<Proxy> proxy_;
};

}  // namespace ferry
