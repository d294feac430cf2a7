// Allocates and registers the link's memory, connects to the neighbours, and starts the proxy.
#include "engine/proxy/network.h"

#include <algorithm>

#include "engine/proxy/cpu_binding.h"

namespace ferry {
namespace {

constexpr int64_t kMapBytes = round_up(sizeof(RelayMap), 4096);

std::shared_ptr<Segment> allocate_for_link(Device& device, int64_t bytes) {
  std::shared_ptr<Segment> segment = device.reserve_for_link(bytes);
  segment->commit(segment->whole(), {});
  return segment;
}

std::span<std::byte> span_of(const Segment& segment) {
  return {segment.data(), static_cast<size_t>(segment.bytes())};
}

// A graph that is replayed during a sleep may fill its messages before it finds the rank halted.
void give_back(Segment& boxes) {
  boxes.release(boxes.whole(), {});
  boxes.stub(boxes.whole());
}

}  // namespace

LinkSizes LinkSizes::of(const Settings& settings, int neighbours, int most_neighbours) {
  const int64_t box = kRingOffset + settings.ring_bytes(most_neighbours);
  const int64_t boxes = settings.buffers() * box;
  const int64_t page = settings.device_kind().page_bytes;
  return {box, round_up(2 * boxes * neighbours + 1, page), round_up(boxes, page),
          ProxyMemory{nullptr, neighbours, settings.buffers()}.bytes()};
}

int64_t LinkSizes::total() const {
  return inbox_outbox_bytes + own_bytes + kMapBytes + proxy_memory_bytes;
}

Network::Network(const Setup& setup, const OpenLink& open_link)
    : rank_(setup.rank),
      peers_(static_cast<int>(setup.topology.members(setup.topology.node_of(rank_)).size())),
      group_(setup.group),
      timeout_(setup.settings.timeout),
      device_(setup.device),
      neighbours_(setup.topology.neighbours(rank_)),
      sizes_(LinkSizes::of(setup.settings, static_cast<int>(neighbours_.size()),
                           setup.topology.extremes().neighbours)) {
  const Topology& topology = setup.topology;
  const std::shared_ptr<void> current = device_->make_current();
  LinkNeeds needs = setup.needs;
  needs.gpu_bus_id = device_->traits().bus_id;
  needs.locked_bytes = sizes_.inbox_outbox_bytes;
  needs.local_index = topology.peer_of(rank_);
  link_ = open_link(needs);

  const CpuBinding near_gpu(traits().near_cpus, 1);
  std::byte* proxy_memory = keep(device_->allocate_pinned(sizes_.proxy_memory_bytes));

  own_boxes_ = allocate_for_link(*device_, sizes_.own_bytes);
  std::byte* map = keep(device_->allocate_private(kMapBytes));
  device_->write(map, topology.map_for(rank_).get(), sizeof(RelayMap));

  const int neighbours = static_cast<int>(neighbours_.size());
  const int buffers = setup.settings.buffers();
  const Topology::Extremes most = topology.extremes();
  net_ = {.map = reinterpret_cast<const RelayMap*>(map),
          .proxy_memory = {proxy_memory, neighbours, buffers},
          .own_boxes = keep(own_boxes_),
          .box_bytes = sizes_.box_bytes,
          .region_bytes = setup.settings.window().region_bytes(most.waves),
          .node = topology.node_of(rank_),
          .nodes = topology.nodes(),
          .waves = topology.waves(topology.node_of(rank_)),
          .most_waves = most.waves,
          .most_peers = most.peers};
}

std::byte* Network::keep(std::shared_ptr<Segment> segment) {
  return segments_.emplace_back(std::move(segment))->data();
}

// A CUDA call of the proxy's can wait for one of the caller's, such as a copy to pageable memory,
// that is itself waiting for the operation. So unless the user insists, the link gets GPU memory
// only where that takes no such call. Pinned memory never does: kernels use it where it lies.
bool Network::wants_gpu_memory() {
  const auto sees = device_->traits().sees_nic_writes;
  const bool required = traits().gpu_memory_required;
  if (sees == DeviceTraits::kNever) return false;
  if (!required && !std::ranges::all_of(transports_, &Transport::rdma)) return false;
  staging_ = traits().staging;
  if (!traits().gpu_memory) return false;
  if (required || sees == DeviceTraits::kAlways) return true;
  staging_ =
      "the GPU does not order a NIC's writes. FERRY_GPUDIRECT=1 flushes them instead, but read its "
      "caveat in docs/cluster.md. FERRY_GPUDIRECT=0 accepts pinned memory";
  return false;
}

std::shared_ptr<Segment> Network::allocate_inbox_outbox(int64_t bytes) {
  if (wants_gpu_memory()) {
    std::shared_ptr<Segment> inbox_outbox = allocate_for_link(*device_, bytes);
    on_gpu_ = link_->register_memory(span_of(*inbox_outbox), /*on_gpu=*/true);
    staging_ = traits().staging;
    if (on_gpu_) return inbox_outbox;
  }
  std::shared_ptr<Segment> inbox_outbox = device_->allocate_pinned(bytes);
  link_->register_memory(span_of(*inbox_outbox), /*on_gpu=*/false);
  return inbox_outbox;
}

void Network::connect(const std::function<Neighbour(int rank)>& neighbour_of) {
  const std::shared_ptr<void> current = device_->make_current();
  for (const int rank : neighbours_) {
    const Neighbour neighbour = neighbour_of(rank);
    link_->connect(rank, neighbour.address);
    transports_.push_back(link_->transport(rank));
    has_ports_.push_back(neighbour.has_ports);
  }
  const CpuBinding near_gpu(traits().near_cpus, 1);
  inbox_outbox_ = allocate_inbox_outbox(sizes_.inbox_outbox_bytes);
  net_.inbox = keep(inbox_outbox_);
  net_.outbox =
      net_.inbox + sizes_.box_bytes * net_.proxy_memory.buffers * net_.proxy_memory.neighbours;
}

std::unique_ptr<Trial> Network::start_trial() const {
  return std::make_unique<Trial>(
      Trial::Setup{*link_, *device_, net_, group_, rank_, neighbours_, timeout_});
}

void Network::start_proxy(const RankResources& resources) {
  // The node's other proxies may be bound to the same CPUs, and each needs one to itself.
  const CpuBinding near_gpu(traits().near_cpus, peers_);
  proxy_ = std::make_unique<Proxy>(Proxy::Setup{
      *link_, *device_, net_, on_gpu_, group_, rank_, neighbours_, resources.status_segment,
      resources.report, resources.wait_queue, timeout_, resources.masks});
}

void Network::await_neighbours(const Interrupted& interrupted) {
  transports_ = proxy_->await_neighbours(interrupted);
  for (const int rank : neighbours_) {
    if (!traits().rdma_required || transport(rank).rdma) continue;
    blame_environment("FERRY_TRANSPORT is rdma, but ", traits().library, " reaches rank ", rank,
                      " over ", transport(rank).name, ". ", transport(rank).remedy);
  }
  explain();
}

std::vector<int> Network::without_rdma() const {
  std::vector<int> ranks;
  for (size_t i = 0; i < neighbours_.size() && !traits().ports.empty(); ++i) {
    if (has_ports_[i] && !transports_[i].rdma) ranks.push_back(neighbours_[i]);
  }
  return ranks;
}

void Network::explain() {
  const std::vector<int> ranks = without_rdma();
  fallback_ = ranks.empty() ? traits().fallback : transport(ranks[0]).remedy;
  const std::string& detour = traits().detour;
  slower_ = text(detour, detour.empty() || staging_.empty() ? "" : ". Also, ", staging_);
}

int Network::index_of(int rank) const {
  return static_cast<int>(std::ranges::find(neighbours_, rank) - neighbours_.begin());
}

const Transport& Network::transport(int rank) const { return transports_.at(index_of(rank)); }

ferry_network Network::describe() const {
  const bool pinned = device_->traits().has_own_memory;
  ferry_network network{.size = sizeof network,
                        .library = traits().library.c_str(),
                        .fallback = fallback_.c_str(),
                        .memory = on_gpu_  ? "gpu"
                                  : pinned ? "pinned"
                                           : "host",
                        .memory_bytes = sizes_.total(),
                        .connections = std::ssize(neighbours_),
                        .chunks_sent = proxy_->chunks_sent(),
                        .chunks_received = proxy_->chunks_received(),
                        .messages_refused = proxy_->ordered_link().refused(),
                        .proxy_seconds = proxy_->busy_seconds(),
                        .messages_put = proxy_->ordered_link().puts(),
                        .slower = slower_.c_str()};
  for (int neighbour = 0; neighbour < network.connections; ++neighbour) {
    network.bytes_sent += proxy_->ordered_link().bytes_sent(neighbour);
    network.messages_sent += proxy_->ordered_link().messages_sent(neighbour);
  }
  return network;
}

void Network::count_bytes_sent(int64_t* by_rank) const {
  for (int neighbour = 0; neighbour < std::ssize(neighbours_); ++neighbour) {
    by_rank[neighbours_[neighbour]] = proxy_->ordered_link().bytes_sent(neighbour);
  }
}

// The kernel behind a doorbell keeps its own deadline. A doorbell is rung here after an eighth of
// the timeout, which is well within one TimeoutTier, so the right rank still times out first.
void Network::ring_stale_doorbells(bool all) {
  for (size_t ticket = 0; ticket < doorbell_timers_.size(); ++ticket) {
    const std::atomic_ref silent(net_.proxy_memory.doorbells().silent[ticket]);
    DoorbellTimer& timer = doorbell_timers_.at(ticket);
    uint64_t value = silent.load();
    if (value != timer.value) timer = {value, deadline_after(timeout_ / 8)};
    if (value != 0 && (all || Clock::now() > timer.limit)) silent.compare_exchange_strong(value, 0);
  }
}

void Network::release_boxes() {
  give_back(*own_boxes_);
  if (!inbox_is_on_device()) return;
  proxy_->unregister_boxes(span_of(*inbox_outbox_));
  give_back(*inbox_outbox_);
}

void Network::commit_boxes() {
  own_boxes_->commit(own_boxes_->whole(), {});
  if (!inbox_is_on_device()) return;
  const CpuBinding near_gpu(traits().near_cpus, 1);
  inbox_outbox_->commit(inbox_outbox_->whole(), {});
  proxy_->register_boxes(span_of(*inbox_outbox_));
}

void Network::drop_posts(uint64_t from) {
  for (int neighbour = 0; neighbour < net_.proxy_memory.neighbours; ++neighbour)
    clear_posts(net_.proxy_memory, neighbour, from);
}

void Network::forget_posts(int rank, uint64_t from) {
  forget_neighbour(net_.proxy_memory, index_of(rank), from);
}

void Network::readmit(int rank, uint64_t finished) {
  for (int buffer = 0; buffer < net_.proxy_memory.buffers; ++buffer)
    raise_epoch(net_.proxy_memory.net_mailbox(buffer, index_of(rank)).credit, finished);
}

void Network::grant_credit(uint64_t sequence) {
  for (int buffer = 0; buffer < net_.proxy_memory.buffers; ++buffer) {
    for (int neighbour = 0; neighbour < net_.proxy_memory.neighbours; ++neighbour) {
      // The next generation's first wait for credit acquires this, in kernels/sync/net_handle.h. It
      // protects no data, since no kernel of the old generation is running.
      raise_epoch(net_.proxy_memory.net_mailbox(buffer, neighbour).credit, sequence);
    }
  }
}

}  // namespace ferry
