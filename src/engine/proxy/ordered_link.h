// Makes an ordered connection to each neighbour out of a link that promises no order, and turns
// away whatever is not from this group.
#pragma once

#include <atomic>
#include <deque>

#include "core/link.h"
#include "engine/group/fd_exchange.h"
#include "engine/protocol/network.h"
#include "engine/proxy/rate_meter.h"

namespace ferry {

struct Envelope {
  uint32_t version;  // First, so that any version can tell that another's is not for it.
  int32_t source;
  Nonce group;
  uint64_t number;     // Its index among the source's messages to this rank, from 0.
  uint64_t delivered;  // How many of this rank's messages the source had delivered by then.
  Message message;
  uint64_t put_bytes;  // The length of a payload that the source has put in place itself.
  uint64_t sent_ns;    // When it was sent, by the source's Clock. Only a RateMeter reads this.
};
static_assert(sizeof(Envelope) <= Link::kLargestEnvelope);

// The thread that drives the link makes every call. Any may read the counters.
class OrderedLink final : private Link::Listener {
 public:
  class Receiver {
   public:
    // Where a message's payload is to land. Throws unless the message makes sense.
    virtual std::byte* destination(int neighbour, const Message& message, size_t bytes) = 0;
    // Called once the message's payload has landed, and the neighbour's earlier messages have been
    // delivered.
    virtual void deliver(int neighbour, const Message& message, size_t bytes) = 0;
    // Nothing more will be delivered from this neighbour.
    virtual void on_lost(int neighbour, const std::string& why) = 0;

   protected:
    ~Receiver() = default;
  };

  // `neighbours` holds their ranks, in ascending order. Other calls name a neighbour by its index
  // there.
  OrderedLink(Link& link, const Nonce& group, int rank, const std::vector<int>& neighbours);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int count() const { return static_cast<int>(connections_.size()); }
  [[nodiscard]] int rank_of(int neighbour) const { return connections_[neighbour].rank; }

  // The payload must stay unchanged until the neighbour has it. After a failure it may change, but
  // nobody then reads what lands.
  void send(int neighbour, const Message& message, Bytes payload = {});
  // The same for a payload that belongs at `offset` of the neighbour's boxes for this rank. If the
  // message may be put, it is, unless an earlier payload may still be landing on any of it.
  void send_to_box(int neighbour, const Message& message, Bytes payload, size_t offset);
  // Takes what the neighbour has said of those boxes. The key is empty if it has published none.
  void describe_boxes(int neighbour, bool on_gpu, Bytes key);
  // Returns whether anything happened.
  bool progress(Receiver& receiver);

  [[nodiscard]] int64_t bytes_sent(int neighbour) const {
    return connections_[neighbour].bytes_sent;
  }
  // Without heartbeats.
  [[nodiscard]] int64_t messages_sent(int neighbour) const {
    return connections_[neighbour].messages_sent;
  }
  [[nodiscard]] const RateMeter& rate_meter(int neighbour) const {
    return connections_[neighbour].rate_meter;
  }
  [[nodiscard]] int64_t puts() const { return puts_; }
  [[nodiscard]] int64_t refused() const { return refused_; }

 private:
  struct Incoming {
    bool arrived = false;
    Message message{};
    std::unique_ptr<Payload> payload;
    std::span<std::byte> to;
    uint64_t sent_ns = 0;
    uint64_t put_bytes = 0;
  };
  // A payload for the neighbour's boxes.
  struct Outgoing {
    uint64_t number;
    size_t begin;
    size_t end;
  };
  struct Connection {
    int rank = 0;
    uint64_t sent = 0;
    std::atomic<int64_t> messages_sent;
    std::atomic<int64_t> bytes_sent;
    RateMeter rate_meter;
    uint64_t delivered = 0;
    std::deque<Incoming> queue;        // The messages from number `delivered` on, with gaps.
    std::deque<Outgoing> unconfirmed;  // Those that the neighbour may not have delivered yet.
    size_t started = 0;                // How many at the queue's front are landing or have landed.
    std::string loss_reason;           // Not empty once the connection has failed.
    bool on_gpu = false;
    bool lost = false;
    bool busy = false;  // The neighbour is in `busy_`.
  };

  [[nodiscard]] Envelope next_envelope(Connection& connection, const Message& message,
                                       Bytes payload);
  void on_message(Bytes bytes, std::unique_ptr<Payload> payload) override;
  void on_lost(int peer, const std::string& why) override;
  Connection* live_connection(int rank);
  void mark_busy(Connection& connection);
  bool advance(int neighbour, Receiver& receiver);
  bool start_next(int neighbour, Receiver& receiver);

  Link& link_;
  Nonce group_;
  int rank_;
  std::vector<Connection> connections_;
  std::vector<int> busy_;  // The neighbours that have queued messages, or a loss to report.
  std::atomic<int64_t> puts_;
  std::atomic<int64_t> refused_;
};

}  // namespace ferry
