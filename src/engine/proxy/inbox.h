// Decodes what neighbours send: says where each payload lands, and shows each message on the board.
// Whatever a message says, it touches only that neighbour's parts of the board and the inbox.
#pragma once

#include "engine/group/status_page.h"
#include "engine/proxy/ordered_link.h"

namespace ferry {

// Raises an epoch that kernels read. The proxy and a recovering host may both be at it.
void raise_epoch(uint64_t& epoch, uint64_t value);

class Inbox final : public OrderedLink::Receiver {
 public:
  // How far a connection has got.
  struct ConnectionState {
    bool welcomed = false;                                      // Messages have gone both ways.
    bool closed = false;                                        // It needs no more from this rank.
    std::array<Clock::time_point, kMaxInFlight + 1> posted_at;  // By buffer.
    std::string loss_reason;                                    // Why it was lost.
  };

  // `page` is this rank's: it has its own status page, and its copies of the neighbours'.
  Inbox(const NetHandle& net, OrderedLink& ordered_link, const Segment& status_segment,
        Device& device, bool on_gpu);

  std::byte* destination(int neighbour, const Message& message, size_t bytes) override;
  void deliver(int neighbour, const Message& message, size_t bytes) override;
  void on_lost(int neighbour, const std::string& why) override;

  [[nodiscard]] const ConnectionState& connection(int neighbour) const {
    return connections_[neighbour];
  }
  [[nodiscard]] int64_t chunks() const { return chunks_; }

 private:
  struct HostPayloads {
    Fault fault;
    ErrorText error_text;
    BarrierValue barrier_value;
  };
  [[nodiscard]] StatusPage& status_page(int neighbour) const {
    return StatusPage::of(ordered_link_.rank_of(neighbour), status_segment_);
  }

  NetHandle net_;
  OrderedLink& ordered_link_;
  const Segment& status_segment_;
  Device& device_;
  bool on_gpu_;
  std::vector<ConnectionState> connections_;
  std::vector<HostPayloads> host_payloads_;  // Where the payloads for the host land.
  std::atomic<int64_t> chunks_;
};

}  // namespace ferry
