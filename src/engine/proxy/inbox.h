// Decodes what neighbours send: says where each payload lands, and then publishes the message to
// the kernels or the host. Whatever a message says, it touches only that neighbour's parts of the
// proxy memory, the inbox and the status segment, and the list of lost ranks.
#pragma once

#include "engine/group/masks.h"
#include "engine/proxy/ordered_link.h"

namespace ferry {

// Raises an epoch that kernels acquire, as a release, and never lowers it. It uses compare-and-swap
// because the proxy and a recovering host may both write the epoch.
void raise_epoch(uint64_t& epoch, uint64_t value);
// Zeroes the epochs of a neighbour's posts for the operations from `from` on.
void clear_posts(const ProxyMemory& memory, int neighbour, uint64_t from);
// Forgets a masked neighbour's posts for the operations `from` that one on, and its halt.
void forget_neighbour(const ProxyMemory& memory, int neighbour, uint64_t from);

class Inbox final : public OrderedLink::Receiver {
 public:
  // How far a connection has got.
  struct ConnectionState {
    bool welcomed = false;  // Messages have gone both ways.
    // The neighbour has left or is lost, and needs no more from this rank.
    bool closed = false;
    // When the neighbour's latest post came, for each buffer.
    std::array<Clock::time_point, kMaxInFlight + 1> posted_at;
    uint64_t term = 0;        // The neighbour's own, as in MaskRecord.
    std::string loss_reason;  // Why the connection was lost.
  };

  // `status_segment` is this rank's. It has the rank's own status page, and its copies of the
  // neighbours'. `masks` is null in a communicator without them.
  Inbox(const NetMemory& net, OrderedLink& ordered_link, const Segment& status_segment,
        Device& device, bool on_gpu, Masks* masks = nullptr);

  std::byte* destination(int neighbour, const Message& message, size_t bytes) override;
  void deliver(int neighbour, const Message& message, size_t bytes) override;
  void on_lost(int neighbour, const std::string& why) override;

  [[nodiscard]] const ConnectionState& connection(int neighbour) const {
    return connections_[neighbour];
  }
  // Only a neighbour that a sleep has left out sends rows while there are no boxes.
  void set_has_boxes(bool has) { has_boxes_ = has; }
  [[nodiscard]] int64_t chunks() const { return chunks_; }

 private:
  struct HostPayloads {
    Fault fault;
    ErrorText error_text;
    BarrierValue barrier_value;
    MaskView mask_view;
    std::array<std::byte, Link::kLargestKey> key;
  };
  [[nodiscard]] StatusPage& status_page(int neighbour) const {
    return StatusPage::of(ordered_link_.rank_of(neighbour), status_segment_);
  }
  void deliver_post(int neighbour, const Message& message);
  void deliver_masks(int neighbour);

  NetMemory net_;
  OrderedLink& ordered_link_;
  const Segment& status_segment_;
  Device& device_;
  bool on_gpu_;
  Masks* masks_;
  bool has_boxes_ = true;
  std::vector<ConnectionState> connections_;
  std::vector<HostPayloads> host_payloads_;  // Where each neighbour's payloads for the host land.
  std::atomic<int64_t> chunks_;
};

}  // namespace ferry
