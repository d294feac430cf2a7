// Commits and releases this rank's memory, and maps and unmaps its peers'.
#include "engine/bootstrap/node_memory.h"

#include <algorithm>

namespace ferry {

NodeMemory::NodeMemory(Node& node)
    : node_(node),
      settings_(node.settings()),
      status_(node.own_page_of(node.rank()).memory),
      heap_(node.heap(node.rank()).get()),
      committed_(settings_.first_heap_pages().bytes),
      reached_(committed_) {}

void NodeMemory::offer(int rank, std::span<const Extent> extents) {
  node_.send(rank, extents);
  ++node_.own_page_of(rank).memory.offers;
}

// ---- A lazy heap's growth ----

// Growing by a quarter at least keeps the pieces few.
bool NodeMemory::cover(int64_t end) {
  if (end <= committed_) return true;
  if (growth_failed_) return false;
  const int64_t wanted = std::max(end, committed_ + committed_ / 4);
  end = std::min(round_up(wanted, settings_.device_kind().page_bytes), heap_->bytes());
  const Extent grown = node_.own_extent(Extent::kHeap, {committed_, end - committed_});
  try {
    heap_->commit(grown.range, {});
  } catch (const Error& error) {
    growth_failed_ = true;
    log_warning_once("heap_growth",
                     text("the heap cannot grow, so some batches will be staged: ", error.what()));
    return false;
  }
  committed_ = end;
  try {
    for (const int rank : node_.members()) {
      if (rank != node_.rank()) offer(rank, {&grown, 1});
    }
  } catch (const Error& error) {
    growth_failed_ = true;  // A later piece would leave a hole in that peer's mapping.
    log_info(text("rank ", node_.rank(), " cannot share its heap's growth: ", error.what()));
  }
  return true;
}

bool NodeMemory::peers_reach(int64_t end) {
  if (end <= reached_) return true;
  int64_t least = committed_;
  for (const int rank : node_.members()) {
    if (rank == node_.rank()) continue;
    // Pairs with the store in `accept_growth`. The peer has mapped that much before this rank's
    // header can name it.
    least = std::min(least, node_.own_page_of(rank).memory.heap_mapped.at(node_.peer()).load());
  }
  reached_ = std::max(reached_, least);
  return end <= reached_;
}

// This throws nothing, since the call that it precedes is one that the peers are waiting for.
void NodeMemory::accept_growth() {
  const uint64_t offers = status_.offers.load();
  if (offers == offers_seen_) return;
  offers_seen_ = offers;
  PeerExtents from{};
  try {
    while (node_.receive(from)) {
      if (unmapped_[from.rank]) continue;
      for (const Extent& extent : from.extents) {
        node_.map(from.rank, extent);
        status_.heap_mapped.at(node_.topology().peer_of(from.rank)).store(extent.range.end());
      }
    }
  } catch (const Error& error) {
    unmapped_.set();  // It may not be known whose piece is missing.
    log_warning_once("heap_mapping", text("rank ", node_.rank(), " cannot map a peer's heap, so ",
                                          "some batches will be staged: ", error.what()));
  }
}

// ---- Sleep and wake ----

// A thread of this process releases its segments for all. The own heap comes last, since moving its
// tensors is the one step that may find no memory.
void NodeMemory::release(Segment::Ranges kept) {
  for (PeerExtents stale{}; node_.receive(stale);) {
    // A descriptor that waits in the socket keeps its memory alive.
  }
  for (const int rank : node_.members()) {
    status_.heap_mapped.at(node_.topology().peer_of(rank)).store(0);
    if (rank == node_.rank() || node_.in_this_process(rank)) continue;
    node_.window(rank)->release(settings_.row_pages(), {});
    if (const auto& heap = node_.heap(rank)) heap->release(heap->whole(), {});
  }
  Segment& window = *node_.window(node_.rank());
  window.release(settings_.row_pages(), {});
  window.stub(settings_.row_pages());
  if (heap_ != nullptr) heap_->release(heap_->whole(), kept);
  committed_ = reached_ = 0;
}

void NodeMemory::commit(Segment::Ranges kept) {
  mapped_.reset();
  unmapped_.reset();
  growth_failed_ = false;
  node_.window(node_.rank())->commit(settings_.row_pages(), {});
  if (heap_ == nullptr) return;
  // `committed_` is 0 unless `release` failed, which left the heap where it was.
  const int64_t end = std::max(
      {settings_.first_heap_pages().end(), kept.empty() ? 0 : kept.back().end(), committed_});
  heap_->commit({0, end}, kept);
  committed_ = reached_ = end;
  heap_->release({end, heap_->bytes() - end}, {});  // Tensors may have been freed meanwhile.
}

void NodeMemory::offer_all(int rank) {
  std::vector<Extent> extents;
  extents.push_back(node_.own_extent(Extent::kWindow, settings_.row_pages()));
  if (heap_ != nullptr) extents.push_back(node_.own_extent(Extent::kHeap, {0, committed_}));
  offer(rank, extents);
}

bool NodeMemory::has_mapped(int rank) {
  for (PeerExtents from{}; !mapped_[rank] && node_.receive(from); mapped_.set(from.rank)) {
    for (const Extent& extent : from.extents) node_.map(from.rank, extent);
  }
  return mapped_[rank];
}

void NodeMemory::stub_window(int rank) {
  node_.window(rank)->stub(settings_.row_pages());
  if (node_.in_this_process(rank))
    node_.map(rank, {Extent::kWindow, settings_.row_pages(), {}, {}});
}

}  // namespace ferry
