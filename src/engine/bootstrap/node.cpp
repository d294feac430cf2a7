// The bootstrap. Each rank:
// 1. allocates its status segment, window and heap;
// 2. all-gathers a RankInfo, and checks that the ranks agree;
// 3. passes descriptors to the ranks of its host, and tries to map theirs;
// 4. stops there if all ranks map each other, or else regroups them into nodes by who could map
//    whom, and connects to its neighbours.
#include "engine/bootstrap/node.h"

#include <algorithm>

#include "engine/bootstrap/links.h"
#include "engine/bootstrap/paths.h"

namespace ferry {
namespace {

constexpr int64_t kReportBytes = round_up(sizeof(Report), 4096);

[[noreturn]] void blame_sharing(int rank) {
  throw Error(FERRY_ERROR_CORRUPTION, text("rank ", rank, " did not share what it announced"));
}

}  // namespace

int64_t Node::host_bytes(int ranks) { return StatusPage::segment_bytes(ranks) + kReportBytes; }

Node::Node(const ferry_config& config, const OpenDevice& open_device, const OpenLink& open_link)
    : rank_(config.rank), interrupted_([poll = config.interrupted, context = config.context] {
        return poll != nullptr && poll(context) != 0;
      }) {
  require_group_size(config.ranks);
  require(rank_ >= 0 && rank_ < config.ranks, "rank is ", rank_, ", but the group has ",
          config.ranks, " ranks");
  require(config.ranks == 1 || config.all_gather != nullptr, "the configuration has no all_gather");
  status_segment_.resize(config.ranks);
  window_.resize(config.ranks);
  heap_.resize(config.ranks);
  entrances_.resize(config.ranks);

  RankInfo info;
  info.rank = rank_;
  std::unique_ptr<FdExchange> fd_exchange;
  try {
    allocate(config, open_device);
    queue_ = std::make_unique<FdQueue>();
    fd_exchange = std::make_unique<FdExchange>();
    info.describe(settings_, device_->traits(), config.node_id);
    info.address = fd_exchange->address();
  } catch (const Error& error) {
    info.failure = ErrorText(error);
  }
  const AllGather all_gather(config);
  const std::vector<RankInfo> infos = all_gather.all(&info);
  require_agreement(infos);
  announce_unused_nvlink(infos, rank_);
  identity_ = infos[0].address;
  cta_budget_ = CtaBudget::of(infos, rank_, device_->traits());
  topology_ = Topology(config.ranks, [&](int a, int b) { return infos[a].node == infos[b].node; });

  // Peer access is found by trying, and a failure on one rank must reach the others.
  Unmapped unmapped;
  if (topology_.nodes() == 1) {
    unmapped = map_peers(exchange(*fd_exchange, infos), infos);
    prepare_state();
    open_status_pages();
    if (std::ranges::none_of(status_pages_.barrier(1, {unmapped.count()}), &BarrierValue::value)) {
      open_masks();
      watch_peers(nullptr);
      return;
    }
  }
  regroup(all_gather.results([&] {
    return topology_.nodes() == 1 ? unmapped : map_peers(exchange(*fd_exchange, infos), infos);
  }));
  const auto elsewhere = [&](const RankInfo& other) { return other.host != info.host; };
  join_network(all_gather, open_link,
               {.one_host = std::ranges::none_of(infos, elsewhere),
                .library_path = config.ucx_path != nullptr ? config.ucx_path : ""});
}

Node::~Node() {
  watch_peers(nullptr);
  // Closing is a halt. Without one, as when construction fails after the bootstrap, nothing else
  // would end the peers' waits for this rank.
  auto& report = *reinterpret_cast<Report*>(report_->data());
  if (std::atomic_ref(report.halted).load() == 0)
    StatusPage::of(rank_, *status_segment_[rank_]).lost.add(rank_);
}

int64_t Node::refused() const {
  return connections_refused_ + (network_ ? network_->describe().messages_refused : 0);
}

void Node::allocate(const ferry_config& config, const OpenDevice& open_device) {
  if (config.refusal != nullptr) throw Error(FERRY_ERROR_USAGE, config.refusal);
  settings_ = Settings::of(config);
  default_experts_per_rank(settings_.num_experts, settings_.ranks);
  device_ = open_device(settings_);
  status_segment_[rank_] = allocate_host_segment(StatusPage::segment_bytes(settings_.ranks));
  watchdog_ = std::make_unique<Watchdog>(StatusPage::of(rank_, *status_segment_[rank_]));
  report_ = device_->allocate_pinned(kReportBytes);
  window_[rank_] = device_->reserve(settings_.window_segment_bytes());
  window_[rank_]->commit(settings_.control_pages(), {});
  window_[rank_]->commit(settings_.row_pages(), {});
  if (settings_.heap_bytes > 0) {
    heap_[rank_] = device_->reserve(settings_.heap_bytes);
    heap_[rank_]->commit(settings_.first_heap_pages(), {});
  }

  // Every epoch starts at zero, before any peer can map it.
  std::byte* window = window_[rank_]->data();
  device_->zero(window, sizeof(Control));
  for (int buffer = 0; buffer < settings_.buffers(); ++buffer) {
    device_->zero(window + settings_.window().mailbox_offset(buffer), sizeof(Mailbox));
  }
}

Extent Node::own_extent(Extent::Kind kind, Segment::Range range) const {
  const std::array all{&status_segment_, &window_, &heap_};
  return {kind, range, (*all.at(kind)) [rank_], {}};
}

void Node::send(int rank, std::span<const Extent> extents) const {
  if (!entrances_[rank]) blame_sharing(rank);
  FdQueue::send(*entrances_[rank], rank, rank_, extents);
}

bool Node::receive(PeerExtents& from) const {
  if (!queue_->receive(from)) return false;
  require_peer(from.rank);
  return true;
}

void Node::require_peer(int rank) const {
  if (rank == rank_ || std::ranges::count(members(), rank) == 0) blame_sharing(rank);
}

void Node::map(int rank, const Extent& extent) {
  const std::shared_ptr<Segment>& segment = (extent.kind == Extent::kHeap ? heap_ : window_)[rank];
  const auto [offset, bytes] = extent.range;
  if (!segment || offset < 0 || bytes < 0 || offset > segment->bytes() - bytes) blame_sharing(rank);
  if (bytes == 0) return;
  in_this_process(rank) ? device_->enable_access(*segment, extent.range)
                        : segment->attach(extent.range, extent.descriptor);
}

std::vector<PeerExtents> Node::exchange(FdExchange& fd_exchange, std::span<const RankInfo> infos) {
  std::vector<Extent> own;
  own.push_back(own_extent(Extent::kStatus, status_segment_[rank_]->whole()));
  own.push_back(own_extent(Extent::kWindow, settings_.control_pages()));
  own.push_back(own_extent(Extent::kWindow, settings_.row_pages()));
  if (heap_[rank_]) own.push_back(own_extent(Extent::kHeap, settings_.first_heap_pages()));
  const std::vector<int>& ranks = members();
  const auto ahead = [&](size_t step) { return ranks[(peer() + step) % ranks.size()]; };
  // Every rank has just come through the all-gather, so one that stays silent has failed.
  const double timeout = std::min(settings_.timeout, 60.0);
  const auto deadline = deadline_after(timeout);
  std::vector<PeerExtents> peers;
  // Send one message and receive one at a time, since the kernel limits the descriptors in transit.
  for (size_t step = 1; step < ranks.size(); ++step) {
    FdExchange::send(infos[ahead(step)].address, ahead(step), identity_, rank_, own,
                     queue_->entrance());
    PeerExtents from{};
    while (!fd_exchange.receive(identity_, from)) {
      if (interrupted_()) throw Error(FERRY_ERROR_INTERRUPTED, "interrupted");
      if (Clock::now() < deadline) continue;
      size_t missing = ranks.size() - 1;
      while (status_segment_[ahead(missing)]) --missing;
      throw Error(FERRY_ERROR_PEER,
                  text("rank ", ahead(missing), " did not share its memory within ", timeout,
                       " s; see its log"));
    }
    const int p = from.rank;
    require_peer(p);
    if (status_segment_[p] || from.extents.size() != (infos[p].settings.heap_bytes > 0 ? 4U : 3U))
      blame_sharing(p);
    const Extent& status = from.extents[0];
    in_this_process_[p] = status.segment != nullptr;
    status_segment_[p] = status.segment
                             ? status.segment
                             : map_host_segment(status.descriptor, status_segment_[rank_]->bytes());
    entrances_[p] = std::move(from.queue);
    peers.push_back(std::move(from));
  }
  connections_refused_ = fd_exchange.refused();
  watch_peers(nullptr);
  return peers;
}

Node::Unmapped Node::map_peers(const std::vector<PeerExtents>& peers,
                               std::span<const RankInfo> infos) {
  Unmapped unmapped;
  for (const PeerExtents& from : peers) {
    const int p = from.rank;
    const auto segment = [&](size_t index, int64_t bytes) {
      return in_this_process(p) ? from.extents[index].segment : device_->reserve(bytes);
    };
    try {
      window_[p] = segment(1, settings_.window_segment_bytes());
      if (infos[p].settings.heap_bytes > 0) heap_[p] = segment(3, infos[p].settings.heap_bytes);
      for (const Extent& extent : std::span(from.extents).subspan(1)) map(p, extent);
      log_info(text("rank ", rank_, " reaches rank ", p, " through shared memory: it is ",
                    in_this_process(p) ? "in this process" : "another process of this node"));
    } catch (const Error& error) {
      unmapped.set(topology_.peer_of(p));
      log_warning_once(error.what(), text("rank ", rank_, " has no access to the memory of rank ",
                                          p, ", so the network will join them: ", error.what()));
    }
  }
  return unmapped;
}

// Splits the assumed nodes, so that no two ranks share a node unless each has mapped the other.
// With masks every rank becomes a node, since no rank may then depend on a relay.
void Node::regroup(const std::vector<Unmapped>& unmapped) {
  const Topology assumed = topology_;
  topology_ = Topology(assumed.ranks(), [&](int a, int b) {
    return settings_.masks == 0 && assumed.node_of(a) == assumed.node_of(b) &&
           !unmapped[a][assumed.peer_of(b)] && !unmapped[b][assumed.peer_of(a)];
  });
  extremes_ = topology_.extremes();
  for (const int rank : assumed.members(assumed.node_of(rank_))) {
    if (topology_.node_of(rank) == topology_.node_of(rank_)) continue;
    window_[rank] = heap_[rank] = nullptr;
    if (settings_.masks == 0) status_segment_[rank] = nullptr;  // Else it still shows a death.
    entrances_[rank] = nullptr;
  }
}

void Node::prepare_state() {
  State& state = reinterpret_cast<Control*>(window_[rank_]->data())->state;
  std::array<PeerHeap, kMaxPeers> heaps{};
  for (const int rank : members()) {
    if (heap_[rank])
      heaps.at(topology_.peer_of(rank)) = {heap_[rank]->data(), heap_[rank]->bytes()};
  }
  const Progress progress{.next = {1, 1}, .generation = 1};
  device_->write(state.heap, heaps.data(), sizeof heaps);
  device_->write(&state.progress, &progress, sizeof progress);
}

void Node::open_status_pages() {
  std::vector<StatusPages::Copy> copies;
  for (int rank = 0; rank < settings_.ranks; ++rank) {
    const int relay = topology_.relay(rank, topology_.node_of(rank_));
    copies.push_back({&StatusPage::of(rank, *status_segment_[relay]), relay});
  }
  status_pages_ = {rank_, std::move(copies), settings_.timeout, interrupted_, [this] {
                     if (network_) network_->wake_proxy();
                   }};
}

void Node::open_masks() {
  if (settings_.masks == 0) return;
  std::byte* wait_queue = reinterpret_cast<Control*>(window_[rank_]->data())->wait_queue;
  masks_ = std::make_unique<Masks>(
      Masks::Setup{rank_, settings_.ranks, settings_.timeout, status_pages_,
                   reinterpret_cast<Report*>(report_->data())->masks, interrupted_,
                   [device = device_, wait_queue, network = network_.get()] {
                     device->wake_ctas(wait_queue);
                     if (network != nullptr) network->wake_proxy();
                   }});
}

// Has the watchdog watch this host's ranks, and pass any loss on to the kernels and the proxy.
void Node::watch_peers(Network* network) {
  std::vector<Watchdog::Peer> peers;
  for (int rank = 0; rank < settings_.ranks; ++rank) {
    if (rank == rank_ || !status_segment_[rank]) continue;
    const int relay = topology_.relay(rank, topology_.node_of(rank_));
    peers.push_back({rank, &StatusPage::of(rank, *status_segment_[rank]),
                     &StatusPage::of(rank, *status_segment_[relay]), status_segment_[rank]});
  }
  auto& report = *reinterpret_cast<Report*>(report_->data());
  std::byte* wait_queue = reinterpret_cast<Control*>(window_[rank_]->data())->wait_queue;
  const StatusPage& own = StatusPage::of(rank_, *status_segment_[rank_]);
  // The hosts agree on a mask in a few of the watchdog's checks, while the kernels wait.
  const std::chrono::milliseconds period(masks_ ? 10 : 100);
  // Masks wake the proxy, so they are stepped only while that runs.
  Masks* masks = network == network_.get() ? masks_.get() : nullptr;
  watchdog_->watch(
      std::move(peers), period, [network, masks, &device = *device_, &report, wait_queue, &own] {
        if (masks != nullptr) masks->step();
        const bool any = report_losses(own, report);
        if (any) device.wake_ctas(wait_queue);
        if (network == nullptr) return;
        if (any) network->wake_proxy();
        network->ring_stale_doorbells(any || std::atomic_ref(report.abort).load() != 0);
      });
}

void Node::join_network(const AllGather& all_gather, const OpenLink& open_link, LinkNeeds needs) {
  network_ = connect_nodes(
      {settings_, topology_, rank_, device_, identity_, interrupted_, std::move(needs)}, open_link,
      all_gather);
  all_gather.everywhere([&] {
    prepare_state();
    open_status_pages();
    open_masks();
    network_->start_proxy({*status_segment_[rank_], *reinterpret_cast<Report*>(report_->data()),
                           reinterpret_cast<Control*>(window_[rank_]->data())->wait_queue,
                           masks_.get()});
  });
  const std::vector<SlowCauses> causes = all_gather.results([&] {
    network_->await_neighbours(interrupted_);
    return slow_causes(*network_);
  });
  announce_paths(*this, causes);
  watch_peers(network_.get());
}

}  // namespace ferry
