// Passes descriptors between the ranks of a node, over Unix sockets that have no file.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/segment.h"

namespace ferry {

using Nonce = std::array<uint64_t, 2>;
Nonce random_nonce();

using Segments = std::vector<std::shared_ptr<Segment>>;

// A range of one of a rank's segments. An empty one has no memory yet, and no descriptor.
struct Extent {
  enum Kind : int64_t { kStatus, kWindow, kHeap, kKinds };

  Kind kind;
  Segment::Range range;
  // The receiver gets the segment itself if the sender is in its process, and else a descriptor.
  std::shared_ptr<Segment> segment;
  Descriptor descriptor;
};

struct PeerExtents {
  int rank;
  std::vector<Extent> extents;
  std::shared_ptr<Descriptor> queue;  // From an FdExchange: the way into the sender's FdQueue.
};

// Deals only with processes of this user, and accepts only messages that name this group.
class FdExchange {
 public:
  static constexpr size_t kMaxExtents = 4;

  FdExchange();

  [[nodiscard]] const Nonce& address() const { return address_; }

  // Returns without waiting for the other rank.
  static void send(const Nonce& to, int to_rank, const Nonce& group, int rank,
                   std::span<const Extent> extents, const std::shared_ptr<Descriptor>& queue);
  // Returns false if no message of this group has come within a few tens of milliseconds.
  bool receive(const Nonce& group, PeerExtents& from);
  // How many connections brought no message of this group.
  [[nodiscard]] int64_t refused() const { return refused_ + std::ssize(accepted_); }

 private:
  Nonce address_;
  Descriptor listener_;
  // Connections that have sent nothing yet. They are polled together, so a silent one delays no
  // other.
  std::vector<Descriptor> accepted_;
  int64_t refused_ = 0;
};

// What takes an FdExchange's place once the ranks have met. It has no name: only the peers that
// were given its entrance can send to it. Neither call waits.
class FdQueue {
 public:
  FdQueue();
  FdQueue(const FdQueue&) = delete;
  FdQueue& operator=(const FdQueue&) = delete;
  ~FdQueue();

  [[nodiscard]] const std::shared_ptr<Descriptor>& entrance() const { return entrance_; }
  static void send(const Descriptor& entrance, int to_rank, int rank,
                   std::span<const Extent> extents);
  bool receive(PeerExtents& from) const;

 private:
  Descriptor exit_;
  std::shared_ptr<Descriptor> entrance_;
};

}  // namespace ferry
