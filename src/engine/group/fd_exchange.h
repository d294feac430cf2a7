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

// Another rank's segments: the objects themselves if it is in this process, else descriptors.
struct PeerSegments {
  int rank;
  Segments segments;
  std::vector<Descriptor> descriptors;
};

// Deals only with processes of this user, and accepts only messages that name this group.
class FdExchange {
 public:
  static constexpr size_t kMaxSegments = 3;

  FdExchange();

  [[nodiscard]] const Nonce& address() const { return address_; }

  // Returns without waiting for the other rank.
  static void send(const Nonce& to, int to_rank, const Nonce& group, int rank,
                   const Segments& segments);
  // Returns false if no message of this group has come within a few tens of milliseconds.
  bool receive(const Nonce& group, PeerSegments& segments);
  // How many connections brought no message of this group.
  [[nodiscard]] int64_t refused() const { return refused_ + std::ssize(accepted_); }

 private:
  static bool open(const Descriptor& socket, const Nonce& group, PeerSegments& segments);
  Nonce address_;
  Descriptor listener_;
  // Connections that have sent nothing yet. They are polled together, so a silent one delays no
  // other.
  std::vector<Descriptor> accepted_;
  int64_t refused_ = 0;
};

}  // namespace ferry
