#include "engine/heap.h"

#include <algorithm>

#include "core/limits.h"

namespace ferry {
namespace {

constexpr int64_t kBlockAlignment = 512;

}  // namespace

Heap::Heap(std::shared_ptr<Device> device, std::shared_ptr<Segment> segment)
    : device_(std::move(device)), segment_(std::move(segment)) {
  if (segment_) pieces_[0] = {segment_->bytes(), Piece::kFree, {}, {}};
}

// The first run of free, usable pieces that is long enough. Low addresses first keeps the CPU on
// pages that it has touched already.
template <class Usable>
Heap::Pieces::iterator Heap::find_run(int64_t bytes, Usable usable) {
  auto first = pieces_.begin();
  for (auto it = first; it != pieces_.end(); ++it) {
    const Piece& piece = it->second;
    if (piece.state != Piece::kFree || !std::ranges::all_of(piece.uses, usable)) {
      first = std::next(it);
    } else if (it->first + piece.bytes - first->first >= bytes) {
      return first;
    }
  }
  return pieces_.end();
}

std::unique_ptr<Heap::Block> Heap::allocate(int64_t bytes, ferry_stream stream) {
  if (!segment_ || bytes > segment_->bytes()) return nullptr;
  bytes = round_up(std::max<int64_t>(bytes, 1), kBlockAlignment);
  const bool capturing = device_->capture(stream) != 0;
  const std::scoped_lock lock(mutex_);
  if (quarantined_) return nullptr;
  tidy();

  // Best is memory that needs no waiting. A graph can take no other: it may replay on any stream.
  auto first = find_run(bytes, [&](const Use& use) { return !capturing && use.stream == stream; });
  if (first == pieces_.end() && !capturing)
    first = find_run(bytes, [](const Use&) { return true; });
  if (first == pieces_.end()) return nullptr;

  const int64_t offset = first->first;
  const int64_t end = offset + bytes;
  const auto stop = pieces_.lower_bound(end);
  for (auto it = first; it != stop; ++it) {
    for (const Use& use : it->second.uses) {
      if (use.stream != stream) use.fence->hold(stream);
    }
  }
  const auto& [last_offset, last] = *std::prev(stop);
  if (const int64_t spare = last_offset + last.bytes - end; spare > 0) {
    pieces_[end] = {spare, Piece::kFree, last.uses, {}};
  }
  pieces_.erase(std::next(first), pieces_.lower_bound(end));
  first->second = {bytes, Piece::kLive, {}, {}};
  auto block = std::make_unique<Block>(shared_from_this(), offset);
  note_use(first->second, stream, capturing);
  return block;
}

void Heap::record_stream(const void* address, ferry_stream stream) {
  const int64_t offset = offset_of(address, 1);
  if (offset < 0) return;
  const bool capturing = device_->capture(stream) != 0;
  const std::scoped_lock lock(mutex_);
  Piece& piece = std::prev(pieces_.upper_bound(offset))->second;
  if (piece.state == Piece::kLive) note_use(piece, stream, capturing);
}

void Heap::note_use(Piece& piece, ferry_stream stream, bool capturing) {
  if (capturing) {
    std::erase_if(piece.graphs, [](const auto& graph) { return graph.expired(); });
    piece.graphs.push_back(device_->graph_lifetime(stream));
  } else if (std::ranges::find(piece.uses, stream, &Use::stream) == piece.uses.end()) {
    piece.uses.push_back({stream, nullptr});
  }
}

int64_t Heap::offset_of(const void* address, int64_t bytes) const {
  if (!segment_) return -1;
  const int64_t offset =
      reinterpret_cast<intptr_t>(address) - reinterpret_cast<intptr_t>(segment_->data());
  return offset >= 0 && offset <= segment_->bytes() - bytes ? offset : -1;
}

void Heap::quarantine(bool on) {
  const std::scoped_lock lock(mutex_);
  quarantined_ = on;
}

int64_t Heap::used() {
  const std::scoped_lock lock(mutex_);
  tidy();
  int64_t bytes = 0;
  for (const auto& [offset, piece] : pieces_)
    bytes += piece.state == Piece::kFree ? 0 : piece.bytes;
  return bytes;
}

void Heap::free(int64_t offset) noexcept {
  const std::scoped_lock lock(mutex_);
  Piece& piece = pieces_.find(offset)->second;
  piece.state = Piece::kFreeing;
  try {
    try_to_free(piece);
  } catch (const std::exception&) {
    // The device is failing or going away. The piece stays unusable, and `tidy` reports why.
  }
}

void Heap::try_to_free(Piece& piece) {
  bool ready = std::ranges::all_of(piece.graphs, &std::weak_ptr<void>::expired);
  for (Use& use : piece.uses) {
    if (use.fence) continue;
    if (device_->capture(use.stream) != 0) {
      ready = false;  // A fence would land in the graph.
      continue;
    }
    std::shared_ptr<Fence> fence = device_->make_fence();
    fence->place(use.stream);
    use.fence = std::move(fence);
  }
  if (!ready) return;
  piece.graphs.clear();
  piece.state = Piece::kFree;
}

// Frees what was put off, forgets the fences that have passed, and merges idle neighbours.
void Heap::tidy() {
  Piece* idle = nullptr;
  for (auto it = pieces_.begin(); it != pieces_.end();) {
    Piece& piece = it->second;
    if (piece.state == Piece::kFreeing) try_to_free(piece);
    if (piece.state == Piece::kFree) {
      std::erase_if(piece.uses, [](const Use& use) { return use.fence->passed(); });
    }
    if (piece.state != Piece::kFree || !piece.uses.empty()) {
      idle = nullptr;
    } else if (idle == nullptr) {
      idle = &piece;
    } else {
      idle->bytes += piece.bytes;
      it = pieces_.erase(it);
      continue;
    }
    ++it;
  }
}

}  // namespace ferry
