// A best-fit allocator over the heap's segment. A piece goes from idle to live, and when it is
// freed through freeing and busy back to idle.
#include "engine/heap.h"

#include <algorithm>

#include "core/limits.h"

namespace ferry {
namespace {

constexpr int64_t kBlockAlignment = 512;
// How many busy pieces an allocation polls before it looks for idle memory.
constexpr int kPolls = 8;

}  // namespace

Heap::Heap(std::shared_ptr<Device> device, std::shared_ptr<Segment> segment, Backing* backing)
    : device_(std::move(device)),
      segment_(std::move(segment)),
      backing_(backing),
      fork_handler_([this] { before_fork(); }, [this](bool in_child) { after_fork(in_child); }) {
  const std::scoped_lock lock(mutex_);
  if (segment_)
    poll_and_merge(pieces_.emplace(0, Piece{segment_->bytes(), Piece::kBusy, {}}).first);
}

// ---- Allocation ----

std::unique_ptr<Heap::Block> Heap::allocate(int64_t bytes, ferry_stream stream) {
  if (!segment_ || bytes > segment_->bytes()) return nullptr;
  bytes = round_up(std::max<int64_t>(bytes, 1), kBlockAlignment);
  const uint64_t capture = device_->capture(stream);
  const std::scoped_lock lock(mutex_);
  if (suspended_) return nullptr;
  if (capture == 0) record_device_event();
  collect();

  const auto piece = find_room(bytes, stream, capture != 0);
  if (piece == pieces_.end()) return nullptr;
  if (backing_ != nullptr && !backing_->cover(piece->first + bytes)) return nullptr;
  take(piece, bytes, stream);
  record_use(piece, stream, capture);
  return std::make_unique<Block>(shared_from_this(), piece->first);
}

// The smallest that fits, which keeps the CPU on pages that it has touched already.
Heap::Pieces::iterator Heap::find_idle(int64_t bytes) {
  const auto found = idle_.lower_bound({bytes, 0});
  return found == idle_.end() ? pieces_.end() : pieces_.find(found->second);
}

// Finds a long enough run of free pieces whose uses all satisfy `usable`. Adjacent idle pieces are
// always merged, so any run that `find_idle` missed has a busy piece first or second.
template <class Usable>
Heap::Pieces::iterator Heap::find_run(int64_t bytes, Usable usable) {
  const auto fits = [&](Pieces::iterator it) {
    return it != pieces_.end() && it->second.state <= Piece::kBusy &&
           std::ranges::all_of(it->second.uses, usable);
  };
  for (auto busy = busy_.begin(); busy != busy_.end();) {
    auto first = pieces_.find(*busy);
    int64_t end = first->first;
    if (first != pieces_.begin() && std::prev(first)->second.state == Piece::kIdle) --first;
    for (auto it = first; fits(it); ++it) {
      end = it->first + it->second.bytes;
      if (end - first->first >= bytes) return first;
    }
    busy = busy_.lower_bound(std::max(end, *busy + 1));
  }
  return pieces_.end();
}

// Prefers idle memory, then memory that only `stream` has used, and last memory that needs a wait.
// A capture can take only idle memory, because its graph may replay on any stream.
Heap::Pieces::iterator Heap::find_room(int64_t bytes, ferry_stream stream, bool capturing) {
  const auto poll = [&](size_t count) {
    for (auto it = busy_.begin(); it != busy_.end() && count > 0; --count)
      poll_and_merge(pieces_.find(*it++));
    return find_idle(bytes);
  };
  auto found = poll(kPolls);
  if (found == pieces_.end()) found = poll(busy_.size());
  if (found != pieces_.end() || capturing) return found;
  found = find_run(bytes, [&](const Use& use) { return use.stream == stream; });
  return found != pieces_.end() ? found : find_run(bytes, [](const Use&) { return true; });
}

// Makes one live piece out of the free ones that begin with `first`, and makes `stream` wait for
// their other users.
void Heap::take(Pieces::iterator first, int64_t bytes, ferry_stream stream) {
  const int64_t end = first->first + bytes;
  const auto stop = pieces_.lower_bound(end);
  for (auto it = first; it != stop; ++it) {
    for (const Use& use : it->second.uses) {
      if (use.stream != stream) use.event->wait(stream);
    }
  }
  const auto& [last_offset, last] = *std::prev(stop);
  Piece spare{last_offset + last.bytes - end, Piece::kBusy, last.uses};
  for (auto it = first; it != stop; ++it) {
    idle_.erase({it->second.bytes, it->first});
    busy_.erase(it->first);
  }
  pieces_.erase(std::next(first), stop);
  first->second = {bytes, Piece::kLive, {}, /*pins=*/1};
  used_ += bytes;
  if (spare.bytes > 0) poll_and_merge(pieces_.emplace(end, std::move(spare)).first);
}

// ---- Who uses a block ----

void Heap::record_stream(const void* address, ferry_stream stream) {
  const int64_t offset = offset_of(address, 1);
  if (offset < 0 || inherited_) return;
  const bool any = stream == FERRY_ANY_STREAM;
  const uint64_t capture = any ? 0 : device_->capture(stream);
  const std::scoped_lock lock(mutex_);
  const auto piece = std::prev(pieces_.upper_bound(offset));
  if (piece->second.state != Piece::kLive) return;
  if (any) {
    piece->second.any_stream = true;
  } else {
    record_use(piece, stream, capture);
  }
}

void Heap::record_use(Pieces::iterator piece, ferry_stream stream, uint64_t capture) {
  std::vector<Use>& uses = piece->second.uses;
  if (capture == 0) {
    if (std::ranges::find(uses, stream, &Use::stream) == uses.end()) uses.push_back({stream, {}});
  } else if (piece->second.last_graph != capture) {
    if (!graphs_.contains(capture)) graphs_[capture] = {device_->graph_lifetime(stream), {}};
    graphs_[capture].pinned.push_back(piece->first);
    piece->second.last_graph = capture;
    ++piece->second.pins;
  }
}

int64_t Heap::offset_of(const void* address, int64_t bytes) const {
  if (!segment_) return -1;
  const int64_t offset =
      reinterpret_cast<intptr_t>(address) - reinterpret_cast<intptr_t>(segment_->data());
  return offset >= 0 && offset <= segment_->bytes() - bytes ? offset : -1;
}

int64_t Heap::offset_for_peers(const void* address, int64_t bytes) const {
  const int64_t offset = offset_of(address, bytes);
  return offset >= 0 && (backing_ == nullptr || backing_->peers_reach(offset + bytes)) ? offset
                                                                                       : -1;
}

// ---- The way back: a freed piece loses its pins, then is busy, then idle ----

void Heap::free(int64_t offset) noexcept {
  if (inherited_) return;
  const std::scoped_lock lock(mutex_);
  Piece& piece = pieces_.find(offset)->second;
  piece.state = Piece::kFreeing;
  try {
    if (piece.any_stream) {
      piece.uses.clear();
      unreclaimed_.push_back(offset);
    }
    record_events(offset);
  } catch (const std::exception&) {
    // The device is failing or going away. The piece stays unusable.
  }
}

void Heap::record_events(int64_t offset) {
  bool recorded = true;
  for (Use& use : pieces_.at(offset).uses) {
    if (use.event) continue;
    if (device_->capture(use.stream) != 0) {
      recorded = false;  // The event would be captured into the graph.
      continue;
    }
    std::shared_ptr<Event> event = device_->make_event();
    event->record(use.stream);
    use.event = std::move(event);
  }
  recorded ? unpin(offset) : unrecorded_.push_back(offset);
}

void Heap::unpin(int64_t offset) {
  const auto piece = pieces_.find(offset);
  if (--piece->second.pins == 0) used_ -= piece->second.bytes;
  free_if_unused(piece);
}

void Heap::free_if_unused(Pieces::iterator piece) {
  if (piece->second.pins > 0 || piece->second.any_stream) return;
  piece->second.state = Piece::kBusy;
  poll_and_merge(piece);
}

// Polls a busy piece's events. If all have passed, it becomes idle and merges with the idle pieces
// on either side.
void Heap::poll_and_merge(Pieces::iterator piece) {
  if (!piece->second.uses.empty()) busy_.insert(piece->first);
  std::erase_if(piece->second.uses, [](const Use& use) { return use.event->query(); });
  if (!piece->second.uses.empty()) return;
  busy_.erase(piece->first);
  const auto absorb = [&](Pieces::iterator other) {
    return other != pieces_.end() && idle_.erase({other->second.bytes, other->first}) > 0;
  };
  if (const auto next = std::next(piece); absorb(next)) {
    piece->second.bytes += next->second.bytes;
    pieces_.erase(next);
  }
  if (piece != pieces_.begin() && absorb(std::prev(piece))) {
    std::prev(piece)->second.bytes += piece->second.bytes;
    piece = std::prev(pieces_.erase(piece));
  }
  piece->second.state = Piece::kIdle;
  idle_.emplace(piece->second.bytes, piece->first);
  if (closed_) segment_->discard({piece->first, piece->second.bytes});
}

void Heap::start_reclaiming() {
  const std::scoped_lock lock(mutex_);
  record_device_event();
}

// Records one event behind every stream, for the blocks that any stream may have used. Where the
// driver has no such event, those blocks never come back.
void Heap::record_device_event() {
  if (unreclaimed_.empty()) return;
  std::unique_ptr<Event> event = device_->make_event();
  if (event->record_all_streams()) reclaims_.push_back({std::move(event), unreclaimed_});
  unreclaimed_.clear();
}

// Advances the freed pieces whose captures have ended, whose graphs are gone, or whose free the
// whole device has passed.
void Heap::collect() {
  for (const int64_t offset : std::exchange(unrecorded_, {})) record_events(offset);
  for (auto it = graphs_.begin(); it != graphs_.end();) {
    const auto graph = it++;
    if (!graph->second.lifetime.expired()) continue;
    const auto ended = graphs_.extract(graph);
    for (const int64_t offset : ended.mapped().pinned) {
      pieces_.at(offset).last_graph = 0;
      unpin(offset);
    }
  }
  for (; !reclaims_.empty() && reclaims_.front().event->query(); reclaims_.pop_front()) {
    for (const int64_t offset : reclaims_.front().offsets) {
      const auto piece = pieces_.find(offset);
      piece->second.any_stream = false;
      free_if_unused(piece);
    }
  }
}

// ---- The heap as a whole ----

void Heap::set_suspended(bool on) {
  const std::scoped_lock lock(mutex_);
  suspended_ = on;
}

void Heap::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (const auto& [bytes, offset] : idle_) segment_->discard({offset, bytes});
}

int64_t Heap::used() {
  const std::scoped_lock lock(mutex_);
  collect();
  return used_;
}

std::vector<Segment::Range> Heap::pages_in_use(int64_t page_bytes) {
  const std::scoped_lock lock(mutex_);
  collect();
  std::vector<Segment::Range> runs;
  for (const auto& [offset, piece] : pieces_) {
    if (piece.pins == 0) continue;
    const int64_t first = offset / page_bytes * page_bytes;
    if (runs.empty() || runs.back().end() < first) runs.push_back({first, 0});
    runs.back().bytes = round_up(offset + piece.bytes, page_bytes) - runs.back().offset;
  }
  return runs;
}

// The lock is held across the fork, so the child's blocks are exactly those that were copied.
void Heap::before_fork() {
  mutex_.lock();
  std::vector<Segment::Range> live;
  for (const auto& [offset, piece] : pieces_) {
    if (piece.state == Piece::kLive) live.push_back({offset, piece.bytes});
  }
  if (segment_) segment_->copy_for_child(live);
}

void Heap::after_fork(bool in_child) {
  if (segment_) segment_->after_fork(in_child);
  if (in_child) inherited_ = true;
  mutex_.unlock();
}

}  // namespace ferry
