// A link between threads that takes every liberty of core/link.h: it delays and reorders messages,
// reads each payload late and straight from its sender's memory, and lands it in shuffled pieces.
// It may offer puts, which land without the receiver having asked for them.
//
// Time is counted in the receiver's calls to `progress`, so a loaded machine reorders no less.
#pragma once

#include <functional>
#include <optional>

#include "engine/proxy/ordered_link.h"

namespace ferry::test {

struct Packet {
  int to = 0;
  Envelope envelope{};
  Bytes payload;
  std::optional<size_t> put_at;  // For a put: its offset in what the receiver has published.
  std::shared_ptr<std::vector<std::byte>> copy;  // Holds the payload, after `detach`.
  std::function<bool()> until;                   // The payload starts to land only once this holds.
  int stall = 0;                                 // It then waits for this many more ticks.
  size_t cut_at = SIZE_MAX;  // Breaks the contract: the bytes from here on never land.

  [[nodiscard]] Message::Kind kind() const { return envelope.message.kind; }
  // The operation that a post, rows or a credit of either kind belong to, counted from 1.
  [[nodiscard]] uint64_t operation() const;
  // Takes the payload out of the sender's memory, so that it can be changed or kept.
  std::span<std::byte> detach();
};

// Says what travels in place of a packet. It is called on the thread that sends.
using Interceptor = std::function<std::vector<Packet>(Packet)>;

// What joins the links of one group. It outlives them.
class Fabric {
 public:
  Fabric(int ranks, uint32_t seed, bool puts, Interceptor interceptor);
  ~Fabric();

  std::unique_ptr<Link> open(int rank);

  // Messages that arrived after a later one of their sender, and payloads that landed so.
  [[nodiscard]] int64_t late_messages() const { return late_messages_.load(); }
  [[nodiscard]] int64_t late_payloads() const { return late_payloads_.load(); }

 private:
  struct Port;
  class ReorderingLink;

  std::vector<Port> ports_;
  uint32_t seed_;
  bool puts_;
  Interceptor interceptor_;
  std::atomic<int64_t> late_messages_;
  std::atomic<int64_t> late_payloads_;
};

}  // namespace ferry::test
